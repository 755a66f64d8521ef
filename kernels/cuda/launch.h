/* launch.h: what the host and the kernels must agree on beyond ops.h: block shapes, and the
 * arguments of the kernels that are not an op of their own. Compiled as C and as CUDA.
 *
 * A matrix is [k][stride] on the GPU, with `stride` a multiple of DC_PANEL and zeros in the
 * padding. So neighbouring threads load neighbouring columns, 16 bytes each, and each keeps its own
 * chains; and cuBLAS can read it as a column-major n by k. */
#ifndef DC_CUDA_LAUNCH_H
#define DC_CUDA_LAUNCH_H

#include "kernels/ops.h"

enum {
    DC_FLAT_THREADS = 256, /* of the kernels that give each element a thread */
    DC_NORM_WARPS = 4,
    DC_ATTENTION_WARPS = 4,
    DC_TRANSPOSE_TILE = 32,

    DC_GEMV_LOAD = 16, /* bytes */
    DC_GEMV_ROWS = 4,  /* in one block of the wider GEMV */
    DC_GEMV_MAX_ROWS = 8,

    DC_SMALL_TILE_ROWS = 32,
    DC_SMALL_TILE_COLUMNS = 64,
    DC_SMALL_TILE_THREADS = 128,
    DC_LARGE_TILE = 128,
    DC_LARGE_TILE_THREADS = 256,

    DC_MMA_CHUNK = 8, /* 16-bit elements that move together */
};

/* Split-K: one kernel computes each segment's chains, and the next adds them in order. */
typedef struct {
    dc_matmul_args matmul;
    float *chains; /* [segment][row][n] */
    int n_segments;
} dc_split_args;

/* A matmul by experts. `order` lists its rows expert by expert, each padded with -1 to whole tiles.
 */
typedef struct {
    dc_matmul_args matmul;
    int *order;
} dc_grouped_args;

/* A matmul on tensor cores, whose tiles have the shapes of those on CUDA cores. */
typedef struct {
    dc_matmul_args matmul;
    void *x; /* matmul.x in the dtype: [x_rows][x_chunks * DC_MMA_CHUNK], padded with zeros */
    int x_rows, x_chunks;
    const int *order; /* as in dc_grouped_args, or NULL */
    float *chains;    /* as in dc_split_args, with a segment for each blockIdx.z; or NULL */
} dc_mma_args;

/* Columns [first, first + n) of `to`, from [n][to.k]. Columns from n up to `n_padded` are zeroed.
 */
typedef struct {
    dc_matrix to;
    const void *from;
    int first, n, n_padded;
} dc_transpose_args;

/* Between activations and the packed arrays of `dtype` that libraries take. Widening adds `bias`,
 * if there is one, to each row of `width`. */
typedef struct {
    float *wide;
    void *narrow;
    const float *bias;
    size_t n;
    int width;
    dc_dtype dtype;
} dc_cast_args;

/* Each is called NAME_kernel. Those of the second list exist once a dtype: NAME_fp32_kernel.
 * Tensor cores have no fp32, so theirs are listed one by one. */
/* clang-format off */
#define DC_EACH_PLAIN_KERNEL(X) \
    X(embed) X(norm) X(rope) X(kv_write) X(kv_read) X(activate) X(add) X(copy) X(ring_sum) X(top) \
    X(fingerprint) X(add_chains) X(transpose) X(narrow) X(widen) \
    X(select_experts) X(weigh_experts) X(first_use) X(combine) X(group_rows) \
    X(pack_x) X(mma_small_fp16) X(mma_small_bf16) X(mma_large_fp16) X(mma_large_bf16)
#define DC_EACH_TYPED_KERNEL(X) \
    X(gemv_1) X(gemv_4) X(gemm_small) X(gemm_large) X(gemm_grouped) X(attention)
/* clang-format on */

#endif
