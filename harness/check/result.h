/* result.h: the parts of result.json that describe what was run, and where. */
#ifndef DC_RESULT_H
#define DC_RESULT_H

#include "harness/check/session.h"

enum { DC_RESULT_FORMAT = 1 };

/* `path` is a result.json, or the folder that holds one. A newer format is an error. */
dc_status dc_result_load(json_t **out, const char *path, dc_error *err);

json_t *dc_result_blank(const char *name, const char *command, dc_compare compare);
void dc_result_set_model(json_t *result, const char *name, const dc_subject *subject);
json_t *dc_result_new(const dc_scenario *scenario, const dc_subject *subject, const char *command);

/* Gives the run its entry. `against` and `axis` are NULL for a baseline. */
void dc_result_add_run(dc_session *s, dc_run *run, const char *against, const char *axis);
void dc_result_add_outputs(dc_session *s, const dc_run *run); /* once it has run */

/* From an audit's ledger: the result's totals, and the coverage of `run`, which may be NULL. */
void dc_result_add_audit(json_t *result, json_t *run, const json_t *ledger);

void dc_result_total_audit(json_t *result, const json_t *audit); /* of one run */

#define dc_result_note(result, ...) dc_json_add_line(dc_json_at(result, "notes"), __VA_ARGS__)

void dc_result_count(json_t *result_or_run, long long n_comparisons);

#endif
