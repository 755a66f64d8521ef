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
    [DC_TAP_MLP_OUT] = "mlp_out",
    [DC_TAP_OUT] = "out",
    [DC_TAP_FINAL_NORM] = "final_norm",
    [DC_TAP_LOGITS] = "logits",
    [DC_TAP_TOKEN] = "token",
};

/* 0 if the model has no such tap. */
static int width_of(const dc_config *c, dc_tap_kind kind)
{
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
    case DC_TAP_KV_CACHE: return 2 * kv;
    case DC_TAP_GATE: return c->family->names[DC_TAP_GATE] ? c->mlp_width : 0;
    case DC_TAP_UP:
    case DC_TAP_ACT: return c->mlp_width;
    case DC_TAP_LOGITS: return c->vocab;
    case DC_TAP_TOKEN: return 1;
    default: return c->hidden;
    }
}

static void add_taps(dc_taps *taps, const dc_config *config, int layer, dc_tap_kind first,
                     dc_tap_kind last)
{
    for (dc_tap_kind kind = first; kind <= last; kind++) {
        dc_tap tap = { .kind = kind, .layer = layer, .width = width_of(config, kind) };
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
