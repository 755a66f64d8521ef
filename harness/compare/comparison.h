/* comparison.h: pairs of outputs that ought to agree, added one by one, and the one finding that
 * stands for all that do not: the gravest, and among equals the one that starts earliest. */
#ifndef DC_COMPARISON_H
#define DC_COMPARISON_H

#include "harness/compare/pair.h"
#include "harness/result/result.h"

/* Start with the terms, and the rest zeroed. */
typedef struct {
    dc_terms terms;
    dc_coverage coverage; /* without pairs that prove nothing */
    int n_pairs, n_differing;
    int n_reworded;   /* of those, how many read differently */
    int position;     /* at which all of those first differ, or -1 */
    bool has_lengths; /* their prompts are not all equally long */
    int n_prompt;
    dc_ints prompts; /* of the second side, in the pairs that differ */
    double max_gap;  /* between logprobs, in any pair */
    int max_gap_prompt;
    int n_taps_shared, n_taps; /* of the pair of traces that shares the fewest */
    dc_finding *finding;
} dc_comparison;

/* Fails if traces cannot be read, or do not fit each other or the model. So it does if
 * tensors are all there is to compare, and they share none that was computed. */
dc_status dc_comparison_add(dc_comparison *comparison, dc_side against, dc_side run, dc_error *err);

/* Counts it in the result and in `run`, which may be NULL. Returns the finding, or NULL. One that
 * is hidden comes only if no output differs, or if it is a bug. */
dc_finding *dc_comparison_finish(dc_comparison *comparison, json_t *run);

/* Says again how the outputs differ, for a finding that has moved to this pair. */
void dc_pair_describe(dc_finding *finding, const dc_pair *pair);

#endif
