/* Attention on tensor cores, in the order of ops.h.
 *
 * A block takes 64 neighbouring queries of one KV head, and each of its warps 16. Keys and values
 * pass through shared memory a segment at a time, and one comes while the other is used. The rows
 * of a sequence take their turn together.
 *
 * A key that a query cannot see gets a p of zero. That hides any finite value, but a NaN or an
 * infinity that another row sees would get in. So a block that ends with one does its work again,
 * with a turn for each row, in which hidden values are zeros too. */
#include "kernels/cuda/device/attention.cuh"
#include "kernels/cuda/device/mma.cuh"

constexpr int QUERIES = DC_MMA_QUERIES, KEYS = DC_MAX_MMA_KEY_SEGMENT, PAGES = KEYS / DC_PAGE;
constexpr int DIMS = DC_ATTENTION_DIMS, VALUE_PAGE_SIZE = DC_PAGE * DIMS / CHUNK * CHUNK_SIZE;
static_assert(PAGES == DC_ATTENTION_WARPS && QUERIES == PAGES * SIDE, "a warp fetches one page");

/* One of the two queries that a lane has elements of. */
struct query {
    int row, head; /* the row is -1 if there is none */
    span visible;  /* empty unless it is the row's turn */
    dc_softmax softmax;
};

template <dc_dtype T> struct tile {
    const call<dc_split_attention_args> &split;
    const dc_attention_args &a;
    int first_index, end_index; /* of the queries, as row * group + place in the group */
    int first_d;                /* of the outputs */
    int dim;                    /* head_dim, rounded up to SIDE */
    unsigned shared_values, shared_keys, shared_q;
    query own[2];
    float totals[DIMS / 8][4];

    __device__ __forceinline__ query query_at(int i) const
    {
        int index = first_index + i, head = blockIdx.y * a.group + index % a.group - a.skew;
        if (index >= end_index || head < 0 || head >= a.n_heads) return { -1, 0 };
        return { index / a.group, head };
    }

    __device__ __forceinline__ size_t index_of(query q) const
    {
        return (size_t)q.row * a.n_heads + q.head;
    }

    /* Two threads to a query. It is exact in the dtype already. */
    __device__ __forceinline__ void share_queries() const
    {
        query q = query_at(threadIdx.x / 2);
        const float *from = a.q + index_of(q) * a.kv.head_dim;
        auto *to = (uint2 *)(dynamic_shared + (shared_q - shared_values) +
                             (unsigned)(threadIdx.x / 2 * DC_MMA_QUERY_PITCH(dim)));
#pragma unroll 8
        for (int d = threadIdx.x % 2 * 4; d < dim; d += 8) {
            float4 x =
                q.row >= 0 && d < a.kv.head_dim ? __ldg((const float4 *)(from + d)) : float4{};
            to[d / 4] = { pack<T>(x.x, x.y), pack<T>(x.z, x.w) };
        }
    }

    /* Where the warp's page of the segment lies in `cache`, and which of its keys are `wanted`. */
    __device__ __forceinline__ const uint16_t *
    find_page(span &keys, const void *cache, const int *pages, int start, span wanted) const
    {
        int first = start + warp_id() * DC_PAGE;
        keys = span{ wanted.begin - first, min(wanted.end, start + a.segment) - first }.within(
            { 0, DC_PAGE });
        int page = keys.is_empty() ? 0 : __ldg(pages + first / DC_PAGE);
        return (const uint16_t *)cache + dc_kv_page_at(&a.kv, page, blockIdx.y);
    }

    __device__ __forceinline__ void fetch_keys(const int *pages, int start, span wanted) const
    {
        span keys;
        const uint16_t *from =
            find_page(keys, a.kv.keys, pages, start, wanted) + (size_t)lane_id() * CHUNK;
        unsigned to =
            shared_keys + swizzled<DC_PAGE>(warp_id() * dim + lane_id() / 2, lane_id() % 2);
        int n_left = keys.is_empty() ? 0 : a.kv.head_dim - lane_id() / 2;
#pragma unroll 4
        for (int d = 0; d < dim; d += SIDE)
            copy_async(to + d * 2 * CHUNK_SIZE, from + (size_t)d * DC_PAGE, d < n_left);
        commit_copies();
    }

    __device__ __forceinline__ void fetch_values(const int *pages, int start, span wanted) const
    {
        span keys;
        int chunk = lane_id() % SIDE, d = first_d + chunk * CHUNK;
        const uint16_t *from = find_page(keys, a.kv.values, pages, start, wanted) + d;
#pragma unroll
        for (int i = 0; i < DC_PAGE; i += 2) {
            int key = i + lane_id() / SIDE;
            copy_async(shared_values + warp_id() * VALUE_PAGE_SIZE + swizzled<DIMS>(key, chunk),
                       from + (unsigned)(key * a.kv.head_dim),
                       key >= keys.begin && key < keys.end && d < a.kv.head_dim);
        }
        commit_copies();
    }

    __device__ __forceinline__ void score(float (&scores)[KEYS / 8][4]) const
    {
        unsigned row = lane_id() % SIDE, chunk = lane_id() / SIDE;
        unsigned q_at = shared_q + (warp_id() * SIDE + row) * DC_MMA_QUERY_PITCH(dim) +
                        chunk * CHUNK_SIZE,
                 keys_at = shared_keys + swizzled<DC_PAGE>(row, chunk);
#pragma unroll 4
        for (int d = 0; d < dim; d += SIDE) {
            fragment q = load_fragment(q_at + d / CHUNK * CHUNK_SIZE);
#pragma unroll
            for (size_t page = 0; page < PAGES; page++) {
                fragment keys =
                    load_transposed_fragment(keys_at + (page * dim + d) * 2 * CHUNK_SIZE);
                multiply_add<T>(scores[2 * page], q, keys, 0);
                multiply_add<T>(scores[2 * page + 1], q, keys, 1);
            }
        }
    }

    /* Turns the chains of query `i` into its part of p, and returns their largest score. `seen`
     * counts from the segment's start. */
    __device__ __forceinline__ float exponentiate(fragment (&p)[PAGES],
                                                  const float (&chains)[KEYS / 8][4], size_t i,
                                                  span seen) const
    {
        /* Against a constant, nvcc would use max.f32, which the simulator refuses. */
        float scores[KEYS / 4], highest = dc_from_bits(pinned(dc_bits(-INFINITY)));
        auto each = [&](auto change) {
#pragma unroll
            for (int j = 0; j < KEYS / 4; j++)
                scores[j] = change(j);
        };
        each([&](int j) { return chains[j / 2][2 * i + j % 2] * a.scale; });
        if (a.softcap) each([&](int j) { return dc_softcap(scores[j], a.softcap); });
        if (seen.begin > 0 || seen.end < KEYS)
            each([&](int j) {
                int key = j / 2 * 8 + lane_id() % 4 * 2 + j % 2;
                return key >= seen.begin && key < seen.end ? scores[j] : -INFINITY;
            });
#pragma unroll
        for (float score : scores)
            highest = dc_max(highest, score);
        highest = warp_max<4>(highest);
#pragma unroll
        for (int j = 0; j < KEYS / 4; j += 2)
            p[j / 4].words[j % 4 + i] =
                pack<T>(dc_exp(scores[j] - highest), dc_exp(scores[j + 1] - highest));
        return highest;
    }

    /* Outputs [d, d + SIDE) of the tile's, for this segment alone. */
    __device__ __forceinline__ void weigh(float (&chains)[2][4], const fragment (&p)[PAGES],
                                          int d) const
    {
        unsigned at =
            shared_values + swizzled<DIMS>(lane_id() % SIDE, d / CHUNK + lane_id() / SIDE);
#pragma unroll
        for (int page = 0; page < PAGES; page++) {
            fragment values = load_transposed_fragment(at + page * VALUE_PAGE_SIZE);
            multiply_add<T>(chains[0], p[page], values, 0);
            multiply_add<T>(chains[1], p[page], values, 1);
        }
    }

    /* A block that makes a part has one segment, and keeps it as it is by adding it to -0. */
    __device__ __forceinline__ void add_segment(const float (&scores)[KEYS / 8][4],
                                                const span (&seen)[2])
    {
        fragment p[PAGES];
        const float highest[] = { exponentiate(p, scores, 0, seen[0]),
                                  exponentiate(p, scores, 1, seen[1]) };
        uint32_t one = pack<T>(1.0f, 1.0f);
        float sums[4] = {};
#pragma unroll
        for (const fragment &page : p)
            multiply_add<T>(sums, page, { one, one, one, one }, 0);
        dc_rescale by[2];
#pragma unroll
        for (size_t i = 0; i < 2; i++) {
            dc_softmax segment = { highest[i], sums[2 * i] }, merged = own[i].softmax;
            by[i] = split.parts ? dc_rescale{ -0.0f, 1.0f } : dc_softmax_merge(&merged, segment);
            if (!seen[i].is_empty()) own[i].softmax = split.parts ? segment : merged;
        }
#pragma unroll
        for (int d = 0; d < DIMS; d += 4 * SIDE) {
            if (first_d + d >= dim) continue;
#pragma unroll
            for (int at = d; at < d + 4 * SIDE; at += SIDE) {
                float chains[2][4] = {};
                weigh(chains, p, at);
#pragma unroll
                for (int j = 0; j < 8; j++) {
                    float &total = totals[at / 8 + j / 4][j % 4];
                    if (!seen[j % 4 / 2].is_empty())
                        total = dc_rescaled_sum(total, chains[j / 4][j % 4], by[j % 4 / 2]);
                }
            }
        }
    }

    /* The segments of keys `wanted`, for some rows of one sequence. */
    __device__ __forceinline__ void take_turn(span rows, span wanted)
    {
        const int *pages = a.paging.pages + a.paging.first_page[rows.begin];
        int start = wanted.begin / a.segment * a.segment;
        __syncthreads();
        fetch_keys(pages, start, wanted);
#pragma unroll
        for (query &q : own)
            q.visible = q.row >= rows.begin && q.row < rows.end
                            ? visible_from(a.paging.positions[q.row], a.window)
                            : span{};
        int index = first_index + warp_id() * SIDE;
        bool takes_part = !span{ index, index + SIDE }
                               .within({ rows.begin * a.group, rows.end * a.group })
                               .is_empty();
        for (; start < wanted.end; start += a.segment) {
            float scores[KEYS / 8][4] = {};
            await_copies<0>();
            __syncthreads();
            fetch_values(pages, start, wanted);
            if (takes_part) score(scores);
            await_copies<0>();
            __syncthreads();
            if (start + a.segment < wanted.end) fetch_keys(pages, start + a.segment, wanted);
            auto seen_by = [&](const query &q) {
                return span{ q.visible.begin - start, q.visible.end - start }.within(
                    { 0, a.segment });
            };
            if (takes_part) add_segment(scores, { seen_by(own[0]), seen_by(own[1]) });
        }
    }

    __device__ __forceinline__ void attend(bool row_by_row, span limit)
    {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            own[i] = query_at(warp_id() * SIDE + i * 8 + lane_id() / 4);
            own[i].softmax = dc_attention_start(&a, own[i].head);
        }
#pragma unroll
        for (int i = 0; i < DIMS / 2; i++)
            totals[i / 4][i % 4] = 0.0f;
        int end_row = DC_CEIL_DIV(end_index, a.group);
        for (span rows = { first_index / a.group }; rows.begin < end_row; rows.begin = rows.end) {
            int sequence = a.paging.first_page[rows.begin], lowest = INT32_MAX, highest = 0;
            rows.end = rows.begin;
            do {
                lowest = min(lowest, a.paging.positions[rows.end]);
                highest = max(highest, a.paging.positions[rows.end]);
            } while (++rows.end < end_row && !row_by_row &&
                     a.paging.first_page[rows.end] == sequence);
            take_turn(rows, limit.within({ dc_first_visible_key(lowest, a.window), highest + 1 }));
        }
    }

    __device__ __forceinline__ bool are_all_finite() const
    {
        __shared__ int is_finite[DC_ATTENTION_WARPS];
        int n_others = 0;
#pragma unroll
        for (int i = 0; i < DIMS / 2; i++)
            n_others += !dc_is_finite(totals[i / 4][i % 4]);
        n_others = warp_sum(n_others);
        if (lane_id() == 0) is_finite[warp_id()] = n_others == 0;
        __syncthreads();
        return is_finite[0] && is_finite[1] && is_finite[2] && is_finite[3];
    }

    /* Calls visit(d, total) for the lane's outputs of query `i`. */
    template <typename F> __device__ __forceinline__ void each_total(size_t i, F visit) const
    {
#pragma unroll
        for (int j = 0; j < DIMS / 8; j++) {
            int d = first_d + j * 8 + lane_id() % 4 * 2;
            if (own[i].row < 0 || d >= a.kv.head_dim) continue;
            visit(d, totals[j][2 * i]);
            visit(d + 1, totals[j][2 * i + 1]);
        }
    }

    __device__ __forceinline__ void write_part(size_t i, int part) const
    {
        float *out = part_at(split, index_of(own[i]), part);
        each_total(i, [&](int d, float total) { out[d] = total; });
        if (own[i].row >= 0 && first_d == 0 && lane_id() % 4 == 0)
            store_softmax(out, a.kv.head_dim, own[i].softmax);
    }

    __device__ __forceinline__ void write_outputs(size_t i) const
    {
        row_writer writer(a.out, split.epilogue,
                          own[i].row < 0 ? 0 : index_of(own[i]) * a.kv.head_dim);
        each_total(
            i, [&](int d, float total) { writer.put(d, dc_round(total / own[i].softmax.sum, T)); });
        writer.finish<4>();
    }
};

/* Late rows have the most keys, so their blocks go first. Launch <<<(tiles of rows * group, KV
 * heads, tiles of head_dim), 128, DC_MMA_ATTENTION_SIZE>>>; or, with parts, on (rows, KV heads,
 * n_parts * tiles of head_dim). */
template <dc_dtype T, int WARPS>
DC_INLINE void attention_mma(const call<dc_split_attention_args> &split)
{
    const dc_attention_args &a = split.attention;
    int n_dim_tiles = DC_CEIL_DIV(a.kv.head_dim, DIMS), part = blockIdx.z / n_dim_tiles,
        n_parts = 0;
    tile<T> t = { split, a };
    t.first_index = split.parts ? blockIdx.x * a.group : (gridDim.x - 1 - blockIdx.x) * QUERIES;
    t.end_index = min(t.first_index + (split.parts ? a.group : QUERIES), a.rows * a.group);
    t.first_d = blockIdx.z % n_dim_tiles * DIMS;
    t.dim = DC_ROUND_UP(a.kv.head_dim, SIDE);
    t.shared_values = (unsigned)__cvta_generic_to_shared(dynamic_shared);
    t.shared_keys = t.shared_values + PAGES * VALUE_PAGE_SIZE;
    t.shared_q = t.shared_keys + KEYS * t.dim * sizeof(uint16_t);
    span limit = { 0, INT32_MAX };
    if (split.parts) {
        span visible = visible_from(a.paging.positions[blockIdx.x], a.window);
        n_parts = count_segments(visible, a.segment);
        if (part >= n_parts) return;
        limit.begin = (visible.begin / a.segment + part) * a.segment;
        limit.end = limit.begin + a.segment;
    }
    t.share_queries();
#pragma unroll 1
    for (bool row_by_row = split.parts;; row_by_row = true) {
        t.attend(row_by_row, limit);
        if (row_by_row || t.are_all_finite()) break;
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        if (split.parts)
            t.write_part(i, part);
        else
            t.write_outputs(i);
    }
    if (split.parts) merge_parts<T>(split, heads_of(a, blockIdx.y), n_parts, n_parts * n_dim_tiles);
}

NARROW_KERNELS(attention_mma, call<dc_split_attention_args>, DC_ATTENTION_WARPS *WARP,
               attention_mma, DC_ATTENTION_WARPS)
