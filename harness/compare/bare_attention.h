/* bare_attention.h: judges attention without a model. It has no weights, so a trace that holds its
 * inputs lacks only the size of a head.
 *
 * What it is held to is a guess: causal attention over all earlier keys, scaled by the root of that
 * size. A row that fits is sound. One that does not may just have a window or a scale of its own,
 * so that counts only where the other trace does fit. */
#ifndef DC_BARE_ATTENTION_H
#define DC_BARE_ATTENTION_H

#include "harness/recording/track.h"

/* Sites are those of `a`, at any tap. Both are false unless a track states its head_dim. */

/* Whether both rows are within their envelopes, however far apart a sharp softmax has put them. */
bool dc_bare_attention_is_sound(const dc_track *a, const dc_track *b, dc_site site);

/* Whether one track has a row outside the envelope, while the other keeps well inside it. Then it
 * sets the site's position, and *odd to 0 for `a` or 1 for `b`. */
bool dc_bare_attention_differs(dc_site *site, int *odd, const dc_track *a, const dc_track *b);

#endif
