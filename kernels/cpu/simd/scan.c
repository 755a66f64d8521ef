/* The gated delta rule, with all columns of a state side by side, for the compiler to vectorise. */
#include "kernels/scan.h"
#include "kernels/cpu/simd/simd.h"

#include <string.h>

static void take_position(const dc_scan_lane *lane, int position)
{
    const dc_scan_args *a = lane->args;
    size_t n = a->shape.key_dim, width = a->shape.value_dim;
    float q[DC_MAX_HEAD_DIM], k[DC_MAX_HEAD_DIM], deltas[DC_MAX_HEAD_DIM] = { 0 },
                                                  results[DC_MAX_HEAD_DIM] = { 0 };
    dc_scan_unit_vector(q, lane, position, DC_SCAN_Q);
    dc_scan_unit_vector(k, lane, position, DC_SCAN_K);
    const dc_scan_step step = dc_scan_step_at(lane, position);
    if (position == lane->sequence.start && lane->sequence.is_blank)
        memset(step.to, 0, n * width * sizeof *step.to);
    else if (position == lane->sequence.keep)
        memcpy(step.to, step.from, n * width * sizeof *step.to);
    float *restrict state = step.to;
    for (size_t d = 0; d < n; d++)
        for (size_t j = 0; j < width; j++)
            deltas[j] = fmaf(state[d * width + j] * step.decay, k[d], deltas[j]);
    for (size_t j = 0; j < width; j++)
        deltas[j] = (dc_scan_convolved(lane, position, DC_SCAN_V, (int)j) - deltas[j]) * step.beta;
    for (size_t d = 0; d < n; d++, state += width) {
        for (size_t j = 0; j < width; j++) {
            state[j] = fmaf(k[d], deltas[j], state[j] * step.decay);
            results[j] = fmaf(state[j], q[d], results[j]);
        }
    }
    for (size_t j = 0; j < width; j++)
        dc_scan_put(a, &step, (int)j, results[j]);
}

static void scan_lanes(const void *context, size_t begin, size_t end)
{
    for (size_t i = begin; i < end; i++) {
        dc_scan_lane lane = dc_scan_lane_of(context, (int)i);
        for (int position = lane.sequence.start; position < lane.end; position++)
            take_position(&lane, position);
    }
}

void SIMD(scan)(dc_device *device, const dc_scan_args *a)
{
    size_t n_rows = DC_CEIL_DIV(a->rows, DC_MAX(a->n_sequences, 1));
    DC_CPU_DEFER(device, scan_lanes, a, dc_scan_n_lanes(a),
                 4 * n_rows * a->shape.key_dim * a->shape.value_dim);
}
