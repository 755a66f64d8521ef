/* finding.h: what the recordings alone say of a difference. It knows tensors and plans only. */
#ifndef DC_FINDING_H
#define DC_FINDING_H

#include "harness/check/compare.h"

/* With every field that all findings have, and `class` unknown. */
json_t *dc_finding_blank(const char *kind, const char *run, const char *against, const char *axis,
                         int prompt);
void dc_finding_place(json_t *finding, const dc_tap *tap, int position, const char *op);

/* The contrast has a differing pair. In every pair of values, a's comes first. */
json_t *dc_finding_new(const dc_session *s, const dc_contrast *contrast, const char *axis);

/* What is wrong with one row of one output, on `rank`. `axis` is NULL for a baseline. */
json_t *dc_finding_of_anomaly(const dc_session *s, dc_output output, dc_site site, int rank,
                              const char *axis, const char *kind);

const char *dc_first_op_with_other_plans(const dc_session *s, dc_output a,
                                         dc_output b); /* or NULL */

#endif
