/* shard.h: which columns of a tap each tensor-parallel rank has. Pure functions of the model.
 *
 * Linear layers are cut by output column, which changes no sum. A rank has whole query heads,
 * perhaps none, and every KV head that they read. Under a tuned `allreduce`, the layers that
 * end a block are cut along K instead, and every rank has all of their output.
 *
 * Under `invariant`, ranks on one device would repeat each other's work bit for bit, so a tensor
 * that several hold is computed by the first and shared. Each still routes to experts for itself.
 */
#ifndef DC_SHARD_H
#define DC_SHARD_H

#include "engine/model/config.h"
#include "kernels/collectives.h"
#include "kernels/plan.h"

typedef struct {
    const dc_config *config;
    int n_ranks;
    bool row_parallel;
    bool shares_tensors;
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
