/* live.h: serves a few requests in the test's own process, with no harness, and keeps all that the
 * engine shows of them. */
#ifndef DC_LIVE_H
#define DC_LIVE_H

#include "harness/target/worker/recorder.h"
#include "tests/sandbox.h"

enum { MAX_LIVE_REQUESTS = 64 };

typedef struct {
    int length; /* of a seeded random prompt; 0 ends the list */
    dc_generate generate;
} live_request;

typedef struct {
    dc_engine_settings settings; /* on the CPU; a batch, a tp or threads of 0 mean 1 */
    live_request requests[MAX_LIVE_REQUESTS];
    int seed;
    bool unrecorded, audits;
    bool captures;       /* every row of request 0 */
    double share;        /* of each op that it judges; 0 for all */
    unsigned spared_ops; /* bit 1 << op for each that the audit leaves out */
} live_setup;

typedef struct {
    const dc_graph *graph;
    dc_sequence *sequences[MAX_LIVE_REQUESTS];
    dc_hash fingerprints; /* of all rows of all steps */
    DC_LIST(dc_anomaly) anomalies;
    dc_audit_stats audit;
    int max_batch;
    long n_shared_calls;

    dc_recording *recording;
    dc_track track; /* of request 0, as is the hash of its logits */
    dc_hash logits;

    dc_engine *engine; /* while it runs */
    float **rows;      /* [position][tap] */
    int n_positions;
} live_run;

dc_model *open_builtin(const char *name); /* "tiny-llama" */

live_run *serve(const dc_model *model, const live_setup *setup);
void free_live_run(live_run *run);

const float *live_row(const live_run *run, const char *tap, int position); /* or NULL */

/* The violation at the earliest tap, or NULL. */
const dc_violation *first_violation(const dc_audit_stats *stats);

static inline const char *logits_of(command c, int run)
{
    return string_at(item(item(c.result, "runs", run), "requests", 0), "logits_sha256");
}

#endif
