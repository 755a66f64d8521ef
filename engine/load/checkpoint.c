#include "engine/load/checkpoint.h"

#include "engine/load/builtin.h"
#include "engine/load/gguf/file.h"
#include "engine/load/gguf/gguf.h"

#include <string.h>

dc_status dc_checkpoint_shard_names(dc_strings *out, const char *index_path, dc_error *err)
{
    json_t *index;
    DC_TRY(dc_json_load(&index, index_path, 0, err));
    json_t *map = dc_json_at(index, "weight_map"), *seen = json_object(), *value;
    dc_status st = json_object_size(map) ? DC_OK : dc_fail(err, "%s: no weight_map", index_path);
    const char *tensor;
    json_object_foreach (map, tensor, value) {
        const char *name = json_string_value(value);
        if (!name || strchr(name, '/') || !dc_ends_with(name, ".safetensors")) {
            st = dc_fail(err, "%s: '%s' must be in a .safetensors file of the same folder",
                         index_path, tensor);
            break;
        }
        if (!json_object_get(seen, name)) DC_PUSH(*out, dc_strdup(name));
        json_object_set_new(seen, name, json_true());
    }
    json_decref(seen);
    json_decref(index);
    return st;
}

static dc_status add_file(dc_checkpoint *c, const char *name, dc_error *err)
{
    char *path = dc_format("%s/%s", c->source, name);
    dc_safetensors file;
    dc_status st = dc_safetensors_open(&file, path, err);
    DC_PUSH(c->files, file);
    for (int i = 0; i < file.tensors.n; i++)
        DC_PUSH(c->tensors, file.tensors.at[i]);
    free(path);
    return st;
}

static dc_status read_weights(dc_checkpoint *c, dc_error *err)
{
    char *single = dc_format("%s/model.safetensors", c->source);
    char *index = dc_format("%s.index.json", single);
    dc_strings names = { 0 };
    dc_status st = DC_OK;
    if (dc_path_exists(single))
        DC_PUSH(names, dc_strdup("model.safetensors"));
    else if (dc_path_exists(index))
        st = dc_checkpoint_shard_names(&names, index, err);
    else
        st = dc_fail(err,
                     "%s: no model.safetensors or model.safetensors.index.json; weights in "
                     "other formats are not read",
                     c->source);
    for (int i = 0; i < names.n && st == DC_OK; i++)
        st = add_file(c, names.at[i], err);
    dc_strings_free(&names);
    free(index);
    free(single);
    return st;
}

static dc_status read_folder(dc_checkpoint *c, dc_error *err)
{
    c->config_path = dc_format("%s/config.json", c->source);
    DC_TRY(
        dc_json_load(&c->config, c->config_path, JSON_DECODE_INT_AS_REAL | DC_JSON_OF_PYTHON, err));
    char *path = dc_format("%s/generation_config.json", c->source);
    dc_status st =
        dc_json_load(&c->generation_config, path, JSON_DECODE_INT_AS_REAL | DC_JSON_OF_PYTHON, err);
    free(path);
    return st == DC_ERROR ? st : read_weights(c, err);
}

static int by_name(const void *a, const void *b)
{
    return strcmp(((const dc_stored_tensor *)a)->name, ((const dc_stored_tensor *)b)->name);
}

static dc_status sort_tensors(dc_checkpoint *c, dc_error *err)
{
    dc_stored_tensor *t = c->tensors.at;
    if (c->tensors.n == 0) return dc_fail(err, "%s: the checkpoint holds no tensor", c->source);
    qsort(t, c->tensors.n, sizeof *t, by_name);
    for (int i = 1; i < c->tensors.n; i++)
        if (by_name(&t[i - 1], &t[i]) == 0)
            return dc_fail(err, "%s: tensor '%s' is in %s too", t[i].file, t[i].name,
                           t[i - 1].file);
    return DC_OK;
}

dc_status dc_checkpoint_open(dc_checkpoint **out, const char *source, dc_error *err)
{
    dc_checkpoint *c = dc_alloc(1, sizeof *c);
    c->source = dc_strdup(source);
    c->config_name = "config.json";
    dc_status st = dc_checkpoint_is_builtin(c) ? dc_builtin_generate(c, err)
                   : dc_gguf_is_at(source)     ? dc_gguf_read_checkpoint(c, err)
                                               : read_folder(c, err);
    if (st == DC_OK) st = sort_tensors(c, err);
    if (st != DC_OK) dc_checkpoint_free(c);
    *out = st == DC_OK ? c : NULL;
    return st;
}

void dc_checkpoint_free(dc_checkpoint *c)
{
    if (!c) return;
    for (int i = 0; i < c->files.n; i++)
        dc_safetensors_close(&c->files.at[i]);
    for (int i = 0; i < c->generated.n; i++)
        free(c->generated.at[i]);
    free(c->files.at);
    free(c->generated.at);
    free(c->tensors.at);
    json_decref(c->config);
    json_decref(c->generation_config);
    free(c->config_path);
    free(c->source);
    free(c);
}

/* A link to a GGUF file keeps its name, by which the other files of a split model are found. */
char *dc_checkpoint_absolute(const char *source)
{
    if (dc_starts_with(source, DC_BUILTIN_PREFIX)) return dc_strdup(source);
    if (!dc_gguf_is_at(source)) return dc_path_absolute(source);
    const char *slash = strrchr(source, '/');
    char *folder = dc_path_folder(source), *absolute = dc_path_absolute(folder),
         *path = dc_format("%s/%s", absolute, slash ? slash + 1 : source);
    free(absolute);
    free(folder);
    return path;
}

bool dc_checkpoint_is_builtin(const dc_checkpoint *c)
{
    return dc_starts_with(c->source, DC_BUILTIN_PREFIX);
}

const dc_stored_tensor *dc_checkpoint_find(const dc_checkpoint *c, const char *name)
{
    dc_stored_tensor key = { .name = (char *)name };
    return bsearch(&key, c->tensors.at, c->tensors.n, sizeof key, by_name);
}

void dc_checkpoint_drop_pages(const dc_checkpoint *c)
{
    for (int i = 0; i < c->files.n; i++)
        dc_file_drop_pages(&c->files.at[i].mapping);
}
