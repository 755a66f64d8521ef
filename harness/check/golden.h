/* golden.h: a stored baseline, so that a later build, driver or machine can be held to it. It has
 * the outputs and one digest for each tap, which is enough to name the first tap that changed. */
#ifndef DC_GOLDEN_H
#define DC_GOLDEN_H

#include "harness/check/session.h"

enum { DC_GOLDEN_FORMAT = 1 };

/* DC_NOT_FOUND if there is no file. One for another model, other prompts or other baselines is an
 * error that says so. */
dc_status dc_golden_load(json_t **out, const dc_session *s, dc_error *err);

/* NULL if the baseline matches; else the details for the result. May replay the baseline. */
json_t *dc_golden_compare(dc_session *s, const json_t *golden, const dc_run *baseline);

/* Fails if there is a file at `path` that is neither empty nor a golden, however damaged. */
dc_status dc_golden_check_replaceable(const char *path, dc_error *err);

json_t *dc_golden_new(const dc_session *s);
void dc_golden_add(json_t *golden, const dc_session *s, const dc_run *baseline);

/* All settings of a run, as results and goldens show them. */
json_t *dc_run_settings_json(const dc_session *s, const dc_settings *settings);

#endif
