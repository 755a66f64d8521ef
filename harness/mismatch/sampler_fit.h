/* sampler_fit.h: which temperature, top-k and top-p turn a model's logits into the logprobs that
 * one side reported. A sampler may report them before or after applying those. */
#ifndef DC_SAMPLER_FIT_H
#define DC_SAMPLER_FIT_H

#include "base/json.h"

enum { DC_MAX_FIT_ROWS = 256 };

typedef struct dc_fit_row dc_fit_row;
typedef DC_LIST(dc_fit_row *) dc_fit_rows;

/* Keeps a histogram of the logits, and both sides' logprobs of `token`. A row with a value that is
 * not finite is passed over, and so are all after the first DC_MAX_FIT_ROWS. */
void dc_fit_rows_add(dc_fit_rows *rows, const float *logits, int vocab, int token,
                     const double logprobs[2]);
void dc_fit_rows_release(dc_fit_rows *rows);

/* The caller owns both. */
typedef struct {
    json_t *settings; /* a pattern for each that one side has and the other lacks */
    json_t *stray;    /* the side that is much further from the model than the other; or NULL */
} dc_fit;

/* `noise` is the largest mean gap that rounding gives. */
dc_fit dc_fit_samplers(const dc_fit_rows *rows, double noise);

#endif
