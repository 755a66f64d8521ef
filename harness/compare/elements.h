/* elements.h: how two rows differ, down to the bit. */
#ifndef DC_ELEMENTS_H
#define DC_ELEMENTS_H

#include "base/json.h"
#include "harness/recording/track.h"

/* The narrowest type in which both tracks' rows of the tap at a site of `a` are exact. */
dc_dtype dc_shared_dtype(const dc_track *a, const dc_track *b, dc_site site);

/* A finding's "elements". Both rows are exact in `dtype`. */
json_t *dc_elements_to_json(const float *a, const float *b, int width, dc_dtype dtype);

#endif
