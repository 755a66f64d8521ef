#include "engine/model/config_keys.h"

#include "base/file.h"

#include <stdarg.h>
#include <string.h>

static const char *find_key(const char *text, const char *key)
{
    char *quoted = dc_format("\"%s\"", key);
    const char *at = text ? strstr(text, quoted) : NULL;
    free(quoted);
    return at;
}

/* jansson keeps no positions, so the key is looked for in the text. 0 if it is not there. */
static int line_of(const dc_keys *keys, const char *key)
{
    if (!dc_ends_with(keys->path, ".json")) return 0;
    dc_text text = { 0 };
    dc_error ignored;
    const char *all = dc_file_read(&text, keys->path, 1 << 26, &ignored) ? NULL : text.bytes;
    const char *at = keys->within ? find_key(find_key(all, keys->within), key) : NULL;
    if (!at) at = find_key(all, key);
    int line = at != NULL;
    for (const char *c = text.bytes; at && c < at; c++)
        line += *c == '\n';
    free(text.bytes);
    return line;
}

void dc_keys_accept(dc_keys *keys, const char *defaults)
{
    json_t *more = json_loads(defaults, JSON_DECODE_INT_AS_REAL, NULL);
    json_object_update_missing(keys->defaults, more);
    json_decref(more);
}

void dc_keys_fail(dc_keys *keys, const char *key, const char *format, ...)
{
    if (keys->status != DC_OK) return;
    char cause[512];
    va_list args;
    va_start(args, format);
    vsnprintf(cause, sizeof cause, format, args);
    va_end(args);
    int line = line_of(keys, key);
    keys->status = line ? dc_fail(keys->err, "%s:%d: %s %s", keys->path, line, key, cause)
                        : dc_fail(keys->err, "%s: %s %s", keys->path, key, cause);
}

const json_t *dc_keys_get(const dc_keys *keys, const char *spellings, const char **key)
{
    const json_t *fallback = NULL;
    *key = spellings;
    for (const char *at = spellings; *at; at += strspn(at, " ")) {
        char name[64];
        at += snprintf(name, sizeof name, "%.*s", (int)strcspn(at, " "), at);
        void *entry = json_object_iter_at(keys->defaults, name);
        const json_t *given = json_object_get(keys->given, name);
        if (!entry || (fallback && !given)) continue;
        *key = json_object_iter_key(entry);
        if (given) return json_is_null(given) ? NULL : given;
        fallback = json_object_iter_value(entry);
    }
    return json_is_null(fallback) ? NULL : fallback;
}

int dc_keys_int(dc_keys *keys, const char *spellings, int low, int high, int fallback)
{
    const char *key;
    const json_t *value = dc_keys_get(keys, spellings, &key);
    double number = value ? json_number_value(value) : fallback;
    if ((!value || json_is_number(value)) && number >= low && number <= high &&
        number == (int)number)
        return (int)number;
    dc_keys_fail(keys, key, "must be a whole number from %d to %d", low, high);
    return low;
}

double dc_keys_positive(dc_keys *keys, const char *spellings, double fallback)
{
    const char *key;
    const json_t *value = dc_keys_get(keys, spellings, &key);
    double number = value ? json_number_value(value) : fallback;
    if (number > 1e-30 && number < 1e30) return number;
    dc_keys_fail(keys, key, "must be a positive number");
    return 1;
}

bool dc_keys_bool(dc_keys *keys, const char *spellings, bool fallback)
{
    const char *key;
    const json_t *value = dc_keys_get(keys, spellings, &key);
    if (value && !json_is_boolean(value)) dc_keys_fail(keys, key, "must be true or false");
    return value ? json_is_true(value) : fallback;
}

int dc_keys_choice(dc_keys *keys, const char *spellings, const char *const *names, int fallback)
{
    const char *key;
    const json_t *value = dc_keys_get(keys, spellings, &key);
    int index = value ? dc_name_index(names, json_string_value(value)) : fallback;
    if (index >= 0) return index;
    char *given = json_dumps(value ? value : json_null(), JSON_ENCODE_ANY),
         *known = dc_name_list(names);
    dc_keys_refuse(keys, key, "is %s, which is not supported; it can be %s", given, known);
    free(known);
    free(given);
    return 0;
}

/* Options that change what a model computes unless they have this value, or null. */
static const struct {
    const char *key, *neutral;
} options[] = {
    { "auto_map", "null" },
    { "pruned_heads", "{}" },
    { "add_cross_attention", "false" },
    { "is_encoder_decoder", "false" },
    { "is_causal", "true" },
    { "scale_attn_weights", "true" },
    { "scale_attn_by_inverse_layer_idx", "false" },
    { "sliding_window", "0" },
    { "use_sliding_window", "false" },
    { "attention_chunk_size", "null" },
    { "dual_chunk_attention_config", "null" },
    { "attention_bias", "false" },
    { "mlp_bias", "false" },
    { "attn_logit_softcapping", "null" },
    { "final_logit_softcapping", "null" },
    { "clip_qkv", "null" },
    { "alibi", "false" },
    { "use_mrope", "false" },
    { "rope_scaling", "null" },
    { "rope_parameters", "null" },
    { "rope_interleaved", "false" },
    { "partial_rotary_factor", "1" },
    { "use_bidirectional_attention", "false" },
    { "scoring_func", "\"sigmoid\"" },
    { "topk_method", "\"noaux_tc\"" },
    { "moe_layer_freq", "1" },
    { "attn_output_gate", "true" },
    { "mamba_ssm_dtype", "\"float32\"" },
    { "no_bias", "true" },
    { "use_cache_quantization", "false" },
};

/* Keys for training, for other heads or for loading. */
static bool is_inert(const char *key)
{
    static const char *const parts[] = { "drop",          "summary_",     "_token_id",
                                         "_name_or_path", "transformers", "_attn_implementation",
                                         "label",         "_loss_",       "_noise" };
    static const char *const names[] = { "initializer_range",
                                         "use_cache",
                                         "pretraining_tp",
                                         "n_ctx",
                                         "task_specific_params",
                                         "reorder_and_upcast_attn",
                                         "gradient_checkpointing",
                                         "is_llama_config",
                                         "is_decoder",
                                         "return_dict",
                                         "output_attentions",
                                         "output_hidden_states",
                                         "output_router_logits",
                                         "output_scores",
                                         "output_past",
                                         NULL };
    for (int i = 0; i < DC_COUNT(parts); i++)
        if (strstr(key, parts[i])) return true;
    return dc_name_index(names, key) >= 0;
}

/* Whether `key` is one of `options`. */
static bool check_option(dc_keys *keys, const char *key, const json_t *value)
{
    for (int i = 0; i < DC_COUNT(options); i++) {
        if (!dc_streq(options[i].key, key)) continue;
        json_t *neutral =
            json_loads(options[i].neutral, JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL, NULL);
        if (!json_equal(neutral, value))
            dc_keys_refuse(keys, key, "is not supported for this architecture unless it is %s",
                           options[i].neutral);
        json_decref(neutral);
        return true;
    }
    return false;
}

void dc_keys_check_the_rest(dc_keys *keys, dc_strings *notes)
{
    dc_text unknown = { 0 };
    const char *key;
    const json_t *value;
    json_object_foreach (keys->given, key, value) {
        if (json_is_null(value) || json_object_get(keys->defaults, key)) continue;
        if (!check_option(keys, key, value) && !is_inert(key))
            dc_text_printf(&unknown, "%s%s", unknown.size ? ", " : "", key);
    }
    if (unknown.size)
        DC_PUSH(*notes, dc_format("%s has keys that this architecture does not use: %s", keys->path,
                                  unknown.bytes));
    free(unknown.bytes);
}
