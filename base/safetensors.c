#include "base/safetensors.h"

#include <string.h>

enum { MAX_HEADER_SIZE = 100000000 }; /* the format's own limit */

static const struct {
    const char *name;
    size_t size;
} types[] = {
    { "BOOL", 1 }, { "U8", 1 },  { "I8", 1 },  { "F8_E4M3", 1 }, { "F8_E5M2", 1 }, { "F8_E8M0", 1 },
    { "U16", 2 },  { "I16", 2 }, { "F16", 2 }, { "BF16", 2 },    { "U32", 4 },     { "I32", 4 },
    { "F32", 4 },  { "U64", 8 }, { "I64", 8 }, { "F64", 8 },     { "C64", 8 },
};

static bool read_count(int64_t *out, const json_t *array, size_t i)
{
    const json_t *value = json_array_get(array, i);
    *out = json_integer_value(value);
    return json_is_integer(value) && *out >= 0;
}

static dc_status read_entry(dc_stored_tensor *t, const json_t *entry, dc_mapping data,
                            dc_error *err)
{
    const char *type = dc_json_string(entry, "dtype");
    for (int i = 0; i < DC_COUNT(types); i++) {
        if (!dc_streq(types[i].name, type)) continue;
        t->type = types[i].name;
        t->size = types[i].size;
    }
    if (!t->type) return dc_fail(err, "has the unsupported type '%s'", type);

    const json_t *shape = dc_json_at(entry, "shape"), *offsets = dc_json_at(entry, "data_offsets");
    if (!json_is_array(shape) || json_array_size(shape) > DC_MAX_DIMS)
        return dc_fail(err, "needs a shape of at most %d dimensions", DC_MAX_DIMS);
    t->n_dims = (int)json_array_size(shape);
    for (int i = 0; i < t->n_dims; i++)
        if (!read_count(&t->shape[i], shape, i) ||
            __builtin_mul_overflow(t->size, t->shape[i], &t->size))
            return dc_fail(err, "has an impossible shape");

    int64_t begin, end;
    if (json_array_size(offsets) != 2 || !read_count(&begin, offsets, 0) ||
        !read_count(&end, offsets, 1) || end < begin)
        return dc_fail(err, "has impossible data_offsets");
    if ((size_t)(end - begin) != t->size)
        return dc_fail(err, "has %lld bytes, but its shape needs %zu", (long long)(end - begin),
                       t->size);
    if ((size_t)end > data.size)
        return dc_fail(err,
                       "ends at byte %lld of the data, which has only %zu: the file is truncated",
                       (long long)end, data.size);
    t->bytes = data.bytes + begin;
    return DC_OK;
}

static int by_place(const void *left, const void *right)
{
    const dc_stored_tensor *a = left, *b = right;
    if (a->bytes != b->bytes) return a->bytes < b->bytes ? -1 : 1;
    return (a->size > b->size) - (a->size < b->size);
}

static dc_status read_entries(dc_safetensors *file, json_t *header, dc_mapping data, dc_error *err)
{
    const char *name;
    const json_t *entry;
    json_object_foreach (header, name, entry) {
        if (dc_streq(name, "__metadata__")) continue;
        dc_stored_tensor tensor = { .file = file->path };
        if (read_entry(&tensor, entry, data, err) != DC_OK)
            return dc_fail(err, "tensor '%s' %s", name, err->message);
        tensor.name = dc_strdup(name);
        DC_PUSH(file->tensors, tensor);
    }
    if (file->tensors.n)
        qsort(file->tensors.at, file->tensors.n, sizeof *file->tensors.at, by_place);
    size_t covered = 0;
    for (int i = 0; i < file->tensors.n; i++) {
        const dc_stored_tensor *tensor = &file->tensors.at[i];
        if (tensor->bytes != data.bytes + covered)
            return dc_fail(err, "tensor '%s' overlaps another or follows a gap", tensor->name);
        covered += tensor->size;
    }
    if (covered != data.size)
        return dc_fail(err, "%zu bytes follow the last tensor", data.size - covered);
    return DC_OK;
}

static dc_status read_header(dc_safetensors *file, dc_error *err)
{
    const char *bytes = (const char *)file->mapping.bytes;
    uint64_t size;
    if (file->mapping.size < sizeof size) return dc_fail(err, "no header: the file is truncated");
    memcpy(&size, bytes, sizeof size);
    if (memcmp(bytes, "version ", sizeof size) == 0)
        return dc_fail(err, "this is a Git LFS pointer, not the weights; run 'git lfs pull'");
    if (size > MAX_HEADER_SIZE) return dc_fail(err, "not a safetensors file");
    if (size > file->mapping.size - sizeof size)
        return dc_fail(err, "it ends inside its header: the file is truncated");

    json_error_t cause;
    json_t *header = json_loadb(bytes + sizeof size, size, JSON_REJECT_DUPLICATES, &cause);
    if (!header) return dc_fail(err, "its header is not valid JSON: %s", cause.text);
    dc_mapping data = { file->mapping.bytes + sizeof size + size,
                        file->mapping.size - sizeof size - size };
    dc_status st = json_is_object(header) ? read_entries(file, header, data, err)
                                          : dc_fail(err, "its header is not a JSON object");
    file->metadata = json_incref(json_object_get(header, "__metadata__"));
    json_decref(header);
    return st;
}

dc_status dc_safetensors_open(dc_safetensors *out, const char *path, dc_error *err)
{
    *out = (dc_safetensors){ .path = dc_strdup(path) };
    DC_TRY(dc_file_map(&out->mapping, path, err));
    return read_header(out, err) == DC_OK ? DC_OK : dc_fail(err, "%s: %s", path, err->message);
}

void dc_safetensors_close(dc_safetensors *file)
{
    for (int i = 0; i < file->tensors.n; i++)
        free(file->tensors.at[i].name);
    free(file->tensors.at);
    free(file->path);
    json_decref(file->metadata);
    dc_file_unmap(&file->mapping);
}

void dc_safetensors_add_header(dc_text *out, const dc_stored_tensor *tensors, int n_tensors,
                               json_t *metadata)
{
    json_t *header = json_pack("{sO*}", "__metadata__", metadata);
    json_int_t offset = 0;
    for (int i = 0; i < n_tensors; i++) {
        json_t *shape = json_array();
        for (int d = 0; d < tensors[i].n_dims; d++)
            json_array_append_new(shape, json_integer(tensors[i].shape[d]));
        json_int_t end = offset + (json_int_t)tensors[i].size;
        json_object_set_new(header, tensors[i].name,
                            json_pack("{ss so s[II]}", "dtype", tensors[i].type, "shape", shape,
                                      "data_offsets", offset, end));
        offset = end;
    }
    char *text = json_dumps(header, JSON_COMPACT);
    uint64_t size = DC_ROUND_UP(strlen(text), 8);
    dc_text_add(out, &size, sizeof size);
    dc_text_printf(out, "%-*s", (int)size, text);
    free(text);
    json_decref(header);
}

void dc_safetensors_encode(dc_text *out, const dc_stored_tensor *tensors, int n_tensors,
                           json_t *metadata)
{
    dc_safetensors_add_header(out, tensors, n_tensors, metadata);
    for (int i = 0; i < n_tensors; i++)
        dc_text_add(out, tensors[i].bytes, tensors[i].size);
}

dc_status dc_safetensors_save(const char *path, const dc_stored_tensor *tensors, int n_tensors,
                              dc_error *err)
{
    dc_text file = { 0 };
    dc_safetensors_encode(&file, tensors, n_tensors, NULL);
    dc_status st = dc_file_write(path, file.bytes, file.size, err);
    free(file.bytes);
    return st;
}
