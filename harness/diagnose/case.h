/* case.h: the part of a scenario that shows one finding, as a value that can be changed and tried.
 * A trial writes the case as a scenario and runs that, so repro.yaml is exactly what was tried. */
#ifndef DC_CASE_H
#define DC_CASE_H

#include "harness/runner/runner.h"

enum { DC_MAX_CASE_RUNS = 16 };

typedef struct {
    const dc_runner *runner; /* that made the finding */
    dc_finding *finding;
    const char *axis;                   /* on which the runs differ; NULL with one run */
    dc_settings runs[DC_MAX_CASE_RUNS]; /* runs[0] is the baseline */
    const dc_run *sources[DC_MAX_CASE_RUNS];
    int n_runs, restarts, repeats;
    dc_span prompts;   /* of the inputs' */
    int prompt_length; /* at which they are cut, or 0 */
    int max_tokens;    /* that overrides all others, or 0 */
    int held_out;      /* above 0, picks other prompts, like those, and a shorter one */
    bool is_whole;     /* it has one run, a baseline, and all variations of that */
    bool confirms;     /* what a search has found, so each run gets a fresh process */
    dc_error *why;     /* gets the cause if a trial fails; or NULL */
} dc_case;

/* With up to `max_runs` of the finding's runs. A run with a bug comes after one without. */
dc_case dc_case_of(const dc_runner *runner, dc_finding *finding, int max_runs);

void dc_case_write(dc_text *out, const dc_case *c, bool hides_secrets);

typedef struct {
    dc_scenario *scenario;
    dc_inputs inputs;
    dc_runner runner;
    dc_findings findings; /* bugs first */
} dc_trial;

/* To locate, it audits only the op of a bug. NULL if the case is not valid, or if some run failed
 * or ran out of time. */
dc_trial *dc_case_try(const dc_case *c, dc_depth depth);
void dc_trial_free(dc_trial *trial); /* these accept NULL */
bool dc_trial_agrees(const dc_trial *trial);
bool dc_trial_has_errors(const dc_trial *trial); /* such as a variation that did not take place */

/* The trial's finding that is the case's own again; or NULL. */
const dc_finding *dc_case_shown_in(const dc_case *c, const dc_trial *trial);

#endif
