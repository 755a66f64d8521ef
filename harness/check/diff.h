/* diff.h: `detcheck diff`: two sets of traces, or two results, as a result of its own. */
#ifndef DC_DIFF_H
#define DC_DIFF_H

#include "harness/result/finding.h"
#include "harness/scenario/inputs.h"

typedef struct {
    const char *paths[2];
    const char *model; /* as the user named it, or NULL */
    double coverage;
    bool allows_rounding;
    const char *command;
    const dc_progress *progress;
    const char *folder; /* of the reports */
} dc_diff_options;

dc_status dc_diff_traces(json_t **result, const dc_diff_options *options, dc_error *err);
dc_status dc_diff_results(json_t **result, const dc_diff_options *options, dc_error *err);

/* Takes over a finding about the latest run, or NULL. */
void dc_diff_report(json_t *result, dc_finding *finding);

/* Sets the verdict of a diff, which expects no finding but those that are excused. */
void dc_diff_settle(json_t *result, double start);

#endif
