/* The metadata, as the config.json that says the same. A key that we do not know keeps its name, so
 * that it gets the note of an unused key. */
#include "engine/load/gguf/translation.h"
#include "engine/load/gguf/vocabulary.h"
#include "kernels/formats.h"

#include <math.h>
#include <string.h>

enum { MAX_PAIRS = 4096 };

/* clang-format off */
static const dc_renaming common_keys[] = {
    { "context_length",                    "max_position_embeddings" },
    { "embedding_length",                  "hidden_size" },
    { "block_count",                       "num_hidden_layers" },
    { "feed_forward_length",               "intermediate_size" },
    { "use_parallel_residual",             "use_parallel_residual" },
    { "attention.head_count",              "num_attention_heads" },
    { "attention.head_count_kv",           "num_key_value_heads" },
    { "attention.key_length",              "head_dim" },
    { "attention.layer_norm_rms_epsilon",  "rms_norm_eps" },
    { "attention.sliding_window",          "sliding_window" },
    { "attention.sliding_window_pattern",  "sliding_window_pattern" },
    { "attention.causal",                  "is_causal" },
    { "attention.clamp_kqv",               "clip_qkv" },
    { "attn_logit_softcapping",            "attn_logit_softcapping" },
    { "final_logit_softcapping",           "final_logit_softcapping" },
    { "rope.freq_base",                    "rope_theta" },
    { "rope.freq_base_swa",                "rope_local_base_freq" },
    { "expert_count",                      "num_local_experts" },
    { "expert_used_count",                 "num_experts_per_tok" },
    { "expert_feed_forward_length",        "moe_intermediate_size" },
    { "expert_shared_feed_forward_length", "shared_expert_intermediate_size" },
    { "expert_weights_norm",               "norm_topk_prob" },
    { "vocab_size" }, { "attention.value_length" }, { "rope.scaling.finetuned" },
    { NULL },
};

static const dc_renaming yarn_keys[] = {
    { "rope.scaling.yarn_attn_factor", "attention_factor" },
    { "rope.scaling.yarn_beta_fast",   "beta_fast" },
    { "rope.scaling.yarn_beta_slow",   "beta_slow" },
    { NULL },
};

/* They change the arithmetic in ways that we lack, unless they have this value. */
static const struct {
    const char *key;
    double neutral;
} options[] = {
    { "attention.scale", 0 }, { "attention.max_alibi_bias", 0 }, { "logit_scale", 0 },
    { "residual_scale", 0 },  { "embedding_scale", 0 },          { "expert_weights_scale", 1 },
    { "rope.scaling.attn_factor", 1 },
};
/* clang-format on */

/* Borrowed, or NULL. */
static json_t *take(dc_translation *t, const char *key)
{
    json_t *value = json_object_get(t->unread, key);
    json_array_append(t->taken, value);
    json_object_del(t->unread, key);
    return value;
}

double dc_gguf_take_number(dc_translation *t, const char *key, double fallback)
{
    const json_t *value = take(t, key);
    if (!value) return fallback;
    if (json_is_number(value) && fabs(json_number_value(value)) < 1e30)
        return json_number_value(value);
    dc_gguf_fail(t, DC_ERROR, "%s.%s must be a number below 1e30", t->architecture->name, key);
    return fallback;
}

void dc_gguf_set(dc_translation *t, const char *key, json_t *value)
{
    json_object_set_new(t->checkpoint->config, key, value);
}

double dc_gguf_get(const dc_translation *t, const char *key)
{
    return dc_json_number(t->checkpoint->config, key);
}

static void rename_keys(json_t *into, dc_translation *t, const dc_renaming *keys)
{
    for (; keys && keys->gguf; keys++) {
        json_t *value = take(t, keys->gguf);
        if (value && keys->name) json_object_set(into, keys->name, value);
    }
}

static void gather_keys(dc_translation *t)
{
    static const char *const needed[] = { "context_length", "embedding_length", "block_count",
                                          "attention.head_count" };
    const char *prefix = t->architecture->name, *key;
    json_t *value;
    json_object_foreach (t->file->metadata, key, value)
        if (dc_starts_with(key, prefix) && key[strlen(prefix)] == '.')
            json_object_set(t->unread, key + strlen(prefix) + 1, value);
    for (int i = 0; i < DC_COUNT(needed); i++)
        if (!json_object_get(t->unread, needed[i]))
            dc_gguf_fail(t, DC_ERROR, "its header lacks %s.%s", prefix, needed[i]);
    if (!json_object_get(t->unread, "attention.layer_norm_epsilon") &&
        !json_object_get(t->unread, "attention.layer_norm_rms_epsilon"))
        dc_gguf_fail(t, DC_ERROR, "its header lacks the epsilon of the norms");
}

static double unread_number(const dc_translation *t, const char *key)
{
    return json_number_value(json_object_get(t->unread, key));
}

/* Where transformers has other defaults than llama.cpp. */
static void add_defaults(dc_translation *t)
{
    double n_heads = unread_number(t, "attention.head_count");
    json_t *defaults = json_pack(
        "{sf sf sf}", "attention.head_count_kv", n_heads, "attention.key_length",
        floor(unread_number(t, "embedding_length") / DC_MAX(n_heads, 1)), "rope.freq_base", 1e4);
    json_object_update_missing(t->unread, defaults);
    json_decref(defaults);
}

/* NULL if there is no such tensor. */
static json_t *list_of(const dc_translation *t, const char *name)
{
    const dc_stored_tensor *tensor = dc_gguf_find(t, name);
    if (!tensor) return NULL;
    json_t *list = json_array();
    if (tensor->n_dims > 1 || tensor->shape[0] > MAX_PAIRS) return list;
    float *values = dc_gguf_decode(tensor);
    for (int i = 0; i < tensor->shape[0]; i++)
        json_array_append_new(list, json_real(isfinite(values[i]) ? values[i] : 0));
    free(values);
    return list;
}

/* The converter works Llama 3's scaling out, and stores what it divides each frequency by. */
static json_t *read_rope_scaling(dc_translation *t)
{
    const char *type = json_string_value(take(t, "rope.scaling.type"));
    double factor = dc_gguf_take_number(t, "rope.scaling.factor",
                                        dc_gguf_take_number(t, "rope.scale_linear", 0));
    bool has_factor = factor != 0 && factor != 1 && !dc_streq(type, "none");
    json_t *rope = json_pack("{so* so* so*}", "factors", list_of(t, "rope_freqs.weight"),
                             "short_factor", list_of(t, "rope_factors_short.weight"), "long_factor",
                             list_of(t, "rope_factors_long.weight"));
    if (has_factor && json_object_size(rope))
        dc_gguf_fail(t, DC_UNSUPPORTED,
                     "RoPE with both a factor and a tensor of them is not supported");
    if (has_factor) json_object_set_new(rope, "factor", json_real(factor));
    if (dc_json_at(rope, "short_factor") || dc_json_at(rope, "long_factor")) {
        type = "longrope";
        json_object_set_new(rope, "attention_factor",
                            json_real(dc_gguf_take_number(t, "rope.scaling.attn_factor", 1)));
    } else if (!has_factor) {
        type = json_object_size(rope) ? "linear" : "default";
    } else if (dc_streq(type, "yarn")) {
        rename_keys(rope, t, yarn_keys);
    }
    json_object_set_new(rope, "rope_type", json_string(type ? type : "linear"));
    json_t *original = take(t, "rope.scaling.original_context_length");
    if (original && (dc_streq(type, "yarn") || dc_streq(type, "longrope")))
        dc_gguf_set(t, "original_max_position_embeddings", json_incref(original));
    return rope;
}

static void read_rope(dc_translation *t, double head_dim)
{
    json_t *rope = read_rope_scaling(t);
    double n_turned = dc_gguf_take_number(t, "rope.dimension_count", head_dim);
    /* The half keeps the share from giving one element less when it is multiplied back. */
    double part = n_turned == head_dim ? 1 : (n_turned + 0.5) / DC_MAX(head_dim, 1);
    json_object_set_new(rope, "partial_rotary_factor", json_real(part));
    dc_gguf_set(t, "rope_scaling", rope);
}

static void read_from_tensors(dc_translation *t)
{
    const dc_stored_tensor *embeddings = dc_gguf_find(t, "token_embd.weight");
    if (!embeddings) dc_gguf_fail(t, DC_ERROR, "it lacks the tensor 'token_embd.weight'");
    dc_gguf_set(t, "vocab_size", json_real(embeddings ? (double)embeddings->shape[0] : 0));
    dc_gguf_set(t, "tie_word_embeddings", json_boolean(!dc_gguf_find(t, "output.weight")));
    for (int f = 0; f < t->checkpoint->files.n; f++) {
        const dc_gguf *file = &t->checkpoint->files.at[f];
        for (int i = 0; i < file->tensors.n; i++)
            if (dc_dtype_by_stored_name(file->tensors.at[i].type) < 0)
                dc_gguf_set(t, "dtype", json_string("float32")); /* in which it is exact */
    }
}

static void keep_the_rest(dc_translation *t)
{
    const char *prefix = t->architecture->name, *key;
    for (int i = 0; i < DC_COUNT(options); i++)
        if (dc_gguf_take_number(t, options[i].key, options[i].neutral) != options[i].neutral)
            dc_gguf_fail(t, DC_UNSUPPORTED, "%s.%s is not supported unless it is %g", prefix,
                         options[i].key, options[i].neutral);
    json_t *value;
    json_object_foreach (t->unread, key, value) {
        char *name = dc_format("%s.%s", prefix, key);
        dc_gguf_set(t, name, json_incref(value));
        free(name);
    }
}

void dc_gguf_translate_config(dc_translation *t)
{
    const dc_gguf_architecture *a = t->architecture;
    json_t *config = t->checkpoint->config =
        json_pack("{ss so}", "model_type", a->model_type, "eos_token_id", dc_gguf_eos_ids(t->file));
    gather_keys(t);
    add_defaults(t);
    double head_dim = unread_number(t, "attention.key_length"),
           n_for_drafts = dc_gguf_take_number(t, "nextn_predict_layers", 0);
    rename_keys(config, t, a->keys);
    rename_keys(config, t, common_keys);
    if (n_for_drafts > 0)
        dc_gguf_set(t, "num_hidden_layers",
                    json_real(dc_gguf_get(t, "num_hidden_layers") - n_for_drafts));
    if (json_object_get(config, "rope_theta")) read_rope(t, head_dim);
    read_from_tensors(t);
    if (a->complete) a->complete(t);
    keep_the_rest(t);
}
