#include "engine/forward/dispatch.h"

#include "engine/forward/record.h"

#include <assert.h>

/* The batch as one array of ints on a device. */
typedef struct {
    const int *tokens, *slots, *outputs;
    dc_paging paging;
} inputs;

void dc_dispatch_inputs(dc_pass *p)
{
    const dc_batch *b = p->batch;
    const dc_ints *parts[] = { &b->tokens,     &b->positions, &b->slots,
                               &b->first_page, &b->outputs,   &b->pages };
    dc_text all = { 0 };
    for (int i = 0; i < DC_COUNT(parts); i++)
        dc_text_add(&all, parts[i]->at, parts[i]->n * sizeof(int));
    EACH_RANK (rank, p)
        dc_device_upload(rank->device, dc_buffer_reserve(rank->device, &rank->inputs, all.size),
                         all.bytes, all.size);
    free(all.bytes);
}

static inputs inputs_of(const dc_pass *p, const dc_rank *rank)
{
    const int *at = rank->inputs.memory;
    size_t rows = p->batch->tokens.n;
    return (inputs){ .tokens = at,
                     .slots = at + 2 * rows,
                     .outputs = at + 4 * rows,
                     .paging = { at + rows, at + 3 * rows, at + 4 * rows + p->batch->outputs.n } };
}

/* Moves on to the model's next tap, makes room for it on every rank, and returns its rows. */
static int begin(dc_pass *p, dc_tap_kind kind)
{
    const dc_tap *tap = &p->model->taps.at[++p->tap];
    assert(tap->kind == kind);
    p->latest[kind] = p->tap;
    int rows = dc_record_rows(p, tap);
    EACH_RANK (rank, p) {
        const dc_rank_tap *own = &rank->taps[p->tap];
        size_t size = sizeof(float) * rows * own->shard.held.count * tap->n_parts;
        rank->tensors[kind] = own->source == rank->index
                                  ? dc_buffer_reserve(rank->device, &rank->shards[kind], size)
                                  : p->ranks[own->source].tensors[kind];
    }
    return rows;
}

static float *shard(const dc_rank *rank, dc_tap_kind kind)
{
    return rank->tensors[kind];
}

static int width(const dc_pass *p, const dc_rank *rank, dc_tap_kind kind)
{
    return rank->taps[p->latest[kind]].shard.held.count;
}

/* Gives the first `n_receivers` ranks all columns of a tensor, at wholes[rank]. */
static void gather(float **wholes, dc_pass *p, dc_tap_kind kind, int n_receivers)
{
    const dc_tap *tap = &p->model->taps.at[p->latest[kind]];
    int rows = dc_record_rows(p, tap);
    bool is_whole = p->sharding.n_ranks == 1 || p->ranks[0].taps[p->latest[kind]].shard.replicated;
    float *shards[DC_MAX_RANKS];
    dc_span columns[DC_MAX_RANKS];
    EACH_RANK_ANYWHERE (rank, p) {
        int r = rank->index;
        shards[r] = shard(rank, kind);
        columns[r] = rank->taps[p->latest[kind]].shard.held;
        wholes[r] = is_whole ? shards[r] : NULL;
        if (!is_whole && r < (p->sharding.shares_tensors ? 1 : n_receivers) && rank->device)
            wholes[r] = dc_buffer_reserve(rank->device, &rank->wholes[kind],
                                          sizeof(float) * rows * tap->width);
    }
    if (is_whole) return;
    p->comm->calls->all_gather(p->comm, wholes, shards, columns, rows * tap->n_parts,
                               dc_tap_part_width(tap));
    for (int r = 1; p->sharding.shares_tensors && r < n_receivers; r++)
        wholes[r] = wholes[0];
}

static dc_tap_kind finish(dc_pass *p, dc_plan plan)
{
    EACH_RANK (rank, p)
        *dc_record_plan(p, rank) = plan;
    return dc_record_tap(p);
}

dc_tap_kind dc_dispatch_embed(dc_pass *p)
{
    int rows = begin(p, DC_TAP_EMBED);
    EACH_MAKER (rank, p) {
        inputs in = inputs_of(p, rank);
        DC_RUN(rank->device, embed, .out = shard(rank, DC_TAP_EMBED), .tokens = in.tokens,
               .positions = in.paging.positions, .table = rank->tables.embeddings,
               .learned = rank->tables.positions, .rows = rows);
    }
    return finish(p, dc_plan_fixed(DC_OP_EMBED, p->numerics, rows));
}

/* A norm whose weight is as wide as a head treats each head as a row. */
dc_tap_kind dc_dispatch_norm(dc_pass *p, dc_tap_kind out, dc_tap_kind x)
{
    const dc_config *c = &p->model->config;
    int rows = begin(p, out), n = p->model->parameters[p->tap].weight.n;
    dc_plan plan = dc_plan_norm(p->numerics, rows, n);
    EACH_MAKER (rank, p) {
        const dc_rank_tap *w = &rank->taps[p->tap];
        DC_RUN(rank->device, norm, .out = shard(rank, out), .x = shard(rank, x), .weight = w->scale,
               .bias = w->bias, .rows = rows * (width(p, rank, out) / n), .width = n,
               .subtract_mean = c->family->layer_norm, .epsilon = c->norm_epsilon,
               .lanes = plan.lanes, .dtype = plan.dtype);
    }
    return finish(p, plan);
}

static void multiply(dc_pass *p, const dc_rank *rank, dc_tap_kind out, const float *x, int rows)
{
    const dc_rank_tap *w = &rank->taps[p->tap];
    int n_parts = p->model->taps.at[p->tap].n_parts;
    dc_matmul_args args = { .out = shard(rank, out),
                            .x = x,
                            .bias = w->bias,
                            .w = w->matrix,
                            .rows = rows * n_parts,
                            .first = w->first,
                            .n = w->shard.held.count };
    if (dc_tap_is_routed(out)) {
        args.experts = shard(rank, DC_TAP_ROUTER_EXPERTS);
        args.n_experts = p->model->config.n_experts;
        args.fan = out == DC_TAP_EXPERT_OUT ? 1 : n_parts;
    }
    dc_plan plan = dc_plan_matmul(p->numerics, rows, w->matrix.k);
    bool by_vendor = p->vendor_matmul;
    if (w->has_tactics) {
        dc_tactic tactic = w->tactics[dc_row_class(rows)];
        plan = dc_plan_matmul_by(tactic, p->numerics, rows, w->matrix.k);
        by_vendor = tactic == DC_BY_VENDOR;
    }
    dc_device_matmul(rank->device, args, &plan, by_vendor);
    plan.width *= n_parts;
    *dc_record_plan(p, rank) = plan;
}

/* Each rank multiplies its own columns of x, and an all-reduce adds the results. */
static void multiply_row_parallel(dc_pass *p, dc_tap_kind out, dc_tap_kind x, int rows)
{
    int n = p->model->taps.at[p->tap].width;
    float *parts[DC_MAX_RANKS];
    EACH_RANK (rank, p) {
        multiply(p, rank, out, shard(rank, x), rows);
        parts[rank->index] = shard(rank, out);
        dc_record_plan(p, rank)->ranks = p->sharding.n_ranks;
        dc_record_plan(p, rank)->reduction = p->comm->calls->reduction;
    }
    dc_record_parts(p);
    p->comm->calls->all_reduce(p->comm, parts, (size_t)rows * n, p->numerics.dtype);
}

dc_tap_kind dc_dispatch_linear(dc_pass *p, dc_tap_kind out, dc_tap_kind x)
{
    int rows = begin(p, out);
    if (p->ranks[0].taps[p->tap].shard.summed) {
        multiply_row_parallel(p, out, x, rows);
    } else {
        float *wholes[DC_MAX_RANKS];
        gather(wholes, p, x, p->sharding.n_ranks);
        EACH_MAKER (rank, p)
            multiply(p, rank, out, wholes[rank->index], rows);
    }
    return dc_record_tap(p);
}

dc_tap_kind dc_dispatch_rope(dc_pass *p, dc_tap_kind out, dc_tap_kind x)
{
    const dc_config *c = &p->model->config;
    int rows = begin(p, out);
    EACH_MAKER (rank, p)
        DC_RUN(rank->device, rope, .out = shard(rank, out), .x = shard(rank, x),
               .angles = rank->tables.angles, .positions = inputs_of(p, rank).paging.positions,
               .rows = rows, .n_heads = width(p, rank, out) / c->head_dim, .head_dim = c->head_dim,
               .n_pairs = c->rope.n_pairs, .dtype = p->numerics.dtype);
    return finish(p, dc_plan_fixed(DC_OP_ROPE, p->numerics, rows));
}

dc_tap_kind dc_dispatch_cache(dc_pass *p, dc_tap_kind k, dc_tap_kind v)
{
    int rows = begin(p, DC_TAP_KV_CACHE), layer = p->model->taps.at[p->tap].layer;
    EACH_MAKER (rank, p)
        DC_RUN(rank->device, kv_write, .kv = rank->kv[layer], .k = shard(rank, k),
               .v = shard(rank, v), .slots = inputs_of(p, rank).slots, .rows = rows);
    dc_ranks_join(p);
    if (p->recording)
        EACH_MAKER (rank, p)
            DC_RUN(rank->device, kv_read, .out = shard(rank, DC_TAP_KV_CACHE),
                   .kv = rank->kv[layer], .paging = inputs_of(p, rank).paging, .rows = rows);
    return finish(p, dc_plan_fixed(DC_OP_KV_WRITE, p->numerics, rows));
}

dc_tap_kind dc_dispatch_attention(dc_pass *p, dc_tap_kind q)
{
    const dc_config *c = &p->model->config;
    int rows = begin(p, DC_TAP_ATTN), layer = p->model->taps.at[p->tap].layer;
    int group = c->n_heads / c->n_kv_heads;
    dc_plan plan = dc_plan_attention(p->numerics, rows, p->batch->n_sequences, p->batch->max_keys);
    EACH_MAKER (rank, p) {
        dc_span heads = dc_shard_heads(&p->sharding, rank->index);
        DC_RUN(rank->device, attention, .out = shard(rank, DC_TAP_ATTN), .q = shard(rank, q),
               .kv = rank->kv[layer], .paging = inputs_of(p, rank).paging, .rows = rows,
               .n_heads = heads.count, .group = group, .skew = heads.first % group,
               .window = c->layers[layer].window, .scale = 1.0f / sqrtf((float)c->head_dim),
               .segment = plan.segment);
    }
    return finish(p, plan);
}

dc_tap_kind dc_dispatch_activate(dc_pass *p, dc_tap_kind out)
{
    int rows = begin(p, out) * p->model->taps.at[p->latest[out - 1]].n_parts;
    bool gated = p->model->config.family->names[DC_TAP_GATE];
    EACH_MAKER (rank, p)
        DC_RUN(rank->device, activate, .out = shard(rank, out),
               .gate = gated ? shard(rank, out - 2) : NULL, .up = shard(rank, out - 1),
               .n = (size_t)rows * width(p, rank, out), .kind = p->model->config.activation,
               .dtype = p->numerics.dtype);
    return finish(p, dc_plan_fixed(DC_OP_ACTIVATION, p->numerics, p->batch->tokens.n));
}

/* `a` is sharded as the result is. So is `b`, or else the result is whole and `b` is gathered. */
dc_tap_kind dc_dispatch_add(dc_pass *p, dc_tap_kind out, dc_tap_kind a, dc_tap_kind b)
{
    int rows = begin(p, out);
    float *wholes[DC_MAX_RANKS] = { 0 };
    if (p->ranks[0].taps[p->tap].shard.replicated) gather(wholes, p, b, p->sharding.n_ranks);
    EACH_MAKER (rank, p)
        DC_RUN(rank->device, add, .out = shard(rank, out), .a = shard(rank, a),
               .b = wholes[rank->index] ? wholes[rank->index] : shard(rank, b),
               .n = (size_t)rows * width(p, rank, out), .dtype = p->numerics.dtype);
    return finish(p, dc_plan_fixed(DC_OP_ADD, p->numerics, rows));
}

dc_tap_kind dc_dispatch_copy(dc_pass *p, dc_tap_kind out, dc_tap_kind x)
{
    int rows = begin(p, out);
    EACH_MAKER (rank, p) {
        int n = width(p, rank, out);
        DC_RUN(rank->device, copy, .out = shard(rank, out), .x = shard(rank, x), .rows = rows,
               .width = n, .out_stride = n, .x_stride = n);
    }
    return finish(p, dc_plan_fixed(DC_OP_ADD, p->numerics, rows));
}

void dc_dispatch_route(dc_pass *p)
{
    const dc_config *c = &p->model->config;
    int rows = begin(p, DC_TAP_ROUTER_EXPERTS);
    EACH_RANK (rank, p)
        DC_RUN(rank->device, select_experts, .out = shard(rank, DC_TAP_ROUTER_EXPERTS),
               .logits = shard(rank, DC_TAP_ROUTER_LOGITS), .rows = rows, .n_experts = c->n_experts,
               .n_slots = c->n_slots);
    finish(p, dc_plan_fixed(DC_OP_ROUTER, p->numerics, rows));

    begin(p, DC_TAP_ROUTER_WEIGHTS);
    EACH_RANK (rank, p)
        DC_RUN(rank->device, weigh_experts, .out = shard(rank, DC_TAP_ROUTER_WEIGHTS),
               .logits = shard(rank, DC_TAP_ROUTER_LOGITS),
               .experts = shard(rank, DC_TAP_ROUTER_EXPERTS), .rows = rows,
               .n_experts = c->n_experts, .n_slots = c->n_slots, .among_chosen = c->among_chosen,
               .dtype = p->numerics.dtype);
    finish(p, dc_plan_fixed(DC_OP_ROUTER, p->numerics, rows));
}

/* The shared expert is a sum of one, whose weight is the logistic function of its gate. */
dc_tap_kind dc_dispatch_combine(dc_pass *p, dc_tap_kind out, dc_tap_kind weights, dc_tap_kind y)
{
    int rows = begin(p, out), n_experts = p->model->config.n_experts;
    dc_plan plan = dc_plan_fixed(DC_OP_MOE, p->numerics, rows);
    plan.terms = p->model->taps.at[p->latest[y]].n_parts;
    EACH_RANK (rank, p) {
        const float *experts = shard(rank, DC_TAP_ROUTER_EXPERTS);
        float *turns = NULL;
        if (out == DC_TAP_EXPERTS && dc_is_tuned(p->numerics, DC_OP_MOE)) {
            turns = dc_buffer_reserve(rank->device, &rank->turns, n_experts * sizeof *turns);
            DC_RUN(rank->device, first_use, .out = turns, .experts = experts,
                   .n = rows * plan.terms, .n_experts = n_experts);
            dc_record_order(p, rank, turns, n_experts);
        }
        DC_RUN(rank->device, combine, .out = shard(rank, out), .y = shard(rank, y),
               .weights = shard(rank, weights), .experts = experts, .turns = turns, .rows = rows,
               .n_slots = plan.terms, .width = width(p, rank, out),
               .logistic = out == DC_TAP_SHARED_EXPERT, .dtype = plan.dtype);
    }
    return finish(p, plan);
}

void dc_dispatch_head(dc_pass *p, dc_tap_kind x)
{
    const dc_config *c = &p->model->config;
    int rows = begin(p, DC_TAP_LOGITS);
    EACH_RANK (rank, p) {
        if (rank->taps[p->latest[x]].source != rank->index) continue;
        float *picked =
            dc_buffer_reserve(rank->device, &rank->picked, sizeof(float) * rows * c->hidden);
        DC_RUN(rank->device, copy, .out = picked, .x = shard(rank, x),
               .pick = inputs_of(p, rank).outputs, .rows = rows, .width = c->hidden,
               .out_stride = c->hidden, .x_stride = c->hidden);
    }
    EACH_MAKER (rank, p)
        multiply(p, rank, DC_TAP_LOGITS, p->ranks[rank->taps[p->latest[x]].source].picked.memory,
                 rows);
    dc_record_tap(p);

    float *wholes[DC_MAX_RANKS] = { 0 };
    gather(wholes, p, DC_TAP_LOGITS, 1);
    p->logits = wholes[0];
    if (!dc_comm_leads(p->comm)) return;
    dc_rank *first = p->ranks;
    dc_top *tops = dc_buffer_reserve(first->device, &first->tops, rows * sizeof *tops);
    DC_RUN(first->device, top, .out = tops, .logits = p->logits, .rows = rows, .width = c->vocab);
}
