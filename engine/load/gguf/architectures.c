/* How each architecture's file differs from that of a Llama. */
#include "engine/load/gguf/translation.h"

#include <math.h>

static bool has(const dc_translation *t, const char *tensor)
{
    return dc_gguf_find(t, tensor) != NULL;
}

static void set_default(dc_translation *t, const char *key, json_t *value)
{
    if (json_object_get(t->checkpoint->config, key))
        json_decref(value);
    else
        dc_gguf_set(t, key, value);
}

static void complete_biases(dc_translation *t)
{
    dc_gguf_set(t, "attention_bias", json_boolean(has(t, "blk.0.attn_output.bias")));
}

/* Mistral and Mixtral are stored as Llamas too. */
static void complete_llama(dc_translation *t)
{
    complete_biases(t);
    dc_gguf_set(t, "mlp_bias", json_boolean(has(t, "blk.0.ffn_up.bias")));
    if (dc_gguf_get(t, "num_local_experts") > 0) {
        dc_gguf_set(t, "model_type", json_string("mixtral"));
    } else {
        json_object_del(t->checkpoint->config, "num_local_experts");
        json_object_del(t->checkpoint->config, "num_experts_per_tok");
    }
}

static void complete_qwen2_moe(dc_translation *t)
{
    dc_gguf_set(t, "qkv_bias", json_boolean(has(t, "blk.0.attn_q.bias")));
}

static void complete_qwen3_moe(dc_translation *t)
{
    complete_biases(t);
    set_default(t, "norm_topk_prob", json_true());
}

/* The file does not name its activation, and llama.cpp has only this GELU. */
static void complete_neox(dc_translation *t)
{
    complete_biases(t);
    dc_gguf_set(t, "hidden_act", json_string("gelu_pytorch_tanh"));
}

/* Nor does it have the scale of attention, which differs in the largest size of each Gemma. */
static void scale_attention(dc_translation *t, int n_layers_of_27b)
{
    double n_heads = DC_MAX(dc_gguf_get(t, "num_attention_heads"), 1);
    dc_gguf_set(t, "query_pre_attn_scalar",
                json_real(dc_gguf_get(t, "num_hidden_layers") == n_layers_of_27b
                              ? floor(dc_gguf_get(t, "hidden_size") / n_heads)
                              : dc_gguf_get(t, "head_dim")));
}

static void complete_gemma2(dc_translation *t)
{
    scale_attention(t, 46);
}

static void complete_gemma3(dc_translation *t)
{
    scale_attention(t, 62);
    if (dc_gguf_get(t, "sliding_window") == 0)
        dc_gguf_set(t, "sliding_window_pattern", json_real(1));
}

/* Newer files describe the heads of absorbed attention, and have ours under other keys. */
static void complete_deepseek(dc_translation *t)
{
    enum { SOFTMAX = 1, LOGISTIC };
    if (dc_gguf_take_number(t, "expert_gating_func", SOFTMAX) != LOGISTIC)
        dc_gguf_fail(t, DC_UNSUPPORTED,
                     "deepseek2 is supported with the logistic router of DeepSeek-V3 only");
    double key_dim = dc_gguf_take_number(t, "attention.key_length_mla", dc_gguf_get(t, "head_dim")),
           value_dim =
               dc_gguf_take_number(t, "attention.value_length_mla", dc_gguf_get(t, "v_head_dim"));
    dc_gguf_set(t, "qk_nope_head_dim", json_real(key_dim - dc_gguf_get(t, "qk_rope_head_dim")));
    dc_gguf_set(t, "v_head_dim", json_real(value_dim));
    set_default(t, "q_lora_rank", json_null());
    set_default(t, "norm_topk_prob", json_false());
    set_default(t, "first_k_dense_replace", json_real(0));
    set_default(t, "routed_scaling_factor", json_real(1));
    set_default(t, "n_group", json_real(1));
    set_default(t, "topk_group", json_real(1));

    json_t *rope = json_object_get(t->checkpoint->config, "rope_scaling");
    double mscale = 10 * dc_gguf_take_number(t, "rope.scaling.yarn_log_multiplier", 0);
    if (mscale != 0 && dc_streq(dc_json_string(rope, "rope_type"), "yarn"))
        dc_json_extend(rope, json_pack("{sf sf}", "mscale", mscale, "mscale_all_dim", mscale));
}

/* In the file, value head i belongs to key head i % n, where transformers has those of one key head
 * side by side. Packed columns cannot be reordered, so each value head gets a key head of its own.
 */
static void complete_hybrid(dc_translation *t)
{
    double n_values = dc_gguf_get(t, "linear_num_value_heads");
    dc_gguf_set(t, "linear_num_key_heads", json_real(n_values));
    dc_gguf_set(t, "linear_value_head_dim",
                json_real(dc_gguf_take_number(t, "ssm.inner_size", 0) / DC_MAX(n_values, 1)));
}

/* clang-format off */
static const dc_renaming gpt2_keys[] = {
    { "context_length",               "n_positions" },
    { "embedding_length",             "n_embd" },
    { "block_count",                  "n_layer" },
    { "feed_forward_length",          "n_inner" },
    { "attention.head_count",         "n_head" },
    { "attention.layer_norm_epsilon", "layer_norm_epsilon" },
    { "attention.head_count_kv" }, { "attention.key_length" }, { "rope.freq_base" },
    { NULL },
};
static const dc_renaming gpt2_tensors[] = {
    { "token_embd",    "wte" },
    { "position_embd", "wpe" },
    { "output_norm",   "ln_f" },
    { "attn_norm",     "ln_1" },
    { "attn_qkv",      "attn.c_attn" },
    { "attn_output",   "attn.c_proj" },
    { "ffn_norm",      "ln_2" },
    { "ffn_up",        "mlp.c_fc" },
    { "ffn_down",      "mlp.c_proj" },
    { NULL },
};

static const dc_renaming neox_keys[] = {
    { "attention.layer_norm_epsilon", "layer_norm_eps" },
    { "attention.head_count_kv" }, { "attention.key_length" },
    { NULL },
};
static const dc_renaming neox_tensors[] = {
    { "token_embd",  "embed_in" },
    { "output_norm", "final_layer_norm" },
    { "output",      "embed_out" },
    { "attn_qkv",    "attention.query_key_value" },
    { "attn_output", "attention.dense" },
    { "ffn_up",      "mlp.dense_h_to_4h" },
    { "ffn_down",    "mlp.dense_4h_to_h" },
    { NULL },
};

static const dc_renaming llama_tensors[] = {
    { "ffn_gate_exps", "mlp.experts.w1" },
    { "ffn_up_exps",   "mlp.experts.w3" },
    { "ffn_down_exps", "mlp.experts.w2" },
    { NULL },
};

static const dc_renaming qwen_moe_keys[] = {
    { "expert_count", "num_experts" },
    { NULL },
};

static const dc_renaming phi3_tensors[] = {
    { "attn_qkv", "self_attn.qkv_proj" },
    { "ffn_up",   "mlp.gate_up_proj" },
    { NULL },
};

static const dc_renaming gemma2_keys[] = {
    { "rope.freq_base_swa" },
    { NULL },
};
static const dc_renaming gemma_tensors[] = {
    { "ffn_norm",      "pre_feedforward_layernorm" },
    { "post_ffw_norm", "post_feedforward_layernorm" },
    { NULL },
};

static const dc_renaming oss_keys[] = {
    { "expert_feed_forward_length", "intermediate_size" },
    { "feed_forward_length" },
    { NULL },
};
static const dc_renaming oss_tensors[] = {
    { "ffn_gate_inp",       "mlp.router" },
    { "ffn_gate_exps.bias", "mlp.experts.gate_up_proj_bias" },
    { "ffn_down_exps.bias", "mlp.experts.down_proj_bias" },
    { NULL },
};

static const dc_renaming deepseek_keys[] = {
    { "attention.q_lora_rank",     "q_lora_rank" },
    { "attention.kv_lora_rank",    "kv_lora_rank" },
    { "attention.value_length",    "v_head_dim" },
    { "rope.dimension_count",      "qk_rope_head_dim" },
    { "leading_dense_block_count", "first_k_dense_replace" },
    { "expert_count",              "n_routed_experts" },
    { "expert_shared_count",       "n_shared_experts" },
    { "expert_group_count",        "n_group" },
    { "expert_group_used_count",   "topk_group" },
    { "expert_weights_scale",      "routed_scaling_factor" },
    { "attention.head_count_kv" },
    { NULL },
};
static const dc_renaming deepseek_tensors[] = {
    { "attn_q_a",         "self_attn.q_a_proj" },
    { "attn_q_a_norm",    "self_attn.q_a_layernorm" },
    { "attn_q_b",         "self_attn.q_b_proj" },
    { "attn_kv_a_mqa",    "self_attn.kv_a_proj_with_mqa" },
    { "attn_kv_a_norm",   "self_attn.kv_a_layernorm" },
    { "attn_kv_b",        "self_attn.kv_b_proj" },
    { "attn_k_b",         "self_attn.kv_b_proj" },
    { "exp_probs_b.bias", "mlp.gate.e_score_correction_bias" },
    { "ffn_gate_shexp",   "mlp.shared_experts.gate_proj" },
    { "ffn_up_shexp",     "mlp.shared_experts.up_proj" },
    { "ffn_down_shexp",   "mlp.shared_experts.down_proj" },
    { NULL },
};

static const dc_renaming hybrid_keys[] = {
    { "full_attention_interval", "full_attention_interval" },
    { "ssm.conv_kernel",         "linear_conv_kernel_dim" },
    { "ssm.state_size",          "linear_key_head_dim" },
    { "ssm.group_count",         "linear_num_key_heads" },
    { "ssm.time_step_rank",      "linear_num_value_heads" },
    { "expert_count",            "num_experts" },
    { "rope.dimension_sections" },
    { NULL },
};
static const dc_renaming hybrid_tensors[] = {
    { "attn_qkv",    "linear_attn.in_proj_qkv" },
    { "attn_gate",   "linear_attn.in_proj_z" },
    { "ssm_alpha",   "linear_attn.in_proj_a" },
    { "ssm_beta",    "linear_attn.in_proj_b" },
    { "ssm_conv1d",  "linear_attn.conv1d" },
    { "ssm_a",       "linear_attn.A_log" },
    { "ssm_dt.bias", "linear_attn.dt_bias" },
    { "ssm_norm",    "linear_attn.norm" },
    { "ssm_out",     "linear_attn.out_proj" },
    { NULL },
};

static const dc_gguf_architecture architectures[] = {
    { "llama",     "llama",       NULL, llama_tensors, complete_llama, .pairs_neighbours = true },
    { "qwen2",     "qwen2" },
    { "qwen3",     "qwen3",       NULL, NULL, complete_biases },
    { "qwen2moe",  "qwen2_moe",   qwen_moe_keys, NULL, complete_qwen2_moe },
    { "qwen3moe",  "qwen3_moe",   qwen_moe_keys, NULL, complete_qwen3_moe },
    { "qwen35",    "qwen3_5_text", hybrid_keys, hybrid_tensors, complete_hybrid,
      .norms_have_one = true },
    { "qwen35moe", "qwen3_5_moe_text", hybrid_keys, hybrid_tensors, complete_hybrid,
      .norms_have_one = true },
    { "gemma2",    "gemma2",      gemma2_keys, gemma_tensors, complete_gemma2, .norms_have_one = true },
    { "gemma3",    "gemma3_text", NULL, gemma_tensors, complete_gemma3, .norms_have_one = true },
    { "phi3",      "phi3",        NULL, phi3_tensors },
    { "gpt2",      "gpt2",        gpt2_keys, gpt2_tensors },
    { "gptneox",   "gpt_neox",    neox_keys, neox_tensors, complete_neox },
    { "gpt-oss",   "gpt_oss",     oss_keys, oss_tensors },
    { "deepseek2", "deepseek_v3", deepseek_keys, deepseek_tensors, complete_deepseek },
};
/* clang-format on */

const dc_gguf_architecture *dc_gguf_find_architecture(dc_translation *t)
{
    const char *name = dc_gguf_string(t->file, "general.architecture"),
               *type = dc_gguf_string(t->file, "general.type"),
               *names[DC_COUNT(architectures) + 1] = { NULL };
    for (int i = 0; i < DC_COUNT(architectures); i++)
        names[i] = architectures[i].name;
    int index = dc_name_index(names, name);
    if (*type && !dc_streq(type, "model"))
        dc_gguf_fail(t, DC_ERROR, "general.type is '%.64s', so this is not a model", type);
    if (index >= 0) return &architectures[index];
    char *list = dc_name_list(names);
    dc_gguf_fail(t, DC_UNSUPPORTED,
                 "general.architecture is '%.64s', which is not supported; it can be %s", name,
                 list);
    free(list);
    return NULL;
}
