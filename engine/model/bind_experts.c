/* The experts' weights, in each of the ways that checkpoints store them. */
#include "engine/model/binder.h"
#include "graph/names.h"

/* 0 for the gate, 1 for up and 2 for down. */
static int part_of_expert(const dc_tap *tap)
{
    static const char *const parts[] = { "expert_gate", "expert_up", "expert_out", NULL };
    return dc_name_index(parts, dc_tap_short_name(tap));
}

/* The gate's or up's `n` columns of an expert, which are the block from `first` on unless the two
 * are interleaved. */
static dc_weights share_of(const dc_binder *b, dc_weights both, int first, int n)
{
    bool is_interleaved = b->family->experts->is_interleaved && n < both.n;
    dc_weights own = dc_weights_slice(both, is_interleaved ? first / n : first, n, 0, both.k);
    if (is_interleaved) own.n_stride *= 2;
    return own;
}

/* Either tensor may be square, but not both: gate and up together are twice as wide as the input of
 * down. So the other one tells. */
static bool is_transposed_in(const dc_binder *b, const char *block)
{
    const dc_expert_names *names = b->family->experts;
    const dc_config *c = &b->model->config;
    if (!names->may_be_transposed) return names->is_interleaved;
    bool asks_down = c->expert_width != c->hidden;
    const dc_stored_tensor *t =
        dc_binder_find(b, block, asks_down ? "experts.down_proj" : "experts.gate_up_proj");
    return t && t->n_dims == 3 && t->shape[asks_down ? 2 : 1] == c->hidden;
}

/* The matrices of all experts from one tensor, or NULL after a failure. */
static dc_weights *unstack(dc_binder *b, const char *block, const char *name, int n_experts, int n,
                           int k)
{
    bool is_transposed = is_transposed_in(b, block);
    dc_weights *each = dc_bind_quantised(b, block, name, n_experts, n, k, is_transposed);
    if (each) return each;
    dc_weights all = dc_bind_shape(
        b, block, name, (int64_t[]){ n_experts, is_transposed ? k : n, is_transposed ? n : k }, 3);
    if (!all.bytes) return NULL;
    each = dc_binder_parts(b, n_experts);
    for (int e = 0; e < n_experts; e++) {
        each[e] = dc_weights_slice(all, e * (all.n / n_experts), all.n / n_experts, 0, all.k);
        if (is_transposed) each[e] = dc_weights_transpose(each[e]);
    }
    return each;
}

/* Each expert has `period` columns, and the tap wants its own from `first` on. */
static dc_weights bind_fused(dc_binder *b, const dc_tap *tap, const char *block, const char *name,
                             int k, int period, int first)
{
    int n = dc_tap_part_width(tap), n_experts = tap->matmul.n_experts;
    dc_weights *parts = unstack(b, block, name, n_experts, period, k);
    if (!parts) return (dc_weights){ 0 };
    for (int e = 0; e < n_experts; e++)
        parts[e] = share_of(b, parts[e], first, n);
    return dc_weights_join(parts, n_experts, n);
}

dc_weights dc_bind_experts(dc_binder *b, const dc_tap *tap, const char *block, int k)
{
    int part = part_of_expert(tap);
    int n = dc_tap_part_width(tap), n_experts = tap->matmul.n_experts;
    if (b->family->experts->is_interleaved ? !dc_binder_find(b, block, "experts.0.down_proj.weight")
                                           : dc_binder_find(b, block, "experts.down_proj") != NULL)
        return part == 2 ? bind_fused(b, tap, block, "experts.down_proj", k, n, 0)
                         : bind_fused(b, tap, block, "experts.gate_up_proj", k, 2 * n, part * n);
    dc_weights *parts = dc_binder_parts(b, n_experts);
    for (int e = 0; e < n_experts; e++) {
        char *module = dc_format("%s.experts.%d.%s", block, e, b->family->experts->parts[part]);
        parts[e] = dc_bind(b, module, "weight", n, k, false);
        free(module);
    }
    return dc_weights_join(parts, n_experts, n);
}

dc_weights dc_bind_expert_biases(dc_binder *b, const dc_tap *tap, const char *block)
{
    int part = part_of_expert(tap);
    int n = dc_tap_part_width(tap), n_experts = tap->matmul.n_experts,
        period = part == 2 ? n : 2 * n;
    dc_weights all =
        dc_bind_shape(b, block, part == 2 ? "experts.down_proj_bias" : "experts.gate_up_proj_bias",
                      (int64_t[]){ n_experts, period }, 2);
    if (!all.bytes) return all;
    dc_weights *parts = dc_binder_parts(b, n_experts);
    for (int e = 0; e < n_experts; e++)
        parts[e] = share_of(b, dc_weights_transpose(dc_weights_slice(all, e, 1, 0, period)),
                            part % 2 * n, n);
    return dc_weights_join(parts, n_experts, n);
}
