/* inside.h: rounding or bug, in a server that can take a probe.
 *
 * The finding is of the server as it was launched. Its runs are then made three more times:
 * recorded, for the first tensor; widened, where what still differs is a bug; and with the kernels
 * before that tensor judged. A server does not repeat its steps, so no rerun stands for another,
 * and the last must show the very difference whose kernels it judges. */
#ifndef DC_INSIDE_H
#define DC_INSIDE_H

#include "harness/runner/runner.h"

/* Returns the finding, with what was seen inside. */
dc_finding *dc_judge_inside(dc_runner *runner, dc_finding *finding);

#endif
