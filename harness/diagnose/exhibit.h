/* exhibit.h: the guilty op's tensors as a safetensors file, for its author to load in PyTorch.
 * docs/formats.md lists them. */
#ifndef DC_EXHIBIT_H
#define DC_EXHIBIT_H

#include "harness/check/session.h"

/* From what the auditor of `run` handed over about `subject`. `other`, unless NULL, had the same
 * row as its focus. Adds nothing if there is no such subject. */
void dc_exhibit_encode(dc_text *out, const dc_session *s, const json_t *finding, const dc_run *run,
                       const dc_outcome *outcome, const char *subject, const dc_outcome *other);

#endif
