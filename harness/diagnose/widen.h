/* widen.h: gathers the facts about a model whose ops we cannot recompute, but whose target can.
 *
 * Both sides run again in fp64, on the same tokens. Rounding is then gone, so what still reaches
 * the logits is a bug, at its first tap. Widening replaces the kernels, and with them any bug of
 * theirs, so both sides are also replayed as they were while the target judges those one by one. */
#ifndef DC_WIDEN_H
#define DC_WIDEN_H

#include "harness/runner/runner.h"

/* Takes the finding over, and returns it or the one that was left behind it. */
dc_finding *dc_judge_by_widening(dc_runner *runner, dc_finding *finding);

/* Of a finding between widened runs: the first parameter or buffer that has other bits, if any. */
void dc_name_other_weight(const dc_runner *runner, dc_finding *finding);

/* Makes it a bug, if a kernel of either run was outside its bound. */
bool dc_convict_kernel(const dc_runner *runner, dc_finding *finding, dc_run *const runs[2]);

/* By two replays that had the finding's place as their focus. Names the op too. */
void dc_judge_kernels(const dc_runner *runner, dc_finding *finding, dc_run *const replays[2]);

#endif
