#include "harness/target/worker/driver.h"

#include "base/clock.h"
#include "harness/target/worker/arrivals.h"
#include "harness/target/worker/inspection.h"
#include "harness/target/worker/observed.h"
#include "harness/target/worker/recorder.h"

typedef struct {
    const dc_job *job;
    const dc_model *model;
    const dc_progress *progress;
    dc_recorder recorder;
    dc_engine *engine;
    dc_observed observed;
    dc_inspection inspection;
    json_t *requests;
    struct {
        int batch, n_cached;
    } * seen; /* by request: the evidence that it shared a step, or hit the cache */
    long n_finished, n_tokens, n_tokens_wanted;
} driver;

/* When tokens are scored as a prompt, the output is what the model would have chosen. */
static json_t *describe(dc_sequence *s, bool is_scored)
{
    static const char *const finishes[] = {
        [DC_FINISHED_LENGTH] = "length", [DC_FINISHED_EOS] = "eos", [DC_FINISHED_STOP] = "stop"
    };
    json_t *logprobs = json_array(), *margins = json_array(), *ties = json_array();
    int *output = dc_alloc(s->choices.n, sizeof *output);
    for (int i = 0; i < s->choices.n; i++) {
        output[i] = is_scored ? s->choices.at[i].token : s->tokens.at[s->n_prompt + i];
        json_array_append_new(logprobs, dc_json_from_float(s->choices.at[i].logprob));
        json_array_append_new(margins, dc_json_from_float(s->choices.at[i].margin));
        json_array_append_new(ties, json_integer(s->choices.at[i].n_ties));
    }
    dc_hash tokens = dc_sha256(output, s->choices.n * sizeof *output),
            logits = dc_digest_finish(s->logits_digest);
    s->logits_digest = NULL;
    json_t *json =
        json_pack("{si so so so so ss ss ss}", "prompt_tokens", s->n_prompt, "output_ids",
                  dc_json_from_ints(output, s->choices.n), "logprobs", logprobs, "margins", margins,
                  "ties", ties, "finish", finishes[s->finish], "tokens_sha256", tokens.hex,
                  "logits_sha256", logits.hex);
    free(output);
    return json;
}

static dc_status take_step(driver *d, dc_error *err)
{
    double start = dc_seconds();
    DC_TRY(dc_engine_step(d->engine, err));
    d->observed.seconds += dc_seconds() - start;
    dc_step step = dc_engine_last_step(d->engine);
    dc_observed_add_step(&d->observed, &step, d->recorder.n_steps);
    DC_TRY(dc_recorder_add(&d->recorder, &step, err));
    for (int i = 0; i < step.n_slices; i++) {
        dc_sequence *s = step.slices[i].sequence;
        if (s->tag < 0) continue;
        d->n_tokens += 1 + step.slices[i].n_drafts - step.slices[i].n_rejected;
        d->n_finished += s->finish != DC_UNFINISHED;
        d->seen[s->tag].batch = DC_MAX(d->seen[s->tag].batch, step.n_slices);
        if (step.slices[i].inherits) d->seen[s->tag].n_cached += step.slices[i].first;
        if (!s->finish) continue;
        json_t *json = describe(s, d->job->settings.workload.decode_vs_prefill);
        dc_json_extend(json, json_pack("{si si}", "batch", d->seen[s->tag].batch, "cached_tokens",
                                       d->seen[s->tag].n_cached));
        json_array_set_new(d->requests, s->tag, json);
    }
    dc_progress_show(d->progress, "", DC_MIN((double)d->n_tokens / (double)d->n_tokens_wanted, 1));
    return DC_OK;
}

/* What `history` asks for, before the first pass. */
static dc_status run_earlier(driver *d, dc_error *err)
{
    dc_sequences all = { 0 };
    for (int i = 0; i < d->job->earlier.n; i++) {
        const dc_request *r = &d->job->earlier.at[i];
        DC_PUSH(all, dc_sequence_new(DC_NOT_COMPARED, &r->ids, &r->generate));
        dc_engine_submit(d->engine, all.at[i]);
    }
    dc_status st = DC_OK;
    while (st == DC_OK && dc_engine_n_unfinished(d->engine))
        st = take_step(d, err);
    for (int i = 0; i < all.n; i++) {
        dc_observed_add_earlier(&d->observed, all.at[i]);
        dc_sequence_free(all.at[i]);
    }
    free(all.at);
    return st;
}

static dc_status run_pass(driver *d, int pass, dc_error *err)
{
    dc_script *script = dc_script_new(d->job, &d->model->config, d->engine, pass);
    dc_status st = DC_OK;
    while (st == DC_OK && d->n_finished < (pass + 1L) * d->job->requests.n) {
        d->observed.n_cancellations += dc_script_advance(script);
        st = take_step(d, err);
    }
    dc_script_free(script);
    return st;
}

static json_t *describe_run(const driver *d)
{
    const dc_placement *placement = dc_engine_placement(d->engine);
    json_t *notes = json_array();
    for (int i = 0; i < placement->notes.n; i++)
        json_array_append_new(notes, dc_json_from_string(placement->notes.at[i]));
    return json_pack("{sO so so so so sO* so*}", "requests", d->requests, "observed",
                     dc_observed_to_json(&d->observed, d->engine, d->job), "environment",
                     dc_environment_of(d->engine), "backend_reason",
                     dc_json_from_string(placement->reason), "notes", notes, "tuning",
                     dc_engine_tuning(d->engine), "tuning_export",
                     dc_engine_export_tuning(d->engine));
}

static bool has_stop_strings(const dc_job *job)
{
    const dc_requests *lists[] = { &job->requests, &job->background, &job->earlier };
    for (int l = 0; l < DC_COUNT(lists); l++)
        for (int i = 0; i < lists[l]->n; i++)
            if (lists[l]->at[i].generate.stop[0]) return true;
    return false;
}

dc_status dc_drive(json_t **out, const dc_job *job, const dc_model *model, dc_resident *resident,
                   FILE *recording, const dc_progress *progress, dc_error *err)
{
    const dc_engine_settings *settings = &job->settings.engine;
    int memory = job->settings.workload.history.memory;
    driver d = { job,
                 model,
                 progress,
                 dc_recorder_begin(recording, &model->graph, settings),
                 .observed.graph = &model->graph,
                 .requests = json_array(),
                 .seen = dc_alloc((size_t)job->n_passes * job->requests.n, sizeof *d.seen) };
    dc_engine_options options = { *settings, .tuning = job->tuning,
                                  .fills = memory != DC_MEMORY_UNTOUCHED,
                                  .fill_byte = memory == DC_MEMORY_NAN ? 0xff : 0,
                                  .resident = resident };
    dc_arrivals_size(&options, job, &model->config);
    d.observed.n_pages = options.n_pages;
    d.inspection = (dc_inspection){ job, model, recording, &d.engine };
    dc_inspection_attach(&d.inspection, &options);
    for (long i = 0; i < (long)job->n_passes * job->requests.n; i++) {
        json_array_append_new(d.requests, json_null());
        d.n_tokens_wanted += job->requests.at[i % job->requests.n].generate.max_tokens;
    }
    dc_tokenizer *tokenizer = NULL;
    dc_status st = has_stop_strings(job) ? dc_model_tokenizer(&tokenizer, model, err) : DC_OK;
    options.tokenizer = tokenizer;
    if (st == DC_OK) st = dc_engine_new(&d.engine, model, &options, err);
    if (st == DC_OK) st = run_earlier(&d, err);
    for (int pass = 0; st == DC_OK && pass < job->n_passes; pass++)
        st = run_pass(&d, pass, err);
    if (st == DC_OK) dc_recorder_end(&d.recorder, dc_engine_auditor(d.engine));
    *out = st == DC_OK ? describe_run(&d) : NULL;
    dc_engine_free(d.engine);
    dc_tokenizer_free(tokenizer);
    json_decref(d.requests);
    free(d.seen);

    return st;
}
