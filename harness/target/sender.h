/* sender.h: sends one job's requests to a server, in waves and under the job's traffic, and keeps
 * the time of each. */
#ifndef DC_SENDER_H
#define DC_SENDER_H

#include "base/random.h"
#include "harness/target/job.h"
#include "harness/target/link.h"

typedef struct {
    dc_link *link;
    const dc_job *job;
    const dc_watch *watch;
    const dc_ints *prompts; /* whose each ask is, to name a bad reply; or NULL */
    int salt;               /* that requests share, and with it a cache; or 0 for one each */
    bool is_warm;           /* they may take tokens from the cache */

    dc_timings timings;
    int n_retries;
    json_t *replayed; /* an ask whose reply had the id of an earlier one; or NULL */

    struct dc_client *clients; /* of the traffic; the wave's follow them */
    int n_clients, n_traffic, n_sent;
    double start; /* of the traffic */
    dc_random random;
} dc_sender;

dc_sender dc_sender_new(dc_link *link, const dc_job *job, const dc_watch *watch);
void dc_sender_release(dc_sender *sender); /* gives up what is under way */

/* Sends asks[first, first + n) together, and appends their answers in that order. */
dc_status dc_send_wave(json_t *answers, dc_sender *sender, const json_t *asks, int first, int n,
                       dc_error *err);
dc_status dc_send_in_turn(json_t *answers, dc_sender *sender, const json_t *asks, dc_error *err);

/* Between these, the waves have traffic beside them. The second waits for the last of that. */
void dc_traffic_begin(dc_sender *sender);
dc_status dc_traffic_end(dc_sender *sender, dc_error *err);

#endif
