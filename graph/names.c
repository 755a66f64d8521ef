#include "graph/names.h"

#include <ctype.h>
#include <string.h>

#define LAYERS "layers."

enum { MAX_LAYERS = 4096, SAMPLER = DC_ROLE_OUTPUT | DC_ROLE_SAMPLER };

typedef enum { BEFORE_LAYERS, IN_LAYER, AFTER_LAYERS } section;

typedef struct {
    section section;
    const char *name;
    dc_op op;
    unsigned roles;
    bool is_after_format_1;
} standard_name;

/* In order of execution. In a layer with experts, gate, up and act are the shared expert's. */
static const standard_name names[] = {
    { BEFORE_LAYERS, "embed", DC_OP_EMBED },
    { IN_LAYER, "attn_norm", DC_OP_NORM },
    { IN_LAYER, "q", DC_OP_MATMUL },
    { IN_LAYER, "k", DC_OP_MATMUL },
    { IN_LAYER, "v", DC_OP_MATMUL },
    { IN_LAYER, "q_norm", DC_OP_NORM },
    { IN_LAYER, "k_norm", DC_OP_NORM },
    { IN_LAYER, "q_rope", DC_OP_ROPE },
    { IN_LAYER, "k_rope", DC_OP_ROPE },
    { IN_LAYER, "kv_cache", DC_OP_KV_WRITE, DC_ROLE_CACHE },
    { IN_LAYER, "attn", DC_OP_ATTENTION },
    { IN_LAYER, "attn_out", DC_OP_MATMUL },
    { IN_LAYER, "attn_post_norm", DC_OP_NORM, .is_after_format_1 = true },
    { IN_LAYER, "attn_residual", DC_OP_ADD },
    { IN_LAYER, "mlp_norm", DC_OP_NORM },
    { IN_LAYER, "gate", DC_OP_MATMUL },
    { IN_LAYER, "up", DC_OP_MATMUL },
    { IN_LAYER, "act", DC_OP_ACTIVATION },
    { IN_LAYER, "router_logits", DC_OP_MATMUL, DC_ROLE_ROUTER_SCORES },
    { IN_LAYER, "router_experts", DC_OP_ROUTER, DC_ROLE_ROUTING | DC_ROLE_INTEGER },
    { IN_LAYER, "router_weights", DC_OP_ROUTER, DC_ROLE_BY_SLOT },
    { IN_LAYER, "expert_gate", DC_OP_MATMUL, DC_ROLE_BY_SLOT },
    { IN_LAYER, "expert_up", DC_OP_MATMUL, DC_ROLE_BY_SLOT },
    { IN_LAYER, "expert_act", DC_OP_ACTIVATION, DC_ROLE_BY_SLOT },
    { IN_LAYER, "expert_out", DC_OP_MATMUL, DC_ROLE_BY_SLOT },
    { IN_LAYER, "experts", DC_OP_MOE },
    { IN_LAYER, "shared_out", DC_OP_MATMUL },
    { IN_LAYER, "shared_gate", DC_OP_MATMUL },
    { IN_LAYER, "shared_expert", DC_OP_MOE },
    { IN_LAYER, "mlp_out", DC_OP_MATMUL },
    { IN_LAYER, "mlp_post_norm", DC_OP_NORM, .is_after_format_1 = true },
    { IN_LAYER, "out", DC_OP_ADD, DC_ROLE_STREAM },
    { AFTER_LAYERS, "final_norm", DC_OP_NORM },
    { AFTER_LAYERS, "logits", DC_OP_MATMUL, DC_ROLE_OUTPUT | DC_ROLE_LOGITS },
    { AFTER_LAYERS, "scores", DC_OP_SCORES, SAMPLER },
    { AFTER_LAYERS, "token", DC_OP_SAMPLE, SAMPLER | DC_ROLE_CHOICE | DC_ROLE_INTEGER },
    { AFTER_LAYERS, "logprob", DC_OP_LOGPROB, SAMPLER, true },
    { AFTER_LAYERS, "next_token", DC_OP_APPEND, SAMPLER | DC_ROLE_INTEGER, true },
    { AFTER_LAYERS, "finish", DC_OP_STOP, SAMPLER | DC_ROLE_ENDING | DC_ROLE_INTEGER, true },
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
