/* plan_words.h: plans, as results describe them. */
#ifndef DC_PLAN_WORDS_H
#define DC_PLAN_WORDS_H

#include "base/json.h"
#include "kernels/plan.h"

json_t *dc_plan_to_json(const dc_plan *plan);

/* What changed from `a` to `b`, which differ, and why, as a sentence. `were_timed` says that some
 * tactic came from a clock or a tuning file. The caller frees it. */
DC_NONNULL char *dc_plan_explain(const dc_plan *a, const dc_plan *b, bool were_timed);

#endif
