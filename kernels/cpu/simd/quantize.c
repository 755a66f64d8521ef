/* The ops of quantize.h, shared among threads. */
#include "kernels/quantize.h"
#include "kernels/cpu/simd/simd.h"

static void find_scales(const void *context, size_t begin, size_t end)
{
    for (size_t i = begin; i < end; i++)
        dc_find_scale(context, i);
}

void SIMD(find_scales)(dc_device *device, const dc_find_scales_args *a)
{
    size_t n = dc_n_scales(&a->rounding, (int)a->width);
    dc_cpu_share(device, find_scales, a, a->rows * n, a->width / n);
}

DC_INLINE void quantize_run(float *restrict out, const float *restrict x, int n, float scale,
                            dc_levels levels)
{
    for (int i = 0; i < n; i++)
        out[i] = dc_quantized(x[i], scale, levels, DC_FP32);
}

static void quantize_rows(const void *context, size_t begin, size_t end)
{
    const dc_quantize_args *a = context;
    int group = a->scales ? a->rounding.group : 0;
    for (size_t r = begin; r < end; r++) {
        for (int column = 0, n; column < a->width; column += n) {
            n = DC_MIN(group ? group - (a->first + column) % group : a->width, a->width - column);
            size_t at = r * a->width + column;
            float scale = dc_quantize_scale(a, r, column);
            if (a->rounding.levels == DC_FP4_LEVELS)
                quantize_run(a->out + at, a->x + at, n, scale, DC_FP4_LEVELS);
            else
                quantize_run(a->out + at, a->x + at, n, scale, DC_FP8_LEVELS);
        }
        round_all(a->out + r * a->width, a->width, a->dtype);
    }
}

void SIMD(quantize)(dc_device *device, const dc_quantize_args *a)
{
    dc_cpu_share(device, quantize_rows, a, a->rows, 4 * (size_t)a->width);
}
