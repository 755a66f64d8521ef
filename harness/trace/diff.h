/* diff.h: `detcheck diff`: two sets of traces, or two results, as a result of its own. */
#ifndef DC_DIFF_H
#define DC_DIFF_H

#include "harness/run/subject.h"

typedef struct {
    const char *paths[2];
    const char *model; /* as the user named it, or NULL */
    double coverage;
    bool allows_rounding;
    const char *command;
    const dc_progress *progress;
} dc_diff_options;

dc_status dc_diff_traces(json_t **result, const dc_diff_options *options, dc_error *err);
dc_status dc_diff_results(json_t **result, const dc_diff_options *options, dc_error *err);

/* Of findings about one prompt each, out of `n_compared`: the gravest, which is made to stand for
 * all. Borrowed; NULL if there is none. */
json_t *dc_worst_finding(json_t *findings, int n_compared, bool allows_rounding);

/* Sets the verdict of a diff, which expects no finding but those that are excused. */
void dc_diff_settle(json_t *result, double start);

#endif
