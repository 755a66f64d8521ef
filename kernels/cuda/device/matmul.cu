/* The matmul of ops.h. A chain belongs to one thread from its first k to its last, in every kernel,
 * so which of them runs changes no bit. Past the end of K both factors are zero; that can only turn
 * a chain's -0 into +0, which adding it to the total would do anyway. */
#include "kernels/cuda/device/segments.cuh"

template <dc_dtype T> constexpr int PER_LOAD = 16 / (T == DC_FP32 ? 4 : 2);

template <dc_dtype T> DC_INLINE uint4 load_weights(const dc_matmul_args &m, int k, int column)
{
    const char *at = (const char *)m.w.data + (k * m.w.stride + column) * dc_dtype_size(T);
    return __ldg((const uint4 *)at);
}

template <dc_dtype T> DC_INLINE void unpack(float (&out)[PER_LOAD<T>], uint4 packed)
{
    const uint32_t words[] = { packed.x, packed.y, packed.z, packed.w };
#pragma unroll
    for (int i = 0; i < PER_LOAD<T>; i++) {
        if (T == DC_FP32)
            out[i] = dc_from_bits(words[i % 4]);
        else if (T == DC_BF16)
            out[i] = dc_from_bits(i % 2 ? words[i / 2] & 0xffff0000U : words[i / 2] << 16);
        else
            out[i] = dc_from_fp16((uint16_t)(words[i / 2] >> i % 2 * 16));
    }
}

/* Many rows: a block computes ROWS by COLUMNS outputs from slabs of 16 k in shared memory, while it
 * fetches the next slab into registers. A thread has QUADS by QUADS patches of 4 by 4 outputs, half
 * a tile apart, so that its shared loads are 16 bytes each and meet no bank twice. */
template <dc_dtype T, int ROWS, int COLUMNS, int QUADS> struct tile {
    static constexpr int SLAB = 16, EACH = 4 * QUADS, ACROSS = COLUMNS / EACH;
    static constexpr int THREADS = ROWS / EACH * ACROSS, N = PER_LOAD<T>;
    static constexpr int X_LOADS = ROWS * SLAB / THREADS, W_LOADS = COLUMNS * SLAB / N / THREADS;

    struct slab {
        float4 x[SLAB][ROWS / 4 + 1], w[SLAB][COLUMNS / 4];
    };

    const dc_matmul_args &m;
    const int *order; /* or NULL */
    int first_row, first_column, first_weight;
    float next_x[X_LOADS];
    uint4 next_w[W_LOADS];
    float chains[EACH][EACH], totals[EACH][EACH];

    /* The matmul's row for one of the tile's, or -1. */
    __device__ __forceinline__ int row_at(int i) const
    {
        return order ? order[first_row + i] : first_row + i < m.rows ? first_row + i : -1;
    }

    __device__ __forceinline__ void fetch(int first_k)
    {
#pragma unroll
        for (int i = 0; i < X_LOADS; i++) {
            int at = i * THREADS + threadIdx.x, row = row_at(at / SLAB), k = first_k + at % SLAB;
            next_x[i] = row >= 0 && k < m.w.k
                            ? __ldg(m.x + (size_t)(order ? row / m.fan : row) * m.w.k + k)
                            : 0.0f;
        }
#pragma unroll
        for (int i = 0; i < W_LOADS; i++) {
            int at = (i * THREADS + threadIdx.x) * N, column = first_column + at % COLUMNS,
                k = first_k + at / COLUMNS;
            next_w[i] =
                column < m.n && k < m.w.k ? load_weights<T>(m, k, first_weight + column) : uint4{};
        }
    }

    __device__ __forceinline__ void share(slab &s) const
    {
#pragma unroll
        for (int i = 0; i < X_LOADS; i++) {
            unsigned at = i * THREADS + threadIdx.x;
            ((float *)s.x[at % SLAB])[at / SLAB] = next_x[i];
        }
#pragma unroll
        for (int i = 0; i < W_LOADS; i++) {
            unsigned at = (i * THREADS + threadIdx.x) * N;
            float w[N];
            unpack<T>(w, next_w[i]);
#pragma unroll
            for (int j = 0; j < N; j += 4)
                s.w[at / COLUMNS][(at % COLUMNS + j) / 4] = { w[j], w[j + 1], w[j + 2], w[j + 3] };
        }
    }

    /* Where the thread's i-th row and j-th column lie in the tile. */
    static __device__ __forceinline__ int row_of(int i)
    {
        return i / 4 * (ROWS / QUADS) + threadIdx.x / ACROSS * 4 + i % 4;
    }

    static __device__ __forceinline__ int column_of(int j)
    {
        return j / 4 * (COLUMNS / QUADS) + threadIdx.x % ACROSS * 4 + j % 4;
    }

    __device__ __forceinline__ void extend(const slab &s)
    {
#pragma unroll
        for (int k = 0; k < SLAB; k++) {
            float x[EACH], w[EACH];
#pragma unroll
            for (int i = 0; i < EACH; i += 4) {
                float4 xs = s.x[k][row_of(i) / 4], ws = s.w[k][column_of(i) / 4];
                x[i] = xs.x, x[i + 1] = xs.y, x[i + 2] = xs.z, x[i + 3] = xs.w;
                w[i] = ws.x, w[i + 1] = ws.y, w[i + 2] = ws.z, w[i + 3] = ws.w;
            }
            each([&](int i, int j) { chains[i][j] = fmaf(x[i], w[j], chains[i][j]); });
        }
    }

    template <typename F> static __device__ __forceinline__ void each(F visit)
    {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
#pragma unroll
            for (int j = 0; j < EACH; j++)
                visit(i, j);
        }
    }
};

/* Launch <<<(row tiles, column tiles), tile::THREADS>>>. GROUPED gives that kernel its own slab. */
template <dc_dtype T, int ROWS, int COLUMNS, int QUADS, bool GROUPED = false>
DC_INLINE void gemm(const dc_matmul_args &m, const dc_epilogue &epilogue,
                    const int *order = nullptr, int expert = 0)
{
    using shape = tile<T, ROWS, COLUMNS, QUADS>;
    __shared__ typename shape::slab slab;
    shape t = { m, order, (int)blockIdx.x * ROWS, (int)blockIdx.y * COLUMNS,
                dc_expert_first_column(&m, expert) };
    t.fetch(0);
    for (int k = 0; k < m.w.k;) {
        t.each([&](int i, int j) { t.chains[i][j] = 0.0f; });
        for (int end = min(k + m.segment, m.w.k); k < end; k += shape::SLAB) {
            t.share(slab);
            __syncthreads();
            t.fetch(k + shape::SLAB);
            t.extend(slab);
            __syncthreads();
        }
        if (T == DC_FP32 || m.partial == DC_FP32)
            t.each([&](int i, int j) { t.totals[i][j] += t.chains[i][j]; });
        else
            t.each([&](int i, int j) {
                t.totals[i][j] = add_chain(t.totals[i][j], t.chains[i][j], T);
            });
    }
#pragma unroll
    for (int i = 0; i < shape::EACH; i++) {
        int row = t.row_at(t.row_of(i));
        row_writer writer(m.out, epilogue, (size_t)max(row, 0) * m.n);
#pragma unroll
        for (int j = 0; j < shape::EACH; j++) {
            int column = t.first_column + t.column_of(j);
            if (row < 0 || column >= m.n) continue;
            float x = m.out[writer.first + column] = output_of<T>(m, column, t.totals[i][j]);
            writer.fingerprint(column, x);
        }
        writer.finish<shape::ACROSS>();
    }
}

template <dc_dtype T, int ROWS, int COLUMNS>
DC_INLINE void gemm_small(const calls<dc_matmul_args> &all)
{
    const call<dc_matmul_args> &a = all.at[blockIdx.z];
    if (blockIdx.x * ROWS < a.rows && blockIdx.y * COLUMNS < a.n)
        gemm<T, ROWS, COLUMNS, 1>(a, a.epilogue);
}

template <dc_dtype T, int SIDE> DC_INLINE void gemm_large(const call<dc_matmul_args> &a)
{
    gemm<T, SIDE, SIDE, 2>(a, a.epilogue);
}

TYPED_KERNELS(gemm_small, calls<dc_matmul_args>, DC_SMALL_TILE_THREADS, gemm_small,
              DC_SMALL_TILE_ROWS, DC_SMALL_TILE_COLUMNS)
TYPED_KERNELS(gemm_large, call<dc_matmul_args>, DC_LARGE_TILE_THREADS, gemm_large, DC_LARGE_TILE)

/* The host cannot know how many tiles the experts fill, so some blocks find theirs empty. */
template <dc_dtype T, int ROWS> DC_INLINE void gemm_grouped(const call<dc_grouped_args> &a)
{
    int first = a.order[(size_t)blockIdx.x * ROWS];
    if (first >= 0)
        gemm<T, ROWS, DC_SMALL_TILE_COLUMNS, 1, true>(a.matmul, a.epilogue, a.order,
                                                      (int)a.matmul.experts[first]);
}

TYPED_KERNELS(gemm_grouped, call<dc_grouped_args>, DC_SMALL_TILE_THREADS, gemm_grouped,
              DC_SMALL_TILE_ROWS)

/* Launch <<<(tiles of columns, tiles of k), DC_FLAT_THREADS>>>. */
KERNEL(transpose, dc_transpose_args, DC_FLAT_THREADS)
{
    constexpr int SIDE = DC_TRANSPOSE_TILE;
    __shared__ uint32_t square[SIDE][SIDE + 1];
    bool is_wide = a.to.dtype == DC_FP32;
    for (int i = warp_id(); i < SIDE; i += DC_FLAT_THREADS / WARP) {
        int column = blockIdx.x * SIDE + i, k = blockIdx.y * SIDE + lane_id();
        size_t at = (size_t)column * a.to.k + k;
        bool exists = column < a.n && k < a.to.k;
        square[i][lane_id()] = !exists   ? 0
                               : is_wide ? ((const uint32_t *)a.from)[at]
                                         : ((const uint16_t *)a.from)[at];
    }
    __syncthreads();
    for (int i = warp_id(); i < SIDE; i += DC_FLAT_THREADS / WARP) {
        int column = blockIdx.x * SIDE + lane_id(), k = blockIdx.y * SIDE + i;
        size_t at = k * a.to.stride + a.first + column;
        if (column >= a.n_padded || k >= a.to.k) continue;
        if (is_wide)
            ((uint32_t *)a.to.data)[at] = square[lane_id()][i];
        else
            ((uint16_t *)a.to.data)[at] = (uint16_t)square[lane_id()][i];
    }
}
