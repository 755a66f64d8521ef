/* session.h: the state of one check, which the files of this folder share. They all write into
 * `result`, whose fields docs/formats.md describes. */
#ifndef DC_SESSION_H
#define DC_SESSION_H

#include "harness/check/divergence.h"
#include "harness/run/subject.h"
#include "harness/run/worker.h"

typedef struct {
    const dc_scenario *scenario;
    const dc_subject *subject;
    const dc_progress *progress;
    json_t *result;
    int n_launches; /* of workers so far; it moves a scripted clock on */
} dc_session;

typedef struct dc_run {
    const char *id;
    const dc_settings *settings;
    const struct dc_run *scored; /* under `decode_vs_prefill`, the run whose outputs it scores */
    bool is_unsteady;            /* it disagreed with one of its repeats, restarts or controls */
    dc_outcome outcome;          /* zeroed unless it ran */
    json_t *json;                /* its entry in the result, if it has one */
} dc_run;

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

void dc_session_note(dc_session *s, const char *format, ...) DC_PRINTF(2, 3);

/* The check could not be made in full: the verdict will be `error`. */
void dc_session_error(dc_session *s, const char *format, ...) DC_PRINTF(2, 3);

#endif
