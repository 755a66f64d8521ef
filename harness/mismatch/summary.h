/* summary.h: all that a result says of a gap between logprobs, under its key `mismatch`. */
#ifndef DC_SUMMARY_H
#define DC_SUMMARY_H

#include "engine/load/tokenizer/tokenizer.h"
#include "harness/mismatch/patterns.h"
#include "harness/mismatch/sampler_fit.h"

typedef struct {
    const dc_rollouts *rollouts; /* each with both logprobs */
    const dc_limits *limits;
    const dc_fit_rows *rows;
    int dtype;                     /* see dc_patterns_find */
    const dc_tokenizer *tokenizer; /* or NULL */
    bool model_is_neutral;         /* neither side's logprobs are from the logits of `rows` */
} dc_gap;

/* Its `passes` says whether there are limits and all hold. */
json_t *dc_gap_summarize(const dc_gap *gap);

/* Makes it the result's `mismatch`, unless that has a larger gap already. Accepts NULL. */
void dc_gap_keep_worse(json_t *result, json_t *summary);

/* A summary without its charts, for a finding. */
json_t *dc_gap_brief(const json_t *summary);

/* The temperature that it finds on the sampler's side, or NULL; borrowed. */
json_t *dc_gap_temperature(const json_t *summary);
bool dc_gap_is_in_sampler(const json_t *summary); /* it has patterns, and all are such settings */

#endif
