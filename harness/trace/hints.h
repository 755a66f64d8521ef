/* hints.h: the usual ways in which two traces of one tensor are far apart. */
#ifndef DC_HINTS_H
#define DC_HINTS_H

#include "harness/trace/trace.h"

/* Sentences, perhaps none, about that row and its neighbours among `n_positions`. */
json_t *dc_trace_hints(const dc_trace_tap *a, const dc_trace_tap *b, int position, int n_positions);

#endif
