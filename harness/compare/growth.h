/* growth.h: how large a difference is, by layer and by position. */
#ifndef DC_GROWTH_H
#define DC_GROWTH_H

#include "base/json.h"

enum { DC_MAX_GROWTH_POSITIONS = 128 };

/* Sums of squares: of the difference between rows, and of the first. They add up over rows. */
typedef struct {
    double difference, size;
} dc_gap;

/* As the logits are of a token that must not be chosen. They would drown the rest of their rows. */
static inline bool dc_are_masked(float a, float b)
{
    return (a <= -1e9f || a == -65504) && (b <= -1e9f || b == -65504);
}

/* Without what is masked. Any other infinity makes the difference a NaN, or infinite. */
dc_gap dc_gap_of(const float *a, const float *b, int width);
double dc_gap_relative(dc_gap gap); /* the difference's RMS over the first's */

typedef struct {
    int n_positions, n_layers;
    dc_gap **cells; /* [position][layer]; NULL for a position that has none */
} dc_growth;

dc_growth dc_growth_new(int n_positions, int n_layers);
void dc_growth_add(dc_growth *growth, int position, int layer, dc_gap gap);
json_t *dc_growth_finish(dc_growth *growth); /* a finding's "growth", or null; releases it */

#endif
