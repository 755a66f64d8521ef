/* vec_avx2.h: the calls of vec.h, with a vec in two registers. */
#ifndef DC_VEC_AVX2_H
#define DC_VEC_AVX2_H

#include "kernels/dtype.h"

#include <immintrin.h>

enum { VEC_REGISTERS = 8, REGISTER_SIZE = 32 };
typedef int32_t ints __attribute__((vector_size(REGISTER_SIZE)));
typedef uint32_t words __attribute__((vector_size(REGISTER_SIZE)));
typedef float floats __attribute__((vector_size(REGISTER_SIZE)));
typedef uint16_t halves __attribute__((vector_size(REGISTER_SIZE / 2)));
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

/* The matmul needs all 16 registers. The empty statement keeps GCC from moving an FMA down to the
 * next link of its chain, which would keep its operands alive and spill the sums. */
DC_INLINE vec vec_fma(vec a, vec b, vec c)
{
    vec sum = { _mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high) };
    __asm__("" : "+x"(sum.low), "+x"(sum.high));
    return sum;
}

DC_INLINE vec vec_max(vec a, vec b)
{
    return (vec){ _mm256_max_ps(b.low, a.low), _mm256_max_ps(b.high, a.high) };
}

DC_INLINE vec vec_load_fp16(const void *from)
{
    const __m128i *eights = from;
    return (vec){ _mm256_cvtph_ps(_mm_loadu_si128(eights)),
                  _mm256_cvtph_ps(_mm_loadu_si128(eights + 1)) };
}

DC_INLINE __m256 eight_bf16(__m256i pairs, bool high)
{
    return (__m256)(high ? _mm256_and_si256(pairs, _mm256_set1_epi32(-65536))
                         : _mm256_slli_epi32(pairs, 16));
}

DC_INLINE vec vec_load_bf16(const void *from)
{
    const __m128i *eights = from;
    return (vec){ eight_bf16(_mm256_cvtepu16_epi32(_mm_loadu_si128(eights)), false),
                  eight_bf16(_mm256_cvtepu16_epi32(_mm_loadu_si128(eights + 1)), false) };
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

DC_INLINE ints ints_max(ints a, ints b)
{
    return (ints)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

DC_INLINE floats floats_fma(floats a, floats b, floats c)
{
    return _mm256_fmadd_ps(a, b, c);
}

DC_INLINE floats floats_min(floats a, floats b)
{
    return _mm256_min_ps(a, b);
}

DC_INLINE halves floats_to_fp16(floats x)
{
    return (halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

DC_INLINE floats floats_from_fp16(halves x)
{
    return _mm256_cvtph_ps((__m128i)x);
}

DC_INLINE floats floats_from_bf16(halves x)
{
    return eight_bf16(_mm256_cvtepu16_epi32((__m128i)x), false);
}

#endif
