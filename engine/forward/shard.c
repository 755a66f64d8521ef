#include "engine/forward/shard.h"

dc_sharding dc_sharding_of(const dc_config *config, int n_ranks, dc_numerics numerics)
{
    return (dc_sharding){ config, n_ranks, n_ranks > 1 && dc_is_tuned(numerics, DC_OP_ALLREDUCE) };
}

/* An even share of `n`, in whole units but for the last. Lower ranks take what is left over. */
static dc_span share_of(int n, int unit, int rank, int n_ranks)
{
    int n_units = DC_CEIL_DIV(n, unit), each = n_units / n_ranks, extra = n_units % n_ranks;
    int first = (rank * each + DC_MIN(rank, extra)) * unit, count = (each + (rank < extra)) * unit;
    return first < n ? (dc_span){ first, DC_MIN(count, n - first) } : (dc_span){ 0, 0 };
}

dc_span dc_shard_heads(const dc_sharding *s, int rank)
{
    return share_of(s->config->n_heads, 1, rank, s->n_ranks);
}

dc_span dc_shard_kv_heads(const dc_sharding *s, int rank)
{
    dc_span heads = dc_shard_heads(s, rank);
    int group = s->config->n_heads / s->config->n_kv_heads, first = heads.first / group;
    return (dc_span){ first, DC_CEIL_DIV(heads.first + heads.count, group) - first };
}

static dc_span times(dc_span span, int factor)
{
    return (dc_span){ span.first * factor, span.count * factor };
}

/* A KV head belongs to the rank that has the first query head of its group. */
static dc_shard kv_shard(const dc_sharding *s, int rank)
{
    dc_span held = dc_shard_kv_heads(s, rank);
    int borrowed =
        dc_shard_heads(s, rank).first % (s->config->n_heads / s->config->n_kv_heads) != 0;
    dc_span owned = { held.first + borrowed, held.count - borrowed };
    return (dc_shard){ times(held, s->config->head_dim), times(owned, s->config->head_dim) };
}

static bool is_by_kv_head(dc_tap_kind kind)
{
    return kind == DC_TAP_K || kind == DC_TAP_V || kind == DC_TAP_K_NORM || kind == DC_TAP_K_ROPE ||
           kind == DC_TAP_KV_CACHE;
}

dc_shard dc_shard_of(const dc_sharding *s, const dc_tap *tap, int rank)
{
    if (is_by_kv_head(tap->kind)) return kv_shard(s, rank);
    int width = dc_tap_part_width(tap);
    dc_span columns = share_of(width, DC_PANEL, rank, s->n_ranks);
    dc_shard replicated = { { 0, width }, { 0, rank == 0 ? width : 0 }, true };
    switch (tap->kind) {
    case DC_TAP_Q:
    case DC_TAP_Q_NORM:
    case DC_TAP_Q_ROPE:
    case DC_TAP_ATTN: columns = times(dc_shard_heads(s, rank), s->config->head_dim); break;
    case DC_TAP_ATTN_OUT:
    case DC_TAP_EXPERT_OUT:
    case DC_TAP_SHARED_OUT:
    case DC_TAP_MLP_OUT:
        replicated.summed = tap->kind != DC_TAP_MLP_OUT || !s->config->layers[tap->layer].is_sparse;
        /* fall through */
    case DC_TAP_EXPERTS:
    case DC_TAP_SHARED_EXPERT:
        if (s->row_parallel) return replicated;
        break;
    case DC_TAP_EXPERT_GATE:
    case DC_TAP_EXPERT_UP:
    case DC_TAP_EXPERT_ACT:
    case DC_TAP_GATE:
    case DC_TAP_UP:
    case DC_TAP_ACT:
    case DC_TAP_LOGITS: break;
    default: return replicated;
    }
    return (dc_shard){ columns, columns };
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

int dc_shard_kv_source(const dc_sharding *s, int rank)
{
    dc_span own = dc_shard_kv_heads(s, rank);
    for (int r = 0; s->shares_tensors && r < rank; r++) {
        dc_span other = dc_shard_kv_heads(s, r);
        if (other.first == own.first && other.count == own.count) return r;
    }
    return rank;
}

int dc_shard_source(const dc_sharding *s, const dc_tap *tap, int rank)
{
    if (is_by_kv_head(tap->kind)) return dc_shard_kv_source(s, rank);
    /* Each rank routes for itself, since engines are known to disagree there. */
    bool routes = tap->kind == DC_TAP_ROUTER_EXPERTS || tap->kind == DC_TAP_ROUTER_WEIGHTS;
    return s->shares_tensors && !routes && dc_shard_of(s, tap, rank).replicated ? 0 : rank;
}
