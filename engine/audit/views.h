/* views.h: the latest tap of each kind, on the host, as each rank has it. Ranks that hold the same
 * columns nearly always hold the same bits, so one copy serves all but those that differ. */
#ifndef DC_VIEWS_H
#define DC_VIEWS_H

#include "engine/forward/pass.h"

typedef struct {
    float *whole;               /* each column from its owner */
    float *apart[DC_MAX_RANKS]; /* the same with a rank's own columns, if those differ; or NULL */
} dc_view;

/* Both download the pass's current tap. Before an all-reduce, every rank's tensor is apart. */
void dc_view_take(dc_view *view, const dc_pass *pass);
void dc_view_take_parts(dc_view *view, const dc_pass *pass);
void dc_view_release(dc_view *view); /* accepts a zeroed one */

static inline const float *dc_view_of(const dc_view *view, int rank)
{
    return view->apart[rank] ? view->apart[rank] : view->whole;
}

#endif
