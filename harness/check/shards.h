/* shards.h: one check, split by its runs over several machines, and put together again. */
#ifndef DC_SHARDS_H
#define DC_SHARDS_H

#include "harness/scenario/inputs.h"

dc_status dc_shard_parse(json_t **shard, const char *text, dc_error *err); /* I/N */

/* Adds what tells this check from any other, and cuts the scenario's matrix to the shard. */
void dc_shard_begin(json_t *shard, dc_scenario *scenario, const dc_inputs *inputs);

/* The same results, with the shards of each scenario made one. A missing shard, one that is there
 * twice and one of another check are errors. */
dc_status dc_shards_merge(json_t **merged, const json_t *results, dc_error *err);

#endif
