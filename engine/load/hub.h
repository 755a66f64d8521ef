/* hub.h: turns a hub id into a folder or a GGUF file, in the cache that huggingface_hub keeps and
 * under the same HF_* variables, so that the two share their downloads. */
#ifndef DC_HUB_H
#define DC_HUB_H

#include "base/progress.h"
#include "base/text.h"

/* org/name; or for a GGUF file org/name/path.gguf, or org/name:Q4_K_M, with the end of its name.
 * Each may go on with @revision. */
bool dc_hub_is_id(const char *text);

/* The caller frees *source. If the hub cannot be reached and the cache is used, a note says so. */
dc_status dc_hub_fetch(char **source, dc_strings *notes, const char *id,
                       const dc_progress *progress, dc_error *err);

#endif
