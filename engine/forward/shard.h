/* shard.h: which columns of a tap each tensor-parallel rank has. Pure functions of the model.
 *
 * Linear layers are cut by output column, which changes no sum. A rank has whole query heads,
 * perhaps none, and every KV head that they read. Under a tuned `allreduce`, the layers that
 * end a block are cut along K instead, and every rank has all of their output.
 *
 * Ranks on one device are pooled if no plan of theirs is tuned. Nothing can then make their copies
 * of a tensor differ, so the first rank that holds it computes it for all. */
#ifndef DC_SHARD_H
#define DC_SHARD_H

#include "engine/model/config.h"
#include "kernels/collectives.h"
#include "kernels/plan.h"

typedef struct {
    const dc_config *config;
    int n_ranks;
    bool row_parallel;
    bool is_pooled;
} dc_sharding;

/* Where a tap has several parts, these are the columns in each. */
typedef struct {
    dc_span held;    /* what the rank computes */
    dc_span owned;   /* the part of that which it answers for; each column has one owner */
    bool replicated; /* every rank holds all of it */
    bool summed;     /* and has it from an all-reduce */
} dc_shard;

dc_sharding dc_sharding_of(const dc_config *config, int n_ranks, dc_numerics numerics);
dc_shard dc_shard_of(const dc_sharding *sharding, const dc_tap *tap, int rank);
int dc_shard_owner(const dc_sharding *sharding, const dc_tap *tap, int column);

/* The rank that computes what `rank` holds of a tap, and of the KV cache. */
int dc_shard_source(const dc_sharding *sharding, const dc_tap *tap, int rank);
int dc_shard_kv_source(const dc_sharding *sharding, int rank);

dc_span dc_shard_heads(const dc_sharding *sharding, int rank);
dc_span dc_shard_kv_heads(const dc_sharding *sharding, int rank);

#endif
