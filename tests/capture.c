#include "tests/capture.h"

#include "base/random.h"

dc_model *open_model(const char *source)
{
    dc_model *model;
    OK(dc_model_open(&model, source, &err));
    return model;
}

static bool wants_all(void *context, int tap)
{
    return true;
}

static void keep_rows(void *context, int tap, const float *rows, int first, int n_rows)
{
    capture *c = context;
    const dc_tap *t = &c->model->graph.taps.at[tap];
    dc_step step = dc_engine_last_step(c->engine);
    if (step.slices[0].sequence->tag != 0) return; /* it arrives first, so it leads every step */
    bool is_output = dc_tap_is_output(t);
    for (int i = 0; i < n_rows; i++) {
        int row = is_output ? step.batch->outputs.at[first + i] : i;
        if (row >= step.slices[0].n_rows) return;
        c->rows[step.batch->positions.at[row] * c->model->graph.taps.n + tap] =
            dc_memdup(rows + (size_t)i * t->width, t->width, sizeof(float));
    }
}

static dc_sequence *random_sequence(const workload *w, int tag)
{
    dc_ints ids = { 0 };
    for (int i = 0; i < w->lengths[tag]; i++)
        DC_PUSH(ids, (int)(dc_random_at(100 * w->seed + tag, i) % 256));
    dc_sequence *s = dc_sequence_new(
        tag, &ids, &(dc_generate){ .max_tokens = w->max_tokens, .ignore_eos = true });
    s->logits_digest = dc_digest_sha256();
    free(ids.at);
    return s;
}

capture *run_workload(const dc_model *model, const workload *w)
{
    capture *c = dc_alloc(1, sizeof *c);
    *c = (capture){ model, .n_positions = w->lengths[0] + w->max_tokens };
    c->rows = dc_alloc((size_t)c->n_positions * model->graph.taps.n, sizeof *c->rows);
    dc_engine_options options = { w->settings, .n_pages = 512, .n_positions = 1024,
                                  .unrecorded = w->unrecorded };
    if (w->keeps_rows) options.observer = (dc_observer){ wants_all, keep_rows, c };
    OK(dc_engine_new(&c->engine, model, &options, &err));
    dc_sequence *sequences[MAX_CAPTURED_PROMPTS] = { random_sequence(w, 0) };
    for (int i = 0; i < MAX_CAPTURED_PROMPTS && w->lengths[i]; i++) {
        if (i > 0) sequences[i] = random_sequence(w, i);
        dc_engine_submit(c->engine, sequences[i]);
    }
    FILE *file = tmpfile();
    dc_recorder recorder = dc_recorder_begin(file, &model->graph, &w->settings);
    while (dc_engine_n_unfinished(c->engine)) {
        OK(dc_engine_step(c->engine, &err));
        dc_step step = dc_engine_last_step(c->engine);
        c->max_batch = DC_MAX(c->max_batch, step.n_slices);
        if (!w->unrecorded) OK(dc_recorder_add(&recorder, &step, &err));
    }
    dc_recorder_end(&recorder, NULL);
    fflush(file);
    OK(dc_recording_open(&c->recording, fileno(file), &err));
    c->track = dc_recording_track(c->recording, 0);
    fclose(file);

    c->logits = dc_digest_finish(sequences[0]->logits_digest);
    c->tokens = sequences[0]->tokens;
    sequences[0]->logits_digest = NULL;
    sequences[0]->tokens = (dc_ints){ 0 };
    c->n_shared_calls = dc_engine_placement(c->engine)->devices.at[0]->n_shared_calls;
    dc_engine_free(c->engine);
    for (int i = 0; i < MAX_CAPTURED_PROMPTS; i++)
        dc_sequence_free(sequences[i]);
    return c;
}

const float *captured_row(const capture *c, int position, int tap)
{
    return c->rows[position * c->model->graph.taps.n + tap];
}

void free_capture(capture *c)
{
    for (int i = 0; i < c->n_positions * c->model->graph.taps.n; i++)
        free(c->rows[i]);
    dc_recording_free(c->recording);
    free(c->rows);
    free(c->tokens.at);
    free(c);
}
