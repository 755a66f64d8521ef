/* near_tie.h: whether a router's scores explain why two tracks sent a token to other experts. */
#ifndef DC_NEAR_TIE_H
#define DC_NEAR_TIE_H

#include "harness/recording/track.h"

/* `x` and `y` are the two rows of `routing`, a tap of `a`. False if both tracks hold the very
 * scores that were ranked, and neither those experts nor any two groups of them tie or change
 * places. Logits cannot show that, since a router may add a bias to them. It reads both tracks. */
bool dc_may_be_near_tie(const dc_track *a, const dc_track *b, const dc_tap *routing, int position,
                        const float *x, const float *y);

#endif
