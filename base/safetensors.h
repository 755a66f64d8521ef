/* safetensors.h: writes the safetensors format, and reads it by mmap. A file that opens has been
 * checked whole: every tensor's size fits its shape, and the tensors cover the data exactly. */
#ifndef DC_SAFETENSORS_H
#define DC_SAFETENSORS_H

#include "base/file.h"
#include "base/json.h"

#include <stdint.h>

enum { DC_MAX_DIMS = 8 };

typedef struct {
    char *name;
    const char *type; /* as the format spells it: "BF16"; static */
    int n_dims;
    int64_t shape[DC_MAX_DIMS];
    const void *bytes; /* need not be aligned */
    size_t size;
    const char *file;     /* for messages; borrowed from the tensor's owner */
    const int *row_order; /* or NULL. Row i is then the stored row row_order[i]; borrowed too */
} dc_stored_tensor;

typedef struct {
    char *path;
    dc_mapping mapping;
    DC_LIST(dc_stored_tensor) tensors;
    json_t *metadata; /* or NULL */
} dc_safetensors;

/* Close `out` whether or not this succeeds. */
dc_status dc_safetensors_open(dc_safetensors *out, const char *path, dc_error *err);
void dc_safetensors_close(dc_safetensors *file);

/* A file is its header and then each tensor's bytes, in order. `metadata` may be NULL. */
void dc_safetensors_add_header(dc_text *out, const dc_stored_tensor *tensors, int n_tensors,
                               json_t *metadata);
void dc_safetensors_encode(dc_text *out, const dc_stored_tensor *tensors, int n_tensors,
                           json_t *metadata);
dc_status dc_safetensors_save(const char *path, const dc_stored_tensor *tensors, int n_tensors,
                              dc_error *err);

#endif
