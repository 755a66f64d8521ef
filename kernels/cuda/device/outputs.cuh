/* outputs.cuh: how a matmul's totals leave the registers in which tensor cores hold them. */
#ifndef DC_OUTPUTS_CUH
#define DC_OUTPUTS_CUH

#include "kernels/cuda/device/mma.cuh"
#include "kernels/cuda/device/segments.cuh"

/* The upper (0) or the lower (1) of the lane's two rows, which is the matmul's `row`, or -1. Of
 * each eight columns from `first_column` on, the lane has two neighbours. */
template <dc_dtype T, int N>
DC_INLINE void write_pairs(const dc_matmul_args &m, const dc_epilogue &epilogue, int row,
                           int first_column, const float (&totals)[N][4], size_t lower)
{
    int column = first_column + lane_id() % 4 * 2;
    row_writer writer(m.out, epilogue, (size_t)max(row, 0) * m.n);
    float *out = m.out + writer.first + column;
    bool is_whole =
        first_column + 8 * N <= m.n && m.n % 2 == 0 && (size_t)m.out % sizeof(float2) == 0;
    if (row >= 0 && is_whole) {
        float2 x[N];
#pragma unroll
        for (int j = 0; j < N; j++)
            x[j] = { totals[j][2 * lower], totals[j][2 * lower + 1] };
        if (m.bias) {
#pragma unroll
            for (int j = 0; j < N; j++)
                x[j] = { x[j].x + m.bias[column + 8 * j], x[j].y + m.bias[column + 8 * j + 1] };
        }
#pragma unroll
        for (int j = 0; j < N; j++) {
            x[j] = { dc_round(x[j].x, T), dc_round(x[j].y, T) };
            __stwb((float2 *)out + (size_t)j * 4, x[j]);
        }
        if (epilogue.sums) {
#pragma unroll
            for (int j = 0; j < N; j++) {
                writer.fingerprint(column + 8 * j, x[j].x);
                writer.fingerprint(column + 8 * j + 1, x[j].y);
            }
        }
    } else if (row >= 0) {
#pragma unroll
        for (int i = 0; i < 2 * N; i++) {
            int offset = i / 2 * 8 + i % 2;
            if (column + offset >= m.n) continue;
            float x = out[offset] =
                output_of<T>(m, column + offset, totals[i / 2][2 * lower + i % 2]);
            writer.fingerprint(column + offset, x);
        }
    }
    writer.finish<4>();
}

#endif
