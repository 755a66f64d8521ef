/* brief.h: a trial that is expected to differ is first made with its outputs cut short. That can
 * show that something differs, and never that nothing does. */
#ifndef DC_BRIEF_H
#define DC_BRIEF_H

#include "harness/diagnose/case.h"

/* Whether its trials come from a target that judges its own ops, since we lack the model. */
bool dc_case_shows_ops(const dc_case *c);

/* The tokens that a brief trial of the case should have; 0 if none is worth making. */
int dc_brief_tokens(const dc_case *c);

/* Whether the whole trial would tell a search no more. `brief` may be NULL. */
bool dc_brief_settles(const dc_case *c, const dc_trial *brief);

#endif
