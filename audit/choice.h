/* choice.h: the step from the logits to the next input in fp64, from a request's settings and
 * tokens. It shares no code with the sampler but the stream of random numbers, which is part of the
 * definition. dc_recompute_row calls these. */
#ifndef DC_CHOICE_H
#define DC_CHOICE_H

#include "audit/recompute.h"

void dc_recompute_scores(dc_exact *out, const dc_operands *row, int vocab);

/* The token that the scores give. If rounding leaves several open and `chosen` is one, that. */
int dc_recompute_token(const dc_operands *row, int vocab, float chosen);

/* The lead of the highest score over the next, and the number of tokens that share it. */
void dc_recompute_margin(dc_exact *margin, int *n_ties, const float *scores, int vocab);

dc_exact dc_recompute_logprob(const dc_operands *row, int vocab);

/* What follows `position`, if the model chose `chosen` there. */
int dc_recompute_next_token(const dc_request_facts *request, int position, int chosen);

/* If a stop string cannot be ruled out and `claimed` is a stop, that. */
dc_finish dc_recompute_finish(const dc_operands *row, const dc_ints *eos, float claimed);

#endif
