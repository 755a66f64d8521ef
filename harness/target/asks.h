/* asks.h: one pass of a job, as the requests that another engine is sent, and its answers put back
 * together. A request is an object with one of "prompt", "ids" and "messages", the keys of
 * `generate`, and "prompt_logprobs" if those are wanted. */
#ifndef DC_ASKS_H
#define DC_ASKS_H

#include "harness/target/job.h"

typedef struct {
    json_t *earlier;  /* what `history` sends first, one at a time */
    json_t *asks;     /* in waves of `batch`, which fillers make up */
    dc_ints prompts;  /* for each of those, whose it is, or -1 for a filler */
    bool joins_texts; /* an output was appended to its prompt as text, for want of ids */
} dc_asks;

/* Release `out` whether or not this succeeds. */
dc_status dc_asks_plan(dc_asks *out, const dc_job *job, dc_error *err);
void dc_asks_release(dc_asks *asks);

json_t *dc_ask_of(const dc_request *request);

/* These are of the same kind as the job's first prompt. Timed ones are all equally long. */
json_t *dc_ask_filler(const dc_job *job, int number);
json_t *dc_ask_timed(const dc_job *job, int number, int n_tokens);
json_t *dc_ask_traffic(const dc_job *job, int number); /* one of its own prompts for that, if any */

/* Appends one request for each prompt, from an answer for each of `asks`. */
dc_status dc_asks_collect(json_t *requests, const dc_asks *asks, const dc_job *job,
                          const json_t *answers, dc_error *err);

/* The outcome's JSON for those requests, with what every foreign target observes and notes. */
json_t *dc_asks_outcome(json_t *requests, const dc_asks *asks, const dc_job *job,
                        const json_t *launch, const char *backend);

#endif
