/* Quantised checkpoints. The input is JSON: what config.json and generation_config.json add to a
 * Llama of one layer, whose matrices are all 32 by 32, and the tensors that each of those is stored
 * as. So one mutation changes all seven alike, and the model can still load. */
#include "engine/engine.h"
#include "tools/fuzz/fuzz.h"

#include <string.h>

enum { MAX_TENSOR_SIZE = 1 << 14 };

typedef struct {
    json_t *header;
    dc_text data;
} weights;

/* `like` is [type, shape, the value of each byte]. */
static void add_tensor(weights *w, const char *module, const char *part, const json_t *like)
{
    const char *type = json_string_value(json_array_get(like, 0));
    double size = !type                ? 0
                  : strstr(type, "32") ? 4
                  : strstr(type, "16") ? 2
                  : strstr(type, "64") ? 8
                                       : 1;
    size_t i, start = w->data.size;
    json_t *side, *shape = json_array_get(like, 1);
    json_array_foreach (shape, i, side)
        size *= json_number_value(side);
    for (int n = 0; n < size && n < MAX_TENSOR_SIZE; n++)
        dc_text_add(&w->data, &(char){ (char)json_integer_value(json_array_get(like, 2)) }, 1);
    char *name = dc_format("model.%s.%s", module, part);
    json_object_set_new(w->header, name,
                        json_pack("{ss? sO? s[II]}", "dtype", type, "shape", shape, "data_offsets",
                                  (json_int_t)start, (json_int_t)w->data.size));
    free(name);
}

static void save_weights(json_t *parts)
{
    static const char *const matrices[] = {
        "layers.0.self_attn.q_proj", "layers.0.self_attn.k_proj", "layers.0.self_attn.v_proj",
        "layers.0.self_attn.o_proj", "layers.0.mlp.gate_proj",    "layers.0.mlp.up_proj",
        "layers.0.mlp.down_proj"
    };
    static const char *const norms[] = { "norm", "layers.0.input_layernorm",
                                         "layers.0.post_attention_layernorm" };
    json_t *vector = json_pack("[s[i]i]", "BF16", 32, 0x3f),
           *table = json_pack("[s[ii]i]", "BF16", 4, 32, 0x3f), *like;
    weights w = { json_object() };
    const char *part;
    add_tensor(&w, "embed_tokens", "weight", table);
    for (int i = 0; i < DC_COUNT(norms); i++)
        add_tensor(&w, norms[i], "weight", vector);
    for (int i = 0; i < DC_COUNT(matrices); i++)
        json_object_foreach (parts, part, like)
            add_tensor(&w, matrices[i], part, like);

    char *header = json_dumps(w.header, JSON_COMPACT);
    dc_text file = { 0 };
    dc_text_add(&file, (const char *)&(uint64_t){ strlen(header) }, sizeof(uint64_t));
    dc_text_puts(&file, header);
    dc_text_add(&file, w.data.bytes, w.data.size);
    save("m/a.safetensors", file.bytes, file.size);
    free(file.bytes);
    free(header);
    free(w.data.bytes);
    json_decref(w.header);
    json_decref(table);
    json_decref(vector);
}

static void save_json(const char *path, const char *defaults, json_t *changes)
{
    json_t *json = json_loads(defaults, 0, NULL);
    json_object_update(json, changes);
    char *text = json_dumps(json, JSON_INDENT(1));
    save(path, text, strlen(text));
    free(text);
    json_decref(json);
}

void fuzz_quantised(const char *bytes, size_t size)
{
    json_t *input = json_loadb(bytes, size, JSON_ALLOW_NUL, NULL);
    if (!input) return;
    must(dc_path_make_folders("m", &ignored));
    save_json("m/config.json",
              "{\"model_type\": \"llama\", \"vocab_size\": 4, \"hidden_size\": 32,"
              " \"intermediate_size\": 32, \"num_hidden_layers\": 1, \"num_attention_heads\": 2,"
              " \"tie_word_embeddings\": true, \"eos_token_id\": null, \"dtype\": \"bfloat16\"}",
              dc_json_at(input, "config"));
    save_json("m/generation_config.json", "{}", dc_json_at(input, "generation"));
    save_json("m/model.safetensors.index.json", "{\"weight_map\": {\"a\": \"a.safetensors\"}}",
              dc_json_at(input, "index"));
    save_weights(dc_json_at(input, "parts"));
    dc_model *model;
    if (dc_model_open(&model, "m", &ignored) == DC_OK) take_a_step(model);
    dc_model_free(model);
    json_decref(input);
}
