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
    const char *prefixes[] = { b->family->prefix, "", "model.language_model.",
                               "language_model.model.", "language_model." };
    int n_prefixes = b->model->config.is_multimodal ? DC_COUNT(prefixes) : 2;
    const dc_stored_tensor *tensor = NULL;
    for (int i = 0; i < n_prefixes && !tensor; i++) {
        char *name = dc_format("%s%s.%s", prefixes[i], module, part);
        tensor = dc_checkpoint_find(b->checkpoint, name);
        free(name);
    }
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

static dc_weights transpose(dc_weights w)
{
    return (dc_weights){ w.bytes, w.dtype, w.k, w.n, w.k_stride, w.n_stride };
}

/* A vector has k = 0. */
static dc_weights bind(binder *b, const char *module, const char *part, int n, int k,
                       bool transposed)
{
    dc_weights w = bind_shape(b, module, part,
                              (int64_t[]){ transposed ? k : n, transposed ? n : k }, k ? 2 : 1);
    return transposed ? transpose(w) : w;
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

static bool shares_module(const binder *b, const dc_tap *tap, const dc_tap *other)
{
    const dc_module *modules = b->family->modules;
    return other->op == DC_OP_MATMUL && other->inputs[0] == tap->inputs[0] &&
           dc_streq(dc_module_of(modules, dc_tap_short_name(tap)),
                    dc_module_of(modules, dc_tap_short_name(other)));
}

/* Its neighbours may have the other columns of the module. */
static void bind_linear(binder *b, dc_tap *tap, const char *module, int k)
{
    int n_before = 0, n_after = 0;
    for (const dc_tap *other = tap - 1; shares_module(b, tap, other); other--)
        n_before += other->width;
    for (const dc_tap *other = tap + 1; shares_module(b, tap, other); other++)
        n_after += other->width;
    int n = n_before + tap->width + n_after;
    tap->weight = bind(b, module, "weight", n, k, b->family->transposed && tap->layer >= 0);
    if (tap->matmul.has_bias) tap->bias = bind(b, module, "bias", n, 0, false);
    if (n == tap->width) return;
    int n_runs = b->family->qkv_by_head ? tap->heads.n_query : 1;
    tap->weight = pick_columns(b, tap->weight, n / n_runs, n_before / n_runs, tap->width / n_runs);
    tap->bias = pick_columns(b, tap->bias, n / n_runs, n_before / n_runs, tap->width / n_runs);
}

/* The gate's or up's `n` columns of an expert, which are the block from `first` on unless the two
 * are interleaved. */
static dc_weights share_of(const binder *b, dc_weights both, int first, int n)
{
    bool is_interleaved = b->family->experts->is_interleaved && n < both.n;
    dc_weights own = dc_weights_slice(both, is_interleaved ? first / n : first, n, 0, both.k);
    if (is_interleaved) own.n_stride *= 2;
    return own;
}

/* All experts in one tensor. Each has `period` columns, and the tap wants `n` from `first` on. */
static dc_weights bind_fused(binder *b, const dc_tap *tap, const char *block, const char *name,
                             int k, int period, int first)
{
    int n = dc_tap_part_width(tap), n_experts = tap->matmul.n_experts;
    const dc_stored_tensor *t = find(b, block, name);
    const dc_expert_names *names = b->family->experts;
    bool is_transposed =
        names->is_interleaved || (names->may_be_transposed && t && t->shape[1] != period);
    dc_weights all = bind_shape(
        b, block, name,
        (int64_t[]){ n_experts, is_transposed ? k : period, is_transposed ? period : k }, 3);
    if (!all.bytes) return all;
    dc_weights *parts = new_parts(b, n_experts);
    for (int e = 0; e < n_experts; e++) {
        dc_weights own =
            dc_weights_slice(all, e * (all.n / n_experts), all.n / n_experts, 0, all.k);
        parts[e] = share_of(b, is_transposed ? transpose(own) : own, first, n);
    }
    return dc_weights_join(parts, n_experts, n);
}

/* `part` is 0 for the gate, 1 for up and 2 for down. */
static dc_weights bind_experts(binder *b, const dc_tap *tap, const char *block, int k, int part)
{
    int n = dc_tap_part_width(tap), n_experts = tap->matmul.n_experts;
    if (b->family->experts->is_interleaved || find(b, block, "experts.down_proj"))
        return part == 2 ? bind_fused(b, tap, block, "experts.down_proj", k, n, 0)
                         : bind_fused(b, tap, block, "experts.gate_up_proj", k, 2 * n, part * n);
    dc_weights *parts = new_parts(b, n_experts);
    for (int e = 0; e < n_experts; e++) {
        char *module = dc_format("%s.experts.%d.%s", block, e, b->family->experts->parts[part]);
        parts[e] = bind(b, module, "weight", n, k, false);
        free(module);
    }
    return dc_weights_join(parts, n_experts, n);
}

/* One vector, with each expert's biases in turn. */
static dc_weights bind_expert_biases(binder *b, const dc_tap *tap, const char *block, int part)
{
    int n = dc_tap_part_width(tap), n_experts = tap->add.n_experts, period = part == 2 ? n : 2 * n;
    dc_weights all =
        bind(b, block, part == 2 ? "experts.down_proj_bias" : "experts.gate_up_proj_bias",
             n_experts, period, false);
    if (!all.bytes) return all;
    dc_weights *parts = new_parts(b, n_experts);
    for (int e = 0; e < n_experts; e++)
        parts[e] = share_of(b, transpose(dc_weights_slice(all, e, 1, 0, period)), part % 2 * n, n);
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
    if (dc_tap_is_output(tap)) name = "logits";
    if (dc_streq(name, "router_logits") && b->family->experts->router)
        suffix = b->family->experts->router;
    if (!suffix || !b->model->config.layers[tap->layer].is_sparse)
        return dc_format(dc_module_of(b->family->modules, name), tap->layer);
    char *block = sparse_block(b, tap->layer), *module = dc_format("%s%s", block, suffix);
    free(block);
    return module;
}

static int part_of_expert(const dc_tap *tap)
{
    static const char *const parts[] = { "expert_gate", "expert_up", "expert_out", NULL };
    return dc_name_index(parts, dc_tap_short_name(tap));
}

static bool has_weights(const dc_tap *tap)
{
    if (tap->op == DC_OP_ADD) return tap->add.n_experts;
    if (tap->op == DC_OP_ATTENTION) return tap->attention.has_sinks;
    return tap->op == DC_OP_EMBED || tap->op == DC_OP_NORM || tap->op == DC_OP_MATMUL;
}

static void bind_matmul(binder *b, dc_tap *tap, const char *module)
{
    const dc_tap *taps = b->model->graph.taps.at;
    int k = dc_tap_part_width(&taps[tap->inputs[0]]);
    tap->matmul.is_tied &= !find(b, module, "weight");
    if (tap->matmul.is_tied)
        tap->weight = taps[0].weight;
    else if (dc_tap_is_routed(tap))
        tap->weight = bind_experts(b, tap, module, k, part_of_expert(tap));
    else
        bind_linear(b, tap, module, k);
}

static void bind_tap(binder *b, dc_tap *tap)
{
    if (!has_weights(tap)) return;
    const dc_tap *owner = tap->op == DC_OP_ADD ? &b->model->graph.taps.at[tap->inputs[0]] : tap;
    char *module = module_of(b, owner);
    if (tap->op == DC_OP_MATMUL) {
        bind_matmul(b, tap, module);
    } else if (tap->op == DC_OP_ADD) {
        tap->bias = bind_expert_biases(b, tap, module, part_of_expert(owner));
    } else if (tap->op == DC_OP_ATTENTION) {
        tap->weight = bind(b, module, "sinks", tap->heads.n_query, 0, false);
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

static bool is_for_images(const dc_config *c, const char *name)
{
    static const char *const modules[] = { "visual.", "vision_tower.", "multi_modal_projector." };
    if (dc_starts_with(name, "model.")) name += strlen("model.");
    for (int i = 0; c->is_multimodal && i < DC_COUNT(modules); i++)
        if (dc_starts_with(name, modules[i])) return true;
    return false;
}

/* Heads that predict further tokens, for an engine to draft with. */
static bool is_for_drafts(const dc_config *c, const char *name)
{
    const char *layers = strstr(name, "layers.");
    long layer = layers ? strtol(layers + strlen("layers."), NULL, 10) : -1;
    return dc_starts_with(name, "mtp.") || dc_starts_with(name, "model.mtp") ||
           (layer >= c->n_layers && layer < c->n_layers + c->n_prediction_layers);
}

static void check_the_rest(binder *b)
{
    const dc_config *c = &b->model->config;
    int n_for_images = 0, n_for_drafts = 0;
    for (int i = 0; i < b->checkpoint->tensors.n && b->status == DC_OK; i++) {
        const dc_stored_tensor *t = &b->checkpoint->tensors.at[i];
        if (b->used[i] || is_buffer(t->name)) continue;
        if (is_for_images(c, t->name))
            n_for_images++;
        else if (is_for_drafts(c, t->name))
            n_for_drafts++;
        else
            b->status =
                dc_fail(b->err, "%s: tensor '%s' has no place in the %s that config.json describes",
                        t->file, t->name, c->family->architecture);
    }
    if (n_for_images)
        DC_PUSH(b->model->notes,
                dc_format("only the text model runs: the vision weights (%d tensor%s) are unused",
                          n_for_images, dc_plural(n_for_images)));
    if (n_for_drafts)
        DC_PUSH(b->model->notes, dc_format("the extra prediction heads (%d tensor%s) are unused",
                                           n_for_drafts, dc_plural(n_for_drafts)));
}

dc_status dc_bind_weights(dc_model *model, dc_error *err)
{
    const dc_config *c = &model->config;
    const dc_checkpoint *checkpoint = model->checkpoint;
    binder b = { model, checkpoint, c->family, dc_alloc(checkpoint->tensors.n, sizeof(bool)),
                 DC_OK, err };
    for (int i = 0; i < model->graph.taps.n; i++)
        bind_tap(&b, &model->graph.taps.at[i]);
    check_the_rest(&b);
    free(b.used);
    return b.status;
}
