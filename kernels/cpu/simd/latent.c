/* The two linear ops of latent attention, a head at a time. */
#include "kernels/cpu/simd/simd.h"

#include <string.h>

enum { BLOCK_ROWS = 32 };

/* An item is one head of a block of rows. */
static void project_items(const void *context, size_t begin, size_t end)
{
    const dc_project_heads_args *a = context;
    size_t dim = dc_projected_dim(a), x_dim = a->n_rotary + a->k, n_heads = a->n_heads,
           n_blocks = DC_CEIL_DIV(a->rows, BLOCK_ROWS), n_kept = dim - a->n;
    for (size_t item = begin; item < end; item++) {
        size_t head = item / n_blocks, row = item % n_blocks * BLOCK_ROWS,
               rows = DC_MIN(BLOCK_ROWS, a->rows - row);
        float *out = a->out + (row * n_heads + head) * dim;
        const float *x = a->x + (row * n_heads + head) * x_dim;
        SIMD(extend_chains)
        (&(small_product){ .sums = out + n_kept,
                           .factors = x + a->n_rotary,
                           .terms = a->weights + head * a->k * a->n,
                           .sum_stride = n_heads * dim,
                           .term_stride = a->n,
                           .factor_strides = { n_heads * x_dim, 1 },
                           .rows = (int)rows,
                           .width = a->n,
                           .n = a->k,
                           .is_new = true });
        for (size_t i = 0; i < rows; i++) {
            memcpy(out + i * n_heads * dim, x + i * n_heads * x_dim, n_kept * sizeof *x);
            round_all(out + i * n_heads * dim, dim, a->dtype);
        }
    }
}

void SIMD(project_heads)(dc_device *device, const dc_project_heads_args *a)
{
    DC_CPU_DEFER(device, project_items, a, (size_t)a->n_heads * DC_CEIL_DIV(a->rows, BLOCK_ROWS),
                 (size_t)DC_MIN(a->rows, BLOCK_ROWS) * a->k * a->n);
}

/* One head of one page. `cached` is the page's keys in fp32, [element][position]. */
static void expand_head(const dc_expand_latents_args *a, const float *cached, int page, int head)
{
    dc_latent_shape s = a->shape;
    size_t dim = a->out.head_dim, n_rotary = (size_t)s.rope_dim * DC_PAGE,
           at = dc_kv_page_at(&a->out, page, head);
    float keys[DC_MAX_HEAD_DIM * DC_PAGE], values[DC_PAGE * DC_MAX_HEAD_DIM];
    memcpy(keys, cached, n_rotary * sizeof *keys);
    memset(values, 0, DC_PAGE * dim * sizeof *values);
    SIMD(extend_chains)
    (&(small_product){ .sums = keys + n_rotary,
                       .factors = a->key_weights + (size_t)head * s.own_dim * s.rank,
                       .terms = cached + n_rotary,
                       .sum_stride = DC_PAGE,
                       .term_stride = DC_PAGE,
                       .factor_strides = { s.rank, 1 },
                       .rows = s.own_dim,
                       .width = DC_PAGE,
                       .n = s.rank,
                       .is_new = true });
    SIMD(extend_chains)
    (&(small_product){ .sums = values,
                       .factors = cached + n_rotary,
                       .terms = a->value_weights + (size_t)head * s.rank * s.value_dim,
                       .sum_stride = dim,
                       .term_stride = s.value_dim,
                       .factor_strides = { 1, DC_PAGE },
                       .rows = DC_PAGE,
                       .width = s.value_dim,
                       .n = s.rank });
    for (size_t i = 0; i < DC_PAGE * dim; i++) {
        dc_store(a->out.keys, at + i, keys[i], a->out.dtype);
        dc_store(a->out.values, at + i, values[i], a->out.dtype);
    }
}

/* An item is one head of one page. */
static void expand_items(const void *context, size_t begin, size_t end)
{
    const dc_expand_latents_args *a = context;
    float cached[DC_MAX_LATENT_DIM * DC_PAGE];
    for (size_t item = begin; item < end; item++) {
        int page = (int)(item / a->out.n_heads), head = (int)(item % a->out.n_heads);
        size_t at = dc_kv_page_at(&a->latents, a->pages[page], 0);
        for (int i = 0; (item == begin || head == 0) && i < a->latents.head_dim * DC_PAGE; i += VEC)
            vec_store(cached + i, vec_load_as(a->latents.keys, at + i, a->latents.dtype));
        expand_head(a, cached, page, head);
        if (head == 0) a->out_pages[page] = page;
    }
}

void SIMD(expand_latents)(dc_device *device, const dc_expand_latents_args *a)
{
    DC_CPU_DEFER(device, expand_items, a, (size_t)a->n_pages * a->out.n_heads,
                 (size_t)a->shape.rank * (a->shape.own_dim + a->shape.value_dim));
}
