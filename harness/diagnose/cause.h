/* cause.h: the leads of one group that share a cause, as one finding that outlives their runs. */
#ifndef DC_CAUSE_H
#define DC_CAUSE_H

#include "harness/check/lead.h"

struct dc_cause {
    json_t *finding;
    const dc_run_spec *against;        /* or NULL */
    DC_LIST(const dc_run_spec *) runs; /* that were compared with it; the finding shows the first */
    json_t *tuning;                    /* the tactics that `against` had, or NULL */
    dc_text exhibit;
};

/* Takes the leads' findings and exhibits over. */
void dc_causes_add(dc_session *s, const dc_leads *leads, const dc_run *runs, int n_runs);
void dc_cause_free(dc_cause *cause);

bool dc_finding_is(const json_t *finding, const char *class);

/* The same class at the same op; for a bug, also at the same tensor of some layer. */
bool dc_same_symptom(const json_t *a, const json_t *b);

bool dc_same_kind_of_tensor(const json_t *a, const json_t *b);

#endif
