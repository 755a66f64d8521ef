/* vec.h: sixteen floats, in whatever registers the instruction set has.
 *
 * The files of this folder are compiled once for each instruction set, with DC_ISA as its name.
 * They vectorise across outputs and never along a sum, so each lane does what the reference does.
 *
 * Each instruction set has a header that defines:
 *   vec, and VEC_REGISTERS, the number of them that the registers hold;
 *   vec_splat, vec_load, vec_load_fp16, vec_load_bf16, vec_store and vec_fma;
 *   vec_max, as dc_max;
 *   vec_bf16_half, the bf16 in the high or the low half of each lane;
 *   vec_through_fp16, which rounds to fp16 and back;
 *   ints, words and floats, each one register of REGISTER_SIZE bytes that C's operators work on;
 *   ints_max, floats_fma and floats_min, which need not handle NaNs;
 *   halves, of as many lanes, with floats_to_fp16, floats_from_fp16 and floats_from_bf16. */
#ifndef DC_VEC_H
#define DC_VEC_H

#if defined(__aarch64__)
#include "kernels/cpu/simd/vec_neon.h"
#elif defined(__AVX512F__)
#include "kernels/cpu/simd/vec_avx512.h"
#else
#include "kernels/cpu/simd/vec_avx2.h"
#endif

enum { VEC = 16 };

/* With a sanitizer's checks in every copy, unrolled loops take minutes to compile and run no
 * faster. */
#ifdef DC_SANITIZED
#define UNROLL
#else
#define UNROLL _Pragma("GCC unroll 8")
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
