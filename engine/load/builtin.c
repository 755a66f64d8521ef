#include "engine/load/builtin.h"

#include "base/random.h"
#include "kernels/quantize.h"

#include <string.h>

#define JSON(...) #__VA_ARGS__

enum { HIDDEN = 128 };

typedef struct {
    dc_checkpoint *checkpoint;
    dc_random random;
    int vocab, layer;
} generator;

/* Weights are uniform in center +- reach, stored in fp32 so that each dtype has all its bits in
 * use. */
typedef struct {
    float center, reach;
} spread;

static const spread NORM = { 1, 0.5f }, LINEAR = { 0, 0.125f };
/* Large queries and keys make attention choosy, and that keeps the output from settling. */
static const spread SHARP = { 0, 0.25f };

/* `name` may hold a %d for the layer. A vector has k = 0. Returns the elements. */
static float *add_tensor(generator *g, const char *name, int n, int k, spread range)
{
    dc_checkpoint *c = g->checkpoint;
    size_t count = (size_t)n * (k ? k : 1);
    float *values = dc_alloc(count, sizeof *values);
    for (size_t i = 0; i < count; i++) {
        float unit = (float)dc_random_int(&g->random, -(1 << 22), 1 << 22) * 0x1p-22f; /* exact */
        values[i] = range.center + unit * range.reach;
    }
    char *full_name = dc_format(name, g->layer);
    DC_PUSH(c->tensors,
            (dc_stored_tensor){
                full_name, "F32", k ? 2 : 1, { n, k }, values, count * sizeof *values, c->source });
    DC_PUSH(c->generated, full_name);
    DC_PUSH(c->generated, values);
    return values;
}

/* Letters and the space get the loudest logits, so that the output can be read. Each of their rows
 * points away from the token's own embedding, so that no token follows itself for long. */
static void add_vocabulary(generator *g, const char *embedding_name, const char *head_name)
{
    const float *embedding = add_tensor(g, embedding_name, g->vocab, HIDDEN, (spread){ 0, 1 });
    float *head = add_tensor(g, head_name, g->vocab, HIDDEN, SHARP);
    for (int i = 0; i < g->vocab * HIDDEN; i++) {
        int byte = i / HIDDEN;
        bool is_loud = byte == ' ' || (byte >= 'a' && byte <= 'z');
        head[i] = is_loud ? head[i] - embedding[i] / 4 : head[i] / 8;
    }
}

static void add_llama_attention(generator *g, int kv_width)
{
    add_tensor(g, "model.layers.%d.input_layernorm.weight", HIDDEN, 0, NORM);
    add_tensor(g, "model.layers.%d.self_attn.q_proj.weight", HIDDEN, HIDDEN, SHARP);
    add_tensor(g, "model.layers.%d.self_attn.k_proj.weight", kv_width, HIDDEN, SHARP);
    add_tensor(g, "model.layers.%d.self_attn.v_proj.weight", kv_width, HIDDEN, LINEAR);
    add_tensor(g, "model.layers.%d.self_attn.o_proj.weight", HIDDEN, HIDDEN, LINEAR);
    add_tensor(g, "model.layers.%d.post_attention_layernorm.weight", HIDDEN, 0, NORM);
}

static void add_llama_ends(generator *g)
{
    add_vocabulary(g, "model.embed_tokens.weight", "lm_head.weight");
    add_tensor(g, "model.norm.weight", HIDDEN, 0, NORM);
}

/* `module` may hold a %d for the layer. */
static void add_part(generator *g, const char *module, const char *part, int n, int k, spread range)
{
    char *name = dc_format("%s.%s", module, part);
    add_tensor(g, name, n, k, range);
    free(name);
}

static void add_gated_mlp(generator *g, const char *module, int width, spread range)
{
    add_part(g, module, "gate_proj.weight", width, HIDDEN, range);
    add_part(g, module, "up_proj.weight", width, HIDDEN, range);
    add_part(g, module, "down_proj.weight", HIDDEN, width, LINEAR);
}

/* The MLP is wider than a matmul's segment, so that sums of several segments occur. */
static void make_llama(generator *g)
{
    add_llama_ends(g);
    for (g->layer = 0; g->layer < 4; g->layer++) {
        add_llama_attention(g, 32);
        add_gated_mlp(g, "model.layers.%d.mlp", 320, LINEAR);
    }
}

/* Three experts a token, since the sum of two has no order. */
static void make_moe(generator *g)
{
    add_llama_ends(g);
    for (g->layer = 0; g->layer < 3; g->layer++) {
        add_llama_attention(g, 64);
        add_tensor(g, "model.layers.%d.self_attn.q_proj.bias", HIDDEN, 0, SHARP);
        add_tensor(g, "model.layers.%d.self_attn.k_proj.bias", 64, 0, SHARP);
        add_tensor(g, "model.layers.%d.self_attn.v_proj.bias", 64, 0, LINEAR);
        add_gated_mlp(g,
                      g->layer == 1 ? "model.layers.%d.mlp" : "model.layers.%d.mlp.shared_expert",
                      g->layer == 1 ? 272 : 96, LINEAR);
        if (g->layer == 1) continue;
        add_tensor(g, "model.layers.%d.mlp.shared_expert_gate.weight", 1, HIDDEN, LINEAR);
        add_tensor(g, "model.layers.%d.mlp.gate.weight", 8, HIDDEN, LINEAR);
        for (int expert = 0; expert < 8; expert++) {
            char *module = dc_format("model.layers.%%d.mlp.experts.%d", expert);
            add_gated_mlp(g, module, 56, SHARP);
            free(module);
        }
    }
}

/* A norm has k = 0. */
static void add_with_bias(generator *g, const char *module, int n, int k, spread range)
{
    add_part(g, module, "weight", n, k, range);
    add_part(g, module, "bias", n, 0, LINEAR);
}

static void make_neox(generator *g)
{
    add_vocabulary(g, "gpt_neox.embed_in.weight", "embed_out.weight");
    add_with_bias(g, "gpt_neox.final_layer_norm", HIDDEN, 0, NORM);
    for (g->layer = 0; g->layer < 3; g->layer++) {
        add_with_bias(g, "gpt_neox.layers.%d.input_layernorm", HIDDEN, 0, NORM);
        add_with_bias(g, "gpt_neox.layers.%d.attention.query_key_value", 3 * HIDDEN, HIDDEN, SHARP);
        add_with_bias(g, "gpt_neox.layers.%d.attention.dense", HIDDEN, HIDDEN, LINEAR);
        add_with_bias(g, "gpt_neox.layers.%d.post_attention_layernorm", HIDDEN, 0, NORM);
        add_with_bias(g, "gpt_neox.layers.%d.mlp.dense_h_to_4h", 288, HIDDEN, LINEAR);
        add_with_bias(g, "gpt_neox.layers.%d.mlp.dense_4h_to_h", HIDDEN, 288, LINEAR);
    }
}

/* What the others lack: normalised heads, a sliding window, and a vocabulary, of ASCII only, that
 * no chunk or shard divides. */
static void make_qwen(generator *g)
{
    add_llama_ends(g);
    for (g->layer = 0; g->layer < 2; g->layer++) {
        add_llama_attention(g, 32);
        add_tensor(g, "model.layers.%d.self_attn.q_norm.weight", 16, 0, NORM);
        add_tensor(g, "model.layers.%d.self_attn.k_norm.weight", 16, 0, NORM);
        add_gated_mlp(g, "model.layers.%d.mlp", 272, LINEAR);
    }
}

/* Fused matrices, and LongRoPE with an original context that short prompts can pass. */
static void make_phi(generator *g)
{
    add_llama_ends(g);
    for (g->layer = 0; g->layer < 2; g->layer++) {
        add_tensor(g, "model.layers.%d.input_layernorm.weight", HIDDEN, 0, NORM);
        add_tensor(g, "model.layers.%d.self_attn.qkv_proj.weight", 2 * HIDDEN, HIDDEN, LINEAR);
        add_tensor(g, "model.layers.%d.self_attn.o_proj.weight", HIDDEN, HIDDEN, LINEAR);
        add_tensor(g, "model.layers.%d.post_attention_layernorm.weight", HIDDEN, 0, NORM);
        add_tensor(g, "model.layers.%d.mlp.gate_up_proj.weight", 2 * 136, HIDDEN, LINEAR);
        add_tensor(g, "model.layers.%d.mlp.down_proj.weight", HIDDEN, 136, LINEAR);
    }
}

/* Norms after each block too, and all with weights about 0, since 1 is added to them. */
static void make_gemma(generator *g)
{
    static const char *const norms[] = { "input_layernorm.weight",
                                         "post_attention_layernorm.weight",
                                         "pre_feedforward_layernorm.weight",
                                         "post_feedforward_layernorm.weight" };
    add_llama_ends(g);
    for (g->layer = 0; g->layer < 2; g->layer++) {
        for (int i = 0; i < DC_COUNT(norms); i++)
            add_part(g, "model.layers.%d", norms[i], HIDDEN, 0, (spread){ i % 2 ? 4 : 0, 0.5f });
        add_tensor(g, "model.layers.%d.self_attn.q_proj.weight", 96, HIDDEN, SHARP);
        add_tensor(g, "model.layers.%d.self_attn.k_proj.weight", 48, HIDDEN, SHARP);
        add_tensor(g, "model.layers.%d.self_attn.v_proj.weight", 48, HIDDEN, LINEAR);
        add_tensor(g, "model.layers.%d.self_attn.o_proj.weight", HIDDEN, 96, LINEAR);
        add_gated_mlp(g, "model.layers.%d.mlp", 136, LINEAR);
    }
}

/* A matrix for each of `n_experts`, as one tensor. */
static void add_stack(generator *g, const char *name, int n_experts, int n, int k, spread range)
{
    add_tensor(g, name, n_experts * n, k, range);
    dc_stored_tensor *t = &g->checkpoint->tensors.at[g->checkpoint->tensors.n - 1];
    t->n_dims = 3;
    memcpy(t->shape, (int64_t[]){ n_experts, n, k }, 3 * sizeof *t->shape);
}

/* Sinks, and experts whose biases and clamps both matter. */
static void make_oss(generator *g)
{
    add_llama_ends(g);
    for (g->layer = 0; g->layer < 2; g->layer++) {
        add_llama_attention(g, 32);
        add_tensor(g, "model.layers.%d.self_attn.sinks", 8, 0, (spread){ 4, 4 });
        add_with_bias(g, "model.layers.%d.mlp.router", 5, HIDDEN, LINEAR);
        add_stack(g, "model.layers.%d.mlp.experts.gate_up_proj", 5, HIDDEN, 2 * 40, SHARP);
        add_tensor(g, "model.layers.%d.mlp.experts.gate_up_proj_bias", 5, 2 * 40, SHARP);
        add_stack(g, "model.layers.%d.mlp.experts.down_proj", 5, 40, HIDDEN, LINEAR);
        add_tensor(g, "model.layers.%d.mlp.experts.down_proj_bias", 5, HIDDEN, LINEAR);
    }
}

/* Latent attention; a dense layer, and then experts in groups. */
static void make_deepseek(generator *g)
{
    add_llama_ends(g);
    for (g->layer = 0; g->layer < 2; g->layer++) {
        add_tensor(g, "model.layers.%d.input_layernorm.weight", HIDDEN, 0, NORM);
        add_tensor(g, "model.layers.%d.self_attn.q_a_proj.weight", 48, HIDDEN, LINEAR);
        add_tensor(g, "model.layers.%d.self_attn.q_a_layernorm.weight", 48, 0, NORM);
        add_tensor(g, "model.layers.%d.self_attn.q_b_proj.weight", 6 * 24, 48, SHARP);
        add_tensor(g, "model.layers.%d.self_attn.kv_a_proj_with_mqa.weight", 40 + 8, HIDDEN, SHARP);
        add_tensor(g, "model.layers.%d.self_attn.kv_a_layernorm.weight", 40, 0, NORM);
        add_tensor(g, "model.layers.%d.self_attn.kv_b_proj.weight", 6 * (16 + 20), 40, SHARP);
        add_tensor(g, "model.layers.%d.self_attn.o_proj.weight", HIDDEN, 6 * 20, LINEAR);
        add_tensor(g, "model.layers.%d.post_attention_layernorm.weight", HIDDEN, 0, NORM);
    }
    add_gated_mlp(g, "model.layers.0.mlp", 136, LINEAR);
    add_gated_mlp(g, "model.layers.1.mlp.shared_experts", 24, SHARP);
    add_tensor(g, "model.layers.1.mlp.gate.weight", 12, HIDDEN, LINEAR);
    add_tensor(g, "model.layers.1.mlp.gate.e_score_correction_bias", 12, 0, LINEAR);
    add_stack(g, "model.layers.1.mlp.experts.gate_up_proj", 12, 2 * 24, HIDDEN, SHARP);
    add_stack(g, "model.layers.1.mlp.experts.down_proj", 12, HIDDEN, 24, LINEAR);
}

/* Two delta nets, whose states fade slowly, and then gated attention. */
static void make_hybrid(generator *g)
{
    enum { CHANNELS = 2 * 3 * 16 + 6 * 12 };
    add_llama_ends(g);
    for (g->layer = 0; g->layer < 3; g->layer++) {
        add_tensor(g, "model.layers.%d.input_layernorm.weight", HIDDEN, 0, SHARP);
        add_tensor(g, "model.layers.%d.post_attention_layernorm.weight", HIDDEN, 0, SHARP);
        add_gated_mlp(g, "model.layers.%d.mlp", 136, LINEAR);
        if (g->layer == 2) continue;
        add_tensor(g, "model.layers.%d.linear_attn.in_proj_qkv.weight", CHANNELS, HIDDEN, SHARP);
        add_tensor(g, "model.layers.%d.linear_attn.in_proj_z.weight", 6 * 12, HIDDEN, SHARP);
        add_tensor(g, "model.layers.%d.linear_attn.in_proj_a.weight", 6, HIDDEN, LINEAR);
        add_tensor(g, "model.layers.%d.linear_attn.in_proj_b.weight", 6, HIDDEN, LINEAR);
        add_stack(g, "model.layers.%d.linear_attn.conv1d.weight", CHANNELS, 1, 4, (spread){ 0, 1 });
        add_tensor(g, "model.layers.%d.linear_attn.A_log", 6, 0, (spread){ -3, 2 });
        add_tensor(g, "model.layers.%d.linear_attn.dt_bias", 6, 0, SHARP);
        add_tensor(g, "model.layers.%d.linear_attn.norm.weight", 12, 0, NORM);
        add_tensor(g, "model.layers.%d.linear_attn.out_proj.weight", HIDDEN, 6 * 12, SHARP);
    }
    add_tensor(g, "model.layers.2.self_attn.q_proj.weight", 2 * HIDDEN, HIDDEN, SHARP);
    add_tensor(g, "model.layers.2.self_attn.k_proj.weight", 64, HIDDEN, SHARP);
    add_tensor(g, "model.layers.2.self_attn.v_proj.weight", 64, HIDDEN, LINEAR);
    add_tensor(g, "model.layers.2.self_attn.q_norm.weight", 32, 0, SHARP);
    add_tensor(g, "model.layers.2.self_attn.k_norm.weight", 32, 0, SHARP);
    add_tensor(g, "model.layers.2.self_attn.o_proj.weight", HIDDEN, HIDDEN, LINEAR);
}

static uint8_t *add_bytes(generator *g, char *name, const char *type, int n, int k)
{
    dc_checkpoint *c = g->checkpoint;
    uint8_t *bytes = dc_alloc(n, k);
    DC_PUSH(c->tensors,
            (dc_stored_tensor){ name, type, 2, { n, k }, bytes, (size_t)n * k, c->source });
    DC_PUSH(c->generated, name);
    DC_PUSH(c->generated, bytes);
    return bytes;
}

/* Of a level that is near x. */
static uint8_t code_for(float x, dc_levels levels)
{
    float size = fabsf(dc_nearest_level(x, levels));
    uint32_t code = size < DC_LEAST_NORMAL_LEVEL(levels)
                        ? size > 0
                        : (dc_bits(size) - DC_LEVEL_BIAS(levels)) >> DC_LEVEL_SHIFT(levels);
    return (uint8_t)(code | (x < 0 ? levels == DC_FP4_LEVELS ? 8 : 128 : 0));
}

/* Turns each projection into fp8 with a scale for each column, or into ModelOpt's NVFP4. */
static void quantise(generator *g, dc_levels levels)
{
    dc_checkpoint *c = g->checkpoint;
    for (int i = c->tensors.n - 1; i >= 0; i--) {
        dc_stored_tensor t = c->tensors.at[i];
        if (!dc_ends_with(t.name, "_proj.weight")) continue;
        c->tensors.at[i] = c->tensors.at[--c->tensors.n];
        char *module = dc_strndup(t.name, strlen(t.name) - strlen(".weight"));
        const float *values = t.bytes;
        int n = (int)t.shape[0], k = (int)t.shape[1];
        if (levels == DC_FP8_LEVELS) {
            uint8_t *codes = add_bytes(g, dc_strdup(t.name), "F8_E4M3", n, k);
            for (int j = 0; j < n * k; j++)
                codes[j] = code_for(values[j] * 1600, levels);
            add_part(g, module, "weight_scale", n, 1, (spread){ 6e-4f, 1e-4f });
        } else {
            uint8_t *codes = add_bytes(g, dc_strdup(t.name), "U8", n, k / 2),
                    *scales = add_bytes(g, dc_format("%s_scale", t.name), "F8_E4M3", n, k / 16);
            for (int j = 0; j < n * k; j++)
                codes[j / 2] |= code_for(values[j] * 24, levels) << j % 2 * 4;
            for (int j = 0; j < n * k / 16; j++)
                scales[j] = code_for((float)dc_random_int(&g->random, 200, 448), DC_FP8_LEVELS);
            add_part(g, module, "weight_scale_2", 1, 0, (spread){ 1.3e-4f, 1e-5f });
            add_part(g, module, "input_scale", 1, 0, (spread){ 0.01f, 0 });
        }
        free(module);
    }
}

static void make_fp8(generator *g)
{
    make_moe(g);
    quantise(g, DC_FP8_LEVELS);
}

static void make_fp4(generator *g)
{
    make_qwen(g);
    quantise(g, DC_FP4_LEVELS);
}

/* A builtin's place in these lists is its seed. */
static const char *const names[] = {
    DC_BUILTIN_PREFIX "tiny-llama",  DC_BUILTIN_PREFIX "tiny-moe",
    DC_BUILTIN_PREFIX "tiny-neox",   DC_BUILTIN_PREFIX "tiny-qwen",
    DC_BUILTIN_PREFIX "tiny-phi",    DC_BUILTIN_PREFIX "tiny-gemma",
    DC_BUILTIN_PREFIX "tiny-oss",    DC_BUILTIN_PREFIX "tiny-deepseek",
    DC_BUILTIN_PREFIX "tiny-hybrid", DC_BUILTIN_PREFIX "tiny-fp8",
    DC_BUILTIN_PREFIX "tiny-fp4",    NULL
};
static void (*const makers[])(generator *) = { make_llama,  make_moe,   make_neox, make_qwen,
                                               make_phi,    make_gemma, make_oss,  make_deepseek,
                                               make_hybrid, make_fp8,   make_fp4 };
/* clang-format off */
static const char *const configs[] = {
    JSON({"model_type": "llama", "dtype": "bfloat16", "vocab_size": 256, "hidden_size": 128,
          "intermediate_size": 320, "num_hidden_layers": 4, "num_attention_heads": 8,
          "num_key_value_heads": 2, "max_position_embeddings": 2048, "eos_token_id": null}),
    JSON({"model_type": "qwen2_moe", "dtype": "bfloat16", "vocab_size": 256, "hidden_size": 128,
          "intermediate_size": 272, "num_hidden_layers": 3, "num_attention_heads": 8,
          "num_key_value_heads": 4, "max_position_embeddings": 2048, "num_experts": 8,
          "num_experts_per_tok": 3, "moe_intermediate_size": 56, "norm_topk_prob": true,
          "shared_expert_intermediate_size": 96, "mlp_only_layers": [1], "eos_token_id": null}),
    JSON({"model_type": "gpt_neox", "dtype": "float16", "vocab_size": 256, "hidden_size": 128,
          "intermediate_size": 288, "num_hidden_layers": 3, "num_attention_heads": 4,
          "max_position_embeddings": 2048, "rotary_pct": 0.25, "eos_token_id": null}),
    JSON({"model_type": "qwen3", "dtype": "bfloat16", "vocab_size": 127, "hidden_size": 128,
          "intermediate_size": 272, "num_hidden_layers": 2, "num_attention_heads": 8,
          "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 2048,
          "use_sliding_window": true, "sliding_window": 37, "max_window_layers": 0,
          "eos_token_id": null}),
    JSON({"model_type": "phi3", "dtype": "bfloat16", "vocab_size": 256, "hidden_size": 128,
          "intermediate_size": 136, "num_hidden_layers": 2, "num_attention_heads": 8,
          "num_key_value_heads": 4, "max_position_embeddings": 2048, "partial_rotary_factor": 0.75,
          "original_max_position_embeddings": 64, "eos_token_id": null,
          "rope_scaling": {"type": "longrope", "short_factor": [1, 1, 1.05, 1.1, 1.5, 2],
                           "long_factor": [1.1, 1.5, 4, 12, 24, 32]}}),
    JSON({"model_type": "gemma2", "dtype": "bfloat16", "vocab_size": 256, "hidden_size": 128,
          "intermediate_size": 136, "num_hidden_layers": 2, "num_attention_heads": 4,
          "num_key_value_heads": 2, "head_dim": 24, "max_position_embeddings": 2048,
          "query_pre_attn_scalar": 20, "sliding_window": 37, "attn_logit_softcapping": 8,
          "tie_word_embeddings": false, "eos_token_id": null}),
    JSON({"model_type": "gpt_oss", "dtype": "bfloat16", "vocab_size": 256, "hidden_size": 128,
          "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 8,
          "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 2048,
          "num_local_experts": 5, "num_experts_per_tok": 3, "swiglu_limit": 2.5,
          "attention_bias": false, "sliding_window": 37, "eos_token_id": null}),
    JSON({"model_type": "deepseek_v3", "dtype": "bfloat16", "vocab_size": 256, "hidden_size": 128,
          "intermediate_size": 136, "num_hidden_layers": 2, "num_attention_heads": 6,
          "q_lora_rank": 48, "kv_lora_rank": 40, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16,
          "v_head_dim": 20, "max_position_embeddings": 2048, "n_routed_experts": 12, "n_group": 4,
          "topk_group": 2, "num_experts_per_tok": 3, "moe_intermediate_size": 24,
          "first_k_dense_replace": 1, "eos_token_id": null,
          "rope_scaling": {"type": "yarn", "factor": 8, "original_max_position_embeddings": 256,
                           "mscale": 1, "mscale_all_dim": 1}}),
    JSON({"model_type": "qwen3_5_text", "dtype": "bfloat16", "vocab_size": 256, "hidden_size": 128,
          "intermediate_size": 136, "num_hidden_layers": 3, "full_attention_interval": 3,
          "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32,
          "linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 16,
          "linear_value_head_dim": 12, "max_position_embeddings": 2048}),
    JSON({"model_type": "qwen2_moe", "dtype": "bfloat16", "vocab_size": 256, "hidden_size": 128,
          "intermediate_size": 272, "num_hidden_layers": 3, "num_attention_heads": 8,
          "num_key_value_heads": 4, "max_position_embeddings": 2048, "num_experts": 8,
          "num_experts_per_tok": 3, "moe_intermediate_size": 56, "norm_topk_prob": true,
          "shared_expert_intermediate_size": 96, "mlp_only_layers": [1], "eos_token_id": null,
          "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}),
    JSON({"model_type": "qwen3", "dtype": "bfloat16", "vocab_size": 256, "hidden_size": 128,
          "intermediate_size": 272, "num_hidden_layers": 2, "num_attention_heads": 8,
          "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 2048,
          "eos_token_id": null,
          "quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}),
};
/* clang-format on */

dc_status dc_builtin_generate(dc_checkpoint *checkpoint, dc_error *err)
{
    int index = dc_name_index(names, checkpoint->source);
    if (index < 0)
        return dc_fail(err, "there is no model '%s'; did you mean '%s'?", checkpoint->source,
                       dc_name_nearest(names, checkpoint->source));
    checkpoint->config = json_loads(configs[index], JSON_DECODE_INT_AS_REAL, NULL);
    int vocab = (int)dc_json_number(checkpoint->config, "vocab_size");
    makers[index](&(generator){ checkpoint, { 1 + (uint64_t)index }, vocab });
    checkpoint->config_path = dc_strdup(checkpoint->source);
    return DC_OK;
}
