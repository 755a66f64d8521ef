/* generate.h: a request's settings for the sampler's taps, and the values of `finish`. */
#ifndef DC_GENERATE_H
#define DC_GENERATE_H

#include <stdbool.h>

enum { DC_MAX_STOP_BYTES = 256, DC_MAX_STOP_IDS = 16 };

typedef struct {
    int n, at[DC_MAX_STOP_IDS];
} dc_stop_ids;

/* Zeroed, apart from max_tokens, it is plain greedy decoding. */
typedef struct {
    int max_tokens;
    bool ignore_eos;
    double temperature; /* negative if it was not given: then 1 with top_k or top_p, and else 0 */
    int top_k;          /* 0 for none, as are top_p and the penalties */
    double top_p, presence_penalty, frequency_penalty, repetition_penalty;
    long long seed;
    char stop[DC_MAX_STOP_BYTES]; /* strings, one after another; an empty one ends them */
    dc_stop_ids stop_ids;
} dc_generate;

/* Recordings and traces hold these numbers, so they never change. */
typedef enum {
    DC_UNFINISHED,
    DC_FINISHED_LENGTH,
    DC_FINISHED_EOS,
    DC_FINISHED_STOP,
    DC_CANCELLED
} dc_finish;

#endif
