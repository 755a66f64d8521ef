#include "engine/checkpoint/builtin.h"

#include "base/random.h"
#include "kernels/dtype.h"

#include <string.h>

#define JSON(...) #__VA_ARGS__

enum { VOCAB = 256, HIDDEN = 128 };

typedef struct {
    dc_checkpoint *checkpoint;
    dc_random random;
    int layer;
} generator;

/* A weight is center + (an integer in [-64, 64]) * step, where the step is a power of two. */
typedef struct {
    float center, step;
} spread;

static const spread NORM = { 1, 0x1p-7f }, LINEAR = { 0, 0x1p-9f };
/* Large queries and keys make attention choosy, and that keeps the output from settling. */
static const spread SHARP = { 0, 0x1p-8f };

/* `name` may hold a %d for the layer. A vector has k = 0. Returns the elements. */
static uint16_t *add_tensor(generator *g, const char *name, int n, int k, spread range)
{
    dc_checkpoint *c = g->checkpoint;
    size_t count = (size_t)n * (k ? k : 1);
    uint16_t *values = dc_alloc(count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] =
            dc_to_bf16(range.center + (float)dc_random_int(&g->random, -64, 64) * range.step);
    char *full_name = dc_format(name, g->layer);
    DC_PUSH(
        c->tensors,
        (dc_stored_tensor){
            full_name, "BF16", k ? 2 : 1, { n, k }, values, count * sizeof *values, c->source });
    DC_PUSH(c->generated, full_name);
    DC_PUSH(c->generated, values);
    return values;
}

/* Letters and the space get the loudest logits, so that the output can be read and compared. */
static void add_head(generator *g, const char *name)
{
    uint16_t *head = add_tensor(g, name, VOCAB, HIDDEN, SHARP);
    for (int i = 0; i < VOCAB * HIDDEN; i++) {
        int byte = i / HIDDEN;
        if (byte != ' ' && (byte < 'a' || byte > 'z'))
            head[i] = dc_to_bf16(dc_from_bf16(head[i]) / 8);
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
    add_tensor(g, "model.embed_tokens.weight", VOCAB, HIDDEN, (spread){ 0, 0x1p-6f });
    add_tensor(g, "model.norm.weight", HIDDEN, 0, NORM);
    add_head(g, "lm_head.weight");
}

/* The MLP is wider than a matmul's segment, so that sums of several segments occur. */
static const char *make_llama(generator *g)
{
    add_llama_ends(g);
    for (g->layer = 0; g->layer < 4; g->layer++) {
        add_llama_attention(g, 32);
        add_tensor(g, "model.layers.%d.mlp.gate_proj.weight", 320, HIDDEN, LINEAR);
        add_tensor(g, "model.layers.%d.mlp.up_proj.weight", 320, HIDDEN, LINEAR);
        add_tensor(g, "model.layers.%d.mlp.down_proj.weight", HIDDEN, 320, LINEAR);
    }
    return JSON({
        "model_type" : "llama",
        "dtype" : "bfloat16",
        "vocab_size" : 256,
        "hidden_size" : 128,
        "intermediate_size" : 320,
        "num_hidden_layers" : 4,
        "num_attention_heads" : 8,
        "num_key_value_heads" : 2,
        "max_position_embeddings" : 2048,
        "eos_token_id" : null
    });
}

static const char *const names[] = { DC_BUILTIN_PREFIX "tiny-llama", NULL };
static const char *(*const makers[])(generator *) = { make_llama };

dc_status dc_builtin_generate(dc_checkpoint *checkpoint, dc_error *err)
{
    int index = dc_name_index(names, checkpoint->source);
    if (index < 0)
        return dc_fail(err, "there is no model '%s'; did you mean '%s'?", checkpoint->source,
                       dc_name_nearest(names, checkpoint->source));
    const char *config = makers[index](&(generator){ checkpoint, { 1 + (uint64_t)index } });
    checkpoint->config = json_loads(config, JSON_DECODE_INT_AS_REAL, NULL);
    checkpoint->config_path = dc_strdup(checkpoint->source);
    return DC_OK;
}
