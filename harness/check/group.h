/* group.h: one baseline and the runs that vary it: runs them, compares each with its neighbour, and
 * blames an axis only if the baseline can repeat itself. */
#ifndef DC_GROUP_H
#define DC_GROUP_H

#include "harness/check/session.h"

typedef struct {
    dc_run baseline; /* the caller releases its outcome, which is zeroed if it failed */
    bool is_steady;  /* it agreed with all of its repeats, restarts and controls */
} dc_group_result;

/* Runs [first, end) of the scenario's matrix. `always_control` runs the baseline a second time even
 * if nothing differs. */
dc_group_result dc_group_check(dc_session *s, int first, int end, bool always_control);

#endif
