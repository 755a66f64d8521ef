/* quantised.h: a quantised matrix as a checkpoint stores it, and each format's way from those bytes
 * to codes and groups. That function is the format's whole definition: see codes.h. */
#ifndef DC_QUANTISED_H
#define DC_QUANTISED_H

#include "kernels/codes.h"

/* Borrowed. Nothing need be aligned. */
typedef struct {
    const uint8_t *bytes;
    size_t n_stride, k_stride; /* in elements */
} dc_array;

typedef struct {
    int format;
    int k, group; /* weights in a column, and in a group; the last one may be shorter */
    dc_array codes;

    /* GGUF has all that in its blocks. The other formats have some of these: */
    dc_array scales;
    int scale_format;     /* if the format leaves it open */
    int columns_a_scale;  /* and this */
    float tensor_scale;   /* NVFP4's */
    dc_array zeros;       /* nibbles */
    const void *group_of; /* an int32 by k, if groups are not runs */
    float input_scale;    /* as dc_rounding has it, for what is multiplied by this; or 0 */
} dc_quantised;

static inline int dc_quantised_n_groups(const dc_quantised *q)
{
    return (q->k + q->group - 1) / q->group;
}

int dc_quantised_group_of(const dc_quantised *q, int k);

/* Writes a column's k codes, and what the format has of each of its groups. */
typedef void dc_column_decoder(uint8_t *codes, dc_group *groups, const dc_quantised *q,
                               size_t column);

dc_column_decoder dc_decode_q8_0, dc_decode_q4_0, dc_decode_q4_1, dc_decode_q5_0, dc_decode_q5_1,
    dc_decode_q4_k, dc_decode_q5_k, dc_decode_q6_k, dc_decode_gguf_mxfp4;
dc_column_decoder dc_decode_scaled_fp8, dc_decode_awq, dc_decode_gptq, dc_decode_gptq_v2,
    dc_decode_packed_int4, dc_decode_mxfp4, dc_decode_nvfp4;

#endif
