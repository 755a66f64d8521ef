/* check.h: a scenario in, its result out. */
#ifndef DC_RUN_CHECK_H
#define DC_RUN_CHECK_H

#include "harness/target/target.h"

typedef struct {
    bool update_golden;
    const char *command; /* that runs this check again */
    const char *folder;  /* of the report */
    const dc_progress *progress;
    json_t *shard; /* as the result has it, or NULL; dc_check completes it */

    /* Is given the result so far, as an error, now and then: what a kill would leave. May be NULL.
     */
    void (*save)(const json_t *result, const char *folder, const char *scenario_path);
} dc_check_options;

/* Fails only on bad input, before anything has run. What goes wrong later is part of the result. */
dc_status dc_check(json_t **result, dc_scenario *scenario, const dc_check_options *options,
                   dc_error *err);

/* The same, once the inputs are loaded and the target is open. */
json_t *dc_check_on(dc_target *target, const dc_scenario *scenario, const dc_inputs *inputs,
                    const dc_check_options *options);

#endif
