/* Attention by tiles, in the order of ops.h, for steps in which a sequence has many rows.
 *
 * A query is one head of one row. A block takes 32 neighbouring queries of one KV head, and brings
 * each key and value into shared memory once for them all. Each warp computes 8 of the queries. In
 * every warp, lane l keeps the books of query l: its place, its visible keys and its softmax.
 *
 * A key that a query cannot see is skipped, and not weighed by zero, since its value may be a NaN.
 */
#include "kernels/cuda/device/attention.cuh"

constexpr int QUERIES = DC_ATTENTION_QUERIES, WARPS = DC_ATTENTION_WARPS, EACH = QUERIES / WARPS;
constexpr int QUAD = 4, KEYS = WARP * QUAD; /* that are scored together */
constexpr int SLAB = DC_PAGE;               /* dimensions of those keys, or else values */
static_assert(QUERIES == WARP && DC_ATTENTION_DIMS == WARP * QUAD && SLAB == WARPS * QUAD);

struct workspace {
    float4 p[QUERIES][DC_MAX_KEY_SEGMENT / QUAD]; /* scores at first */
    float4 slab[SLAB][WARP];
    float4 q[SLAB][QUERIES / QUAD];
};

template <int LANES> DC_INLINE int least(int x)
{
#pragma unroll
    for (int s = LANES / 2; s > 0; s /= 2)
        x = min(x, __shfl_xor_sync(ALL_LANES, x, s));
    return x;
}

/* Of each LANES neighbours that see any key: from the first to the last that one sees, and the keys
 * that all see. */
template <int LANES> DC_INLINE span hull(span own)
{
    return { least<LANES>(own.is_empty() ? INT32_MAX : own.begin),
             -least<LANES>(own.is_empty() ? 0 : -own.end) };
}

template <int LANES> DC_INLINE span overlap(span own)
{
    return { -least<LANES>(own.is_empty() ? 0 : -own.begin),
             least<LANES>(own.is_empty() ? INT32_MAX : own.end) };
}

/* Elements [at, at + 4). dc_kv_bytes leaves room for those past the end. */
template <dc_dtype T> DC_INLINE float4 load_quad(const void *array, size_t at, bool is_aligned)
{
    if (!is_aligned)
        return { dc_load(array, at, T), dc_load(array, at + 1, T), dc_load(array, at + 2, T),
                 dc_load(array, at + 3, T) };
    if (T == DC_FP32) return __ldg((const float4 *)((const float *)array + at));
    uint2 words = __ldg((const uint2 *)((const uint16_t *)array + at));
    auto widen = [](uint16_t bits) {
        return T == DC_BF16 ? dc_from_bf16(bits) : dc_from_fp16(bits);
    };
    return { widen(words.x), widen(words.x >> 16), widen(words.y), widen(words.y >> 16) };
}

DC_INLINE float element(float4 quad, int i)
{
    return i == 0 ? quad.x : i == 1 ? quad.y : i == 2 ? quad.z : quad.w;
}

template <dc_dtype T> struct tile {
    const call<dc_attention_args> &a;
    workspace &shared;
    int query;        /* the lane's, as row * n_heads + head; or -1 */
    const int *pages; /* of the sequence in hand */
    int start;        /* of the segment in hand */
    span own, of_warp,
        of_block; /* the keys in it that the lane's, the warp's and all queries see */
    dc_softmax softmax;
    float totals[EACH][QUAD];

    static __device__ __forceinline__ int first_query()
    {
        return warp_id() * EACH;
    }

    static __device__ __forceinline__ int first_dim()
    {
        return blockIdx.z * DC_ATTENTION_DIMS + lane_id() * QUAD;
    }

    /* Dimensions [first_d, first_d + SLAB) of the queries, and of KEYS keys. */
    __device__ __forceinline__ void share_keys(int first_key, int first_d)
    {
        int key = first_key + lane_id() * QUAD;
        bool is_seen = !of_block.within({ key, key + QUAD }).is_empty();
        size_t at = is_seen ? dc_kv_page_at(&a.kv, pages[key / DC_PAGE], blockIdx.y) : 0;
        float4 keys[QUAD];
        float q[QUAD];
#pragma unroll
        for (int i = 0; i < QUAD; i++) {
            int d = first_d + warp_id() * QUAD + i;
            bool exists = d < a.kv.head_dim;
            keys[i] = exists && is_seen
                          ? load_quad<T>(a.kv.keys, at + (d * DC_PAGE + key % DC_PAGE), true)
                          : float4{};
            q[i] = exists && query >= 0 ? __ldg(a.q + (size_t)query * a.kv.head_dim + d) : 0.0f;
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < QUAD; i++) {
            shared.slab[warp_id() * QUAD + i][lane_id()] = keys[i];
            ((float *)shared.q[warp_id() * QUAD + i])[lane_id()] = q[i];
        }
        __syncthreads();
    }

    /* A lane scores every 32nd key, which makes it a lane of the softmax's sum too. */
    __device__ __forceinline__ void score(int first_key)
    {
        float chains[EACH][QUAD] = {};
        for (int first_d = 0; first_d < a.kv.head_dim; first_d += SLAB) {
            share_keys(first_key, first_d);
            int n = of_warp.is_empty() ? 0 : min(a.kv.head_dim - first_d, SLAB);
#pragma unroll 4
            for (int d = 0; d < n; d++) {
                const float4 q[] = { shared.q[d][first_query() / QUAD],
                                     shared.q[d][first_query() / QUAD + 1] };
#pragma unroll
                for (int j = 0; j < QUAD; j++) {
                    float key = ((const float *)shared.slab[d])[j * WARP + lane_id()];
#pragma unroll
                    for (int i = 0; i < EACH; i++)
                        chains[i][j] = fmaf(element(q[i / QUAD], i % QUAD), key, chains[i][j]);
                }
            }
        }
#pragma unroll
        for (int i = 0; i < EACH; i++) {
#pragma unroll
            for (int j = 0; j < QUAD; j++)
                ((float *)shared.p[first_query() + i])[first_key - start + j * WARP + lane_id()] =
                    chains[i][j];
        }
    }

    /* Turns the warp's scores into p. The lane of each of its queries gets that one's softmax. */
    __device__ __forceinline__ dc_softmax exponentiate()
    {
        dc_softmax segment = {};
#pragma unroll 1
        for (int i = first_query(); i < first_query() + EACH; i++) {
            span seen = own.of_lane(i);
            if (seen.is_empty()) continue;
            float *p = (float *)shared.p[i], highest = -INFINITY, sum = 0.0f;
            int begin = seen.begin - start, end = seen.end - start,
                first = begin + ((lane_id() - begin) & (WARP - 1));
#pragma unroll 1
            for (int j = first; j < end; j += WARP) {
                p[j] = dc_attention_score(&a, p[j]);
                highest = dc_max(highest, p[j]);
            }
            highest = warp_max(highest);
#pragma unroll 1
            for (int j = first; j < end; j += WARP) {
                p[j] = dc_exp(p[j] - highest);
                sum += p[j];
            }
            sum = warp_sum(sum);
            if (lane_id() == i) segment = { highest, sum };
        }
        return segment;
    }

    /* The page that starts at `first_key`. */
    __device__ __forceinline__ void share_values(int first_key)
    {
        size_t at = dc_kv_page_at(&a.kv, pages[first_key / DC_PAGE], blockIdx.y) + first_dim();
        bool exists = first_dim() < a.kv.head_dim, is_aligned = a.kv.head_dim % QUAD == 0;
        float4 values[QUAD];
#pragma unroll
        for (int i = 0; exists && i < QUAD; i++)
            values[i] = load_quad<T>(
                a.kv.values, at + (size_t)(warp_id() * QUAD + i) * a.kv.head_dim, is_aligned);
        __syncthreads();
#pragma unroll
        for (int i = 0; exists && i < QUAD; i++)
            shared.slab[warp_id() * QUAD + i][lane_id()] = values[i];
        __syncthreads();
    }

    /* Four keys from `key` on. A lane has four dimensions of each of the warp's outputs. */
    template <typename F>
    __device__ __forceinline__ void weigh(float (&chains)[EACH][QUAD], int key, F sees) const
    {
        float4 values[QUAD];
#pragma unroll
        for (int k = 0; k < QUAD; k++)
            values[k] = shared.slab[key % DC_PAGE + k][lane_id()];
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            float4 p = shared.p[first_query() + i][(key - start) / QUAD];
#pragma unroll
            for (int k = 0; k < QUAD; k++) {
                if (!sees(i, key + k)) continue;
#pragma unroll
                for (int j = 0; j < QUAD; j++)
                    chains[i][j] = fmaf(element(p, k), element(values[k], j), chains[i][j]);
            }
        }
    }

    __device__ __forceinline__ void attend_segment(span visible)
    {
        own = visible.within({ start, start + a.segment });
        of_block = hull<WARP>(own);
        if (of_block.is_empty()) return;
        of_warp = hull<EACH>(own).of_lane(first_query());
        for (int key = start + (of_block.begin - start) / KEYS * KEYS; key < of_block.end;
             key += KEYS)
            score(key);
        dc_softmax segment = exponentiate();

        span common = overlap<EACH>(own).of_lane(first_query()), seen[EACH];
#pragma unroll
        for (int i = 0; i < EACH; i++)
            seen[i] = own.of_lane(first_query() + i);
        float chains[EACH][QUAD] = {};
        for (int page = of_block.begin / DC_PAGE * DC_PAGE; page < of_block.end; page += DC_PAGE) {
            share_values(page);
            span keys = of_warp.within({ page, page + DC_PAGE });
            if (keys.is_empty() || first_dim() >= a.kv.head_dim) continue;
#pragma unroll 1
            for (int key = keys.begin & ~(QUAD - 1); key < keys.end; key += QUAD) {
                if (key >= common.begin && key + QUAD <= common.end)
                    weigh(chains, key, [](int, int) { return true; });
                else
                    weigh(chains, key,
                          [&](int i, int k) { return k >= seen[i].begin && k < seen[i].end; });
            }
        }
        __syncwarp(); /* write() replaces p */

        dc_rescale own_by = {};
        if (!own.is_empty()) own_by = dc_softmax_merge(&softmax, segment);
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            dc_rescale by = { __shfl_sync(ALL_LANES, own_by.before, first_query() + i),
                              __shfl_sync(ALL_LANES, own_by.segment, first_query() + i) };
#pragma unroll
            for (int j = 0; j < QUAD && !seen[i].is_empty(); j++)
                totals[i][j] = dc_rescaled_sum(totals[i][j], chains[i][j], by);
        }
    }

    /* The totals pass through shared memory, so that one loop serves all the warp's queries. */
    __device__ __forceinline__ void write()
    {
#pragma unroll
        for (int i = 0; i < EACH; i++)
            shared.p[first_query() + i][lane_id()] = { totals[i][0], totals[i][1], totals[i][2],
                                                       totals[i][3] };
        __syncwarp();
        int first_d = blockIdx.z * DC_ATTENTION_DIMS,
            n = min(a.kv.head_dim - first_d, DC_ATTENTION_DIMS);
#pragma unroll 1
        for (int i = first_query(); i < first_query() + EACH; i++) {
            int at = __shfl_sync(ALL_LANES, query, i);
            float sum = __shfl_sync(ALL_LANES, softmax.sum, i);
            if (at < 0) continue;
            row_writer writer(a.out, a.epilogue, (size_t)at * a.kv.head_dim + first_d);
#pragma unroll 1
            for (int d = lane_id(); d < n; d += WARP)
                writer.put(d, dc_round(((const float *)shared.p[i])[d] / sum, T));
            writer.finish<WARP>();
        }
    }
};

/* Late rows have the most keys, so their blocks go first. A tile's sequences take turns.
 * Launch <<<(tiles of rows * group, KV heads, tiles of head_dim), N_WARPS * 32>>>. */
template <dc_dtype T, int N_WARPS> DC_INLINE void attention_tiled(const call<dc_attention_args> &a)
{
    static_assert(N_WARPS == WARPS);
    __shared__ workspace shared;
    int index = (gridDim.x - 1 - blockIdx.x) * QUERIES + lane_id();
    int row = index / a.group, head = blockIdx.y * a.group + index % a.group - a.skew;
    bool exists = row < a.rows && head >= 0 && head < a.n_heads;
    int position = exists ? a.paging.positions[row] : 0,
        first_page = exists ? a.paging.first_page[row] : INT32_MAX;
    tile<T> t = { a, shared, exists ? row * a.n_heads + head : -1 };
    t.softmax = dc_attention_start(&a, exists ? head : 0);
    for (int sequence; (sequence = least<WARP>(first_page)) < INT32_MAX;) {
        span visible = {};
        if (first_page == sequence) {
            visible = { dc_first_visible_key(position, a.window), position + 1 };
            first_page = INT32_MAX;
        }
        span all = hull<WARP>(visible);
        t.pages = a.paging.pages + sequence;
        for (t.start = all.begin / a.segment * a.segment; t.start < all.end; t.start += a.segment)
            t.attend_segment(visible);
    }
    t.write();
}

TYPED_KERNELS(attention_tiled, call<dc_attention_args>, WARPS *WARP, attention_tiled, WARPS)
