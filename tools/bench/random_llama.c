#include "tools/bench/random_llama.h"

#include "base/random.h"

#include <string.h>

typedef struct {
    const char *name;
    int n, k; /* a vector has k = 0 */
} part;

/* Drawing every weight would take seconds, so they repeat, at a prime period. */
static uint16_t *draw_weights(size_t n)
{
    enum { PERIOD = 1000003 };
    uint16_t *values = dc_alloc(n, sizeof *values);
    for (size_t i = 0; i < n; i++)
        values[i] = i < PERIOD ? dc_to_bf16((float)(dc_random_at(1, i) % 2001) / 16000 - 0.0625f)
                               : values[i - PERIOD];
    return values;
}

/* Every tensor is a prefix of `values`. */
static void add_tensor(dc_checkpoint *c, char *name, part p, const uint16_t *values)
{
    DC_PUSH(c->generated, name);
    DC_PUSH(c->tensors, (dc_stored_tensor){ name,
                                            "BF16",
                                            p.k ? 2 : 1,
                                            { p.n, p.k },
                                            values,
                                            sizeof *values * p.n * DC_MAX(p.k, 1),
                                            c->source });
}

static int by_name(const void *a, const void *b)
{
    return strcmp(((const dc_stored_tensor *)a)->name, ((const dc_stored_tensor *)b)->name);
}

static dc_checkpoint *make_checkpoint(int n_layers, int hidden, int mlp, int vocab)
{
    const part ends[] = { { "embed_tokens", vocab, hidden }, { "norm", hidden } };
    const part layer[] = { { "input_layernorm", hidden },
                           { "post_attention_layernorm", hidden },
                           { "self_attn.q_proj", hidden, hidden },
                           { "self_attn.k_proj", hidden / 4, hidden },
                           { "self_attn.v_proj", hidden / 4, hidden },
                           { "self_attn.o_proj", hidden, hidden },
                           { "mlp.gate_proj", mlp, hidden },
                           { "mlp.up_proj", mlp, hidden },
                           { "mlp.down_proj", hidden, mlp } };
    dc_checkpoint *c = dc_alloc(1, sizeof *c);
    c->source = dc_strdup("a random Llama");
    c->config_path = dc_strdup(c->source);
    c->config = json_pack("{ss sf sf sf sf sf sf sf sb}", "model_type", "llama", "vocab_size",
                          (double)vocab, "hidden_size", (double)hidden, "intermediate_size",
                          (double)mlp, "num_hidden_layers", (double)n_layers, "num_attention_heads",
                          32.0, "num_key_value_heads", 8.0, "max_position_embeddings", 8192.0,
                          "tie_word_embeddings", true);
    uint16_t *values = draw_weights((size_t)vocab * hidden);
    DC_PUSH(c->generated, values);
    for (int i = 0; i < DC_COUNT(ends); i++)
        add_tensor(c, dc_format("model.%s.weight", ends[i].name), ends[i], values);
    for (int l = 0; l < n_layers; l++)
        for (int i = 0; i < DC_COUNT(layer); i++)
            add_tensor(c, dc_format("model.layers.%d.%s.weight", l, layer[i].name), layer[i],
                       values);
    qsort(c->tensors.at, c->tensors.n, sizeof *c->tensors.at, by_name);
    return c;
}

dc_status dc_random_llama(dc_model **out, int n_layers, int divisor, dc_error *err)
{
    *out = NULL;
    if (n_layers < 1 || divisor < 1 || 64 % divisor)
        return dc_fail(err, "a random Llama needs a layer or more, and a divisor of 64");
    dc_model *model = dc_alloc(1, sizeof *model);
    model->checkpoint =
        make_checkpoint(n_layers, 4096 / divisor, 14336 / divisor, 128256 / divisor);
    dc_status st = dc_config_read(&model->config, &model->notes, model->checkpoint, err);
    if (st == DC_OK) st = dc_model_build(model, err);
    if (st == DC_OK)
        *out = model;
    else
        dc_model_free(model);
    return st;
}
