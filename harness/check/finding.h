/* finding.h: what the recordings alone say of a difference. It knows tensors and plans only. */
#ifndef DC_FINDING_H
#define DC_FINDING_H

#include "harness/check/compare.h"

/* The contrast has a differing pair. In every pair of values, a's comes first. */
json_t *dc_finding_new(const dc_session *s, const dc_contrast *contrast, const char *axis);

#endif
