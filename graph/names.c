#include "graph/names.h"

#include <ctype.h>
#include <limits.h>
#include <string.h>

#define LAYERS "layers."

enum { MAX_LAYERS = 4096, SAMPLER = DC_ROLE_OUTPUT | DC_ROLE_SAMPLER };

typedef enum { BEFORE_LAYERS, IN_LAYER, AFTER_LAYERS } section;

typedef struct {
    const char *name;
    section section;
    dc_op op;
    unsigned roles;
    bool is_after_format_1;
} standard_name;

/* In order of execution. In a layer with experts, gate, up and act are the shared expert's. */
static const standard_name names[] = {
    { "embed", BEFORE_LAYERS, DC_OP_EMBED },
    { "attn_norm", IN_LAYER, DC_OP_NORM },
    { "q_latent", IN_LAYER, DC_OP_MATMUL, .is_after_format_1 = true },
    { "kv_latent", IN_LAYER, DC_OP_MATMUL, .is_after_format_1 = true },
    { "k_shared", IN_LAYER, DC_OP_MATMUL, .is_after_format_1 = true },
    { "q_latent_norm", IN_LAYER, DC_OP_NORM, .is_after_format_1 = true },
    { "kv_latent_norm", IN_LAYER, DC_OP_NORM, .is_after_format_1 = true },
    { "query", IN_LAYER, DC_OP_MATMUL, .is_after_format_1 = true },
    { "attn_gate", IN_LAYER, DC_OP_MATMUL, .is_after_format_1 = true },
    { "delta_left", IN_LAYER, DC_OP_MATMUL, .is_after_format_1 = true },
    { "delta_right", IN_LAYER, DC_OP_MATMUL, .is_after_format_1 = true },
    { "delta_gate", IN_LAYER, DC_OP_MATMUL, .is_after_format_1 = true },
    { "delta_cache", IN_LAYER, DC_OP_KV_WRITE, DC_ROLE_CACHE, true },
    { "q", IN_LAYER, DC_OP_MATMUL },
    { "k", IN_LAYER, DC_OP_MATMUL },
    { "v", IN_LAYER, DC_OP_MATMUL },
    { "q_norm", IN_LAYER, DC_OP_NORM },
    { "k_norm", IN_LAYER, DC_OP_NORM },
    { "q_rope", IN_LAYER, DC_OP_ROPE },
    { "k_rope", IN_LAYER, DC_OP_ROPE },
    { "query_rope", IN_LAYER, DC_OP_ROPE, .is_after_format_1 = true },
    { "k_shared_rope", IN_LAYER, DC_OP_ROPE, .is_after_format_1 = true },
    { "latent", IN_LAYER, DC_OP_CONCAT, .is_after_format_1 = true },
    { "latent_cache", IN_LAYER, DC_OP_KV_WRITE, DC_ROLE_CACHE, true },
    { "kv_cache", IN_LAYER, DC_OP_KV_WRITE, DC_ROLE_CACHE },
    { "attn_ungated", IN_LAYER, DC_OP_ATTENTION, .is_after_format_1 = true },
    { "delta", IN_LAYER, DC_OP_SCAN, .is_after_format_1 = true },
    { "delta_norm", IN_LAYER, DC_OP_NORM, .is_after_format_1 = true },
    { "delta_gated", IN_LAYER, DC_OP_ACTIVATION, .is_after_format_1 = true },
    { "attn", IN_LAYER, DC_OP_ATTENTION },
    { "attn_out", IN_LAYER, DC_OP_MATMUL },
    { "attn_post_norm", IN_LAYER, DC_OP_NORM, .is_after_format_1 = true },
    { "attn_residual", IN_LAYER, DC_OP_ADD },
    { "mlp_norm", IN_LAYER, DC_OP_NORM },
    { "gate", IN_LAYER, DC_OP_MATMUL },
    { "up", IN_LAYER, DC_OP_MATMUL },
    { "act", IN_LAYER, DC_OP_ACTIVATION },
    { "router_logits", IN_LAYER, DC_OP_MATMUL, DC_ROLE_ROUTER_SCORES },
    { "router_scores", IN_LAYER, DC_OP_ROUTER, DC_ROLE_ROUTER_SCORES, true },
    { "router_groups", IN_LAYER, DC_OP_ROUTER, .is_after_format_1 = true },
    { "router_experts", IN_LAYER, DC_OP_ROUTER, DC_ROLE_ROUTING | DC_ROLE_INTEGER },
    { "router_weights", IN_LAYER, DC_OP_ROUTER, DC_ROLE_BY_SLOT },
    { "expert_gate", IN_LAYER, DC_OP_MATMUL, DC_ROLE_BY_SLOT },
    { "expert_up", IN_LAYER, DC_OP_MATMUL, DC_ROLE_BY_SLOT },
    { "expert_gate_biased", IN_LAYER, DC_OP_ADD, DC_ROLE_BY_SLOT, true },
    { "expert_up_biased", IN_LAYER, DC_OP_ADD, DC_ROLE_BY_SLOT, true },
    { "expert_act", IN_LAYER, DC_OP_ACTIVATION, DC_ROLE_BY_SLOT },
    { "expert_out", IN_LAYER, DC_OP_MATMUL, DC_ROLE_BY_SLOT },
    { "expert_out_biased", IN_LAYER, DC_OP_ADD, DC_ROLE_BY_SLOT, true },
    { "experts", IN_LAYER, DC_OP_MOE },
    { "shared_out", IN_LAYER, DC_OP_MATMUL },
    { "shared_gate", IN_LAYER, DC_OP_MATMUL },
    { "shared_expert", IN_LAYER, DC_OP_MOE },
    { "mlp_out", IN_LAYER, DC_OP_MATMUL },
    { "mlp_post_norm", IN_LAYER, DC_OP_NORM, .is_after_format_1 = true },
    { "out", IN_LAYER, DC_OP_ADD, DC_ROLE_STREAM },
    { "final_norm", AFTER_LAYERS, DC_OP_NORM },
    { "uncapped_logits", AFTER_LAYERS, DC_OP_MATMUL, DC_ROLE_OUTPUT, true },
    { "logits", AFTER_LAYERS, DC_OP_MATMUL, DC_ROLE_OUTPUT | DC_ROLE_LOGITS },
    { "scores", AFTER_LAYERS, DC_OP_SCORES, SAMPLER },
    { "token", AFTER_LAYERS, DC_OP_SAMPLE, SAMPLER | DC_ROLE_CHOICE | DC_ROLE_INTEGER },
    { "logprob", AFTER_LAYERS, DC_OP_LOGPROB, SAMPLER, true },
    { "next_token", AFTER_LAYERS, DC_OP_APPEND, SAMPLER | DC_ROLE_INTEGER, true },
    { "finish", AFTER_LAYERS, DC_OP_STOP, SAMPLER | DC_ROLE_ENDING | DC_ROLE_INTEGER, true },
};

/* Returns what follows `layers.N.`, or all of a name that does not start so. */
static const char *split(int *layer, const char *name)
{
    *layer = -1;
    if (!dc_starts_with(name, LAYERS)) return name;
    const char *digits = name + strlen(LAYERS);
    char *end;
    long number = strtol(digits, &end, 10);
    bool is_plain = isdigit((unsigned char)*digits) && (*digits != '0' || end == digits + 1);
    if (!is_plain || *end != '.' || number >= MAX_LAYERS) return name;
    *layer = (int)number;
    return end + 1;
}

static const standard_name *find(int layer, const char *short_name)
{
    for (const standard_name *n = names; n < names + DC_COUNT(names); n++)
        if ((n->section == IN_LAYER) == (layer >= 0) && dc_streq(n->name, short_name)) return n;
    return NULL;
}

bool dc_tap_of_name(dc_tap *out, const char *name)
{
    *out = (dc_tap){ (char *)name, .op = DC_OP_OPAQUE, .n_parts = 1, .dtype = -1, .past = -1 };
    for (int i = 0; i < DC_MAX_INPUTS; i++)
        out->inputs[i] = -1;
    const char *short_name = split(&out->layer, name);
    const standard_name *known = find(out->layer, short_name);
    if (!known) return false;
    out->op = known->op;
    out->roles = known->roles;
    if (known->roles & (DC_ROLE_SAMPLER | DC_ROLE_INTEGER)) out->dtype = DC_FP32;
    return true;
}

const char *dc_tap_short_name(const dc_tap *tap)
{
    return split(&(int){ 0 }, tap->name);
}

int dc_tap_layers_attended(const dc_tap *tap)
{
    const standard_name *own = find(tap->layer, dc_tap_short_name(tap));
    if (tap->layer < 0) return own && own->section == BEFORE_LAYERS ? 0 : INT_MAX;
    return tap->layer + (!own || own >= find(tap->layer, "attn_ungated"));
}

/* Standard names have odd places, so that others fit in between. */
static long place_of(const char *name, bool as_in_format_1)
{
    int layer;
    const char *short_name = split(&layer, name);
    const standard_name *own = find(layer, short_name);
    if (as_in_format_1 && (!own || own->is_after_format_1)) return INT32_MAX;
    const standard_name *at = own ? own : find(layer, layer >= 0 ? "out" : "final_norm");
    if (at->section == AFTER_LAYERS) layer = MAX_LAYERS;
    return 2 * ((long)layer * DC_COUNT(names) + (at - names)) + (own != NULL);
}

int dc_tap_names_compare(const char *a, const char *b)
{
    long order = place_of(a, false) - place_of(b, false);
    return order ? (order > 0) - (order < 0) : strverscmp(a, b);
}

int dc_tap_names_compare_format_1(const char *a, const char *b)
{
    long order = place_of(a, true) - place_of(b, true);
    return order ? (order > 0) - (order < 0) : strcmp(a, b);
}
