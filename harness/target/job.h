/* job.h: all that a target is told for one run, and the JSON in which that travels to a worker. */
#ifndef DC_JOB_H
#define DC_JOB_H

#include "harness/scenario/inputs.h"

typedef struct {
    dc_ints ids;
    dc_generate generate;
    dc_ints forced; /* see dc_sequence; in the last pass only, unless they are scored as a prompt */
    json_t *given;  /* in place of `ids`; see dc_prompt. Borrowed */
    int arrival;    /* see dc_prompt */
} dc_request;

typedef DC_LIST(dc_request) dc_requests;

/* What to judge against fp64. A replay has the same steps, so the focus goes by its place there. */
typedef struct {
    unsigned ops;    /* bit 1 << op for each; with none, and no focus, there is no audit */
    double coverage; /* the share of each op's work, or 0 to choose by the size of the run */
    dc_row_id focus; /* its tap is -1 for none */
} dc_audit_order;

/* Which rows to bring back whole. */
typedef enum {
    DC_CAPTURE_NOTHING,
    DC_CAPTURE_STREAM, /* of one request: each choice of experts, and each layer's result at
                          `position` and at every `stride`th one */
    DC_CAPTURE_LOGITS, /* of the first pass */
    DC_CAPTURE_ALL,    /* every tap of the first pass */
} dc_capture_scope;

typedef struct {
    dc_capture_scope scope;
    int request, position, stride;
} dc_capture_order;

/* Which process of our engine does a job. */
typedef enum {
    DC_OWN_WORKER,    /* a fresh one, which ends with it */
    DC_FRESH_WORKER,  /* a fresh one, which stays with its weights loaded */
    DC_SHARED_WORKER, /* the one that has stayed, if there is one; and it stays again */
} dc_worker_choice;

/* Pass p runs prompt i as request p * requests.n + i. */
typedef struct {
    char *model;          /* a folder or a builtin */
    dc_settings settings; /* what its nodes and paths name has been read into the fields below */
    dc_requests requests, background, earlier;
    dc_tuning_source tuning;
    int n_passes;
    dc_audit_order audit;
    dc_capture_order capture;
    dc_worker_choice worker;

    /* Only for a server or a command: */
    bool restarts;         /* in a fresh process, even if one with the same arguments is up */
    bool scores_prompts;   /* the logprobs of the prompts' own tokens would be of use; */
    bool compares_prompts; /* they are all that this run shares with another */
    bool will_be_scored;   /* by another run */
    bool offers_scores;    /* the target is known to give those logprobs */
    const json_t *scored;  /* the requests whose outputs are to be scored, or NULL; borrowed */

    /* Only for a probe, which knows no index of ours; both are borrowed: */
    const char *focus; /* the tap whose kernels it judges, or NULL */
    dc_ints captured;  /* the prompt that `capture` is about */
} dc_job;

dc_job dc_job_new(const dc_inputs *inputs, const dc_settings *settings, int n_passes);

/* Under recorded arrivals, when request `n` of the traffic is due, in seconds. A trace that has run
 * out starts again, after one of its mean gaps. */
double dc_job_arrival(const dc_job *job, int n);

json_t *dc_job_to_json(const dc_job *job);

/* Release `out` whether or not this succeeds. */
dc_status dc_job_from_json(dc_job *out, const json_t *json, dc_error *err);
void dc_job_release(dc_job *job); /* a job owns its requests, model and tuning file */

#endif
