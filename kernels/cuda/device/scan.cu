/* The gated delta rule. A block has one value head of one sequence, and a thread has one element of
 * q and k and then one column of the state. Launch <<<lanes, at least key_dim and value_dim>>>. */
#include "kernels/cuda/device/common.cuh"
#include "kernels/scan.h"

KERNEL(scan, dc_scan_args, DC_MAX_HEAD_DIM)
{
    __shared__ float raw[2][DC_MAX_HEAD_DIM], unit[2][DC_MAX_HEAD_DIM];
    dc_scan_lane lane = dc_scan_lane_of(&a, blockIdx.x);
    int i = threadIdx.x, n = a.shape.key_dim;
    for (int position = lane.sequence.start; position < lane.end; position++) {
        if (i < n) {
            raw[0][i] = dc_scan_convolved(&lane, position, DC_SCAN_Q, i);
            raw[1][i] = dc_scan_convolved(&lane, position, DC_SCAN_K, i);
        }
        __syncthreads();
        if (i < n) {
            unit[0][i] = raw[0][i] * dc_scan_inverse_length(raw[0], n);
            unit[1][i] = raw[1][i] * dc_scan_inverse_length(raw[1], n);
        }
        __syncthreads();
        if (i < a.shape.value_dim) {
            dc_scan_step step = dc_scan_step_at(&lane, position);
            dc_scan_column(&a, &step, unit[0], unit[1],
                           dc_scan_convolved(&lane, position, DC_SCAN_V, i), i);
        }
    }
}
