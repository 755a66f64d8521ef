#include "engine/load/gguf/file.h"

#include "kernels/formats.h"

#include <limits.h>
#include <math.h>
#include <string.h>

/* Far beyond any model's, so that a damaged count costs little time and memory. */
enum { MAX_KEYS = 1 << 16, MAX_TENSORS = 1 << 14, MAX_ELEMENTS = 1 << 24, MAX_STRING = 1 << 26 };
enum { MAX_NAME = 1024, MAX_DIMS = 4, DEFAULT_ALIGNMENT = 32, MAX_ALIGNMENT = 1 << 20 };

enum { U8, I8, U16, I16, U32, I32, F32, BOOL, STRING, ARRAY, U64, I64, F64, N_VALUE_TYPES };

static const size_t value_sizes[N_VALUE_TYPES] = { 1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8 };

/* By ggml's numbers. kernels/formats.h has those that we compute with. */
static const char *const tensor_types[] = {
    "F32",     "F16",          "Q4_0",    "Q4_1",         [6] = "Q5_0", "Q5_1",  "Q8_0",
    "Q8_1",    "Q2_K",         "Q3_K",    "Q4_K",         "Q5_K",       "Q6_K",  "Q8_K",
    "IQ2_XXS", "IQ2_XS",       "IQ3_XXS", "IQ1_S",        "IQ4_NL",     "IQ3_S", "IQ2_S",
    "IQ4_XS",  "I8",           "I16",     "I32",          "I64",        "F64",   "IQ1_M",
    "BF16",    [34] = "TQ1_0", "TQ2_0",   [39] = "MXFP4", "NVFP4",      "Q1_0",
};

typedef struct {
    dc_gguf *file;
    const unsigned char *at, *end;
    dc_error *err;
} reader;

static dc_status skip(reader *r, uint64_t size)
{
    if (size > (size_t)(r->end - r->at))
        return dc_fail(r->err, "it ends inside its header: the file is truncated");
    r->at += size;
    return DC_OK;
}

static dc_status read_integer(uint64_t *out, reader *r, size_t size)
{
    *out = 0;
    DC_TRY(skip(r, size));
    memcpy(out, r->at - size, size);
    return DC_OK;
}

static dc_status read_count(int *out, reader *r, int limit, const char *what)
{
    uint64_t count;
    DC_TRY(read_integer(&count, r, sizeof count));
    if (count > (uint64_t)limit)
        return dc_fail(r->err, "it claims %llu %s, and %d is the limit", (unsigned long long)count,
                       what, limit);
    *out = (int)count;
    return DC_OK;
}

/* The string is the `size` bytes before r->at. */
static dc_status skip_string(int *size, reader *r, int limit)
{
    DC_TRY(read_count(size, r, limit, "bytes for a string"));
    return skip(r, *size);
}

/* The caller frees it. */
static dc_status read_name(char **out, reader *r)
{
    int size;
    DC_TRY(skip_string(&size, r, MAX_NAME));
    const char *name = (const char *)r->at - size;
    if (!size || memchr(name, 0, size) || dc_utf8_valid_prefix(name, size) < (size_t)size)
        return dc_fail(r->err, "the name that ends at byte %td is no text",
                       r->at - r->file->mapping.bytes);
    *out = dc_strndup(name, size);
    return DC_OK;
}

static double number_at(const unsigned char *at, int type)
{
    union {
        uint64_t whole;
        int8_t i8;
        int16_t i16;
        int32_t i32;
        int64_t i64;
        float f32;
        double f64;
    } n = { 0 };
    memcpy(&n, at, value_sizes[type]);
    switch (type) {
    case I8: return n.i8;
    case I16: return n.i16;
    case I32: return n.i32;
    case I64: return (double)n.i64;
    case F32: return n.f32;
    case F64: return n.f64;
    default: return (double)n.whole;
    }
}

static dc_status read_value_type(int *out, reader *r)
{
    uint64_t type;
    DC_TRY(read_integer(&type, r, 4));
    if (type >= N_VALUE_TYPES)
        return dc_fail(r->err, "its type of value, %u, is unknown", (unsigned)type);
    *out = (int)type;
    return DC_OK;
}

static dc_status read_array(json_t **out, reader *r)
{
    int type, n, size;
    DC_TRY(read_value_type(&type, r));
    if (type == ARRAY) return dc_fail(r->err, "an array of arrays is not supported");
    DC_TRY(read_count(&n, r, MAX_ELEMENTS, "elements"));
    json_int_t at = r->at - r->file->mapping.bytes;
    DC_TRY(skip(r, n * value_sizes[type]));
    for (int i = 0; type == STRING && i < n; i++)
        DC_TRY(skip_string(&size, r, MAX_STRING));
    *out = json_pack("{sI si si}", "at", at, "type", type, "n", n);
    return DC_OK;
}

static dc_status read_value(json_t **out, reader *r)
{
    int type, size;
    DC_TRY(read_value_type(&type, r));
    if (type == ARRAY) return read_array(out, r);
    if (type == STRING) {
        DC_TRY(skip_string(&size, r, MAX_STRING));
        *out = dc_json_from_bytes((const char *)r->at - size, size);
        return DC_OK;
    }
    DC_TRY(skip(r, value_sizes[type]));
    double number = number_at(r->at - value_sizes[type], type);
    *out = type == BOOL       ? json_boolean(number != 0)
           : isfinite(number) ? json_real(number)
                              : json_string(isnan(number) ? "nan" : "inf");
    return DC_OK;
}

static dc_status read_entry(reader *r)
{
    char *key;
    json_t *value;
    DC_TRY(read_name(&key, r));
    dc_status st =
        dc_gguf_value(r->file, key) ? dc_fail(r->err, "it is there twice") : read_value(&value, r);
    if (st == DC_OK)
        json_object_set_new(r->file->metadata, key, value);
    else
        dc_error_set(r->err, "key '%s': %s", key, r->err->message);
    free(key);
    return st;
}

static dc_status refuse_type(const char *name, dc_error *err)
{
    DC_LIST(const char *) ours = { 0 };
    for (int i = 0; i < DC_COUNT(tensor_types); i++)
        if (tensor_types[i] && dc_format_by_stored_name(tensor_types[i]) >= 0)
            DC_PUSH(ours, tensor_types[i]);
    DC_PUSH(ours, NULL);
    char *list = dc_name_list(ours.at);
    dc_error_set(err, "its type, %s, is not supported; it can be %s", name, list);
    free(list);
    free(ours.at);
    return DC_UNSUPPORTED;
}

static dc_status read_shape_and_type(dc_stored_tensor *t, reader *r)
{
    uint64_t n_dims, length, type;
    DC_TRY(read_integer(&n_dims, r, 4));
    if (n_dims < 1 || n_dims > MAX_DIMS)
        return dc_fail(r->err, "it has %u dimensions, not 1 to %d", (unsigned)n_dims, MAX_DIMS);
    t->n_dims = (int)n_dims;
    int64_t n_values = 1;
    for (int d = t->n_dims - 1; d >= 0; d--) {
        DC_TRY(read_integer(&length, r, 8));
        if (length < 1 || length > INT_MAX || __builtin_mul_overflow(n_values, length, &n_values) ||
            n_values > INT64_MAX / 8)
            return dc_fail(r->err, "its shape is impossible");
        t->shape[d] = (int64_t)length;
    }
    DC_TRY(read_integer(&type, r, 4));
    t->type = type < DC_COUNT(tensor_types) ? tensor_types[type] : NULL;
    if (!t->type) return dc_fail(r->err, "its type, %u, is unknown", (unsigned)type);
    int format = dc_format_by_stored_name(t->type);
    if (format < 0) return refuse_type(t->type, r->err);
    int block = dc_formats[format].block;
    if (t->shape[t->n_dims - 1] % block)
        return dc_fail(r->err, "its rows of %lld values are not whole blocks of %s, which have %d",
                       (long long)t->shape[t->n_dims - 1], t->type, block);
    t->size = n_values / block * dc_formats[format].size;
    return DC_OK;
}

/* As llama.cpp does, this wants each tensor right after the one before, which shows up a wrong type
 * or shape. `offset` is where that is in the data. */
static dc_status read_tensor(dc_stored_tensor *t, reader *r, size_t offset)
{
    uint64_t stated;
    DC_TRY(read_shape_and_type(t, r));
    DC_TRY(read_integer(&stated, r, 8));
    if (stated != offset)
        return dc_fail(r->err, "it is at byte %llu of the data, and those before it end at %zu",
                       (unsigned long long)stated, offset);
    if (t->size > r->file->mapping.size || offset > r->file->mapping.size - t->size)
        return dc_fail(r->err, "its %zu bytes do not fit: the file is truncated", t->size);
    return DC_OK;
}

static dc_status read_tensors(reader *r, int n_tensors, size_t alignment)
{
    dc_gguf *file = r->file;
    size_t offset = 0;
    for (int i = 0; i < n_tensors; i++) {
        char *name;
        DC_TRY(read_name(&name, r));
        DC_PUSH(file->tensors, (dc_stored_tensor){ .name = name, .file = file->path });
        dc_status st = read_tensor(&file->tensors.at[i], r, offset);
        if (st != DC_OK) dc_error_set(r->err, "tensor '%s': %s", name, r->err->message);
        DC_TRY(st);
        offset += DC_ROUND_UP(file->tensors.at[i].size, alignment);
    }
    offset = DC_ROUND_UP((size_t)(r->at - file->mapping.bytes), alignment);
    for (int i = 0; i < n_tensors; i++) {
        dc_stored_tensor *t = &file->tensors.at[i];
        if (offset + t->size > file->mapping.size)
            return dc_fail(r->err, "tensor '%s': its %zu bytes do not fit: the file is truncated",
                           t->name, t->size);
        t->bytes = file->mapping.bytes + offset;
        offset += DC_ROUND_UP(t->size, alignment);
    }
    return DC_OK;
}

static dc_status read_version(reader *r)
{
    uint64_t version;
    DC_TRY(skip(r, 4));
    if (memcmp(r->at - 4, "vers", 4) == 0)
        return dc_fail(r->err, "this is a Git LFS pointer, not the weights; run 'git lfs pull'");
    if (memcmp(r->at - 4, "GGUF", 4) != 0) return dc_fail(r->err, "not a GGUF file");
    DC_TRY(read_integer(&version, r, 4));
    if (version == 2 || version == 3) return DC_OK;
    if (version && version % (1 << 24) == 0)
        return dc_fail(r->err, "a big-endian GGUF file is not supported");
    return dc_fail(r->err, "GGUF version %u is not supported; it can be 2 or 3", (unsigned)version);
}

static dc_status read_header(reader *r)
{
    int n_tensors, n_keys;
    DC_TRY(read_version(r));
    DC_TRY(read_count(&n_tensors, r, MAX_TENSORS, "tensors"));
    DC_TRY(read_count(&n_keys, r, MAX_KEYS, "keys"));
    for (int i = 0; i < n_keys; i++)
        DC_TRY(read_entry(r));
    double alignment = dc_gguf_number(r->file, "general.alignment", DEFAULT_ALIGNMENT);
    if (alignment < 1 || alignment > MAX_ALIGNMENT || frexp(alignment, &(int){ 0 }) != 0.5)
        return dc_fail(r->err, "general.alignment must be a power of two, up to %d", MAX_ALIGNMENT);
    return read_tensors(r, n_tensors, (size_t)alignment);
}

bool dc_gguf_is_at(const char *path)
{
    dc_mapping file;
    if (dc_path_is_folder(path)) return false;
    if (dc_ends_with(path, ".gguf")) return dc_path_exists(path);
    if (dc_file_map(&file, path, &(dc_error){ "" }) != DC_OK) return false;
    bool is_gguf = file.size >= 4 && memcmp(file.bytes, "GGUF", 4) == 0;
    dc_file_unmap(&file);
    return is_gguf;
}

dc_status dc_gguf_open(dc_gguf *out, const char *path, dc_error *err)
{
    *out = (dc_gguf){ .path = dc_strdup(path), .metadata = json_object() };
    DC_TRY(dc_file_map(&out->mapping, path, err));
    if (!out->mapping.size) return dc_fail(err, "%s: the file is empty", path);
    const unsigned char *bytes = out->mapping.bytes;
    dc_status st = read_header(&(reader){ out, bytes, bytes + out->mapping.size, err });
    if (st != DC_OK) dc_error_set(err, "%s: %s", path, err->message);
    return st;
}

json_t *dc_gguf_value(const dc_gguf *file, const char *key)
{
    return json_object_get(file->metadata, key);
}

const char *dc_gguf_string(const dc_gguf *file, const char *key)
{
    const char *string = json_string_value(dc_gguf_value(file, key));
    return string ? string : "";
}

double dc_gguf_number(const dc_gguf *file, const char *key, double fallback)
{
    const json_t *value = dc_gguf_value(file, key);
    return !value ? fallback : json_is_true(value) ? 1 : json_number_value(value);
}

static dc_gguf_array array_at(const dc_gguf *file, const char *key, bool of_strings)
{
    const json_t *value = dc_gguf_value(file, key);
    int type = dc_json_int(value, "type");
    return (dc_gguf_array){ file->mapping.bytes + dc_json_long(value, "at"), type,
                            (type == STRING) == of_strings ? dc_json_int(value, "n") : 0 };
}

dc_gguf_array dc_gguf_strings(const dc_gguf *file, const char *key)
{
    return array_at(file, key, true);
}

dc_gguf_array dc_gguf_numbers(const dc_gguf *file, const char *key)
{
    return array_at(file, key, false);
}

const char *dc_gguf_next_string(size_t *size, dc_gguf_array *array)
{
    uint64_t stored;
    memcpy(&stored, array->at, sizeof stored);
    *size = stored;
    array->at += sizeof stored + stored;
    array->n--;
    return (const char *)array->at - stored;
}

double dc_gguf_next_number(dc_gguf_array *array)
{
    array->at += value_sizes[array->type];
    array->n--;
    return number_at(array->at - value_sizes[array->type], array->type);
}

void dc_gguf_split_names(dc_strings *out, const char *name)
{
    int stem = (int)strlen(name) - (int)strlen("-00001-of-00001.gguf");
    char own[6], all[6];
    int n = stem >= 0 && dc_ends_with(name, ".gguf") &&
                    sscanf(name + stem, "-%5[0-9]-of-%5[0-9]", own, all) == 2 &&
                    strlen(own) + strlen(all) == 10
                ? (int)strtol(all, NULL, 10)
                : 0;
    for (int i = 1; i <= n; i++)
        DC_PUSH(*out, dc_format("%.*s-%05d-of-%05d.gguf", stem, name, i, n));
    if (!n) DC_PUSH(*out, dc_strdup(name));
}
