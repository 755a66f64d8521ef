/* patterns.h: what a gap looks like. Each pattern is a JSON object with its evidence, as
 * docs/mismatch.md lists them. */
#ifndef DC_PATTERNS_H
#define DC_PATTERNS_H

#include "harness/mismatch/statistics.h"

/* A list, which may be empty. `fitted` lists the settings that a model's logits show, or is NULL.
 * `dtype` is the narrowest that either side computed in, or -1 if that is not known. */
json_t *dc_patterns_find(const dc_rollouts *rollouts, json_t *fitted, int dtype);

double dc_noise_of(int dtype); /* the largest mean gap that counts as rounding */

/* For a gap without a pattern: the widest dtype whose rounding is that large; or NULL. */
json_t *dc_noise_describe(const dc_gap_stats *stats, int dtype);

#endif
