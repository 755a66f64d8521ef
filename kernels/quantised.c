#include "kernels/formats.h"

#include <string.h>

int dc_quantised_group_of(const dc_quantised *q, int k)
{
    int32_t group = k / q->group;
    if (q->group_of) memcpy(&group, (const char *)q->group_of + k * sizeof group, sizeof group);
    return group;
}

static float half(const uint8_t *at)
{
    return dc_formats[DC_FP16].decode(at);
}

static float power_of_two(uint8_t e8m0)
{
    return e8m0 == 255 ? NAN : ldexpf(1, e8m0 - 127);
}

/* GGUF. A column is a row of blocks. */

#define EACH_BLOCK(b, n_groups)                                               \
    const dc_number_format *format = &dc_formats[q->format];                  \
    size_t n_blocks = q->k / format->block;                                   \
    const uint8_t *start = q->codes.bytes + column * n_blocks * format->size; \
    for (const uint8_t *b = start; (b) < start + n_blocks * format->size;     \
         (b) += format->size, codes += format->block, groups += (n_groups))

/* The low halves of n bytes, and then their high halves. */
static void split_nibbles(uint8_t *restrict codes, const uint8_t *restrict bytes, int n)
{
    for (int i = 0; i < n; i++) {
        codes[i] = bytes[i] & 15;
        codes[n + i] = bytes[i] >> 4;
    }
}

/* d, and 32 signed bytes. */
void dc_decode_q8_0(uint8_t *codes, dc_group *groups, const dc_quantised *q, size_t column)
{
    EACH_BLOCK (b, 1) {
        groups->scale = half(b);
        for (int i = 0; i < 32; i++)
            codes[i] = b[2 + i] ^ 128;
    }
}

/* d, and 32 nibbles. */
void dc_decode_q4_0(uint8_t *codes, dc_group *groups, const dc_quantised *q, size_t column)
{
    EACH_BLOCK (b, 1) {
        groups->scale = half(b);
        split_nibbles(codes, b + 2, 16);
    }
}

/* d, an m that is added, and 32 nibbles. */
void dc_decode_q4_1(uint8_t *codes, dc_group *groups, const dc_quantised *q, size_t column)
{
    EACH_BLOCK (b, 1) {
        *groups = (dc_group){ half(b), -half(b + 2) };
        split_nibbles(codes, b + 4, 16);
    }
}

/* The 32 fifth bits, and 32 nibbles. */
static void read_five_bits(uint8_t *codes, const uint8_t *bytes)
{
    split_nibbles(codes, bytes + 4, 16);
    for (int i = 0; i < 32; i++)
        codes[i] |= (bytes[i / 8] >> i % 8 & 1) << 4;
}

void dc_decode_q5_0(uint8_t *codes, dc_group *groups, const dc_quantised *q, size_t column)
{
    EACH_BLOCK (b, 1) {
        groups->scale = half(b);
        read_five_bits(codes, b + 2);
    }
}

void dc_decode_q5_1(uint8_t *codes, dc_group *groups, const dc_quantised *q, size_t column)
{
    EACH_BLOCK (b, 1) {
        *groups = (dc_group){ half(b), -half(b + 2) };
        read_five_bits(codes, b + 4);
    }
}

/* The 16 bytes that begin Q4_K and Q5_K: d, dmin, and six bits of each group's subscale and submin.
 * Those of the last four groups are nibbles, and get their top bits from the first four's bytes. */
static void read_k_groups(dc_group *groups, const uint8_t *b)
{
    const uint8_t *s = b + 4;
    float scale = half(b), min = half(b + 2);
    for (int j = 0; j < 4; j++) {
        groups[j] = (dc_group){ scale, min, (float)(s[j] & 63), (float)(s[j + 4] & 63) };
        groups[j + 4] = (dc_group){ scale, min, (float)((s[j + 8] & 15) | s[j] >> 6 << 4),
                                    (float)(s[j + 8] >> 4 | s[j + 4] >> 6 << 4) };
    }
}

void dc_decode_q4_k(uint8_t *codes, dc_group *groups, const dc_quantised *q, size_t column)
{
    EACH_BLOCK (b, 8) {
        read_k_groups(groups, b);
        for (int i = 0; i < 256; i += 64)
            split_nibbles(codes + i, b + 16 + i / 2, 32);
    }
}

/* Before the nibbles come 32 bytes, whose bit j is the fifth of a code in group j. */
void dc_decode_q5_k(uint8_t *codes, dc_group *groups, const dc_quantised *q, size_t column)
{
    EACH_BLOCK (b, 8) {
        read_k_groups(groups, b);
        for (int i = 0; i < 256; i += 64)
            split_nibbles(codes + i, b + 48 + i / 2, 32);
        for (int i = 0; i < 256; i++)
            codes[i] |= (b[16 + i % 32] >> i / 32 & 1) << 4;
    }
}

/* 256 nibbles, 256 pairs of top bits, 16 signed subscales, and d. */
void dc_decode_q6_k(uint8_t *codes, dc_group *groups, const dc_quantised *q, size_t column)
{
    EACH_BLOCK (b, 16) {
        for (int i = 0; i < 256; i += 128)
            split_nibbles(codes + i, b + i / 2, 64);
        for (int i = 0; i < 256; i++)
            codes[i] |= (b[128 + i / 128 * 32 + i % 32] >> i % 128 / 32 * 2 & 3) << 4;
        float scale = half(b + 208);
        for (int j = 0; j < 16; j++) {
            groups[j].scale = scale;
            groups[j].subscale = (int8_t)b[192 + j];
        }
    }
}

/* An exponent, and 32 nibbles. ggml has no negative zero. */
void dc_decode_gguf_mxfp4(uint8_t *codes, dc_group *groups, const dc_quantised *q, size_t column)
{
    EACH_BLOCK (b, 1) {
        *groups = (dc_group){ .scale = 1, .subscale = power_of_two(*b) };
        split_nibbles(codes, b + 1, 16);
        for (int i = 0; i < 32; i++)
            codes[i] = codes[i] == 8 ? 0 : codes[i];
    }
}

/* Safetensors. Codes, scales and zeros are tensors of their own. */

static size_t place(dc_array a, size_t n, size_t k)
{
    return n * a.n_stride + k * a.k_stride;
}

static uint8_t nibble(dc_array a, size_t at)
{
    return a.bytes[at / 2] >> at % 2 * 4 & 15;
}

static void read_nibbles(uint8_t *codes, const dc_quantised *q, size_t column)
{
    for (int k = 0; k < q->k; k++)
        codes[k] = nibble(q->codes, place(q->codes, column, k));
}

static void read_scales(dc_group *groups, const dc_quantised *q, size_t column)
{
    const dc_number_format *format = &dc_formats[q->scale_format];
    for (int g = 0; g < dc_quantised_n_groups(q); g++)
        groups[g].scale = format->decode(
            q->scales.bytes + place(q->scales, column / q->columns_a_scale, g) * format->size);
}

void dc_decode_scaled_fp8(uint8_t *codes, dc_group *groups, const dc_quantised *q, size_t column)
{
    for (int k = 0; k < q->k; k++)
        codes[k] = q->codes.bytes[place(q->codes, column, k)];
    read_scales(groups, q, column);
}

/* A word has eight columns: the even ones, and then the odd ones. */
void dc_decode_awq(uint8_t *codes, dc_group *groups, const dc_quantised *q, size_t column)
{
    size_t stored = column / 8 * 8 + column % 2 * 4 + column % 8 / 2;
    read_nibbles(codes, q, stored);
    read_scales(groups, q, column);
    for (int g = 0; g < dc_quantised_n_groups(q); g++)
        groups[g].zero = nibble(q->zeros, place(q->zeros, stored, g));
}

/* A word has eight k of one column. */
void dc_decode_gptq_v2(uint8_t *codes, dc_group *groups, const dc_quantised *q, size_t column)
{
    for (int k = 0; k < q->k; k++)
        codes[k] = nibble(q->codes, place(q->codes, column, k / 8) * 8 + k % 8);
    read_scales(groups, q, column);
    for (int g = 0; g < dc_quantised_n_groups(q); g++)
        groups[g].zero = nibble(q->zeros, place(q->zeros, column, g));
}

/* The first version stores each zero less 1. */
void dc_decode_gptq(uint8_t *codes, dc_group *groups, const dc_quantised *q, size_t column)
{
    dc_decode_gptq_v2(codes, groups, q, column);
    for (int g = 0; g < dc_quantised_n_groups(q); g++)
        groups[g].zero += 1;
}

/* A word of zeros, if there are any, has eight columns of one group. */
void dc_decode_packed_int4(uint8_t *codes, dc_group *groups, const dc_quantised *q, size_t column)
{
    read_nibbles(codes, q, column);
    read_scales(groups, q, column);
    for (int g = 0; q->zeros.bytes && g < dc_quantised_n_groups(q); g++)
        groups[g].zero = nibble(q->zeros, place(q->zeros, column / 8, g) * 8 + column % 8);
}

void dc_decode_mxfp4(uint8_t *codes, dc_group *groups, const dc_quantised *q, size_t column)
{
    read_nibbles(codes, q, column);
    for (int g = 0; g < dc_quantised_n_groups(q); g++)
        groups[g] =
            (dc_group){ .scale = 1,
                        .subscale = power_of_two(q->scales.bytes[place(q->scales, column, g)]) };
}

void dc_decode_nvfp4(uint8_t *codes, dc_group *groups, const dc_quantised *q, size_t column)
{
    read_nibbles(codes, q, column);
    for (int g = 0; g < dc_quantised_n_groups(q); g++)
        groups[g] = (dc_group){ .scale = q->tensor_scale,
                                .subscale = dc_formats[DC_E4M3].decode(
                                    q->scales.bytes + place(q->scales, column, g)) };
}
