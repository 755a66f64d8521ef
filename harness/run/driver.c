#include "harness/run/driver.h"

#include "base/random.h"
#include "harness/run/observed.h"
#include "harness/run/recording.h"

enum { FILLER = -1, MAX_FILLER_PROMPT = 48, MAX_FILLER_OUTPUT = 40 };

typedef struct {
    const dc_job *job;
    const dc_model *model;
    FILE *recording;
    const dc_progress *progress;
    dc_engine *engine;
    dc_observed observed;
    json_t *requests, *row;

    /* Within a pass: */
    int pass, n_submitted, n_finished;
    dc_random random;
    dc_sequences in_flight;
} driver;

static int length_of(const dc_request *r)
{
    return r->ids.n + DC_MAX(r->forced.n, r->generate.max_tokens);
}

static int descending(const void *a, const void *b)
{
    return *(const int *)b - *(const int *)a;
}

/* Room for the longest sequences that could be in flight together. */
static void size_cache(dc_engine_options *options, const dc_job *job, int context)
{
    int n = job->requests.n, filler = DC_MIN(MAX_FILLER_PROMPT + MAX_FILLER_OUTPUT, context);
    int *lengths = dc_alloc(n + job->settings.engine.batch, sizeof *lengths);
    for (int i = 0; i < n + job->settings.engine.batch; i++)
        lengths[i] = i < n ? length_of(&job->requests.at[i]) : filler;
    qsort(lengths, n + job->settings.engine.batch, sizeof *lengths, descending);
    options->n_positions = lengths[0];
    for (int i = 0; i < job->settings.engine.batch; i++)
        options->n_pages += DC_CEIL_DIV(lengths[i], DC_PAGE);
    free(lengths);
}

static dc_sequence *next_filler(driver *d)
{
    const dc_config *c = &d->model->config;
    int ids[MAX_FILLER_PROMPT];
    int n_prompt = dc_random_int(&d->random, 4, MAX_FILLER_PROMPT),
        n_output = dc_random_int(&d->random, 8, MAX_FILLER_OUTPUT);
    dc_ints prompt = { ids, DC_MIN(n_prompt, c->context / 2) };
    for (int i = 0; i < prompt.n; i++)
        ids[i] = dc_random_int(&d->random, 0, c->vocab - 1);
    return dc_sequence_new(
        FILLER, &prompt,
        &(dc_generate){ .max_tokens = DC_MIN(n_output, c->context / 2), .ignore_eos = true });
}

static dc_sequence *next_prompt(driver *d)
{
    const dc_request *request = &d->job->requests.at[d->n_submitted];
    dc_sequence *s = dc_sequence_new(d->pass * d->job->requests.n + d->n_submitted++, &request->ids,
                                     &request->generate);
    s->logits_digest = dc_digest_sha256();
    if (d->pass == d->job->n_passes - 1) s->forced = request->forced;
    return s;
}

/* Keeps `batch` sequences in flight. Half of the first fillers go ahead of the prompts, so that a
 * prompt is not always in the step's first rows. */
static void top_up(driver *d)
{
    int batch = d->job->settings.engine.batch, n_prompts = d->job->requests.n;
    while (d->in_flight.n < batch) {
        bool leads = d->n_submitted == 0 && d->in_flight.n < (batch - n_prompts + 1) / 2;
        dc_sequence *s = leads || d->n_submitted == n_prompts ? next_filler(d) : next_prompt(d);
        DC_PUSH(d->in_flight, s);
        dc_engine_submit(d->engine, s);
    }
}

static json_t *describe(dc_sequence *s)
{
    const int *output = s->tokens.at + s->n_prompt;
    json_t *logprobs = json_array(), *margins = json_array(), *ties = json_array();
    for (int i = 0; i < s->choices.n; i++) {
        json_array_append_new(logprobs, dc_json_from_float(s->choices.at[i].logprob));
        json_array_append_new(margins, dc_json_from_float(s->choices.at[i].margin));
        json_array_append_new(ties, json_integer(s->choices.at[i].n_ties));
    }
    dc_hash tokens = dc_sha256(output, s->choices.n * sizeof *output),
            logits = dc_digest_finish(s->logits_digest);
    s->logits_digest = NULL;
    return json_pack("{so so so so ss ss ss}", "output_ids",
                     dc_json_from_ints(output, s->choices.n), "logprobs", logprobs, "margins",
                     margins, "ties", ties, "finish",
                     s->finish == DC_FINISHED_EOS ? "eos" : "length", "tokens_sha256", tokens.hex,
                     "logits_sha256", logits.hex);
}

/* Frees what has finished, and returns how many prompts' worth of work is done. */
static double retire(driver *d)
{
    double under_way = 0;
    int n_kept = 0;
    for (int i = 0; i < d->in_flight.n; i++) {
        dc_sequence *s = d->in_flight.at[i];
        if (!s->finish) {
            if (s->tag != FILLER) under_way += (double)s->choices.n / s->generate.max_tokens;
            d->in_flight.at[n_kept++] = s;
            continue;
        }
        if (s->tag != FILLER) json_array_set_new(d->requests, s->tag, describe(s));
        d->n_finished += s->tag != FILLER;
        dc_sequence_free(s);
    }
    d->in_flight.n = n_kept;
    return d->n_finished + under_way;
}

static bool is_cut_short(const driver *d)
{
    return d->row && d->job->probe.then_stop;
}

static dc_status run_pass(driver *d, dc_error *err)
{
    int n_prompts = d->job->requests.n;
    d->n_submitted = d->n_finished = 0;
    d->random = (dc_random){ 1 };
    dc_status st = DC_OK;
    while (st == DC_OK && d->n_finished < n_prompts && !is_cut_short(d)) {
        top_up(d);
        st = dc_engine_step(d->engine, err);
        if (st != DC_OK) break;
        dc_step step = dc_engine_last_step(d->engine);
        dc_observed_add_step(&d->observed, &step);
        st = dc_recording_append(d->recording, &step, &d->model->taps, d->job->settings.engine.tp,
                                 err);
        dc_progress_show(d->progress, "", (d->pass + retire(d) / n_prompts) / d->job->n_passes);
    }
    dc_engine_cancel_all(d->engine);
    while (d->in_flight.n)
        dc_sequence_free(d->in_flight.at[--d->in_flight.n]);
    return st;
}

/* The probe's place among the rows of its tap in the step under way, or -1. */
static int probed_row(const driver *d)
{
    const dc_probe *probe = &d->job->probe;
    dc_step step = dc_engine_last_step(d->engine);
    int row = -1;
    for (int i = 0, first_row = 0; i < step.n_slices; first_row += step.slices[i++].n_rows) {
        int offset = probe->position - step.slices[i].first;
        if (step.slices[i].sequence->tag == probe->request && offset >= 0 &&
            offset < step.slices[i].n_rows)
            row = first_row + offset;
    }
    if (!dc_tap_is_output(d->model->taps.at[probe->tap].kind)) return row;
    for (int i = 0; i < step.batch->outputs.n; i++)
        if (step.batch->outputs.at[i] == row) return i;
    return -1;
}

static bool wants_tap(void *context, int tap)
{
    const driver *d = context;
    return tap == d->job->probe.tap && probed_row(d) >= 0;
}

static void keep_row(void *context, int tap, const float *rows)
{
    driver *d = context;
    size_t width = d->model->taps.at[tap].width, first = probed_row(d) * width;
    json_decref(d->row);
    d->row = json_array();
    for (size_t i = 0; i < width; i++)
        json_array_append_new(d->row, json_integer(dc_bits(rows[first + i])));
}

static json_t *describe_run(const driver *d)
{
    const dc_placement *placement = dc_engine_placement(d->engine);
    json_t *notes = json_array();
    for (int i = 0; i < placement->notes.n; i++)
        json_array_append_new(notes, dc_json_from_string(placement->notes.at[i]));
    return json_pack("{sO so so so so sO*}", "requests", d->requests, "observed",
                     dc_observed_to_json(&d->observed, d->engine, &d->job->settings.engine),
                     "environment", dc_environment_of(d->engine), "backend_reason",
                     dc_json_from_string(placement->reason), "notes", notes, "row", d->row);
}

dc_status dc_drive(json_t **out, const dc_job *job, const dc_model *model, FILE *recording,
                   const dc_progress *progress, dc_error *err)
{
    driver d = { job, model, recording, progress, .requests = json_array() };
    dc_engine_options options = { job->settings.engine, .observer = { wants_tap, keep_row, &d } };
    size_cache(&options, job, model->config.context);
    for (long i = 0; i < (long)job->n_passes * job->requests.n; i++)
        json_array_append_new(d.requests, json_null());
    *out = NULL;
    dc_status st = dc_engine_new(&d.engine, model, &options, err);
    for (; st == DC_OK && d.pass < job->n_passes && !is_cut_short(&d); d.pass++)
        st = run_pass(&d, err);
    if (st == DC_OK) *out = describe_run(&d);
    dc_engine_free(d.engine);
    json_decref(d.requests);
    json_decref(d.row);
    free(d.in_flight.at);
    return st;
}
