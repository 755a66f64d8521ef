/* evidence.h: agreement means nothing unless the two runs were seen to do something different. */
#ifndef DC_EVIDENCE_H
#define DC_EVIDENCE_H

#include "harness/check/session.h"

/* Makes it an error of the session if `run` did not differ from `against` on `axis`. */
void dc_demand_evidence(dc_session *s, const dc_run *against, const dc_run *run, const char *axis);

/* Notes each setting that was given and had no effect in any run. That is no error, so that one
 * --set can turn a tuned scenario into an invariant one. */
void dc_note_idle_settings(dc_session *s);

/* Settles the level of comparison at the first run of another engine. False, with an error of the
 * session, if a run's outputs do not offer it. */
bool dc_demand_outputs(dc_session *s, const dc_run *run);

#endif
