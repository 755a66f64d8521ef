/* result.h: result.json, the one record that every command writes and every report is made from.
 * docs/formats.md describes its fields. */
#ifndef DC_RESULT_H
#define DC_RESULT_H

#include "audit/stats.h"
#include "harness/scenario/inputs.h"

enum { DC_RESULT_FORMAT = 1 };

/* `path` is a result.json, or the folder that holds one. A newer format is an error. */
dc_status dc_result_load(json_t **out, const char *path, dc_error *err);

json_t *dc_result_blank(const char *name, const char *command, dc_compare compare);
json_t *dc_result_new(const dc_scenario *scenario, const dc_inputs *inputs, const char *command);
void dc_result_set_model(json_t *result, const char *name, const dc_inputs *inputs);

#define dc_result_note(result, ...) dc_json_add_line(dc_json_at(result, "notes"), __VA_ARGS__)

/* The check could not be made in full: the verdict will be `error`. */
#define dc_result_error(result, ...) dc_json_add_line(dc_json_at(result, "errors"), __VA_ARGS__)

/* Names a part of the check that a pass does not speak for. */
#define dc_result_switch_off(result, ...) \
    dc_json_add_line(dc_json_at(result, "coverage.switched_off"), __VA_ARGS__)

/* How much was compared: pairs of outputs, their tokens, and rows of tensors. */
typedef struct {
    long long n_outputs, n_tokens, n_rows;
} dc_coverage;

/* These add to the result's totals, and to the entry of a run unless that is NULL. */
void dc_result_count(json_t *result, json_t *run, dc_coverage coverage);
void dc_result_add_audit(json_t *result, json_t *run, const dc_audit_stats *stats);

void dc_result_total_run(json_t *result, const json_t *run); /* adds what a stored entry counts */

/* Appends each key of two objects that has changed, as {key, was, is}. */
void dc_list_changes(json_t *changes, const char *prefix, json_t *was, json_t *is);

#endif
