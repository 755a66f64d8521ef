/* reference.h: holds a baseline to what another engine made of the same prompts: traces, or a JSONL
 * file of ids and logprobs. Our engine is run again on the reference's tokens, so that every
 * position can be compared. */
#ifndef DC_REFERENCE_H
#define DC_REFERENCE_H

#include "harness/runner/runner.h"

/* An output for each trace or line. */
dc_status dc_reference_load(dc_outputs *out, const char *path, dc_error *err);

/* The finding about the prompt that is furthest off, as the result has it; or NULL. */
json_t *dc_reference_compare(dc_runner *runner, const dc_outputs *reference,
                             const dc_run *baseline);

#endif
