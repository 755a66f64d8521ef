/* job.h: all that a worker is told, and the JSON in which it travels there. */
#ifndef DC_JOB_H
#define DC_JOB_H

#include "harness/scenario/settings.h"

typedef struct {
    dc_ints ids;
    dc_generate generate;
    dc_ints forced; /* see dc_sequence */
} dc_request;

/* One row to bring back whole. */
typedef struct {
    int tap; /* -1 for none */
    int request, position;
    bool then_stop;
} dc_probe;

/* Pass p runs prompt i as request p * requests.n + i. */
typedef struct {
    char *model; /* a folder or a builtin */
    dc_settings settings;
    DC_LIST(dc_request) requests;
    int n_passes;
    dc_probe probe;
} dc_job;

json_t *dc_job_to_json(const dc_job *job);

/* Release `out` whether or not this succeeds. */
dc_status dc_job_from_json(dc_job *out, const json_t *json, dc_error *err);
void dc_job_release(dc_job *job); /* a job owns all that it points to */

#endif
