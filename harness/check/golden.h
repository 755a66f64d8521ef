/* golden.h: a stored baseline, so that a later build, driver or machine can be held to it. It has
 * the outputs and one digest for each tap, which is enough to name the first tap that changed. */
#ifndef DC_GOLDEN_H
#define DC_GOLDEN_H

#include "harness/runner/runner.h"

enum { DC_GOLDEN_FORMAT = 1 };

/* DC_NOT_FOUND if there is no file. One for another model, other prompts or other baselines is an
 * error that says so. */
dc_status dc_golden_load(json_t **out, const dc_runner *runner, dc_error *err);

/* Counts the comparison, and puts a first mismatch into the result. May replay the baseline. */
void dc_golden_compare(json_t *golden, dc_runner *runner, const dc_run *baseline);

/* Fails if there is a file at `path` that is neither empty nor a golden, however damaged. */
dc_status dc_golden_check_replaceable(const char *path, dc_error *err);

json_t *dc_golden_new(const dc_runner *runner);
void dc_golden_add(json_t *golden, dc_runner *runner, const dc_run *baseline);

#endif
