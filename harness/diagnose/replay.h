/* replay.h: a run, made again to look inside it. */
#ifndef DC_REPLAY_H
#define DC_REPLAY_H

#include "harness/runner/runner.h"

/* Replays one side of a finding, and judges its row in full. A run is audited in its first replay.
 */
dc_status dc_replay_side(dc_run **out, dc_runner *runner, const dc_finding *finding, int side,
                         dc_error *err);

/* Audits those ops of a run again, with that share of their work. NULL if that cannot be done. */
dc_run *dc_replay_closer(dc_runner *runner, const dc_run *run, unsigned ops, double share);

/* The least share of some kind of work that an audit judged, among the kinds of those ops. */
double dc_share_judged(const dc_audit_stats *stats, unsigned ops);

/* Where a replay first left the recording of its run; or NULL. The caller owns it. */
dc_finding *dc_replay_departure(const dc_runner *runner, const dc_run *run, const dc_run *replay);

/* Adds what became of a difference: its size after each layer, and the first choice of experts that
 * it changed. Where the tokens part, the second side is made to follow the first. */
void dc_replay_consequences(dc_runner *runner, dc_finding *finding);

#endif
