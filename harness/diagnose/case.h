/* case.h: the part of a scenario that shows one finding, as a value that can be changed and tried.
 * A trial writes the case as a scenario and checks that, so repro.yaml is exactly what was tried.
 */
#ifndef DC_CASE_H
#define DC_CASE_H

#include "harness/diagnose/cause.h"

enum { DC_MAX_CASE_RUNS = 16 };

typedef struct {
    const json_t *finding;
    const char *axis;                   /* on which the runs differ; NULL with one run */
    dc_settings runs[DC_MAX_CASE_RUNS]; /* runs[0] is the baseline */
    const char *ids[DC_MAX_CASE_RUNS];
    int n_runs, restarts, repeats;
    dc_span prompts;   /* of the subject's */
    int prompt_length; /* at which they are cut, or 0 */
    int max_tokens;    /* that overrides all others, or 0 */
} dc_case;

/* With up to `max_runs` of the cause's runs. A run with a bug comes after one without. */
dc_case dc_case_of(const dc_session *s, const dc_cause *cause, int max_runs);

void dc_case_write(dc_text *out, const dc_session *s, const dc_case *c);

/* The result of a trial, which locates differences and audits only the op of a bug; or of a check
 * that classes them too. NULL if the case is not valid, or if some run failed or ran out of time.
 */
json_t *dc_case_try(const dc_session *s, const dc_case *c);
json_t *dc_case_check(const dc_session *s, const dc_case *c);

/* The finding in `result`, which may be NULL, that is the case's own again; or NULL. */
const json_t *dc_case_shows(const dc_case *c, const json_t *result);

bool dc_has_time(const dc_session *s);

#endif
