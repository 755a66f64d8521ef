#include "kernels/quantize_oracle.h"

static const struct {
    int fraction_bits, least_exponent;
    double top;
} formats[] = { [DC_FP4_LEVELS] = { 1, 0, 6 }, [DC_FP8_LEVELS] = { 3, -6, 448 } };

static double nearest(double x, dc_levels levels)
{
    x = fmax(fmin(x, formats[levels].top), -formats[levels].top);
    int exponent = DC_MAX(ilogb(x), formats[levels].least_exponent) - formats[levels].fraction_bits;
    return ldexp(nearbyint(ldexp(x, -exponent)), exponent);
}

static dc_exact between(double a, double b)
{
    return (dc_exact){ (a + b) / 2, fabs(a - b) / 2 };
}

/* `unit` times the level of x, which fp32 has after so many roundings. */
static dc_exact level_of(double x, int n_roundings, dc_levels levels, double unit)
{
    double error = x * n_roundings * 0x1p-24;
    dc_exact y = between(nearest(x - error, levels) * unit, nearest(x + error, levels) * unit);
    return dc_oracle_round(y, DC_FP32);
}

double dc_oracle_peak(const float *x, size_t n)
{
    double peak = 0;
    for (size_t i = 0; i < n; i++)
        peak = fmax(peak, fabs((double)x[i]));
    return peak;
}

dc_exact dc_oracle_find_scale(double peak, const dc_rounding *r)
{
    if (r->levels == DC_FP4_LEVELS)
        return level_of(peak / 6 * r->scale, 3, DC_FP8_LEVELS, 1.0 / r->scale);
    double scale = fmax(peak, 1e-10f) / 448;
    if (!r->is_power_of_two) return dc_oracle_round((dc_exact){ scale, 0 }, DC_FP32);
    return between(exp2(ceil(log2(scale * (1 - 0x1p-23)))), exp2(ceil(log2(scale))));
}

/* A quotient that fp32 holds exactly is not rounded, so a true tie must go to the even level. */
dc_exact dc_oracle_quantize(float x, float scale, dc_levels levels, dc_dtype dtype)
{
    double quotient = scale == 0 ? 0 : (double)x / scale;
    return dc_oracle_round(level_of(quotient, quotient == (float)quotient ? 0 : 2, levels, scale),
                           dtype);
}
