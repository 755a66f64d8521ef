/* rope.h: the angles of rotary position embeddings. */
#ifndef DC_ROPE_H
#define DC_ROPE_H

#include "graph/graph.h"
#include "kernels/device.h"

/* [table][n_positions][n_pairs cosines, then n_pairs sines], on the device. The caller releases it.
 */
float *dc_rope_load(dc_device *device, const dc_rope *rope, int n_positions);

bool dc_rope_equal(const dc_rope *a, const dc_rope *b);

#endif
