/* codes.h: what all quantised weights have in common. Compiled as C and as CUDA.
 *
 * A weight is a code of a few bits, and it shares some factors with a group of its neighbours along
 * K. Formats differ in where they keep these, but one formula gives the value of all. Each product
 * in it is exact, or else is the one rounding that the format's own reference makes. */
#ifndef DC_CODES_H
#define DC_CODES_H

#include "kernels/arith.h"

/* What a code stands for: itself, or a float of 4 bits (e2m1) or of 8 (e4m3). */
typedef enum { DC_INTEGERS, DC_FP4_LEVELS, DC_FP8_LEVELS } dc_levels;

typedef struct {
    int bits; /* of a code */
    dc_levels levels;
    int zero; /* of each group, unless it has one of its own */

    /* So many groups make a block, as a power of 2. They share `scale` and `min`, and each has its
     * `subscale` and `submin`. 0 for a format without those. */
    int log_block;
    bool has_mins;
    bool divides;     /* the subscale by the scale */
    dc_dtype factors; /* in which `scale` and `min` are exact */
} dc_coding;

enum { DC_LOG_WHOLE_COLUMN = 30 };

/* The codes that formats have. Kernels are compiled for each. */
#define DC_EACH_CODE_KIND(X, ...)    \
    X(4, DC_INTEGERS, __VA_ARGS__)   \
    X(5, DC_INTEGERS, __VA_ARGS__)   \
    X(6, DC_INTEGERS, __VA_ARGS__)   \
    X(8, DC_INTEGERS, __VA_ARGS__)   \
    X(4, DC_FP4_LEVELS, __VA_ARGS__) \
    X(8, DC_FP8_LEVELS, __VA_ARGS__)
#define DC_CODE_KIND(bits, levels) ((levels) == DC_INTEGERS ? (bits) : -(bits))

DC_INLINE int dc_code_kind(const dc_coding *coding)
{
    return DC_CODE_KIND(coding->bits, coding->levels);
}

/* The last three are exact in bf16. */
typedef struct {
    float scale, min;
    float subscale, submin, zero;
} dc_group;

/* The bits of a small float, set into those of an fp32, give its value if it is normal. A
 * subnormal one has then gained a leading 1, and doubling and subtracting takes that away. */
#define DC_LEVEL_SHIFT(levels) ((levels) == DC_FP4_LEVELS ? 22 : 20)
#define DC_LEVEL_BIAS(levels) ((levels) == DC_FP4_LEVELS ? 126U << 23 : 120U << 23)
#define DC_LEAST_NORMAL_LEVEL(levels) ((levels) == DC_FP4_LEVELS ? 1.0f : 0x1p-6f)

/* It takes e4m3's NaN for 480. */
DC_INLINE float dc_level(uint32_t code, dc_levels levels)
{
    if (levels == DC_INTEGERS) return (float)code;
    int sign = levels == DC_FP4_LEVELS ? 3 : 7;
    float normal = dc_from_bits(((code & ((1U << sign) - 1)) << DC_LEVEL_SHIFT(levels)) +
                                DC_LEVEL_BIAS(levels));
    float subnormal = fmaf(normal, 2, -DC_LEAST_NORMAL_LEVEL(levels));
    return dc_from_bits(dc_bits(subnormal < normal ? subnormal : normal) | code >> sign << 31);
}

DC_INLINE bool dc_code_is_nan(uint32_t code, dc_levels levels)
{
    return levels == DC_FP8_LEVELS && (code & 0x7f) == 0x7f;
}

/* From one level to the next. */
DC_INLINE float dc_group_step(const dc_coding *coding, dc_group group)
{
    if (!coding->log_block) return group.scale;
    return coding->divides ? group.subscale / group.scale : group.subscale * group.scale;
}

DC_INLINE float dc_group_offset(const dc_coding *coding, dc_group group)
{
    if (!coding->has_mins) return -0.0f;
    return -(coding->log_block ? group.min * group.submin : group.min);
}

DC_INLINE float dc_code_value(const dc_coding *coding, dc_group group, uint32_t code)
{
    return fmaf(dc_level(code, coding->levels) - group.zero, dc_group_step(coding, group),
                dc_group_offset(coding, group));
}

#endif
