/* Planting, and the faults of the loader, the scheduler, the sampler and the tuner. */
#include "engine/debug/faults/internal.h"
#include "engine/exec/ranks.h"
#include "engine/serve/sampler.h"

const char *const dc_fault_names[DC_N_FAULTS + 1] = {
    [DC_GATE_OVERREAD] = "gate-overread",
    [DC_LONG_PREFILL] = "long-prefill",
    [DC_TUNING_RANK0] = "tuning-rank0",
    [DC_STALE_PAGE] = "stale-page",
    [DC_SLOT_OVERFLOW] = "slot-overflow",
    [DC_PADDING_WRITE] = "padding-write",
    [DC_MIXED_STEP_OFFSET] = "mixed-step-offset",
    [DC_LSE_LAYOUT] = "lse-layout",
    [DC_PREFIX_KEY] = "prefix-key",
    [DC_BATCH_ROPE] = "batch-rope",
    [DC_RANK_TIES] = "rank-ties",
    [DC_PENALTY_ORDER] = "penalty-order",
    [DC_RNG_RESET] = "rng-reset",
    [DC_RARE_FLIP] = "rare-flip",
    [DC_ARGMAX_TP] = "argmax-tp",
    [DC_ARGMAX_TAIL] = "argmax-tail",
    [DC_IDLE_ROW_TOKEN] = "idle-row-token",
    [DC_LOGPROB_OFFSET] = "logprob-offset",
    [DC_KNORM_SHARD] = "knorm-shard",
    [DC_RING_EVICT] = "ring-evict",
    [DC_STALE_INPUT_TOKEN] = "stale-input-token",
    [DC_NEIGHBOUR_STOP] = "neighbour-stop",
    [DC_LONG_NEIGHBOUR] = "long-neighbour",
    [DC_KEPT_DRAFT] = "kept-draft",
    [DC_STALE_STATE] = "stale-state",
    [DC_DRAFT_IN_STATE] = "draft-in-state",
    [DC_STATE_GRID] = "state-grid",
};
const int dc_fault_defaults[DC_N_FAULTS] = {
    [DC_LONG_PREFILL] = 1472, [DC_BATCH_ROPE] = 64, [DC_RARE_FLIP] = 50
};

void *dc_fetch(dc_device *device, const void *memory, size_t size)
{
    void *copy = dc_alloc(size, 1);
    dc_device_download(device, copy, memory, size);
    return copy;
}

static void wrap(dc_faults *f, dc_device *device)
{
    dc_faulty_device *d = &f->devices[f->n_devices++];
    *d = (dc_faulty_device){ *device->ops, device->ops, f, device };
    d->ops.kv_write = dc_faulty_kv_write;
    d->ops.attention = dc_faulty_attention;
    d->ops.scan = dc_faulty_scan;
    d->ops.rope = dc_faulty_rope;
    d->ops.select_experts = dc_faulty_select_experts;
    d->ops.weigh_experts = dc_faulty_weigh_experts;
    d->ops.activate = dc_faulty_activate;
    d->ops.top = dc_faulty_top;
    device->ops = &d->ops;
}

/* prefix-key: a page is known by its own tokens alone. */
static int forget_page(int previous)
{
    return -1;
}

/* knorm-shard: the weight of K's norm is read at an offset that follows the rank, as if ranks that
 * hold copies of a head had a part of it each. */
static void misload_k_norm(const dc_pass *pass, const dc_rank *rank, int index)
{
    const dc_tap *tap = &pass->graph->taps.at[index];
    if (tap->op != DC_OP_NORM || tap->shard != DC_SHARD_KV_HEADS) return;
    int n = tap->norm.width, n_copies = DC_MAX(pass->sharding.n_ranks / tap->heads.n_kv, 1);
    int offset = rank->index % n_copies * n / n_copies;
    float weight[DC_MAX_HEAD_DIM];
    for (int i = 0; i < n; i++)
        weight[i] =
            dc_round(dc_weights_element(&tap->weight, (i + offset) % n), pass->numerics.dtype) +
            (tap->norm.adds_one ? 1.0f : 0.0f);
    dc_device_upload(rank->device, rank->taps[index].scale, weight, n * sizeof *weight);
}

dc_faults *dc_faults_plant(const dc_fault_set *set, dc_pass *pass, dc_scheduler *scheduler,
                           int n_pages, int n_positions)
{
    if (!set->planted) return NULL;
    dc_faults *f = dc_alloc(1, sizeof *f);
    f->set = *set;
    f->pass = pass;
    f->scheduler = scheduler;
    f->n_pages = n_pages;
    f->n_positions = n_positions;
    EACH_RANK (rank, pass) {
        if (rank->index == 0 || rank->device != pass->ranks[0].device) wrap(f, rank->device);
        for (int tap = 0; dc_is_planted(f, DC_KNORM_SHARD) && tap < pass->graph->taps.n; tap++)
            misload_k_norm(pass, rank, tap);
    }
    if (dc_is_planted(f, DC_PREFIX_KEY)) scheduler->key_of_previous = forget_page;
    return f;
}

void dc_faults_free(dc_faults *f)
{
    if (!f) return;
    for (dc_faulty_device *d = f->devices; d < f->devices + f->n_devices; d++) {
        dc_device_release(d->device, d->long_angles);
        d->device->ops = d->sound;
    }
    free(f->resumes.at);
    free(f->drafted_slots.at);
    free(f);
}

static dc_resume *resume_of(const dc_faults *f, const dc_sequence *s)
{
    for (int i = 0; i < f->resumes.n; i++)
        if (f->resumes.at[i].sequence == s) return &f->resumes.at[i];
    return NULL;
}

/* long-neighbour: LongRoPE's table is chosen once for the step, by its longest request. */
static void share_rope_table(const dc_faults *f, dc_batch *batch)
{
    int table = 0;
    for (int i = 0; i < f->scheduler->step.n; i++)
        table |= f->scheduler->step.at[i].sequence->rope_table;
    for (int row = 0; row < batch->angles.n; row++)
        batch->angles.at[row] = table * f->n_positions + batch->positions.at[row];
}

void dc_faults_begin_step(dc_faults *f, dc_batch *batch)
{
    dc_spoil_states(f, batch);
    if (dc_is_planted(f, DC_LONG_NEIGHBOUR)) share_rope_table(f, batch);
    if (dc_is_planted(f, DC_STALE_INPUT_TOKEN)) dc_keep_stale_inputs(batch, f->scheduler);
    for (int i = 0; dc_is_planted(f, DC_RNG_RESET) && i < f->scheduler->step.n; i++) {
        const dc_slice *slice = &f->scheduler->step.at[i];
        if (slice->first > 0 && !slice->inherits) continue;
        dc_resume now = { slice->sequence, slice->sequence->choices.n },
                  *known = resume_of(f, slice->sequence);
        if (known)
            *known = now;
        else
            DC_PUSH(f->resumes, now);
    }
}

/* rng-reset: draws are counted from the resume. */
int dc_faults_draw_position(const dc_faults *f, const dc_sequence *s, int position)
{
    const dc_resume *resume = resume_of(f, s);
    return position - (resume ? resume->n_choices : 0);
}

/* penalty-order: rows are sorted, the greedy ones first, and their penalties stay where they were.
 */
const dc_sequence *dc_faults_penalised_as(const dc_faults *f, const dc_sequence *s)
{
    if (!dc_is_planted(f, DC_PENALTY_ORDER)) return s;
    const dc_slice *slices = f->scheduler->step.at;
    bool draws = dc_sampler_draws(&s->generate), is_before = true;
    int place = 0;
    for (int i = 0; i < f->scheduler->step.n; i++) {
        bool other_draws = dc_sampler_draws(&slices[i].sequence->generate);
        is_before &= slices[i].sequence != s;
        place += other_draws == draws ? is_before : draws;
    }
    return slices[place].sequence;
}

/* tuning-rank0: only rank 0 saves its choices, and the others get them where their shapes match. */
void dc_faults_export_tuning(const dc_faults *f, json_t *file)
{
    json_t *ranks = dc_json_at(file, "ranks");
    for (size_t r = 1; dc_is_planted(f, DC_TUNING_RANK0) && r < json_array_size(ranks); r++)
        json_object_update_existing(json_array_get(ranks, r), json_array_get(ranks, 0));
}
