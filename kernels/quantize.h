/* quantize.h: one item of each op that rounds activations to fp8 or fp4, for every back end. */
#ifndef DC_QUANTIZE_H
#define DC_QUANTIZE_H

#include "kernels/ops.h"

DC_INLINE float dc_top_level(dc_levels levels)
{
    return levels == DC_FP4_LEVELS ? 6.0f : 448.0f;
}

/* Sizes order as their bits do, and a loop over integers can be vectorised. */
DC_INLINE uint32_t dc_larger_size(uint32_t a, uint32_t b)
{
    return a > b ? a : b;
}

/* The nearest level, with ties to even and without overflow. An addition does the rounding: that
 * of a power of two whose last place is the step between the levels around x. */
DC_INLINE float dc_nearest_level(float x, dc_levels levels)
{
    float size = fabsf(x) > dc_top_level(levels) ? dc_top_level(levels) : fabsf(x);
    uint32_t binade =
        dc_larger_size(dc_bits(DC_LEAST_NORMAL_LEVEL(levels)), dc_bits(size)) & DC_INF_BITS;
    float large = dc_from_bits(binade + ((uint32_t)DC_LEVEL_SHIFT(levels) << 23));
    return dc_from_bits(dc_bits(size + large - large) | (dc_bits(x) & 0x80000000U));
}

DC_INLINE float dc_quantized(float x, float scale, dc_levels levels, dc_dtype dtype)
{
    return dc_round(dc_nearest_level(scale == 0 ? x * 0 : x / scale, levels) * scale, dtype);
}

DC_INLINE float dc_scale_for(float peak, const dc_rounding *r)
{
    if (r->levels == DC_FP4_LEVELS)
        return dc_nearest_level(peak / 6 * r->scale, DC_FP8_LEVELS) / r->scale;
    float scale = dc_from_bits(dc_larger_size(dc_bits(1e-10f), dc_bits(peak))) / 448;
    return r->is_power_of_two ? dc_from_bits((dc_bits(scale) + 0x7fffffU) & DC_INF_BITS) : scale;
}

DC_INLINE int dc_n_scales(const dc_rounding *r, int width)
{
    return r->group ? (width + r->group - 1) / r->group : 1;
}

/* The largest size among every `stride`th element of scale i's group, from the `first` on. */
DC_INLINE float dc_find_peak(const dc_find_scales_args *a, size_t i, size_t first, size_t stride)
{
    size_t n = dc_n_scales(&a->rounding, (int)a->width), begin = i % n * a->rounding.group,
           end = i % n + 1 < n ? begin + a->rounding.group : a->width;
    const float *x = a->x + i / n * a->width;
    uint32_t peak = 0;
    for (size_t at = begin + first; at < end; at += stride)
        peak = dc_larger_size(peak, dc_is_nan(x[at]) ? 0 : dc_bits(x[at]) & 0x7fffffffU);
    return dc_from_bits(peak);
}

DC_INLINE void dc_find_scale(const dc_find_scales_args *a, size_t i)
{
    a->out[i] = dc_scale_for(dc_find_peak(a, i, 0, 1), &a->rounding);
}

DC_INLINE float dc_quantize_scale(const dc_quantize_args *a, size_t row, int column)
{
    if (!a->scales) return a->rounding.scale;
    int group = a->rounding.group ? (a->first + column) / a->rounding.group : 0;
    return a->scales[row * a->n_scales + group];
}

DC_INLINE void dc_quantize_element(const dc_quantize_args *a, size_t row, int column)
{
    size_t i = row * a->width + column;
    a->out[i] =
        dc_quantized(a->x[i], dc_quantize_scale(a, row, column), a->rounding.levels, a->dtype);
}

#endif
