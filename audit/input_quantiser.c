#include "audit/input_quantiser.h"

#include "kernels/quantize.h"
#include "kernels/quantize_oracle.h"

/* An engine divides, or multiplies by a reciprocal, in fp32. That takes under eight roundings. */
static const double FP32_SLACK = 0x1p-21;

/* 8-bit integers, in blocks whose scale is their largest magnitude over 127. */
typedef struct {
    int block;
    dc_dtype scale;
} int8_blocks;

static void to_int8(float *out, const float *x, int n, dc_nudges nudges, const void *context)
{
    const int8_blocks *blocks = context;
    for (int first = 0; first < n; first += blocks->block) {
        int end = DC_MIN(first + blocks->block, n);
        double largest = 0;
        for (int i = first; i < end; i++)
            largest = fmax(largest, fabsf(x[i]));
        double scale = dc_round((float)(largest / 127 * nudges.scale), blocks->scale);
        for (int i = first; i < end; i++)
            out[i] = largest > 0 ? (float)(rint(x[i] / largest * 127 * nudges.value) * scale) : 0;
    }
}

const dc_quantised *dc_quantised_weights_of(const dc_tap *tap)
{
    return tap->op == DC_OP_MATMUL ? dc_weights_owner(&tap->weight, &(int){ 0 })->quantised : NULL;
}

static void to_levels(float *out, const float *x, int n, dc_nudges nudges, const void *context)
{
    const dc_tap *tap = context;
    const dc_rounding *r = &tap->quantize.rounding;
    bool is_stepped = r->levels == DC_FP4_LEVELS || r->is_power_of_two;
    for (int first = 0, size = r->group ? r->group : n; first < n; first += size) {
        int end = DC_MIN(first + size, n);
        double peak = dc_oracle_peak(x + first, end - first) * (is_stepped ? nudges.scale : 1);
        float scale = tap->inputs[1] < 0 ? r->scale : dc_scale_for((float)peak, r);
        for (int i = first; i < end; i++)
            out[i] = dc_quantized((float)(x[i] * nudges.value), scale, r->levels, DC_FP32);
    }
}

/* Not if the scale came from rows that a trace lacks. Nor if the checkpoint has scales for matrices
 * that engines fuse, since some then give all one scale, and round the weights again to fit it. */
static bool is_reproducible(const dc_tap *taps, const dc_tap *matmul)
{
    const dc_tap *input = &taps[matmul->inputs[0]];
    if (input->inputs[1] >= 0 && taps[input->inputs[1]].quantize.is_of_batch) return false;
    return input->quantize.rounding.scale == 0 ||
           (matmul->shard == DC_SHARD_SUMMED && !dc_tap_is_routed(matmul));
}

/* On a CPU, ggml meets weights of the K types with Q8_K, and its other types with Q8_0. */
dc_input_quantiser dc_input_quantiser_of(const dc_graph *graph, int tap, dc_dtype dtype)
{
    static const int8_blocks q8_0 = { 32, DC_FP16 }, q8_k = { 256, DC_FP32 };
    const dc_quantised *weights = dc_quantised_weights_of(&graph->taps.at[tap]);
    const dc_tap *taps = graph->taps.at, *input = weights ? &taps[taps[tap].inputs[0]] : NULL;
    if (input && input->op == DC_OP_QUANTIZE && is_reproducible(taps, &taps[tap])) {
        /* The value, the scale and their quotient may each have been rounded to the dtype. */
        return (dc_input_quantiser){ to_levels, input, FP32_SLACK + 4 * dc_formats[dtype].unit };
    }
    switch (weights ? weights->format : DC_FP32) {
    case DC_Q8_0:
    case DC_Q4_0:
    case DC_Q5_0:
    case DC_GGUF_MXFP4: return (dc_input_quantiser){ to_int8, &q8_0, FP32_SLACK };
    case DC_Q4_1:
    case DC_Q5_1: /* their offsets meet each block's sum, which is rounded to fp16 */
        return (dc_input_quantiser){ to_int8, &q8_0, 4 * dc_formats[DC_FP16].unit };
    case DC_Q4_K:
    case DC_Q5_K:
    case DC_Q6_K: return (dc_input_quantiser){ to_int8, &q8_k, FP32_SLACK };
    default: return (dc_input_quantiser){ 0 };
    }
}

void dc_quantise_input(float *out, float *doubts, const dc_input_quantiser *q, const float *x,
                       int n)
{
    float *corner = dc_alloc(n, sizeof *corner);
    for (int c = 0; c < 4; c++) {
        q->apply(
            corner, x, n,
            (dc_nudges){ 1 + (c & 1 ? q->slack : -q->slack), 1 + (c & 2 ? q->slack : -q->slack) },
            q->context);
        for (int i = 0; i < n; i++) {
            out[i] = c ? fminf(out[i], corner[i]) : corner[i];
            doubts[i] = c ? fmaxf(doubts[i], corner[i]) : corner[i];
        }
    }
    free(corner);
    for (int i = 0; i < n; i++) {
        float half = (doubts[i] - out[i]) / 2;
        out[i] += half;
        doubts[i] = half;
    }
}
