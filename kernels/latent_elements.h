/* latent_elements.h: the two linear ops of latent attention, an element at a time, for the
 * reference and for a GPU's threads. Compiled as C and as CUDA. */
#ifndef DC_LATENT_ELEMENTS_H
#define DC_LATENT_ELEMENTS_H

#include "kernels/ops.h"

DC_INLINE size_t dc_n_projected(const dc_project_heads_args *a)
{
    return (size_t)a->rows * a->n_heads * dc_projected_dim(a);
}

DC_INLINE void dc_project_element(const dc_project_heads_args *a, size_t i)
{
    int dim = dc_projected_dim(a), d = (int)(i % dim), column = d - (dim - a->n);
    const float *x = a->x + i / dim * (a->n_rotary + a->k),
                *weights = a->weights + i / dim % a->n_heads * a->k * a->n;
    float result = column < 0 ? x[d] : 0.0f;
    for (int t = 0; column >= 0 && t < a->k; t++)
        result = fmaf(x[a->n_rotary + t], weights[t * a->n + column], result);
    a->out[i] = dc_round(result, a->dtype);
}

/* An element is one of a key, with the same one of its value. */
DC_INLINE size_t dc_n_expanded(const dc_expand_latents_args *a)
{
    return dc_kv_page_at(&a->out, a->n_pages, 0);
}

DC_INLINE float dc_cached_latent(const dc_expand_latents_args *a, int slot, int d)
{
    return dc_load(a->latents.values, dc_kv_value_at(&a->latents, slot, 0, d), a->latents.dtype);
}

DC_INLINE float dc_expand_chain(const dc_expand_latents_args *a, int slot, const float *weights,
                                size_t stride)
{
    float chain = 0.0f;
    for (int r = 0; r < a->shape.rank; r++)
        chain = fmaf(dc_cached_latent(a, slot, a->shape.rope_dim + r), weights[r * stride], chain);
    return chain;
}

DC_INLINE void dc_expand_element(const dc_expand_latents_args *a, size_t i)
{
    dc_latent_shape s = a->shape;
    int d = (int)(i % a->out.head_dim), slot = (int)(i / a->out.head_dim / a->out.n_heads);
    size_t head = i / a->out.head_dim % a->out.n_heads;
    int from = a->pages[slot / DC_PAGE] * DC_PAGE + slot % DC_PAGE;
    float key =
        d < s.rope_dim
            ? dc_cached_latent(a, from, d)
            : dc_expand_chain(a, from,
                              a->key_weights + (head * s.own_dim + d - s.rope_dim) * s.rank, 1);
    float value = d < s.value_dim
                      ? dc_expand_chain(a, from, a->value_weights + head * s.rank * s.value_dim + d,
                                        s.value_dim)
                      : 0.0f;
    dc_store(a->out.keys, dc_kv_key_at(&a->out, slot, (int)head, d), key, a->out.dtype);
    dc_store(a->out.values, dc_kv_value_at(&a->out, slot, (int)head, d), value, a->out.dtype);
    if (i < (size_t)a->n_pages) a->out_pages[i] = (int)i;
}

#endif
