/* mma.sync.m16n8k16: fragments as the PTX manual lays them out, and the sums that have been
 * measured on each family's tensor cores. It works on integer significands, as they do, and shares
 * no arithmetic with the kernels' model of them. */
#include "base/text.h"
#include "kernels/dtype.h"
#include "tools/gpusim/warp.h"

#include <math.h>

enum { M = 16, N = 8, K = 16, EXPONENT_OF_ZERO = -1000 };

/* Rules that a GPU might plausibly have instead. GPUSIM_FAULT=mma:NAME plants one. */
typedef enum {
    SOUND,
    ONE_BIT_MORE,
    ONE_BIT_FEWER,
    HALF_BLOCKS,
    NO_LOWEST_EXPONENT,
    ROUNDED_SUM,
    FLOORED_TERMS,
    LATE_ACCUMULATOR,
    ZERO_HAS_EXPONENT,
    FLUSHED_FACTORS,
    NORMALISED_FACTORS,
    FLUSHED_SUM,
    SATURATED_SUM,
} flaw;

static const char *const flaw_names[] = { "",
                                          "mma:one-bit-more",
                                          "mma:one-bit-fewer",
                                          "mma:half-blocks",
                                          "mma:no-lowest-exponent",
                                          "mma:rounded-sum",
                                          "mma:floored-terms",
                                          "mma:late-accumulator",
                                          "mma:zero-has-exponent",
                                          "mma:flushed-factors",
                                          "mma:normalised-factors",
                                          "mma:flushed-sum",
                                          "mma:saturated-sum",
                                          NULL };

typedef struct {
    int n_products, fraction_bits, lowest_exponent;
    flaw flaw;
} family;

typedef struct {
    int exponent_bits, fraction_bits;
} format;

/* A number is sign * significand * 2^(exponent - its format's fraction bits), plus `special`. */
typedef struct {
    int sign, significand, exponent;
    float special; /* an infinity, a NaN or 0 */
} number;

static number unpack(uint32_t bits, format f)
{
    int all_ones = (1 << f.exponent_bits) - 1, field = (int)(bits >> f.fraction_bits) & all_ones;
    int fraction = (int)(bits & ((1U << f.fraction_bits) - 1));
    number x = { bits >> (f.exponent_bits + f.fraction_bits) & 1 ? -1 : 1,
                 (field > 0) << f.fraction_bits | fraction, DC_MAX(field, 1) - all_ones / 2 };
    if (!x.significand) x.exponent = EXPONENT_OF_ZERO;
    if (field == all_ones) x.special = fraction ? NAN : (float)x.sign * INFINITY;
    return x;
}

/* Sixteen factors, field by field, so that the loops over them vectorise. */
typedef struct {
    int signs[K], significands[K], exponents[K];
    float specials[K];
    bool has_special;
} factors;

/* A register holds two neighbours in k, the first in its low half. */
static void unpack_pair(factors *out, int k, uint32_t pair, format f)
{
    for (int end = k + 2; k < end; k++, pair >>= 16) {
        number x = unpack(pair & 0xffff, f);
        out->signs[k] = x.sign;
        out->significands[k] = x.significand;
        out->exponents[k] = x.exponent;
        out->specials[k] = x.special;
        out->has_special |= x.special != 0;
    }
}

/* The sum of the products that are not finite, or 0. */
static float special_sum(const factors *a, const factors *b, int begin, int end)
{
    float sum = 0;
    for (int k = begin; k < end; k++)
        if (a->specials[k] != 0 || b->specials[k] != 0)
            sum += (a->specials[k] + (float)(a->signs[k] * a->significands[k])) *
                   (b->specials[k] + (float)(b->signs[k] * b->significands[k]));
    return sum;
}

/* The fp32 bits of units * 2^scale, cut toward zero. */
static uint32_t pack(int64_t units, int scale, flaw planted)
{
    if (!units) return 0;
    uint64_t size = (uint64_t)llabs(units);
    uint32_t sign = (uint32_t)(units < 0) << 31;
    int exponent = DC_MAX(63 - __builtin_clzll(size) + scale, -126), shift = exponent - 23 - scale;
    if (exponent > 127) return sign | (planted == SATURATED_SUM ? 0x7f7fffff : 0x7f800000);
    if (planted == ROUNDED_SUM && shift > 0) size += 1ULL << (shift - 1);
    uint32_t significand = (uint32_t)(shift >= 0 ? size >> shift : size << -shift);
    if (planted == FLUSHED_SUM && significand < 1U << 23) return sign;
    return sign | (((uint32_t)(exponent + 126) << 23) + significand);
}

/* Moves the point to the family's place, and drops what then lies below the top exponent's. */
static int aligned(int significand, int n_widened, int below_top)
{
    return significand << n_widened >> DC_MIN(below_top, 31);
}

DC_INLINE uint32_t add_block(uint32_t bits, const factors *a, const factors *b, int begin, format f,
                             family gpu)
{
    int end = begin + gpu.n_products;
    number c = unpack(bits, (format){ 8, 23 });
    if (a->has_special || b->has_special) c.special += special_sum(a, b, begin, end);
    if (c.special != 0)
        return isnan(c.special) ? 0x7fffffff : c.special < 0 ? 0xff800000 : 0x7f800000;

    int top = DC_MAX(c.exponent, gpu.lowest_exponent);
    for (int k = begin; k < end; k++) {
        int exponent = a->exponents[k] + b->exponents[k];
        top = DC_MAX(top, exponent);
    }
    int64_t units =
        (int64_t)c.sign * aligned(c.significand, gpu.fraction_bits - 23, top - c.exponent);
    for (int k = begin; k < end; k++) {
        int size = aligned(a->significands[k] * b->significands[k],
                           gpu.fraction_bits - 2 * f.fraction_bits,
                           top - a->exponents[k] - b->exponents[k]);
        units += a->signs[k] == b->signs[k] ? size : -size;
        if (gpu.flaw == FLOORED_TERMS && a->signs[k] != b->signs[k])
            units -= ldexp(a->significands[k] * b->significands[k],
                           gpu.fraction_bits - 2 * f.fraction_bits - top + a->exponents[k] +
                               b->exponents[k]) > size;
    }
    return pack(units, top - gpu.fraction_bits, gpu.flaw);
}

static factors misread(factors x, format f, flaw planted)
{
    for (int k = 0; k < K; k++) {
        if (planted == ZERO_HAS_EXPONENT && !x.significands[k])
            x.exponents[k] = 2 - (1 << (f.exponent_bits - 1));
        if (x.significands[k] >> f.fraction_bits || !x.significands[k]) continue;
        if (planted == FLUSHED_FACTORS) x.significands[k] = 0;
        for (; planted == NORMALISED_FACTORS && !(x.significands[k] >> f.fraction_bits);
             x.exponents[k]--)
            x.significands[k] *= 2;
    }
    return x;
}

/* Apart from the sound sum, so that the compiler knows that one's rules. */
static uint32_t add_wrongly(uint32_t c, const factors *row, const factors *column, format f,
                            family gpu, flaw planted)
{
    factors a = misread(*row, f, planted), b = misread(*column, f, planted);
    gpu.flaw = planted;
    gpu.fraction_bits += (planted == ONE_BIT_MORE) - (planted == ONE_BIT_FEWER);
    if (planted == HALF_BLOCKS) gpu.n_products /= 2;
    if (planted == NO_LOWEST_EXPONENT) gpu.lowest_exponent = -150;
    uint32_t sum = planted == LATE_ACCUMULATOR ? 0 : c;
    for (int begin = 0; begin < K; begin += gpu.n_products)
        sum = add_block(sum, &a, &b, begin, f, gpu);
    return planted == LATE_ACCUMULATOR ? dc_bits(dc_from_bits(sum) + dc_from_bits(c)) : sum;
}

static flaw planted_flaw(void)
{
    static int index = -1;
    const char *name = index < 0 ? getenv("GPUSIM_FAULT") : NULL;
    if (index < 0) index = name ? DC_MAX(dc_name_index(flaw_names, name), SOUND) : SOUND;
    return index;
}

/* mma d[4], a[4], b[2], c[4]. Lanes come in groups of four: a group has rows g and g + 8 of A, C
 * and D and column g of B, and each of its lanes has two neighbours in every eight. */
void run_mma(warp *w, const instruction *in)
{
    static const family ampere = { 8, 24, -132 }, hopper = { 16, 25, -133 };
    if (!warp_align(w, in)) return;
    format f = strstr(in->spelling, "bf16") ? (format){ 8, 7 } : (format){ 5, 10 };
    factors rows[M] = { 0 }, columns[N] = { 0 };
    EACH_LANE (lane) {
        int group = lane / 4, k = lane % 4 * 2;
        for (int i = 0; i < 4; i++)
            unpack_pair(&rows[group + i % 2 * 8], k + i / 2 * 8, source(w, in, i)->low[lane], f);
        for (int i = 0; i < 2; i++)
            unpack_pair(&columns[group], k + i * 8, source(w, in, 4 + i)->low[lane], f);
    }
    uint32_t d[4][WARP];
    flaw planted = planted_flaw();
    bool is_hopper = w->block->launch->is_hopper;
    for (int i = 0; i < 4; i++) {
        EACH_LANE (lane) {
            const factors *a = &rows[lane / 4 + i / 2 * 8], *b = &columns[lane % 4 * 2 + i % 2];
            uint32_t c = source(w, in, 6 + i)->low[lane];
            d[i][lane] = planted ? add_wrongly(c, a, b, f, is_hopper ? hopper : ampere, planted)
                         : is_hopper
                             ? add_block(c, a, b, 0, f, hopper)
                             : add_block(add_block(c, a, b, 0, f, ampere), a, b, 8, f, ampere);
        }
    }
    for (int i = 0; i < 4; i++)
        commit(w, w->registers[in->to[i].row].low, d[i]);
}
