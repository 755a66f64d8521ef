/* Latent attention: its two linear ops, with a thread to an element, and attention to a head that
 * is too wide for the other kernels. */
#include "kernels/cuda/device/attention.cuh"
#include "kernels/latent_elements.h"

KERNEL(project_heads, dc_project_heads_args, DC_FLAT_THREADS)
{
    if (flat_index() < dc_n_projected(&a)) dc_project_element(&a, flat_index());
}

KERNEL(expand_latents, dc_expand_latents_args, DC_FLAT_THREADS)
{
    if (flat_index() < dc_n_expanded(&a)) dc_expand_element(&a, flat_index());
}

constexpr int THREADS = DC_MAX_KEY_SEGMENT;

/* One query, and its current segment. `seen` counts from the segment's start. */
struct query_workspace {
    float q[DC_MAX_LATENT_DIM], totals[DC_MAX_LATENT_DIM];
    float p[DC_MAX_KEY_SEGMENT];
    int slots[DC_MAX_KEY_SEGMENT];
    dc_softmax part;
};

/* Thread j has key j. */
DC_INLINE void score(query_workspace &w, const dc_attention_args &a, int kv_head, int start)
{
    int slot = dc_paging_slot(&a.paging, blockIdx.x, start + threadIdx.x);
    size_t at = dc_kv_key_at(&a.kv, slot, kv_head, 0);
    float chain = 0.0f;
    for (int d = 0; d < a.kv.head_dim; d++, at += DC_PAGE)
        chain = fmaf(w.q[d], dc_load(a.kv.keys, at, a.kv.dtype), chain);
    w.p[threadIdx.x] = dc_attention_score(&a, chain);
    w.slots[threadIdx.x] = slot;
}

/* By one warp. A lane has every 32nd key, as in the sum of p. */
DC_INLINE void exponentiate(query_workspace &w, span seen)
{
    int first = seen.begin + ((lane_id() - seen.begin) & (WARP - 1));
    float highest = -INFINITY, sum = 0.0f;
#pragma unroll 1
    for (int j = first; j < seen.end; j += WARP)
        highest = dc_max(highest, w.p[j]);
    highest = warp_max(highest);
    for (int j = first; j < seen.end; j += WARP) {
        w.p[j] = dc_exp(w.p[j] - highest);
        sum += w.p[j];
    }
    sum = warp_sum(sum);
    if (lane_id() == 0) w.part = { highest, sum };
}

DC_INLINE float weigh(const query_workspace &w, const dc_kv &kv, int kv_head, span seen, int d)
{
    float chain = 0.0f;
    for (int j = seen.begin; j < seen.end; j++)
        chain =
            fmaf(w.p[j], dc_load(kv.values, dc_kv_value_at(&kv, w.slots[j], kv_head, d), kv.dtype),
                 chain);
    return chain;
}

/* A block has one query. Launch <<<(rows, heads), THREADS>>>. */
KERNEL(attention_latent, dc_attention_args, THREADS)
{
    __shared__ query_workspace w;
    int dim = a.kv.head_dim, kv_head = (blockIdx.y + a.skew) / a.group;
    size_t query = ((size_t)blockIdx.x * a.n_heads + blockIdx.y) * dim;
    for (int d = threadIdx.x; d < dim; d += THREADS) {
        w.q[d] = a.q[query + d];
        w.totals[d] = 0.0f;
    }
    dc_softmax softmax = dc_attention_start(&a, blockIdx.y);
    span visible = visible_from(a.paging.positions[blockIdx.x], a.window);
    for (int start = visible.begin / a.segment * a.segment; start < visible.end;
         start += a.segment) {
        span seen = span{ visible.begin - start, visible.end - start }.within({ 0, a.segment });
        __syncthreads();
        if (threadIdx.x >= seen.begin && threadIdx.x < seen.end) score(w, a, kv_head, start);
        __syncthreads();
        if (warp_id() == 0) exponentiate(w, seen);
        __syncthreads();
        dc_rescale by = dc_softmax_merge(&softmax, w.part);
        for (int d = threadIdx.x; d < dim; d += THREADS)
            w.totals[d] = dc_rescaled_sum(w.totals[d], weigh(w, a.kv, kv_head, seen, d), by);
    }
    for (int d = threadIdx.x; d < dim; d += THREADS)
        a.out[query + d] = dc_round(w.totals[d] / softmax.sum, dc_attention_dtype(&a));
}
