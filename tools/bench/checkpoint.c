/* Writes a checkpoint of Llama 3 8B's widths with random bf16 weights, for a benchmark on a machine
 * that cannot download one. Usage: bench-checkpoint FOLDER LAYERS [DIVISOR of the widths] */
#include "base/json.h"
#include "base/random.h"
#include "base/safetensors.h"
#include "kernels/dtype.h"

typedef struct {
    const char *name;
    int n, k; /* a vector has k = 0 */
} part;

typedef struct {
    const char *folder;
    const uint16_t *values; /* every tensor is a prefix of these */
    json_t *map;
} writer;

static dc_status write_shard(writer *w, const char *prefix, const part *parts, int n_parts,
                             dc_error *err)
{
    dc_stored_tensor *tensors = dc_alloc(n_parts, sizeof *tensors);
    char *file = dc_format("part-%ssafetensors", prefix),
         *path = dc_format("%s/%s", w->folder, file);
    for (int i = 0; i < n_parts; i++) {
        part p = parts[i];
        tensors[i] = (dc_stored_tensor){
            dc_format("%s%s.weight", prefix, p.name), "BF16", p.k ? 2 : 1, { p.n, p.k }, w->values,
            sizeof *w->values * p.n * DC_MAX(p.k, 1)
        };
        json_object_set_new(w->map, tensors[i].name, json_string(file));
    }
    dc_status st = dc_safetensors_save(path, tensors, n_parts, err);
    for (int i = 0; i < n_parts; i++)
        free(tensors[i].name);
    free(tensors);
    free(path);
    free(file);
    return st;
}

/* Takes `json` over. */
static dc_status write_json(const writer *w, const char *name, json_t *json, dc_error *err)
{
    char *path = dc_format("%s/%s", w->folder, name);
    dc_status st = dc_json_save(path, json, err);
    free(path);
    json_decref(json);
    return st;
}

static dc_status write_all(writer *w, int n_layers, int hidden, int mlp, int vocab, dc_error *err)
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
    DC_TRY(write_shard(w, "model.", ends, DC_COUNT(ends), err));
    for (int i = 0; i < n_layers; i++) {
        char prefix[32];
        snprintf(prefix, sizeof prefix, "model.layers.%d.", i);
        DC_TRY(write_shard(w, prefix, layer, DC_COUNT(layer), err));
    }
    DC_TRY(write_json(w, "model.safetensors.index.json", json_pack("{sO}", "weight_map", w->map),
                      err));
    return write_json(w, "config.json",
                      json_pack("{ss si si si si si si si sb}", "model_type", "llama", "vocab_size",
                                vocab, "hidden_size", hidden, "intermediate_size", mlp,
                                "num_hidden_layers", n_layers, "num_attention_heads", 32,
                                "num_key_value_heads", 8, "max_position_embeddings", 8192,
                                "tie_word_embeddings", true),
                      err);
}

int main(int argc, char **argv)
{
    int n_layers = argc > 2 ? (int)strtol(argv[2], NULL, 10) : 0,
        divisor = argc > 3 ? (int)strtol(argv[3], NULL, 10) : 1;
    if (n_layers < 1 || divisor < 1 || 64 % divisor) {
        fputs("Usage: bench-checkpoint FOLDER LAYERS [DIVISOR of 64]\n", stderr);
        return 2;
    }
    int hidden = 4096 / divisor, vocab = 128256 / divisor;
    uint16_t *values = dc_alloc((size_t)vocab * hidden, sizeof *values);
    for (size_t i = 0; i < (size_t)vocab * hidden; i++)
        values[i] = dc_to_bf16((float)(dc_random_at(1, i) % 2001) / 16000 - 0.0625f);
    writer w = { argv[1], values, json_object() };
    dc_error err;
    dc_status st = write_all(&w, n_layers, hidden, 14336 / divisor, vocab, &err);
    if (st != DC_OK) fprintf(stderr, "bench-checkpoint: %s\n", err.message);
    json_decref(w.map);
    free(values);
    return st == DC_OK ? 0 : 2;
}
