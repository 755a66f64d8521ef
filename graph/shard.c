#include "graph/shard.h"

dc_sharding dc_sharding_of(int n_ranks, dc_numerics numerics)
{
    return (dc_sharding){ n_ranks, n_ranks > 1 && dc_is_tuned(numerics, DC_OP_ALLREDUCE),
                          n_ranks > 1 && numerics.expert_parallel &&
                              dc_is_tuned(numerics, DC_OP_MOE) };
}

/* An even share of `n`, in whole units but for the last. Lower ranks take what is left over. */
static dc_span share_of(int n, int unit, int rank, int n_ranks)
{
    int n_units = DC_CEIL_DIV(n, unit), each = n_units / n_ranks, extra = n_units % n_ranks;
    int first = (rank * each + DC_MIN(rank, extra)) * unit, count = (each + (rank < extra)) * unit;
    return first < n ? (dc_span){ first, DC_MIN(count, n - first) } : (dc_span){ 0, 0 };
}

static dc_span between(int first, int end, int unit)
{
    return (dc_span){ first * unit, (end - first) * unit };
}

/* A KV head belongs to the rank that has the first query head of its group. */
static dc_shard kv_shard(dc_heads heads, int rank, int n_ranks)
{
    dc_span queries = share_of(heads.n_query, 1, rank, n_ranks);
    int group = heads.n_query / heads.n_kv, last = queries.first + queries.count;
    int first_owned = DC_CEIL_DIV(queries.first, group), end = DC_CEIL_DIV(last, group);
    return (dc_shard){ between(queries.first / group, end, heads.dim),
                       between(first_owned, end, heads.dim),
                       between(DC_MAX(first_owned, last / group), end, heads.dim) };
}

dc_shard dc_shard_of(const dc_sharding *s, const dc_tap *tap, int rank)
{
    if (tap->shard == DC_SHARD_KV_HEADS) return kv_shard(tap->heads, rank, s->n_ranks);
    int width = dc_tap_part_width(tap);
    bool follows_sum = tap->shard == DC_SHARD_SUMMED || tap->shard == DC_SHARD_AS_SUMMED,
         sums_experts = s->expert_parallel && tap->op == DC_OP_MOE && tap->moe.routing >= 0;
    if (s->expert_parallel && tap->roles & DC_ROLE_BY_SLOT) follows_sum = false;
    if (tap->shard == DC_SHARD_REPLICATED || (follows_sum && s->row_parallel) || sums_experts) {
        dc_span owned = { 0, rank == 0 ? width : 0 };
        return (dc_shard){
            { 0, width }, owned, owned, true, tap->shard == DC_SHARD_SUMMED || sums_experts
        };
    }
    int unit = tap->shard == DC_SHARD_HEADS ? tap->heads.dim : DC_PANEL;
    dc_span columns = share_of(width, unit, rank, s->n_ranks);
    return (dc_shard){ columns, columns };
}

dc_span dc_shard_experts(const dc_sharding *s, int n_experts, int rank)
{
    return share_of(n_experts, 1, rank, s->n_ranks);
}

int dc_shard_owner(const dc_sharding *s, const dc_tap *tap, int column)
{
    column %= dc_tap_part_width(tap);
    for (int rank = 0; rank < s->n_ranks; rank++) {
        dc_span owned = dc_shard_of(s, tap, rank).owned;
        if (column >= owned.first && column < owned.first + owned.count) return rank;
    }
    return 0;
}
