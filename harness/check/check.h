/* check.h: a scenario in, its result out. */
#ifndef DC_RUN_CHECK_H
#define DC_RUN_CHECK_H

#include "harness/run/subject.h"

typedef struct {
    bool update_golden;
    const char *command; /* that runs this check again */
    const dc_progress *progress;
} dc_check_options;

/* Fails only on bad input, before anything has run. What goes wrong later is part of the result. */
dc_status dc_check(json_t **result, dc_scenario *scenario, const dc_check_options *options,
                   dc_error *err);

#endif
