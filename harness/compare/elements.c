#include "harness/compare/elements.h"

#include <math.h>

enum { MAX_LISTED = 8 };

dc_dtype dc_shared_dtype(const dc_track *a, const dc_track *b, dc_site site)
{
    dc_dtype own = dc_track_dtype(a, site.tap);
    return own == dc_track_dtype(b, dc_site_in(b, a->graph, site).tap) ? own : DC_FP32;
}

/* The number of steps from zero to `x` among the values of `dtype`. */
static long long ordinal(float x, dc_dtype dtype)
{
    uint32_t bits = dtype == DC_FP32
                        ? dc_bits(x)
                        : (uint32_t)(dtype == DC_BF16 ? dc_to_bf16(x) : dc_to_fp16(x)) << 16;
    long long steps = (bits & 0x7fffffff) >> (dtype == DC_FP32 ? 0 : 16);
    return bits >> 31 ? -steps : steps;
}

static json_t *bits_of(float x, dc_dtype dtype)
{
    if (dtype == DC_FP32) return json_sprintf("0x%08x", dc_bits(x));
    return json_sprintf("0x%04x", dtype == DC_BF16 ? dc_to_bf16(x) : dc_to_fp16(x));
}

json_t *dc_elements_to_json(const float *a, const float *b, int width, dc_dtype dtype)
{
    json_t *listed = json_array();
    long long max_ulps = 0;
    double max_gap = 0, squares = 0;
    int n_differing = 0;
    for (int i = 0; i < width; i++) {
        squares += (double)a[i] * a[i];
        if (dc_bits(a[i]) == dc_bits(b[i])) continue;
        long long ulps = llabs(ordinal(a[i], dtype) - ordinal(b[i], dtype));
        double gap = fabs((double)a[i] - b[i]);
        max_ulps = DC_MAX(max_ulps, ulps);
        if (!isnan(max_gap) && !(gap <= max_gap)) max_gap = gap;
        if (n_differing++ >= MAX_LISTED) continue;
        json_array_append_new(listed, json_pack("{si s[oo] s[oo] sI}", "index", i, "values",
                                                dc_json_from_float(a[i]), dc_json_from_float(b[i]),
                                                "bits", bits_of(a[i], dtype), bits_of(b[i], dtype),
                                                "ulps", (json_int_t)ulps));
    }
    return json_pack("{ss si si sI so so so}", "dtype", dc_dtype_names[dtype], "width", width,
                     "differing", n_differing, "max_ulps", (json_int_t)max_ulps, "max_gap",
                     dc_json_from_float((float)max_gap), "rms",
                     dc_json_from_float((float)sqrt(squares / width)), "first", listed);
}
