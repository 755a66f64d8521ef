/* config_rope.h: the keys of config.json that describe rotary position embeddings. */
#ifndef DC_CONFIG_ROPE_H
#define DC_CONFIG_ROPE_H

#include "engine/model/config.h"
#include "engine/model/config_keys.h"

/* Needs the family, the context and the size of a head. */
void dc_config_read_rope(dc_config *config, dc_keys *keys);

#endif
