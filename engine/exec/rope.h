/* rope.h: the angles of rotary position embeddings. */
#ifndef DC_ROPE_H
#define DC_ROPE_H

#include "graph/graph.h"

/* [n_positions][n_pairs cosines, then n_pairs sines]. The caller frees it. */
float *dc_rope_table(const dc_rope *rope, int n_positions);

bool dc_rope_equal(const dc_rope *a, const dc_rope *b);

#endif
