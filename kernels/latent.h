/* latent.h: latent attention, as three calls of the op table. Its two forms are equal in exact
 * arithmetic.
 *
 * Absorbed: each query is multiplied by its head's key weights, all heads attend to the cached
 * latents as one wide KV head, and each result is multiplied by its head's value weights. The two
 * tensors in between are rounded to the plan's `partial` type.
 *
 * Expanded: the keys and values of the step's sequences are made from their latents, rounded to the
 * dtype, and plain attention reads those. That is less work where a sequence has many rows. */
#ifndef DC_LATENT_H
#define DC_LATENT_H

#include "kernels/device.h"

typedef struct {
    float *out;     /* [rows, n_heads, value_dim] */
    const float *q; /* [rows, n_heads, rope_dim + own_dim] */
    dc_kv latents;  /* its keys and its values are the same */
    dc_paging paging;
    int n_pages; /* in paging.pages */
    int rows, n_heads;
    const float *key_weights, *value_weights; /* as in dc_expand_latents_args */
    dc_latent_shape shape;
    float scale;
    int n_sequences, max_keys; /* as in dc_attention_args */
} dc_latent_args;

void dc_latent_attention(dc_device *device, const dc_latent_args *args, const dc_plan *plan,
                         dc_buffer *scratch);

/* Lays out one head's weights as the ops take them. `columns` is [own_dim + value_dim][rank], as a
 * checkpoint has it. */
void dc_latent_lay_out(float *key_weights, float *value_weights, const float *columns,
                       dc_latent_shape shape);

#endif
