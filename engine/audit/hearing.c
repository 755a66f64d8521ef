#include "engine/audit/hearing.h"

#include "base/random.h"
#include "engine/audit/choice.h"

#include "engine/forward/ranks.h"

#define EACH_ROW(row, h) \
    for (const dc_audited_row *row = (h)->rows; row < (h)->rows + (h)->n_rows; row++)

static const dc_tap *tap_of(const dc_hearing *h)
{
    return &h->pass->model->taps.at[h->tap];
}

/* The sampler's taps are held one row at a time. */
const float *dc_hearing_row(const dc_hearing *h, const dc_audited_row *row, int tap, int rank)
{
    const dc_tap *t = &h->pass->model->taps.at[tap];
    size_t index = t->kind > DC_TAP_LOGITS ? 0 : t->kind == DC_TAP_LOGITS ? row->output : row->row;
    return dc_view_of(&h->views[t->kind], rank) + index * t->width;
}

static bool is_picked(const dc_hearing *h, int one, int other)
{
    uint64_t hash = dc_random_at(dc_random_at(dc_random_at(h->tap, h->step), one), other);
    return (double)(hash >> 11) * 0x1p-53 < h->share;
}

/* One rank's call of the op. */
typedef struct {
    dc_hearing *hearing;
    const dc_rank *rank;
    dc_op op;
    dc_call call;
    dc_span columns;       /* in each part */
    dc_operands *operands; /* by row */
    bool *is_sound;
} defendant;

static void judge(const defendant *d, const dc_audited_row *row, int column, float value,
                  dc_exact exact)
{
    dc_hearing *h = d->hearing;
    if (h->exact && !(h->parts && d->op == DC_OP_MATMUL)) h->exact[column] = exact;
    if (dc_ledger_admits(h->ledger, d->op, exact, value)) return;
    int place = dc_tap_is_output(tap_of(h)->kind) ? row->output : row->row;
    dc_spot spot = { h->tap, row->request, row->position, d->rank->index, h->step, place };
    dc_violation element = { 1, spot, column, value, exact, d->call.plan };
    if (dc_ledger_convict(h->ledger, d->op, &element)) h->convicted[d->op] = row;
}

/* By panels of columns, so that each column of weights is read once for all rows. */
static void judge_products(const defendant *d)
{
    const dc_hearing *h = d->hearing;
    const dc_tap *tap = tap_of(h);

    for (int part = 0; part < tap->n_parts; part++) {
        for (int i = d->columns.first; i < d->columns.first + d->columns.count; i++) {
            int column = part * dc_tap_part_width(tap) + i;
            if (!is_picked(h, column / DC_PANEL, d->rank->index)) continue;
            EACH_ROW (row, h) {
                if (!d->is_sound[row - h->rows]) continue;
                const float *result =
                    h->parts ? h->parts->apart[d->rank->index] + (size_t)row->row * tap->width
                             : dc_hearing_row(h, row, h->tap, d->rank->index);
                judge(d, row, column, result[column],
                      dc_recompute_product(h->weights, &d->call, &d->operands[row - h->rows],
                                           column));
            }
        }
    }
}

static void judge_reduction(const defendant *d)
{
    const dc_hearing *h = d->hearing;
    int width = tap_of(h)->width, n_ranks = h->pass->sharding.n_ranks;
    EACH_ROW (row, h) {
        if (!is_picked(h, row->row, -1)) continue;
        const float *sum = dc_hearing_row(h, row, h->tap, d->rank->index);
        for (int column = 0; column < width; column++) {
            float parts[DC_MAX_RANKS];
            for (int r = 0; r < n_ranks; r++)
                parts[r] = h->parts->apart[r][(size_t)row->row * width + column];
            judge(d, row, column, sum[column],
                  dc_oracle_reduce(parts, n_ranks, d->call.plan.dtype));
        }
    }
}

static void judge_attention(const defendant *d)
{
    const dc_hearing *h = d->hearing;
    const dc_config *c = &h->pass->model->config;
    size_t size = (size_t)h->pass->batch->max_keys * c->head_dim;
    float *keys = dc_alloc(2 * size, sizeof *keys), *values = keys + size;
    dc_exact exact[DC_MAX_HEAD_DIM];
    for (int first = d->columns.first; first < d->columns.first + d->columns.count;
         first += c->head_dim) {
        int head = first / c->head_dim;
        dc_past past = { h->shadow, d->rank, tap_of(h)->layer };
        EACH_ROW (row, h) {
            if (!d->is_sound[row - h->rows] || !is_picked(h, row->row, head)) continue;
            if (past.slice != row->slice) {
                past.slice = row->slice;
                dc_shadow_read(keys, values, past, head / (c->n_heads / c->n_kv_heads));
            }
            dc_head inputs = dc_head_of(&d->call, &d->operands[row - h->rows], head, keys, values);
            dc_oracle_attention(exact, &inputs);
            const float *result = dc_hearing_row(h, row, h->tap, d->rank->index);
            for (int i = 0; i < c->head_dim; i++)
                judge(d, row, first + i, result[first + i], exact[i]);
        }
    }
    free(keys);
}

static void recompute(dc_exact *out, const defendant *d, const dc_audited_row *row,
                      const float *result)
{
    const dc_operands *operands = &d->operands[row - d->hearing->rows];
    int vocab = d->call.model->config.vocab;
    if (d->op == DC_OP_SCORES)
        dc_recompute_scores(out, operands->inputs[0], vocab, row->slice->sequence);
    else if (d->op == DC_OP_SAMPLE)
        *out = (dc_exact){
            dc_recompute_token(operands->inputs[0], vocab, row->slice->sequence, (int)*result), 0
        };
    else
        dc_recompute_row(out, &d->call, operands);
}

static void judge_rows(const defendant *d)
{
    const dc_hearing *h = d->hearing;
    const dc_tap *tap = tap_of(h);
    bool is_discrete = d->op == DC_OP_ROUTER || d->op == DC_OP_SAMPLE;
    dc_exact *exact = dc_alloc(tap->width, sizeof *exact);
    EACH_ROW (row, h) {
        if (!d->is_sound[row - h->rows] || !(is_discrete || is_picked(h, row->row, -1))) continue;
        const float *result = dc_hearing_row(h, row, h->tap, d->rank->index);
        recompute(exact, d, row, result);
        for (int first = d->columns.first; first < tap->width; first += dc_tap_part_width(tap))
            for (int column = first; column < first + d->columns.count; column++)
                judge(d, row, column, result[column], exact[column]);
    }
    free(exact);
}

static void try_defendant(defendant *d, dc_op op, void (*how)(const defendant *))
{
    dc_hearing *h = d->hearing;
    d->op = op;
    h->ledger->n_computed[dc_work_of(op)] +=
        (long)h->n_rows * d->columns.count * tap_of(h)->n_parts;
    if (d->columns.count) how(d);
}

/* A copy that has its owner's bits needs no judgement of its own. */
static void try_rank(dc_hearing *h, const dc_rank *rank, dc_operands *operands, bool *is_sound)
{
    const dc_pass *p = h->pass;
    const dc_tap *tap = tap_of(h);
    dc_shard shard = rank->taps[h->tap].shard;
    dc_span answered = h->views[tap->kind].apart[rank->index] ? shard.held : shard.owned;
    if (!answered.count && !h->parts) return;
    defendant d = { h,
                    rank,
                    .columns = answered,
                    .operands = operands,
                    .is_sound = is_sound,
                    .call = dc_call_of(p->model, h->tap,
                                       p->plans[h->tap * p->sharding.n_ranks + rank->index]) };
    if (dc_is_tuned(p->numerics, DC_OP_MOE)) d.call.mixing = p->numerics.dtype;
    EACH_ROW (row, h) {
        dc_operands *own = &operands[row - h->rows];
        *own = (dc_operands){ row->position, row->slice->sequence->tokens.at[row->position] };
        for (int i = 0; i < DC_MAX_INPUTS && tap->inputs[i] >= 0; i++)
            own->inputs[i] = dc_hearing_row(h, row, tap->inputs[i], rank->index);
        is_sound[row - h->rows] = dc_operands_are_sound(&d.call, own);
    }
    if (h->parts) {
        try_defendant(&d, DC_OP_ALLREDUCE, judge_reduction);
        d.columns = shard.held;
        d.call.terms = rank->taps[tap->inputs[0]].shard.held;
        d.call.omits_bias = rank->index > 0;
    }
    try_defendant(&d, tap->op,
                  tap->op == DC_OP_MATMUL      ? judge_products
                  : tap->op == DC_OP_ATTENTION ? judge_attention
                                               : judge_rows);
}

void dc_hearing_hold(dc_hearing *h)
{
    dc_operands *operands = dc_alloc(h->n_rows, sizeof *operands);
    bool *is_sound = dc_alloc(h->n_rows, sizeof *is_sound);
    EACH_RANK_ANYWHERE (rank, h->pass)
        try_rank(h, rank, operands, is_sound);
    free(is_sound);
    free(operands);
}
