/* scenario_of_case.h: a case as a scenario that needs no other file and runs from any folder. */
#ifndef DC_SCENARIO_OF_CASE_H
#define DC_SCENARIO_OF_CASE_H

#include "harness/diagnose/case.h"

json_t *dc_scenario_of_case(const dc_case *c);

#endif
