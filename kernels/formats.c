#include "kernels/formats.h"

#include <string.h>
#include <strings.h>

static float decode_fp32(const void *element)
{
    float x;
    return *(float *)memcpy(&x, element, sizeof x);
}

static uint16_t two_bytes(const void *element)
{
    uint16_t bits;
    return *(uint16_t *)memcpy(&bits, element, sizeof bits);
}

static float decode_fp16(const void *element)
{
    return dc_from_fp16(two_bytes(element));
}

static float decode_bf16(const void *element)
{
    return dc_from_bf16(two_bytes(element));
}

/* In the order of dc_dtype. */
#define EACH_FORMAT(X)                                                      \
    X("fp32", "float32", "float", "F32", 4, 0x1p-24, 0x1p-150, decode_fp32) \
    X("fp16", "float16", "half", "F16", 2, 0x1p-11, 0x1p-25, decode_fp16)   \
    X("bf16", "bfloat16", NULL, "BF16", 2, 0x1p-8, 0x1p-134, decode_bf16)

#define ROW(...) { __VA_ARGS__ },
#define NAME(name, ...) name,
const dc_number_format dc_formats[DC_N_DTYPES] = { EACH_FORMAT(ROW) };
const char *const dc_dtype_names[] = { EACH_FORMAT(NAME) NULL };

int dc_dtype_by_name(const char *name)
{
    if (strncmp(name, "torch.", strlen("torch.")) == 0) name += strlen("torch.");
    for (int dtype = 0; dtype < DC_N_DTYPES; dtype++) {
        const dc_number_format *f = &dc_formats[dtype];
        if (!strcasecmp(name, f->name) || !strcasecmp(name, f->torch_name) ||
            !strcasecmp(name, f->stored_name) || (f->alias && !strcasecmp(name, f->alias)))
            return dtype;
    }
    return -1;
}

int dc_dtype_by_stored_name(const char *name)
{
    for (int dtype = 0; dtype < DC_N_DTYPES; dtype++)
        if (strcmp(name, dc_formats[dtype].stored_name) == 0) return dtype;
    return -1;
}
