/* zoom.h: from a row to its elements. Both runs are replayed, and a replayed row counts only if it
 * has the fingerprint that was recorded. */
#ifndef DC_ZOOM_H
#define DC_ZOOM_H

#include "harness/check/compare.h"

/* A pair of outputs and their first difference, without their recordings. */
typedef struct {
    json_t *finding; /* borrowed */
    dc_output sides[2];
    dc_site site;
    dc_cell cells[2];
} dc_zoom;

dc_zoom dc_zoom_of(const dc_session *s, const dc_contrast *contrast, json_t *finding);

/* Adds "elements" to the finding. If the tokens part, the second replay is made to follow the first
 * run's tokens, and "forced" tells how often it would have chosen otherwise. */
void dc_zoom_in(dc_session *s, const dc_zoom *zoom);

#endif
