/* launch.h: what the host and the kernels must agree on beyond ops.h: block shapes, and the
 * arguments of the kernels that are not an op of their own. Compiled as C and as CUDA.
 *
 * A plain matrix is [k][stride] on the GPU, with `stride` a multiple of DC_PANEL and zeros in the
 * padding. So neighbouring threads load neighbouring columns, 16 bytes each, and each keeps its own
 * chains; and cuBLAS can read it as a column-major n by k. */
#ifndef DC_CUDA_LAUNCH_H
#define DC_CUDA_LAUNCH_H

#include "kernels/ops.h"

enum {
    DC_FLAT_THREADS = 256,     /* of the kernels that give each element a thread */
    DC_MAX_CALLS = 3,          /* that share a launch */
    DC_NORM_THREADS = 512,     /* at most */
    DC_NORM_CHUNK = 8192,      /* elements of a row that shared memory holds at a time */
    DC_DECODE_QUERIES = 4,     /* of one row, which share a block */
    DC_ATTENTION_WARPS = 4,    /* of a tile */
    DC_MMA_QUERIES = 64,       /* in a tile on tensor cores */
    DC_ATTENTION_QUERIES = 32, /* in a tile */
    DC_ATTENTION_DIMS = 128,   /* of their outputs, in a tile */
    DC_TRANSPOSE_TILE = 32,

    DC_GEMV_STRIP = 64, /* bytes of columns in a block */
    DC_GEMV_WARPS = 8,  /* at most; each has two segments at a time */
    DC_GEMV_STAGES = 4,
    DC_GEMV_ROWS = 4, /* in one block of the wider GEMV */
    DC_GEMV_MAX_ROWS = 32,
    DC_PACKED_SEGMENTS = 16, /* at most, that a block takes at a time */
    DC_PACKED_MAX_ROWS = 16,

    DC_SMALL_TILE_ROWS = 32,
    DC_SMALL_TILE_COLUMNS = 64,
    DC_SMALL_TILE_THREADS = 128,
    DC_LARGE_TILE = 128,
    DC_LARGE_TILE_THREADS = 256,

    DC_MMA_CHUNK = 8,             /* 16-bit elements that move together */
    DC_MMA_SMALL_RING = 48 << 10, /* bytes of shared memory */
    DC_MMA_LARGE_RING = 96 << 10, /* compute capability 8.6 and 8.9 allow 99 KiB */
};

/* What a kernel does with its result besides storing it, in place of a second kernel that would
 * read it again. It follows the arguments of each call of such a kernel. */
typedef struct {
    dc_row_sums *sums; /* or NULL. As in dc_fingerprint_args, for rows of `width` */
    const uint64_t *keys;
    void *narrow; /* or NULL. Gets the result again, packed in `dtype` */
    int width;
    dc_dtype dtype;
} dc_epilogue;

/* Split-K: a block computes one segment of a tile. The last of a tile's blocks to finish adds all
 * its segments, in ascending order. */
typedef struct {
    float *chains;      /* [segment][row][stride] */
    unsigned *arrivals; /* [tile][DC_MAX_CALLS]: blocks that have finished; 0 between launches */
    int n_segments, stride;
} dc_split;

/* Bytes of shared memory for a warp of the GEMV: a ring of 16 k of its weights and its rows. */
#define DC_GEMV_RING(rows) (DC_GEMV_STAGES * 2 * 16 * (DC_GEMV_STRIP + 4 * (rows)))

/* A matmul by experts. `order` lists its rows expert by expert, each padded with -1 to whole tiles.
 */
typedef struct {
    dc_matmul_args matmul;
    int *order;
} dc_grouped_args;

/* A matmul on tensor cores, whose tiles have the shapes of those on CUDA cores. */
typedef struct {
    dc_matmul_args matmul;
    dc_split split; /* a segment for each blockIdx.z; without `chains`, a block takes all of K */
    void *x; /* matmul.x in the dtype: [x_rows][x_chunks * DC_MMA_CHUNK], padded with zeros */
    int x_rows, x_chunks;
    const int *order; /* as in dc_grouped_args, or NULL */
} dc_mma_args;

/* With `parts`, a block computes one segment of some queries of one row, and the last of them to
 * finish merges all. */
typedef struct {
    dc_attention_args attention;
    float *parts;       /* [query][n_parts][head_dim outputs, then a dc_softmax]; or NULL */
    unsigned *arrivals; /* for each x and y of the grid, as in dc_split */
    int n_parts;        /* at least the segments that any row sees */
} dc_split_attention_args;

typedef struct {
    dc_scan_args scan;
    float *chunks; /* dc_scan_chunk_size floats for each block, if the scan is `in_chunks` */
} dc_scan_launch_args;

/* Bytes of shared memory for a tile's queries, with rows an odd number of chunks apart, and for a
 * segment's keys and values. `dim` is head_dim, rounded up to 16. */
#define DC_MMA_QUERY_PITCH(dim) (2 * ((dim) + DC_MMA_CHUNK))
#define DC_MMA_ATTENTION_SIZE(dim)              \
    (DC_MMA_QUERIES * DC_MMA_QUERY_PITCH(dim) + \
     2 * DC_MAX_MMA_KEY_SEGMENT * ((dim) + DC_ATTENTION_DIMS))

/* Columns [first, first + n) of `to`, from [n][to.k]. Columns from n up to `n_padded` are zeroed.
 */
typedef struct {
    dc_matrix to;
    const void *from;
    int first, n, n_padded;
} dc_transpose_args;

/* All of `to`, from the columns of a packed matrix from `first` on. */
typedef struct {
    dc_matrix to, from;
    int first;
} dc_unpack_args;

/* Between activations and the packed arrays of `dtype` that libraries take. */
typedef struct {
    float *wide;
    void *narrow;
    size_t n;
    dc_dtype dtype;
} dc_cast_args;

/* Each is called NAME_kernel. Those of the second list exist once a dtype: NAME_fp32_kernel.
 * Tensor cores have no fp32, so theirs are listed one by one. */
/* clang-format off */
#define DC_EACH_PLAIN_KERNEL(X) \
    X(embed) X(norm) X(rope) X(kv_write) X(kv_read) X(activate) X(add) X(copy) X(ring_sum) X(top) \
    X(fingerprint) X(transpose) X(narrow) X(widen) X(unpack) X(packed_gemv_1) X(packed_gemv_4) \
    X(attention_latent) X(project_heads) X(expand_latents) \
    X(scan) X(score_experts) X(score_groups) \
    X(select_experts) X(weigh_experts) X(add_bias) X(first_use) X(combine) X(group_rows) \
    X(find_scales) X(quantize) \
    X(pack_x) X(mma_small_fp16) X(mma_small_bf16) X(mma_large_fp16) X(mma_large_bf16) \
    X(attention_mma_fp16) X(attention_mma_bf16)
#define DC_EACH_TYPED_KERNEL(X) \
    X(gemv_1) X(gemv_4) X(gemm_small) X(gemm_large) X(gemm_grouped) X(attention) \
    X(attention_tiled)
/* clang-format on */

#endif
