#include "kernels/weights.h"

#include <string.h>

dc_weights dc_weights_join(const dc_weights *parts, int n_parts, int part_width)
{
    return (dc_weights){ parts->bytes, parts->dtype,   n_parts * part_width,
                         parts->k,     .parts = parts, .part_width = part_width };
}

dc_weights dc_weights_slice(dc_weights whole, int first_n, int n, int first_k, int k)
{
    size_t offset = n && k ? first_n * whole.n_stride + first_k * whole.k_stride : 0;
    whole.bytes = (const char *)whole.bytes + offset * dc_dtype_size(whole.dtype);
    whole.first += first_n;
    whole.n = n;
    whole.k = k;
    return whole;
}

dc_weights dc_weights_transpose(dc_weights w)
{
    return (dc_weights){ w.bytes, w.dtype, w.k, w.n, w.k_stride, w.n_stride };
}

DC_INLINE void convert(void *out, dc_dtype to, const char *in, dc_dtype from, size_t stride, int n)
{
    for (int i = 0; i < n; i++) {
        union {
            float wide;
            uint16_t narrow;
        } element;
        memcpy(&element, in + i * stride * dc_dtype_size(from), dc_dtype_size(from));
        dc_store(out, i, dc_load(&element, 0, from), to);
    }
}

void dc_weights_column(void *out, dc_dtype dtype, const dc_weights *weights, int column)
{
    if (weights->parts) {
        int at = weights->first + column;
        column = at % weights->part_width;
        weights = &weights->parts[at / weights->part_width];
    }
    if (column >= weights->n) {
        memset(out, 0, weights->k * dc_dtype_size(dtype));
        return;
    }
    size_t size = dc_dtype_size(weights->dtype), stride = weights->k_stride;
    const char *in = (const char *)weights->bytes + column * weights->n_stride * size;
    if (dtype == weights->dtype && stride == 1)
        memcpy(out, in, weights->k * size);
    else if (weights->dtype == DC_FP32)
        convert(out, dtype, in, DC_FP32, stride, weights->k);
    else if (weights->dtype == DC_BF16)
        convert(out, dtype, in, DC_BF16, stride, weights->k);
    else
        convert(out, dtype, in, DC_FP16, stride, weights->k);
}

float dc_weights_element(const dc_weights *vector, int i)
{
    if (vector->parts) {
        int at = vector->first + i;
        i = at % vector->part_width;
        vector = &vector->parts[at / vector->part_width];
    }
    const dc_number_format *format = &dc_formats[vector->dtype];
    return format->decode((const char *)vector->bytes + i * vector->n_stride * format->size);
}
