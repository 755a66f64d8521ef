#include "kernels/weights.h"

#include "base/mem.h"

#include <string.h>

dc_weights dc_weights_join(const dc_weights *parts, int n_parts, int part_width)
{
    dc_dtype dtype = parts->dtype;
    for (int i = 0; i < n_parts; i++)
        if (parts[i].dtype != dtype) dtype = DC_FP32;
    return (dc_weights){ parts->bytes, dtype,          n_parts * part_width,
                         parts->k,     .parts = parts, .part_width = part_width };
}

dc_weights dc_weights_quantised(const dc_quantised *q, int n)
{
    return (dc_weights){ q->codes.bytes, DC_FP32, n, q->k, .n_stride = 1, .quantised = q };
}

dc_weights dc_weights_slice(dc_weights whole, int first_n, int n, int first_k, int k)
{
    if (whole.order) {
        whole.order += first_n;
        first_n = 0;
    }
    if (whole.parts) {
        whole.first += first_n;
    } else if (whole.quantised) {
        whole.first += first_n * (int)whole.n_stride;
        whole.first_k += first_k;
    } else if (n && k) {
        size_t offset = first_n * whole.n_stride + first_k * whole.k_stride;
        whole.bytes = (const char *)whole.bytes + offset * dc_dtype_size(whole.dtype);
    }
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

const dc_weights *dc_weights_owner(const dc_weights *weights, int *column)
{
    while (weights->parts && *column < weights->n) {
        int at = weights->first + *column;
        *column = at % weights->part_width;
        weights = &weights->parts[at / weights->part_width];
    }
    return *column < weights->n ? weights : NULL;
}

static size_t offset_of(const dc_weights *weights, int column)
{
    return (weights->order ? weights->order[column] : column) * weights->n_stride;
}

dc_decoded dc_weights_decode(const dc_weights *weights, int column)
{
    const dc_quantised *q = weights->quantised;
    const dc_number_format *format = &dc_formats[q->format];
    int n_groups = dc_quantised_n_groups(q);
    dc_decoded d = { dc_resize(NULL, n_groups * sizeof(dc_group) + q->k, 1) };
    d.codes = (uint8_t *)(d.groups + n_groups);
    for (int g = 0; g < n_groups; g++)
        d.groups[g] = (dc_group){ .zero = (float)format->coding.zero };
    format->decode_column(d.codes, d.groups, q, weights->first + offset_of(weights, column));
    return d;
}

static void dequantise(void *out, dc_dtype dtype, const dc_weights *weights, int column)
{
    const dc_quantised *q = weights->quantised;
    const dc_coding *coding = &dc_formats[q->format].coding;
    dc_decoded d = dc_weights_decode(weights, column);
    for (int i = 0, k = weights->first_k; i < weights->k; i++, k++) {
        float value = dc_code_value(coding, d.groups[dc_quantised_group_of(q, k)], d.codes[k]);
        dc_store(out, i, dc_code_is_nan(d.codes[k], coding->levels) ? NAN : value, dtype);
    }
    free(d.groups);
}

void dc_weights_column(void *out, dc_dtype dtype, const dc_weights *all, int column)
{
    const dc_weights *weights = dc_weights_owner(all, &column);
    if (!weights) {
        memset(out, 0, all->k * dc_dtype_size(dtype));
        return;
    }
    if (weights->quantised) {
        dequantise(out, dtype, weights, column);
        return;
    }
    size_t size = dc_dtype_size(weights->dtype), stride = weights->k_stride;
    const char *in = (const char *)weights->bytes + offset_of(weights, column) * size;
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
    vector = dc_weights_owner(vector, &i);
    const dc_number_format *format = &dc_formats[vector->dtype];
    return format->decode((const char *)vector->bytes + offset_of(vector, i) * format->size);
}
