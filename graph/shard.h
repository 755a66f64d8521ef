/* shard.h: which columns of a tap each tensor-parallel rank has. Pure functions of its shard rule.
 *
 * Linear layers are cut by output column, which changes no sum. A rank has whole query heads,
 * perhaps none, and every KV head that they read. Under a tuned `allreduce`, the layers that
 * end a block are cut along K instead, and every rank has all of their output. A rank computes all
 * that it holds, even where another holds the same.
 *
 * With `expert_parallel`, each rank adds the results of its own experts, and an all-reduce adds
 * those sums. The experts' layers are then cut by output column, which gives the bits of a rank
 * that has the whole expert. */
#ifndef DC_SHARD_H
#define DC_SHARD_H

#include "graph/graph.h"
#include "kernels/collectives.h"

typedef struct {
    int n_ranks;
    bool row_parallel, expert_parallel;
} dc_sharding;

/* Where a tap has several parts, these are the columns in each. */
typedef struct {
    dc_span held;    /* what the rank computes */
    dc_span owned;   /* the end of that, which it answers for; each column has one owner */
    dc_span copied;  /* the end of that, which later ranks hold too */
    bool replicated; /* every rank holds all of it */
    bool summed;     /* and has it from an all-reduce */
} dc_shard;

dc_sharding dc_sharding_of(int n_ranks, dc_numerics numerics);
dc_shard dc_shard_of(const dc_sharding *sharding, const dc_tap *tap, int rank);
dc_span dc_shard_experts(const dc_sharding *sharding, int n_experts, int rank); /* that it adds */
int dc_shard_owner(const dc_sharding *sharding, const dc_tap *tap, int column);

#endif
