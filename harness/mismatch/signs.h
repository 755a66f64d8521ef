/* signs.h: faults that touch every token, told from pairs of logprobs alone: a constant bias, and
 * a temperature, top-p or top-k on one side. Without logits, their values are estimates. */
#ifndef DC_SIGNS_H
#define DC_SIGNS_H

#include "base/json.h"

typedef struct {
    double at[2]; /* by side */
} dc_logprob_pair;

typedef DC_LIST(dc_logprob_pair) dc_logprob_pairs;

/* Appends the patterns that it finds. `noise` is the largest mean gap that rounding gives. */
void dc_signs_read(json_t *patterns, const dc_logprob_pairs *pairs, double noise);

double dc_quantile(double *values, int n, double share); /* sorts them; NaN if there are none */

#endif
