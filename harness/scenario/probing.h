/* probing.h: the keys of a scenario's `server` that are about its probe: `probe`, `pin` and
 * `widen`.
 */
#ifndef DC_PROBING_H
#define DC_PROBING_H

#include "harness/scenario/scenario.h"

/* Sets the scenario's `probe`, and in `base` what all its runs have. */
dc_status dc_probing_read(dc_scenario *scenario, dc_settings *base, const dc_node *server,
                          dc_error *err);

/* Gives `server`, which is the scenario's own as JSON, the keys of that run. */
void dc_probing_write(json_t *server, const dc_scenario *scenario, const dc_settings *run);

#endif
