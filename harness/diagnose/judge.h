/* judge.h: rounding or bug. Both sides of a lead are replayed under audit. Within the bound on both
 * sides is `reordering`; outside it, anywhere in either run, is a `bug`. */
#ifndef DC_JUDGE_H
#define DC_JUDGE_H

#include "harness/check/lead.h"

/* Settles the lead's class. A bug that explains the difference becomes its place. */
void dc_judge(dc_session *s, dc_lead *lead);

/* Adds a lead for each op that the run's audit convicted. It names no axis if that of `against`,
 * which may be NULL, convicted the op too. */
void dc_judge_add_violations(dc_leads *leads, const dc_session *s, dc_run *run,
                             const dc_run *against);

#endif
