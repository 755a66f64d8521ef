#include "engine/engine.h"

#include "engine/debug/faults/faults.h"
#include "engine/exec/record.h"
#include "engine/serve/sampler.h"

#include <string.h>

struct dc_engine {
    const dc_model *model;
    dc_placement placement;
    dc_scheduler scheduler;
    dc_batch batch;
    dc_pass pass;
    const dc_tokenizer *tokenizer;
    json_t *tuning;
    dc_faults *faults; /* or NULL, as is the auditor */
    dc_auditor *auditor;
    float *logits, *scores; /* one row each */
    int scores_tap, n_positions;
    bool uses_graphs, has_scans;
};

static dc_status start(dc_engine *e, const dc_engine_options *options, dc_error *err)
{
    const dc_engine_settings *s = &options->settings;
    dc_pass *p = &e->pass;
    DC_TRY(dc_placement_open(&e->placement, s, err));
    if (options->resident) DC_TRY(dc_resident_lend(options->resident, &e->placement, s, err));
    p->comm = e->placement.comm;
    p->vendor_matmul = e->placement.vendor_matmul;
    dc_rank_options load = { p->graph,
                             e->model->checkpoint,
                             p->sharding,
                             p->numerics.dtype,
                             options->n_pages,
                             options->n_positions,
                             s->batch * (s->speculate ? 2 : 1) };
    for (int r = 0; r < s->tp; r++) {
        dc_device *device = p->comm->devices[r];
        if (device) {
            device->fills = options->fills;
            device->fill_byte = options->fill_byte;
        }
        dc_rank_load(&p->ranks[r], r, device, r && device == p->ranks[0].device ? p->ranks : NULL,
                     &load);
    }
    DC_TRY(p->comm->calls->wait(p->comm, err));
    e->faults =
        dc_faults_plant(&s->faults, p, &e->scheduler, options->n_pages, options->n_positions);
    if (options->audit)
        e->auditor = dc_auditor_new(options->audit, p, options->n_pages, e->tokenizer);
    bool tunes =
        dc_is_tuned(p->numerics, DC_OP_MATMUL) && (s->autotune || options->tuning.imported);
    if (tunes) DC_TRY(dc_tune(&e->tuning, p, &options->tuning, err));
    e->uses_graphs = s->cuda_graphs;
    p->fuses = !s->unfused && e->placement.devices.at[0]->backend->fuses;
    for (int i = 0; i < e->placement.devices.n; i++) {
        dc_device *device = e->placement.devices.at[i];
        device->is_unfused = s->unfused;
        /* Only steps are evidence about a run. */
        device->n_shared_calls = device->n_fused_ops = device->n_graph_launches = 0;
    }
    return DC_OK;
}

static dc_status check_attention(const dc_tap *tap, bool on_tensor_cores, dc_error *err)
{
    dc_latent_shape latent = tap->attention.latent;
    if (latent.rank + latent.rope_dim > DC_MAX_LATENT_DIM)
        return dc_fail(
            err, "kv_lora_rank and qk_rope_head_dim add up to %d, and the engine's limit is %d",
            latent.rank + latent.rope_dim, DC_MAX_LATENT_DIM);
    if (on_tensor_cores && latent.rank)
        return dc_fail(err,
                       "tensor_core_attention has no kernel for this model's latent attention");
    if (on_tensor_cores && tap->heads.dim % DC_MMA_HEAD_UNIT)
        return dc_fail(err,
                       "tensor_core_attention needs heads whose width is a multiple of %d, and "
                       "this model's are %d wide",
                       DC_MMA_HEAD_UNIT, tap->heads.dim);
    return DC_OK;
}

dc_status dc_engine_new(dc_engine **out, const dc_model *model, const dc_engine_options *options,
                        dc_error *err)
{
    const dc_engine_settings *s = &options->settings;
    dc_engine *e = dc_alloc(1, sizeof *e);
    e->scheduler = (dc_scheduler){ s->batch, s->prefill_chunk, s->prefix_cache,
                                   dc_kv_pool_new(options->n_pages), s->speculate };
    e->model = model;
    e->has_scans = dc_graph_ops(&model->graph) >> DC_OP_SCAN & 1;
    e->n_positions = options->n_positions;
    e->tokenizer = options->tokenizer;
    e->logits = dc_alloc(model->config.vocab, sizeof(float));
    e->scores = dc_alloc(model->config.vocab, sizeof(float));
    e->scores_tap = dc_graph_find_role(&model->graph, DC_ROLE_SAMPLER);
    e->pass = (dc_pass){ .graph = &model->graph,
                         .sharding = dc_sharding_of(s->tp, dc_engine_numerics(s)),
                         .numerics = dc_engine_numerics(s),
                         .ranks = dc_alloc(s->tp, sizeof(dc_rank)),
                         .recording = !options->unrecorded,
                         .observer = options->observer,
                         .plans = dc_alloc((size_t)model->graph.taps.n * s->tp, sizeof(dc_plan)) };
    dc_status st = DC_OK;
    for (int i = 0; i < model->graph.taps.n && st == DC_OK; i++)
        if (model->graph.taps.at[i].op == DC_OP_ATTENTION)
            st = check_attention(&model->graph.taps.at[i], s->tensor_core_attention, err);
    if (st == DC_OK) st = start(e, options, err);
    if (st != DC_OK) dc_engine_free(e);
    *out = st == DC_OK ? e : NULL;
    return st;
}

void dc_engine_free(dc_engine *e)
{
    if (!e) return;
    dc_auditor_free(e->auditor);
    dc_faults_free(e->faults);
    dc_pass_release(&e->pass);
    dc_placement_release(&e->placement);
    dc_scheduler_release(&e->scheduler);
    json_decref(e->tuning);
    void *owned[] = { e->scores,
                      e->logits,
                      e->batch.tokens.at,
                      e->batch.positions.at,
                      e->batch.slots.at,
                      e->batch.first_page.at,
                      e->batch.pages.at,
                      e->batch.outputs.at,
                      e->batch.angles.at,
                      e->batch.scans.at,
                      e };
    for (int i = 0; i < DC_COUNT(owned); i++)
        free(owned[i]);
}

void dc_engine_submit(dc_engine *e, dc_sequence *sequence)
{
    int length = sequence->n_prompt + DC_MAX(sequence->generate.max_tokens, sequence->forced.n);
    sequence->rope_table = dc_rope_table_for(&e->model->config.rope, length);
    DC_PUSH(e->scheduler.queue, sequence);
}

void dc_engine_cancel(dc_engine *e, dc_sequence *sequence)
{
    sequence->finish = DC_CANCELLED;
    dc_scheduler_sweep(&e->scheduler);
}

int dc_engine_n_unfinished(const dc_engine *e)
{
    return e->scheduler.queue.n;
}

static void lay_out(dc_engine *e)
{
    dc_batch *b = &e->batch;
    const dc_slice *slices = e->scheduler.step.at;
    int n_slices = e->scheduler.step.n;
    bool has_tables = dc_rope_n_tables(&e->model->config.rope) > 1;
    b->tokens.n = b->positions.n = b->slots.n = b->first_page.n = b->pages.n = b->outputs.n = 0;
    b->n_sequences = n_slices;
    b->scans.n = b->angles.n = b->max_keys = b->n_padding = 0;
    b->has_prefill = false;
    for (const dc_slice *slice = slices; slice < slices + n_slices; slice++) {
        const dc_sequence *s = slice->sequence;
        b->has_prefill |= slice->scan.is_prefill;
        if (e->has_scans)
            DC_PUSH(b->scans,
                    (dc_scan_sequence){ b->tokens.n, slice->n_rows, .state = s->state,
                                        .start = slice->scan.start,
                                        .is_blank = slice->scan.start == 0, .keep = s->n_scanned,
                                        .scratch = e->scheduler.max_batch + s->state,
                                        .is_prefill = slice->scan.is_prefill });
        for (int position = slice->first; position < slice->first + slice->n_rows; position++) {
            if (position >= dc_sequence_frontier(s)) DC_PUSH(b->outputs, b->tokens.n);
            DC_PUSH(b->tokens, s->tokens.at[position]);
            DC_PUSH(b->positions, position);
            DC_PUSH(b->slots, s->pages.at[position / DC_PAGE] * DC_PAGE + position % DC_PAGE);
            DC_PUSH(b->first_page, b->pages.n);
            if (has_tables) DC_PUSH(b->angles, s->rope_table * e->n_positions + position);
        }
        for (int i = 0; i < s->pages.n; i++)
            DC_PUSH(b->pages, s->pages.at[i]);

        b->max_keys = DC_MAX(b->max_keys, slice->first + slice->n_rows);
    }
}

/* Engines keep graphs for decode steps of 1, 2, 4 and each multiple of 8 sequences, and pad a step
 * to the next of those sizes. Invariant plans would not notice, so they are spared the work. */
static void choose_graph(dc_engine *e)
{
    dc_batch *b = &e->batch;
    int n = b->n_sequences;
    bool is_graph = e->uses_graphs && b->tokens.n == n;
    for (int i = 0; i < e->placement.devices.n; i++)
        e->placement.devices.at[i]->uses_graphs = is_graph;
    if (!is_graph || !e->pass.numerics.tuned_ops) return;
    b->n_sequences = n <= 2 ? n : DC_ROUND_UP(n, n <= 4 ? 4 : 8);
    b->n_padding = b->n_sequences - n;
    if (b->scans.n) b->scans.at[n - 1].n_copies = b->n_padding;
    dc_ints *by_row[] = { &b->tokens, &b->positions, &b->slots, &b->first_page, &b->angles };
    for (int i = 0; i < DC_COUNT(by_row) && by_row[i]->n; i++)
        for (int last = by_row[i]->at[n - 1]; by_row[i]->n < b->n_sequences;)
            DC_PUSH(*by_row[i], last);
}

static dc_choice sample(dc_engine *e, const dc_sequence *s, const dc_sequence *penalised_as)
{
    int vocab = e->pass.vocab, position = dc_sequence_frontier(s) + 1;
    memcpy(e->scores, e->logits, vocab * sizeof(float));
    dc_sampler_penalise(e->scores, vocab, penalised_as);
    dc_sampler_heat(e->scores, vocab, &s->generate);
    return dc_sampler_choose(e->scores, vocab, &s->generate,
                             e->faults ? dc_faults_draw_position(e->faults, s, position)
                                       : position);
}

/* Plain greedy decoding needs only what the device found. All else is done on the host. Which of
 * the two it is never depends on who is looking. */
static dc_choice choose(dc_engine *e, const dc_sequence *s, int output)
{
    const dc_sequence *penalised_as = e->faults ? dc_faults_penalised_as(e->faults, s) : s;
    dc_top top = e->pass.tops[output];
    dc_choice choice = { .token = top.token, .margin = top.margin, .n_ties = top.n_ties };
    bool is_plain =
        dc_sampler_is_plain(&s->generate) && dc_sampler_is_plain(&penalised_as->generate);
    if (s->logits_digest || s->forced.n || !is_plain)
        dc_pass_read_logits(e->logits, &e->pass, output);
    if (s->logits_digest) dc_digest_add(s->logits_digest, e->logits, e->pass.vocab * sizeof(float));
    if (!is_plain) choice = sample(e, s, penalised_as);
    int next = s->forced.n ? s->forced.at[s->choices.n] : choice.token;
    choice.logprob =
        (next == top.token ? 0.0f : e->logits[next] - e->logits[top.token]) - top.log_sum;
    dc_record_host_row(&e->pass, e->scores_tap, output, is_plain ? NULL : e->scores);
    return choice;
}

/* What a sequence holds for the row at `position`; -1 where it holds nothing. */
static float outcome_of(const dc_sequence *s, int position, dc_op op)
{
    int index = position + 1 - s->n_prompt;
    if (op == DC_OP_STOP) return (float)(index + 1 < s->choices.n ? DC_UNFINISHED : s->finish);
    if (op == DC_OP_APPEND)
        return position + 1 < s->tokens.n ? (float)s->tokens.at[position + 1] : -1;
    if (index >= s->choices.n) return -1;
    const dc_choice *choice = &s->choices.at[index];
    return op == DC_OP_SAMPLE ? (float)choice->token : dc_round(choice->logprob, DC_FP32);
}

/* The taps after `scores` are read from the sequences when nothing is left to do, so that they show
 * whatever happened to a token after it was chosen. */
static void record_outcomes(dc_engine *e)
{
    const dc_graph *graph = e->pass.graph;
    const dc_slice *slice = e->scheduler.step.at;
    for (int output = 0, first_row = 0; output < e->batch.outputs.n; output++) {
        int row = e->batch.outputs.at[output];
        while (row >= first_row + slice->n_rows)
            first_row += slice++->n_rows;
        int position = slice->first + row - first_row;
        for (int tap = e->scores_tap + 1; position < dc_slice_end(slice) && tap < graph->taps.n;
             tap++) {
            float value = outcome_of(slice->sequence, position, graph->taps.at[tap].op);
            dc_record_host_row(&e->pass, tap, output, &value);
        }
    }
}

/* Each row that predicts a token chooses it as a plain step would, so a draft changes no choice.
 * The rows after one that chose otherwise than the draft are void. Returns the number of outputs.
 */
static int extend(dc_engine *e, dc_slice *slice, int first_output)
{
    dc_sequence *s = slice->sequence;
    int n_outputs = DC_MAX(dc_slice_end(slice) - dc_sequence_frontier(s), 0), n_used = 0;
    for (bool goes_on = true; goes_on && n_used < n_outputs; n_used++)
        goes_on = dc_sequence_append(s, choose(e, s, first_output + n_used), &e->model->config.eos,
                                     e->tokenizer);
    slice->n_rejected = n_outputs - n_used;
    return n_outputs;
}

dc_status dc_engine_step(dc_engine *e, dc_error *err)
{
    dc_scheduler *scheduler = &e->scheduler;
    DC_TRY(dc_scheduler_plan(scheduler, err));
    lay_out(e);
    if (e->faults) dc_faults_begin_step(e->faults, &e->batch);
    choose_graph(e);
    if (e->auditor) dc_auditor_begin_step(e->auditor, scheduler->step.at, scheduler->step.n);
    DC_TRY(dc_pass_run(&e->pass, &e->batch, err));
    for (int i = 0, output = 0; i < scheduler->step.n; i++)
        output += extend(e, &scheduler->step.at[i], output);
    if (e->faults) dc_faults_end_step(e->faults);
    dc_scheduler_advance(scheduler);
    record_outcomes(e);
    return e->pass.comm->calls->wait(e->pass.comm, err);
}

dc_step dc_engine_last_step(const dc_engine *e)
{
    const dc_pass *p = &e->pass;
    return (dc_step){ .slices = e->scheduler.step.at,
                      .n_slices = e->scheduler.step.n,
                      .n_rows = e->batch.tokens.n,
                      .batch = &e->batch,
                      .fingerprints = p->fingerprints,
                      .plans = p->plans,
                      .anomalies = p->anomalies.at,
                      .n_anomalies = p->anomalies.n };
}

const dc_scheduler *dc_engine_scheduler(const dc_engine *e)
{
    return &e->scheduler;
}

json_t *dc_engine_tuning(const dc_engine *e)
{
    return e->tuning;
}

const dc_placement *dc_engine_placement(const dc_engine *e)
{
    return &e->placement;
}

json_t *dc_engine_export_tuning(const dc_engine *e)
{
    json_t *file = json_deep_copy(e->tuning);
    if (e->faults) dc_faults_export_tuning(e->faults, file);
    return file;
}

const dc_auditor *dc_engine_auditor(const dc_engine *e)
{
    return e->auditor;
}
