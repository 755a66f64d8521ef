/* input_quantiser.h: how an engine may quantise a matmul's input, which no trace holds.
 *
 * A bound on what that does at worst is wide enough to hide a wrong weight. So the audit quantises
 * the input itself, and judges the product of that. Only at a near tie can it not know which way
 * the engine rounded. */
#ifndef DC_INPUT_QUANTISER_H
#define DC_INPUT_QUANTISER_H

#include "graph/graph.h"

/* Zeroed is none. */
typedef struct {
    /* The `n` inputs of one product, quantised and multiplied out again. Whatever it rounds, a
     * value or a scale, it first multiplies by `nudge`, which is close to 1. */
    void (*apply)(float *out, const float *x, int n, double nudge, const void *context);
    const void *context;
} dc_input_quantiser;

const dc_quantised *dc_quantised_weights_of(const dc_tap *tap); /* a matmul's, or NULL */
dc_input_quantiser dc_input_quantiser_of(const dc_graph *graph, int tap);

/* For each of the `n` inputs, the engine has a value within doubts[i] of out[i]. */
void dc_quantise_input(float *out, float *doubts, const dc_input_quantiser *quantiser,
                       const float *x, int n);

#endif
