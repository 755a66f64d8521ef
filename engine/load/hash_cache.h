/* hash_cache.h: remembers the hashes of checkpoints, in $XDG_CACHE_HOME/detcheck/hashes. An entry
 * is named by all that would tell of other contents, so a stale one is never looked up. */
#ifndef DC_HASH_CACHE_H
#define DC_HASH_CACHE_H

#include "engine/load/checkpoint.h"

/* The path of the entry for these very files and a configuration with this hash; the caller frees
 * it. NULL if a change to the files might not show, or if there is no home. */
char *dc_hash_cache_entry(const dc_checkpoint *checkpoint, dc_hash config);

bool dc_hash_cache_read(dc_hash *out, const char *entry); /* false if it is absent or damaged */
dc_status dc_hash_cache_write(const char *entry, dc_hash hash, dc_error *err);

#endif
