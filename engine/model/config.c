#include "engine/model/config.h"

#include "engine/model/config_rope.h"
#include "kernels/ops.h"

enum { MAX_WIDTH = 1 << 20, MAX_LAYERS = 1024, MAX_HEADS = 4096, MAX_CONTEXT = 1 << 24 };

/* The part of a multimodal config.json that describes the text model, with the outer keys that
 * speak for it. The caller releases it. */
static json_t *unwrap(const json_t *outer, const dc_wrapper *wrapper)
{
    static const char *const inherited[] = { "architectures",     "dtype",    "torch_dtype",
                                             "eos_token_id",      "auto_map", "quantization_config",
                                             "compression_config" };
    json_t *text = json_copy(dc_json_at(outer, "text_config"));
    for (int i = 0; i < DC_COUNT(inherited); i++)
        if (dc_json_at(outer, inherited[i]))
            json_object_set(text, inherited[i], dc_json_at(outer, inherited[i]));
    if (!dc_json_at(text, "model_type"))
        json_object_set_new(text, "model_type", json_string(wrapper->text_type));
    const json_t *tied = dc_json_at(outer, "tie_word_embeddings");
    if (tied ? json_is_true(tied) : wrapper->tied)
        json_object_set_new(text, "tie_word_embeddings", json_true());
    return text;
}

/* Replaces `keys->given` by a new reference to the text model's keys. */
static void read_family(dc_config *c, dc_keys *keys)
{
    DC_LIST(const char *) types = { 0 };
    for (int i = 0; i < dc_n_families; i++)
        DC_PUSH(types, dc_families[i].model_type);
    for (int i = 0; i < dc_n_wrappers; i++)
        DC_PUSH(types, dc_wrappers[i].model_type);
    DC_PUSH(types, NULL);
    int index = dc_keys_choice(keys, "model_type", types.at, -1);
    c->is_multimodal = index >= dc_n_families;
    if (c->is_multimodal && !json_is_object(dc_json_at(keys->given, "text_config")))
        dc_keys_fail(keys, "text_config", "must be an object");
    if (c->is_multimodal && keys->status == DC_OK) {
        keys->given = unwrap(keys->given, &dc_wrappers[index - dc_n_families]);
        keys->within = "text_config";
        types.at[dc_n_families] = NULL;
        index = dc_keys_choice(keys, "model_type", types.at, -1);
    } else {
        json_incref(keys->given);
    }
    c->family = &dc_families[index < dc_n_families ? index : 0];
    free(types.at);

    /* A bare body is fine: if its head is not tied, that is reported as a missing tensor. */
    const char *class =
        json_string_value(json_array_get(dc_json_at(keys->given, "architectures"), 0));
    if (class && !dc_ends_with(class, "ForCausalLM") && !dc_ends_with(class, "Model") &&
        !(c->is_multimodal && dc_ends_with(class, "ForConditionalGeneration")))
        dc_keys_fail(keys, "architectures", "names %s, which is not supported; detcheck runs %s",
                     class, c->family->architecture);
}

static void read_latent(dc_config *c, dc_keys *keys)
{
    dc_latent *l = &c->latent;
    l->q_rank = dc_keys_int(keys, "q_lora_rank", 0, MAX_WIDTH, 0);
    l->rope_dim = dc_keys_int(keys, "qk_rope_head_dim", 2, DC_MAX_HEAD_DIM - 1, 0);
    c->head_dim =
        l->rope_dim + dc_keys_int(keys, "qk_nope_head_dim", 1, DC_MAX_HEAD_DIM - l->rope_dim, 0);
    l->value_dim = dc_keys_int(keys, "v_head_dim", 1, c->head_dim, 0);
    l->is_interleaved = dc_keys_bool(keys, "rope_interleave", false);
    if (c->n_kv_heads != c->n_heads)
        dc_keys_fail(keys, "num_key_value_heads", "must be that of the attention heads");
}

static void read_sizes(dc_config *c, dc_keys *keys)
{
    if (json_object_get(keys->defaults, "kv_lora_rank"))
        c->latent.kv_rank = dc_keys_int(keys, "kv_lora_rank", 1, MAX_WIDTH, 0);
    c->vocab = dc_keys_int(keys, "vocab_size", 1, 4 * MAX_WIDTH, 0);
    c->context = dc_keys_int(keys, "max_position_embeddings n_positions", 2, MAX_CONTEXT, 0);
    c->n_layers = dc_keys_int(keys, "num_hidden_layers n_layer", 1, MAX_LAYERS, 0);
    c->hidden = dc_keys_int(keys, "hidden_size n_embd", 1, MAX_WIDTH / 4, 0);
    c->mlp_width = dc_keys_int(keys, "intermediate_size n_inner", 1, MAX_WIDTH, 4 * c->hidden);
    if (c->family->counts_gate_and_up) c->mlp_width = DC_MAX(c->mlp_width / 2, 1);
    c->n_prediction_layers = dc_keys_int(keys, "num_nextn_predict_layers", 0, MAX_LAYERS, 0);
    c->n_heads = dc_keys_int(keys, "num_attention_heads n_head", 1, MAX_HEADS, 0);
    c->n_kv_heads = dc_keys_int(keys, "num_key_value_heads", 1, MAX_HEADS, c->n_heads);
    if (!c->latent.kv_rank)
        c->head_dim =
            dc_keys_int(keys, "head_dim kv_channels", 1, DC_MAX_HEAD_DIM, c->hidden / c->n_heads);
    if (c->latent.kv_rank) read_latent(c, keys);
    if (c->n_heads % c->n_kv_heads)
        dc_keys_fail(keys, "num_key_value_heads", "must divide the %d attention heads", c->n_heads);
}

static void read_layers(dc_config *c, dc_keys *keys)
{
    static const char *const names[] = { "silu",     "swish",     "gelu",
                                         "gelu_new", "gelu_fast", "gelu_pytorch_tanh",
                                         "relu",     NULL };
    static const dc_activation kinds[] = { DC_SILU,      DC_SILU,      DC_GELU, DC_GELU_TANH,
                                           DC_GELU_TANH, DC_GELU_TANH, DC_RELU };
    c->activation =
        kinds[dc_keys_choice(keys, "hidden_activation hidden_act activation_function", names, -1)];
    c->norm_epsilon =
        (float)dc_keys_positive(keys, "rms_norm_eps layer_norm_epsilon layer_norm_eps", 0);
    c->parallel_residual = dc_keys_bool(keys, "use_parallel_residual", false);
    c->tied = dc_keys_bool(keys, "tie_word_embeddings", false);
    c->qkv_bias = dc_keys_bool(keys, "attention_bias qkv_bias", c->family->qkv_bias);
    c->out_bias = dc_keys_bool(keys, "attention_bias", c->family->out_bias);
    c->mlp_bias = dc_keys_bool(keys, "mlp_bias", c->family->mlp_bias);
}

/* 0 if the family has no such key, or it is null. */
static float read_optional(dc_keys *keys, const char *spellings)
{
    const char *key;
    return dc_keys_get(keys, spellings, &key) ? (float)dc_keys_positive(keys, spellings, 0) : 0;
}

static void read_limits(dc_config *c, dc_keys *keys)
{
    c->scale_base = read_optional(keys, "query_pre_attn_scalar");
    c->attention_cap = read_optional(keys, "attn_logit_softcapping");
    c->logit_cap = read_optional(keys, "final_logit_softcapping");
    if (!json_object_get(keys->defaults, "swiglu_limit")) return;
    c->activation = DC_CLAMPED_SWIGLU;
    c->swiglu_limit = (float)dc_keys_positive(keys, "swiglu_limit", 0);
    c->swiglu_alpha = (float)dc_keys_positive(keys, "swiglu_alpha", 0);
}

static bool slides_by_rule(dc_window_rule rule, int layer, int split, int period)
{
    if (rule == DC_WINDOW_LATE) return layer >= split;
    if (rule == DC_WINDOW_EARLY_EVEN) return layer < split && layer % 2 == 0;
    return rule == DC_WINDOW_ALL || (layer + 1) % period;
}

static void read_windows(dc_config *c, dc_keys *keys)
{
    static const char *const kinds[] = { "full_attention", "sliding_attention", NULL };
    const char *key;
    const json_t *types = dc_keys_get(keys, "layer_types", &key);
    int window = dc_keys_int(keys, "sliding_window", 0, MAX_CONTEXT, 0),
        split = dc_keys_int(keys, "max_window_layers", 0, MAX_LAYERS, 0),
        period =
            dc_keys_int(keys, "sliding_window_pattern _sliding_window_pattern", 1, MAX_LAYERS, 2);
    if (!dc_keys_bool(keys, "use_sliding_window", true)) window = 0;
    for (int i = 0; i < c->n_layers; i++) {
        int slides = slides_by_rule(c->family->windows, i, split, period);
        if (types) slides = dc_name_index(kinds, json_string_value(json_array_get(types, i)));
        if (slides < 0)
            dc_keys_fail(keys, key, "must say full_attention or sliding_attention for each layer");
        c->layers[i].slides = slides > 0;
        c->layers[i].window = slides > 0 ? window : 0;
    }
}

static void read_delta_nets(dc_config *c, dc_keys *keys)
{
    static const char *const kinds[] = { "full_attention", "linear_attention", NULL };
    dc_scan_shape *s = &c->delta;
    s->n_heads = dc_keys_int(keys, "linear_num_key_heads", 1, MAX_HEADS, 0);
    int n_values = dc_keys_int(keys, "linear_num_value_heads", s->n_heads, MAX_HEADS, 0);
    s->group = n_values / s->n_heads;
    s->key_dim = dc_keys_int(keys, "linear_key_head_dim", 1, DC_MAX_HEAD_DIM, 0);
    s->value_dim = dc_keys_int(keys, "linear_value_head_dim", 1, DC_MAX_HEAD_DIM, 0);
    s->n_taps = dc_keys_int(keys, "linear_conv_kernel_dim", 1, DC_MAX_SCAN_TAPS, 0);
    if (n_values % s->n_heads)
        dc_keys_fail(keys, "linear_num_key_heads", "must divide the %d value heads", n_values);
    if (s->group * s->value_dim % 2)
        dc_keys_refuse(keys, "linear_value_head_dim", "is odd, which is not supported");
    if (c->activation != DC_SILU)
        dc_keys_refuse(keys, "hidden_act", "is not supported in a delta net unless it is silu");
    const char *key;
    const json_t *types = dc_keys_get(keys, "layer_types", &key);
    int period = dc_keys_int(keys, "full_attention_interval", 1, MAX_LAYERS, 0);
    for (int i = 0; i < c->n_layers; i++) {
        int kind = types ? dc_name_index(kinds, json_string_value(json_array_get(types, i)))
                         : (i + 1) % period != 0;
        if (kind < 0)
            dc_keys_fail(keys, key, "must say full_attention or linear_attention for each layer");
        c->layers[i].is_recurrent = kind > 0;
    }
}

static void read_groups(dc_config *c, dc_keys *keys)
{
    c->routed_scale = (float)dc_keys_positive(keys, "routed_scaling_factor", 0);
    c->shared_width =
        c->expert_width * dc_keys_int(keys, "n_shared_experts", 0, MAX_WIDTH / c->expert_width, 0);
    c->n_groups = dc_keys_int(keys, "n_group", 1, DC_MAX(c->n_experts / 2, 1), 1);
    if (c->n_experts % c->n_groups)
        dc_keys_fail(keys, "n_group", "must divide the %d experts", c->n_experts);
    c->n_kept_groups = dc_keys_int(
        keys, "topk_group", DC_CEIL_DIV(c->n_slots * c->n_groups, c->n_experts), c->n_groups, 1);
}

static void read_experts(dc_config *c, dc_keys *keys)
{
    const char *key;
    const json_t *dense = dc_keys_get(keys, "mlp_only_layers", &key), *layer;
    c->n_experts =
        dc_keys_int(keys, "num_local_experts num_experts n_routed_experts", 1, DC_MAX_EXPERTS, 0);
    c->n_slots = dc_keys_int(keys, "num_experts_per_tok", 1, c->n_experts, 0);
    c->expert_width = dc_keys_int(keys, "moe_intermediate_size", 1, MAX_WIDTH, c->mlp_width);
    c->shared_width = dc_keys_int(keys, "shared_expert_intermediate_size", 0, MAX_WIDTH, 0);
    c->among_chosen = dc_keys_bool(keys, "norm_topk_prob", c->family->experts->among_chosen);
    int step = dc_keys_int(keys, "decoder_sparse_step", 1, MAX_LAYERS, 1),
        n_dense = dc_keys_int(keys, "first_k_dense_replace", 0, MAX_LAYERS, 0);
    if (json_object_get(keys->defaults, "n_group")) read_groups(c, keys);
    for (int i = 0; i < c->n_layers; i++) {
        size_t at;
        c->layers[i].is_sparse = i >= n_dense && (i + 1) % step == 0;
        json_array_foreach (dense, at, layer)
            if (json_number_value(layer) == i) c->layers[i].is_sparse = false;
    }
}

/* Past `seq_length`, the first Qwen stretches RoPE and scales queries by the length. */
static void limit_context(dc_config *c, dc_keys *keys, dc_strings *notes)
{
    int trained = dc_keys_int(keys, "seq_length", 2, MAX_CONTEXT, c->context);
    if (trained >= c->context || !(dc_keys_bool(keys, "use_dynamic_ntk", false) ||
                                   dc_keys_bool(keys, "use_logn_attn", false)))
        return;
    c->context = trained;
    DC_PUSH(*notes, dc_format("the context ends at seq_length, %d: the dynamic NTK and the log-n "
                              "attention that start there are not supported",
                              trained));
}

/* As in transformers, generation_config.json has the last word. */
static void read_eos(dc_config *c, dc_keys *keys, const json_t *generation)
{
    const char *key;
    const json_t *eos = dc_json_at(generation, "eos_token_id");
    if (!eos) eos = dc_keys_get(keys, "eos_token_id", &key);
    size_t n = json_is_array(eos) ? json_array_size(eos) : eos != NULL;
    for (size_t i = 0; i < n; i++) {
        const json_t *id = json_is_array(eos) ? json_array_get(eos, i) : eos;
        double number = json_number_value(id);
        if (!json_is_number(id))
            dc_keys_fail(keys, "eos_token_id", "must be an id or a list of ids");
        if (number >= 0 && number < c->vocab) DC_PUSH(c->eos, (int)number);
    }
}

static void read_dtype(dc_config *c, dc_keys *keys, const dc_checkpoint *checkpoint)
{
    const char *in_config[DC_N_DTYPES + 1] = { NULL };
    for (int i = 0; i < DC_N_DTYPES; i++)
        in_config[i] = dc_formats[i].torch_name;
    const dc_stored_tensor *largest = checkpoint->tensors.at;
    for (int i = 0; i < checkpoint->tensors.n; i++)
        if (checkpoint->tensors.at[i].size > largest->size) largest = &checkpoint->tensors.at[i];
    int stored = dc_dtype_by_stored_name(largest->type);
    c->dtype = dc_keys_choice(keys, "dtype torch_dtype", in_config, DC_MAX(stored, 0));
}

dc_status dc_config_read(dc_config *out, dc_strings *notes, const dc_checkpoint *checkpoint,
                         dc_error *err)
{
    dc_keys keys = { checkpoint->config_path, checkpoint->config, json_object(), DC_OK, err };
    dc_keys_accept(&keys, "{\"model_type\": null, \"architectures\": null, \"dtype\": null,"
                          " \"torch_dtype\": null, \"num_nextn_predict_layers\": null}");
    *out = (dc_config){ 0 };
    read_family(out, &keys);
    dc_keys_accept(&keys, out->family->defaults);
    read_sizes(out, &keys);
    read_layers(out, &keys);
    read_limits(out, &keys);
    out->layers = dc_alloc(out->n_layers, sizeof *out->layers);
    (out->family->is_hybrid ? read_delta_nets : read_windows)(out, &keys);
    if (out->family->experts) read_experts(out, &keys);
    if (!out->family->position_table) dc_config_read_rope(out, &keys);
    limit_context(out, &keys, notes);
    read_eos(out, &keys, checkpoint->generation_config);
    read_dtype(out, &keys, checkpoint);
    dc_quantization_read(&out->quantization, &keys);
    dc_keys_check_the_rest(&keys, notes);
    json_decref(keys.defaults);
    json_decref(keys.given);
    return keys.status;
}

void dc_config_release(dc_config *config)
{
    dc_quantization_release(&config->quantization);
    free(config->layers);
    free(config->eos.at);
    free(config->rope.divisors);
    free(config->sliding_rope.divisors);
}
