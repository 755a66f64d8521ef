/* formats.h: the one table of number formats: how each is spelled and stored, how finely it rounds,
 * and what its bytes mean. dtype.h has the fast conversions that kernels use. */
#ifndef DC_FORMATS_H
#define DC_FORMATS_H

#include "kernels/dtype.h"

enum { DC_N_DTYPES = DC_BF16 + 1 };

typedef struct {
    const char *name;        /* ours: "bf16" */
    const char *torch_name;  /* PyTorch's, and that of config.json: "bfloat16" */
    const char *alias;       /* or NULL */
    const char *stored_name; /* in a safetensors file: "BF16" */
    size_t size;             /* of an element, in bytes */
    double unit;             /* one rounding moves a normal number by at most this share of it */
    double floor;            /* and a subnormal one by at most this much */
    float (*decode)(const void *element); /* which need not be aligned */
} dc_number_format;

extern const dc_number_format dc_formats[DC_N_DTYPES]; /* by dc_dtype */

/* Both give -1 for a format that we lack. */
int dc_dtype_by_name(const char *name); /* any spelling, in any case, also after "torch." */
int dc_dtype_by_stored_name(const char *name);

/* The types of one run. */
typedef struct {
    dc_dtype weights, activations, cache;
} dc_types;

#endif
