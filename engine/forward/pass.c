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

static dc_tap_kind mlp_block(dc_pass *p, dc_tap_kind input)
{
    bool gated = p->model->config.family->names[DC_TAP_GATE];
    dc_tap_kind x = dc_dispatch_norm(p, DC_TAP_MLP_NORM, input);
    if (gated) dc_dispatch_linear(p, DC_TAP_GATE, x);
    dc_dispatch_linear(p, DC_TAP_UP, x);
    return dc_dispatch_linear(p, DC_TAP_MLP_OUT, dc_dispatch_activate(p, gated));
}

static void forward(dc_pass *p)
{
    dc_tap_kind x = dc_dispatch_embed(p);
    for (int layer = 0; layer < p->model->config.n_layers; layer++) {
        dc_tap_kind attended = dc_dispatch_add(p, DC_TAP_ATTN_RESIDUAL, x, attention_block(p, x));
        x = dc_dispatch_add(p, DC_TAP_OUT, attended, mlp_block(p, attended));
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
    dc_device_download(p->ranks[0].device, p->tops, p->ranks[0].tops.memory,
                       batch->outputs.n * sizeof(dc_top));
    return p->comm->calls->wait(p->comm, err);
}

void dc_pass_read_logits(float *out, const dc_pass *p, int output)
{
    size_t vocab = p->model->config.vocab;
    dc_device_download(p->ranks[0].device, out, p->logits + output * vocab, vocab * sizeof *out);
}
