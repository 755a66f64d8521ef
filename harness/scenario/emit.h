/* emit.h: writes a scenario as a person would: a line for each key, and for each prompt. */
#ifndef DC_EMIT_H
#define DC_EMIT_H

#include "base/json.h"

void dc_yaml_emit(dc_text *out, const json_t *scenario);

#endif
