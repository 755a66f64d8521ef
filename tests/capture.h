/* capture.h: runs an engine in the test's own process, and keeps every element of every row of its
 * first prompt beside the recording of all of them. */
#ifndef DC_CAPTURE_H
#define DC_CAPTURE_H

#include "harness/target/worker/recorder.h"
#include "tests/sandbox.h"

enum { MAX_CAPTURED_PROMPTS = 64 };

typedef struct {
    dc_engine_settings settings;
    int lengths[MAX_CAPTURED_PROMPTS]; /* of seeded random prompts; 0 ends them */
    int seed, max_tokens;
    bool keeps_rows, unrecorded;
} workload;

typedef struct {
    const dc_model *model;
    dc_engine *engine;
    dc_recording *recording;
    dc_track track; /* of the first prompt */
    dc_ints tokens; /* of the first prompt and its output */
    dc_hash logits; /* of the first prompt */
    float **rows;   /* [position][tap], NULL where there is none */
    int n_positions, max_batch;
    long n_shared_calls;
} capture;

dc_model *open_model(const char *source);
capture *run_workload(const dc_model *model, const workload *w);
const float *captured_row(const capture *c, int position, int tap);
void free_capture(capture *c);

static inline const char *logits_of(command c, int run)
{
    return string_at(item(item(c.result, "runs", run), "requests", 0), "logits_sha256");
}

#endif
