/* file.h: reads one GGUF file by mmap. A file that opens has been checked whole: its metadata lie
 * within it, and its tensors follow each other, in formats that we have. */
#ifndef DC_GGUF_FILE_H
#define DC_GGUF_FILE_H

#include "base/safetensors.h"

/* It has the parts of a safetensors file, and is closed like one. Shapes are in PyTorch's order.
 * In `metadata` every number is a real. Arrays can take megabytes, so they stay in the file, and
 * are read with the calls below. */
typedef dc_safetensors dc_gguf;

bool dc_gguf_is_at(const char *path); /* a file with such a name, or with such a start */

/* Close `out` whether or not this succeeds. */
dc_status dc_gguf_open(dc_gguf *out, const char *path, dc_error *err);

/* Keys have dots in them, which dc_json_at would take for a path. */
json_t *dc_gguf_value(const dc_gguf *file, const char *key);      /* or NULL */
const char *dc_gguf_string(const dc_gguf *file, const char *key); /* or "" */
double dc_gguf_number(const dc_gguf *file, const char *key, double fallback);

/* What is left of an array. */
typedef struct {
    const unsigned char *at;
    int type, n;
} dc_gguf_array;

/* Empty if the key is absent or holds something else. */
dc_gguf_array dc_gguf_strings(const dc_gguf *file, const char *key);
dc_gguf_array dc_gguf_numbers(const dc_gguf *file, const char *key);

/* The array must not be empty. A string lies in the file, has no terminator, and may be no UTF-8.
 */
const char *dc_gguf_next_string(size_t *size, dc_gguf_array *array);
double dc_gguf_next_number(dc_gguf_array *array);

/* A split model's files end like "-00002-of-00005.gguf". Appends the names of them all, or only
 * this one if it does not end so. */
void dc_gguf_split_names(dc_strings *out, const char *name);

#endif
