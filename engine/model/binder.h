/* binder.h: finds a checkpoint's tensors by name and shape, for the files behind bind.h. The first
 * failure is kept, and later calls give empty weights. */
#ifndef DC_BINDER_H
#define DC_BINDER_H

#include "engine/model/model.h"

typedef struct {
    dc_model *model;
    const dc_checkpoint *checkpoint;
    const dc_family *family;
    bool *used; /* by tensor */
    dc_status status;
    dc_error *err;
} dc_binder;

const dc_stored_tensor *dc_binder_find(const dc_binder *b, const char *module, const char *part);

void dc_binder_use(dc_binder *b, const dc_stored_tensor *tensor);

/* The tensor, which must have that shape and type; or NULL after a failure. Without a type it must
 * be of floats. */
const dc_stored_tensor *dc_binder_take(dc_binder *b, const char *module, const char *part,
                                       const char *type, const int64_t *shape, int n_dims);

/* A plain array of floats. `n_dims` is 1, or else the last two are those of a matrix, and all
 * before them stack such. */
dc_weights dc_bind_shape(dc_binder *b, const char *module, const char *part, const int64_t *shape,
                         int n_dims);

/* A vector has k = 0. A matrix may be quantised. */
dc_weights dc_bind(dc_binder *b, const char *module, const char *part, int n, int k,
                   bool transposed);

void *dc_binder_keep(dc_binder *b, int n, size_t size); /* memory that the model owns */
dc_weights *dc_binder_parts(dc_binder *b, int n);       /* the same, to be joined */

/* bind_quantised.c: a matrix, or so many that are stacked, if it is made of several tensors. NULL
 * if it is not, and after a failure. The scale of a cache's 'k' or 'v' is 0 if there is none. */
dc_weights *dc_bind_quantised(dc_binder *b, const char *module, const char *part, int n_stacked,
                              int n, int k, bool is_transposed);
float dc_bind_cache_scale(dc_binder *b, int layer, char which);

void dc_bind_roundings(dc_binder *b); /* roundings.c: after all weights. It remakes the graph */

/* bind_experts.c: for a routed matmul, the matrices of all experts, or their biases in turn. */
dc_weights dc_bind_experts(dc_binder *b, const dc_tap *tap, const char *block, int k);
dc_weights dc_bind_expert_biases(dc_binder *b, const dc_tap *tap, const char *block);

/* bind_delta.c: a delta net's matmul into the key's place of its cache, or the value's; its scan.
 */
dc_weights dc_bind_delta_inputs(dc_binder *b, const dc_tap *tap, const char *block, int k,
                                bool is_right);
void dc_bind_scan(dc_binder *b, dc_tap *tap, const char *block);

#endif
