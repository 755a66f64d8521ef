/* The op table: each op's kernel and grid. Nothing here waits for the GPU. */
#include "kernels/cuda/internal.h"
#include "kernels/latent_elements.h"
#include "kernels/quantize.h"
#include "kernels/scan_chunk.h"

enum { STAGING_SIZE = 64 << 20, SCRATCH_ALIGNMENT = 256, ENOUGH_BLOCKS = 256 };
enum { TILED_ROWS = 4 }; /* a sequence, on average */

/* `product` is as in dc_queue_add, and the rest is a dc_launch_shape. */
#define LAUNCH(device, args, product, ...)                                                   \
    dc_queue_add((dc_gpu *)(device), (dc_launch_shape){ __VA_ARGS__ }, args, sizeof *(args), \
                 product)
#define LAUNCH_FLAT(device, args, product, kernel, n_elements)                                \
    LAUNCH(device, args, product, kernel, { DC_CEIL_DIV(n_elements, DC_FLAT_THREADS), 1, 1 }, \
           DC_FLAT_THREADS)

static void *reserve_scratch(dc_device *device, size_t size)
{
    dc_gpu *gpu = (dc_gpu *)device;
    size_t at = gpu->scratch_used;
    char *scratch = dc_buffer_reserve(device, &gpu->scratch, at + size);
    if (device->is_forked) gpu->scratch_used = at + DC_ROUND_UP(size, SCRATCH_ALIGNMENT);
    return scratch ? scratch + at : NULL;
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
        LAUNCH(device, &args, NULL, DC_KERNEL_transpose,
               { DC_CEIL_DIV(args.n_padded, DC_TRANSPOSE_TILE),
                 DC_CEIL_DIV(out->k, DC_TRANSPOSE_TILE), 1 },
               DC_FLAT_THREADS);
    }
    free(columns);
    return out->stride * column_size;
}

void dc_gpu_pack(dc_device *device, void *to, const dc_packed *plan, const dc_weights *weights)
{
    dc_packer packer = { dc_resize(NULL, plan->size, 1), weights };
    dc_packer_begin(&packer, plan);
    dc_packer_fill(&packer, 0, DC_CEIL_DIV(weights->n, DC_PANEL));
    dc_device_upload(device, to, packer.to, plan->size);
    free(packer.to);
}

void dc_gpu_unpack(dc_gpu *gpu, dc_matmul_args *a)
{
    int n = dc_expert_first_column(a, a->experts ? a->n_experts : 1) - a->first;
    dc_unpack_args args = { { .stride = n, n, a->w.k, a->w.dtype }, a->w, a->first };
    args.to.data = dc_buffer_reserve(&gpu->device, &gpu->unpacked,
                                     args.to.stride * a->w.k * dc_dtype_size(a->w.dtype));
    LAUNCH_FLAT(gpu, &args, NULL, DC_KERNEL_unpack,
                args.to.stride * DC_CEIL_DIV(a->w.k, DC_PACKED_RUN));
    a->w = args.to;
    a->first = 0;
}

static dc_product product_of(const dc_matmul_args *a, bool shares_launch)
{
    return (dc_product){ a->out, (size_t)a->rows * a->n, a->n, .is_matmul = true,
                         .shares_launch = shares_launch };
}

static unsigned *reserve_arrivals(dc_device *device, size_t n)
{
    dc_buffer *arrivals = &((dc_gpu *)device)->arrivals;
    size_t known = arrivals->size;
    dc_buffer_reserve(device, arrivals, n * sizeof(unsigned));
    if (arrivals->size > known) dc_device_fill(device, arrivals->memory, 0, arrivals->size);
    return arrivals->memory;
}

/* All but its `chains`. An empty K is one empty segment. */
static dc_split split_of(dc_device *device, const dc_matmul_args *a, size_t n_tiles)
{
    return (dc_split){ .arrivals = reserve_arrivals(device, n_tiles * DC_MAX_CALLS),
                       .n_segments = DC_MAX(DC_CEIL_DIV(a->w.k, a->segment), 1),
                       .stride = DC_ROUND_UP(a->n, DC_PANEL) };
}

static size_t chains_size(const dc_matmul_args *a, dc_split split)
{
    return sizeof(float) * split.n_segments * a->rows * split.stride;
}

/* As few warps as take the segments in the fewest rounds. */
static void launch_gemv(dc_device *device, const dc_matmul_args *a)
{
    int block_rows = a->rows == 1 || a->experts ? 1 : DC_GEMV_ROWS;
    int n_pairs = DC_MAX(DC_CEIL_DIV(a->w.k, 2 * a->segment), 1),
        n_warps = DC_CEIL_DIV(n_pairs, DC_CEIL_DIV(n_pairs, DC_GEMV_WARPS));
    dc_product product = product_of(a, true);
    LAUNCH(device, a, &product,
           (block_rows == 1 ? DC_KERNEL_gemv_1 : DC_KERNEL_gemv_4) + a->w.dtype,
           { DC_CEIL_DIV(a->rows, block_rows),
             DC_CEIL_DIV(a->n * dc_dtype_size(a->w.dtype), DC_GEMV_STRIP), 1 },
           n_warps * DC_WARP_LANES, n_warps * DC_GEMV_RING(block_rows));
}

static void launch_packed_gemv(dc_device *device, const dc_matmul_args *a)
{
    int block_rows = a->rows == 1 || a->experts ? 1 : DC_GEMV_ROWS,
        n_segments =
            DC_MAX(DC_MIN(DC_CEIL_DIV(a->w.k, a->segment), DC_PACKED_SEGMENTS), block_rows);
    dc_product product = product_of(a, true);
    LAUNCH(device, a, &product, block_rows == 1 ? DC_KERNEL_packed_gemv_1 : DC_KERNEL_packed_gemv_4,
           { DC_CEIL_DIV(a->rows, block_rows), DC_CEIL_DIV(a->n, DC_PANEL), 1 },
           DC_ROUND_UP(n_segments * DC_PANEL, DC_WARP_LANES));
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
    LAUNCH(device, grouped, NULL, DC_KERNEL_group_rows, { 1, 1, 1 }, grouped->matmul.n_experts);
}

static dc_grid small_tiles(const dc_matmul_args *a)
{
    return (dc_grid){ count_row_tiles(a), DC_CEIL_DIV(a->n, DC_SMALL_TILE_COLUMNS), 1 };
}

static dc_grid large_tiles(const dc_matmul_args *a)
{
    return (dc_grid){ DC_CEIL_DIV(a->rows, DC_LARGE_TILE), DC_CEIL_DIV(a->n, DC_LARGE_TILE), 1 };
}

static bool fills_large_tiles(const dc_matmul_args *a)
{
    return !a->experts && a->rows > 3 * DC_SMALL_TILE_ROWS && a->n > DC_SMALL_TILE_COLUMNS;
}

static void launch_grouped(dc_device *device, const dc_matmul_args *a)
{
    dc_grouped_args grouped = { *a, reserve_scratch(device, order_size(a)) };
    group_rows(device, &grouped);
    dc_product product = product_of(a, false);
    LAUNCH(device, &grouped, &product, DC_KERNEL_gemm_grouped + a->w.dtype, small_tiles(a),
           DC_SMALL_TILE_THREADS);
}

static void launch_gemm(dc_device *device, const dc_matmul_args *a)
{
    bool is_large = fills_large_tiles(a);
    dc_product product = product_of(a, !is_large);
    if (is_large)
        LAUNCH(device, a, &product, DC_KERNEL_gemm_large + a->w.dtype, large_tiles(a),
               DC_LARGE_TILE_THREADS);
    else
        LAUNCH(device, a, &product, DC_KERNEL_gemm_small + a->w.dtype, small_tiles(a),
               DC_SMALL_TILE_THREADS);
}

/* Tensor cores sum in a way of their own, so they take a single row too. Where few rows make too
 * few tiles to keep the memory busy, each segment gets blocks of its own. A narrow copy of x serves
 * as it is if its rows are whole chunks. */
static void launch_mma(dc_device *device, const dc_matmul_args *a)
{
    bool is_large = fills_large_tiles(a), is_fp16 = a->w.dtype == DC_FP16,
         packs = !a->narrow_x || a->w.k % DC_MMA_CHUNK;
    dc_grid tiles = is_large ? large_tiles(a) : small_tiles(a);
    bool splits =
        a->rows <= DC_SMALL_TILE_ROWS && tiles.x * tiles.y < ENOUGH_BLOCKS && a->w.k > a->segment;
    dc_mma_args mma = { *a,
                        splits ? split_of(device, a, tiles.x * tiles.y)
                               : (dc_split){ .n_segments = 1 },
                        .x_rows = a->experts ? a->rows / a->fan : a->rows,
                        .x_chunks = DC_CEIL_DIV(a->w.k, DC_MMA_CHUNK) };
    tiles.z = mma.split.n_segments;
    size_t n_chunks = packs ? (size_t)mma.x_rows * mma.x_chunks : 0;
    size_t order_at = n_chunks * DC_MMA_CHUNK * sizeof(uint16_t),
           chains_at = order_at + order_size(a);
    char *scratch = reserve_scratch(device, chains_at + chains_size(a, mma.split));
    if (!scratch) return;
    mma.x = packs ? scratch : (void *)a->narrow_x;
    if (splits) mma.split.chains = (float *)(scratch + chains_at);
    if (a->experts) {
        dc_grouped_args grouped = { *a, (int *)(scratch + order_at) };
        group_rows(device, &grouped);
        mma.order = grouped.order;
    }
    LAUNCH_FLAT(device, &mma, NULL, DC_KERNEL_pack_x, n_chunks);
    dc_product product = product_of(a, !is_large && !a->experts);
    if (is_large)
        LAUNCH(device, &mma, &product,
               is_fp16 ? DC_KERNEL_mma_large_fp16 : DC_KERNEL_mma_large_bf16, tiles,
               DC_LARGE_TILE_THREADS, DC_MMA_LARGE_RING);
    else
        LAUNCH(device, &mma, &product,
               is_fp16 ? DC_KERNEL_mma_small_fp16 : DC_KERNEL_mma_small_bf16, tiles,
               DC_SMALL_TILE_THREADS, DC_MMA_SMALL_RING);
}

static void launch_plain(dc_device *device, const dc_matmul_args *a)
{
    if (a->tensor_cores)
        launch_mma(device, a);
    else if (a->rows <= (a->experts ? 2 * a->n_experts : DC_GEMV_MAX_ROWS))
        launch_gemv(device, a);
    else if (a->experts)
        launch_grouped(device, a);
    else
        launch_gemm(device, a);
}

static void cuda_matmul(dc_device *device, const dc_matmul_args *a)
{
    if (a->w.is_packed && !a->tensor_cores &&
        a->rows <= (a->experts ? 4 * a->n_experts : DC_PACKED_MAX_ROWS)) {
        launch_packed_gemv(device, a);
        return;
    }
    dc_matmul_args plain = *a;
    if (a->w.is_packed) dc_gpu_unpack((dc_gpu *)device, &plain);
    launch_plain(device, &plain);
}

static dc_split_attention_args split_attention(dc_device *device, const dc_attention_args *a,
                                               unsigned *arrivals)
{
    int n_parts = DC_CEIL_DIV(a->max_keys, a->segment);
    if (a->window) n_parts = DC_MIN(n_parts, DC_CEIL_DIV(a->window, a->segment) + 1);
    size_t size = sizeof(float) * a->rows * a->n_heads * n_parts * (a->kv.head_dim + 2);
    return (dc_split_attention_args){ *a, reserve_scratch(device, size), arrivals, n_parts };
}

/* Tiles pay where a sequence has several rows, which then share its keys and values. Otherwise each
 * segment gets blocks of its own. */
static void cuda_attention(dc_device *device, const dc_attention_args *a)
{
    if (a->is_unrounded || a->kv.head_dim > DC_MAX_HEAD_DIM) {
        LAUNCH(device, a, NULL, DC_KERNEL_attention_latent, { a->rows, a->n_heads, 1 },
               DC_MAX_KEY_SEGMENT);
        return;
    }
    int dim = a->kv.head_dim, n_threads = DC_ATTENTION_WARPS * DC_WARP_LANES;
    bool by_tiles = a->rows >= TILED_ROWS * DC_MAX(a->n_sequences, 1) ||
                    (a->tensor_cores && a->group > DC_MMA_QUERIES);
    size_t n_queries = (size_t)a->rows * a->group; /* of a KV head */
    dc_grid blocks = { a->rows, a->n_heads ? DC_CEIL_DIV(a->n_heads + a->skew, a->group) : 0,
                       DC_CEIL_DIV(dim, DC_ATTENTION_DIMS) };
    dc_product product = { a->out, (size_t)a->rows * a->n_heads * dim, dim };
    /* Also in a prefill, so that no allocation cuts the graph of the decode step after it. */
    size_t n_sets = DC_CEIL_DIV(a->group, DC_DECODE_QUERIES);
    unsigned *arrivals = reserve_arrivals(device, blocks.x * blocks.y * n_sets);
    if (a->tensor_cores) {
        dc_split_attention_args split = by_tiles ? (dc_split_attention_args){ *a, .n_parts = 1 }
                                                 : split_attention(device, a, arrivals);
        if (by_tiles) blocks.x = DC_CEIL_DIV(n_queries, DC_MMA_QUERIES);
        blocks.z *= split.n_parts;
        LAUNCH(device, &split, &product,
               a->kv.dtype == DC_FP16 ? DC_KERNEL_attention_mma_fp16 : DC_KERNEL_attention_mma_bf16,
               blocks, n_threads, DC_MMA_ATTENTION_SIZE(DC_ROUND_UP(dim, 16)));
    } else if (by_tiles) {
        blocks.x = DC_CEIL_DIV(n_queries, DC_ATTENTION_QUERIES);
        LAUNCH(device, a, &product, DC_KERNEL_attention_tiled + a->kv.dtype, blocks, n_threads);
    } else {
        blocks.y *= n_sets;
        dc_split_attention_args split = split_attention(device, a, arrivals);
        blocks.z = split.n_parts;
        LAUNCH(device, &split, &product, DC_KERNEL_attention + a->kv.dtype, blocks,
               DC_MAX_KEY_SEGMENT);
    }
}

/* A thread to about 8 elements. */
static void cuda_norm(dc_device *device, const dc_norm_args *a)
{
    dc_product product = { a->out, (size_t)a->rows * a->width, a->width };
    LAUNCH(device, a, &product, DC_KERNEL_norm, { a->rows, 1, 1 },
           DC_MIN(DC_ROUND_UP(a->width / 8 + 1, DC_WARP_LANES), DC_NORM_THREADS),
           DC_MIN(a->width, DC_NORM_CHUNK) * (int)sizeof(float));
}

static void cuda_scan(dc_device *device, const dc_scan_args *a)
{
    size_t size = sizeof(float) * dc_scan_n_lanes(a) * dc_scan_chunk_size(a->shape);
    dc_scan_launch_args args = { *a, a->in_chunks ? reserve_scratch(device, size) : NULL };
    LAUNCH(device, &args, NULL, DC_KERNEL_scan, { dc_scan_n_lanes(a), 1, 1 },
           DC_ROUND_UP(DC_MAX(a->shape.key_dim, a->shape.value_dim), DC_WARP_LANES));
}

static void cuda_top(dc_device *device, const dc_top_args *a)
{
    LAUNCH(device, a, NULL, DC_KERNEL_top, { a->rows, 1, 1 }, DC_TOP_LANES);
}

static void cuda_fingerprint(dc_device *device, const dc_fingerprint_args *a)
{
    if (dc_queue_fuse_fingerprint((dc_gpu *)device, a)) return;
    LAUNCH(device, a, NULL, DC_KERNEL_fingerprint, { a->rows, 1, 1 },
           a->width > 1024 ? DC_FLAT_THREADS : DC_WARP_LANES);
}

#define FLAT_OP(name, n_elements)                                         \
    static void cuda_##name(dc_device *device, const dc_##name##_args *a) \
    {                                                                     \
        LAUNCH_FLAT(device, a, NULL, DC_KERNEL_##name, n_elements);       \
    }
#define FLAT_OP_WITH_EPILOGUE(name, n_elements, shares)                            \
    static void cuda_##name(dc_device *device, const dc_##name##_args *a)          \
    {                                                                              \
        dc_product product = { a->out, n_elements, 1, .shares_launch = (shares) }; \
        LAUNCH_FLAT(device, a, &product, DC_KERNEL_##name, product.n);             \
    }

/* clang-format off */
FLAT_OP_WITH_EPILOGUE(embed, (size_t)a->rows * a->table.k, false)
FLAT_OP_WITH_EPILOGUE(rope, (size_t)a->rows * a->n_heads * a->head_dim, true)
FLAT_OP_WITH_EPILOGUE(kv_read, (size_t)a->rows * 2 * a->kv.n_heads * a->kv.head_dim, false)
FLAT_OP_WITH_EPILOGUE(activate, a->n, false)
FLAT_OP_WITH_EPILOGUE(add, a->n, false)
FLAT_OP_WITH_EPILOGUE(quantize, (size_t)a->rows * a->width, false)
FLAT_OP(find_scales, (size_t)a->rows * dc_n_scales(&a->rounding, (int)a->width) * DC_WARP_LANES)
FLAT_OP(kv_write, (size_t)a->rows * a->kv.n_heads * a->kv.head_dim)
FLAT_OP(copy, (size_t)a->rows * a->width)
FLAT_OP(ring_sum, a->n)
FLAT_OP(project_heads, dc_n_projected(a))
FLAT_OP(expand_latents, dc_n_expanded(a))
FLAT_OP(score_experts, a->rows)
FLAT_OP(score_groups, a->rows)
FLAT_OP(select_experts, a->rows)
FLAT_OP(weigh_experts, a->rows)
FLAT_OP(add_bias, (size_t)a->rows * a->width)
FLAT_OP(first_use, a->n_experts)
FLAT_OP(combine, (size_t)a->rows * a->width)
/* clang-format on */

#define SLOT(name) .name = cuda_##name,
const dc_ops dc_ops_cuda = { DC_EACH_OP(SLOT) SLOT(load_matrix) };

void dc_gpu_narrow(dc_gpu *gpu, void *narrow, const float *wide, size_t n, dc_dtype dtype)
{
    dc_cast_args args = { (float *)wide, narrow, .n = n, .dtype = dtype };
    LAUNCH_FLAT(gpu, &args, NULL, DC_KERNEL_narrow, n);
}

void dc_gpu_narrow_result(dc_device *device, void *to, const float *x, size_t n, dc_dtype dtype)
{
    dc_gpu *gpu = (dc_gpu *)device;
    if (!dc_queue_fuse_narrow(gpu, &(dc_cast_args){ (float *)x, to, .n = n, .dtype = dtype }))
        dc_gpu_narrow(gpu, to, x, n, dtype);
}

void dc_gpu_widen(dc_gpu *gpu, dc_cast_args args)
{
    LAUNCH_FLAT(gpu, &args, NULL, DC_KERNEL_widen, args.n);
}
