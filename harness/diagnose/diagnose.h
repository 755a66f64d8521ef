/* diagnose.h: from where to why. It sees tensors and plans, and never which fault was planted.
 *
 * While a group's runs are at hand, its findings are judged and merged. Once all groups are done,
 * and bugs first, each gets its fix, its threshold and its smallest reproduction. All of it shares
 * one time budget, past which findings say what they lack. */
#ifndef DC_DIAGNOSE_H
#define DC_DIAGNOSE_H

#include "harness/runner/runner.h"

typedef struct {
    dc_runner *runner;
    int shard; /* its index, or 0 */
    dc_findings findings;
    double seconds;
} dc_diagnoser;

/* Takes `found` over. */
void dc_diagnose_group(dc_diagnoser *diagnoser, dc_findings *found, const dc_run *baseline);

/* Follows the findings up, and hands them to the result. */
void dc_diagnose_finish(dc_diagnoser *diagnoser);

#endif
