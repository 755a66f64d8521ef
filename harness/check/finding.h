/* finding.h: what the recordings alone say of a difference. It knows tensors and plans only. */
#ifndef DC_FINDING_H
#define DC_FINDING_H

#include "harness/check/compare.h"

/* The contrast has a differing pair. In every pair of values, a's comes first. */
json_t *dc_finding_new(const dc_session *s, const dc_contrast *contrast, const char *axis);

/* What is wrong within one run, as its worker reported it. `axis` is NULL for a baseline. */
json_t *dc_finding_of_anomaly(const dc_session *s, const dc_run *run, const char *axis,
                              const char *kind, const json_t *anomaly);

#endif
