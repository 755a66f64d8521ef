#include "audit/input_quantiser.h"

/* 8-bit integers, in blocks whose scale is their largest magnitude over 127. */
typedef struct {
    int block;
    dc_dtype scale;
} int8_blocks;

static void to_int8(float *out, const float *x, int n, double nudge, const void *context)
{
    const int8_blocks *blocks = context;
    for (int first = 0; first < n; first += blocks->block) {
        int end = DC_MIN(first + blocks->block, n);
        double largest = 0;
        for (int i = first; i < end; i++)
            largest = fmax(largest, fabsf(x[i]));
        double scale = dc_round((float)(largest / 127 * nudge), blocks->scale);
        for (int i = first; i < end; i++)
            out[i] = largest > 0 ? (float)(rint(x[i] / largest * 127 * nudge) * scale) : 0;
    }
}

const dc_quantised *dc_quantised_weights_of(const dc_tap *tap)
{
    return tap->op == DC_OP_MATMUL ? dc_weights_owner(&tap->weight, &(int){ 0 })->quantised : NULL;
}

/* On a CPU, ggml meets weights of the K types with Q8_K, and its other types with Q8_0. */
dc_input_quantiser dc_input_quantiser_of(const dc_graph *graph, int tap)
{
    static const int8_blocks q8_0 = { 32, DC_FP16 }, q8_k = { 256, DC_FP32 };
    const dc_quantised *weights = dc_quantised_weights_of(&graph->taps.at[tap]);
    switch (weights ? weights->format : DC_FP32) {
    case DC_Q8_0:
    case DC_Q4_0:
    case DC_Q5_0:
    case DC_GGUF_MXFP4: return (dc_input_quantiser){ to_int8, &q8_0 };
    case DC_Q4_K:
    case DC_Q5_K:
    case DC_Q6_K: return (dc_input_quantiser){ to_int8, &q8_k };
    default: return (dc_input_quantiser){ 0 };
    }
}

/* An engine divides, or multiplies by a reciprocal, in fp32. That takes under eight roundings. */
void dc_quantise_input(float *out, float *doubts, const dc_input_quantiser *q, const float *x,
                       int n)
{
    q->apply(out, x, n, 1 - 0x1p-21, q->context);
    q->apply(doubts, x, n, 1 + 0x1p-21, q->context);
    for (int i = 0; i < n; i++) {
        float half = (doubts[i] - out[i]) / 2;
        out[i] += half;
        doubts[i] = fabsf(half);
    }
}
