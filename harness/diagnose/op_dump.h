/* op_dump.h: the guilty op's tensors as a safetensors file, for its author to load in PyTorch.
 * docs/formats.md lists them. */
#ifndef DC_OP_DUMP_H
#define DC_OP_DUMP_H

#include "harness/runner/runner.h"

/* Sets the finding's dump from what the audit of `run` handed over about `topic`, if anything.
 * `other`, unless NULL, had the same row as its focus. */
void dc_op_dump_encode(dc_finding *finding, const dc_model *model, const dc_run *run,
                       const char *topic, const dc_run *other);

#endif
