/* vec_neon.h: the calls of vec.h, with a vec in four registers. */
#ifndef DC_VEC_NEON_H
#define DC_VEC_NEON_H

#include "kernels/dtype.h"

#include <arm_neon.h>

enum { VEC_REGISTERS = 8, REGISTER_SIZE = 16 };
typedef int32_t ints __attribute__((vector_size(REGISTER_SIZE)));
typedef uint32_t words __attribute__((vector_size(REGISTER_SIZE)));
typedef float floats __attribute__((vector_size(REGISTER_SIZE)));
typedef uint16_t halves __attribute__((vector_size(REGISTER_SIZE / 2)));
typedef struct {
    float32x4_t q[4];
} vec;

/* The vec whose quarter `i` is `quarter`. */
#define BY_QUARTERS(quarter)                                                      \
    vec result;                                                                   \
    _Pragma("GCC unroll 4") for (size_t i = 0; i < 4; i++) result.q[i] = quarter; \
    return result

DC_INLINE vec vec_splat(float x)
{
    BY_QUARTERS(vdupq_n_f32(x));
}

DC_INLINE vec vec_load(const void *from)
{
    BY_QUARTERS(vld1q_f32((const float *)from + 4 * i));
}

DC_INLINE void vec_store(float *to, vec x)
{
    vst1q_f32(to, x.q[0]);
    vst1q_f32(to + 4, x.q[1]);
    vst1q_f32(to + 8, x.q[2]);
    vst1q_f32(to + 12, x.q[3]);
}

DC_INLINE vec vec_fma(vec a, vec b, vec c)
{
    BY_QUARTERS(vfmaq_f32(c.q[i], a.q[i], b.q[i]));
}

/* FMAX and FMAXNM both treat NaNs and zeros in ways of their own. */
DC_INLINE vec vec_max(vec a, vec b)
{
    BY_QUARTERS(vbslq_f32(vcgtq_f32(b.q[i], a.q[i]), b.q[i], a.q[i]));
}

DC_INLINE vec vec_load_fp16(const void *from)
{
    BY_QUARTERS(vcvt_f32_f16((float16x4_t)vld1_u16((const uint16_t *)from + 4 * i)));
}

DC_INLINE vec vec_load_bf16(const void *from)
{
    BY_QUARTERS((float32x4_t)vshll_n_u16(vld1_u16((const uint16_t *)from + 4 * i), 16));
}

DC_INLINE vec vec_bf16_half(vec pairs, bool high)
{
    BY_QUARTERS(
        (float32x4_t)(high ? (uint32x4_t)pairs.q[i] & 0xffff0000U : (uint32x4_t)pairs.q[i] << 16));
}

DC_INLINE vec vec_through_fp16(vec x)
{
    BY_QUARTERS(vcvt_f32_f16(vcvt_f16_f32(x.q[i])));
}

DC_INLINE ints ints_max(ints a, ints b)
{
    return vmaxq_s32(a, b);
}

DC_INLINE floats floats_fma(floats a, floats b, floats c)
{
    return vfmaq_f32(c, a, b);
}

DC_INLINE floats floats_min(floats a, floats b)
{
    return vminq_f32(a, b);
}

DC_INLINE halves floats_to_fp16(floats x)
{
    return (halves)vcvt_f16_f32(x);
}

DC_INLINE floats floats_from_fp16(halves x)
{
    return vcvt_f32_f16((float16x4_t)x);
}

DC_INLINE floats floats_from_bf16(halves x)
{
    return (floats)vshll_n_u16(x, 16);
}

#endif
