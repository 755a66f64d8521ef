/* The ops that pass once or twice over each row. They are written for the compiler to vectorise:
 * no branch in an inner loop, lanes as arrays, and rounding as a pass of its own. */
#include "kernels/cpu/simd/simd.h"

#include <string.h>

enum { STRIP = 1024 }; /* elements that stay in the L1 cache between an op and its rounding */

/* The sum over lanes of x - mean, or of its square. */
DC_INLINE float sum_in_lanes(const float *x, int width, float mean, int n_lanes, bool squared)
{
    float lanes[DC_MAX_NORM_LANES] = { 0 };
    for (int i = 0; i < width; i += n_lanes) {
        for (int l = 0; l < DC_MIN(n_lanes, width - i); l++) {
            float d = x[i + l] - mean;
            lanes[l] = squared ? fmaf(d, d, lanes[l]) : lanes[l] + d;
        }
    }
    return dc_fold_lanes(lanes, n_lanes);
}

static void norm_rows(const void *context, size_t begin, size_t end)
{
    const dc_norm_args a = *(const dc_norm_args *)context;
    for (size_t r = begin; r < end; r++) {
        const float *x = a.x + r * a.width;
        float *out = a.out + r * a.width, mean = 0.0f;
        if (a.subtract_mean) mean = sum_in_lanes(x, a.width, 0.0f, a.lanes, false) / (float)a.width;
        float scale =
            dc_inverse_rms(sum_in_lanes(x, a.width, mean, a.lanes, true), a.width, a.epsilon);
        for (int i = 0; i < a.width; i++) {
            float y = (x[i] - mean) * scale;
            out[i] = a.bias ? fmaf(y, a.weight[i], a.bias[i]) : y * a.weight[i];
        }
        round_all(out, a.width, a.dtype);
    }
}

void SIMD(norm)(dc_device *device, const dc_norm_args *a)
{
    DC_CPU_DEFER(device, norm_rows, a, a->rows, 2 * (size_t)a->width);
}

static void rope_rows(const void *context, size_t begin, size_t end)
{
    const dc_rope_args a = *(const dc_rope_args *)context;
    size_t n = a.n_pairs, width = (size_t)a.n_heads * a.head_dim;
    for (size_t r = begin; r < end; r++) {
        const float *cosine = a.angles + 2 * n * a.positions[r], *sine = cosine + n;
        for (size_t at = r * width; at < (r + 1) * width; at += a.head_dim) {
            const float *restrict x = a.x + at;
            float *restrict out = a.out + at;
            for (size_t i = 0; i < n; i++)
                out[i] = dc_rotate(x[i], -x[i + n], cosine[i], sine[i]);
            for (size_t i = 0; i < n; i++)
                out[i + n] = dc_rotate(x[i + n], x[i], cosine[i], sine[i]);
            for (size_t i = 2 * n; i < (size_t)a.head_dim; i++)
                out[i] = x[i];
        }
        round_all(a.out + r * width, width, a.dtype);
    }
}

void SIMD(rope)(dc_device *device, const dc_rope_args *a)
{
    DC_CPU_DEFER(device, rope_rows, a, a->rows, 2 * (size_t)a->n_heads * a->head_dim);
}

DC_INLINE void activate_all(float *out, const float *x, size_t n, dc_activation kind)
{
    for (size_t i = 0; i < n; i++)
        out[i] = dc_activate(x[i], kind);
}

static void activate_strips(const void *context, size_t begin, size_t end)
{
    const dc_activate_args a = *(const dc_activate_args *)context;
    for (size_t at = begin * STRIP; at < end * STRIP; at += STRIP) {
        size_t n = DC_MIN(STRIP, a.n - at);
        const float *x = (a.gate ? a.gate : a.up) + at;
        float *out = a.out + at;
        switch (a.kind) {
        case DC_SILU: activate_all(out, x, n, DC_SILU); break;
        case DC_GELU: activate_all(out, x, n, DC_GELU); break;
        case DC_GELU_TANH: activate_all(out, x, n, DC_GELU_TANH); break;
        case DC_RELU: activate_all(out, x, n, DC_RELU); break;
        case DC_LOGISTIC: activate_all(out, x, n, DC_LOGISTIC); break;
        case DC_SOFTCAP:
            for (size_t i = 0; i < n; i++)
                out[i] = dc_softcap(x[i], a.limit);
            break;
        case DC_CLAMPED_SWIGLU:
            for (size_t i = 0; i < n; i++)
                out[i] = dc_clamped_swiglu(x[i], a.up[at + i], a.limit, a.alpha);
            break;
        }
        for (size_t i = 0; a.gate && a.kind != DC_CLAMPED_SWIGLU && i < n; i++)
            out[i] *= a.up[at + i];
        round_all(out, n, a.dtype);
    }
}

void SIMD(activate)(dc_device *device, const dc_activate_args *a)
{
    DC_CPU_DEFER(device, activate_strips, a, DC_CEIL_DIV(a->n, STRIP), 4 * (size_t)STRIP);
}

static void add_rounded(float *out, const float *a, const float *b, size_t n, dc_dtype dtype)
{
    for (size_t i = 0; i < n; i++)
        out[i] = a[i] + b[i];
    round_all(out, n, dtype);
}

static void add_strips(const void *context, size_t begin, size_t end)
{
    const dc_add_args *a = context;
    for (size_t at = begin * STRIP; at < end * STRIP; at += STRIP)
        add_rounded(a->out + at, a->a + at, a->b + at, DC_MIN(STRIP, a->n - at), a->dtype);
}

void SIMD(add)(dc_device *device, const dc_add_args *a)
{
    DC_CPU_DEFER(device, add_strips, a, DC_CEIL_DIV(a->n, STRIP), STRIP);
}

static void copy_rows(const void *context, size_t begin, size_t end)
{
    const dc_copy_args *a = context;
    for (size_t r = begin; r < end; r++) {
        size_t from = a->pick ? (size_t)a->pick[r] : r;
        memcpy(a->out + r * a->out_stride, a->x + from * a->x_stride, a->width * sizeof(float));
    }
}

void SIMD(copy)(dc_device *device, const dc_copy_args *a)
{
    DC_CPU_DEFER(device, copy_rows, a, a->rows, a->width);
}

static void sum_chunks(const void *context, size_t begin, size_t end)
{
    const dc_ring_sum_args *a = context;
    size_t chunk = DC_CEIL_DIV(a->n, a->n_ranks);
    for (size_t c = begin; c < end; c++) {
        size_t stop = DC_MIN((c + 1) * chunk, a->n);
        for (size_t at = c * chunk; at < stop; at += STRIP) {
            size_t n = DC_MIN(STRIP, stop - at);
            float sum[STRIP];
            memcpy(sum, a->parts[(c + 1) % a->n_ranks] + at, n * sizeof *sum);
            for (int hop = 1; hop < a->n_ranks; hop++)
                add_rounded(sum, sum, a->parts[(c + 1 + hop) % a->n_ranks] + at, n, a->dtype);
            memcpy(a->out + at, sum, n * sizeof *sum);
        }
    }
}

void SIMD(ring_sum)(dc_device *device, const dc_ring_sum_args *a)
{
    dc_cpu_share(device, sum_chunks, a, a->n_ranks, a->n);
}

static dc_top top_of_row(const float *x, int width)
{
    float best = max_of(x, width), sums[DC_TOP_LANES] = { 0 }, seconds[DC_TOP_LANES];
    int n_ties = 0, token = width;
    for (int l = 0; l < DC_TOP_LANES; l++)
        seconds[l] = -INFINITY;
    for (int i = 0; i < width; i += DC_TOP_LANES) {
        for (int l = 0; l < DC_MIN(DC_TOP_LANES, width - i); l++) {
            sums[l] += dc_exp(x[i + l] - best);
            seconds[l] = dc_max(seconds[l], x[i + l] < best ? x[i + l] : -INFINITY);
        }
    }
    for (int i = 0; i < width; i++) {
        int candidate = x[i] == best ? i : width;
        n_ties += x[i] == best;
        token = DC_MIN(token, candidate);
    }
    return (dc_top){
        .token = best > -INFINITY ? token : 0,
        .n_ties = n_ties,
        .margin = n_ties == 1 ? dc_round(best - max_of(seconds, DC_TOP_LANES), DC_FP32) : 0.0f,
        .log_sum = dc_round(dc_log(dc_fold_lanes(sums, DC_TOP_LANES)), DC_FP32),
    };
}

static void top_rows(const void *context, size_t begin, size_t end)
{
    const dc_top_args *a = context;
    for (size_t r = begin; r < end; r++)
        a->out[r] = top_of_row(a->logits + r * a->width, a->width);
}

void SIMD(top)(dc_device *device, const dc_top_args *a)
{
    DC_CPU_DEFER(device, top_rows, a, a->rows, 4 * (size_t)a->width);
}

static void fingerprint_rows(const void *context, size_t begin, size_t end)
{
    const dc_fingerprint_args a = *(const dc_fingerprint_args *)context;
    for (size_t r = begin; r < end; r++) {
        uint64_t sum = 0;
        unsigned n_not_finite = 0;
        for (int i = 0; i < a.width; i++) {
            sum += dc_bits(a.x[r * a.stride + i]) * a.keys[i];
            n_not_finite += !dc_is_finite(a.x[r * a.stride + i]);
        }
        a.sums[r].fingerprint += sum;
        a.sums[r].n_not_finite += n_not_finite;
    }
}

void SIMD(fingerprint)(dc_device *device, const dc_fingerprint_args *a)
{
    DC_CPU_DEFER(device, fingerprint_rows, a, a->rows, a->width);
}
