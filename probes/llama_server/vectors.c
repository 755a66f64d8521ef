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

CLONED dc_dot_result dot(const float *w, const double *x, const float *slack, int n)
{
    double sums[LANES] = { 0 };
    float slacks[LANES] = { 0 };
    for (; n >= LANES; n -= LANES, w += LANES, x += LANES, slack += LANES)
#pragma GCC unroll 1
        for (int l = 0; l < LANES; l++) {
            sums[l] += w[l] * x[l];
            slacks[l] += fabsf(w[l]) * slack[l];
        }
    for (int l = 0; l < n; l++) {
        sums[l] += w[l] * x[l];
        slacks[l] += fabsf(w[l]) * slack[l];
    }
    for (int s = LANES / 2; s; s /= 2)
        for (int l = 0; l < s; l++) {
            sums[l] += sums[l + s];
            slacks[l] += slacks[l + s];
        }
    return (dc_dot_result){ sums[0], slacks[0] };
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
