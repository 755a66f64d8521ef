/* result.h: the parts of result.json that describe what was run, and where. */
#ifndef DC_RESULT_H
#define DC_RESULT_H

#include "harness/check/session.h"

enum { DC_RESULT_FORMAT = 1 };

json_t *dc_result_new(const dc_scenario *scenario, const dc_subject *subject, const char *command);

/* Gives the run its entry. `against` and `axis` are NULL for a baseline. */
void dc_result_add_run(dc_session *s, dc_run *run, const char *against, const char *axis);
void dc_result_add_outputs(dc_session *s, const dc_run *run); /* once it has run */

/* From a worker's ledger: the run's coverage, and the result's totals. */
void dc_result_add_audit(dc_session *s, const dc_run *run, const json_t *ledger);

#endif
