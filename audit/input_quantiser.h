/* input_quantiser.h: how an engine may quantise a matmul's input, which no trace holds.
 *
 * A bound on what that does at worst is wide enough to hide a wrong weight. So the audit quantises
 * the input itself, and judges the product of that. Only at a near tie can it not know which way
 * the engine rounded. */
#ifndef DC_INPUT_QUANTISER_H
#define DC_INPUT_QUANTISER_H

#include "graph/graph.h"

typedef struct {
    double scale, value; /* close to 1 */
} dc_nudges;

/* Zeroed is none. */
typedef struct {
    /* The `n` inputs of one product, quantised and multiplied out again. Before it rounds a scale
     * or a value, it multiplies that by its nudge. */
    void (*apply)(float *out, const float *x, int n, dc_nudges nudges, const void *context);
    const void *context;
    double slack; /* the most by which a nudge can differ from 1 */
} dc_input_quantiser;

const dc_quantised *dc_quantised_weights_of(const dc_tap *tap); /* a matmul's, or NULL */

/* Where the tap's input is a node that rounds, this stands in for that node, if it can. */
dc_input_quantiser dc_input_quantiser_of(const dc_graph *graph, int tap, dc_dtype dtype);

/* For each of the `n` inputs, the engine has a value within doubts[i] of out[i]. */
void dc_quantise_input(float *out, float *doubts, const dc_input_quantiser *quantiser,
                       const float *x, int n);

#endif
