/* The matmul of ops.h on tensor cores. A segment is one accumulator, which starts from +0 and goes
 * through mma.sync 16 k at a time, in ascending order. What pads K is zeros, which change no
 * sum. So neither the tile's shape, nor a row's place in it, nor a split changes a bit. */
#include "kernels/cuda/device/outputs.cuh"

constexpr int SLAB = 64; /* of k */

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

/* Goes through k a slab at a time. A slab that reaches the end of its segment is cut short. */
struct cursor {
    int k, segment_end;

    __device__ __forceinline__ void advance(int segment, int end)
    {
        k += SLAB;
        if (k < segment_end) return;
        k = segment_end;
        segment_end = min(k + segment, end);
    }
};

/* A block computes ROWS by COLUMNS outputs, and each of its warps WARP_ROWS by WARP_COLUMNS. */
template <dc_dtype T, int ROWS, int COLUMNS, int THREADS> struct tile {
    static constexpr int WARP_COLUMNS = 32, ACROSS = COLUMNS / WARP_COLUMNS;
    static constexpr int WARP_ROWS = ROWS / (THREADS / WARP / ACROSS);
    static constexpr int DOWN = WARP_ROWS / SIDE, HALVES = WARP_COLUMNS / 8;
    static constexpr int X_CHUNKS = SLAB / CHUNK, W_CHUNKS = COLUMNS / CHUNK; /* in a row */
    static constexpr int X_COPIES = ROWS * X_CHUNKS / THREADS, W_COPIES = SLAB * W_CHUNKS / THREADS;
    static constexpr int W_AT = ROWS * X_CHUNKS * CHUNK_SIZE; /* a slab is x[ROWS][SLAB], then w */
    static constexpr int SLAB_SIZE = W_AT + SLAB * W_CHUNKS * CHUNK_SIZE;

    static constexpr int X_STEP = THREADS / X_CHUNKS, W_STEP = THREADS / W_CHUNKS; /* rows */
    static_assert(X_STEP % 8 == 0 && W_STEP % 8 == 0, "a thread's rows share one permutation");

    const call<dc_mma_args> &a;

    /* All that an address has of the thread is found once, and not for each slab. */
    const uint16_t *x_from[X_COPIES], *w_from[W_COPIES];            /* at k = 0 */
    unsigned w_row_size;                                            /* in bytes */
    unsigned x_to, w_to, x_reads[SLAB / SIDE], w_reads[HALVES / 2]; /* in the ring's first slab */

    float chains[DOWN][HALVES][4], totals[DOWN][HALVES][4];

    /* The matmul's row for one of the tile's, or -1. */
    __device__ __forceinline__ int row_at(int i) const
    {
        int row = blockIdx.x * ROWS + i;
        return a.order ? a.order[row] : row < a.matmul.rows ? row : -1;
    }

    /* In place of a row or a column that is absent, the tile takes its first again. */
    __device__ __forceinline__ void find_addresses()
    {
        const dc_matmul_args &m = a.matmul;
        unsigned x_row = threadIdx.x / X_CHUNKS, x_chunk = threadIdx.x % X_CHUNKS,
                 w_row = threadIdx.x / W_CHUNKS, w_chunk = threadIdx.x % W_CHUNKS;
#pragma unroll
        for (int i = 0; i < X_COPIES; i++) {
            int row = max(row_at(x_row + i * X_STEP), row_at(0));
            size_t chunk = (size_t)(a.order ? row / m.fan : row) * a.x_chunks + x_chunk;
            x_from[i] = (const uint16_t *)a.x + chunk * CHUNK;
        }
        int first = dc_expert_first_column(&m, a.order ? (int)m.experts[row_at(0)] : 0),
            column = blockIdx.y * COLUMNS;
        if (column + w_chunk * CHUNK < m.n) column += w_chunk * CHUNK;
#pragma unroll
        for (int i = 0; i < W_COPIES; i++)
            w_from[i] =
                (const uint16_t *)m.w.data + (w_row + i * W_STEP) * m.w.stride + first + column;
        w_row_size = m.w.stride * sizeof(uint16_t);
        unsigned ring = (unsigned)__cvta_generic_to_shared(dynamic_shared);
        x_to = pinned(ring + swizzled<SLAB>(x_row, x_chunk));
        w_to = pinned(ring + W_AT + swizzled<COLUMNS>(w_row, w_chunk));

        unsigned row = threadIdx.x % SIDE, chunk = threadIdx.x % WARP / SIDE;
#pragma unroll
        for (int k = 0; k < SLAB / SIDE; k++)
            x_reads[k] = pinned(ring + swizzled<SLAB>(warp_row() + row, k * SIDE / CHUNK + chunk));
#pragma unroll
        for (int j = 0; j < HALVES / 2; j++)
            w_reads[j] = pinned(ring + W_AT +
                                swizzled<COLUMNS>(row, (warp_column() + j * SIDE) / CHUNK + chunk));
    }

    __device__ __forceinline__ void fetch(unsigned slab, cursor from) const
    {
        int n_left = from.segment_end - from.k;
#pragma unroll
        for (int i = 0; i < X_COPIES; i++)
            copy_async(slab + x_to + i * X_STEP * X_CHUNKS * CHUNK_SIZE,
                       x_from[i] + (unsigned)from.k,
                       (int)(threadIdx.x % X_CHUNKS * CHUNK) < n_left);
#pragma unroll
        for (int i = 0; i < W_COPIES; i++)
            copy_async(slab + w_to + i * W_STEP * W_CHUNKS * CHUNK_SIZE,
                       (const char *)w_from[i] + (size_t)(unsigned)from.k * w_row_size,
                       (int)(threadIdx.x / W_CHUNKS + i * W_STEP) < n_left);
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
#pragma unroll
        for (int k = 0; k < SLAB; k += SIDE) {
            fragment x[DOWN], w[HALVES / 2];
#pragma unroll
            for (int j = 0; j < HALVES / 2; j++)
                w[j] = load_transposed_fragment(slab + w_reads[j] + k * W_CHUNKS * CHUNK_SIZE);
#pragma unroll
            for (int i = 0; i < DOWN; i++)
                x[i] = load_fragment(slab + x_reads[k / SIDE] + i * SIDE * X_CHUNKS * CHUNK_SIZE);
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

    /* The thread has pairs of neighbouring outputs: HALVES pairs in each of 2 * DOWN rows. */
    __device__ __forceinline__ int output_row(int i) const
    {
        return row_at(warp_row() + i * 8 + lane_id() / 4);
    }

    static __device__ __forceinline__ int output_column(int j)
    {
        return blockIdx.y * COLUMNS + warp_column() + j * 8 + lane_id() % 4 * 2;
    }

    __device__ __forceinline__ float2 pair(int i, int j) const
    {
        return { totals[i / 2][j][i % 2 * 2], totals[i / 2][j][i % 2 * 2 + 1] };
    }

    __device__ __forceinline__ void write_chains(int segment) const
    {
#pragma unroll
        for (int i = 0; i < 2 * DOWN; i++) {
            int row = output_row(i);
#pragma unroll
            for (int j = 0; j < HALVES; j++)
                if (row >= 0 && output_column(j) < a.split.stride)
                    *(float2 *)chain_at(a.split, a.matmul, segment, row, output_column(j)) =
                        pair(i, j);
        }
    }

    __device__ __forceinline__ void write_outputs() const
    {
#pragma unroll
        for (int i = 0; i < 2 * DOWN; i++)
            write_pairs<T>(a.matmul, a.epilogue, output_row(i),
                           blockIdx.y * COLUMNS + warp_column(), totals[i / 2], i % 2);
    }

    /* Sums k from `begin` to `end` into the totals. Slabs go round a ring in shared memory: while
     * one is multiplied, all others are on their way. */
    template <int RING_SIZE> __device__ __forceinline__ void multiply(int begin, int end)
    {
        static_assert(RING_SIZE % SLAB_SIZE == 0);
        constexpr int STAGES = RING_SIZE / SLAB_SIZE;
        const dc_matmul_args &m = a.matmul;
        find_addresses();
        int segment = m.segment;
        bool has_rows = row_at(warp_row()) >= 0;
        cursor fetched = { begin, min(begin + segment, end) };
        unsigned oldest = 0, vacant = RING_SIZE - SLAB_SIZE;
        auto fetch_into = [&](unsigned slab) {
            if (fetched.k < end) fetch(slab, fetched);
            commit_copies();
            fetched.advance(segment, end);
        };
#pragma unroll
        for (int n = 0; n < STAGES - 1; n++)
            fetch_into(n * SLAB_SIZE);
        for (int first = begin; first < end; first += segment) {
#pragma unroll 1
            for (int n_left = min(segment, end - first); n_left > 0; n_left -= SLAB) {
                await_copies<STAGES - 2>();
                __syncthreads(); /* the oldest has come for everyone, and nobody reads the vacant */
                fetch_into(vacant);
                if (has_rows) extend(oldest);
                vacant = oldest;
                oldest = oldest + SLAB_SIZE < RING_SIZE ? oldest + SLAB_SIZE : 0;
            }
            if (a.split.chains || m.partial == DC_FP32)
                end_segment<DC_FP32>();
            else
                end_segment<T>();
        }
    }
};

/* Launch <<<(row tiles, column tiles, calls * segments), THREADS, DC_MMA_SMALL_RING>>>. */
template <dc_dtype T, int THREADS> DC_INLINE void mma_small(const calls<dc_mma_args> &all)
{
    constexpr int ROWS = DC_SMALL_TILE_ROWS, COLUMNS = DC_SMALL_TILE_COLUMNS;
    unsigned index = blockIdx.z / all.at[0].split.n_segments,
             segment = blockIdx.z % all.at[0].split.n_segments;
    const call<dc_mma_args> &a = all.at[index];
    const dc_matmul_args &m = a.matmul;
    tile<T, ROWS, COLUMNS, THREADS> t = { a };
    if (blockIdx.y * COLUMNS >= m.n || t.row_at(0) < 0)
        return; /* the experts may not fill a tile */
    int begin = segment * m.segment;
    t.template multiply<DC_MMA_SMALL_RING>(begin,
                                           a.split.chains ? min(begin + m.segment, m.w.k) : m.w.k);
    if (!a.split.chains) {
        t.write_outputs();
        return;
    }
    t.write_chains(segment);
    size_t tile_index = (size_t)blockIdx.x * DC_CEIL_DIV(m.n, COLUMNS) + blockIdx.y;
    if (is_last_to_arrive(a.split.arrivals + tile_index * DC_MAX_CALLS + index, a.split.n_segments))
        add_segments<T, COLUMNS, THREADS>(a, min(m.rows, ROWS), blockIdx.y * COLUMNS,
                                          [&](int i) { return t.row_at(i); });
}

/* Launch <<<(row tiles, column tiles), THREADS, DC_MMA_LARGE_RING>>>. */
template <dc_dtype T, int THREADS> DC_INLINE void mma_large(const call<dc_mma_args> &a)
{
    tile<T, DC_LARGE_TILE, DC_LARGE_TILE, THREADS> t = { a };
    t.template multiply<DC_MMA_LARGE_RING>(0, a.matmul.w.k);
    t.write_outputs();
}

NARROW_KERNELS(mma_small, calls<dc_mma_args>, DC_SMALL_TILE_THREADS, mma_small,
               DC_SMALL_TILE_THREADS)
NARROW_KERNELS(mma_large, call<dc_mma_args>, DC_LARGE_TILE_THREADS, mma_large,
               DC_LARGE_TILE_THREADS)
