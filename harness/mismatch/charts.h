/* charts.h: the gap, counted into bins, so that a result's size does not grow with the rollouts. */
#ifndef DC_CHARTS_H
#define DC_CHARTS_H

#include "harness/mismatch/rollouts.h"

/* An object of `scatter`, `by_position` and `histogram`, as docs/formats.md describes them. */
json_t *dc_gap_charts(const dc_rollouts *rollouts);

#endif
