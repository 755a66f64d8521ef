/* builtin.h: small checkpoints that are generated instead of downloaded. Their 256 tokens are
 * bytes. Goldens hold their hashes, so an existing one never changes. */
#ifndef DC_BUILTIN_H
#define DC_BUILTIN_H

#include "engine/load/checkpoint.h"

/* Fills in the configuration and the tensors of the builtin that checkpoint->source names. */
dc_status dc_builtin_generate(dc_checkpoint *checkpoint, dc_error *err);

#endif
