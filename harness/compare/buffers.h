/* buffers.h: what two traces say of their models' buffers: constants, such as RoPE's frequencies,
 * that no checkpoint need hold and that a cast of the model rounds along with its weights. */
#ifndef DC_BUFFERS_H
#define DC_BUFFERS_H

#include "harness/compare/pair.h"

/* Names a buffer that differs in a hint. If it is RoPE's, and was rounded, then the finding is not
 * the rounding of arithmetic, whatever else it is. Call it once the other facts are known. */
void dc_buffers_examine(dc_finding *finding, const dc_pair *pair);

#endif
