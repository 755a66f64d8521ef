/* diagnose.h: from where to why. It sees tensors and plans, and never which fault was planted.
 *
 * While a group's runs are at hand, its leads are replayed under audit and merged by their cause.
 * Once all groups are done, and bugs first, each cause gets its fix, its threshold and its smallest
 * reproduction. All of it shares one time budget, past which findings say what they lack. */
#ifndef DC_DIAGNOSE_H
#define DC_DIAGNOSE_H

#include "harness/check/lead.h"

/* Takes the leads over, and adds to the session's causes. Entries of `runs` may be zeroed. */
void dc_diagnose_group(dc_session *s, dc_leads *leads, dc_run *runs, int n_runs);

/* Turns the session's causes into the result's findings. */
void dc_diagnose_causes(dc_session *s);

#endif
