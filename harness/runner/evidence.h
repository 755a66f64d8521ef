/* evidence.h: agreement means nothing unless the two runs were seen to do something different. */
#ifndef DC_EVIDENCE_H
#define DC_EVIDENCE_H

#include "harness/runner/runner.h"

/* Whether `run` differed from its neighbour on its axis. If not, `err` says why. */
bool dc_took_place(dc_runner *runner, const dc_run *run, dc_error *err);

/* Makes it an error of the result if it did not. What a baseline did not do was not tested. */
void dc_demand_evidence(dc_runner *runner, const dc_run *run);

/* A server may decline a variation, by serving in turn say. That must not pass, but neither may it
 * hide a divergence: once a finding is not excused, those errors become notes on what was not
 * tested. */
void dc_excuse_idle_runs(dc_runner *runner);

/* Notes each setting that was given and had no effect in any run. That is no error, so that one
 * --set can turn a tuned scenario into an invariant one. */
void dc_note_idle_settings(json_t *result);

#endif
