/* tensor_cores.h: what mma.sync computes from fp16 or bf16 factors and an fp32 accumulator, on each
 * family of GPUs. It takes the products a block at a time, and for each block:
 *
 *   1. Products are exact, and are not normalised: one's exponent is the sum of its factors'. A
 *      subnormal has the exponent of the smallest normal number.
 *   2. E is the largest exponent among the products and the accumulator that are not zero, and at
 *      least the family's lowest.
 *   3. Each of them is truncated toward zero to a multiple of 2^(E - fraction_bits).
 *   4. They are added exactly, and the sum is truncated toward zero to fp32.
 *
 * Infinities and NaNs add as in IEEE 754, and a sum of 2^128 or more is infinite. */
#ifndef DC_TENSOR_CORES_H
#define DC_TENSOR_CORES_H

#include "kernels/dtype.h"

typedef enum { DC_NO_TENSOR_CORES, DC_AMPERE, DC_HOPPER, DC_N_FAMILIES } dc_tensor_cores;

extern const char *const dc_tensor_cores_names[]; /* NULL ends it */

enum { DC_MAX_MMA_BLOCK = 16 };

typedef struct {
    int block; /* products; it divides DC_MAX_MMA_BLOCK */
    int fraction_bits, lowest_exponent;
} dc_mma_rules;

DC_INLINE dc_mma_rules dc_mma_rules_of(dc_tensor_cores family)
{
    const dc_mma_rules ampere = { 8, 24, -132 }, hopper = { 16, 25, -133 };
    return family == DC_AMPERE ? ampere : hopper;
}

DC_INLINE int dc_lowest_normal_exponent(dc_dtype dtype)
{
    return dtype == DC_FP16 ? -14 : -126;
}

/* The reference: c + the sum of a[i] * b[i], block after block. The factors are exact in `dtype`.
 */
float dc_mma(float c, const float *a, const float *b, int n, dc_dtype dtype,
             dc_tensor_cores family);

/* The same from +0, where each of b is 1. */
float dc_mma_sum(const float *a, int n, dc_dtype dtype, dc_tensor_cores family);

#endif
