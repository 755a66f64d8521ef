/* mismatch.h: `detcheck mismatch`: the gap between a sampler's and a trainer's logprobs, as a
 * result of its own. */
#ifndef DC_MISMATCH_H
#define DC_MISMATCH_H

#include "harness/check/scorer.h"
#include "harness/mismatch/row.h"

typedef struct {
    const char *paths[2]; /* by side; the trainer's may be NULL */
    dc_fields fields;
    dc_limits limits;
    const char *model; /* or NULL */
    dc_scorer_kind scorer;
    int dtype; /* or -1 */
    const char *command;
    const char *folder; /* of the reports */
    const dc_progress *progress;
} dc_mismatch_options;

dc_status dc_mismatch(json_t **result, const dc_mismatch_options *options, dc_error *err);

/* Gives a finding the summary of its gap, and the facts that follow from it. */
void dc_mismatch_explain(dc_finding *finding, const json_t *summary);

/* A finding about the summary's worst token, which is excused if the summary passes. */
dc_finding *dc_mismatch_finding(const json_t *summary, const char *axis, const char *against,
                                const char *run);

#endif
