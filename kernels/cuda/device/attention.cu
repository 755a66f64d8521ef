/* The KV cache, and paged attention for decoding, in the orders of ops.h. */
#include "kernels/cuda/device/epilogue.cuh"

/* What one warp makes of one segment. */
struct segment_state {
    float p[DC_MAX_KEY_SEGMENT];
    float output[DC_MAX_HEAD_DIM];
    dc_softmax softmax;
};

/* Keys [begin, end) of the segment at `start`. A lane scores every 32nd key, which makes it a lane
 * of the softmax's sum too; then it weighs the values for every 32nd element. */
template <dc_dtype T>
DC_INLINE void attend_segment(segment_state &s, const dc_attention_args &a, const float *q,
                              int start, int begin, int end)
{
    const dc_kv &kv = a.kv;
    int row = blockIdx.x, kv_head = (blockIdx.y + a.skew) / a.group;
    int first = start + lane_id() + (DC_MAX(begin - start - lane_id(), 0) + WARP - 1) / WARP * WARP;
    float max = -INFINITY, sum = 0.0f;
    for (int j = first; j < end; j += WARP) {
        size_t at = dc_kv_key_at(&kv, dc_paging_slot(&a.paging, row, j), kv_head, 0);
        float chain = 0.0f;
#pragma unroll 8
        for (int d = 0; d < kv.head_dim; d++, at += DC_PAGE)
            chain = fmaf(q[d], dc_load(kv.keys, at, T), chain);
        s.p[j - start] = chain * a.scale;
        max = dc_max(max, chain * a.scale);
    }
    max = warp_max(max);
    for (int j = first; j < end; j += WARP) {
        s.p[j - start] = dc_exp(s.p[j - start] - max);
        sum += s.p[j - start];
    }
    sum = warp_sum(sum);
    if (lane_id() == 0) s.softmax = { max, sum };
    __syncwarp();

    for (int d = lane_id(); d < kv.head_dim; d += WARP) {
        float chain = 0.0f;
        for (int j = begin; j < end;) {
            size_t at = dc_kv_value_at(&kv, dc_paging_slot(&a.paging, row, j), kv_head, d);
#pragma unroll 4
            for (int page_end = min((j | (DC_PAGE - 1)) + 1, end); j < page_end;
                 j++, at += kv.head_dim)
                chain = fmaf(s.p[j - start], dc_load(kv.values, at, T), chain);
        }
        s.output[d] = chain;
    }
}

/* A block is one query. Its warps take a segment each, side by side, and then all threads merge
 * those in ascending order, so the number of warps changes no bit.
 * Launch <<<(rows, heads), WARPS * 32>>>. */
template <dc_dtype T, int WARPS> DC_INLINE void attention(const call<dc_attention_args> &a)
{
    constexpr int THREADS = WARPS * WARP, EACH = DC_MAX_HEAD_DIM / THREADS;
    __shared__ float q[DC_MAX_HEAD_DIM];
    __shared__ segment_state segments[WARPS];
    int head_dim = a.kv.head_dim, n_keys = a.paging.positions[blockIdx.x] + 1;
    int first_key = dc_first_visible_key(n_keys - 1, a.window);
    size_t query = ((size_t)blockIdx.x * a.n_heads + blockIdx.y) * head_dim;
    for (int d = threadIdx.x; d < head_dim; d += THREADS)
        q[d] = a.q[query + d];

    float totals[EACH] = {};
    dc_softmax softmax = { -INFINITY, 0.0f };
    for (int round = first_key / a.segment * a.segment; round < n_keys;
         round += WARPS * a.segment) {
        __syncthreads();
        int start = round + warp_id() * a.segment;
        if (start < n_keys)
            attend_segment<T>(segments[warp_id()], a, q, start, max(start, first_key),
                              min(start + a.segment, n_keys));
        __syncthreads();
        for (int w = 0; threadIdx.x < head_dim && w < WARPS && round + w * a.segment < n_keys;
             w++) {
            dc_rescale by = dc_softmax_merge(&softmax, segments[w].softmax);
#pragma unroll
            for (int i = 0; i < EACH; i++) {
                int d = i * THREADS + threadIdx.x;
                if (d < head_dim) totals[i] = dc_rescaled_sum(totals[i], segments[w].output[d], by);
            }
        }
    }
    if (warp_id() * WARP >= head_dim) return;
    row_writer writer(a.out, a.epilogue, query);
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        int d = i * THREADS + threadIdx.x;
        if (d < head_dim) writer.put(d, dc_round(totals[i] / softmax.sum, T));
    }
    writer.finish<WARP>();
}

TYPED_KERNELS(attention, call<dc_attention_args>, DC_ATTENTION_WARPS *WARP, attention,
              DC_ATTENTION_WARPS)

KERNEL(kv_write, dc_kv_write_args, DC_FLAT_THREADS)
{
    size_t i = flat_index();
    int width = a.kv.n_heads * a.kv.head_dim, column = i % width;
    if (i / width >= a.rows) return;
    int slot = a.slots[i / width], head = column / a.kv.head_dim, d = column % a.kv.head_dim;
    dc_store(a.kv.keys, dc_kv_key_at(&a.kv, slot, head, d), a.k[i], a.kv.dtype);
    dc_store(a.kv.values, dc_kv_value_at(&a.kv, slot, head, d), a.v[i], a.kv.dtype);
}

KERNEL(kv_read, call<dc_kv_read_args>, DC_FLAT_THREADS)
{
    int width = a.kv.n_heads * a.kv.head_dim;
    write_elements(a, (size_t)a.rows * 2 * width, [&](size_t i) {
        int part = i / width, row = part / 2, column = i % width;
        int slot = dc_paging_slot(&a.paging, row, a.paging.positions[row]);
        int head = column / a.kv.head_dim, d = column % a.kv.head_dim;
        size_t at =
            part % 2 ? dc_kv_value_at(&a.kv, slot, head, d) : dc_kv_key_at(&a.kv, slot, head, d);
        return dc_round(dc_load(part % 2 ? a.kv.values : a.kv.keys, at, a.kv.dtype), DC_FP32);
    });
}
