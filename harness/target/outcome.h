/* outcome.h: what came of a job. */
#ifndef DC_OUTCOME_H
#define DC_OUTCOME_H

#include "audit/stats.h"
#include "harness/recording/stream.h"
#include "harness/result/output.h"

/* Zeroed is none. What a target cannot show is NULL. */
typedef struct {
    json_t *json;     /* as the target described it; the next five are its members */
    json_t *observed; /* what it was seen to do, under the names of the settings table */
    json_t *environment, *notes;
    json_t *tuning, *tuning_export; /* the tactics that it used, and as it would save them */
    dc_outputs outputs; /* pass p of prompt i is at p * n_prompts + i, as is its request */
    dc_recording *recording;
    const dc_audit_stats *audit, *focus; /* of all that was judged, and of the job's focus alone */
} dc_outcome;

dc_outcome dc_outcome_of(json_t *json); /* takes it over */

/* From the descriptors of two files. */
dc_status dc_outcome_open(dc_outcome *out, int result, int recording, dc_error *err);

/* Fails unless it has an output for each prompt in each pass, and any violation is at a tap and a
 * request that it has. Whoever reads an outcome relies on that. */
dc_status dc_outcome_check(const dc_outcome *outcome, int n_prompts, dc_error *err);

void dc_outcome_hide_secrets(dc_outcome *outcome, const dc_strings *secrets);
void dc_outcome_drop_recording(dc_outcome *outcome); /* and the audit, which lies in it */
void dc_outcome_drop_outputs(dc_outcome *outcome);   /* and the recording */
void dc_outcome_release(dc_outcome *outcome);

#endif
