/* The ops that give each element a thread. Launch <<<enough blocks, DC_FLAT_THREADS>>>. */
#include "kernels/cuda/device/epilogue.cuh"
#include "kernels/packed.h"
#include "kernels/quantize.h"

DC_INLINE float weight_at(const dc_matrix &w, int column, size_t k)
{
    if (w.is_packed) return dc_packed_weight(&w, column, k);
    return dc_load(w.data, k * w.stride + column, w.dtype);
}

KERNEL(embed, call<dc_embed_args>, DC_FLAT_THREADS)
{
    write_elements(a, (size_t)a.rows * a.table.k, [&](size_t i) {
        size_t row = i / a.table.k, k = i % a.table.k;
        float x = weight_at(a.table, a.tokens[row], k);
        if (a.scale != 0) x *= a.scale;
        if (a.learned.data) x += weight_at(a.learned, a.positions[row], k);
        return dc_round(x, a.table.dtype);
    });
}

KERNEL(rope, calls<dc_rope_args>, DC_FLAT_THREADS)
{
    const call<dc_rope_args> &c = a.at[blockIdx.z];
    write_elements(c, (size_t)c.rows * c.n_heads * c.head_dim, [&](size_t i) {
        size_t row = i / c.head_dim / c.n_heads;
        int d = i % c.head_dim, n = c.n_pairs;
        if (d >= 2 * n) return c.x[i];
        const float *cosine = c.angles + (size_t)c.positions[row] * 2 * n + (d < n ? d : d - n);
        return dc_round(dc_rotate(c.x[i], d < n ? -c.x[i + n] : c.x[i - n], cosine[0], cosine[n]),
                        c.dtype);
    });
}

KERNEL(activate, call<dc_activate_args>, DC_FLAT_THREADS)
{
    write_elements(a, a.n, [&](size_t i) { return dc_round(dc_activated(&a, i), a.dtype); });
}

KERNEL(add, call<dc_add_args>, DC_FLAT_THREADS)
{
    write_elements(a, a.n, [&](size_t i) { return dc_round(a.a[i] + a.b[i], a.dtype); });
}

/* This one has a warp to each element. */
KERNEL(find_scales, dc_find_scales_args, DC_FLAT_THREADS)
{
    size_t i = flat_index() / WARP;
    if (i >= (size_t)a.rows * dc_n_scales(&a.rounding, a.width)) return;
    float peak = warp_max(dc_find_peak(&a, i, lane_id(), WARP));
    if (lane_id() == 0) a.out[i] = dc_scale_for(peak, &a.rounding);
}

KERNEL(quantize, call<dc_quantize_args>, DC_FLAT_THREADS)
{
    write_elements(a, (size_t)a.rows * a.width, [&](size_t i) {
        return dc_quantized(a.x[i], dc_quantize_scale(&a, i / a.width, i % a.width),
                            a.rounding.levels, a.dtype);
    });
}

KERNEL(copy, dc_copy_args, DC_FLAT_THREADS)
{
    size_t row = flat_index() / a.width, column = flat_index() % a.width;
    if (row >= a.rows) return;
    size_t from = a.pick ? a.pick[row] : row;
    a.out[row * a.out_stride + column] = a.x[from * a.x_stride + column];
}

KERNEL(ring_sum, dc_ring_sum_args, DC_FLAT_THREADS)
{
    size_t i = flat_index();
    if (i >= a.n) return;
    int start = i / DC_CEIL_DIV(a.n, a.n_ranks) + 1;
    float sum = a.parts[start % a.n_ranks][i];
    for (int hop = 1; hop < a.n_ranks; hop++)
        sum = dc_round(sum + a.parts[(start + hop) % a.n_ranks][i], a.dtype);
    a.out[i] = sum;
}

KERNEL(narrow, dc_cast_args, DC_FLAT_THREADS)
{
    size_t i = flat_index();
    if (i < a.n) dc_store(a.narrow, i, a.wide[i], a.dtype);
}

KERNEL(widen, dc_cast_args, DC_FLAT_THREADS)
{
    size_t i = flat_index();
    if (i < a.n) a.wide[i] = dc_round(dc_load(a.narrow, i, a.dtype), a.dtype);
}
