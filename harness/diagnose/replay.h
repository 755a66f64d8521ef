/* replay.h: one side of a lead, run again under audit. What a replay says of the lead's row counts
 * only if that row has the fingerprint that was recorded. */
#ifndef DC_REPLAY_H
#define DC_REPLAY_H

#include "harness/check/lead.h"

typedef struct {
    const dc_outcome *outcome; /* NULL if it failed */
    const float *row;          /* the lead's, if it came out as recorded */
    dc_error why_not;
    dc_outcome own; /* unless the run keeps it as its audit */
} dc_replay;

/* A run is audited once; a later replay judges only the lead's row. If the tokens part, the second
 * side is made to follow the first, and the finding gets "forced". Release out->own afterwards. */
void dc_replay_side(dc_replay *out, dc_session *s, const dc_lead *lead, int side);

const dc_outcome *dc_run_audit(const dc_run *run); /* the outcome that has it, or NULL */

#endif
