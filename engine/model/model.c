#include "engine/model/model.h"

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
    static const char *const types[] = { "F32", "F16", "BF16", NULL };
    const dc_stored_tensor *t = find(b, module, part);
    if (b->status != DC_OK) return (dc_weights){ 0 };
    if (!t)
        b->status = dc_fail(b->err, "%s: the checkpoint lacks the tensor '%s.%s'",
                            b->checkpoint->source, module, part);
    else if (dc_name_index(types, t->type) < 0)
        b->status =
            dc_fail(b->err, "%s: tensor '%s' is %s; only F32, F16 and BF16 weights are supported",
                    t->file, t->name, t->type);
    else if (t->n_dims != n_dims || memcmp(t->shape, shape, n_dims * sizeof *shape) != 0)
        fail_on_shape(b, t, shape, n_dims);
    if (b->status != DC_OK) return (dc_weights){ 0 };

    b->used[t - b->checkpoint->tensors.at] = true;
    int k = n_dims > 1 ? (int)shape[n_dims - 1] : 1,
        n = (int)(n_dims > 2 ? shape[0] * shape[1] : shape[0]);
    return (
        dc_weights){ t->bytes, dc_name_index(types, t->type), n, k, .n_stride = k, .k_stride = 1 };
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

static dc_parameters bind_linear(binder *b, const char *module, int n, int k, bool has_bias)
{
    dc_parameters p = { bind(b, module, "weight", n, k, b->family->transposed) };
    if (has_bias) p.bias = bind(b, module, "bias", n, 0, false);
    return p;
}

static dc_parameters bind_norm(binder *b, const char *module, int width)
{
    dc_parameters p = { bind(b, module, "weight", width, 0, false) };
    if (b->family->layer_norm) p.bias = bind(b, module, "bias", width, 0, false);
    return p;
}

static dc_parameters bind_qkv(binder *b, const char *module, const dc_config *c, const dc_tap *tap)
{
    if (b->family->qkv == DC_QKV_APART)
        return bind_linear(b, module, tap->width, c->hidden, c->qkv_bias);
    dc_parameters p = bind_linear(b, module, 3 * tap->width, c->hidden, c->qkv_bias);
    int width = b->family->qkv == DC_QKV_BY_HEAD ? c->head_dim : tap->width,
        first = (int)(tap->kind - DC_TAP_Q) * width;
    return (dc_parameters){ pick_columns(b, p.weight, 3 * width, first, width),
                            pick_columns(b, p.bias, 3 * width, first, width) };
}

/* `part` is 0 for the gate, 1 for up and 2 for down. */
static dc_weights bind_experts(binder *b, const char *block, const dc_config *c, int part)
{
    int n = part == 2 ? c->hidden : c->expert_width, k = part == 2 ? c->expert_width : c->hidden;
    if (find(b, block, "experts.down_proj")) {
        int period = part == 2 ? n : 2 * n;
        dc_weights fused =
            bind_shape(b, block, part == 2 ? "experts.down_proj" : "experts.gate_up_proj",
                       (int64_t[]){ c->n_experts, period, k }, 3);
        return pick_columns(b, fused, period, part == 1 ? n : 0, n);
    }
    dc_weights *parts = new_parts(b, c->n_experts);
    for (int e = 0; e < c->n_experts; e++) {
        char *module = dc_format("%s.experts.%d.%s", block, e, b->family->experts->parts[part]);
        parts[e] = bind(b, module, "weight", n, k, false);
        free(module);
    }
    return dc_weights_join(parts, c->n_experts, n);
}

/* The taps from `gate` to `mlp_out` of a layer with experts. */
static dc_weights bind_sparse(binder *b, const char *block, const dc_config *c, dc_tap_kind kind)
{
    switch (kind) {
    case DC_TAP_GATE:
        return bind(b, block, "shared_expert.gate_proj.weight", c->shared_width, c->hidden, false);
    case DC_TAP_UP:
        return bind(b, block, "shared_expert.up_proj.weight", c->shared_width, c->hidden, false);
    case DC_TAP_SHARED_OUT:
        return bind(b, block, "shared_expert.down_proj.weight", c->hidden, c->shared_width, false);
    case DC_TAP_SHARED_GATE:
        return bind(b, block, "shared_expert_gate.weight", 1, c->hidden, false);
    case DC_TAP_ROUTER_LOGITS: return bind(b, block, "gate.weight", c->n_experts, c->hidden, false);
    case DC_TAP_EXPERT_GATE: return bind_experts(b, block, c, 0);
    case DC_TAP_EXPERT_UP: return bind_experts(b, block, c, 1);
    case DC_TAP_EXPERT_OUT: return bind_experts(b, block, c, 2);
    default: return (dc_weights){ 0 };
    }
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

static dc_parameters bind_tap(binder *b, const char *module, const dc_config *c, const dc_tap *tap)
{
    switch (tap->kind) {
    case DC_TAP_LOGITS:
        if (c->tied && !find(b, module, "weight")) return (dc_parameters){ 0 };
        /* fall through */
    case DC_TAP_EMBED:
        return (dc_parameters){ bind(b, module, "weight", c->vocab, c->hidden, false) };
    case DC_TAP_Q:
    case DC_TAP_K:
    case DC_TAP_V: return bind_qkv(b, module, c, tap);
    case DC_TAP_Q_NORM:
    case DC_TAP_K_NORM: return bind_norm(b, module, c->head_dim);
    case DC_TAP_ATTN_OUT:
        return bind_linear(b, module, c->hidden, c->n_heads * c->head_dim, c->out_bias);
    case DC_TAP_GATE:
    case DC_TAP_UP: return bind_linear(b, module, tap->width, c->hidden, c->mlp_bias);
    case DC_TAP_MLP_OUT: return bind_linear(b, module, c->hidden, c->mlp_width, c->mlp_bias);
    default: return bind_norm(b, module, c->hidden);
    }
}

/* Masks and tables that old versions of transformers saved, and that it computes itself now. */
static bool is_buffer(const char *name)
{
    return dc_ends_with(name, ".attn.bias") || dc_ends_with(name, ".attention.bias") ||
           dc_ends_with(name, ".masked_bias") || dc_ends_with(name, ".inv_freq");
}

static dc_status bind_all(dc_model *model, dc_error *err)
{
    const dc_config *c = &model->config;
    const dc_checkpoint *checkpoint = model->checkpoint;
    binder b = { model, checkpoint, c->family, dc_alloc(checkpoint->tensors.n, sizeof(bool)),
                 DC_OK, err };
    for (int i = 0; i < model->taps.n; i++) {
        const dc_tap *tap = &model->taps.at[i];
        bool is_sparse = tap->kind >= DC_TAP_GATE && tap->kind <= DC_TAP_MLP_OUT &&
                         c->layers[tap->layer].is_sparse;
        if (!is_sparse && !c->family->names[tap->kind]) continue;
        char *module = is_sparse ? sparse_block(&b, tap->layer)
                                 : dc_format(c->family->names[tap->kind], tap->layer);
        model->parameters[i] = is_sparse ? (dc_parameters){ bind_sparse(&b, module, c, tap->kind) }
                                         : bind_tap(&b, module, c, tap);
        free(module);
    }
    if (c->family->position_table)
        model->position_table =
            bind(&b, c->family->position_table, "weight", c->context, c->hidden, false);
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

dc_status dc_model_open(dc_model **out, const char *source, dc_error *err)
{
    dc_model *model = dc_alloc(1, sizeof *model);
    dc_status st = dc_checkpoint_open(&model->checkpoint, source, err);
    if (st == DC_OK) st = dc_config_read(&model->config, &model->notes, model->checkpoint, err);
    if (st == DC_OK) {
        model->taps = dc_taps_of(&model->config);
        model->parameters = dc_alloc(model->taps.n, sizeof *model->parameters);
        st = bind_all(model, err);
    }
    if (st != DC_OK) dc_model_free(model);
    *out = st == DC_OK ? model : NULL;
    return st;
}

void dc_model_free(dc_model *model)
{
    if (!model) return;
    dc_checkpoint_free(model->checkpoint);
    dc_strings_free(&model->notes);
    for (int i = 0; i < model->parts.n; i++)
        free(model->parts.at[i]);
    free(model->parts.at);
    free(model->config.layers);
    free(model->config.eos.at);
    free(model->taps.at);
    free(model->parameters);
    free(model);
}

dc_status dc_model_tokenizer(dc_tokenizer **out, const dc_model *model, dc_error *err)
{
    if (dc_checkpoint_is_builtin(model->checkpoint)) {
        *out = dc_tokenizer_of_bytes();
        return DC_OK;
    }
    char *path = dc_format("%s/tokenizer.json", model->checkpoint->source);
    dc_status st = dc_tokenizer_load(out, path, err);
    free(path);
    return st;
}

int dc_model_tap(const dc_model *model, const char *name)
{
    for (int i = 0; i < model->taps.n; i++)
        if (dc_streq(model->taps.at[i].name, name)) return i;
    return -1;
}

size_t dc_model_n_weights(const dc_model *model)
{
    size_t n = 0;
    for (int i = 0; i < model->taps.n; i++) {
        const dc_weights *weight = &model->parameters[i].weight;
        if (weight->bytes) n += (size_t)weight->n * weight->k;
    }
    return n;
}
