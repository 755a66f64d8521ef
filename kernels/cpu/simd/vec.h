/* vec.h: sixteen floats, in whatever registers the instruction set has.
 *
 * The files of this folder are compiled once for each instruction set, with DC_ISA as its name.
 * They vectorise across outputs and never along a sum, so each lane does what the reference does.
 */
#ifndef DC_VEC_H
#define DC_VEC_H

#include "kernels/dtype.h"

#include <immintrin.h>

enum { VEC = 16 };

#define UNROLL _Pragma("GCC unroll 8")

#ifdef __AVX512F__

enum { VEC_REGISTERS = 32 };
typedef __m512 vec;

DC_INLINE vec vec_splat(float x)
{
    return _mm512_set1_ps(x);
}

DC_INLINE vec vec_load(const void *from)
{
    return _mm512_loadu_ps(from);
}

DC_INLINE void vec_store(float *to, vec x)
{
    _mm512_storeu_ps(to, x);
}

DC_INLINE vec vec_add(vec a, vec b)
{
    return _mm512_add_ps(a, b);
}

DC_INLINE vec vec_fma(vec a, vec b, vec c)
{
    return _mm512_fmadd_ps(a, b, c);
}

DC_INLINE vec vec_max(vec a, vec b) /* as dc_max */
{
    return _mm512_max_ps(b, a);
}

DC_INLINE vec vec_load_fp16(const void *from)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

DC_INLINE vec vec_load_bf16(const void *from)
{
    return (vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)), 16);
}

/* The bf16 in the high or the low half of each lane. */
DC_INLINE vec vec_bf16_half(vec pairs, bool high)
{
    return (vec)(high ? _mm512_and_si512((__m512i)pairs, _mm512_set1_epi32(-65536))
                      : _mm512_slli_epi32((__m512i)pairs, 16));
}

DC_INLINE vec vec_through_fp16(vec x)
{
    return _mm512_cvtph_ps(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}

#else

enum { VEC_REGISTERS = 8 };
typedef struct {
    __m256 low, high;
} vec;

DC_INLINE vec vec_splat(float x)
{
    return (vec){ _mm256_set1_ps(x), _mm256_set1_ps(x) };
}

DC_INLINE vec vec_load(const void *from)
{
    return (vec){ _mm256_loadu_ps(from), _mm256_loadu_ps((const float *)from + 8) };
}

DC_INLINE void vec_store(float *to, vec x)
{
    _mm256_storeu_ps(to, x.low);
    _mm256_storeu_ps(to + 8, x.high);
}

DC_INLINE vec vec_add(vec a, vec b)
{
    return (vec){ _mm256_add_ps(a.low, b.low), _mm256_add_ps(a.high, b.high) };
}

DC_INLINE vec vec_fma(vec a, vec b, vec c)
{
    return (vec){ _mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high) };
}

DC_INLINE vec vec_max(vec a, vec b)
{
    return (vec){ _mm256_max_ps(b.low, a.low), _mm256_max_ps(b.high, a.high) };
}

DC_INLINE vec vec_load_fp16(const void *from)
{
    const __m128i *halves = from;
    return (vec){ _mm256_cvtph_ps(_mm_loadu_si128(halves)),
                  _mm256_cvtph_ps(_mm_loadu_si128(halves + 1)) };
}

DC_INLINE __m256 eight_bf16(__m256i pairs, bool high)
{
    return (__m256)(high ? _mm256_and_si256(pairs, _mm256_set1_epi32(-65536))
                         : _mm256_slli_epi32(pairs, 16));
}

DC_INLINE vec vec_load_bf16(const void *from)
{
    const __m128i *halves = from;
    return (vec){ eight_bf16(_mm256_cvtepu16_epi32(_mm_loadu_si128(halves)), false),
                  eight_bf16(_mm256_cvtepu16_epi32(_mm_loadu_si128(halves + 1)), false) };
}

DC_INLINE vec vec_bf16_half(vec pairs, bool high)
{
    return (vec){ eight_bf16((__m256i)pairs.low, high), eight_bf16((__m256i)pairs.high, high) };
}

DC_INLINE vec vec_through_fp16(vec x)
{
    return (vec){ _mm256_cvtph_ps(_mm256_cvtps_ph(x.low, _MM_FROUND_TO_NEAREST_INT)),
                  _mm256_cvtph_ps(_mm256_cvtps_ph(x.high, _MM_FROUND_TO_NEAREST_INT)) };
}

#endif

/* Elements [i, i + VEC) of an array of `dtype`. */
DC_INLINE vec vec_load_as(const void *array, size_t i, dc_dtype dtype)
{
    const void *from = (const char *)array + i * dc_dtype_size(dtype);
    if (dtype == DC_FP32) return vec_load(from);
    return dtype == DC_BF16 ? vec_load_bf16(from) : vec_load_fp16(from);
}

/* dc_round on each element. */
DC_INLINE void round_all(float *x, size_t n, dc_dtype dtype)
{
    if (dtype == DC_BF16) {
        for (size_t i = 0; i < n; i++) {
            uint32_t bits = dc_is_nan(x[i]) ? DC_NAN_BITS : dc_bits(x[i]);
            x[i] = dc_from_bits((bits + 0x7fffU + (bits >> 16 & 1)) & 0xffff0000U);
        }
        return;
    }
    if (dtype == DC_FP16) {
        size_t i = 0;
        for (; i + VEC <= n; i += VEC)
            vec_store(x + i, vec_through_fp16(vec_load(x + i)));
        for (; i < n; i++)
            x[i] = dc_round(x[i], DC_FP16);
    }
    for (size_t i = 0; i < n; i++)
        x[i] = dc_round(x[i], DC_FP32);
}

/* The largest of -infinity and those elements that are not NaN. */
DC_INLINE float max_of(const float *x, int n)
{
    float lanes[VEC], max = -__builtin_inff();
    vec maxima = vec_splat(max);
    int i = 0;
    for (; i + VEC <= n; i += VEC)
        maxima = vec_max(maxima, vec_load(x + i));
    vec_store(lanes, maxima);
    for (int s = VEC / 2; s > 0; s /= 2)
        for (int l = 0; l < s; l++)
            lanes[l] = lanes[l + s] > lanes[l] ? lanes[l + s] : lanes[l];
    for (max = lanes[0]; i < n; i++)
        max = x[i] > max ? x[i] : max;
    return max;
}

#endif
