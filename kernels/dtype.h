/* dtype.h: the three number formats, and exact conversions between them. Compiled as C and as
 * CUDA. Every rounding is to nearest even, and gives each NaN the same bits. */
#ifndef DC_DTYPE_H
#define DC_DTYPE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __CUDACC__
#define DC_INLINE static __device__ __forceinline__
#else
#define DC_INLINE static inline __attribute__((always_inline))
#endif

typedef enum { DC_FP32, DC_FP16, DC_BF16 } dc_dtype;

extern const char *const dc_dtype_names[]; /* "fp32", "fp16", "bf16", NULL */

#define DC_NAN_BITS 0x7fc00000U
#define DC_INF_BITS 0x7f800000U

DC_INLINE size_t dc_dtype_size(dc_dtype dtype)
{
    return dtype == DC_FP32 ? 4 : 2;
}

DC_INLINE uint32_t dc_bits(float x)
{
#ifdef __CUDA_ARCH__
    return __float_as_uint(x);
#else
    uint32_t bits;
    __builtin_memcpy(&bits, &x, sizeof bits);
    return bits;
#endif
}

DC_INLINE float dc_from_bits(uint32_t bits)
{
#ifdef __CUDA_ARCH__
    return __uint_as_float(bits);
#else
    float x;
    __builtin_memcpy(&x, &bits, sizeof x);
    return x;
#endif
}

DC_INLINE bool dc_is_nan(float x)
{
    return (dc_bits(x) & 0x7fffffffU) > DC_INF_BITS;
}

DC_INLINE bool dc_is_finite(float x)
{
    return (dc_bits(x) & DC_INF_BITS) != DC_INF_BITS;
}

DC_INLINE float dc_from_bf16(uint16_t bits)
{
    return dc_from_bits((uint32_t)bits << 16);
}

DC_INLINE uint16_t dc_to_bf16(float x)
{
    uint32_t bits = dc_is_nan(x) ? DC_NAN_BITS : dc_bits(x);
    return (uint16_t)((bits + 0x7fffU + (bits >> 16 & 1)) >> 16);
}

/* A GPU gives NaNs its own bits here; dc_round gives them ours. */
DC_INLINE float dc_from_fp16(uint16_t bits)
{
#ifdef __CUDA_ARCH__
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
#else
    uint32_t sign = (uint32_t)(bits & 0x8000) << 16, rest = bits & 0x7fffU;
    if (rest >= 0x7c00) return dc_from_bits(sign | DC_INF_BITS | rest << 13);
    if (rest < 0x0400) return dc_from_bits(sign | dc_bits((float)rest * 0x1p-24f));
    return dc_from_bits(sign | (rest + (112U << 10)) << 13);
#endif
}

DC_INLINE uint16_t dc_to_fp16(float x)
{
    if (dc_is_nan(x)) return 0x7e00;
#ifdef __CUDA_ARCH__
    uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
#else
    uint32_t sign = dc_bits(x) >> 16 & 0x8000, rest = dc_bits(x) & 0x7fffffffU;
    if (rest >= dc_bits(65520.0f)) return (uint16_t)(sign | 0x7c00);
    /* Floats near 0.5 are 2^-24 apart, like fp16's subnormals, so the addition rounds for us. */
    if (rest < dc_bits(0x1p-14f))
        return (uint16_t)(sign | (dc_bits(dc_from_bits(rest) + 0.5f) - dc_bits(0.5f)));
    return (uint16_t)(sign | (rest - (112U << 23) + 0xfffU + (rest >> 13 & 1)) >> 13);
#endif
}

/* The nearest value that `dtype` holds, as a float. */
DC_INLINE float dc_round(float x, dc_dtype dtype)
{
    if (dtype == DC_BF16) return dc_from_bf16(dc_to_bf16(x));
    if (dtype == DC_FP16) x = dc_from_fp16(dc_to_fp16(x));
    return dc_is_nan(x) ? dc_from_bits(DC_NAN_BITS) : x;
}

/* Element `i` of an aligned array of `dtype`. */
DC_INLINE float dc_load(const void *array, size_t i, dc_dtype dtype)
{
    if (dtype == DC_FP32) return ((const float *)array)[i];
    uint16_t bits = ((const uint16_t *)array)[i];
    return dtype == DC_BF16 ? dc_from_bf16(bits) : dc_from_fp16(bits);
}

DC_INLINE void dc_store(void *array, size_t i, float x, dc_dtype dtype)
{
    if (dtype == DC_FP32)
        ((float *)array)[i] = x;
    else
        ((uint16_t *)array)[i] = dtype == DC_BF16 ? dc_to_bf16(x) : dc_to_fp16(x);
}

#endif
