/* A double holds each product, each term in units and their sum exactly, so nothing here rounds
 * but the two truncations. */
#include "kernels/tensor_cores.h"

#include "base/status.h"

#include <math.h>

const char *const dc_tensor_cores_names[] = { "none", "ampere", "hopper", NULL };

static int exponent_of(float x, dc_dtype dtype)
{
    return DC_MAX((int)(dc_bits(x) >> 23 & 0xff) - 127, dc_lowest_normal_exponent(dtype));
}

static float truncated(double x)
{
    if (fabs(x) >= 0x1p128) return x < 0 ? -INFINITY : INFINITY;
    float nearest = (float)x;
    return fabsf(nearest) > fabs(x) ? dc_from_bits(dc_bits(nearest) - 1) : nearest;
}

static float add_block(float c, const float *a, const float *b, int n, dc_dtype dtype,
                       dc_mma_rules rules)
{
    int top = c != 0 ? exponent_of(c, DC_FP32) : rules.lowest_exponent;
    double plain_sum = c;
    for (int i = 0; i < n; i++) {
        plain_sum += (double)a[i] * b[i];
        if (a[i] != 0 && b[i] != 0)
            top = DC_MAX(top, exponent_of(a[i], dtype) + exponent_of(b[i], dtype));
    }
    if (!isfinite(plain_sum)) return (float)plain_sum;

    double per_unit = ldexp(1, rules.fraction_bits - top);
    int64_t units = (int64_t)(c * per_unit);
    for (int i = 0; i < n; i++)
        units += (int64_t)((double)a[i] * b[i] * per_unit);
    return truncated((double)units / per_unit);
}

float dc_mma(float c, const float *a, const float *b, int n, dc_dtype dtype, dc_tensor_cores family)
{
    dc_mma_rules rules = dc_mma_rules_of(family);
    for (int i = 0; i < n; i += rules.block)
        c = add_block(c, a + i, b + i, DC_MIN(rules.block, n - i), dtype, rules);
    return c;
}

float dc_mma_sum(const float *a, int n, dc_dtype dtype, dc_tensor_cores family)
{
    static const float ones[DC_MAX_MMA_BLOCK] = { 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1 };
    float sum = 0.0f;
    for (int i = 0; i < n; i += DC_MAX_MMA_BLOCK)
        sum = dc_mma(sum, a + i, ones, DC_MIN(DC_MAX_MMA_BLOCK, n - i), dtype, family);
    return sum;
}
