/* observed.h: what an engine really did, as opposed to what it was asked to do. It is the evidence
 * that a variation took place. Only steps that hold a compared prompt count. */
#ifndef DC_OBSERVED_H
#define DC_OBSERVED_H

#include "harness/target/job.h"

typedef struct {
    int n_steps;
    int n_mixed_steps; /* with both prefill and decode */
    int max_batch;     /* sequences in one step */
    int max_rows;
    int max_chunk; /* rows of one compared prompt in one step */
    int max_prompt;
    long n_padded_rows;
    const dc_graph *graph;     /* of the model; borrowed */
    long n_cache_hits;         /* positions of compared prompts that came from the prefix cache */
    long n_rescored_rows;      /* generated tokens that were prefilled instead of decoded */
    long n_drafts, n_rejected; /* tokens of compared prompts */
    int n_drafting;            /* requests that had any */
    int n_cancellations, n_earlier;
    int n_pages;
    double seconds; /* in all steps */
    uint64_t steps_digest, earlier_digest;
} dc_observed;

void dc_observed_add_step(dc_observed *observed, const dc_step *step, int number);
void dc_observed_add_earlier(dc_observed *observed, const dc_sequence *finished);
json_t *dc_observed_to_json(const dc_observed *observed, const dc_engine *engine,
                            const dc_job *job);

json_t *dc_environment_of(const dc_engine *engine);

#endif
