/* compare.h: whether outputs agree, at the level that the scenario's `compare` asks for. */
#ifndef DC_COMPARE_H
#define DC_COMPARE_H

#include "harness/check/outputs.h"
#include "harness/check/session.h"

/* For two requests as a worker or a golden describes them. Those of unequal length differ. */
bool dc_requests_differ(const dc_session *s, const json_t *a, const json_t *b);

bool dc_settings_differ(const dc_session *s, dc_output a, dc_output b); /* in `generate` */

/* Pairs of outputs that ought to agree, added one by one. It keeps the pair whose first difference
 * is the earliest. Start from DC_CONTRAST; the caller frees prompts.at. */
typedef struct {
    dc_output a, b;
    dc_site site;
    int n_compared, n_differing;
    dc_ints prompts; /* of `b`, in the pairs that differ */
    dc_site hidden;  /* the first difference in some pair that agrees all the same */
} dc_contrast;

#define DC_CONTRAST ((dc_contrast){ .site.tap = -1, .hidden.tap = -1 })

void dc_contrast_add(dc_contrast *contrast, const dc_session *s, dc_output a, dc_output b);

#endif
