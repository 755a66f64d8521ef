/* patterns.h: what a gap looks like. Each pattern is a JSON object with its evidence, as
 * docs/mismatch.md lists them. */
#ifndef DC_PATTERNS_H
#define DC_PATTERNS_H

#include "harness/mismatch/sampler_fit.h"
#include "harness/mismatch/statistics.h"

/* A list, which may be empty. `rows` may be. `dtype` is the narrowest that either side computed in,
 * or -1 if that is not known. */
json_t *dc_patterns_find(const dc_rollouts *rollouts, const dc_fit_rows *rows, int dtype);

/* For a gap without a pattern: the widest dtype whose rounding is that large; or NULL. */
json_t *dc_noise_describe(const dc_gap_stats *stats, int dtype);

#endif
