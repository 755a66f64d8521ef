/* The gated delta rule. A block has one value head of one sequence. Launch <<<lanes, at least
 * key_dim and value_dim>>>. */
#include "kernels/cuda/device/common.cuh"
#include "kernels/scan_chunk.h"

/* A thread has one element of q and k, and then one column of the state. */
DC_INLINE void scan_by_position(const dc_scan_lane &lane)
{
    __shared__ float raw[2][DC_MAX_HEAD_DIM], unit[2][DC_MAX_HEAD_DIM];
    int i = threadIdx.x, n = lane.args->shape.key_dim;
    for (int position = lane.sequence.start; position < lane.end; position++) {
        if (i < n) {
            raw[0][i] = dc_scan_convolved(&lane, position, DC_SCAN_Q, i);
            raw[1][i] = dc_scan_convolved(&lane, position, DC_SCAN_K, i);
        }
        __syncthreads();
        for (int side = 0; side < 2 && i < n; side++)
            unit[side][i] =
                raw[side][i] * dc_scan_inverse_length(dc_scan_dot(raw[side], raw[side], n));
        __syncthreads();
        if (i < lane.args->shape.value_dim) dc_scan_column(&lane, position, unit[0], unit[1], i);
    }
}

/* A chunk of the widest head does not fit shared memory. */
DC_INLINE void scan_by_chunk(const dc_scan_lane &lane, float *memory)
{
    for (int begin = lane.sequence.start; begin < lane.end; begin += DC_SCAN_CHUNK) {
        dc_scan_chunk chunk = dc_scan_chunk_at(&lane, begin, memory);
#pragma unroll
        for (int stage = 0; stage < DC_N_SCAN_STAGES; stage++) {
            for (int i = threadIdx.x; i < dc_scan_n_items(&chunk, stage); i += blockDim.x)
                dc_scan_item(&chunk, stage, i);
            __syncthreads();
        }
    }
}

KERNEL(scan, dc_scan_launch_args, DC_MAX_HEAD_DIM)
{
    dc_scan_lane lane = dc_scan_lane_of(&a.scan, blockIdx.x);
    if (dc_scan_is_chunked(&lane))
        scan_by_chunk(lane, a.chunks + blockIdx.x * dc_scan_chunk_size(a.scan.shape));
    else
        scan_by_position(lane);
}
