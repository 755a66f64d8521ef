/* pairing.h: joins the sampler's rollouts with the trainer's, which come in a file of their own. */
#ifndef DC_PAIRING_H
#define DC_PAIRING_H

#include "harness/mismatch/rollouts.h"

typedef struct {
    const char *by;     /* "id", "tokens" or "order" */
    int n_alone[2];     /* by side: rollouts without a partner */
    int first_alone[2]; /* the line of one */
} dc_pairing;

/* Pairs by id if every rollout has one, else by tokens, else by order. Both sets must be untrimmed.
 * Afterwards sets[DC_SAMPLER] holds only the pairs, trimmed, and the other set is of no use. */
dc_status dc_rollouts_pair(dc_pairing *out, dc_rollouts sets[2], dc_error *err);

#endif
