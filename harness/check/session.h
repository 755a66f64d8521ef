/* session.h: the state of one check, which the files of this folder share. They all write into
 * `result`, whose fields docs/formats.md describes. */
#ifndef DC_SESSION_H
#define DC_SESSION_H

#include "harness/check/divergence.h"
#include "harness/target/target.h"

typedef struct {
    bool update_golden;
    const char *command; /* that runs this check again */
    const char *folder;  /* of the report */
    const dc_progress *progress;
    dc_target *target; /* which dc_check opens */
    json_t *shard;     /* as the result has it, or NULL; dc_check completes it */

    /* Is given the result so far, as an error, now and then: what a kill would leave. May be NULL.
     */
    void (*keep)(const json_t *result, const char *folder, const char *scenario_path);

    bool is_nested; /* in the diagnosis of another check */
    /* A trial is a check that a diagnosis makes, and that only locates its differences. */
    bool is_trial;
    unsigned audited_ops; /* in every run; bit 1 << op for each */
    double deadline;      /* by dc_seconds, or 0 */
} dc_check_options;

typedef struct dc_cause dc_cause;

typedef struct {
    const dc_scenario *scenario;
    const dc_subject *subject;
    dc_check_options options;
    json_t *result;
    dc_compare compare; /* the scenario's, or the strongest that its target was seen to offer */
    bool is_compare_settled;
    int n_launches;
    double run_seconds, diagnosis_seconds;
    DC_LIST(dc_cause *) causes; /* one for each finding */
} dc_session;

typedef struct dc_run {
    const char *id;
    const dc_run_spec *spec;
    const dc_settings *settings;
    struct dc_run *scored; /* under `decode_vs_prefill`, the run whose outputs it scores */
    bool is_unsteady;      /* it disagreed with one of its repeats, restarts or controls */
    dc_outcome outcome;    /* zeroed unless it ran */
    json_t *json;          /* its entry in the result, if it has one */

    dc_outcome replay; /* that audited it, if the run itself did not */
    int n_audited_passes;
} dc_run;

/* Any other run borrows its id from its spec. */
static inline bool dc_run_is_control(const dc_run *run)
{
    return run->id != run->spec->id;
}

/* One pass of one prompt in one run. */
typedef struct {
    const dc_run *run;
    int pass, prompt;
} dc_output;

dc_track dc_output_track(const dc_session *s, dc_output output);
json_t *dc_output_json(const dc_session *s, dc_output output); /* as the worker described it */

int dc_output_prompt_length(const dc_session *s, dc_output output); /* as the run cut it */

/* A run's job. If the run has been made already, this is its replay, with the tactics that it had.
 */
dc_job dc_session_job(const dc_session *s, const dc_run *run, int n_passes);

/* Runs a job and releases it. `purpose` and `id` make the label of its progress. */
dc_status dc_session_run(dc_outcome *out, dc_session *s, dc_job *job, const char *purpose,
                         const char *id, dc_error *err);

/* A path from the scenario, which may start with ${report}/. The caller frees it. */
DC_NONNULL char *dc_session_path(const dc_session *s, const char *name);

#define dc_session_note(s, ...) dc_json_add_line(dc_json_at((s)->result, "notes"), __VA_ARGS__)

/* The check could not be made in full: the verdict will be `error`. */
#define dc_session_error(s, ...) dc_json_add_line(dc_json_at((s)->result, "errors"), __VA_ARGS__)

#endif
