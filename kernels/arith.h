/* arith.h: the functions that reach a tensor, built from + - * / and fma alone, so that every
 * compiler, CPU and GPU gives the same bits. Compiled as C and as CUDA, and free of branches that
 * would stop a loop from being vectorised. Changing a result here changes every golden. */
#ifndef DC_ARITH_H
#define DC_ARITH_H

#include "kernels/dtype.h"

#include <math.h>

/* Goldens record this. It names the `invariant` arithmetic: this file and the orders in ops.h. */
#define DC_ARITHMETIC_VERSION 1

typedef enum {
    DC_SILU,
    DC_GELU,
    DC_GELU_TANH,
    DC_RELU,
    DC_LOGISTIC,
    DC_SOFTCAP,
    DC_CLAMPED_SWIGLU
} dc_activation;

DC_INLINE float dc_max(float a, float b) /* a if b is a NaN, unlike some fmaxf */
{
    return b > a ? b : a;
}

/* Within 1 ulp on [-87, 88]. Below that it is 0 and above it infinity, so it is never subnormal. */
DC_INLINE float dc_exp(float x)
{
    /* Adding 1.5 * 2^23 leaves the nearest integer n to x / ln 2 in the low bits. */
    float shifted = fmaf(x, 1.44269502f, 12582912.0f);
    float n = shifted - 12582912.0f;
    float r = fmaf(n, -1.42860677e-6f, fmaf(n, -0.693145752f, x));
    float p = 1.0f / 5040;
    p = fmaf(p, r, 1.0f / 720);
    p = fmaf(p, r, 1.0f / 120);
    p = fmaf(p, r, 1.0f / 24);
    p = fmaf(p, r, 1.0f / 6);
    p = fmaf(p, r, 0.5f);
    p = fmaf(p, r, 1.0f);
    p = fmaf(p, r, 1.0f);
    float y = p * dc_from_bits((dc_bits(shifted) + 127) << 23);
    y = x < -87.0f ? 0.0f : y;
    return x > 88.0f ? dc_from_bits(DC_INF_BITS) : y;
}

/* cap * tanh(x / cap), within 7 * 2^-24 * cap. */
DC_INLINE float dc_softcap(float x, float cap)
{
    float e = dc_exp((x < 0.0f ? 2.0f : -2.0f) * (x / cap));
    return (x < 0.0f ? -cap : cap) * ((1.0f - e) / (1.0f + e));
}

/* Within 2 ulp for a finite x of at least 1, which is all that a softmax asks for. */
DC_INLINE float dc_log(float x)
{
    /* x = 2^n * m with m in [1/sqrt 2, sqrt 2), and log m = 2 atanh((m - 1) / (m + 1)). */
    uint32_t n = (dc_bits(x) - dc_bits(0.707106769f)) >> 23;
    float m = dc_from_bits(dc_bits(x) - (n << 23));
    float s = (m - 1.0f) / (m + 1.0f), s2 = s * s;
    float p = fmaf(fmaf(fmaf(2.0f / 9, s2, 2.0f / 7), s2, 2.0f / 5), s2, 2.0f / 3);
    float y = fmaf((float)n, 0.693147182f, fmaf(p * s2, s, s + s));
    return dc_is_finite(x) ? y : x;
}

/* erfc z = t * exp(-z^2) * P(t) with t = 1 / (1 + z / 2), for z >= 0. P is a least-squares fit on
 * [0, 9.4] with a relative error below 7e-8. */
DC_INLINE float dc_erfc(float x)
{
    float z = x < 0.0f ? -x : x;
    float t = 1.0f / fmaf(z, 0.5f, 1.0f);
    float p = -0.0598973744f;
    p = fmaf(p, t, 0.288436532f);
    p = fmaf(p, t, -0.494787276f);
    p = fmaf(p, t, 0.286237955f);
    p = fmaf(p, t, -0.0318739302f);
    p = fmaf(p, t, 0.204734638f);
    p = fmaf(p, t, 0.242632434f);
    p = fmaf(p, t, 0.28243351f);
    p = fmaf(p, t, 0.282083482f);
    float y = t * p * dc_exp(-z * z);
    return x < 0.0f ? 2.0f - y : y;
}

/* gpt-oss's: the gate is cut off at `limit`, and `up` at plus and minus that. */
DC_INLINE float dc_clamped_swiglu(float gate, float up, float limit, float alpha)
{
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    return gate / (1.0f + dc_exp(-alpha * gate)) * (up + 1.0f);
}

/* The kinds that have no parameter. */
DC_INLINE float dc_activate(float x, dc_activation kind)
{
    if (kind == DC_LOGISTIC) return 1.0f / (1.0f + dc_exp(-x));
    if (kind == DC_SILU) return x / (1.0f + dc_exp(-x));
    if (kind == DC_GELU) return 0.5f * x * dc_erfc(x * -0.707106769f);
    /* (1 + tanh u) / 2 is the logistic function of 2u. */
    if (kind == DC_GELU_TANH)
        return x / (1.0f + dc_exp(-1.59576917f * fmaf(0.044715f * x, x * x, x)));
    return x < 0.0f ? 0.0f : x;
}

/* One half of a RoPE rotation: the first with (x1, -x2), the second with (x2, x1). */
DC_INLINE float dc_rotate(float x, float partner, float cosine, float sine)
{
    return fmaf(partner, sine, x * cosine);
}

DC_INLINE float dc_inverse_rms(float sum_of_squares, int n, float epsilon)
{
    return 1.0f / sqrtf(sum_of_squares / (float)n + epsilon);
}

/* A softmax over the keys seen so far: their largest score, and the sum of exp(score - max). */
typedef struct {
    float max, sum;
} dc_softmax;

/* The factors that bring what was accumulated, and a new segment, to their common maximum. */
typedef struct {
    float before, segment;
} dc_rescale;

/* Without any key, `total` is { -infinity, 0 }. */
DC_INLINE dc_rescale dc_softmax_merge(dc_softmax *total, dc_softmax segment)
{
    float max = dc_max(total->max, segment.max);
    dc_rescale by = { dc_exp(total->max - max), dc_exp(segment.max - max) };
    total->sum = fmaf(total->sum, by.before, segment.sum * by.segment);
    total->max = max;
    return by;
}

DC_INLINE float dc_rescaled_sum(float before, float segment, dc_rescale by)
{
    return fmaf(before, by.before, segment * by.segment);
}

#endif
