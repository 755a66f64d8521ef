/* rerun.h: whether rounding accounts for all of a difference. Its first row is within its bound,
 * but that says nothing of the rows after it, where noise and a bug look alike. So the noise is
 * taken away, and then made small. */
#ifndef DC_RERUN_H
#define DC_RERUN_H

#include "harness/runner/runner.h"

/* Takes the finding over. Returns it, or else what was left of it when pinned or widened. */
dc_finding *dc_rerun_to_account(dc_runner *runner, dc_finding *finding);

/* Runs both sides of a finding in fp64, on the first one's tokens. *left is how they differ, or
 * NULL. */
dc_status dc_rerun_widened(dc_finding **left, dc_runner *runner, const dc_finding *finding,
                           dc_error *err);

/* Frees the finding, and returns what was left of it. */
dc_finding *dc_rerun_replace(const dc_runner *runner, dc_finding *finding, dc_finding *left);

/* If `run` is such a rerun, says so in a finding about it. */
void dc_rerun_mark(dc_finding *finding, const dc_run *run);

#endif
