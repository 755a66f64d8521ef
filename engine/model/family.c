#include "engine/model/family.h"

#include "base/text.h"

/* clang-format off */
#define JSON(...) #__VA_ARGS__

static const dc_module gpt2_modules[] = {
    { "embed",      "wte" },
    { "attn_norm",  "h.%d.ln_1" },
    { "q",          "h.%d.attn.c_attn" },
    { "k",          "h.%d.attn.c_attn" },
    { "v",          "h.%d.attn.c_attn" },
    { "attn_out",   "h.%d.attn.c_proj" },
    { "mlp_norm",   "h.%d.ln_2" },
    { "up",         "h.%d.mlp.c_fc" },
    { "mlp_out",    "h.%d.mlp.c_proj" },
    { "final_norm", "ln_f" },
    { "logits",     "lm_head" },
    { NULL },
};

static const dc_module llama_modules[] = {
    { "embed",      "embed_tokens" },
    { "attn_norm",  "layers.%d.input_layernorm" },
    { "q",          "layers.%d.self_attn.q_proj" },
    { "k",          "layers.%d.self_attn.k_proj" },
    { "v",          "layers.%d.self_attn.v_proj" },
    { "q_norm",     "layers.%d.self_attn.q_norm" },
    { "k_norm",     "layers.%d.self_attn.k_norm" },
    { "attn",       "layers.%d.self_attn" },
    { "attn_out",   "layers.%d.self_attn.o_proj" },
    { "mlp_norm",   "layers.%d.post_attention_layernorm" },
    { "gate",       "layers.%d.mlp.gate_proj" },
    { "up",         "layers.%d.mlp.up_proj" },
    { "mlp_out",    "layers.%d.mlp.down_proj" },
    { "final_norm", "norm" },
    { "logits",     "lm_head" },
    { NULL },
};

static const dc_module neox_modules[] = {
    { "embed",      "embed_in" },
    { "attn_norm",  "layers.%d.input_layernorm" },
    { "q",          "layers.%d.attention.query_key_value", .by_head = true },
    { "k",          "layers.%d.attention.query_key_value", .by_head = true },
    { "v",          "layers.%d.attention.query_key_value", .by_head = true },
    { "attn_out",   "layers.%d.attention.dense" },
    { "mlp_norm",   "layers.%d.post_attention_layernorm" },
    { "up",         "layers.%d.mlp.dense_h_to_4h" },
    { "mlp_out",    "layers.%d.mlp.dense_4h_to_h" },
    { "final_norm", "final_layer_norm" },
    { "logits",     "embed_out" },
    { NULL },
};

static const dc_module phi3_modules[] = {
    { "q",          "layers.%d.self_attn.qkv_proj" },
    { "k",          "layers.%d.self_attn.qkv_proj" },
    { "v",          "layers.%d.self_attn.qkv_proj" },
    { "gate",       "layers.%d.mlp.gate_up_proj" },
    { "up",         "layers.%d.mlp.gate_up_proj" },
    { .others = llama_modules },
};

static const dc_module gemma_modules[] = {
    { "embed",          "embed_tokens" },
    { "attn_norm",      "layers.%d.input_layernorm" },
    { "q",              "layers.%d.self_attn.q_proj" },
    { "k",              "layers.%d.self_attn.k_proj" },
    { "v",              "layers.%d.self_attn.v_proj" },
    { "q_norm",         "layers.%d.self_attn.q_norm" },
    { "k_norm",         "layers.%d.self_attn.k_norm" },
    { "attn_out",       "layers.%d.self_attn.o_proj" },
    { "attn_post_norm", "layers.%d.post_attention_layernorm" },
    { "mlp_norm",       "layers.%d.pre_feedforward_layernorm" },
    { "gate",           "layers.%d.mlp.gate_proj" },
    { "up",             "layers.%d.mlp.up_proj" },
    { "mlp_out",        "layers.%d.mlp.down_proj" },
    { "mlp_post_norm",  "layers.%d.post_feedforward_layernorm" },
    { "final_norm",     "norm" },
    { "logits",         "lm_head" },
    { .others = llama_modules },
};

static const dc_module deepseek_modules[] = {
    { "embed",          "embed_tokens" },
    { "attn_norm",      "layers.%d.input_layernorm" },
    { "q_latent",       "layers.%d.self_attn.q_a_proj" },
    { "kv_latent",      "layers.%d.self_attn.kv_a_proj_with_mqa" },
    { "k_shared",       "layers.%d.self_attn.kv_a_proj_with_mqa" },
    { "q_latent_norm",  "layers.%d.self_attn.q_a_layernorm" },
    { "kv_latent_norm", "layers.%d.self_attn.kv_a_layernorm" },
    { "query",          "layers.%d.self_attn.q_b_proj" },
    { "attn",           "layers.%d.self_attn.kv_b_proj" },
    { "attn_out",       "layers.%d.self_attn.o_proj" },
    { "mlp_norm",       "layers.%d.post_attention_layernorm" },
    { "gate",           "layers.%d.mlp.gate_proj" },
    { "up",             "layers.%d.mlp.up_proj" },
    { "router_scores",  "layers.%d.mlp.gate" },
    { "mlp_out",        "layers.%d.mlp.down_proj" },
    { "final_norm",     "norm" },
    { "logits",         "lm_head" },
    { .others = llama_modules },
};

static const dc_module hybrid_modules[] = {
    { "embed",       "embed_tokens" },
    { "attn_norm",   "layers.%d.input_layernorm" },
    { "query",       "layers.%d.self_attn.q_proj", .by_head = true },
    { "attn_gate",   "layers.%d.self_attn.q_proj", .by_head = true },
    { "k",           "layers.%d.self_attn.k_proj" },
    { "v",           "layers.%d.self_attn.v_proj" },
    { "q_norm",      "layers.%d.self_attn.q_norm" },
    { "k_norm",      "layers.%d.self_attn.k_norm" },
    { "attn_out",    "layers.%d.self_attn.o_proj" },
    { "delta_left",  "layers.%d.linear_attn" },
    { "delta_right", "layers.%d.linear_attn" },
    { "delta_gate",  "layers.%d.linear_attn.in_proj_z" },
    { "delta",       "layers.%d.linear_attn" },
    { "delta_norm",  "layers.%d.linear_attn.norm" },
    { "mlp_norm",    "layers.%d.post_attention_layernorm" },
    { "gate",        "layers.%d.mlp.gate_proj" },
    { "up",          "layers.%d.mlp.up_proj" },
    { "mlp_out",     "layers.%d.mlp.down_proj" },
    { "final_norm",  "norm" },
    { "logits",      "lm_head" },
    { .others = llama_modules },
};

static const dc_module qwen_modules[] = {
    { "gate",       "h.%d.mlp.w2" },
    { "up",         "h.%d.mlp.w1" },
    { .others = gpt2_modules },
};

static const dc_expert_names mixtral_experts = {
    { "layers.%d.block_sparse_moe", "layers.%d.mlp" }, { "w1", "w3", "w2" }, .among_chosen = true,
};
static const dc_expert_names qwen_experts = {
    { "layers.%d.mlp" }, { "gate_proj", "up_proj", "down_proj" },
};
static const dc_expert_names qwen_vl_experts = {
    { "layers.%d.mlp" }, { "gate_proj", "up_proj", "down_proj" }, .among_chosen = true,
    .may_be_transposed = true,
};
static const dc_expert_names oss_experts = {
    { "layers.%d.mlp" }, { "gate_proj", "up_proj", "down_proj" }, .among_chosen = true,
    .is_interleaved = true, .has_biases = true, .router = ".router",
};
static const dc_expert_names hybrid_experts = {
    { "layers.%d.mlp" }, { "gate_proj", "up_proj", "down_proj" }, .among_chosen = true,
};
static const dc_expert_names deepseek_experts = {
    { "layers.%d.mlp" }, { "gate_proj", "up_proj", "down_proj" }, .is_shared_ungated = true,
};

static const char deepseek_defaults[] =
    JSON({"vocab_size": 129280, "max_position_embeddings": 4096, "hidden_size": 7168,
          "intermediate_size": 18432, "num_hidden_layers": 61, "num_attention_heads": 128,
          "num_key_value_heads": null, "q_lora_rank": 1536, "kv_lora_rank": 512,
          "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128,
          "rope_interleave": true, "hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000,
          "n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
          "n_shared_experts": 1, "n_group": 8, "topk_group": 4, "norm_topk_prob": true,
          "routed_scaling_factor": 2.5, "first_k_dense_replace": 3, "num_nextn_predict_layers": 1,
          "head_dim": null, "qk_head_dim": null, "ep_size": null, "auto_map": null,
          "tie_word_embeddings": false, "eos_token_id": 1});

const dc_family dc_families[] = {
    {
        "gpt2", "GPT2LMHeadModel",
        JSON({"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12,
              "n_inner": null, "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5,
              "tie_word_embeddings": true, "eos_token_id": 50256}),
        dc_build_decoder, "transformer.", gpt2_modules, .position_table = "wpe",
        .transposed = true, .layer_norm = true,
        .qkv_bias = true, .out_bias = true, .mlp_bias = true,
    },
    {
        "llama", "LlamaForCausalLM",
        JSON({"vocab_size": 32000, "max_position_embeddings": 2048, "hidden_size": 4096,
              "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32,
              "num_key_value_heads": null, "head_dim": null, "hidden_act": "silu",
              "rms_norm_eps": 1e-6, "rope_theta": 10000, "attention_bias": false, "mlp_bias": false,
              "tie_word_embeddings": false, "eos_token_id": 2}),
        dc_build_decoder, "model.", llama_modules,
    },
    {
        "mistral", "MistralForCausalLM",
        JSON({"vocab_size": 32000, "max_position_embeddings": 131072, "hidden_size": 4096,
              "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
              "num_key_value_heads": 8, "head_dim": null, "hidden_act": "silu", "rms_norm_eps": 1e-6,
              "rope_theta": 10000, "sliding_window": 4096, "tie_word_embeddings": false,
              "eos_token_id": 2}),
        dc_build_decoder, "model.", llama_modules,
    },
    {
        "qwen2", "Qwen2ForCausalLM",
        JSON({"vocab_size": 151936, "max_position_embeddings": 32768, "hidden_size": 4096,
              "intermediate_size": 22016, "num_hidden_layers": 32, "num_attention_heads": 32,
              "num_key_value_heads": 32, "head_dim": null, "hidden_act": "silu",
              "rms_norm_eps": 1e-6, "rope_theta": 10000, "use_sliding_window": false,
              "sliding_window": 4096, "max_window_layers": 28, "layer_types": null,
              "tie_word_embeddings": false, "eos_token_id": null}),
        dc_build_decoder, "model.", llama_modules, .windows = DC_WINDOW_LATE, .qkv_bias = true,
    },
    {
        "qwen3", "Qwen3ForCausalLM",
        JSON({"vocab_size": 151936, "max_position_embeddings": 32768, "hidden_size": 4096,
              "intermediate_size": 22016, "num_hidden_layers": 32, "num_attention_heads": 32,
              "num_key_value_heads": 32, "head_dim": 128, "hidden_act": "silu", "rms_norm_eps": 1e-6,
              "rope_theta": 10000, "attention_bias": false, "use_sliding_window": false,
              "sliding_window": 4096, "max_window_layers": 28, "layer_types": null,
              "tie_word_embeddings": false, "eos_token_id": null}),
        dc_build_decoder, "model.", llama_modules, .windows = DC_WINDOW_LATE, .qk_norm = true,
    },
    {
        "mixtral", "MixtralForCausalLM",
        JSON({"vocab_size": 32000, "max_position_embeddings": 131072, "hidden_size": 4096,
              "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
              "num_key_value_heads": 8, "head_dim": null, "hidden_act": "silu", "rms_norm_eps": 1e-5,
              "rope_theta": 1000000, "sliding_window": null, "num_local_experts": 8,
              "num_experts_per_tok": 2, "tie_word_embeddings": false, "eos_token_id": 2}),
        dc_build_decoder, "model.", llama_modules, .experts = &mixtral_experts,
    },
    {
        "qwen2_moe", "Qwen2MoeForCausalLM",
        JSON({"vocab_size": 151936, "max_position_embeddings": 32768, "hidden_size": 2048,
              "intermediate_size": 5632, "num_hidden_layers": 24, "num_attention_heads": 16,
              "num_key_value_heads": 16, "head_dim": null, "hidden_act": "silu",
              "rms_norm_eps": 1e-6, "rope_theta": 10000, "qkv_bias": true,
              "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28,
              "layer_types": null, "num_experts": 60, "num_experts_per_tok": 4,
              "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632,
              "norm_topk_prob": false, "decoder_sparse_step": 1, "mlp_only_layers": null,
              "tie_word_embeddings": false, "eos_token_id": null}),
        dc_build_decoder, "model.", llama_modules, .experts = &qwen_experts,
        .windows = DC_WINDOW_EARLY_EVEN,
    },
    {
        "gpt_neox", "GPTNeoXForCausalLM",
        JSON({"vocab_size": 50432, "max_position_embeddings": 2048, "hidden_size": 6144,
              "intermediate_size": 24576, "num_hidden_layers": 44, "num_attention_heads": 64,
              "hidden_act": "gelu", "layer_norm_eps": 1e-5, "rotary_emb_base": 10000,
              "rope_theta": 10000, "rotary_pct": 0.25, "partial_rotary_factor": 0.25,
              "attention_bias": true, "use_parallel_residual": true, "tie_word_embeddings": false,
              "eos_token_id": 2}),
        dc_build_decoder, "gpt_neox.", neox_modules,
        .layer_norm = true, .mlp_bias = true,
    },
    {
        "qwen3_moe", "Qwen3MoeForCausalLM",
        JSON({"vocab_size": 151936, "max_position_embeddings": 32768, "hidden_size": 2048,
              "intermediate_size": 6144, "num_hidden_layers": 24, "num_attention_heads": 32,
              "num_key_value_heads": 4, "head_dim": null, "hidden_act": "silu",
              "rms_norm_eps": 1e-6, "rope_theta": 10000, "attention_bias": false,
              "use_sliding_window": false, "sliding_window": 4096, "num_experts": 128,
              "num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
              "norm_topk_prob": false, "decoder_sparse_step": 1, "mlp_only_layers": null,
              "max_window_layers": null, "tie_word_embeddings": false, "eos_token_id": null}),
        dc_build_decoder, "model.", llama_modules, .experts = &qwen_experts, .qk_norm = true,
    },
    {
        "qwen3_vl_text", "Qwen3VLForConditionalGeneration",
        JSON({"vocab_size": 151936, "max_position_embeddings": 128000, "hidden_size": 4096,
              "intermediate_size": 22016, "num_hidden_layers": 32, "num_attention_heads": 32,
              "num_key_value_heads": 32, "head_dim": 128, "hidden_act": "silu", "rms_norm_eps": 1e-6,
              "rope_theta": 500000, "attention_bias": false, "tie_word_embeddings": false,
              "eos_token_id": null}),
        dc_build_decoder, "model.", llama_modules, .qk_norm = true, .has_mrope = true,
    },
    {
        "qwen3_vl_moe_text", "Qwen3VLMoeForConditionalGeneration",
        JSON({"vocab_size": 151936, "max_position_embeddings": 128000, "hidden_size": 2048,
              "intermediate_size": 5632, "num_hidden_layers": 24, "num_attention_heads": 16,
              "num_key_value_heads": 16, "head_dim": null, "hidden_act": "silu",
              "rms_norm_eps": 1e-6, "rope_theta": 500000, "attention_bias": false,
              "num_experts": 60, "num_local_experts": 60, "num_experts_per_tok": 4,
              "moe_intermediate_size": 1408, "decoder_sparse_step": 1, "mlp_only_layers": null,
              "tie_word_embeddings": false, "eos_token_id": null}),
        dc_build_decoder, "model.", llama_modules, .experts = &qwen_vl_experts, .qk_norm = true,
        .has_mrope = true,
    },
    {
        "phi3", "Phi3ForCausalLM",
        JSON({"vocab_size": 32064, "max_position_embeddings": 4096, "hidden_size": 3072,
              "intermediate_size": 8192, "num_hidden_layers": 32, "num_attention_heads": 32,
              "num_key_value_heads": null, "head_dim": null, "hidden_act": "silu",
              "rms_norm_eps": 1e-5, "rope_theta": 10000, "partial_rotary_factor": 1,
              "original_max_position_embeddings": 4096, "sliding_window": null, "auto_map": null,
              "tie_word_embeddings": false, "eos_token_id": 32000}),
        dc_build_decoder, "model.", phi3_modules, .is_traced_in_part = true,
    },
    { /* transformers lacks it, so these are the defaults of the checkpoints' own code */
        "qwen", "QWenLMHeadModel",
        JSON({"vocab_size": 151936, "max_position_embeddings": 8192, "hidden_size": 4096,
              "intermediate_size": 22016, "num_hidden_layers": 32, "num_attention_heads": 32,
              "kv_channels": 128, "hidden_act": "silu", "layer_norm_epsilon": 1e-6,
              "rotary_emb_base": 10000, "rotary_pct": 1, "seq_length": 8192,
              "use_dynamic_ntk": true, "use_logn_attn": true, "auto_map": null, "bf16": null,
              "fp16": null, "fp32": null, "use_flash_attn": null, "softmax_in_fp32": null,
              "use_cache_kernel": null, "onnx_safe": null, "tokenizer_class": null,
              "tie_word_embeddings": false, "eos_token_id": null}),
        dc_build_decoder, "transformer.", qwen_modules, .counts_gate_and_up = true,
        .qkv_bias = true,
    },
    {
        "gemma2", "Gemma2ForCausalLM",
        JSON({"vocab_size": 256000, "max_position_embeddings": 8192, "hidden_size": 2304,
              "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
              "num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
              "rms_norm_eps": 1e-6, "rope_theta": 10000, "attention_bias": false,
              "query_pre_attn_scalar": 256, "sliding_window": 4096, "layer_types": null,
              "attn_logit_softcapping": 50, "final_logit_softcapping": 30,
              "cache_implementation": null, "tie_word_embeddings": true, "eos_token_id": 1}),
        dc_build_decoder, "model.", gemma_modules, .windows = DC_WINDOW_PERIODIC,
        .norms_add_one = true, .scales_embeddings = true, .post_norms = true,
    },
    {
        "gemma3_text", "Gemma3ForCausalLM",
        JSON({"vocab_size": 262208, "max_position_embeddings": 131072, "hidden_size": 2304,
              "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
              "num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
              "rms_norm_eps": 1e-6, "rope_theta": 1000000, "rope_local_base_freq": 10000,
              "attention_bias": false, "query_pre_attn_scalar": 256, "sliding_window": 4096,
              "sliding_window_pattern": 6, "_sliding_window_pattern": 6, "layer_types": null,
              "final_logit_softcapping": null, "cache_implementation": null,
              "tie_word_embeddings": true, "eos_token_id": 1}),
        dc_build_decoder, "model.", gemma_modules, .windows = DC_WINDOW_PERIODIC,
        .norms_add_one = true, .scales_embeddings = true, .qk_norm = true, .post_norms = true,
    },
    {
        "gpt_oss", "GptOssForCausalLM",
        JSON({"vocab_size": 201088, "max_position_embeddings": 131072, "hidden_size": 2880,
              "intermediate_size": 2880, "num_hidden_layers": 36, "num_attention_heads": 64,
              "num_key_value_heads": 8, "head_dim": 64, "hidden_act": "silu", "rms_norm_eps": 1e-5,
              "rope_theta": 150000, "attention_bias": true, "sliding_window": 128,
              "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
                                  "original_max_position_embeddings": 4096},
              "layer_types": null, "num_local_experts": 128, "num_experts_per_tok": 4,
              "swiglu_limit": 7, "swiglu_alpha": 1.702, "experts_per_token": null,
              "initial_context_length": null, "tie_word_embeddings": false, "eos_token_id": null}),
        dc_build_decoder, "model.", llama_modules, .experts = &oss_experts,
        .windows = DC_WINDOW_PERIODIC, .has_sinks = true, .is_traced_in_part = true,
    },
    {
        "deepseek_v3", "DeepseekV3ForCausalLM", deepseek_defaults, dc_build_decoder, "model.",
        deepseek_modules, .experts = &deepseek_experts, .is_traced_in_part = true,
    },
    {
        "kimi_k2", "DeepseekV3ForCausalLM", deepseek_defaults, dc_build_decoder, "model.",
        deepseek_modules, .experts = &deepseek_experts, .is_traced_in_part = true,
    },
    {
        "qwen3_5_text", "Qwen3_5ForCausalLM",
        JSON({"vocab_size": 248320, "max_position_embeddings": 32768, "num_attention_heads": 16,
              "head_dim": 256, "hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000,
              "partial_rotary_factor": 0.25, "attention_bias": false, "layer_types": null,
              "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
              "linear_value_head_dim": 128, "linear_num_key_heads": 16,
              "linear_num_value_heads": 32, "mlp_only_layers": null, "mtp_num_hidden_layers": null,
              "mtp_use_dedicated_embeddings": null, "tie_word_embeddings": false,
              "eos_token_id": null, "hidden_size": 4096, "intermediate_size": 12288,
              "num_hidden_layers": 32, "num_key_value_heads": 4}),
        dc_build_decoder, "model.", hybrid_modules,
        .norms_add_one = true, .qk_norm = true, .has_mrope = true, .is_hybrid = true,
        .is_traced_in_part = true,
    },
    {
        "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM",
        JSON({"vocab_size": 248320, "max_position_embeddings": 32768, "num_attention_heads": 16,
              "head_dim": 256, "hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000,
              "partial_rotary_factor": 0.25, "attention_bias": false, "layer_types": null,
              "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
              "linear_value_head_dim": 128, "linear_num_key_heads": 16,
              "linear_num_value_heads": 32, "mlp_only_layers": null, "mtp_num_hidden_layers": null,
              "mtp_use_dedicated_embeddings": null, "tie_word_embeddings": false,
              "eos_token_id": null, "hidden_size": 2048, "num_hidden_layers": 40,
              "num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8,
              "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}),
        dc_build_decoder, "model.", hybrid_modules, .experts = &hybrid_experts,
        .norms_add_one = true, .qk_norm = true, .has_mrope = true, .is_hybrid = true,
        .is_traced_in_part = true,
    },
};

const dc_wrapper dc_wrappers[] = {
    { "qwen3_vl",     "qwen3_vl_text" },
    { "qwen3_vl_moe", "qwen3_vl_moe_text" },
    { "qwen3_5",      "qwen3_5_text" },
    { "qwen3_5_moe",  "qwen3_5_moe_text" },
    { "gemma3",       "gemma3_text", .tied = true },
    { "kimi_k25",     "kimi_k2" },
    { "llava",        "llama" },
    { "mistral3",     "mistral", .tied = true },
};
/* clang-format on */

const int dc_n_families = DC_COUNT(dc_families), dc_n_wrappers = DC_COUNT(dc_wrappers);

const dc_module *dc_module_of(const dc_module *modules, const char *tap)
{
    while (modules->tap && !dc_streq(modules->tap, tap))
        modules++;
    if (modules->tap) return modules;
    return modules->others ? dc_module_of(modules->others, tap) : NULL;
}
