/* hash.h: the SHA-256 by which results and goldens name a model. */
#ifndef DC_HASH_H
#define DC_HASH_H

#include "base/progress.h"
#include "engine/load/checkpoint.h"

/* Of the configuration and every tensor. Sharding, key order and white space do not change it.
 * That of a GGUF model is of its files' bytes, one file after another, as sha256sum gives it.
 * A large checkpoint is not read again while its files are unchanged. `progress` may be NULL. */
dc_hash dc_checkpoint_hash(const dc_checkpoint *checkpoint, const dc_progress *progress);

#endif
