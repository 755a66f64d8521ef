/* The matmul of ops.h for few rows, where the time goes into reading the weights once.
 *
 * A block has a strip of columns and all of K, so it needs nothing from another. Each half of a
 * warp takes a segment, with 4 bytes of columns in a lane, and keeps a ring of its next weights on
 * their way. When all have one segment's chains, the block adds those to its totals in ascending
 * order. Past a segment's end both factors are zero, as in matmul.cu. */
#include "kernels/cuda/device/copies.cuh"
#include "kernels/cuda/device/segments.cuh"

constexpr int HALF = WARP / 2, SLAB = 16 /* of k */, STRIP = DC_GEMV_STRIP, STAGES = DC_GEMV_STAGES;
static_assert(STRIP == HALF * sizeof(uint32_t) && SLAB == HALF);

template <dc_dtype T, int ROWS> struct strip {
    static constexpr int EACH = T == DC_FP32 ? 1 : 2, COLUMNS = HALF * EACH;
    static constexpr int CHUNKS = STRIP / CHUNK_SIZE, K_STEP = HALF / CHUNKS; /* between a lane's */

    struct slab {
        uint32_t w[SLAB][WARP];
        float4 x[ROWS][2][SLAB / 4];
    };
    static_assert((int)sizeof(slab) * STAGES == DC_GEMV_RING(ROWS));

    const dc_matmul_args &m;
    slab *ring;
    const char *w_from; /* the lane's chunk at k = 0, or NULL beyond the last column */
    const float *x_from[ROWS];
    int begin, offset; /* the next slab to fetch: its segment's first k, and its place in that */

    static __device__ __forceinline__ int n_halves()
    {
        return blockDim.x / HALF;
    }

    __device__ __forceinline__ void fetch(slab &s)
    {
        int lane = threadIdx.x % HALF, half = lane_id() / HALF, k = begin + offset;
        size_t row_size = m.w.stride * dc_dtype_size(T);
        const char *from = w_from + (size_t)(k + lane / CHUNKS) * row_size;
        unsigned to =
            __cvta_generic_to_shared(&s.w[lane / CHUNKS][half * HALF + lane % CHUNKS * 4]);
        int n_left = w_from ? m.w.k - k - lane / CHUNKS : 0;
#pragma unroll
        for (int i = 0; i < SLAB; i += K_STEP, from += K_STEP * row_size)
            copy_async(to + i * sizeof s.w[0], from, i < n_left);
#pragma unroll
        for (int r = 0; r < ROWS; r++)
            copy_word_async(__cvta_generic_to_shared((float *)s.x[r] + lane_id()),
                            x_from[r] + k + lane, k + lane < m.w.k);
        offset += SLAB;
        if (offset < m.segment) return;
        offset = 0;
        begin += n_halves() * m.segment;
    }

    /* Unless both of the warp's halves are past the end of K. */
    __device__ __forceinline__ void fetch_next(slab &s)
    {
        if (begin + offset - lane_id() / HALF * m.segment < m.w.k) fetch(s);
        commit_copies();
    }

    static __device__ __forceinline__ float weight(uint32_t word, int j)
    {
        if (T == DC_FP16) return dc_from_fp16((uint16_t)(word >> j * 16));
        return dc_from_bits(T == DC_FP32 ? word : j ? word & 0xffff0000U : word << 16);
    }

    static __device__ __forceinline__ void extend(float (&chains)[ROWS][EACH], const slab &s)
    {
#pragma unroll
        for (int k = 0; k < SLAB; k += 4) {
            const uint32_t words[] = { s.w[k][lane_id()], s.w[k + 1][lane_id()],
                                       s.w[k + 2][lane_id()], s.w[k + 3][lane_id()] };
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
                float4 quad = s.x[r][lane_id() / HALF][k / 4];
                const float x[] = { quad.x, quad.y, quad.z, quad.w };
#pragma unroll
                for (int i = 0; i < 4 * EACH; i++)
                    chains[r][i % EACH] =
                        fmaf(x[i / EACH], weight(words[i / EACH], i % EACH), chains[r][i % EACH]);
            }
        }
    }
};

/* Launch <<<(groups of ROWS, strips, calls), up to DC_GEMV_WARPS warps, DC_GEMV_RING for each>>>.
 */
template <dc_dtype T, int ROWS> DC_INLINE void gemv(const calls<dc_matmul_args> &all)
{
    using shape = strip<T, ROWS>;
    constexpr int COLUMNS = shape::COLUMNS, EACH = shape::EACH;
    __shared__ float finished[2 * DC_GEMV_WARPS][ROWS][COLUMNS], totals[ROWS][COLUMNS];
    const call<dc_matmul_args> &m = all.at[blockIdx.z];
    int first_row = blockIdx.x * ROWS, n_rows = min(m.rows - first_row, ROWS),
        first_column = blockIdx.y * COLUMNS;
    if (n_rows <= 0 || first_column >= m.n) return;

    bool is_routed = ROWS == 1 && m.experts;
    shape s = { m, (typename shape::slab *)dynamic_shared + warp_id() * STAGES };
    int own = first_column + threadIdx.x % shape::CHUNKS * (COLUMNS / shape::CHUNKS),
        first = dc_expert_first_column(&m, is_routed ? (int)m.experts[first_row] : 0);
    if (own < m.n) s.w_from = (const char *)m.w.data + (first + own) * dc_dtype_size(T);
#pragma unroll
    for (int r = 0; r < ROWS; r++)
        s.x_from[r] =
            m.x + (size_t)(is_routed ? first_row / m.fan : first_row + min(r, n_rows - 1)) * m.w.k;
    s.begin = threadIdx.x / HALF * m.segment;
#pragma unroll
    for (int i = 0; i < STAGES - 1; i++)
        s.fetch_next(s.ring[i]);

    /* Each row has a warp that adds its chains and writes it, with a column in each lane. */
    auto each_row = [&](auto visit) {
        for (int r = warp_id(); r < n_rows; r += blockDim.x / WARP)
            visit(r);
    };
    int column = first_column + lane_id();
    bool has_column = lane_id() < COLUMNS && column < m.n;
    each_row([&](int r) {
        if (has_column) totals[r][lane_id()] = 0.0f;
    });
    row_writer::word key =
        has_column ? row_writer(m.out, m.epilogue, (size_t)first_row * m.n).key_at(column) : 0;
    unsigned oldest = 0;
    for (int round = 0; round < m.w.k; round += shape::n_halves() * m.segment) {
        float chains[ROWS][EACH] = {};
#pragma unroll 1
        for (int n_left = min(m.segment, m.w.k - round - 2 * warp_id() * m.segment); n_left > 0;
             n_left -= SLAB, oldest++) {
            await_copies<STAGES - 2>();
            __syncwarp();
            s.fetch_next(s.ring[(oldest + STAGES - 1) % STAGES]);
            shape::extend(chains, s.ring[oldest % STAGES]);
        }
        if (round > 0) __syncthreads();
#pragma unroll
        for (int i = 0; i < ROWS * EACH; i++)
            finished[threadIdx.x / HALF][i / EACH][threadIdx.x % HALF * EACH + i % EACH] =
                chains[i / EACH][i % EACH];
        __syncthreads();
        int n = min(shape::n_halves(), DC_CEIL_DIV(m.w.k - round, m.segment));
        each_row([&](int r) {
            if (!has_column) return;
            float total = totals[r][lane_id()];
#pragma unroll 4
            for (int i = 0; i < n; i++) {
                float chain = finished[i][r][lane_id()];
                total = T == DC_FP32 || m.partial == DC_FP32 ? total + chain
                                                             : add_chain(total, chain, T);
            }
            totals[r][lane_id()] = total;
        });
    }
    each_row([&](int r) {
        row_writer writer(m.out, m.epilogue, (size_t)(first_row + r) * m.n);
        if (has_column)
            writer.put(column, output_of<T>(m, column, totals[r][lane_id()]),
                       m.epilogue.width == m.n ? key : writer.key_at(column));
        writer.finish<WARP>();
    });
}

TYPED_KERNELS(gemv_1, calls<dc_matmul_args>, DC_GEMV_WARPS *WARP, gemv, 1)
TYPED_KERNELS(gemv_4, calls<dc_matmul_args>, DC_GEMV_WARPS *WARP, gemv, DC_GEMV_ROWS)
