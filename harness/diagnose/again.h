/* again.h: a finding's two runs, made again on a server with its probe. Timing decides what shares
 * a step there, so each rerun has to show for itself that the variation took place. */
#ifndef DC_AGAIN_H
#define DC_AGAIN_H

#include "harness/runner/runner.h"

enum { DC_MOST_TRIES = 3 };

typedef struct {
    dc_runner *r;
    dc_finding *f;
    const dc_finding *focus; /* whose place a replay is to judge, or NULL */
    dc_run *runs[2];         /* the latest that were made, by side */
    dc_error why;            /* of a failure */
} dc_inquiry;

/* Runs that were made in that role before are used again, if it `may_keep` them. */
dc_status dc_run_again(dc_inquiry *inquiry, dc_run_role role, dc_probing probing, bool may_keep);

/* The same, a few times, until they differ. *out is how, or NULL. */
dc_status dc_find_again(dc_finding **out, dc_inquiry *inquiry, dc_run_role role,
                        dc_probing probing);

/* Bit i for each dc_step_kinds[i] that a compared request of a recorded run was in. */
unsigned dc_kinds_of_steps(const dc_runner *runner, const dc_run *run);
extern const char *const dc_step_kinds[];

#endif
