#include "engine/model/bind.h"

#include "engine/model/binder.h"
#include "graph/names.h"

#include <string.h>

/* Of every `period` columns, the `width` from `first` on. */
static dc_weights pick_columns(dc_binder *b, dc_weights all, int period, int first, int width)
{
    if (!all.bytes) return all;
    if (period == all.n) return dc_weights_slice(all, first, width, 0, all.k);
    dc_weights *parts = dc_binder_parts(b, all.n / period);
    for (int i = 0; i < all.n / period; i++)
        parts[i] = dc_weights_slice(all, i * period + first, width, 0, all.k);
    return dc_weights_join(parts, all.n / period, width);
}

static const dc_module *row_of(const dc_binder *b, const dc_tap *tap)
{
    return dc_module_of(b->family->modules, dc_tap_short_name(tap));
}

static bool shares_module(const dc_binder *b, const dc_tap *tap, const dc_tap *other)
{
    return other->op == DC_OP_MATMUL && other->inputs[0] == tap->inputs[0] && row_of(b, tap) &&
           row_of(b, other) && dc_streq(row_of(b, tap)->module, row_of(b, other)->module);
}

/* Latent attention's heads of `dim` columns end with their rotary part. Ours begin with it, and in
 * the order of dc_rope_args. */
static dc_weights put_rope_first(dc_binder *b, dc_weights all, int dim)
{
    if (!all.bytes) return all;
    const dc_latent *l = &b->model->config.latent;
    dc_weights *columns = dc_binder_parts(b, all.n);
    for (int i = 0, n_pairs = l->rope_dim / 2; i < all.n; i++) {
        int d = i % dim, in_rope = l->is_interleaved ? d % n_pairs * 2 + d / n_pairs : d;
        int from = d < l->rope_dim ? dim - l->rope_dim + in_rope : d - l->rope_dim;
        columns[i] = dc_weights_slice(all, i - d + from, 1, 0, all.k);
    }
    return dc_weights_join(columns, all.n, 1);
}

/* Its neighbours may have the other columns of the module. */
static void bind_linear(dc_binder *b, dc_tap *tap, const char *module, int k)
{
    int n_before = 0, n_after = 0;
    for (const dc_tap *other = tap - 1; shares_module(b, tap, other); other--)
        n_before += other->width;
    for (const dc_tap *other = tap + 1; shares_module(b, tap, other); other++)
        n_after += other->width;
    int n = n_before + tap->width + n_after;
    bool is_transposed =
        b->family->transposed && tap->layer >= 0 && !b->checkpoint->has_outputs_first;
    tap->weight = dc_bind(b, module, "weight", n, k, is_transposed);
    if (tap->matmul.has_bias) tap->bias = dc_bind(b, module, "bias", n, 0, false);
    if (n == tap->width) return;
    int n_runs = row_of(b, tap)->by_head ? tap->heads.n_query : 1;
    tap->weight = pick_columns(b, tap->weight, n / n_runs, n_before / n_runs, tap->width / n_runs);
    tap->bias = pick_columns(b, tap->bias, n / n_runs, n_before / n_runs, tap->width / n_runs);
}

/* The spelling under which the layer has a router. */
static char *sparse_block(const dc_binder *b, int layer)
{
    const char *const *spellings = b->family->experts->blocks;
    char *block = dc_format(spellings[0], layer);
    if (!spellings[1] || dc_binder_find(b, block, "gate.weight")) return block;
    free(block);
    return dc_format(spellings[1], layer);
}

/* The caller frees it. For the routed experts it is their block. */
static char *module_of(const dc_binder *b, const dc_tap *tap)
{
    static const dc_module in_sparse_block[] = {
        { "gate", "%s.shared_expert%s.gate_proj" },
        { "up", "%s.shared_expert%s.up_proj" },
        { "shared_out", "%s.shared_expert%s.down_proj" },
        { "shared_gate", "%s.shared_expert%s_gate" },
        { NULL },
    };
    const dc_config *c = &b->model->config;
    const char *name = dc_tap_is_output(tap) ? "logits" : dc_tap_short_name(tap);
    const dc_module *shared = dc_module_of(in_sparse_block, name);
    bool is_router = dc_streq(name, "router_logits");
    if (c->latent.kv_rank && !c->latent.q_rank && dc_streq(name, "query"))
        return dc_format("layers.%d.self_attn.q_proj", tap->layer);
    if (dc_streq(name, "attn_out") && c->layers[tap->layer].is_recurrent)
        return dc_format("layers.%d.linear_attn.out_proj", tap->layer);
    if (!(shared || is_router || dc_tap_is_routed(tap)) || !c->layers[tap->layer].is_sparse)
        return dc_format(dc_module_of(b->family->modules, name)->module, tap->layer);
    const dc_expert_names *names = b->family->experts;
    char *block = sparse_block(b, tap->layer);
    if (dc_tap_is_routed(tap)) return block;
    char *module = shared ? dc_format(shared->module, block, names->is_shared_ungated ? "s" : "")
                          : dc_format("%s%s", block, names->router ? names->router : ".gate");
    free(block);
    return module;
}

static bool has_weights(const dc_tap *tap)
{
    if (tap->op == DC_OP_ADD) return tap->add.n_experts;
    if (tap->op == DC_OP_ROUTER) return tap->router.step == DC_SCORE_EXPERTS;
    if (tap->op == DC_OP_ATTENTION) return tap->attention.has_sinks || dc_tap_is_latent(tap);
    return tap->op == DC_OP_EMBED || tap->op == DC_OP_NORM || tap->op == DC_OP_MATMUL ||
           tap->op == DC_OP_SCAN;
}

static void bind_matmul(dc_binder *b, dc_tap *tap, const char *module)
{
    const dc_config *c = &b->model->config;
    const dc_tap *taps = b->model->graph.taps.at;
    const char *name = dc_tap_short_name(tap);
    int k = dc_tap_part_width(&taps[tap->inputs[0]]);
    tap->matmul.is_tied &= !dc_binder_find(b, module, "weight");
    if (tap->matmul.is_tied)
        tap->weight = taps[0].weight;
    else if (dc_tap_is_routed(tap))
        tap->weight = dc_bind_experts(b, tap, module, k);
    else if (tap->shard == DC_SHARD_KV_HEADS && c->layers[tap->layer].is_recurrent)
        tap->weight = dc_bind_delta_inputs(b, tap, module, k, dc_streq(name, "delta_right"));
    else
        bind_linear(b, tap, module, k);
    if (c->latent.kv_rank && (dc_streq(name, "query") || dc_streq(name, "k_shared")))
        tap->weight = put_rope_first(b, tap->weight, DC_MIN(tap->width, c->head_dim));
}

static void bind_tap(dc_binder *b, dc_tap *tap)
{
    if (!has_weights(tap)) return;
    const dc_tap *owner = tap->op == DC_OP_ADD ? &b->model->graph.taps.at[tap->inputs[0]] : tap;
    char *module = module_of(b, owner);
    if (tap->op == DC_OP_MATMUL) {
        bind_matmul(b, tap, module);
    } else if (tap->op == DC_OP_ADD) {
        tap->bias = dc_bind_expert_biases(b, owner, module);
    } else if (tap->op == DC_OP_SCAN) {
        dc_bind_scan(b, tap, module);
    } else if (tap->op == DC_OP_ROUTER) {
        tap->bias = dc_bind(b, module, "e_score_correction_bias", tap->width, 0, false);
    } else if (dc_tap_is_latent(tap)) {
        dc_latent_shape s = tap->attention.latent;
        tap->weight = dc_bind(b, module, "weight", tap->heads.n_query * (s.own_dim + s.value_dim),
                              s.rank, false);
    } else if (tap->op == DC_OP_ATTENTION) {
        tap->weight = dc_bind(b, module, "sinks", tap->heads.n_query, 0, false);
    } else if (tap->op == DC_OP_NORM) {
        tap->weight = dc_bind(b, module, "weight", tap->norm.width, 0, false);
        if (tap->norm.subtract_mean)
            tap->bias = dc_bind(b, module, "bias", tap->norm.width, 0, false);
    } else {
        tap->weight = dc_bind(b, module, "weight", b->model->config.vocab, tap->width, false);
        if (tap->embed.n_positions)
            tap->embed.positions = dc_bind(b, b->family->position_table, "weight",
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
    static const char *const modules[] = { "visual.", "vision_tower.", "multi_modal_projector.",
                                           "mm_projector." };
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

static void check_the_rest(dc_binder *b)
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
                dc_fail(b->err, "%s: tensor '%s' has no place in the %s that %s describes", t->file,
                        t->name, c->family->architecture, b->checkpoint->config_name);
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
    dc_binder b = { model, checkpoint, c->family, dc_alloc(checkpoint->tensors.n, sizeof(bool)),
                    DC_OK, err };
    for (int i = 0; i < model->graph.taps.n; i++)
        bind_tap(&b, &model->graph.taps.at[i]);
    dc_bind_roundings(&b);
    check_the_rest(&b);
    free(b.used);
    return b.status;
}
