/* reference.h: holds a baseline to what another engine made of the same prompts: traces, or a JSONL
 * file of ids and logprobs. Our engine is run again on the reference's tokens, so that every
 * position can be compared. */
#ifndef DC_REFERENCE_H
#define DC_REFERENCE_H

#include "harness/check/session.h"

/* *out has an answer for each trace or line. */
dc_status dc_reference_load(json_t **out, const char *path, dc_error *err);

/* Appends to `findings` that of the prompt which is furthest off, if any is. */
void dc_reference_compare(json_t *findings, dc_session *s, const json_t *reference,
                          const dc_run *baseline);

#endif
