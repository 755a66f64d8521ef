/* The KV cache, and paged attention for decoding, in the orders of ops.h. */
#include "kernels/cuda/device/attention.cuh"

constexpr int QUERIES = DC_DECODE_QUERIES, DEPTH = 32; /* loads in flight */
constexpr int LINE_SIZE = 128;

/* One segment, for the few queries of a row that share its keys and values. */
struct workspace {
    float4 q[DC_MAX_HEAD_DIM], p[DC_MAX_KEY_SEGMENT]; /* with a query in each element */
    int pages[DC_MAX_KEY_SEGMENT / DC_PAGE];
};

/* Thread j has key j of the segment. All that the block will read starts on its way to L2. */
template <dc_dtype T>
DC_INLINE void find_pages(workspace &w, const dc_attention_args &a, int kv_head, int start,
                          span seen)
{
    int page_start = threadIdx.x / DC_PAGE * DC_PAGE;
    if (seen.within({ page_start, page_start + DC_PAGE }).is_empty()) return;
    int page = dc_paging_slot(&a.paging, blockIdx.x, start + page_start) / DC_PAGE;
    if (threadIdx.x == page_start) w.pages[threadIdx.x / DC_PAGE] = page;
    size_t first = dc_kv_page_at(&a.kv, page, kv_head) * dc_dtype_size(T);
    for (int at = threadIdx.x % DC_PAGE * LINE_SIZE;
         at < dc_dtype_size(T) * DC_PAGE * a.kv.head_dim; at += DC_PAGE * LINE_SIZE) {
        prefetch((const char *)a.kv.keys + first + at);
        prefetch((const char *)a.kv.values + first + at);
    }
}

template <dc_dtype T> DC_INLINE float4 score(const workspace &w, const dc_kv &kv, int kv_head)
{
    size_t at = dc_kv_page_at(&kv, w.pages[threadIdx.x / DC_PAGE], kv_head) + threadIdx.x % DC_PAGE;
    float4 chains = {};
    auto extend = [&](float4 q, float key) {
        chains = { fmaf(q.x, key, chains.x), fmaf(q.y, key, chains.y), fmaf(q.z, key, chains.z),
                   fmaf(q.w, key, chains.w) };
    };
    int d = 0;
#pragma unroll 1
    for (; d + DEPTH <= kv.head_dim; d += DEPTH, at += (size_t)DEPTH * DC_PAGE) {
        float keys[DEPTH];
#pragma unroll
        for (int i = 0; i < DEPTH; i++)
            keys[i] = dc_load(kv.keys, at + (size_t)i * DC_PAGE, T);
#pragma unroll
        for (int i = 0; i < DEPTH; i++)
            extend(w.q[d + i], keys[i]);
    }
#pragma unroll 4
    for (; d < kv.head_dim; d++, at += DC_PAGE)
        extend(w.q[d], dc_load(kv.keys, at, T));
    return chains;
}

/* A warp turns one query's chains into p. A lane has every 32nd key, as in the sum of p. */
DC_INLINE dc_softmax exponentiate(workspace &w, const dc_attention_args &a, span seen)
{
    auto p = [&](int key) -> float & { return ((float *)&w.p[key])[warp_id()]; };
    int first = seen.begin + ((lane_id() - seen.begin) & (WARP - 1));
    float highest = -INFINITY, sum = 0.0f;
    for (int j = first; j < seen.end; j += WARP) {
        p(j) = dc_attention_score(&a, p(j));
        highest = dc_max(highest, p(j));
    }
    highest = warp_max(highest);
    for (int j = first; j < seen.end; j += WARP) {
        p(j) = dc_exp(p(j) - highest);
        sum += p(j);
    }
    return { highest, warp_sum(sum) };
}

/* Element d of the outputs of two queries. A hidden key has a p of +0, and gets a value of -0 in
 * place of what may be a NaN. Their product changes no sum. */
template <dc_dtype T>
DC_INLINE float2 weigh(const workspace &w, const dc_kv &kv, int kv_head, span seen, int pair, int d)
{
    float2 chains = {};
#pragma unroll 1
    for (int first = seen.begin / DEPTH * DEPTH; first < seen.end; first += DEPTH) {
        float values[DEPTH];
#pragma unroll
        for (int i = 0; i < DEPTH; i += DC_PAGE) {
            int page = w.pages[min(max(first + i, seen.begin), seen.end - 1) / DC_PAGE];
            size_t at = dc_kv_page_at(&kv, page, kv_head) + d;
#pragma unroll
            for (int j = 0; j < DC_PAGE; j++, at += kv.head_dim)
                values[i + j] = dc_load(kv.values, at, T);
        }
        if (first < seen.begin || first + DEPTH > seen.end) {
#pragma unroll
            for (int i = 0; i < DEPTH; i++)
                if (first + i < seen.begin || first + i >= seen.end) values[i] = -0.0f;
        }
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            float2 p = ((const float2 *)&w.p[first + i])[pair];
            chains = { fmaf(p.x, values[i], chains.x), fmaf(p.y, values[i], chains.y) };
        }
    }
    return chains;
}

/* Launch <<<(rows, KV heads * blocks for a group, n_parts), DC_MAX_KEY_SEGMENT>>>. */
template <dc_dtype T, int THREADS>
DC_INLINE void attention(const call<dc_split_attention_args> &split)
{
    __shared__ workspace w;
    const dc_attention_args &a = split.attention;
    int dim = a.kv.head_dim, n_sets = DC_CEIL_DIV(a.group, QUERIES), kv_head = blockIdx.y / n_sets;
    span heads = heads_of(a, kv_head);
    heads.begin += blockIdx.y % n_sets * QUERIES;
    heads.end = min(heads.end, heads.begin + QUERIES);
    if (heads.is_empty()) return;
    int n_queries = heads.end - heads.begin;
    size_t query = (size_t)blockIdx.x * a.n_heads + heads.begin;
    auto q = [&](int i) { return a.q[(query + min(i, n_queries - 1)) * dim + threadIdx.x]; };
    float4 own_q = threadIdx.x < dim ? float4{ q(0), q(1), q(2), q(3) } : float4{};

    span visible = visible_from(a.paging.positions[blockIdx.x], a.window);
    int n_parts = count_segments(visible, a.segment);
    if (blockIdx.z >= n_parts) return;
    int start = (visible.begin / a.segment + blockIdx.z) * a.segment;
    span seen = span{ visible.begin - start, visible.end - start }.within({ 0, a.segment });
    find_pages<T>(w, a, kv_head, start, seen);
    w.q[threadIdx.x] = own_q;
    __syncthreads();
    bool is_seen = threadIdx.x >= seen.begin && threadIdx.x < seen.end;
    w.p[threadIdx.x] = is_seen ? score<T>(w, a.kv, kv_head) : float4{};
    __syncthreads();
    if (warp_id() < n_queries) {
        dc_softmax softmax = exponentiate(w, a, seen);
        if (lane_id() == 0)
            store_softmax(part_at(split, query + warp_id(), blockIdx.z), dim, softmax);
    }
    __syncthreads();
    for (int i = threadIdx.x; i < DC_CEIL_DIV(n_queries, 2) * dim; i += THREADS) {
        int pair = i / dim, d = i % dim;
        float2 outputs = weigh<T>(w, a.kv, kv_head, seen, pair, d);
        part_at(split, query + 2 * (size_t)pair, blockIdx.z)[d] = outputs.x;
        if (2 * pair + 1 < n_queries)
            part_at(split, query + 2 * (size_t)pair + 1, blockIdx.z)[d] = outputs.y;
    }
    merge_parts<T>(split, heads, n_parts, n_parts);
}

static_assert(DC_MAX_HEAD_DIM == DC_MAX_KEY_SEGMENT, "a thread has a key, and an element of q");
TYPED_KERNELS(attention, call<dc_split_attention_args>, DC_MAX_KEY_SEGMENT, attention,
              DC_MAX_KEY_SEGMENT)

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
