/* The one forward pass. Families differ only in which of its steps they have. */
#include "engine/forward/dispatch.h"
#include "engine/forward/record.h"

static dc_tap_kind attention_block(dc_pass *p, dc_tap_kind input)
{
    const dc_config *c = &p->model->config;
    dc_tap_kind x = dc_dispatch_norm(p, DC_TAP_ATTN_NORM, input);
    dc_tap_kind q = dc_dispatch_linear(p, DC_TAP_Q, x);
    dc_tap_kind k = dc_dispatch_linear(p, DC_TAP_K, x);
    dc_tap_kind v = dc_dispatch_linear(p, DC_TAP_V, x);
    if (c->family->qk_norm) {
        q = dc_dispatch_norm(p, DC_TAP_Q_NORM, q);
        k = dc_dispatch_norm(p, DC_TAP_K_NORM, k);
    }
    if (c->rope.n_pairs) {
        q = dc_dispatch_rope(p, DC_TAP_Q_ROPE, q);
        k = dc_dispatch_rope(p, DC_TAP_K_ROPE, k);
    }
    dc_dispatch_cache(p, k, v);
    return dc_dispatch_linear(p, DC_TAP_ATTN_OUT, dc_dispatch_attention(p, q));
}

static dc_tap_kind expand(dc_pass *p, dc_tap_kind x)
{
    if (p->model->config.family->names[DC_TAP_GATE]) dc_dispatch_linear(p, DC_TAP_GATE, x);
    dc_dispatch_linear(p, DC_TAP_UP, x);
    return dc_dispatch_activate(p, DC_TAP_ACT);
}

static dc_tap_kind routed_experts(dc_pass *p, dc_tap_kind x)
{
    dc_dispatch_linear(p, DC_TAP_ROUTER_LOGITS, x);
    dc_dispatch_route(p);
    dc_dispatch_linear(p, DC_TAP_EXPERT_GATE, x);
    dc_dispatch_linear(p, DC_TAP_EXPERT_UP, x);
    dc_tap_kind y =
        dc_dispatch_linear(p, DC_TAP_EXPERT_OUT, dc_dispatch_activate(p, DC_TAP_EXPERT_ACT));
    return dc_dispatch_combine(p, DC_TAP_EXPERTS, DC_TAP_ROUTER_WEIGHTS, y);
}

static dc_tap_kind mlp_block(dc_pass *p, int layer, dc_tap_kind input)
{
    const dc_config *c = &p->model->config;
    dc_tap_kind x = dc_dispatch_norm(p, DC_TAP_MLP_NORM, input);
    if (!c->layers[layer].is_sparse) return dc_dispatch_linear(p, DC_TAP_MLP_OUT, expand(p, x));
    if (!c->shared_width) return dc_dispatch_copy(p, DC_TAP_MLP_OUT, routed_experts(p, x));

    dc_tap_kind act = expand(p, x);
    dc_tap_kind routed = routed_experts(p, x);
    dc_tap_kind y = dc_dispatch_linear(p, DC_TAP_SHARED_OUT, act);
    dc_tap_kind gate = dc_dispatch_linear(p, DC_TAP_SHARED_GATE, x);
    return dc_dispatch_add(p, DC_TAP_MLP_OUT, routed,
                           dc_dispatch_combine(p, DC_TAP_SHARED_EXPERT, gate, y));
}

static void forward(dc_pass *p)
{
    dc_tap_kind x = dc_dispatch_embed(p);
    for (int layer = 0; layer < p->model->config.n_layers; layer++) {
        dc_tap_kind attended = dc_dispatch_add(p, DC_TAP_ATTN_RESIDUAL, x, attention_block(p, x));
        x = dc_dispatch_add(p, DC_TAP_OUT, attended,
                            mlp_block(p, layer, p->model->config.parallel_residual ? x : attended));
    }
    x = dc_dispatch_norm(p, DC_TAP_FINAL_NORM, x);
    if (p->batch->outputs.n) dc_dispatch_head(p, x);
}

dc_status dc_pass_run(dc_pass *p, const dc_batch *batch, dc_error *err)
{
    p->batch = batch;
    dc_dispatch_inputs(p);
    dc_record_begin(p);
    forward(p);
    DC_TRY(p->comm->calls->wait(p->comm, err));

    dc_record_collect(p);
    p->tops = dc_resize(p->tops, batch->outputs.n, sizeof(dc_top));
    dc_comm_publish(p->comm, p->tops, p->ranks[0].tops.memory, 0,
                    batch->outputs.n * sizeof(dc_top));
    return p->comm->calls->wait(p->comm, err);
}

void dc_pass_read_logits(float *out, const dc_pass *p, int output)
{
    size_t size = p->model->config.vocab * sizeof *out;
    dc_comm_publish(p->comm, out, p->logits, output * size, size);
}
