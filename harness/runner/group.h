/* group.h: one baseline and the runs that vary it: runs them, compares each with its neighbour, and
 * blames an axis only if that neighbour can repeat itself. */
#ifndef DC_GROUP_H
#define DC_GROUP_H

#include "harness/runner/runner.h"

int dc_group_end(const dc_matrix_spec *matrix, int first);

/* Makes the group that starts at run `first` of the matrix, and adds what it finds to `found`.
 * `always_control` runs the baseline a second time even if nothing differs. Returns the baseline,
 * which the runner's later runs follow. */
dc_run *dc_group_run(dc_findings *found, dc_runner *runner, int first, bool always_control);

#endif
