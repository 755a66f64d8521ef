#include "engine/model/taps.h"

#include "engine/model/config.h"

#include <stdio.h>
#include <string.h>

/* An input is the latest tap of the first kind that the layer has, among its choices. */
enum { MAX_CHOICES = 3, MAX_LAYERS = 4096 };
#define T(kind) (DC_TAP_##kind + 1) /* 0 ends a list of choices */

static const struct {
    const char *name;
    dc_op op;
    int inputs[DC_MAX_INPUTS][MAX_CHOICES];
} kinds[DC_N_TAP_KINDS] = {
    [DC_TAP_EMBED] = { "embed", DC_OP_EMBED },
    [DC_TAP_ATTN_NORM] = { "attn_norm", DC_OP_NORM, { { T(OUT), T(EMBED) } } },
    [DC_TAP_Q] = { "q", DC_OP_MATMUL, { { T(ATTN_NORM) } } },
    [DC_TAP_K] = { "k", DC_OP_MATMUL, { { T(ATTN_NORM) } } },
    [DC_TAP_V] = { "v", DC_OP_MATMUL, { { T(ATTN_NORM) } } },
    [DC_TAP_Q_NORM] = { "q_norm", DC_OP_NORM, { { T(Q) } } },
    [DC_TAP_K_NORM] = { "k_norm", DC_OP_NORM, { { T(K) } } },
    [DC_TAP_Q_ROPE] = { "q_rope", DC_OP_ROPE, { { T(Q_NORM), T(Q) } } },
    [DC_TAP_K_ROPE] = { "k_rope", DC_OP_ROPE, { { T(K_NORM), T(K) } } },
    [DC_TAP_KV_CACHE] = { "kv_cache",
                          DC_OP_KV_WRITE,
                          { { T(K_ROPE), T(K_NORM), T(K) }, { T(V) } } },
    [DC_TAP_ATTN] = { "attn", DC_OP_ATTENTION, { { T(Q_ROPE), T(Q_NORM), T(Q) } } },
    [DC_TAP_ATTN_OUT] = { "attn_out", DC_OP_MATMUL, { { T(ATTN) } } },
    [DC_TAP_ATTN_RESIDUAL] = { "attn_residual",
                               DC_OP_ADD,
                               { { T(OUT), T(EMBED) }, { T(ATTN_OUT) } } },
    [DC_TAP_MLP_NORM] = { "mlp_norm", DC_OP_NORM, { { T(ATTN_RESIDUAL) } } },
    [DC_TAP_GATE] = { "gate", DC_OP_MATMUL, { { T(MLP_NORM) } } },
    [DC_TAP_UP] = { "up", DC_OP_MATMUL, { { T(MLP_NORM) } } },
    [DC_TAP_ACT] = { "act", DC_OP_ACTIVATION, { { T(UP) }, { T(GATE) } } },
    [DC_TAP_ROUTER_LOGITS] = { "router_logits", DC_OP_MATMUL, { { T(MLP_NORM) } } },
    [DC_TAP_ROUTER_EXPERTS] = { "router_experts", DC_OP_ROUTER, { { T(ROUTER_LOGITS) } } },
    [DC_TAP_ROUTER_WEIGHTS] = { "router_weights",
                                DC_OP_ROUTER,
                                { { T(ROUTER_LOGITS) }, { T(ROUTER_EXPERTS) } } },
    [DC_TAP_EXPERT_GATE] = { "expert_gate",
                             DC_OP_MATMUL,
                             { { T(MLP_NORM) }, { T(ROUTER_EXPERTS) } } },
    [DC_TAP_EXPERT_UP] = { "expert_up", DC_OP_MATMUL, { { T(MLP_NORM) }, { T(ROUTER_EXPERTS) } } },
    [DC_TAP_EXPERT_ACT] = { "expert_act",
                            DC_OP_ACTIVATION,
                            { { T(EXPERT_UP) }, { T(EXPERT_GATE) } } },
    [DC_TAP_EXPERT_OUT] = { "expert_out",
                            DC_OP_MATMUL,
                            { { T(EXPERT_ACT) }, { T(ROUTER_EXPERTS) } } },
    [DC_TAP_EXPERTS] = { "experts", DC_OP_MOE, { { T(EXPERT_OUT) }, { T(ROUTER_WEIGHTS) } } },
    [DC_TAP_SHARED_OUT] = { "shared_out", DC_OP_MATMUL, { { T(ACT) } } },
    [DC_TAP_SHARED_GATE] = { "shared_gate", DC_OP_MATMUL, { { T(MLP_NORM) } } },
    [DC_TAP_SHARED_EXPERT] = { "shared_expert",
                               DC_OP_MOE,
                               { { T(SHARED_OUT) }, { T(SHARED_GATE) } } },
    [DC_TAP_MLP_OUT] = { "mlp_out",
                         DC_OP_MATMUL,
                         { { T(EXPERTS), T(ACT) }, { T(SHARED_EXPERT) } } },
    [DC_TAP_OUT] = { "out", DC_OP_ADD, { { T(ATTN_RESIDUAL) }, { T(MLP_OUT) } } },
    [DC_TAP_FINAL_NORM] = { "final_norm", DC_OP_NORM, { { T(OUT), T(EMBED) } } },
    [DC_TAP_LOGITS] = { "logits", DC_OP_MATMUL, { { T(FINAL_NORM) } } },
    [DC_TAP_SCORES] = { "scores", DC_OP_SCORES, { { T(LOGITS) } } },
    [DC_TAP_TOKEN] = { "token", DC_OP_SAMPLE, { { T(SCORES) } } },
};

static void name_tap(dc_tap *tap)
{
    if (tap->layer < 0)
        snprintf(tap->name, sizeof tap->name, "%s", kinds[tap->kind].name);
    else
        snprintf(tap->name, sizeof tap->name, "layers.%d.%s", tap->layer, kinds[tap->kind].name);
}

bool dc_tap_parse(dc_tap *out, const char *name)
{
    long layer = dc_starts_with(name, "layers.") ? strtol(name + strlen("layers."), NULL, 10) : -1;
    for (dc_tap_kind kind = 0; kind < DC_N_TAP_KINDS && layer < MAX_LAYERS; kind++) {
        bool is_in_layer = kind > DC_TAP_EMBED && kind <= DC_TAP_OUT;
        *out = (dc_tap){ .kind = kind,
                         .layer = is_in_layer ? (int)DC_MAX(layer, 0) : -1,
                         .op = kinds[kind].op };
        name_tap(out);
        if (dc_streq(out->name, name)) return true;
    }
    return false;
}

/* The search ends at the stream that enters the layer. */
static int find_input(const dc_taps *taps, const int *choices)
{
    for (int c = 0; c < MAX_CHOICES && choices[c]; c++) {
        for (int i = taps->n - 1; i >= 0; i--) {
            if ((int)taps->at[i].kind + 1 == choices[c]) return i;
            if (taps->at[i].kind == DC_TAP_OUT) break;
        }
    }
    return -1;
}

static void wire(dc_tap *tap, const dc_taps *before, const dc_config *c)
{
    bool is_parallel = tap->kind == DC_TAP_MLP_NORM && c->parallel_residual;
    for (int i = 0; i < DC_MAX_INPUTS; i++)
        tap->inputs[i] =
            find_input(before, kinds[is_parallel ? DC_TAP_ATTN_NORM : tap->kind].inputs[i]);
    bool sums_experts = tap->kind == DC_TAP_MLP_OUT && c->layers[tap->layer].is_sparse;
    tap->op = sums_experts ? DC_OP_ADD : kinds[tap->kind].op;
}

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
        name_tap(&tap);
        wire(&tap, taps, config);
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
