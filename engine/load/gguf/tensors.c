/* The tensors, under Hugging Face's names and in its layout. They stay in the file, as views, but
 * for small ones whose values change and for latent attention's kv_b_proj. One that we do not know
 * keeps its name, and one of an unexpected shape its shape, for the model to refuse. */
#include "engine/load/gguf/translation.h"
#include "kernels/ops.h"
#include "kernels/precise.h"
#include "kernels/weights.h"

#include <string.h>

enum { MAX_VALUES_BY_KEY = 8, MAX_MATRICES = 1 << 18 };

/* clang-format off */
static const dc_renaming common_tensors[] = {
    { "token_embd",          "embed_tokens" },
    { "output_norm",         "norm" },
    { "output",              "lm_head" },
    { "attn_norm",           "input_layernorm" },
    { "attn_q",              "self_attn.q_proj" },
    { "attn_k",              "self_attn.k_proj" },
    { "attn_v",              "self_attn.v_proj" },
    { "attn_q_norm",         "self_attn.q_norm" },
    { "attn_k_norm",         "self_attn.k_norm" },
    { "attn_sinks.weight",   "self_attn.sinks" },
    { "attn_output",         "self_attn.o_proj" },
    { "post_attention_norm", "post_attention_layernorm" },
    { "ffn_norm",            "post_attention_layernorm" },
    { "ffn_gate",            "mlp.gate_proj" },
    { "ffn_up",              "mlp.up_proj" },
    { "ffn_down",            "mlp.down_proj" },
    { "ffn_gate_inp",        "mlp.gate" },
    { "ffn_gate_exps",       "mlp.experts.gate_proj" },
    { "ffn_up_exps",         "mlp.experts.up_proj" },
    { "ffn_down_exps",       "mlp.experts.down_proj" },
    { "ffn_gate_inp_shexp",  "mlp.shared_expert_gate" },
    { "ffn_gate_shexp",      "mlp.shared_expert.gate_proj" },
    { "ffn_up_shexp",        "mlp.shared_expert.up_proj" },
    { "ffn_down_shexp",      "mlp.shared_expert.down_proj" },
    { NULL },
};
/* clang-format on */

const dc_stored_tensor *dc_gguf_find(const dc_translation *t, const char *name)
{
    for (int f = 0; f < t->checkpoint->files.n; f++) {
        const dc_gguf *file = &t->checkpoint->files.at[f];
        for (int i = 0; i < file->tensors.n; i++)
            if (dc_streq(file->tensors.at[i].name, name)) return &file->tensors.at[i];
    }
    return NULL;
}

static size_t count_values(const dc_stored_tensor *x)
{
    size_t n = 1;
    for (int d = 0; d < x->n_dims; d++)
        n *= x->shape[d];
    return n;
}

float *dc_gguf_decode(const dc_stored_tensor *x)
{
    int format = dc_format_by_stored_name(x->type), k = (int)x->shape[x->n_dims - 1];
    size_t n_rows = count_values(x) / k;
    float *values = dc_alloc(n_rows * k, sizeof *values);
    for (size_t row = 0; row < n_rows; row++) {
        const uint8_t *bytes = (const uint8_t *)x->bytes + row * (x->size / n_rows);
        dc_quantised q = { format, k, dc_formats[format].group, { bytes } };
        dc_weights w = format < DC_N_DTYPES ? (dc_weights){ bytes, format, 1, k, k, 1 }
                                            : dc_weights_quantised(&q, 1);
        dc_weights_column(values + row * k, DC_FP32, &w, 0);
    }
    return values;
}

static void *keep(dc_translation *t, void *memory)
{
    DC_PUSH(t->checkpoint->generated, memory);
    return memory;
}

/* Takes `values` over. They have the shape that `x` has by now. */
static void replace(dc_translation *t, dc_stored_tensor *x, float *values)
{
    x->type = "F32";
    x->bytes = keep(t, values);
    x->size = count_values(x) * sizeof *values;
}

/* A whole number of the configuration, or 0 if it is none or out of all proportion. */
static int size_in(const json_t *value)
{
    double size = json_number_value(value);
    return size >= 1 && size <= 1 << 20 ? (int)size : 0;
}

static int size_at(const dc_translation *t, const char *key)
{
    return size_in(json_object_get(t->checkpoint->config, key));
}

/* Row i of the `n` becomes the stored row order[i]. A matrix stays where it is. */
static void reorder(dc_translation *t, dc_stored_tensor *x, int *order, int n)
{
    keep(t, order);
    if (x->n_dims == 2) {
        x->row_order = order;
        x->shape[0] = n;
        return;
    }
    size_t width = count_values(x) / x->shape[0];
    float *stored = dc_gguf_decode(x), *values = dc_alloc(n * width, sizeof *values);
    for (int i = 0; i < n; i++)
        memcpy(values + i * width, stored + order[i] * width, width * sizeof *values);
    free(stored);
    x->shape[0] = n;
    replace(t, x, values);
}

/* transformers turns element i of a head with element i + dim / 2. */
static void separate_pairs(dc_translation *t, dc_stored_tensor *x)
{
    int n = (int)x->shape[0], dim = size_at(t, "head_dim");
    if (!dim || dim % 2 || n % dim) return;
    int *order = dc_alloc(n, sizeof *order);
    for (int i = 0; i < n; i++)
        order[i] = i - i % dim + i % (dim / 2) * 2 + i % dim / (dim / 2);
    reorder(t, x, order, n);
}

/* The file has all of Q, then K, then V, where NeoX has the three of each head together. */
static void group_by_head(dc_translation *t, dc_stored_tensor *x)
{
    int n = (int)x->shape[0], n_heads = size_at(t, "num_attention_heads");
    if (!n_heads || n % (3 * n_heads)) return;
    int *order = dc_alloc(n, sizeof *order);
    for (int i = 0, dim = n / 3 / n_heads; i < n; i++)
        order[i] = i / dim % 3 * (n / 3) + i / dim / 3 * dim + i % dim;
    reorder(t, x, order, n);
}

/* The rows are a delta net's Q, K and V. Those of Q and of K are repeated, until there is a head of
 * each for every value head; see complete_hybrid. */
static void repeat_key_heads(dc_translation *t, dc_stored_tensor *x)
{
    char *key = dc_format("%s.ssm.group_count", t->architecture->name);
    int64_t n_keys = size_in(dc_gguf_value(t->file, key)),
            n_values = size_at(t, "linear_num_value_heads"),
            dim = size_at(t, "linear_key_head_dim"), stored = n_keys * dim, wanted = n_values * dim,
            n = x->shape[0] + 2 * (wanted - stored);
    if (!n_keys || n_values % n_keys || n_values > MAX_VALUES_BY_KEY * n_keys)
        dc_gguf_fail(t, DC_UNSUPPORTED, "each of the %s key heads must have 1 to %d value heads",
                     key, MAX_VALUES_BY_KEY);
    free(key);
    if (t->status != DC_OK || wanted <= stored || x->shape[0] < 2 * stored || n > 1 << 24) return;
    int *order = dc_alloc(n, sizeof *order);
    for (int64_t i = 0; i < n; i++)
        order[i] = (int)(i < 2 * wanted ? i / wanted * stored + i % stored : i - n + x->shape[0]);
    reorder(t, x, order, (int)n);
}

static float less_one(float weight)
{
    return weight - 1;
}

static float log_of_rate(float minus_rate)
{
    return minus_rate < 0 && isfinite(minus_rate) ? (float)dc_precise_log(-minus_rate)
           : minus_rate == 0                      ? -INFINITY
                                                  : NAN;
}

static void change_values(dc_translation *t, dc_stored_tensor *x, float (*change)(float))
{
    if (x->n_dims != 1) return;
    float *values = dc_gguf_decode(x);
    for (int i = 0; i < x->shape[0]; i++)
        values[i] = change(values[i]);
    replace(t, x, values);
}

static void insert_dimension(dc_stored_tensor *x, int d)
{
    memmove(x->shape + d + 1, x->shape + d, (x->n_dims++ - d) * sizeof *x->shape);
    x->shape[d] = 1;
}

/* One of a layer's tensors. */
typedef struct {
    int layer;        /* or -1 */
    const char *name; /* after "blk.N." */
} place;

static place place_of(const char *name)
{
    char digits[5];
    int end = 0;
    sscanf(name, "blk.%4[0-9].%n", digits, &end);
    return (place){ end ? (int)strtol(digits, NULL, 10) : -1, name + end };
}

static const dc_stored_tensor *sibling(const dc_translation *t, place p, const char *name)
{
    char *full = dc_format("blk.%d.%s", p.layer, name);
    const dc_stored_tensor *found = dc_gguf_find(t, full);
    free(full);
    return found;
}

/* gpt-oss has the gate's bias in the even columns, and up's in the odd ones. */
static void interleave(dc_translation *t, dc_stored_tensor *gate, const dc_stored_tensor *up)
{
    if (!up || gate->n_dims != 2 || count_values(gate) != count_values(up)) return;
    size_t n = 2 * count_values(gate);
    float *halves[] = { dc_gguf_decode(gate), dc_gguf_decode(up) },
          *values = dc_alloc(n, sizeof *values);
    for (size_t i = 0; i < n; i++)
        values[i] = halves[i % 2][i / 2];
    free(halves[0]);
    free(halves[1]);
    gate->shape[1] *= 2;
    replace(t, gate, values);
}

/* For absorbed attention, the file has the keys' part as [head, rank, dim], and the values' as
 * [head, dim, rank]. Blocks cannot be transposed, so these are decoded. */
static void join_keys_and_values(dc_translation *t, dc_stored_tensor *k, const dc_stored_tensor *v)
{
    if (!v || k->n_dims != 3 || v->n_dims != 3 || k->shape[0] != v->shape[0] ||
        k->shape[1] != v->shape[2])
        return;
    size_t n_heads = k->shape[0], rank = k->shape[1], k_dim = k->shape[2], v_dim = v->shape[1];
    float *keys = dc_gguf_decode(k), *values = dc_gguf_decode(v),
          *both = dc_alloc(n_heads * (k_dim + v_dim) * rank, sizeof *both);
    for (size_t head = 0; head < n_heads; head++) {
        float *out = both + head * (k_dim + v_dim) * rank;
        for (size_t i = 0; i < k_dim * rank; i++)
            out[i] = keys[(head * rank + i % rank) * k_dim + i / rank];
        memcpy(out + k_dim * rank, values + head * v_dim * rank, v_dim * rank * sizeof *out);
    }
    free(keys);
    free(values);
    k->n_dims = 2;
    k->shape[0] = (int64_t)(n_heads * (k_dim + v_dim));
    replace(t, k, both);
}

/* Undoes what the converter did. `x` has its new name. */
static void restore(dc_translation *t, dc_stored_tensor *x, place p)
{
    const dc_gguf_architecture *a = t->architecture;
    if (a->pairs_neighbours && (strstr(x->name, ".q_proj.") || strstr(x->name, ".k_proj.")))
        separate_pairs(t, x);
    if (a->norms_have_one && dc_ends_with(p.name, "_norm.weight") &&
        !dc_starts_with(p.name, "ssm_"))
        change_values(t, x, less_one);
    if (strstr(x->name, ".query_key_value.")) group_by_head(t, x);
    if (strstr(x->name, ".shared_expert_gate.") && x->n_dims == 1) insert_dimension(x, 0);
    if (strstr(x->name, ".conv1d.") && x->n_dims == 2) insert_dimension(x, 1);
    if (strstr(x->name, ".conv1d.") || strstr(x->name, ".in_proj_qkv.")) repeat_key_heads(t, x);
    if (strstr(x->name, ".A_log")) change_values(t, x, log_of_rate);
    if (strstr(x->name, ".gate_up_proj_bias")) interleave(t, x, sibling(t, p, "ffn_up_exps.bias"));
    if (dc_streq(p.name, "attn_k_b.weight"))
        join_keys_and_values(t, x, sibling(t, p, "attn_v_b.weight"));
}

/* The caller frees it. NULL if the list lacks the name. */
static char *rename_by(const dc_renaming *list, const char *name)
{
    for (; list && list->gguf; list++) {
        if (!dc_starts_with(name, list->gguf)) continue;
        const char *rest = name + strlen(list->gguf);
        if (!*rest || dc_streq(rest, ".weight") || dc_streq(rest, ".bias"))
            return dc_format("%s%s", list->name, rest);
    }
    return NULL;
}

static char *new_name(dc_translation *t, place p)
{
    char *name = rename_by(t->architecture->tensors, p.name);
    if (!name) name = rename_by(common_tensors, p.name);
    if (!name) return NULL;
    keep(t, name);
    const char *layers = dc_streq(t->architecture->model_type, "gpt2") ? "h" : "layers";
    return p.layer < 0 ? name : keep(t, dc_format("%s.%d.%s", layers, p.layer, name));
}

/* Each expert becomes a module of its own. It has `n_parts` matrices here, and this is `part`. */
static void add_experts(dc_translation *t, dc_stored_tensor all, place p, int part, int n_parts)
{
    const char *name = new_name(t, p), *last = strstr(name, "experts.") + strlen("experts.");
    size_t size = all.size / all.shape[0] / n_parts;
    for (int e = 0; e < all.shape[0]; e++)
        DC_PUSH(t->checkpoint->tensors,
                (dc_stored_tensor){
                    .name = keep(t, dc_format("%.*s%d.%s", (int)(last - name), name, e, last)),
                    .type = all.type,
                    .n_dims = 2,
                    .shape = { all.shape[1] / n_parts, all.shape[2] },
                    .bytes = (const char *)all.bytes + (size_t)(e * n_parts + part) * size,
                    .size = size,
                    .file = all.file });
}

static bool add_if_experts(dc_translation *t, dc_stored_tensor x, place p)
{
    static const char *const stacked[] = { "ffn_gate_exps.weight", "ffn_up_exps.weight",
                                           "ffn_down_exps.weight", NULL };
    if (p.layer < 0 || x.n_dims != 3 || x.shape[0] > DC_MAX_EXPERTS) return false;
    bool is_fused = dc_streq(p.name, "ffn_gate_up_exps.weight") && x.shape[1] % 2 == 0,
         is_single = dc_name_index(stacked, p.name) >= 0;
    for (int part = 0; is_fused && part < 2; part++)
        add_experts(t, x, (place){ p.layer, stacked[part] }, part, 2);
    if (is_single) add_experts(t, x, p, 0, 1);
    return is_fused || is_single;
}

static bool is_part_of_another(const dc_translation *t, place p)
{
    static const char *const in_config[] = { "rope_freqs.weight", "rope_factors_short.weight",
                                             "rope_factors_long.weight", NULL };
    if (p.layer < 0)
        return dc_name_index(in_config, p.name) >= 0 &&
               dc_json_at(t->checkpoint->config, "rope_scaling");
    return (dc_streq(p.name, "ffn_up_exps.bias") && sibling(t, p, "ffn_gate_exps.bias")) ||
           (dc_streq(p.name, "attn_v_b.weight") && sibling(t, p, "attn_k_b.weight"));
}

/* The blocks after the last layer are extra prediction heads. */
static void add_tensor(dc_translation *t, dc_stored_tensor x, int n_layers, int n_blocks)
{
    place p = place_of(x.name);
    if (p.layer < n_layers) {
        if (is_part_of_another(t, p) || add_if_experts(t, x, p)) return;
        char *name = new_name(t, p);
        if (name) x.name = name;
        if (name) restore(t, &x, p);
    } else if (p.layer < n_blocks) {
        x.name = keep(t, dc_format("mtp.%s", x.name));
    }
    DC_PUSH(t->checkpoint->tensors, x);
}

void dc_gguf_translate_tensors(dc_translation *t)
{
    char *key = dc_format("%s.block_count", t->architecture->name);
    int n_blocks = size_in(dc_gguf_value(t->file, key)),
        n_layers = size_at(t, "num_hidden_layers") + size_at(t, "n_layer");
    free(key);
    for (int f = 0; f < t->checkpoint->files.n; f++) {
        const dc_gguf *file = &t->checkpoint->files.at[f];
        for (int i = 0; i < file->tensors.n && t->status == DC_OK; i++) {
            add_tensor(t, file->tensors.at[i], n_layers, n_blocks);
            if (t->checkpoint->tensors.n > MAX_MATRICES)
                dc_gguf_fail(t, DC_ERROR, "with its experts, it has over %d tensors", MAX_MATRICES);
        }
    }
}
