/* attention.cuh: what the attention kernels share. A query is one head of one row. */
#ifndef DC_ATTENTION_CUH
#define DC_ATTENTION_CUH

#include "kernels/cuda/device/epilogue.cuh"

/* Keys [begin, end). */
struct span {
    int begin, end;

    __device__ __forceinline__ bool is_empty() const
    {
        return begin >= end;
    }

    __device__ __forceinline__ span within(span other) const
    {
        return { max(begin, other.begin), min(end, other.end) };
    }

    __device__ __forceinline__ span of_lane(int lane) const
    {
        return { __shfl_sync(ALL_LANES, begin, lane), __shfl_sync(ALL_LANES, end, lane) };
    }
};

DC_INLINE span visible_from(int position, int window)
{
    return { dc_first_visible_key(position, window), position + 1 };
}

DC_INLINE int count_segments(span keys, int segment)
{
    return (keys.end - 1) / segment - keys.begin / segment + 1;
}

DC_INLINE float *part_at(const dc_split_attention_args &a, size_t query, int part)
{
    return a.parts + (query * a.n_parts + part) * (a.attention.kv.head_dim + 2);
}

DC_INLINE void store_softmax(float *part, int head_dim, dc_softmax softmax)
{
    part[head_dim] = softmax.max;
    part[head_dim + 1] = softmax.sum;
}

/* One warp merges a query's parts for DC_ATTENTION_DIMS of its outputs. The loads go past L1, which
 * may be stale. */
template <dc_dtype T>
DC_INLINE void merge_query(const call<dc_split_attention_args> &split, int row, int head,
                           int first_d, int n_parts)
{
    constexpr int EACH = DC_ATTENTION_DIMS / WARP, DEPTH = 8;
    const dc_attention_args &a = split.attention;
    int dim = a.kv.head_dim, d = first_d + lane_id();
    size_t query = (size_t)row * a.n_heads + head;
    dc_softmax softmax = dc_attention_start(&a, head);
    float totals[EACH] = {};
    row_writer writer(a.out, split.epilogue, query * dim);
    row_writer::word keys[EACH];
#pragma unroll
    for (int j = 0; j < EACH; j++)
        keys[j] = writer.key_at(min(d + j * WARP, dim - 1));
#pragma unroll 1
    for (int first = 0; first < n_parts; first += DEPTH) {
        dc_softmax segments[DEPTH];
        float outputs[DEPTH][EACH];
#pragma unroll
        for (int i = 0; i < DEPTH && first + i < n_parts; i++) {
            const float *part = part_at(split, query, first + i);
            segments[i] = { __ldcg(part + dim), __ldcg(part + dim + 1) };
#pragma unroll
            for (int j = 0; j < EACH; j++)
                outputs[i][j] = __ldcg(part + min(d + j * WARP, dim - 1));
        }
#pragma unroll
        for (int i = 0; i < DEPTH && first + i < n_parts; i++) {
            dc_rescale by = dc_softmax_merge(&softmax, segments[i]);
#pragma unroll
            for (int j = 0; j < EACH; j++)
                totals[j] = dc_rescaled_sum(totals[j], outputs[i][j], by);
        }
    }
#pragma unroll
    for (int j = 0; j < EACH; j++)
        if (d + j * WARP < dim)
            writer.put(d + j * WARP, dc_round(totals[j] / softmax.sum, T), keys[j]);
    writer.finish<WARP>();
}

/* All threads of `n_blocks` call this, once they have stored the parts of these heads of a row. */
template <dc_dtype T>
DC_INLINE void merge_parts(const call<dc_split_attention_args> &split, span heads, int n_parts,
                           int n_blocks)
{
    if (!is_last_to_arrive(split.arrivals + (size_t)blockIdx.x * gridDim.y + blockIdx.y, n_blocks))
        return;
    for (int head = heads.begin + warp_id(); head < heads.end; head += blockDim.x / WARP)
        for (int d = 0; d < split.attention.kv.head_dim; d += DC_ATTENTION_DIMS)
            merge_query<T>(split, blockIdx.x, head, d, n_parts);
}

/* Those that this rank has. */
DC_INLINE span heads_of(const dc_attention_args &a, int kv_head)
{
    int first = kv_head * a.group - a.skew;
    return span{ first, first + a.group }.within({ 0, a.n_heads });
}

#endif
