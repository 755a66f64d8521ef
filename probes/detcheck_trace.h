/* detcheck_trace.h: writes one sequence's tensors as a trace for `detcheck diff`.
 * C99 or C++, and the standard library only. Copy it into your engine.
 *
 *     detcheck_trace trace = DETCHECK_TRACE_INIT;
 *     detcheck_trace_metadata(&trace, "engine", "my engine 1.0");
 *     for (int position = 0; position < n_tokens; position++) {
 *         detcheck_trace_token(&trace, ids[position]);
 *         detcheck_trace_row(&trace, layer, "attn_out", position, DETCHECK_F32, row, width);
 *     }
 *     if (!detcheck_trace_save(&trace, "traces/0000.safetensors")) puts(trace.error);
 *     detcheck_trace_free(&trace);
 *
 * Every argument is copied, and rows stay in memory until the trace is freed. After a failure all
 * calls return false and `error` keeps the first cause, so it is enough to check the last call.
 * One trace is for one thread at a time. */
#ifndef DETCHECK_TRACE_H
#define DETCHECK_TRACE_H

#include <errno.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef enum {
    DETCHECK_F32,
    DETCHECK_F16,
    DETCHECK_BF16,
    DETCHECK_I32,
    DETCHECK_F8_E4M3,
    DETCHECK_F8_E5M2
} detcheck_type;

enum { DETCHECK_NO_LAYER = -1 };

typedef struct {
    char *bytes;
    size_t size, capacity;
} detcheck_buffer_;

typedef struct {
    char error[256]; /* empty until a call fails; the other members are private */
    detcheck_buffer_ tokens, taps, metadata;
    size_t recent_tap;
} detcheck_trace;

/* clang-format off */
#define DETCHECK_TRACE_INIT { "", { NULL, 0, 0 }, { NULL, 0, 0 }, { NULL, 0, 0 }, 0 }
/* clang-format on */

/* Appends a token that was fed to the model. The first is at position 0. */
static inline bool detcheck_trace_token(detcheck_trace *trace, int32_t id);

/* Adds `width` elements as a row of layers.<layer>.<name>, or with DETCHECK_NO_LAYER of <name>.
 * A tap keeps its type and width. Its positions must ascend, and may have gaps.
 *
 * Add rows in the order in which they are computed: the trace states that order, and `detcheck
 * diff` looks for the first difference along it. If a layer's taps come after a later layer's, the
 * calls cannot be in that order, and the trace states none. */
static inline bool detcheck_trace_row(detcheck_trace *trace, int layer, const char *name,
                                      int32_t position, detcheck_type type, const void *row,
                                      size_t width);

/* Sets a key, once, to a UTF-8 string: "engine", "dtype", "kv_dtype" or "prompt_tokens".
 * An fp8 cache is a "kv_dtype" of "fp8_e4m3" or "fp8_e5m2", and "kv_scale" multiplies rows in F8.
 * "order", a JSON array of the taps' names, replaces the order of the calls. */
static inline bool detcheck_trace_metadata(detcheck_trace *trace, const char *key,
                                           const char *value);

/* Writes <path>.partial and renames it, so that `path` never holds half a trace. */
static inline bool detcheck_trace_save(detcheck_trace *trace, const char *path);

/* Leaves an empty trace, which can be used again. */
static inline void detcheck_trace_free(detcheck_trace *trace);

/* The rest is the implementation. */

typedef struct {
    char name[64];
    int layer;
    detcheck_type type;
    size_t width;
    int32_t last_position;
    detcheck_buffer_ rows, positions;
} detcheck_tap_;

static inline bool detcheck_fail_(detcheck_trace *trace, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    if (!trace->error[0]) vsnprintf(trace->error, sizeof trace->error, format, arguments);
    va_end(arguments);
    return false;
}

static inline bool detcheck_append_(detcheck_trace *trace, detcheck_buffer_ *to, const void *bytes,
                                    size_t size)
{
    if (trace->error[0]) return false;
    if (size == 0) return true;
    if (size > to->capacity - to->size) {
        bool fits = size < SIZE_MAX / 2 - to->size;
        size_t capacity = (to->size + size) / 2 * 3 + 16;
        char *grown = fits ? (char *)realloc(to->bytes, capacity) : NULL;
        if (!grown) return detcheck_fail_(trace, "out of memory");
        to->bytes = grown;
        to->capacity = capacity;
    }
    memcpy(to->bytes + to->size, bytes, size);
    to->size += size;
    return true;
}

static inline bool detcheck_append_text_(detcheck_trace *trace, detcheck_buffer_ *to,
                                         const char *text)
{
    return detcheck_append_(trace, to, text, strlen(text));
}

static inline size_t detcheck_type_size_(detcheck_type type)
{
    if (type == DETCHECK_F8_E4M3 || type == DETCHECK_F8_E5M2) return 1;
    return type == DETCHECK_F16 || type == DETCHECK_BF16 ? 2 : 4;
}

static inline const char *detcheck_type_name_(detcheck_type type)
{
    static const char *const names[] = { "F32", "F16", "BF16", "I32", "F8_E4M3", "F8_E5M2" };
    return names[type];
}

static inline detcheck_tap_ *detcheck_taps_(const detcheck_trace *trace, size_t *n_taps)
{
    *n_taps = trace->taps.size / sizeof(detcheck_tap_);
    return (detcheck_tap_ *)(void *)trace->taps.bytes;
}

/* Such a name needs no escaping, and cannot be taken for another tap's positions. */
static inline bool detcheck_is_word_(const char *text)
{
    return text[0] && text[0] != '_' &&
           !text[strspn(text, "abcdefghijklmnopqrstuvwxyz0123456789_")];
}

/* Returns the tap with the name of `blank`. An engine visits its taps in the same order each time,
 * so the search starts at the last one found, and a new tap goes right after that one. */
static inline detcheck_tap_ *detcheck_find_(detcheck_trace *trace, const detcheck_tap_ *blank)
{
    size_t n_taps;
    detcheck_tap_ *taps = detcheck_taps_(trace, &n_taps);
    for (size_t i = 0; i < n_taps; i++) {
        if (strcmp(taps[trace->recent_tap].name, blank->name) == 0) return &taps[trace->recent_tap];
        trace->recent_tap = (trace->recent_tap + 1) % n_taps;
    }
    if (!detcheck_append_(trace, &trace->taps, blank, sizeof *blank)) return NULL;
    if (n_taps) trace->recent_tap++;
    detcheck_tap_ *tap = detcheck_taps_(trace, &n_taps) + trace->recent_tap;
    memmove(tap + 1, tap, (n_taps - 1 - trace->recent_tap) * sizeof *tap);
    *tap = *blank;
    return tap;
}

static inline bool detcheck_trace_token(detcheck_trace *trace, int32_t id)
{
    if (id < 0) return detcheck_fail_(trace, "the token id %d is negative", (int)id);
    return detcheck_append_(trace, &trace->tokens, &id, sizeof id);
}

static inline bool detcheck_trace_row(detcheck_trace *trace, int layer, const char *name,
                                      int32_t position, detcheck_type type, const void *row,
                                      size_t width)
{
    detcheck_tap_ blank = { "", layer, type, width, -1, { NULL, 0, 0 }, { NULL, 0, 0 } };
    int length = layer < 0 ? snprintf(blank.name, sizeof blank.name, "%s", name)
                           : snprintf(blank.name, sizeof blank.name, "layers.%d.%s", layer, name);
    if (!detcheck_is_word_(name) || length >= (int)sizeof blank.name || !strcmp(name, "tokens"))
        return detcheck_fail_(trace, "'%s' cannot name a tap", name);
    if (!row || width == 0 || width > INT32_MAX || position < 0 ||
        (unsigned)type > DETCHECK_F8_E5M2)
        return detcheck_fail_(trace, "%s: a row needs elements, a type and a position", blank.name);

    detcheck_tap_ *tap = detcheck_find_(trace, &blank);
    if (!tap) return false;
    if (tap->type != type || tap->width != width)
        return detcheck_fail_(trace, "%s: a row of %zu %s follows rows of %zu %s", tap->name, width,
                              detcheck_type_name_(type), tap->width,
                              detcheck_type_name_(tap->type));
    if (position <= tap->last_position)
        return detcheck_fail_(trace, "%s: position %d follows %d, and positions must ascend",
                              tap->name, (int)position, (int)tap->last_position);
    tap->last_position = position;
    return detcheck_append_(trace, &tap->positions, &position, sizeof position) &&
           detcheck_append_(trace, &tap->rows, row, width * detcheck_type_size_(type));
}

/* `metadata` holds ,"key":"value" for each key, and a terminator that its size leaves out. */
static inline bool detcheck_trace_metadata(detcheck_trace *trace, const char *key,
                                           const char *value)
{
    detcheck_buffer_ *json = &trace->metadata;
    char text[64];
    if (trace->error[0]) return false;
    if (!detcheck_is_word_(key) || snprintf(text, sizeof text, ",\"%s\":\"", key) >= 64)
        return detcheck_fail_(trace, "'%s' cannot be a key of the metadata", key);
    if (!strcmp(key, "detcheck_trace") || (json->bytes && strstr(json->bytes, text)))
        return detcheck_fail_(trace, "the metadata already has '%s'", key);
    detcheck_append_text_(trace, json, text);
    for (const unsigned char *c = (const unsigned char *)value; *c; c++) {
        bool is_plain = *c >= ' ' && *c != '"' && *c != '\\';
        snprintf(text, sizeof text, is_plain ? "%c" : "\\u%04x", *c);
        detcheck_append_text_(trace, json, text);
    }
    if (!detcheck_append_(trace, json, "\"", 2)) return false;
    json->size--;
    return true;
}

/* A safetensors file, before it is written: its header, and the buffers that follow. */
typedef struct {
    detcheck_buffer_ header, parts;
    size_t data_size;
} detcheck_layout_;

/* A width of 0 makes a vector. */
static inline void detcheck_place_(detcheck_trace *trace, detcheck_layout_ *layout,
                                   const char *name, const char *suffix, detcheck_type type,
                                   size_t width, const detcheck_buffer_ *data)
{
    char shape[48], entry[256];
    size_t n_elements = data->size / detcheck_type_size_(type);
    if (width)
        snprintf(shape, sizeof shape, "%zu,%zu", n_elements / width, width);
    else
        snprintf(shape, sizeof shape, "%zu", n_elements);
    snprintf(entry, sizeof entry,
             ",\"%s%s\":{\"dtype\":\"%s\",\"shape\":[%s],\"data_offsets\":[%zu,%zu]}", name, suffix,
             detcheck_type_name_(type), shape, layout->data_size, layout->data_size + data->size);
    detcheck_append_text_(trace, &layout->header, entry);
    detcheck_append_(trace, &layout->parts, data, sizeof *data);
    layout->data_size += data->size;
}

static inline void detcheck_place_order_(detcheck_trace *trace, detcheck_buffer_ *header)
{
    size_t n_taps;
    const detcheck_tap_ *taps = detcheck_taps_(trace, &n_taps);
    if (trace->metadata.bytes && strstr(trace->metadata.bytes, ",\"order\":\"")) return;
    int layer = 0;
    for (size_t i = 0; i < n_taps; i++) {
        if (taps[i].layer < 0) continue;
        if (taps[i].layer < layer) return;
        layer = taps[i].layer;
    }
    detcheck_append_text_(trace, header, ",\"order\":\"[");
    for (size_t i = 0; i < n_taps; i++) {
        detcheck_append_text_(trace, header, i ? ",\\\"" : "\\\"");
        detcheck_append_text_(trace, header, taps[i].name);
        detcheck_append_text_(trace, header, "\\\"");
    }
    detcheck_append_text_(trace, header, "]\"");
}

/* The header is padded, and wide elements go before narrow ones, so that all are aligned. */
static inline bool detcheck_lay_out_(detcheck_trace *trace, detcheck_layout_ *layout)
{
    size_t n_taps, n_tokens = trace->tokens.size / sizeof(int32_t);
    const detcheck_tap_ *taps = detcheck_taps_(trace, &n_taps);
    if (n_tokens == 0) return detcheck_fail_(trace, "the trace has no tokens");

    detcheck_append_text_(trace, &layout->header, "{\"__metadata__\":{\"detcheck_trace\":\"1\"");
    detcheck_append_(trace, &layout->header, trace->metadata.bytes, trace->metadata.size);
    detcheck_place_order_(trace, &layout->header);
    detcheck_append_text_(trace, &layout->header, "}");
    detcheck_place_(trace, layout, "tokens", "", DETCHECK_I32, 0, &trace->tokens);
    for (size_t i = 0; i < n_taps; i++) {
        if ((size_t)taps[i].last_position >= n_tokens)
            return detcheck_fail_(trace,
                                  "%s has a row at position %d, and the last token is at %zu",
                                  taps[i].name, (int)taps[i].last_position, n_tokens - 1);
        if (taps[i].positions.size < trace->tokens.size)
            detcheck_place_(trace, layout, taps[i].name, ".positions", DETCHECK_I32, 0,
                            &taps[i].positions);
    }
    for (size_t size = 4; size >= 1; size /= 2)
        for (size_t i = 0; i < n_taps; i++)
            if (detcheck_type_size_(taps[i].type) == size)
                detcheck_place_(trace, layout, taps[i].name, "", taps[i].type, taps[i].width,
                                &taps[i].rows);
    return detcheck_append_(trace, &layout->header, "}       ", 8 - layout->header.size % 8);
}

static inline bool detcheck_write_(const detcheck_layout_ *layout, const char *path)
{
    FILE *file = fopen(path, "wb");
    if (!file) return false;
    uint64_t header_size = layout->header.size;
    bool ok = fwrite(&header_size, sizeof header_size, 1, file) == 1 &&
              fwrite(layout->header.bytes, layout->header.size, 1, file) == 1;
    const detcheck_buffer_ *parts = (const detcheck_buffer_ *)(void *)layout->parts.bytes;
    for (size_t i = 0; ok && i < layout->parts.size / sizeof *parts; i++)
        ok = fwrite(parts[i].bytes, parts[i].size, 1, file) == 1;
    return fclose(file) == 0 && ok;
}

static inline bool detcheck_trace_save(detcheck_trace *trace, const char *path)
{
    const uint16_t one = 1;
    if (!*(const char *)&one) detcheck_fail_(trace, "traces need a little-endian machine");
    if (trace->error[0]) return false;

    detcheck_layout_ layout = { { NULL, 0, 0 }, { NULL, 0, 0 }, 0 };
    detcheck_buffer_ partial = { NULL, 0, 0 };
    bool ok = detcheck_lay_out_(trace, &layout) && detcheck_append_text_(trace, &partial, path) &&
              detcheck_append_(trace, &partial, ".partial", sizeof ".partial");
    if (ok && (!detcheck_write_(&layout, partial.bytes) || rename(partial.bytes, path) != 0)) {
        ok = detcheck_fail_(trace, "cannot write %s: %s", path, strerror(errno));
        remove(partial.bytes);
    }
    free(partial.bytes);
    free(layout.parts.bytes);
    free(layout.header.bytes);
    return ok;
}

static inline void detcheck_trace_free(detcheck_trace *trace)
{
    const detcheck_trace empty = DETCHECK_TRACE_INIT;
    size_t n_taps;
    detcheck_tap_ *taps = detcheck_taps_(trace, &n_taps);
    for (size_t i = 0; i < n_taps; i++) {
        free(taps[i].rows.bytes);
        free(taps[i].positions.bytes);
    }
    free(trace->tokens.bytes);
    free(trace->taps.bytes);
    free(trace->metadata.bytes);
    *trace = empty;
}

#endif
