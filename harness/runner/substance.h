/* substance.h: agreement means nothing unless the outputs have something in them that could differ.
 */
#ifndef DC_SUBSTANCE_H
#define DC_SUBSTANCE_H

#include "harness/runner/runner.h"

/* Settles the level of comparison at the first run, and tells the result what a run's outputs
 * cannot show. False, with an error in the result, if they cannot be compared at that level. */
bool dc_demand_outputs(dc_runner *runner, const dc_run *run);

#endif
