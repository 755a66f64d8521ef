#include "engine/engine.h"

struct dc_engine {
    dc_placement placement;
    dc_scheduler scheduler;
    dc_batch batch;
    dc_pass pass;
    float *logits; /* one row */
};

static dc_status start(dc_engine *e, const dc_engine_options *options, dc_error *err)
{
    const dc_engine_settings *s = &options->settings;
    dc_pass *p = &e->pass;
    DC_TRY(dc_placement_open(&e->placement, s, err));
    p->comm = e->placement.comm;
    p->vendor_matmul = e->placement.vendor_matmul;
    dc_rank_options load = { p->model, p->sharding, s->dtype, options->n_pages,
                             options->n_positions };
    for (int r = 0; r < s->tp; r++) {
        dc_device *device = p->comm->devices[r];
        dc_rank_load(&p->ranks[r], r, device, r && device == p->ranks[0].device ? p->ranks : NULL,
                     &load);
    }
    return p->comm->calls->wait(p->comm, err);
}

dc_status dc_engine_new(dc_engine **out, const dc_model *model, const dc_engine_options *options,
                        dc_error *err)
{
    const dc_engine_settings *s = &options->settings;
    dc_engine *e = dc_alloc(1, sizeof *e);
    e->scheduler = (dc_scheduler){ s->batch, s->prefill_chunk, dc_kv_pool_new(options->n_pages) };
    e->logits = dc_alloc(model->config.vocab, sizeof(float));
    e->pass = (dc_pass){ .model = model,
                         .sharding = dc_sharding_of(&model->config, s->tp, dc_engine_numerics(s)),
                         .numerics = dc_engine_numerics(s),
                         .ranks = dc_alloc(s->tp, sizeof(dc_rank)),
                         .recording = !options->unrecorded,
                         .observer = options->observer,
                         .plans = dc_alloc((size_t)model->taps.n * s->tp, sizeof(dc_plan)) };
    dc_status st = start(e, options, err);
    if (st != DC_OK) dc_engine_free(e);
    *out = st == DC_OK ? e : NULL;
    return st;
}

void dc_engine_free(dc_engine *e)
{
    if (!e) return;
    dc_pass *p = &e->pass;
    for (int r = 0; r < p->sharding.n_ranks; r++)
        dc_rank_release(&p->ranks[r], p->model);
    dc_placement_release(&e->placement);
    dc_scheduler_release(&e->scheduler);
    void *owned[] = { p->ranks,
                      p->plans,
                      p->fingerprints,
                      p->tops,
                      e->logits,
                      e->batch.tokens.at,
                      e->batch.positions.at,
                      e->batch.slots.at,
                      e->batch.first_page.at,
                      e->batch.pages.at,
                      e->batch.outputs.at,
                      e };
    for (int i = 0; i < DC_COUNT(owned); i++)
        free(owned[i]);
}

void dc_engine_submit(dc_engine *e, dc_sequence *sequence)
{
    DC_PUSH(e->scheduler.queue, sequence);
}

void dc_engine_cancel_all(dc_engine *e)
{
    for (int i = 0; i < e->scheduler.queue.n; i++)
        e->scheduler.queue.at[i]->finish = DC_FINISHED_LENGTH;
    e->scheduler.step.n = 0;
    dc_scheduler_advance(&e->scheduler);
}

int dc_engine_n_unfinished(const dc_engine *e)
{
    return e->scheduler.queue.n;
}

static bool predicts(const dc_slice *slice)
{
    return slice->first + slice->n_rows == slice->sequence->tokens.n;
}

static void lay_out(dc_batch *b, const dc_slice *slices, int n_slices)
{
    b->tokens.n = b->positions.n = b->slots.n = b->first_page.n = b->pages.n = b->outputs.n = 0;
    b->n_sequences = n_slices;
    b->max_keys = 0;
    for (const dc_slice *slice = slices; slice < slices + n_slices; slice++) {
        const dc_sequence *s = slice->sequence;
        for (int position = slice->first; position < slice->first + slice->n_rows; position++) {
            DC_PUSH(b->tokens, s->tokens.at[position]);
            DC_PUSH(b->positions, position);
            DC_PUSH(b->slots, s->pages.at[position / DC_PAGE] * DC_PAGE + position % DC_PAGE);
            DC_PUSH(b->first_page, b->pages.n);
        }
        for (int i = 0; i < s->pages.n; i++)
            DC_PUSH(b->pages, s->pages.at[i]);
        if (predicts(slice)) DC_PUSH(b->outputs, b->tokens.n - 1);
        b->max_keys = DC_MAX(b->max_keys, slice->first + slice->n_rows);
    }
}

static dc_choice choose(dc_engine *e, const dc_sequence *s, int output)
{
    dc_top top = e->pass.tops[output];
    if (s->logits_digest) {
        dc_pass_read_logits(e->logits, &e->pass, output);
        dc_digest_add(s->logits_digest, e->logits, e->pass.model->config.vocab * sizeof(float));
    }
    return (dc_choice){ top.token, 0.0f - top.log_sum, top.margin, top.n_ties };
}

dc_status dc_engine_step(dc_engine *e, dc_error *err)
{
    dc_scheduler *scheduler = &e->scheduler;
    DC_TRY(dc_scheduler_plan(scheduler, err));
    lay_out(&e->batch, scheduler->step.at, scheduler->step.n);
    DC_TRY(dc_pass_run(&e->pass, &e->batch, err));

    dc_ints tokens = { 0 };
    for (int i = 0; i < scheduler->step.n; i++) {
        dc_sequence *sequence = scheduler->step.at[i].sequence;
        if (!predicts(&scheduler->step.at[i])) continue;
        dc_choice choice = choose(e, sequence, tokens.n);
        DC_PUSH(tokens, choice.token);
        dc_sequence_append(sequence, choice, &e->pass.model->config.eos);
    }
    dc_pass_record_tokens(&e->pass, tokens.at);
    free(tokens.at);
    dc_scheduler_advance(scheduler);
    return e->pass.comm->calls->wait(e->pass.comm, err);
}

dc_step dc_engine_last_step(const dc_engine *e)
{
    return (dc_step){ e->scheduler.step.at, e->scheduler.step.n, e->batch.tokens.n, &e->batch,
                      e->pass.fingerprints, e->pass.plans };
}

const dc_placement *dc_engine_placement(const dc_engine *e)
{
    return &e->placement;
}
