/* elements.h: how two rows differ, down to the bit. */
#ifndef DC_ELEMENTS_H
#define DC_ELEMENTS_H

#include "base/json.h"
#include "kernels/dtype.h"

/* A finding's "elements". Both rows are exact in `dtype`. */
json_t *dc_elements_to_json(const float *a, const float *b, int width, dc_dtype dtype);

#endif
