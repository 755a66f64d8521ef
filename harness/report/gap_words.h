/* gap_words.h: the sentences about a gap between two sets of logprobs. A `gap` is what a result or
 * a finding has under `mismatch`. */
#ifndef DC_GAP_WORDS_H
#define DC_GAP_WORDS_H

#include "harness/report/words.h"

/* The caller frees these. */
DC_NONNULL char *dc_words_gap_headline(const json_t *gap);
DC_NONNULL char *dc_words_gap_title(const json_t *gap);
DC_NONNULL char *dc_words_gap_place(const json_t *gap, const json_t *token); /* of a worst one */

DC_NONNULL const char *dc_words_gap_side(const json_t *gap, int side);

void dc_words_reference_temperature(dc_lines *lines, const json_t *finding); /* its class */

/* Of a finding that has a gap. Returns the topics that are left for others to say. */
unsigned dc_words_gap_finding(dc_lines *lines, const json_t *finding, unsigned topics);

/* The statistics of a result's gap, if it has one; and its patterns, unless a finding says them. */
void dc_words_gap(dc_lines *lines, const json_t *result);

#endif
