#include "tests/live.h"

#include "base/random.h"

enum { N_PAGES = 512, N_POSITIONS = 1024 };

dc_model *open_builtin(const char *name)
{
    dc_model *model;
    OK(dc_model_open(&model, FORMAT("builtin:%s", name), &err));
    return model;
}

static bool wants_all(void *context, int tap)
{
    return true;
}

static void keep_rows(void *context, int index, const float *rows, int first, int n_rows)
{
    live_run *run = context;
    const dc_tap *tap = &run->graph->taps.at[index];
    dc_step step = dc_engine_last_step(run->engine);
    for (int i = 0; i < n_rows && step.slices[0].sequence->tag == 0; i++) {
        int row = dc_tap_is_output(tap) ? step.batch->outputs.at[first + i] : i;
        if (row >= step.slices[0].n_rows) return;
        run->rows[step.batch->positions.at[row] * run->graph->taps.n + index] =
            dc_memdup(rows + (size_t)i * tap->width, tap->width, sizeof(float));
    }
}

static int own_request(void *context, const dc_sequence *sequence, int position)
{
    return sequence->tag;
}

static void ignore_dump(void *context, const dc_op_dump *dump)
{
}

static dc_sequence *random_sequence(const live_setup *setup, int tag, int vocab)
{
    const live_request *request = &setup->requests[tag];
    dc_ints ids = { 0 };
    for (int i = 0; i < request->length; i++)
        DC_PUSH(ids, (int)(dc_random_at(100 * setup->seed + tag, i) % vocab));
    dc_sequence *sequence = dc_sequence_new(tag, &ids, &request->generate);
    free(ids.at);
    return sequence;
}

static void run_steps(live_run *run, const dc_engine_options *options)
{
    FILE *file = tmpfile();
    dc_recorder recorder = dc_recorder_begin(file, run->graph, &options->settings);
    dc_digest *digest = dc_digest_sha256(), *logits = dc_digest_sha256();
    run->sequences[0]->logits_digest = logits;
    while (dc_engine_n_unfinished(run->engine)) {
        OK(dc_engine_step(run->engine, &err));
        dc_step step = dc_engine_last_step(run->engine);
        run->max_batch = DC_MAX(run->max_batch, step.n_slices);
        if (options->unrecorded) continue;
        OK(dc_recorder_add(&recorder, &step, &err));
        dc_digest_add(digest, step.fingerprints,
                      sizeof *step.fingerprints * run->graph->taps.n * step.n_rows);
        for (int i = 0; i < step.n_anomalies; i++)
            DC_PUSH(run->anomalies, step.anomalies[i]);
    }
    run->sequences[0]->logits_digest = NULL;
    run->logits = dc_digest_finish(logits);
    run->fingerprints = dc_digest_finish(digest);
    dc_recorder_end(&recorder, NULL);
    fflush(file);
    OK(dc_recording_open(&run->recording, fileno(file), &err));
    run->track = dc_recording_track(run->recording, 0);
    fclose(file);
}

live_run *serve(const dc_model *model, const live_setup *setup)
{
    live_run *run = dc_alloc(1, sizeof *run);
    run->graph = &model->graph;
    run->n_positions = setup->requests[0].length + setup->requests[0].generate.max_tokens;
    run->rows = dc_alloc((size_t)run->n_positions * model->graph.taps.n, sizeof *run->rows);

    dc_tokenizer *tokenizer = dc_tokenizer_of_bytes();
    double share = setup->share > 0 ? setup->share : 1;
    dc_audit_options audit = {
        { share, share, share }, ~setup->spared_ops, { -1, -1 }, own_request, ignore_dump
    };
    dc_engine_options options = { setup->settings, N_PAGES, N_POSITIONS, .tokenizer = tokenizer,
                                  .unrecorded = setup->unrecorded };
    options.settings.backend = DC_BACKEND_CPU;
    options.settings.threads = DC_MAX(setup->settings.threads, 1);
    options.settings.batch = DC_MAX(setup->settings.batch, 1);
    options.settings.tp = DC_MAX(setup->settings.tp, 1);
    if (setup->audits) options.audit = &audit;
    if (setup->captures) options.observer = (dc_observer){ wants_all, keep_rows, run };
    OK(dc_engine_new(&run->engine, model, &options, &err));
    for (int i = 0; i < MAX_LIVE_REQUESTS && setup->requests[i].length; i++) {
        run->sequences[i] = random_sequence(setup, i, model->config.vocab);
        dc_engine_submit(run->engine, run->sequences[i]);
    }
    run_steps(run, &options);
    run->n_shared_calls = dc_engine_placement(run->engine)->devices.at[0]->n_shared_calls;
    if (setup->audits) run->audit = *dc_auditor_stats(dc_engine_auditor(run->engine));
    dc_engine_free(run->engine);
    run->engine = NULL;
    dc_tokenizer_free(tokenizer);
    return run;
}

void free_live_run(live_run *run)
{
    for (int i = 0; i < run->n_positions * run->graph->taps.n; i++)
        free(run->rows[i]);
    for (int i = 0; i < MAX_LIVE_REQUESTS; i++)
        dc_sequence_free(run->sequences[i]);
    dc_recording_free(run->recording);
    free(run->rows);
    free(run->anomalies.at);
    free(run);
}

const float *live_row(const live_run *run, const char *tap, int position)
{
    int index = dc_graph_find(run->graph, tap);
    ck_assert_msg(index >= 0, "there is no tap %s", tap);
    return position < run->n_positions ? run->rows[position * run->graph->taps.n + index] : NULL;
}

const dc_violation *first_violation(const dc_audit_stats *stats)
{
    const dc_violation *first = NULL;
    for (const dc_violation *v = stats->violations; v < stats->violations + DC_N_OPS; v++)
        if (v->n_elements && (!first || v->at.tap < first->at.tap)) first = v;
    return first;
}
