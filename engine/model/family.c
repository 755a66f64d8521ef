#include "engine/model/family.h"

#include "base/status.h"

/* clang-format off */
#define JSON(...) #__VA_ARGS__

static const char *const gpt2_names[DC_N_TAP_KINDS] = {
    [DC_TAP_EMBED]      = "wte",
    [DC_TAP_ATTN_NORM]  = "h.%d.ln_1",
    [DC_TAP_Q]          = "h.%d.attn.c_attn",
    [DC_TAP_K]          = "h.%d.attn.c_attn",
    [DC_TAP_V]          = "h.%d.attn.c_attn",
    [DC_TAP_ATTN_OUT]   = "h.%d.attn.c_proj",
    [DC_TAP_MLP_NORM]   = "h.%d.ln_2",
    [DC_TAP_UP]         = "h.%d.mlp.c_fc",
    [DC_TAP_MLP_OUT]    = "h.%d.mlp.c_proj",
    [DC_TAP_FINAL_NORM] = "ln_f",
    [DC_TAP_LOGITS]     = "lm_head",
};

static const char *const llama_names[DC_N_TAP_KINDS] = {
    [DC_TAP_EMBED]      = "embed_tokens",
    [DC_TAP_ATTN_NORM]  = "layers.%d.input_layernorm",
    [DC_TAP_Q]          = "layers.%d.self_attn.q_proj",
    [DC_TAP_K]          = "layers.%d.self_attn.k_proj",
    [DC_TAP_V]          = "layers.%d.self_attn.v_proj",
    [DC_TAP_Q_NORM]     = "layers.%d.self_attn.q_norm",
    [DC_TAP_K_NORM]     = "layers.%d.self_attn.k_norm",
    [DC_TAP_ATTN_OUT]   = "layers.%d.self_attn.o_proj",
    [DC_TAP_MLP_NORM]   = "layers.%d.post_attention_layernorm",
    [DC_TAP_GATE]       = "layers.%d.mlp.gate_proj",
    [DC_TAP_UP]         = "layers.%d.mlp.up_proj",
    [DC_TAP_MLP_OUT]    = "layers.%d.mlp.down_proj",
    [DC_TAP_FINAL_NORM] = "norm",
    [DC_TAP_LOGITS]     = "lm_head",
};

const dc_family dc_families[] = {
    {
        "gpt2", "GPT2LMHeadModel",
        JSON({"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12,
              "n_inner": null, "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5,
              "tie_word_embeddings": true, "eos_token_id": 50256}),
        "transformer.", gpt2_names, .position_table = "wpe", .qkv = DC_QKV_STACKED,
        .transposed = true, .layer_norm = true, .qkv_bias = true, .out_bias = true, .mlp_bias = true,
    },
    {
        "llama", "LlamaForCausalLM",
        JSON({"vocab_size": 32000, "max_position_embeddings": 2048, "hidden_size": 4096,
              "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32,
              "num_key_value_heads": null, "head_dim": null, "hidden_act": "silu",
              "rms_norm_eps": 1e-6, "rope_theta": 10000, "attention_bias": false, "mlp_bias": false,
              "tie_word_embeddings": false, "eos_token_id": 2}),
        "model.", llama_names,
    },
};
/* clang-format on */

const int dc_n_families = DC_COUNT(dc_families);
