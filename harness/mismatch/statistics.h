/* statistics.h: the size of the gap, as trainers measure it. Means are over the tokens that count.
 */
#ifndef DC_STATISTICS_H
#define DC_STATISTICS_H

#include "harness/mismatch/rollouts.h"
#include "harness/scenario/limits.h"

typedef struct {
    long long n_tokens, n_sequences; /* that count, and that have such a token */
    long long n_differing;
    long long n_not_finite; /* on either side; these differ, and are in no mean */
    double at[DC_N_STATS];  /* NaN where one is not defined */
} dc_gap_stats;

dc_gap_stats dc_gap_stats_of(const dc_rollouts *rollouts);

/* Every limit holds, and there is at least one. A logprob that is not finite fails them all. */
bool dc_gap_stats_pass(const dc_gap_stats *stats, const dc_limits *limits);

json_t *dc_gap_stats_to_json(const dc_gap_stats *stats, const dc_limits *limits);

#endif
