/* merge.h: from the raw findings of a group of runs to those that are reported: judged as far as
 * the runner's depth asks, with what the audits found besides, and one for each symptom. */
#ifndef DC_MERGE_H
#define DC_MERGE_H

#include "harness/runner/runner.h"

/* Takes `found` over, and adds to `out`. The runs from `baseline` on must still have their
 * outcomes.
 */
void dc_judge_and_merge(dc_findings *out, dc_runner *runner, dc_findings *found,
                        const dc_run *baseline);

/* The run that the finding's own was compared with on its axis, or NULL. */
dc_run *dc_neighbour_of(const dc_runner *runner, const dc_finding *finding);

#endif
