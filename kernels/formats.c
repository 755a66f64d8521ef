#include "kernels/formats.h"

#include "base/text.h"

#include <math.h>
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

/* It has no infinities, so its top exponent holds numbers up to 448, and one NaN. */
static float decode_e4m3(const void *element)
{
    int bits = *(const uint8_t *)element, exponent = bits >> 3 & 15, fraction = bits & 7;
    if (exponent == 15 && fraction == 7) return dc_from_bits(DC_NAN_BITS);
    float size = exponent ? ldexpf((float)(8 + fraction), exponent - 10) : (float)fraction / 512;
    return bits >> 7 ? -size : size;
}

/* The upper byte of an fp16. */
static float decode_e5m2(const void *element)
{
    return dc_from_fp16((uint16_t)(*(const uint8_t *)element << 8));
}

/* In the order of dc_dtype. */
#define EACH_DTYPE(X)                                                       \
    X("fp32", "float32", "float", "F32", 4, 0x1p-24, 0x1p-150, decode_fp32) \
    X("fp16", "float16", "half", "F16", 2, 0x1p-11, 0x1p-25, decode_fp16)   \
    X("bf16", "bfloat16", "", "BF16", 2, 0x1p-8, 0x1p-134, decode_bf16)

/* AMD's "fnuz" variants have other bytes, but round as finely. */
#define EACH_FP8(X)                                                                          \
    X("fp8_e4m3", "float8_e4m3fn", "fp8 e4m3 e4m3fn fp8_e4m3fn float8_e4m3 float8_e4m3fnuz", \
      "F8_E4M3", 1, 0x1p-4, 0x1p-10, decode_e4m3)                                            \
    X("fp8_e5m2", "float8_e5m2", "e5m2 float8_e5m2fnuz", "F8_E5M2", 1, 0x1p-3, 0x1p-17, decode_e5m2)

#define ROW(...) { __VA_ARGS__, .block = 1 },
#define NAME(name, ...) name,
#define GGUF(title, values, bytes, decoder, group_size, ...)                              \
    {                                                                                     \
        title, .stored_name = (title), .size = (bytes), .block = (values),                \
               .decode_column = (decoder), .coding = { __VA_ARGS__, .factors = DC_FP16 }, \
               .group = (group_size)                                                      \
    }
#define IN_PARTS(title, decoder, group_size, ...)                                           \
    {                                                                                       \
        title, .decode_column = (decoder), .coding = { __VA_ARGS__ }, .group = (group_size) \
    }
#define FP4 4, DC_FP4_LEVELS, .log_block = DC_LOG_WHOLE_COLUMN

/* clang-format off */
const dc_number_format dc_formats[DC_N_WEIGHT_FORMATS] = {
    EACH_DTYPE(ROW)
    EACH_FP8(ROW)
    [DC_Q8_0] = GGUF("Q8_0", 32, 34, dc_decode_q8_0, 32, 8, .zero = 128),
    [DC_Q4_0] = GGUF("Q4_0", 32, 18, dc_decode_q4_0, 32, 4, .zero = 8),
    [DC_Q4_1] = GGUF("Q4_1", 32, 20, dc_decode_q4_1, 32, 4, .has_mins = true),
    [DC_Q5_0] = GGUF("Q5_0", 32, 22, dc_decode_q5_0, 32, 5, .zero = 16),
    [DC_Q5_1] = GGUF("Q5_1", 32, 24, dc_decode_q5_1, 32, 5, .has_mins = true),
    [DC_Q4_K] = GGUF("Q4_K", 256, 144, dc_decode_q4_k, 32, 4, .log_block = 3, .has_mins = true),
    [DC_Q5_K] = GGUF("Q5_K", 256, 176, dc_decode_q5_k, 32, 5, .log_block = 3, .has_mins = true),
    [DC_Q6_K] = GGUF("Q6_K", 256, 210, dc_decode_q6_k, 16, 6, .zero = 32, .log_block = 4),
    [DC_GGUF_MXFP4] = GGUF("MXFP4", 32, 17, dc_decode_gguf_mxfp4, 32, FP4),
    [DC_SCALED_FP8] = IN_PARTS("fp8", dc_decode_scaled_fp8, 0, 8, DC_FP8_LEVELS),
    [DC_AWQ] = IN_PARTS("AWQ", dc_decode_awq, 0, 4),
    [DC_GPTQ] = IN_PARTS("GPTQ", dc_decode_gptq, 0, 4),
    [DC_GPTQ_V2] = IN_PARTS("GPTQ v2", dc_decode_gptq_v2, 0, 4),
    [DC_PACKED_INT4] = IN_PARTS("packed int4", dc_decode_packed_int4, 0, 4, .zero = 8),
    [DC_MXFP4] = IN_PARTS("MXFP4 with separate scales", dc_decode_mxfp4, 32, FP4),
    [DC_MODELOPT_NVFP4] = IN_PARTS("NVFP4 of ModelOpt", dc_decode_nvfp4, 16, FP4),
    [DC_NVFP4] = IN_PARTS("NVFP4", dc_decode_nvfp4, 16, FP4, .divides = true),
};
/* clang-format on */

const char *const dc_dtype_names[] = { EACH_DTYPE(NAME) NULL };

static bool is_among(const char *name, const char *words)
{
    while (*words) {
        size_t length = strcspn(words, " ");
        if (strlen(name) == length && !strncasecmp(name, words, length)) return true;
        words += length + (words[length] == ' ');
    }
    return false;
}

int dc_format_by_name(const char *name)
{
    if (strncmp(name, "torch.", strlen("torch.")) == 0) name += strlen("torch.");
    for (int format = 0; format < DC_N_FORMATS; format++) {
        const dc_number_format *f = &dc_formats[format];
        if (!strcasecmp(name, f->name) || !strcasecmp(name, f->torch_name) ||
            !strcasecmp(name, f->stored_name) || is_among(name, f->aliases))
            return format;
    }
    return -1;
}

int dc_format_by_stored_name(const char *name)
{
    for (int format = 0; format < DC_N_WEIGHT_FORMATS; format++)
        if (dc_streq(name, dc_formats[format].stored_name)) return format;
    return -1;
}

static int if_dtype(int format)
{
    return format < DC_N_DTYPES ? format : -1;
}

int dc_dtype_by_name(const char *name)
{
    return if_dtype(dc_format_by_name(name));
}

int dc_dtype_by_stored_name(const char *name)
{
    return if_dtype(dc_format_by_stored_name(name));
}
