/* segments.cuh: how a matmul's segments become its result, within a block or among several. */
#ifndef DC_SEGMENTS_CUH
#define DC_SEGMENTS_CUH

#include "kernels/cuda/device/epilogue.cuh"

/* A matmul's total after one more segment. */
DC_INLINE float add_chain(float total, float chain, dc_dtype partial)
{
    return dc_round(total + dc_round(chain, partial), partial);
}

template <dc_dtype T> DC_INLINE float output_of(const dc_matmul_args &m, int column, float total)
{
    return dc_round(m.bias ? total + m.bias[column] : total, T);
}

DC_INLINE float *chain_at(const dc_split &split, const dc_matmul_args &m, int segment, int row,
                          int column)
{
    return split.chains + ((size_t)segment * m.rows + row) * split.stride + column;
}

/* The chains of 4 columns, in ascending order. The loads go past L1, which may be stale. */
template <dc_dtype PARTIAL>
DC_INLINE float4 add_chains(const dc_split &split, const dc_matmul_args &m, int row, int column)
{
    constexpr int DEPTH = 8;
    float4 total = {};
#pragma unroll 1
    for (int first = 0; first < split.n_segments; first += DEPTH) {
        float4 chains[DEPTH];
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            int segment = min(first + i, split.n_segments - 1);
            chains[i] = __ldcg((const float4 *)chain_at(split, m, segment, row, column));
        }
#pragma unroll
        for (int i = 0; i < DEPTH && first + i < split.n_segments; i++) {
            float4 c = chains[i];
            if (PARTIAL == DC_FP32)
                total = { total.x + c.x, total.y + c.y, total.z + c.z, total.w + c.w };
            else
                total = { add_chain(total.x, c.x, PARTIAL), add_chain(total.y, c.y, PARTIAL),
                          add_chain(total.z, c.z, PARTIAL), add_chain(total.w, c.w, PARTIAL) };
        }
    }
    return total;
}

/* The last block's work on a tile of `n_rows` by COLUMNS. row_at(i) is the matmul's row, or -1. */
template <dc_dtype T, int COLUMNS, int THREADS, typename ARGS, typename F>
DC_INLINE void add_segments(const call<ARGS> &a, int n_rows, int first_column, F row_at)
{
    constexpr int QUADS = COLUMNS / 4;
    const dc_matmul_args &m = a.matmul;
#pragma unroll 1
    for (int quad = threadIdx.x; quad - lane_id() < n_rows * QUADS; quad += THREADS) {
        int row = quad < n_rows * QUADS ? row_at(quad / QUADS) : -1,
            column = first_column + quad % QUADS * 4;
        row_writer writer(m.out, a.epilogue, (size_t)max(row, 0) * m.n);
        if (row >= 0 && column < m.n) {
            float4 sums = T == DC_FP32 || m.partial == DC_FP32
                              ? add_chains<DC_FP32>(a.split, m, row, column)
                              : add_chains<T>(a.split, m, row, column);
            const float totals[] = { sums.x, sums.y, sums.z, sums.w };
#pragma unroll
            for (int j = 0; j < 4 && column + j < m.n; j++)
                writer.put(column + j, output_of<T>(m, column + j, totals[j]));
        }
        writer.finish<DC_MIN(QUADS, WARP)>();
    }
}

#endif
