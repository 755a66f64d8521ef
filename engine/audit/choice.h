/* choice.h: the sampler's two steps in fp64, from a request's settings and tokens. It shares no
 * code with the sampler but the stream of random numbers, which is part of the definition. */
#ifndef DC_CHOICE_H
#define DC_CHOICE_H

#include "engine/serve/sequence.h"
#include "kernels/oracle.h"

/* Both are about the row at the sequence's frontier. */
void dc_recompute_scores(dc_exact *out, const float *logits, int vocab, const dc_sequence *s);

/* The token that the scores give. If rounding leaves several open and `chosen` is one, that. */
int dc_recompute_token(const float *scores, int vocab, const dc_sequence *s, int chosen);

#endif
