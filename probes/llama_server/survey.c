#include "probes/llama_server/survey.h"

#include <stdlib.h>

const char *const dc_kernel_names[] = { "ggml.mul_mat", "ggml.mul_mat_id", "ggml.flash_attn_ext",
                                        "ggml.attention" };

/* On the CPU these treat each row by itself, in the same way whatever the batch. */
static const char row_wise_ops[] =
    "RESHAPE VIEW PERMUTE TRANSPOSE ADD MUL RMS_NORM ROPE GLU SET_ROWS GET_ROWS CPY CONT DUP NONE "
    "NORM L2_NORM UNARY SCALE ADD_ID SUB DIV SQR SQRT CLAMP SUM_ROWS ARGSORT CONCAT REPEAT FILL";

/* ---- Taps ---- */

typedef struct {
    const char *node, *tap;
    enum { FLAT, HEADS, ROTATED } shape; /* [width, rows], or [head size, heads, rows] */
    const char *after_rope;
} rule;

/* Several nodes can match one tap, such as a product, its bias and a reshape. The last wins. A node
 * that llama.cpp leaves unnamed is known by its weight. */
static const rule rules[] = {
    { "embd", "embed" },
    { "inpL", "embed" },
    { "inp_scaled", "embed" },
    { "attn_norm", "attn_norm" },
    { "Qcur", "q", ROTATED, "q_rope" },
    { "Kcur", "k", ROTATED, "k_rope" },
    { "Vcur", "v", HEADS },
    { "Qcur_normed", "q_norm", ROTATED },
    { "Kcur_normed", "k_norm", ROTATED },
    { "kqv_out", "attn" },
    { "attn_output.weight", "attn_out" },
    { "attn_output.bias", "attn_out" },
    { "attn_post_norm", "attn_post_norm" },
    { "ffn_inp", "attn_residual" },
    { "sa_out", "attn_residual" },
    { "ffn_norm", "mlp_norm" },
    { "ffn_gate", "gate" },
    { "ffn_gate_b", "gate" },
    { "ffn_up", "up" },
    { "ffn_up_b", "up" },
    { "ffn_swiglu", "act" },
    { "ffn_geglu", "act" },
    { "ffn_gelu", "act" },
    { "ffn_moe_logits", "router_logits" },
    { "ffn_moe_out", "experts" },
    { "ffn_out", "mlp_out" },
    { "ffn_post_norm", "mlp_post_norm" },
    { "l_out", "out" },
    { "result_norm", "final_norm" },
    { "result_output", "logits" },
};

static const rule *rule_named(const char *name, size_t length)
{
    for (const rule *r = rules; r < rules + DC_COUNT(rules); r++)
        if (*r->node == *name && strncmp(r->node, name, length) == 0 && !r->node[length]) return r;
    return NULL;
}

/* Nodes are named as in "Qcur-3", and weights as in "blk.3.attn_output.bias". */
static const rule *rule_of(int *layer, const dc_tensor *t)
{
    char *rest = NULL;
    size_t length = strcspn(t->name, "-");
    *layer = t->name[length] ? (int)strtol(t->name + length + 1, &rest, 10) : -1;
    const rule *found = rest && *rest ? NULL : rule_named(t->name, length);
    for (int i = 0; i < 2 && !found && t->src[i]; i++) {
        const char *weight = strstr(t->src[i]->name, "blk.");
        if (!weight) continue;
        *layer = (int)strtol(weight + strlen("blk."), &rest, 10);
        if (*rest == '.' && strchr(++rest, '.')) found = rule_named(rest, strcspn(rest, "#"));
    }
    return found;
}

static dc_tap *find_tap(dc_survey *s, int layer, const char *name)
{
    for (int i = s->taps.n - 1; i >= 0 && s->taps.at[i].layer >= layer; i--)
        if (s->taps.at[i].layer == layer && dc_streq(s->taps.at[i].name, name))
            return &s->taps.at[i];
    return NULL;
}

static void note_tap(dc_survey *s, int index)
{
    const dc_tensor *t = s->nodes.at[index].tensor;
    dc_tap tap = { .node = index };
    const rule *r = rule_of(&tap.layer, t);
    if (!r) return;
    bool is_after_rope =
        r->after_rope && (dc_is_op(t, "ROPE") || find_tap(s, tap.layer, r->after_rope));
    tap.name = is_after_rope ? r->after_rope : r->tap;
    tap.width = r->shape == FLAT ? t->ne[0] : dc_n_elements(t) / s->tokens->ne[0];
    tap.is_rotated = r->shape == ROTATED;
    dc_tap *earlier = find_tap(s, tap.layer, tap.name);
    if (earlier) memmove(earlier, earlier + 1, (s->taps.at + --s->taps.n - earlier) * sizeof tap);
    DC_PUSH(s->taps, tap);
}

/* ---- Kernels ---- */

static bool is_cache(const dc_tensor *t, const char *prefix)
{
    return dc_starts_with(dc_origin(t)->name, prefix);
}

dc_attention dc_attention_of(const dc_tensor *result)
{
    dc_attention a = { .is_flash = dc_is_op(result, "FLASH_ATTN_EXT") };
    a.softmax = a.is_flash ? result : result->src[1];
    a.q = a.is_flash ? result->src[0] : a.softmax->src[0]->src[1];
    a.k = a.is_flash ? result->src[1] : a.softmax->src[0]->src[0];
    a.v = result->src[a.is_flash ? 2 : 0];
    a.mask = a.softmax->src[a.is_flash ? 3 : 1];
    a.key_width = a.k->ne[0] * a.k->ne[2];
    a.value_width = result->ne[0] * a.v->ne[2];
    return a;
}

static int index_before(const dc_survey *s, int index, const dc_tensor *t)
{
    while (index > 0 && s->nodes.at[index].tensor != t)
        index--;
    return index;
}

/* The node that puts this step's rows into the cache that `view` shows, or -1. The search ends at
 * the attention before, since some layers only read another layer's cache. */
static int write_before(const dc_survey *s, int index, const dc_tensor *view, int width)
{
    while (--index >= 0) {
        const dc_node *node = &s->nodes.at[index];
        if (node->part == DC_RESULT && node->kernel >= DC_FLASH_ATTENTION) break;
        if (dc_is_op(node->tensor, "SET_ROWS") && dc_origin(node->tensor) == dc_origin(view))
            return dc_n_elements(node->tensor->src[0]) == width * s->tokens->ne[0] ? index : -1;
    }
    return -1;
}

static bool can_round_to(int type)
{
    return dc_is_among(dc_host.ggml_type_name(type), "f32 f16 bf16") ||
           dc_host.ggml_get_type_traits_cpu;
}

static void set_part(dc_survey *s, int index, dc_part part, int result)
{
    s->nodes.at[index].part = part;
    s->nodes.at[index].result = result;
    s->nodes.at[index].opaque = NULL;
}

static const char *note_attention(dc_survey *s, int index)
{
    dc_attention a = dc_attention_of(s->nodes.at[index].tensor);
    int keys = write_before(s, index, a.k, a.key_width);
    int values = write_before(s, index, a.v, a.value_width);
    if (keys < 0 || values < 0 || keys == values || a.k->ne[2] != a.v->ne[2])
        return "attention without keys and values of its own in the KV cache";
    if (!a.mask || !dc_is_op(dc_origin(a.mask), "NONE")) return "attention with a computed mask";
    if (a.softmax->op_params[1] != 0) return "attention with ALiBi";
    if (a.is_flash && a.softmax->op_params[2] != 0) return "attention with capped scores";
    if (a.softmax->src[a.is_flash ? 4 : 2]) return "attention with sinks";
    if (!can_round_to(a.k->type) || !can_round_to(a.v->type))
        return "attention on a quantised KV cache";

    set_part(s, keys, DC_NEW_KEYS, index);
    set_part(s, values, DC_NEW_VALUES, index);
    if (!a.is_flash) {
        set_part(s, index_before(s, index, a.softmax->src[0]), DC_SCORES, index);
        set_part(s, index_before(s, index, a.softmax), DC_SOFTMAX, index);
    }
    set_part(s, index, DC_RESULT, index);
    s->nodes.at[index].kernel = a.is_flash ? DC_FLASH_ATTENTION : DC_ATTENTION;
    return NULL;
}

static const char *note_product(dc_survey *s, int index, dc_kernel kernel)
{
    const dc_tensor *t = s->nodes.at[index].tensor, *w = t->src[0], *x = t->src[1];
    if (is_cache(w, "cache_")) return "attention of an unknown form";
    if (!dc_is_op(dc_origin(w), "NONE") || !dc_host.ggml_is_contiguous(w) || w->ne[3] > 1 ||
        (kernel == DC_MUL_MAT && w->ne[2] > 1) || !dc_is_type(x->type, "f32") ||
        x->nb[0] != sizeof(float) || !dc_host.ggml_is_contiguous(t))
        return "a matmul of an unknown form";
    if (!dc_is_readable(w))
        return "a matmul on weights that cannot be read back (--no-repack may help)";
    set_part(s, index, DC_RESULT, index);
    s->nodes.at[index].kernel = kernel;
    return NULL;
}

/* Returns why the node is opaque, or NULL. */
static const char *note_kernel(dc_survey *s, int index)
{
    const dc_tensor *t = s->nodes.at[index].tensor;
    const char *op = dc_host.ggml_op_name(t->op);
    if (dc_streq(op, "MUL_MAT")) {
        bool ends_attention = is_cache(t->src[0], "cache_") && dc_is_op(t->src[1], "SOFT_MAX") &&
                              dc_is_op(t->src[1]->src[0], "MUL_MAT");
        return ends_attention ? note_attention(s, index) : note_product(s, index, DC_MUL_MAT);
    }
    if (dc_streq(op, "MUL_MAT_ID")) return note_product(s, index, DC_MUL_MAT_ID);
    if (dc_streq(op, "FLASH_ATTN_EXT")) return note_attention(s, index);
    if (dc_streq(op, "SOFT_MAX")) return t->src[1] ? "attention of an unknown form" : NULL;
    return dc_is_among(op, row_wise_ops) ? NULL : op;
}

void dc_survey_spread_opaque(dc_survey *s)
{
    dc_node *end = s->nodes.at + s->nodes.n;
    for (dc_node *from = s->nodes.at; from < end; from++) {
        if (!from->opaque || from->tap >= 0) continue;
        for (dc_node *to = from + 1; to < end; to++)
            for (int i = 0; !to->opaque && i < DC_COUNT(to->tensor->src) && to->tensor->src[i]; i++)
                if (to->tensor->src[i] == from->tensor) to->opaque = from->opaque;
    }
}

/* ---- Inputs ---- */

/* A GPU's node reads a copy, named as in "CUDA0#leaf_5#0", that is not filled yet. */
static const dc_tensor *original(void *graph, const dc_tensor *input, const char *type)
{
    char name[sizeof input->name];
    if (sscanf(input->name, "%*[^#]#%63[^#]", name) == 1)
        input = dc_host.ggml_graph_get_tensor(graph, name);
    return input && dc_is_op(input, "NONE") && dc_is_type(input->type, type) ? input : NULL;
}

static void note_inputs(dc_survey *s, void *graph, const dc_tensor *t)
{
    if (!s->rope_head_size && dc_is_op(t, "ROPE")) {
        s->positions = original(graph, t->src[1], "i32");
        s->rope_head_size = t->ne[0];
    }
    if (!s->cells && dc_is_op(t, "SET_ROWS") && is_cache(t, "cache_k")) {
        s->cells = original(graph, t->src[1], "i64");
        s->cells_per_sequence = dc_origin(t)->ne[2] > 1 ? dc_origin(t)->ne[1] : 0;
    }
}

bool dc_survey_graph(dc_survey *s, void *graph)
{
    *s = (dc_survey){ .nodes = s->nodes,
                      .taps.at = s->taps.at,
                      .tokens = dc_host.ggml_graph_get_tensor(graph, "inp_tokens") };
    if (!s->tokens || !s->tokens->data || !s->tokens->ne[0] || !dc_is_type(s->tokens->type, "i32"))
        return false;
    dc_tensor **tensors = dc_host.ggml_graph_nodes(graph);
    DC_RESIZE(s->nodes, dc_host.ggml_graph_n_nodes(graph));
    for (int i = 0; i < s->nodes.n; i++) {
        s->nodes.at[i] = (dc_node){ .tensor = tensors[i], .tap = -1, .next_tap = -1 };
        note_tap(s, i);
        note_inputs(s, graph, tensors[i]);
        s->nodes.at[i].opaque = note_kernel(s, i);
    }
    for (int tap = 0, i = 0; tap < s->taps.n; tap++) {
        while (i <= s->taps.at[tap].node)
            s->nodes.at[i++].next_tap = tap;
        s->nodes.at[i - 1].tap = tap;
    }
    return true;
}
