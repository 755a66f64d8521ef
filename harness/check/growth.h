/* growth.h: how large a difference is, by layer and by position. */
#ifndef DC_GROWTH_H
#define DC_GROWTH_H

#include "base/json.h"

/* Sums of squares: of the difference between rows, and of the first. They add up over rows. */
typedef struct {
    double difference, size;
} dc_gap;

dc_gap dc_gap_of(const float *a, const float *b, int width);
double dc_gap_relative(dc_gap gap); /* the difference's RMS over the first's */

typedef struct {
    int n_layers;
    dc_ints positions;
    DC_LIST(dc_gap) cells; /* [position][layer] */
} dc_growth;

dc_growth dc_growth_new(int n_layers);
void dc_growth_add(dc_growth *growth, int position, int layer, dc_gap gap); /* by rising position */
json_t *dc_growth_finish(dc_growth *growth); /* a finding's "growth", or null; releases it */

bool dc_same_experts(const float *a, const float *b, int n_slots); /* in any order */
json_t *dc_rerouting_to_json(const float *a, const float *b, int n_slots, int layer, int position);

#endif
