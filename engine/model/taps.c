#include "engine/model/taps.h"

#include "engine/model/config.h"

#include <stdio.h>

static const char *const kind_names[DC_N_TAP_KINDS] = {
    [DC_TAP_EMBED] = "embed",
    [DC_TAP_ATTN_NORM] = "attn_norm",
    [DC_TAP_Q] = "q",
    [DC_TAP_K] = "k",
    [DC_TAP_V] = "v",
    [DC_TAP_Q_NORM] = "q_norm",
    [DC_TAP_K_NORM] = "k_norm",
    [DC_TAP_Q_ROPE] = "q_rope",
    [DC_TAP_K_ROPE] = "k_rope",
    [DC_TAP_KV_CACHE] = "kv_cache",
    [DC_TAP_ATTN] = "attn",
    [DC_TAP_ATTN_OUT] = "attn_out",
    [DC_TAP_ATTN_RESIDUAL] = "attn_residual",
    [DC_TAP_MLP_NORM] = "mlp_norm",
    [DC_TAP_GATE] = "gate",
    [DC_TAP_UP] = "up",
    [DC_TAP_ACT] = "act",
    [DC_TAP_ROUTER_LOGITS] = "router_logits",
    [DC_TAP_ROUTER_EXPERTS] = "router_experts",
    [DC_TAP_ROUTER_WEIGHTS] = "router_weights",
    [DC_TAP_EXPERT_GATE] = "expert_gate",
    [DC_TAP_EXPERT_UP] = "expert_up",
    [DC_TAP_EXPERT_ACT] = "expert_act",
    [DC_TAP_EXPERT_OUT] = "expert_out",
    [DC_TAP_EXPERTS] = "experts",
    [DC_TAP_SHARED_OUT] = "shared_out",
    [DC_TAP_SHARED_GATE] = "shared_gate",
    [DC_TAP_SHARED_EXPERT] = "shared_expert",
    [DC_TAP_MLP_OUT] = "mlp_out",

    [DC_TAP_OUT] = "out",
    [DC_TAP_FINAL_NORM] = "final_norm",
    [DC_TAP_LOGITS] = "logits",
    [DC_TAP_SCORES] = "scores",
    [DC_TAP_TOKEN] = "token",
};

/* Of each part; 0 if the layer has no such tap. */
static int width_of(const dc_config *c, int layer, dc_tap_kind kind)
{
    bool is_sparse = layer >= 0 && c->layers[layer].is_sparse;
    int mlp = is_sparse ? c->shared_width : c->mlp_width;
    if (!is_sparse && kind >= DC_TAP_ROUTER_LOGITS && kind <= DC_TAP_SHARED_EXPERT) return 0;
    int q = c->n_heads * c->head_dim, kv = c->n_kv_heads * c->head_dim;
    switch (kind) {
    case DC_TAP_Q:
    case DC_TAP_ATTN: return q;
    case DC_TAP_K:
    case DC_TAP_V: return kv;
    case DC_TAP_Q_NORM: return c->family->qk_norm ? q : 0;
    case DC_TAP_K_NORM: return c->family->qk_norm ? kv : 0;
    case DC_TAP_Q_ROPE: return c->rope.n_pairs ? q : 0;
    case DC_TAP_K_ROPE: return c->rope.n_pairs ? kv : 0;
    case DC_TAP_KV_CACHE: return kv;
    case DC_TAP_GATE: return c->family->names[DC_TAP_GATE] ? mlp : 0;
    case DC_TAP_UP:
    case DC_TAP_ACT: return mlp;
    case DC_TAP_ROUTER_LOGITS: return c->n_experts;
    case DC_TAP_ROUTER_EXPERTS:
    case DC_TAP_ROUTER_WEIGHTS: return c->n_slots;
    case DC_TAP_EXPERT_GATE:
    case DC_TAP_EXPERT_UP:
    case DC_TAP_EXPERT_ACT: return c->expert_width;
    case DC_TAP_SHARED_GATE: return mlp > 0;
    case DC_TAP_SHARED_OUT:
    case DC_TAP_SHARED_EXPERT: return mlp ? c->hidden : 0;
    case DC_TAP_LOGITS:
    case DC_TAP_SCORES: return c->vocab;
    case DC_TAP_TOKEN: return 1;
    default: return c->hidden;
    }
}

static void add_taps(dc_taps *taps, const dc_config *config, int layer, dc_tap_kind first,
                     dc_tap_kind last)
{
    for (dc_tap_kind kind = first; kind <= last; kind++) {
        int n_parts = kind == DC_TAP_KV_CACHE ? 2 : dc_tap_is_routed(kind) ? config->n_slots : 1;
        dc_tap tap = { .kind = kind,
                       .layer = layer,
                       .width = n_parts * width_of(config, layer, kind),
                       .n_parts = n_parts };
        if (layer < 0)
            snprintf(tap.name, sizeof tap.name, "%s", kind_names[kind]);
        else
            snprintf(tap.name, sizeof tap.name, "layers.%d.%s", layer, kind_names[kind]);
        if (tap.width) DC_PUSH(*taps, tap);
    }
}

dc_taps dc_taps_of(const dc_config *config)
{
    dc_taps taps = { 0 };
    add_taps(&taps, config, -1, DC_TAP_EMBED, DC_TAP_EMBED);
    for (int layer = 0; layer < config->n_layers; layer++)
        add_taps(&taps, config, layer, DC_TAP_ATTN_NORM, DC_TAP_OUT);
    add_taps(&taps, config, -1, DC_TAP_FINAL_NORM, DC_TAP_TOKEN);
    return taps;
}
