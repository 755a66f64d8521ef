#include "engine/model/bind.h"

#include "graph/names.h"

#include <string.h>

/* Finds tensors by name. The first failure is kept, and later ones give empty weights. */
typedef struct {
    dc_model *model;
    const dc_checkpoint *checkpoint;
    const dc_family *family;
    bool *used; /* by tensor */
    dc_status status;
    dc_error *err;
} binder;

static const dc_stored_tensor *find(const binder *b, const char *module, const char *part)
{
    char *name = dc_format("%s%s.%s", b->family->prefix, module, part);
    const dc_stored_tensor *tensor = dc_checkpoint_find(b->checkpoint, name);
    if (!tensor) tensor = dc_checkpoint_find(b->checkpoint, name + strlen(b->family->prefix));
    free(name);
    return tensor;
}

static void fail_on_shape(binder *b, const dc_stored_tensor *t, const int64_t *shape, int n_dims)
{
    dc_text text = { 0 };
    for (int d = 0; d < t->n_dims; d++)
        dc_text_printf(&text, "%s%lld", d ? ", " : "", (long long)t->shape[d]);
    dc_text_puts(&text, "], but config.json implies [");
    for (int d = 0; d < n_dims; d++)
        dc_text_printf(&text, "%s%lld", d ? ", " : "", (long long)shape[d]);
    b->status = dc_fail(b->err, "%s: tensor '%s' has the shape [%s]", t->file, t->name, text.bytes);
    free(text.bytes);
}

/* `n_dims` is 1, or else the last two are those of a matrix, and all before them stack such. */
static dc_weights bind_shape(binder *b, const char *module, const char *part, const int64_t *shape,
                             int n_dims)
{
    const dc_stored_tensor *t = find(b, module, part);
    if (b->status != DC_OK) return (dc_weights){ 0 };
    if (!t)
        b->status = dc_fail(b->err, "%s: the checkpoint lacks the tensor '%s.%s'",
                            b->checkpoint->source, module, part);
    else if (dc_dtype_by_stored_name(t->type) < 0)
        b->status =
            dc_fail(b->err, "%s: tensor '%s' is %s; only F32, F16 and BF16 weights are supported",
                    t->file, t->name, t->type);
    else if (t->n_dims != n_dims || memcmp(t->shape, shape, n_dims * sizeof *shape) != 0)
        fail_on_shape(b, t, shape, n_dims);
    if (b->status != DC_OK) return (dc_weights){ 0 };

    b->used[t - b->checkpoint->tensors.at] = true;
    int k = n_dims > 1 ? (int)shape[n_dims - 1] : 1,
        n = (int)(n_dims > 2 ? shape[0] * shape[1] : shape[0]);
    return (dc_weights){ t->bytes,     dc_dtype_by_stored_name(t->type), n, k, .n_stride = k,
                         .k_stride = 1 };
}

/* A vector has k = 0. */
static dc_weights bind(binder *b, const char *module, const char *part, int n, int k,
                       bool transposed)
{
    dc_weights w = bind_shape(b, module, part,
                              (int64_t[]){ transposed ? k : n, transposed ? n : k }, k ? 2 : 1);
    return transposed ? (dc_weights){ w.bytes, w.dtype, w.k, w.n, w.k_stride, w.n_stride } : w;
}

static dc_weights *new_parts(binder *b, int n)
{
    DC_PUSH(b->model->parts, dc_alloc(n, sizeof(dc_weights)));
    return b->model->parts.at[b->model->parts.n - 1];
}

/* Of every `period` columns, the `width` from `first` on. */
static dc_weights pick_columns(binder *b, dc_weights all, int period, int first, int width)
{
    if (!all.bytes) return all;
    dc_weights *parts = new_parts(b, all.n / period);
    for (int i = 0; i < all.n / period; i++)
        parts[i] = dc_weights_slice(all, i * period + first, width, 0, all.k);
    return dc_weights_join(parts, all.n / period, width);
}

static void bind_linear(binder *b, dc_tap *tap, const char *module, int n, int k)
{
    tap->weight = bind(b, module, "weight", n, k, b->family->transposed && tap->layer >= 0);
    if (tap->matmul.has_bias) tap->bias = bind(b, module, "bias", n, 0, false);
}

/* `part` is 0 for Q, 1 for K and 2 for V. */
static void bind_fused_qkv(binder *b, dc_tap *tap, const char *module, int k, int part)
{
    int width = b->family->qkv == DC_QKV_BY_HEAD ? tap->heads.dim : tap->width;
    bind_linear(b, tap, module, 3 * tap->width, k);
    tap->weight = pick_columns(b, tap->weight, 3 * width, part * width, width);
    tap->bias = pick_columns(b, tap->bias, 3 * width, part * width, width);
}

/* `part` is 0 for the gate, 1 for up and 2 for down. */
static dc_weights bind_experts(binder *b, const dc_tap *tap, const char *block, int k, int part)
{
    int n = dc_tap_part_width(tap), n_experts = tap->matmul.n_experts;
    if (find(b, block, "experts.down_proj")) {
        int period = part == 2 ? n : 2 * n;
        dc_weights fused =
            bind_shape(b, block, part == 2 ? "experts.down_proj" : "experts.gate_up_proj",
                       (int64_t[]){ n_experts, period, k }, 3);
        return pick_columns(b, fused, period, part == 1 ? n : 0, n);
    }
    dc_weights *parts = new_parts(b, n_experts);
    for (int e = 0; e < n_experts; e++) {
        char *module = dc_format("%s.experts.%d.%s", block, e, b->family->experts->parts[part]);
        parts[e] = bind(b, module, "weight", n, k, false);
        free(module);
    }
    return dc_weights_join(parts, n_experts, n);
}

/* The spelling under which the layer has a router. */
static char *sparse_block(const binder *b, int layer)
{
    const char *const *spellings = b->family->experts->blocks;
    char *block = dc_format(spellings[0], layer);
    if (!spellings[1] || find(b, block, "gate.weight")) return block;
    free(block);
    return dc_format(spellings[1], layer);
}

/* The caller frees it. For the routed experts it is their block. */
static char *module_of(const binder *b, const dc_tap *tap)
{
    static const dc_module in_sparse_block[] = {
        { "gate", ".shared_expert.gate_proj" },
        { "up", ".shared_expert.up_proj" },
        { "shared_out", ".shared_expert.down_proj" },
        { "shared_gate", ".shared_expert_gate" },
        { "router_logits", ".gate" },
        { NULL },
    };
    const char *name = dc_tap_short_name(tap),
               *suffix = dc_tap_is_routed(tap) ? "" : dc_module_of(in_sparse_block, name);
    if (!suffix || !b->model->config.layers[tap->layer].is_sparse)
        return dc_format(dc_module_of(b->family->modules, name), tap->layer);
    char *block = sparse_block(b, tap->layer), *module = dc_format("%s%s", block, suffix);
    free(block);
    return module;
}

static void bind_matmul(binder *b, dc_tap *tap, const char *module)
{
    static const char *const qkv[] = { "q", "k", "v", NULL };
    static const char *const experts[] = { "expert_gate", "expert_up", "expert_out", NULL };
    const dc_tap *taps = b->model->graph.taps.at;
    const char *name = dc_tap_short_name(tap);
    int k = dc_tap_part_width(&taps[tap->inputs[0]]);
    tap->matmul.is_tied &= !find(b, module, "weight");
    if (tap->matmul.is_tied)
        tap->weight = taps[0].weight;
    else if (dc_tap_is_routed(tap))
        tap->weight = bind_experts(b, tap, module, k, dc_name_index(experts, name));
    else if (b->family->qkv != DC_QKV_APART && dc_name_index(qkv, name) >= 0)
        bind_fused_qkv(b, tap, module, k, dc_name_index(qkv, name));
    else
        bind_linear(b, tap, module, tap->width, k);
}

static void bind_tap(binder *b, dc_tap *tap)
{
    if (tap->op != DC_OP_EMBED && tap->op != DC_OP_NORM && tap->op != DC_OP_MATMUL) return;
    char *module = module_of(b, tap);
    if (tap->op == DC_OP_MATMUL) {
        bind_matmul(b, tap, module);
    } else if (tap->op == DC_OP_NORM) {
        tap->weight = bind(b, module, "weight", tap->norm.width, 0, false);
        if (tap->norm.subtract_mean) tap->bias = bind(b, module, "bias", tap->norm.width, 0, false);
    } else {
        tap->weight = bind(b, module, "weight", b->model->config.vocab, tap->width, false);
        if (tap->embed.n_positions)
            tap->embed.positions = bind(b, b->family->position_table, "weight",
                                        tap->embed.n_positions, tap->width, false);
    }
    free(module);
}

/* Masks and tables that old versions of transformers saved, and that it computes itself now. */
static bool is_buffer(const char *name)
{
    return dc_ends_with(name, ".attn.bias") || dc_ends_with(name, ".attention.bias") ||
           dc_ends_with(name, ".masked_bias") || dc_ends_with(name, ".inv_freq");
}

dc_status dc_bind_weights(dc_model *model, dc_error *err)
{
    const dc_config *c = &model->config;
    const dc_checkpoint *checkpoint = model->checkpoint;
    binder b = { model, checkpoint, c->family, dc_alloc(checkpoint->tensors.n, sizeof(bool)),
                 DC_OK, err };
    for (int i = 0; i < model->graph.taps.n; i++)
        bind_tap(&b, &model->graph.taps.at[i]);
    for (int i = 0; i < checkpoint->tensors.n && b.status == DC_OK; i++) {
        const dc_stored_tensor *t = &checkpoint->tensors.at[i];
        if (!b.used[i] && !is_buffer(t->name))
            b.status =
                dc_fail(err, "%s: tensor '%s' has no place in the %s that config.json describes",
                        t->file, t->name, c->family->architecture);
    }
    free(b.used);
    return b.status;
}
