/* entry.h: a run, as the result describes it. */
#ifndef DC_ENTRY_H
#define DC_ENTRY_H

#include "harness/runner/runner.h"

/* Gives the run its entry, as one that was skipped. `axis` is NULL for a baseline. */
void dc_entry_begin(dc_runner *runner, dc_run *run, const dc_run *against, const char *axis);
void dc_entry_add_outcome(dc_runner *runner, const dc_run *run);
void dc_entry_set_status(const dc_run *run, const char *status);

/* Adds "flaky" to a difference: how the outputs that had the same settings fall into groups. The
 * runs from `first` on are those of its group. */
void dc_describe_flakiness(dc_finding *finding, const dc_runner *runner, int first);

#endif
