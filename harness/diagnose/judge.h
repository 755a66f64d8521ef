/* judge.h: gathers the facts that only more runs can give, on a target that can replay.
 *
 * Both sides of a difference are replayed under audit. A replay counts only if all its fingerprints
 * are the recorded ones; if they are not, that is a finding itself. An op outside its bound,
 * anywhere in either run, is a bug. If there is none, the difference still has to be accounted for:
 * both sides run again with their reordered ops pinned, where nothing may be left of it, and in
 * fp32, where a bug that is smaller than a 16-bit rounding has nowhere to hide. */
#ifndef DC_JUDGE_H
#define DC_JUDGE_H

#include "harness/runner/runner.h"

/* Takes the finding over, and returns it or the one that was left behind it. */
dc_finding *dc_judge(dc_runner *runner, dc_finding *finding);

/* Adds a finding for each op that the run's audit convicted. It names no axis if its neighbour's
 * convicted the op too. */
void dc_judge_add_violations(dc_findings *found, const dc_runner *runner, const dc_run *run);

#endif
