/* recompute.h: what one row of a tap should be: its op in fp64, from the op's own inputs, the
 * position and the model, with the bound that rounding allows. docs/audit.md derives the bounds. */
#ifndef DC_RECOMPUTE_H
#define DC_RECOMPUTE_H

#include "engine/model/model.h"
#include "kernels/collectives.h"
#include "kernels/oracle.h"

/* One op, as some engine ran it. */
typedef struct {
    const dc_model *model;
    int tap;
    dc_plan plan;    /* its dtype is also that of the weights */
    dc_dtype mixing; /* in which experts' results are added */
    dc_span terms;   /* the columns of its input that a matmul sums */
    bool omits_bias; /* as all ranks but one do before an all-reduce */
} dc_call;

typedef struct {
    int position, token;
    const float *inputs[DC_MAX_INPUTS]; /* as the tap lists them */
} dc_operands;

dc_call dc_call_of(const dc_model *model, int tap, dc_plan plan);

/* False where an input is not finite, or names no expert: the fault lies with an earlier op. */
bool dc_operands_are_sound(const dc_call *call, const dc_operands *row);

/* The whole row, for every op up to the logits but matmul and attention. */
void dc_recompute_row(dc_exact *out, const dc_call *call, const dc_operands *row);

/* A matmul goes element by element. Its weights are converted by column, and kept: all of them for
 * a small model, and otherwise the latest. Zeroed is empty; one serves one tap. */
typedef struct {
    int n_kept, *columns; /* 1 + the column in each place, or 0 */
    float *weights;       /* for each place, k weights and the bias */
} dc_columns;

/* Of one element. `weights` last until the next call. */
typedef struct {
    const float *x, *weights;
    float bias;
} dc_factors;

void dc_columns_release(dc_columns *columns);
dc_factors dc_factors_of(dc_columns *kept, const dc_call *call, const dc_operands *row, int column);
dc_exact dc_recompute_product(dc_columns *kept, const dc_call *call, const dc_operands *row,
                              int column);

const dc_weights *dc_call_weights(const dc_call *call);

/* One query head. `keys` and `values` are its KV head's, [position][head_dim], from position 0. */
dc_head dc_head_of(const dc_call *call, const dc_operands *row, int head, const float *keys,
                   const float *values);

#endif
