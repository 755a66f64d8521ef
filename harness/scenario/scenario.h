/* scenario.h: a scenario file with its --set overrides, checked as far as it can be without the
 * model. docs/scenarios.md is the reference for its keys. */
#ifndef DC_SCENARIO_H
#define DC_SCENARIO_H

#include "harness/scenario/limits.h"
#include "harness/scenario/matrix.h"
#include "harness/scenario/secrets.h"

typedef enum { DC_ON_LOGITS, DC_ON_LOGPROBS, DC_ON_TOKENS, DC_ON_TEXT } dc_compare_on;
extern const char *const dc_compare_names[];

typedef struct {
    int on;           /* a dc_compare_on */
    double tolerance; /* between logprobs */
    bool allows_rounding;
    bool is_given; /* or else it is the strongest that the target offers */
} dc_compare;

/* How far a divergence is followed up. */
typedef struct {
    bool audit, fix, threshold, shrink;
    double budget;           /* in seconds, or 0 to go by the time that the runs took */
    double coverage;         /* of an audit, or 0 to go by the size of the run */
    const dc_node *remedies; /* mappings of vars to values, to try in turn; or NULL */
} dc_diagnosis;

typedef enum {
    DC_TARGET_ENGINE,
    DC_TARGET_SERVER,
    DC_TARGET_COMMAND,
    DC_TARGET_TORCH
} dc_target_kind;
extern const char *const dc_target_names[];

typedef struct {
    dc_document document;
    const char *path;
    char *folder; /* that its paths are relative to */
    char *name;
    const dc_node *root;
    dc_target_kind target;
    const dc_node *model;  /* of the engine, or to audit a command's traces against; or NULL */
    const dc_node *launch; /* the `server` or the `command` */
    dc_strings secrets;    /* of that, in any run */
    bool has_probe;        /* in that server: in all runs, or once there is a finding */
    char *probe_folder;    /* that the server shares with us, or NULL */
    const dc_node *prompts;
    dc_matrix_spec matrix;
    const char *why_cpu; /* if that was settled here for `backend: auto`; or NULL */
    dc_compare compare;
    bool audits; /* every run, even where they agree */
    dc_diagnosis diagnose;
    char *golden;    /* a path, or NULL */
    char *reference; /* the same */
    bool reference_may_round;
    dc_limits reference_limits;
    json_t *expect;   /* always a mapping, with a verdict */
    dc_strings notes; /* for the result: each --set that has no effect */
} dc_scenario;

/* Each of `sets` is KEY=VALUE. */
dc_status dc_scenario_load(dc_scenario **out, const char *path, const dc_strings *sets,
                           dc_error *err);

/* As if the file at `path` held `text`. */
dc_status dc_scenario_parse(dc_scenario **out, const char *path, const dc_text *text,
                            const dc_strings *sets, dc_error *err);
void dc_scenario_free(dc_scenario *scenario); /* accepts NULL */

/* The `name` that a scenario gives itself, even if it cannot be loaded; or NULL. The caller frees
 * it. */
char *dc_scenario_peek_name(const char *path, const dc_strings *sets);

bool dc_scenario_varies(const dc_scenario *scenario, const char *axis);
bool dc_scenario_is_optional(const dc_scenario *scenario, const char *axis); /* it may be idle */

/* All settings of a run, as results and goldens show them. */
json_t *dc_scenario_settings_json(const dc_scenario *scenario, const dc_settings *settings);

/* A path from the scenario, which may start with ${report}/. The caller frees it. */
DC_NONNULL char *dc_scenario_path(const dc_scenario *scenario, const char *report_folder,
                                  const char *name);

#endif
