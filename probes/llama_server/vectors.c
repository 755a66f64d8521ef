#include "probes/llama_server/vectors.h"

#include "kernels/dtype.h"

#include <math.h>

/* The clones are static, since compilers disagree on how other files would call them. */
#ifdef __x86_64__
#define CLONED static __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define CLONED static
#endif

enum { LANES = 16 };

/* No wider than AVX2, since compilers take wider ones apart through memory. */
typedef double f64x4 __attribute__((vector_size(32), aligned(8), may_alias));
typedef float f32x8 __attribute__((vector_size(32), aligned(4), may_alias));
typedef int32_t i32x8 __attribute__((vector_size(32), aligned(4), may_alias));

CLONED dc_dot_result dot(const float *w, const double *x, const float *slack, int n)
{
    f64x4 sums[LANES / 4] = { 0 };
    f32x8 slacks[LANES / 8] = { 0 };
    for (; n >= LANES; n -= LANES, w += LANES, x += LANES, slack += LANES) {
        for (size_t i = 0; i < LANES; i += 4)
            sums[i / 4] += (f64x4){ w[i], w[i + 1], w[i + 2], w[i + 3] } * *(const f64x4 *)(x + i);
        for (size_t i = 0; i < LANES; i += 8)
            slacks[i / 8] +=
                (f32x8)(*(const i32x8 *)(w + i) & INT32_MAX) * *(const f32x8 *)(slack + i);
    }
    f64x4 s = (sums[0] + sums[2]) + (sums[1] + sums[3]);
    f32x8 t = slacks[0] + slacks[1];
    dc_dot_result total = { (s[0] + s[2]) + (s[1] + s[3]),
                            (t[0] + t[1] + t[2] + t[3]) + (t[4] + t[5] + t[6] + t[7]) };
    for (int i = 0; i < n; i++) {
        total.value += w[i] * x[i];
        total.slack += fabsf(w[i]) * slack[i];
    }
    return total;
}

dc_dot_result dc_dot(const float *w, const double *x, const float *slack, int n)
{
    return dot(w, x, slack, n);
}

CLONED void add_weighted(double *restrict sums, float *restrict slacks, const float *v,
                         double weight, float slack, int n)
{
    for (int i = 0; i < n; i++) {
        sums[i] += weight * v[i];
        slacks[i] += slack * fabsf(v[i]);
    }
}

void dc_add_weighted(double *sums, float *slacks, const float *v, double weight, float slack, int n)
{
    add_weighted(sums, slacks, v, weight, slack, n);
}

CLONED float largest_magnitude(const float *x, int n)
{
    int32_t most = 0; /* magnitudes are ordered as their bits are */
    for (int i = 0; i < n; i++) {
        int32_t bits = dc_bits(x[i]) & INT32_MAX;
        most = bits > most ? bits : most;
    }
    return dc_from_bits(most);
}

float dc_largest_magnitude(const float *x, int n)
{
    return largest_magnitude(x, n);
}

CLONED void widen_fp16(float *out, const uint16_t *halves, int64_t n)
{
    for (int64_t i = 0; i < n; i++)
        out[i] = dc_from_fp16(halves[i]);
}

void dc_widen_fp16(float *out, const uint16_t *halves, int64_t n)
{
    widen_fp16(out, halves, n);
}

CLONED uint64_t keyed_sum(const float *row, const uint64_t *keys, int n)
{
    uint64_t sum = 0;
    for (int i = 0; i < n; i++)
        sum += dc_bits(row[i]) * keys[i];
    return sum;
}

uint64_t dc_keyed_sum(const float *row, const uint64_t *keys, int n)
{
    return keyed_sum(row, keys, n);
}
