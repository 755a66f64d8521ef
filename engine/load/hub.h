/* hub.h: turns a hub id into a folder, in the cache that huggingface_hub keeps and under the same
 * HF_* variables, so that the two share their downloads. */
#ifndef DC_HUB_H
#define DC_HUB_H

#include "base/progress.h"
#include "base/text.h"

bool dc_hub_is_id(const char *text); /* org/name or org/name@revision */

/* The caller frees *folder. If the hub cannot be reached and the cache is used, a note says so. */
dc_status dc_hub_fetch(char **folder, dc_strings *notes, const char *id,
                       const dc_progress *progress, dc_error *err);

#endif
