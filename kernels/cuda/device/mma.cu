/* The matmul of ops.h on tensor cores. A segment is one accumulator, which starts from +0 and goes
 * through mma.sync 16 k at a time, in ascending order. What pads a tile is zeros, which change no
 * sum. So neither the tile's shape, nor a row's place in it, nor a split changes a bit. */
#include "kernels/cuda/device/mma.cuh"

constexpr int CHUNK = DC_MMA_CHUNK, CHUNK_SIZE = 16, SIDE = 16; /* of a fragment */

/* A thread to a chunk. x is exact in the dtype already. */
KERNEL(pack_x, dc_mma_args, DC_FLAT_THREADS)
{
    const dc_matmul_args &m = a.matmul;
    size_t row = flat_index() / a.x_chunks;
    int k = flat_index() % a.x_chunks * CHUNK;
    if (row >= a.x_rows) return;
    uint32_t words[CHUNK / 2] = {};
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        float x = k + i < m.w.k ? m.x[row * m.w.k + k + i] : 0.0f;
        words[i / 2] |= (uint32_t)(m.w.dtype == DC_FP16 ? dc_to_fp16(x) : dc_to_bf16(x))
                        << i % 2 * 16;
    }
    ((uint4 *)a.x)[flat_index()] = { words[0], words[1], words[2], words[3] };
}

/* Where a chunk lies in a shared array of rows of WIDTH elements. Each row's chunks are permuted,
 * so that the eight rows that ldmatrix reads together fall into different banks. */
template <int WIDTH> DC_INLINE unsigned swizzled(unsigned row, unsigned chunk)
{
    constexpr unsigned N = WIDTH / CHUNK;
    return (row * N + (chunk ^ (N >= 8 ? row % 8 : row % 8 / (8 / N)))) * CHUNK_SIZE;
}

/* Goes through k a slab at a time. A slab that reaches the end of its segment is cut short. */
template <int SLAB> struct cursor {
    int k, segment_end;

    /* True if that ends a segment. */
    __device__ __forceinline__ bool advance(int segment, int end)
    {
        k += SLAB;
        if (k < segment_end) return false;
        k = segment_end;
        segment_end = min(k + segment, end);
        return true;
    }
};

/* A block computes ROWS by COLUMNS outputs, and each of its warps WARP_ROWS by WARP_COLUMNS. */
template <dc_dtype T, int ROWS, int COLUMNS, int THREADS, int SLAB> struct tile {
    static constexpr int WARP_COLUMNS = 32, ACROSS = COLUMNS / WARP_COLUMNS;
    static constexpr int WARP_ROWS = ROWS / (THREADS / WARP / ACROSS);
    static constexpr int DOWN = WARP_ROWS / SIDE, HALVES = WARP_COLUMNS / 8;
    static constexpr int X_CHUNKS = SLAB / CHUNK, W_CHUNKS = COLUMNS / CHUNK; /* in a row */
    static constexpr int X_COPIES = ROWS * X_CHUNKS / THREADS, W_COPIES = SLAB * W_CHUNKS / THREADS;
    static constexpr int W_AT = ROWS * X_CHUNKS * CHUNK_SIZE; /* a slab is x[ROWS][SLAB], then w */
    static constexpr int SLAB_SIZE = W_AT + SLAB * W_CHUNKS * CHUNK_SIZE;

    const dc_mma_args &a;
    const uint16_t *x_rows[X_COPIES], *w_columns; /* that the thread copies from; NULL if absent */
    float chains[DOWN][HALVES][4], totals[DOWN][HALVES][4];

    /* The matmul's row for one of the tile's, or -1. */
    __device__ __forceinline__ int row_at(int i) const
    {
        int row = blockIdx.x * ROWS + i;
        return a.order ? a.order[row] : row < a.matmul.rows ? row : -1;
    }

    __device__ __forceinline__ void find_sources()
    {
        const dc_matmul_args &m = a.matmul;
#pragma unroll
        for (int i = 0; i < X_COPIES; i++) {
            int row = row_at((i * THREADS + threadIdx.x) / X_CHUNKS);
            size_t chunk = (size_t)(a.order ? row / m.fan : row) * a.x_chunks;
            x_rows[i] = row >= 0 ? (const uint16_t *)a.x + chunk * CHUNK : nullptr;
        }
        int first = dc_expert_first_column(&m, a.order ? (int)m.experts[row_at(0)] : 0),
            column = blockIdx.y * COLUMNS + threadIdx.x % W_CHUNKS * CHUNK;
        w_columns = column < m.n ? (const uint16_t *)m.w.data + first + column : nullptr;
    }

    __device__ __forceinline__ void fetch(unsigned slab, cursor<SLAB> from) const
    {
#pragma unroll
        for (int i = 0; i < X_COPIES; i++) {
            unsigned row = (i * THREADS + threadIdx.x) / X_CHUNKS, chunk = threadIdx.x % X_CHUNKS;
            int k = from.k + chunk * CHUNK;
            bool exists = x_rows[i] && k < from.segment_end;
            copy_async(slab + swizzled<SLAB>(row, chunk), exists ? x_rows[i] + k : a.x, exists);
        }
#pragma unroll
        for (int i = 0; i < W_COPIES; i++) {
            unsigned row = (i * THREADS + threadIdx.x) / W_CHUNKS, chunk = threadIdx.x % W_CHUNKS;
            int k = from.k + row;
            bool exists = w_columns && k < from.segment_end;
            copy_async(slab + W_AT + swizzled<COLUMNS>(row, chunk),
                       exists ? w_columns + k * a.matmul.w.stride : a.x, exists);
        }
    }

    static __device__ __forceinline__ unsigned warp_row()
    {
        return threadIdx.x / WARP / ACROSS * WARP_ROWS;
    }

    static __device__ __forceinline__ unsigned warp_column()
    {
        return threadIdx.x / WARP % ACROSS * WARP_COLUMNS;
    }

    __device__ __forceinline__ void extend(unsigned slab)
    {
        unsigned row = threadIdx.x % SIDE, chunk = threadIdx.x % WARP / SIDE;
#pragma unroll
        for (int k = 0; k < SLAB; k += SIDE) {
            fragment x[DOWN], w[HALVES / 2];
#pragma unroll
            for (int j = 0; j < HALVES / 2; j++)
                w[j] = load_transposed_fragment(
                    slab + W_AT +
                    swizzled<COLUMNS>(k + row, (warp_column() + j * SIDE) / CHUNK + chunk));
#pragma unroll
            for (int i = 0; i < DOWN; i++)
                x[i] = load_fragment(
                    slab + swizzled<SLAB>(warp_row() + i * SIDE + row, k / CHUNK + chunk));
#pragma unroll
            for (int i = 0; i < DOWN; i++) {
#pragma unroll
                for (int j = 0; j < HALVES; j++)
                    multiply_add<T>(chains[i][j], x[i], w[j / 2], j % 2);
            }
        }
    }

    template <dc_dtype PARTIAL> __device__ __forceinline__ void end_segment()
    {
#pragma unroll
        for (int i = 0; i < DOWN * HALVES * 4; i++) {
            float &total = totals[i / 4 / HALVES][i / 4 % HALVES][i % 4],
                  &chain = chains[i / 4 / HALVES][i / 4 % HALVES][i % 4];
            total = PARTIAL == DC_FP32 ? total + chain : add_chain(total, chain, PARTIAL);
            chain = 0.0f;
        }
    }

    /* Gives `write` each output's place in `out`, its column and its total. */
    template <typename F> __device__ __forceinline__ void each_output(F write) const
    {
#pragma unroll
        for (int i = 0; i < 2 * DOWN; i++) {
            int row = row_at(warp_row() + i * 8 + lane_id() / 4);
            if (row < 0) continue;
#pragma unroll
            for (int j = 0; j < 2 * HALVES; j++) {
                int column =
                    blockIdx.y * COLUMNS + warp_column() + j / 2 * 8 + lane_id() % 4 * 2 + j % 2;
                if (column < a.matmul.n)
                    write((size_t)row * a.matmul.n + column, column,
                          totals[i / 2][j / 2][i % 2 * 2 + j % 2]);
            }
        }
    }
};

/* Slabs go round a ring in shared memory: while one is multiplied, all others are on their way.
 * Launch <<<(row tiles, column tiles, segments or 1), THREADS>>>. */
template <dc_dtype T, int ROWS, int COLUMNS, int THREADS, int SLAB>
DC_INLINE void mma(const dc_mma_args &a)
{
    using shape = tile<T, ROWS, COLUMNS, THREADS, SLAB>;
    constexpr int STAGES = (48 << 10) / shape::SLAB_SIZE; /* all that a block gets by default */
    __shared__ __align__(128) char ring[STAGES * shape::SLAB_SIZE];
    const dc_matmul_args &m = a.matmul;
    shape t = { a };
    if (t.row_at(0) < 0) return; /* the experts do not fill this tile */
    t.find_sources();

    int begin = blockIdx.z * m.segment, first_end = min(begin + m.segment, m.w.k),
        end = a.chains ? first_end : m.w.k;
    cursor<SLAB> fetched = { begin, first_end }, done = fetched;
    auto slab_at = [&](unsigned n) {
        return (unsigned)__cvta_generic_to_shared(ring) + n % STAGES * shape::SLAB_SIZE;
    };
    auto fetch_into = [&](unsigned slab) {
        if (fetched.k < end) t.fetch(slab, fetched);
        commit_copies();
        fetched.advance(m.segment, end);
    };
#pragma unroll
    for (int n = 0; n < STAGES - 1; n++)
        fetch_into(slab_at(n));
    for (unsigned n = 0; done.k < end; n++) {
        await_copies<STAGES - 2>();
        __syncthreads(); /* slab n has come for everyone, and nobody still reads slab n - 1 */
        fetch_into(slab_at(n + STAGES - 1));
        if (a.order || blockIdx.x * ROWS + t.warp_row() < m.rows) t.extend(slab_at(n));
        if (!done.advance(m.segment, end)) continue;
        if (a.chains || m.partial == DC_FP32)
            t.template end_segment<DC_FP32>();
        else
            t.template end_segment<T>();
    }

    if (a.chains)
        t.each_output([&](size_t at, int, float chain) {
            a.chains[(size_t)blockIdx.z * m.rows * m.n + at] = chain;
        });
    else
        t.each_output([&](size_t at, int column, float total) {
            m.out[at] = dc_round(m.bias ? total + m.bias[column] : total, T);
        });
}

#define MMA_KERNELS(name, rows, columns, threads, slab)                                        \
    TYPED_KERNEL(name, fp16, DC_FP16, dc_mma_args, threads, mma, rows, columns, threads, slab) \
    TYPED_KERNEL(name, bf16, DC_BF16, dc_mma_args, threads, mma, rows, columns, threads, slab)

MMA_KERNELS(mma_small, DC_SMALL_TILE_ROWS, DC_SMALL_TILE_COLUMNS, DC_SMALL_TILE_THREADS, 64)
MMA_KERNELS(mma_large, DC_LARGE_TILE, DC_LARGE_TILE, DC_LARGE_TILE_THREADS, 32)
