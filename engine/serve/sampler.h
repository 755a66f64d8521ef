/* sampler.h: from one row of logits to a token, on the host. The result depends on that row, the
 * settings, the tokens so far and their number, and on nothing else. */
#ifndef DC_SAMPLER_H
#define DC_SAMPLER_H

#include "engine/serve/sequence.h"

bool dc_sampler_draws(const dc_generate *g);
bool dc_sampler_is_plain(
    const dc_generate *g); /* the highest logit wins, so none of this is needed */

/* These two turn logits into scores: the repetition penalty over all tokens so far, as in
 * transformers; the frequency and presence penalties over the output, as in OpenAI's API; and then
 * the temperature. */
void dc_sampler_penalise(float *row, int vocab, const dc_sequence *s);
void dc_sampler_heat(float *row, int vocab, const dc_generate *g);

/* Greedy takes the lowest id in a tie. Otherwise top_k keeps every token that ties at the cut,
 * top_p keeps the fewest best tokens that reach it, and the draw is a function of (seed, position).
 * The choice's logprob is left for the caller. */
dc_choice dc_sampler_choose(const float *scores, int vocab, const dc_generate *g, int position);

#endif
