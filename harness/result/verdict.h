/* verdict.h: the last word on a result. */
#ifndef DC_VERDICT_H
#define DC_VERDICT_H

#include "base/json.h"

enum { DC_EXIT_PASSED = 0, DC_EXIT_FAILED = 1, DC_EXIT_ERROR = 2 };

/* From its errors, findings, golden and count of comparisons, sets the result's "verdict", "expect"
 * and "exit_status", and puts bugs first. */
void dc_verdict_settle(json_t *result, const json_t *expect);

/* NULL if the finding is what was expected; else why not, which the caller frees. Only an
 * expectation that names bugs excuses one. */
char *dc_expect_objection(const json_t *finding, const json_t *expect);

#endif
