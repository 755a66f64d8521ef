/* job.h: all that a worker is told, and the JSON in which it travels there. */
#ifndef DC_JOB_H
#define DC_JOB_H

#include "harness/scenario/settings.h"

typedef struct {
    dc_ints ids;
    dc_generate generate;
    dc_ints forced; /* see dc_sequence; in the last pass only, unless they are scored as a prompt */
} dc_request;

typedef DC_LIST(dc_request) dc_requests;

/* One row to bring back whole. A replay has the same steps, so it goes by its place in those. */
typedef struct {
    int tap; /* -1 for none */
    int step, place;
    bool then_stop;
} dc_probe;

/* Pass p runs prompt i as request p * requests.n + i. */
typedef struct {
    char *model;          /* a folder or a builtin */
    dc_settings settings; /* what its nodes and paths name has been read into the fields below */
    dc_requests requests, background, earlier;
    dc_tuning_source tuning;
    int n_passes;
    dc_probe probe;
} dc_job;

json_t *dc_job_to_json(const dc_job *job);

/* Release `out` whether or not this succeeds. */
dc_status dc_job_from_json(dc_job *out, const json_t *json, dc_error *err);
void dc_job_release(dc_job *job); /* a job owns its requests, model and tuning file */

#endif
