/* overlap.h: which requests a server worked on together, as far as clocks can show it.
 *
 * Two requests that are open at once may not share a batch: one may wait in a queue, and both may
 * spend most of their time in a gateway. So the server is timed first, in rounds of a burst of
 * equal requests, then some of one token, then some long ones, each alone. That order makes a
 * server that is still warming up look more serial, never less. It serves requests together if
 *
 * - two replies of a burst come closer together than half the time that decoding takes. That time
 * is what the server reports, or the long requests less the short ones, so no latency is part of
 * it;
 * - or, where jitter hides that time, a wide burst takes no longer than one request;
 * - or twice a wide burst's replies come in bunches, which a queue with one server does not give.
 *
 * Such a server leaves no request alone while another waits. So a request shared a step if another
 * was inside the server while it was being served. */
#ifndef DC_OVERLAP_H
#define DC_OVERLAP_H

#include "base/mem.h"

#include <stdbool.h>

typedef struct {
    double sent;             /* of its last try */
    double looked, received; /* its reply came between these */
    double reported;         /* seconds that the server says it worked on it, or 0 */
    int n_tokens;
    int ask; /* its index in the pass, or -1 for traffic */
} dc_timing;

typedef DC_LIST(dc_timing) dc_timings;

/* Zeroed is a server that has not been timed. */
typedef struct {
    bool is_concurrent, is_settled;
    double per_token, per_request; /* seconds that a request is served for, at least */
    double jitter;
    int n_rounds, n_bunched, n_queued;
    int burst, n_tokens; /* for the next round */
} dc_pace;

enum { DC_N_SHORT_ALONE = 5, DC_N_LONG_ALONE = 3, DC_WIDE_BURST = 16 };

/* Sets the burst and its tokens for the first round. */
void dc_pace_begin(dc_pace *pace);

/* Learns from one round: the burst, the short requests and the long ones, in that order. */
void dc_pace_add_round(dc_pace *pace, const dc_timings *round);

/* The most requests that were seen to be served at once, while `one` of them was. */
int dc_overlap(const dc_pace *pace, const dc_timings *all, const dc_timing *one);

#endif
