/* The cases of packed weights, and of roundings to fp8 and fp4. */
#include "kernels/check/trial.h"
#include "kernels/quantize.h"
#include "kernels/quantize_oracle.h"

#include <string.h>

enum { ANY_GROUP = 48 }; /* where the format leaves it open */

static uint8_t *random_bytes(dc_trial *t, size_t n)
{
    uint64_t *words = dc_trial_host(t, n / 8 + 1, sizeof *words);
    for (size_t i = 0; i <= n / 8; i++)
        words[i] = dc_random_next(&t->random);
    return (uint8_t *)words;
}

/* Any bytes make a block, but its fp16 factors or its exponent must be tamed. */
static void make_blocks(dc_trial *t, dc_quantised *q, int n)
{
    const dc_number_format *format = &dc_formats[q->format];
    size_t size = (size_t)n * q->k / format->block * format->size;
    uint8_t *bytes = random_bytes(t, size);
    for (uint8_t *b = bytes; b < bytes + size; b += format->size) {
        const float *factors = dc_trial_values(t, 2, 0x1p-8f);
        for (size_t i = 0; i <= format->coding.has_mins && q->format != DC_GGUF_MXFP4; i++)
            memcpy(b + (q->format == DC_Q6_K ? 208 : 2 * i), &(uint16_t){ dc_to_fp16(factors[i]) },
                   2);
        if (q->format == DC_GGUF_MXFP4) *b = 120 + *b % 8;
    }
    q->codes.bytes = bytes;
}

/* GPTQ scatters its groups. */
static void make_parts(dc_trial *t, dc_quantised *q, int n)
{
    dc_levels levels = dc_formats[q->format].coding.levels;
    size_t k = q->k, n_groups = dc_quantised_n_groups(q), n_columns = DC_ROUND_UP((size_t)n, 8),
           n_scales = n_columns * n_groups;
    uint8_t *codes = random_bytes(t, n_columns * k), *bytes = random_bytes(t, 4 * n_scales);
    for (size_t i = 0;
         levels == DC_FP8_LEVELS && !(t->flags & DC_CASE_EXTREME) && i < n_columns * k; i++)
        codes[i] -= dc_code_is_nan(codes[i], levels);
    bool has_words = q->format == DC_GPTQ || q->format == DC_GPTQ_V2;
    q->codes = (dc_array){ codes, has_words ? k / 8 : k, 1 };
    q->scales = (dc_array){ (const uint8_t *)dc_trial_values(t, n_scales, 0x1p-5f), n_groups, 1 };
    for (size_t i = 0; levels == DC_FP4_LEVELS && i < n_scales; i++)
        bytes[i] = q->format == DC_MXFP4 ? 118 + bytes[i] % 9 : bytes[i] % 127;
    if (levels == DC_FP4_LEVELS) q->scales.bytes = bytes;
    if (levels == DC_INTEGERS) q->zeros = (dc_array){ bytes, n_groups, 1 };
    q->columns_a_scale = q->format == DC_SCALED_FP8 ? 5 : 1;
    q->tensor_scale = q->format == DC_NVFP4 ? 777.7f : 0.0013f;
    int *groups = dc_trial_host(t, k, sizeof *groups);
    for (size_t i = 0; i < k; i++)
        groups[i] = dc_random_int(&t->random, 0, dc_quantised_n_groups(q) - 1);
    if (q->format == DC_GPTQ) q->group_of = groups;
}

static dc_weights random_weights(dc_trial *t, int format, int n, int k)
{
    dc_quantised *q = dc_trial_host(t, 1, sizeof *q);
    *q = (dc_quantised){ format, k,
                         dc_formats[format].group ? dc_formats[format].group : ANY_GROUP };
    (dc_formats[format].block ? make_blocks : make_parts)(t, q, n);
    return dc_weights_quantised(q, n);
}

/* A shard of K from `first_k` on; with experts, one for each of those. */
static dc_weights random_shard(dc_trial *t, int format, int n, int k, int first_k, int n_experts)
{
    dc_weights *parts = dc_trial_host(t, n_experts + 1, sizeof *parts);
    for (int e = 0; e < DC_MAX(n_experts, 1); e++)
        parts[e] = dc_weights_slice(random_weights(t, format, n, DC_ROUND_UP(first_k + k, 256)), 0,
                                    n, first_k, k);
    return n_experts ? dc_weights_join(parts, n_experts, DC_ROUND_UP(n, DC_PANEL)) : *parts;
}

static dc_matrix load(dc_trial *t, const dc_weights *weights)
{
    dc_matrix w = dc_matrix_load(t->device, weights, t->dtype);
    DC_PUSH(t->device_memory, w.data);
    if (!w.is_packed) dc_device_fail(t->device, "the weights did not stay packed");
    return w;
}

static const float *column_of(dc_trial *t, const dc_weights *weights, int column)
{
    float *values = dc_trial_host(t, weights->k, sizeof *values);
    dc_weights_column(values, DC_FP32, weights, column);
    for (int k = 0; k < weights->k; k++)
        values[k] = dc_round(values[k], t->dtype);
    return values;
}

static int count_formats(const int *shape)
{
    return shape[0] ? 1 : DC_N_WEIGHT_FORMATS - DC_N_FORMATS;
}

static int format_of(const int *shape, int i)
{
    return shape[0] ? shape[0] : DC_N_FORMATS + i;
}

static void multiply(dc_trial *t, const int *shape, int format, size_t at)
{
    size_t rows = shape[1], n = shape[2], k = shape[3];
    int first = shape[6] ? 0 : DC_PANEL;
    dc_weights weights = random_shard(t, format, first + shape[2], shape[3], shape[4], shape[6]);
    float *x = dc_trial_values(t, rows * k, 1), *experts = dc_trial_host(t, rows, sizeof *experts);
    for (size_t r = 0; shape[6] && r < rows; r++)
        experts[r] = (float)dc_random_int(&t->random, 0, shape[6] - 1);
    dc_plan plan = dc_plan_matmul((dc_numerics){ shape[5] ? ~0U : 0, t->dtype, t->tensor_cores },
                                  shape[1], shape[3]);
    dc_matmul_args args = { t->out + at,
                            UPLOAD(x, rows * k),
                            .w = load(t, &weights),
                            .rows = shape[1],
                            .first = first,
                            .n = shape[2],
                            .experts = shape[6] ? UPLOAD(experts, rows) : NULL,
                            .n_experts = shape[6],
                            .fan = 1 };
    dc_device_matmul(t->device, args, &plan, t->flags & DC_CASE_VENDOR);
    for (size_t j = 0; j < n && !t->device->failed; j++) {
        const float *w = NULL;
        for (size_t r = 0; r < rows; r++) {
            if (!w || shape[6])
                w = column_of(t, &weights, dc_expert_first_column(&args, (int)experts[r]) + (int)j);
            t->exact[at + r * n + j] = dc_oracle_dot(x + r * k, w, 0, &plan);
        }
    }
}

/* format or 0 for all, rows, n, k, first k, tuned, experts */
void dc_try_packed_matmul(dc_trial *t, const int *shape)
{
    size_t size = (size_t)shape[1] * shape[2];
    dc_trial_output(t, count_formats(shape) * size);
    for (int i = 0; i < count_formats(shape); i++)
        multiply(t, shape, format_of(shape, i), i * size);
}

/* format or 0 for all, width */
void dc_try_packed_embed(dc_trial *t, const int *shape)
{
    enum { N = 19 };
    size_t width = shape[1];
    float *out = dc_trial_output(t, count_formats(shape) * width);
    for (int i = 0; i < count_formats(shape); i++) {
        dc_weights table = random_shard(t, format_of(shape, i), N, shape[1], 0, 0);
        int token = dc_random_int(&t->random, 0, N - 1);
        DC_RUN(t->device, embed, out + i * width, UPLOAD(&token, 1), .table = load(t, &table),
               .rows = 1);
        const float *values = column_of(t, &table, token);
        for (size_t k = 0; k < width; k++)
            t->exact[i * width + k] = (dc_exact){ values[k], 0 };
    }
}

/* rows, width, levels, group, powers of two */
void dc_try_find_scales(dc_trial *t, const int *shape)
{
    size_t width = shape[1], group = shape[3] ? (size_t)shape[3] : width;
    dc_rounding r = { shape[2], shape[3], .scale = 333.3f, .is_power_of_two = shape[4] };
    size_t n = dc_n_scales(&r, shape[1]);
    float *x = dc_trial_values(t, shape[0] * width, 9);
    memset(x, 0, DC_MIN(group, width) * sizeof *x);
    float *out = dc_trial_output(t, shape[0] * n);
    DC_RUN(t->device, find_scales, out, UPLOAD(x, shape[0] * width), shape[0], width, r);
    for (size_t i = 0; i < shape[0] * n; i++)
        t->exact[i] = dc_oracle_find_scale(
            dc_oracle_peak(x + i / n * width + i % n * group, DC_MIN(group, width - i % n * group)),
            &r);
}

/* rows, width, levels, group or -1 for a fixed scale, first column. The fixed one makes ties. */
void dc_try_quantize(dc_trial *t, const int *shape)
{
    size_t width = shape[1], n = shape[0] * width;
    dc_quantize_args a = { .rows = shape[0],
                           .width = shape[1],
                           .first = shape[4],
                           .dtype = t->dtype,
                           .rounding = { shape[2], DC_MAX(shape[3], 0), .scale = 0x1p-6f } };
    a.n_scales = dc_n_scales(&a.rounding, a.first + a.width);
    size_t n_scales = (size_t)a.rows * a.n_scales;
    float *scales = dc_trial_values(t, n_scales, shape[2] == DC_FP4_LEVELS ? 3 : 0.05f);
    for (size_t i = 0; i < n_scales; i++)
        scales[i] = i ? fabsf(scales[i]) : 0;
    a.x = dc_trial_values(t, n, 9);
    a.scales = shape[3] < 0 ? NULL : scales;
    a.out = dc_trial_output(t, n);
    for (size_t i = 0; i < n; i++)
        t->exact[i] = dc_oracle_quantize(a.x[i], dc_quantize_scale(&a, i / width, (int)(i % width)),
                                         shape[2], t->dtype);
    a.x = UPLOAD(a.x, n);
    a.scales = UPLOAD(a.scales, n_scales);
    if (!t->device->failed) t->device->ops->quantize(t->device, &a);
}
