/* formats.h: the one table of number formats: how each is spelled and stored, how finely it rounds,
 * and what its bytes mean. dtype.h has the fast conversions that kernels use. */
#ifndef DC_FORMATS_H
#define DC_FORMATS_H

#include "kernels/quantised.h"

/* A format is a dc_dtype, which engines compute in, or one of 8 bits, which only holds values. Each
 * is coarser than the one before. */
enum { DC_N_DTYPES = DC_BF16 + 1, DC_E4M3 = DC_N_DTYPES, DC_E5M2, DC_N_FORMATS };

/* After those come the formats of quantised weights, in which no value stands by itself. */
enum {
    DC_Q8_0 = DC_N_FORMATS,
    DC_Q4_0,
    DC_Q4_1,
    DC_Q5_0,
    DC_Q5_1,
    DC_Q4_K,
    DC_Q5_K,
    DC_Q6_K,
    DC_GGUF_MXFP4,
    DC_SCALED_FP8,
    DC_AWQ,
    DC_GPTQ,
    DC_GPTQ_V2,
    DC_PACKED_INT4,
    DC_MXFP4,
    DC_MODELOPT_NVFP4,
    DC_NVFP4,
    DC_N_WEIGHT_FORMATS
};

typedef struct {
    const char *name;        /* ours: "bf16" */
    const char *torch_name;  /* PyTorch's, and that of config.json: "bfloat16" */
    const char *aliases;     /* between spaces */
    const char *stored_name; /* in a safetensors or GGUF file: "BF16"; or NULL */
    size_t size;             /* of a block, in bytes */
    double unit;             /* one rounding moves a normal number by at most this share of it */
    double floor;            /* and a subnormal one by at most this much */
    float (*decode)(const void *element); /* which need not be aligned */

    /* Quantised formats have these in place of `decode` and the sizes of roundings. */
    dc_column_decoder *decode_column;
    dc_coding coding;
    int group; /* or 0 if each checkpoint chooses */

    int block; /* values in `size` bytes; 1 unless they are quantised */
} dc_number_format;

extern const dc_number_format dc_formats[DC_N_WEIGHT_FORMATS];

/* Both give -1 for a format that we lack. Only the second knows quantised ones. */
int dc_format_by_name(const char *name); /* any spelling, in any case, also after "torch." */
int dc_format_by_stored_name(const char *name);

/* The same, but also -1 for a format that is no dc_dtype. */
int dc_dtype_by_name(const char *name);
int dc_dtype_by_stored_name(const char *name);

static inline bool dc_format_is_fp8(int format)
{
    return format == DC_E4M3 || format == DC_E5M2;
}

#endif
