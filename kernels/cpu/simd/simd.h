/* simd.h: the vector kernels of one instruction set, and the layout of their matrices. */
#ifndef DC_SIMD_H
#define DC_SIMD_H

#include "kernels/cpu/internal.h"
#include "kernels/cpu/simd/vec.h"

#define SIMD_JOIN(name, isa) dc_##name##_##isa
#define SIMD_EXPAND(name, isa) SIMD_JOIN(name, isa)
#define SIMD(name) SIMD_EXPAND(name, DC_ISA) /* SIMD(norm) is dc_norm_avx2, and so on */

#define SIMD_DECLARE(name) void SIMD(name)(dc_device * device, const dc_##name##_args *a);
DC_EACH_OP(SIMD_DECLARE)
size_t SIMD(load_matrix)(dc_device *device, dc_matrix *out, const dc_weights *weights);
void SIMD(mma)(dc_device *device, const dc_matmul_args *a); /* on tensor cores, without experts */

/* One instruction of tensor cores on a row: sums[j] += x[k] * w[k][j], for DC_PANEL of j and of k.
 */
void SIMD(mma_step)(float *sums, const float *x, const float (*w)[DC_PANEL], dc_dtype dtype,
                    dc_tensor_cores family);

/* A small product of matrices in fp32: sums[i][j] goes on as a chain over t < n of
 * factors[i][t] * terms[t][j]. Strides are in elements. */
typedef struct {
    float *sums;
    const float *factors, *terms;
    size_t sum_stride, term_stride;
    size_t factor_strides[2]; /* by i, and by t */
    int rows, width, n;
    bool is_new; /* the chains start from +0 instead */
} small_product;

void SIMD(extend_chains)(const small_product *product);

/* packed.c. `column` starts a panel. The first gives each column's chain over [begin, end) of one
 * row, for a matrix that is_all_runs; `out` is aligned, and has room for four panels. The last
 * gives those panels as a plain matrix, in room that the second has made and the caller frees. */
void SIMD(packed_chains)(float *out, const dc_matrix *w, int column, int n_panels, const float *x,
                         int begin, int end);
void *SIMD(room_to_unpack)(const dc_matrix *w, int n_panels);
dc_matrix SIMD(unpack)(void *room, const dc_matrix *w, int column, int n_panels);

DC_INLINE bool is_all_runs(const dc_matrix *w)
{
    return dc_packed_of(w)->has_runs && w->k % DC_PACKED_RUN == 0;
}

/* A plain matrix is a row of panels, `stride` elements apart, each with DC_PANEL columns and padded
 * with zeros. A panel is [k][column], so one load serves sixteen outputs. In bf16 it is [k /
 * 2][column] of 32-bit pairs, with the even k in the high half. */
DC_INLINE size_t panel_index(const dc_matrix *w, int column, int k)
{
    size_t panel = (size_t)(column / DC_PANEL) * w->stride, lane = column % DC_PANEL;
    if (w->dtype != DC_BF16) return panel + (size_t)k * DC_PANEL + lane;
    return panel + (size_t)(k / 2) * 2 * DC_PANEL + 2 * lane + (k % 2 == 0);
}

DC_INLINE float weight_at(const dc_matrix *w, int column, int k)
{
    return w->is_packed ? dc_packed_weight(w, column, k)
                        : dc_load(w->data, panel_index(w, column, k), w->dtype);
}

typedef struct {
    _Atomic bool has_tiny; /* some weight is_tiny_bf16 */
} matrix_notes;

/* Not zero, but below 2^-56. */
DC_INLINE bool is_tiny_bf16(uint32_t bits)
{
    return (bits & 0x7fff) - 1 < ((127 - 56) << 7) - 1;
}

/* What a matmul does with n outputs of a row: after each segment, and after the last. */
DC_INLINE void add_segment(float *total, float *sums, int n, dc_dtype partial)
{
    if (partial != DC_FP32) round_all(sums, n, partial);
    for (int j = 0; j < n; j++)
        total[j] += sums[j];
    if (partial != DC_FP32) round_all(total, n, partial);
}

DC_INLINE void finish_row(float *out, const float *total, const float *bias, int n, dc_dtype dtype)
{
    for (int j = 0; j < n; j++)
        out[j] = bias ? total[j] + bias[j] : total[j];
    round_all(out, n, dtype);
}

#endif
