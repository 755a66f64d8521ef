/* foreign.h: what a scenario may ask of a server or a command, which show no tensors and take no
 * engine keys. A key that the target cannot honour is an error. */
#ifndef DC_SCENARIO_FOREIGN_H
#define DC_SCENARIO_FOREIGN_H

#include "harness/scenario/scenario.h"

/* Checks every target: that of the engine has no use for varied vars. Finds the secrets too. */
dc_status dc_check_target_keys(dc_scenario *scenario, const dc_node *root, dc_error *err);

#endif
