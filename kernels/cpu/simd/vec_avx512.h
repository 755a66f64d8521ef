/* vec_avx512.h: the calls of vec.h, with a vec in one register. */
#ifndef DC_VEC_AVX512_H
#define DC_VEC_AVX512_H

#include "kernels/dtype.h"

#include <immintrin.h>

enum { VEC_REGISTERS = 32, REGISTER_SIZE = 64 };
typedef int32_t ints __attribute__((vector_size(REGISTER_SIZE)));
typedef uint32_t words __attribute__((vector_size(REGISTER_SIZE)));
typedef float floats __attribute__((vector_size(REGISTER_SIZE)));
typedef uint16_t halves __attribute__((vector_size(REGISTER_SIZE / 2)));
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

DC_INLINE vec vec_fma(vec a, vec b, vec c)
{
    return _mm512_fmadd_ps(a, b, c);
}

DC_INLINE vec vec_max(vec a, vec b)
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

DC_INLINE vec vec_bf16_half(vec pairs, bool high)
{
    return (vec)(high ? _mm512_and_si512((__m512i)pairs, _mm512_set1_epi32(-65536))
                      : _mm512_slli_epi32((__m512i)pairs, 16));
}

DC_INLINE vec vec_through_fp16(vec x)
{
    return _mm512_cvtph_ps(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}

DC_INLINE ints ints_max(ints a, ints b)
{
    return (ints)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

DC_INLINE floats floats_fma(floats a, floats b, floats c)
{
    return _mm512_fmadd_ps(a, b, c);
}

DC_INLINE floats floats_min(floats a, floats b)
{
    return _mm512_min_ps(a, b);
}

DC_INLINE halves floats_to_fp16(floats x)
{
    return (halves)_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
}

DC_INLINE floats floats_from_fp16(halves x)
{
    return _mm512_cvtph_ps((__m256i)x);
}

DC_INLINE floats floats_from_bf16(halves x)
{
    return (floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32((__m256i)x), 16);
}

#endif
