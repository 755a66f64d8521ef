/* The op table: each op's kernel and grid. Nothing here waits for the GPU. */
#include "kernels/cuda/internal.h"

enum { STAGING_SIZE = 64 << 20, ENOUGH_BLOCKS = 256 };

typedef struct {
    size_t x, y, z;
} grid;

static void launch(dc_device *device, int kernel, grid blocks, int n_threads, const void *args)
{
    dc_gpu *gpu = (dc_gpu *)device;
    if (!blocks.x || !blocks.y || !blocks.z) return;
    if (blocks.x > INT32_MAX) dc_device_fail(device, "a tensor is too large for one launch");
    DC_CU(gpu, cuLaunchKernel, gpu->kernels[kernel], blocks.x, blocks.y, blocks.z, n_threads, 1, 1,
          0, gpu->stream, (void *[]){ (void *)args }, NULL);
}

static void launch_flat(dc_device *device, dc_kernel kernel, size_t n_elements, const void *args)
{
    launch(device, kernel, (grid){ DC_CEIL_DIV(n_elements, DC_FLAT_THREADS), 1, 1 },
           DC_FLAT_THREADS, args);
}

/* Columns go up as they are, a batch at a time, and the GPU turns them. */
static size_t cuda_load_matrix(dc_device *device, dc_matrix *out, const dc_weights *weights)
{
    size_t column_size = out->k * dc_dtype_size(out->dtype);
    out->stride = DC_ROUND_UP((size_t)out->n, DC_PANEL);
    out->data = dc_device_alloc(device, out->stride * column_size);
    if (!column_size) return 0;
    int batch = (int)DC_MIN(DC_CEIL_DIV(STAGING_SIZE, column_size), (size_t)out->n);
    char *columns = dc_resize(NULL, batch, column_size);
    void *staged = dc_buffer_reserve(device, &((dc_gpu *)device)->scratch, batch * column_size);
    for (int first = 0; first < out->n && !device->failed; first += batch) {
        int n = DC_MIN(batch, out->n - first);
        for (int j = 0; j < n; j++)
            dc_weights_column(columns + j * column_size, out->dtype, weights, first + j);
        dc_device_upload(device, staged, columns, n * column_size);
        dc_transpose_args args = { *out, staged, first, n,
                                   first + n == out->n ? (int)out->stride - first : n };
        launch(device, DC_KERNEL_transpose,
               (grid){ DC_CEIL_DIV(args.n_padded, DC_TRANSPOSE_TILE),
                       DC_CEIL_DIV(out->k, DC_TRANSPOSE_TILE), 1 },
               DC_FLAT_THREADS, &args);
    }
    free(columns);
    return out->stride * column_size;
}

static void launch_gemv(dc_device *device, const dc_matmul_args *a)
{
    size_t n_outputs = (size_t)a->rows * a->n,
           columns = (size_t)DC_WARP_LANES * DC_GEMV_LOAD / dc_dtype_size(a->w.dtype);
    dc_split_args split = { *a, .n_segments = DC_CEIL_DIV(a->w.k, a->segment) };
    split.chains = dc_buffer_reserve(device, &((dc_gpu *)device)->scratch,
                                     split.n_segments * n_outputs * sizeof(float));
    int block_rows = a->rows == 1 || a->experts ? 1 : DC_GEMV_ROWS;
    launch(device, (block_rows == 1 ? DC_KERNEL_gemv_1 : DC_KERNEL_gemv_4) + a->w.dtype,
           (grid){ DC_CEIL_DIV(a->n, columns), split.n_segments, DC_CEIL_DIV(a->rows, block_rows) },
           DC_WARP_LANES, &split);
    launch_flat(device, DC_KERNEL_add_chains, n_outputs, &split);
}

/* The most small tiles that the rows can fill. */
static size_t count_row_tiles(const dc_matmul_args *a)
{
    return a->experts ? DC_MIN(a->rows / DC_SMALL_TILE_ROWS + a->n_experts, a->rows)
                      : DC_CEIL_DIV(a->rows, DC_SMALL_TILE_ROWS);
}

static size_t order_size(const dc_matmul_args *a)
{
    return a->experts ? count_row_tiles(a) * DC_SMALL_TILE_ROWS * sizeof(int) : 0;
}

static void group_rows(dc_device *device, const dc_grouped_args *grouped)
{
    dc_device_fill(device, grouped->order, 0xff, order_size(&grouped->matmul));
    launch(device, DC_KERNEL_group_rows, (grid){ 1, 1, 1 }, grouped->matmul.n_experts, grouped);
}

static grid small_tiles(const dc_matmul_args *a)
{
    return (grid){ count_row_tiles(a), DC_CEIL_DIV(a->n, DC_SMALL_TILE_COLUMNS), 1 };
}

static grid large_tiles(const dc_matmul_args *a)
{
    return (grid){ DC_CEIL_DIV(a->rows, DC_LARGE_TILE), DC_CEIL_DIV(a->n, DC_LARGE_TILE), 1 };
}

static bool fills_large_tiles(const dc_matmul_args *a)
{
    return !a->experts && a->rows > 3 * DC_SMALL_TILE_ROWS && a->n > DC_SMALL_TILE_COLUMNS;
}

static void launch_grouped(dc_device *device, const dc_matmul_args *a)
{
    dc_grouped_args grouped = { *a, dc_buffer_reserve(device, &((dc_gpu *)device)->scratch,
                                                      order_size(a)) };
    group_rows(device, &grouped);
    launch(device, DC_KERNEL_gemm_grouped + a->w.dtype, small_tiles(a), DC_SMALL_TILE_THREADS,
           &grouped);
}

/* Tensor cores sum in a way of their own, so they take a single row too. Where few rows make too
 * few tiles to keep the memory busy, each segment gets blocks of its own. */
static void launch_mma(dc_device *device, const dc_matmul_args *a)
{
    bool is_large = fills_large_tiles(a), is_fp16 = a->w.dtype == DC_FP16;
    grid tiles = is_large ? large_tiles(a) : small_tiles(a);
    dc_split_args split = { *a, .n_segments = DC_CEIL_DIV(a->w.k, a->segment) };
    if (a->rows <= DC_SMALL_TILE_ROWS && tiles.x * tiles.y < ENOUGH_BLOCKS)
        tiles.z = DC_MAX(split.n_segments, 1);

    dc_mma_args mma = { *a, .x_rows = a->experts ? a->rows / a->fan : a->rows,
                        .x_chunks = DC_CEIL_DIV(a->w.k, DC_MMA_CHUNK) };
    size_t n_chunks = (size_t)mma.x_rows * mma.x_chunks, n_outputs = (size_t)a->rows * a->n;
    size_t order_at = n_chunks * DC_MMA_CHUNK * sizeof(uint16_t),
           chains_at = order_at + order_size(a),
           end = chains_at + (tiles.z > 1 ? tiles.z * n_outputs * sizeof(float) : 0);
    char *scratch = mma.x = dc_buffer_reserve(device, &((dc_gpu *)device)->scratch, end);
    if (!scratch) return;
    if (tiles.z > 1) mma.chains = split.chains = (float *)(scratch + chains_at);
    if (a->experts) {
        dc_grouped_args grouped = { *a, (int *)(scratch + order_at) };
        group_rows(device, &grouped);
        mma.order = grouped.order;
    }
    launch_flat(device, DC_KERNEL_pack_x, n_chunks, &mma);
    if (is_large)
        launch(device, is_fp16 ? DC_KERNEL_mma_large_fp16 : DC_KERNEL_mma_large_bf16, tiles,
               DC_LARGE_TILE_THREADS, &mma);
    else
        launch(device, is_fp16 ? DC_KERNEL_mma_small_fp16 : DC_KERNEL_mma_small_bf16, tiles,
               DC_SMALL_TILE_THREADS, &mma);
    if (mma.chains) launch_flat(device, DC_KERNEL_add_chains, n_outputs, &split);
}

static void cuda_matmul(dc_device *device, const dc_matmul_args *a)
{
    if (a->tensor_cores)
        launch_mma(device, a);
    else if (a->rows <= (a->experts ? 2 * a->n_experts : DC_GEMV_MAX_ROWS))
        launch_gemv(device, a);
    else if (a->experts)
        launch_grouped(device, a);
    else if (fills_large_tiles(a))
        launch(device, DC_KERNEL_gemm_large + a->w.dtype, large_tiles(a), DC_LARGE_TILE_THREADS, a);
    else
        launch(device, DC_KERNEL_gemm_small + a->w.dtype, small_tiles(a), DC_SMALL_TILE_THREADS, a);
}

static void cuda_attention(dc_device *device, const dc_attention_args *a)
{
    launch(device, DC_KERNEL_attention + a->kv.dtype, (grid){ a->rows, a->n_heads, 1 },
           DC_ATTENTION_WARPS * DC_WARP_LANES, a);
}

static void cuda_norm(dc_device *device, const dc_norm_args *a)
{
    launch(device, DC_KERNEL_norm, (grid){ DC_CEIL_DIV(a->rows, DC_NORM_WARPS), 1, 1 },
           DC_NORM_WARPS * DC_WARP_LANES, a);
}

static void cuda_top(dc_device *device, const dc_top_args *a)
{
    launch(device, DC_KERNEL_top, (grid){ a->rows, 1, 1 }, DC_TOP_LANES, a);
}

static void cuda_fingerprint(dc_device *device, const dc_fingerprint_args *a)
{
    launch(device, DC_KERNEL_fingerprint, (grid){ a->rows, 1, 1 },
           a->width > 1024 ? DC_FLAT_THREADS : DC_WARP_LANES, a);
}

#define FLAT_OP(name, n_elements)                                         \
    static void cuda_##name(dc_device *device, const dc_##name##_args *a) \
    {                                                                     \
        launch_flat(device, DC_KERNEL_##name, n_elements, a);             \
    }

/* clang-format off */
FLAT_OP(embed, (size_t)a->rows * a->table.k)
FLAT_OP(rope, (size_t)a->rows * a->n_heads * a->head_dim)
FLAT_OP(kv_write, (size_t)a->rows * a->kv.n_heads * a->kv.head_dim)
FLAT_OP(kv_read, (size_t)a->rows * a->kv.n_heads * a->kv.head_dim)
FLAT_OP(activate, a->n)
FLAT_OP(add, a->n)
FLAT_OP(copy, (size_t)a->rows * a->width)
FLAT_OP(ring_sum, a->n)
FLAT_OP(select_experts, a->rows)
FLAT_OP(weigh_experts, a->rows)
FLAT_OP(first_use, a->n_experts)
FLAT_OP(combine, (size_t)a->rows * a->width)
/* clang-format on */

#define SLOT(name) .name = cuda_##name,
const dc_ops dc_ops_cuda = { DC_EACH_OP(SLOT) SLOT(load_matrix) };

void dc_gpu_narrow(dc_gpu *gpu, void *narrow, const float *wide, size_t n, dc_dtype dtype)
{
    launch_flat(&gpu->device, DC_KERNEL_narrow, n,
                &(dc_cast_args){ (float *)wide, narrow, .n = n, .dtype = dtype });
}

void dc_gpu_widen(dc_gpu *gpu, dc_cast_args args)
{
    launch_flat(&gpu->device, DC_KERNEL_widen, args.n, &args);
}
