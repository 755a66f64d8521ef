/* hints.h: the usual ways in which two traces of one tensor are far apart. */
#ifndef DC_HINTS_H
#define DC_HINTS_H

#include "base/json.h"
#include "harness/recording/track.h"

/* Sentences, perhaps none, about the row at `site` of `a`, and its neighbours among `n_positions`.
 */
json_t *dc_hints(const dc_track *a, const dc_track *b, dc_site site, int n_positions);

#endif
