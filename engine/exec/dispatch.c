#include "engine/exec/dispatch.h"

#include "engine/exec/ranks.h"
#include "engine/exec/record.h"
#include "kernels/latent.h"

void dc_dispatch_upload_batch(const dc_pass *p)
{
    const dc_batch *b = p->batch;
    const dc_ints *parts[] = { &b->tokens,  &b->positions, &b->slots, &b->first_page,
                               &b->outputs, &b->angles,    &b->pages };
    dc_text all = { 0 };
    for (int i = 0; i < DC_COUNT(parts); i++)
        dc_text_add(&all, parts[i]->at, parts[i]->n * sizeof(int));
    dc_text_add(&all, b->scans.at, b->scans.n * sizeof *b->scans.at);
    EACH_RANK (rank, p)
        dc_device_upload(rank->device, dc_buffer_reserve(rank->device, &rank->batch, all.size),
                         all.bytes, all.size);
    free(all.bytes);
}

dc_device_batch dc_dispatch_batch(const dc_pass *p, const dc_rank *rank)
{
    const int *at = rank->batch.memory;
    size_t rows = p->batch->tokens.n;
    const int *angles = at + 4 * rows + p->batch->outputs.n;
    return (dc_device_batch){ .tokens = at,
                              .slots = at + 2 * rows,
                              .outputs = at + 4 * rows,
                              .angles = p->batch->angles.n ? angles : at + rows,
                              .scans = (const dc_scan_sequence *)(angles + p->batch->angles.n +
                                                                  p->batch->pages.n),
                              .paging = { at + rows, at + 3 * rows, angles + p->batch->angles.n } };
}

/* One rank's call of one op. */
typedef struct {
    const dc_pass *pass;
    const dc_tap *tap;
    dc_rank *rank;
    const dc_rank_tap *own;
    dc_device *device;
    dc_device_batch batch;
    float *out;
    const float *x, *y; /* the inputs */
    int rows, width;    /* of each of the rank's parts */
    dc_plan plan;       /* an op that has a choice replaces it */
} call;

static void embed(call *c)
{
    DC_RUN(c->device, embed, .out = c->out, .tokens = c->batch.tokens,
           .positions = c->batch.paging.positions, .table = c->own->matrix,
           .learned = c->own->positions, .rows = c->rows,
           .scale = dc_round(c->tap->embed.scale, c->pass->numerics.dtype));
}

static void norm(call *c)
{
    int n = c->tap->norm.width;
    c->plan = dc_plan_norm(c->pass->numerics, c->rows, n);
    DC_RUN(c->device, norm, .out = c->out, .x = c->x, .weight = c->own->scale, .bias = c->own->bias,
           .rows = c->rows * c->tap->n_parts * (c->width / n), .width = n,
           .subtract_mean = c->tap->norm.subtract_mean, .epsilon = c->tap->norm.epsilon,
           .lanes = c->plan.lanes, .dtype = c->plan.dtype);
}

static void matmul(call *c)
{
    const dc_pass *p = c->pass;
    const dc_rank_tap *w = c->own;
    dc_matmul_args args = { .out = c->out,
                            .x = c->x,
                            .bias = w->bias,
                            .w = w->matrix,
                            .rows = c->rows * c->tap->n_parts,
                            .first = w->first,
                            .n = c->width };
    int input = c->tap->inputs[0];
    if (c->rank->narrowed == &p->graph->taps.at[input] && c->x == dc_rank_tensor(c->rank, input))
        args.narrow_x = c->rank->narrow.memory;
    if (dc_tap_is_routed(c->tap)) {
        args.experts = c->y;
        args.n_experts = c->tap->matmul.n_experts;
        args.fan = c->tap->n_parts / p->graph->taps.at[input].n_parts;
    }
    dc_tactic tactic = w->tactics[dc_row_class(c->rows)];
    c->plan = w->has_tactics ? dc_plan_matmul_by(tactic, p->numerics, c->rows, w->matrix.k)
                             : dc_plan_matmul(p->numerics, c->rows, w->matrix.k);
    dc_device_matmul(c->device, args, &c->plan,
                     w->has_tactics ? tactic == DC_BY_VENDOR : p->vendor_matmul);
    c->plan.width *= c->tap->n_parts;
}

static void rope(call *c)
{
    DC_RUN(c->device, rope, .out = c->out, .x = c->x, .angles = c->own->angles,
           .positions = c->batch.angles, .rows = c->rows, .n_heads = c->width / c->tap->heads.dim,
           .head_dim = c->tap->heads.dim, .n_pairs = c->tap->rope.n_pairs, .dtype = c->plan.dtype);
}

/* The tap itself is what the recorder reads back. Until then it has room for values in fp8. */
static void kv_write(call *c)
{
    c->plan.dtype = c->own->kv.dtype;
    if (c->pass->numerics.has_fp8_cache && c->tap->cache.scales[0] > 0) {
        float *parts[] = { c->out, c->out + (size_t)c->rows * c->width };
        for (int i = 0; i < 2; i++)
            DC_RUN(c->device, quantize, .out = parts[i], .x = i ? c->y : c->x, .rows = c->rows,
                   .width = c->width, .dtype = c->plan.dtype,
                   .rounding = { DC_FP8_LEVELS, .scale = c->tap->cache.scales[i] });
        dc_device_join(c->device);
        c->x = parts[0];
        c->y = parts[1];
        c->plan.partial = DC_FP8_LEVELS;
    }
    DC_RUN(c->device, kv_write, .kv = c->own->kv, .k = c->x, .v = c->y, .slots = c->batch.slots,
           .rows = dc_batch_real_rows(c->pass->batch));
}

static void latent_attention(call *c)
{
    const dc_batch *b = c->pass->batch;
    dc_latent_args args = { .out = c->out,
                            .q = c->x,
                            .latents = c->rank->taps[c->tap->past].kv,
                            .paging = c->batch.paging,
                            .n_pages = b->pages.n,
                            .rows = c->rows,
                            .n_heads = c->width / c->tap->heads.dim,
                            .key_weights = c->own->key_weights,
                            .value_weights = c->own->value_weights,
                            .shape = c->tap->attention.latent,
                            .scale = 1.0f / sqrtf(c->tap->attention.scale_base),
                            .n_sequences = b->n_sequences,
                            .max_keys = b->max_keys };
    c->plan = dc_plan_latent_attention(c->pass->numerics, c->rows, b->n_sequences, b->max_keys,
                                       b->has_prefill);
    dc_latent_attention(c->device, &args, &c->plan, &c->rank->latent);
}

static void plain_attention(call *c)
{
    const dc_batch *b = c->pass->batch;
    dc_heads heads = c->tap->heads;
    int group = heads.n_query / heads.n_kv;
    c->plan = dc_plan_attention(c->pass->numerics, c->rows, b->n_sequences, b->max_keys);
    DC_RUN(c->device, attention, .out = c->out, .q = c->x, .kv = c->rank->taps[c->tap->past].kv,
           .paging = c->batch.paging, .rows = c->rows, .n_heads = c->width / heads.dim,
           .group = group, .skew = c->own->shard.held.first / heads.dim % group,
           .window = c->tap->attention.window, .scale = 1.0f / sqrtf(c->tap->attention.scale_base),
           .softcap = c->tap->attention.softcap, .sinks = c->own->scale, .segment = c->plan.segment,
           .tensor_cores = c->plan.tensor_cores, .n_sequences = b->n_sequences,
           .max_keys = b->max_keys);
}

static void attention(call *c)
{
    (dc_tap_is_latent(c->tap) ? latent_attention : plain_attention)(c);
}

static void scan(call *c)
{
    c->plan = dc_plan_scan(c->pass->numerics, c->rows);
    DC_RUN(c->device, scan, .out = c->out, .kv = c->rank->taps[c->tap->past].kv,
           .paging = c->batch.paging, .sequences = c->batch.scans,
           .n_sequences = c->pass->batch->scans.n, .rows = c->rows, .states = c->own->states,
           .convolution = c->own->scale, .log_rates = c->own->log_rates,
           .step_biases = c->own->bias, .shape = c->tap->scan.shape,
           .first_head = c->own->shard.held.first / c->tap->heads.dim,
           .in_chunks = c->plan.form == DC_CHUNKED && c->pass->batch->has_prefill);
}

static size_t n_elements(const call *c)
{
    return (size_t)c->rows * c->tap->n_parts * c->width;
}

static void activation(call *c)
{
    DC_RUN(c->device, activate, .out = c->out, .up = c->x, .gate = c->y, .n = n_elements(c),
           .kind = c->tap->activation.kind, .dtype = c->plan.dtype,
           .limit = c->tap->activation.limit, .alpha = c->tap->activation.alpha);
}

static void pass_on(call *c)
{
    DC_RUN(c->device, copy, .out = c->out, .x = c->x, .rows = c->rows * c->tap->n_parts,
           .width = c->width, .out_stride = c->width, .x_stride = c->width);
}

static void add(call *c)
{
    if (c->tap->add.n_experts)
        DC_RUN(c->device, add_bias, .out = c->out, .x = c->x, .biases = c->own->bias,
               .experts = c->y, .rows = c->rows * c->tap->n_parts, .width = c->width,
               .dtype = c->plan.dtype);
    else if (c->tap->inputs[1] >= 0)
        DC_RUN(c->device, add, .out = c->out, .a = c->x, .b = c->y, .n = n_elements(c),
               .dtype = c->plan.dtype);
    else
        pass_on(c);
}

static const dc_tap *input_of(const call *c, int i)
{
    return &c->pass->graph->taps.at[c->tap->inputs[i]];
}

static void concat(call *c)
{
    int n = input_of(c, 0)->width;
    DC_RUN(c->device, copy, .out = c->out, .x = c->x, .rows = c->rows, .width = n,
           .out_stride = c->width, .x_stride = n);
    DC_RUN(c->device, copy, .out = c->out + n, .x = c->y, .rows = c->rows, .width = c->width - n,
           .out_stride = c->width, .x_stride = c->width - n);
}

static void find_scales(call *c)
{
    int rows = c->rows * c->tap->n_parts, width = dc_tap_part_width(input_of(c, 0));
    dc_rounding rounding = c->tap->quantize.rounding;
    c->plan.dtype = DC_FP32;
    c->plan.terms = rounding.group ? rounding.group : width;
    if (!dc_tap_shares_scale(c->tap, c->pass->numerics)) {
        DC_RUN(c->device, find_scales, c->out, c->x, rows, width, rounding);
        return;
    }
    float *scale = dc_buffer_reserve(c->device, &c->rank->imposed, sizeof *scale);
    DC_RUN(c->device, find_scales, scale, c->x, 1, (size_t)rows * width, rounding);
    dc_device_join(c->device);
    dc_record_order(c->pass, c->rank, scale, 1);
    DC_RUN(c->device, copy, .out = c->out, .x = scale, .rows = rows, .width = 1, .out_stride = 1);
}

static void quantize(call *c)
{
    if (c->tap->quantize.finds_scales) {
        find_scales(c);
    } else if (c->pass->numerics.keeps_activations) {
        pass_on(c);
    } else {
        c->plan.partial = c->tap->quantize.rounding.levels;
        DC_RUN(c->device, quantize, .out = c->out, .x = c->x, .scales = c->y,
               .rows = c->rows * c->tap->n_parts, .width = c->width,
               .first = c->own->shard.held.first,
               .n_scales = c->y ? dc_tap_part_width(input_of(c, 1)) : 0,
               .rounding = c->tap->quantize.rounding, .dtype = c->plan.dtype);
    }
}

static void router(call *c)
{
    int n_experts = c->tap->router.n_experts;
    dc_router_step step = c->tap->router.step;
    if (step == DC_SCORE_EXPERTS || step == DC_SCORE_GROUPS) c->plan.dtype = DC_FP32;
    if (step == DC_SCORE_EXPERTS)
        DC_RUN(c->device, score_experts, .out = c->out, .logits = c->x, .biases = c->own->bias,
               .rows = c->rows, .n_experts = n_experts);
    else if (step == DC_SCORE_GROUPS)
        DC_RUN(c->device, score_groups, .out = c->out, .scores = c->x, .rows = c->rows,
               .n_experts = n_experts, .n_groups = c->width);
    else if (step == DC_CHOOSE_EXPERTS)
        DC_RUN(c->device, select_experts, .out = c->out, .logits = c->x, .rows = c->rows,
               .n_experts = n_experts, .n_slots = c->width, .groups = c->y,
               .n_groups = c->y ? input_of(c, 1)->width : 0,
               .n_kept = c->tap->router.n_kept_groups);
    else
        DC_RUN(c->device, weigh_experts, .out = c->out, .logits = c->x, .experts = c->y,
               .rows = c->rows, .n_experts = n_experts, .n_slots = c->width,
               .among_chosen = c->tap->router.norm_topk_prob, .dtype = c->plan.dtype,
               .scale = c->tap->router.scale);
}

static void moe(call *c)
{
    const dc_tap *taps = c->pass->graph->taps.at;
    int routing = c->tap->moe.routing;
    const float *experts = routing >= 0 ? dc_rank_tensor(c->rank, routing) : NULL;
    float *turns = NULL;
    dc_span own = { 0 };
    c->plan.terms = taps[c->tap->inputs[0]].n_parts;
    if (routing >= 0 && dc_is_tuned(c->pass->numerics, DC_OP_MOE)) {
        int n_experts = taps[routing].router.n_experts;
        own = dc_shard_experts(&c->pass->sharding, n_experts, c->rank->index);
        turns = dc_buffer_reserve(c->device, &c->rank->imposed, n_experts * sizeof *turns);
        DC_RUN(c->device, first_use, .out = turns, .experts = experts, .n = c->rows * c->plan.terms,
               .n_experts = n_experts);
        dc_device_join(c->device);
        dc_record_order(c->pass, c->rank, turns, n_experts);
    }
    DC_RUN(c->device, combine, .out = c->out, .y = c->x, .weights = c->y, .experts = experts,
           .turns = turns, .rows = c->rows, .n_slots = c->plan.terms, .width = c->width,
           .logistic = c->tap->moe.logistic, .dtype = c->plan.dtype,
           .is_partial = c->own->shard.summed, .first_expert = own.first,
           .end_expert = own.first + own.count);
}

dc_plan dc_dispatch(const dc_pass *p, dc_rank *rank, const float *const inputs[DC_MAX_INPUTS])
{
    static void (*const ops[DC_N_OPS])(call *) = {
        [DC_OP_EMBED] = embed,       [DC_OP_NORM] = norm,
        [DC_OP_MATMUL] = matmul,     [DC_OP_ROPE] = rope,
        [DC_OP_KV_WRITE] = kv_write, [DC_OP_ATTENTION] = attention,
        [DC_OP_ADD] = add,           [DC_OP_ACTIVATION] = activation,
        [DC_OP_ROUTER] = router,     [DC_OP_MOE] = moe,
        [DC_OP_CONCAT] = concat,     [DC_OP_SCAN] = scan,
        [DC_OP_QUANTIZE] = quantize,
    };
    const dc_tap *tap = dc_pass_tap(p);
    int rows = dc_pass_rows(p, tap);
    call c = { .pass = p,
               .tap = tap,
               .rank = rank,
               .own = &rank->taps[p->tap],
               .device = rank->device,
               .batch = dc_dispatch_batch(p, rank),
               .out = dc_rank_tensor(rank, p->tap),
               .x = inputs[0],
               .y = inputs[1],
               .rows = rows,
               .width = rank->taps[p->tap].shard.held.count,
               .plan = dc_plan_fixed(tap->op, p->numerics, rows) };
    ops[tap->op](&c);
    if (c.own->shard.summed) {
        c.plan.ranks = p->sharding.n_ranks;
        c.plan.reduction = p->comm->calls->reduction;
        c.plan.width = tap->width;
    }
    return c.plan;
}
