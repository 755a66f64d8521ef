/* group.h: one baseline and the runs that vary it: runs them, compares each with its neighbour, and
 * blames an axis only if that neighbour can repeat itself. */
#ifndef DC_GROUP_H
#define DC_GROUP_H

#include "harness/check/session.h"

/* Runs [first, end) of the scenario's matrix. `always_control` runs the baseline a second time even
 * if nothing differs. Returns the baseline; the caller releases its outcomes, which are zeroed if
 * it failed. */
dc_run dc_group_check(dc_session *s, int first, int end, bool always_control);

#endif
