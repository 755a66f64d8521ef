/* check.h: a scenario in, its result out. */
#ifndef DC_RUN_CHECK_H
#define DC_RUN_CHECK_H

#include "harness/check/session.h"

/* Fails only on bad input, before anything has run. What goes wrong later is part of the result. */
dc_status dc_check(json_t **result, dc_scenario *scenario, const dc_check_options *options,
                   dc_error *err);

/* The same, once the subject is loaded. */
json_t *dc_check_subject(const dc_scenario *scenario, const dc_subject *subject,
                         const dc_check_options *options);

#endif
