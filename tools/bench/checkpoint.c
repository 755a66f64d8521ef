/* Writes the random Llama as a checkpoint, for a benchmark of whole runs.
 * Usage: bench-checkpoint FOLDER LAYERS [DIVISOR of the widths] */
#include "tools/bench/random_llama.h"

/* Other readers of a configuration want its sizes as integers. */
static dc_status write_config(const char *folder, json_t *config, dc_error *err)
{
    const char *key;
    json_t *value, *written = json_object();
    json_object_foreach (config, key, value)
        json_object_set_new(written, key,
                            json_is_real(value) ? json_integer((json_int_t)json_real_value(value))
                                                : json_incref(value));
    char *path = dc_format("%s/config.json", folder);
    dc_status st = dc_json_save(path, written, err);
    free(path);
    json_decref(written);
    return st;
}

/* A file for each tensor, since a file is put together in memory. */
static dc_status write_weights(const char *folder, const dc_checkpoint *c, dc_error *err)
{
    json_t *map = json_object(), *index = json_pack("{so}", "weight_map", map);
    dc_status st = DC_OK;
    for (int i = 0; i < c->tensors.n && st == DC_OK; i++) {
        char *path = dc_format("%s/part-%d.safetensors", folder, i);
        st = dc_safetensors_save(path, &c->tensors.at[i], 1, err);
        json_object_set_new(map, c->tensors.at[i].name, json_sprintf("part-%d.safetensors", i));
        free(path);
    }
    char *path = dc_format("%s/model.safetensors.index.json", folder);
    if (st == DC_OK) st = dc_json_save(path, index, err);
    free(path);
    json_decref(index);
    return st;
}

int main(int argc, char **argv)
{
    if (argc < 3) {
        fputs("Usage: bench-checkpoint FOLDER LAYERS [DIVISOR of 64]\n", stderr);
        return 2;
    }
    dc_model *model;
    dc_error err;
    dc_status st = dc_random_llama(&model, (int)strtol(argv[2], NULL, 10),
                                   argc > 3 ? (int)strtol(argv[3], NULL, 10) : 1, &err);
    if (st == DC_OK) st = write_weights(argv[1], model->checkpoint, &err);
    if (st == DC_OK) st = write_config(argv[1], model->checkpoint->config, &err);
    if (st != DC_OK) fprintf(stderr, "bench-checkpoint: %s\n", err.message);
    dc_model_free(model);
    return st == DC_OK ? 0 : 2;
}
