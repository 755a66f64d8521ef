/* Attention and the KV cache. A page holds its keys element by element, so a vector of scores is
 * sixteen keys and a vector of outputs is sixteen elements. Query heads that share a KV head go
 * through it together. Lanes outside the visible keys are computed and then dropped. */
#include "kernels/cpu/simd/simd.h"

#include <string.h>

enum {
    MAX_QUERIES = VEC_REGISTERS == 32 ? 4 : 3,
    N_VECTORS = VEC_REGISTERS == 32 ? 4 : 2, /* of chains in flight for each query */
    ROW = DC_MAX_KEY_SEGMENT + N_VECTORS * VEC,
};

_Static_assert((int)DC_MAX_HEAD_DIM <= (int)DC_MAX_KEY_SEGMENT, "a ROW holds scores or outputs");

/* For i in [0, n): sums[q][vector v] += factors[q][i] * (the vector at sources[v] + i * stride). */
typedef struct {
    float *sums; /* [query][ROW] */
    const float *factors;
    size_t factor_stride;
    const void *cache;
    size_t sources[N_VECTORS], stride;
    int n;
    dc_tensor_cores tensor_cores; /* whose blocks begin `lead` terms before the first */
    int lead;
    int n_vectors; /* the others are not wanted */
} products;

DC_INLINE void accumulate_as(const products *in, int n_queries, dc_dtype dtype)
{
    vec sums[MAX_QUERIES][N_VECTORS];
    UNROLL
    for (int q = 0; q < n_queries; q++) {
        UNROLL
        for (int v = 0; v < N_VECTORS; v++)
            sums[q][v] = vec_load(&in->sums[q * ROW + v * VEC]);
    }
    for (int i = 0; i < in->n; i++) {
        UNROLL
        for (int v = 0; v < N_VECTORS; v++) {
            vec x = vec_load_as(in->cache, in->sources[v] + i * in->stride, dtype);
            UNROLL
            for (int q = 0; q < n_queries; q++)
                sums[q][v] =
                    vec_fma(vec_splat(in->factors[q * in->factor_stride + i]), x, sums[q][v]);
        }
    }
    UNROLL
    for (int q = 0; q < n_queries; q++) {
        UNROLL
        for (int v = 0; v < N_VECTORS; v++)
            vec_store(&in->sums[q * ROW + v * VEC], sums[q][v]);
    }
}

DC_INLINE void accumulate_queries(const products *in, int n_queries, dc_dtype dtype)
{
    if (n_queries == MAX_QUERIES)
        accumulate_as(in, MAX_QUERIES, dtype);
    else if (n_queries == 1)
        accumulate_as(in, 1, dtype);
    else if (n_queries == 2)
        accumulate_as(in, 2, dtype);
    else
        accumulate_as(in, 3, dtype);
}

static void accumulate_by_mma(const products *in, int n_queries, dc_dtype dtype)
{
    for (int first = -in->lead; first < in->n; first += DC_PANEL) {
        int begin = DC_MAX(first, 0), end = DC_MIN(first + DC_PANEL, in->n);
        for (int v = 0; v < DC_MIN(in->n_vectors, N_VECTORS); v++) {
            float x[DC_PANEL] = { 0 }, w[DC_PANEL][VEC] = { 0 };
            for (int i = begin; i < end; i++)
                vec_store(w[i - first],
                          vec_load_as(in->cache, in->sources[v] + i * in->stride, dtype));
            for (int q = 0; q < n_queries; q++) {
                memcpy(&x[begin - first], &in->factors[q * in->factor_stride + begin],
                       (end - begin) * sizeof *x);
                SIMD(mma_step)(&in->sums[q * ROW + v * VEC], x, w, dtype, in->tensor_cores);
            }
        }
    }
}

static void accumulate(const products *in, int n_queries, dc_dtype dtype)
{
    if (in->tensor_cores) {
        accumulate_by_mma(in, n_queries, dtype);
        return;
    }
    switch (dtype) {
    case DC_FP32: accumulate_queries(in, n_queries, DC_FP32); break;
    case DC_FP16: accumulate_queries(in, n_queries, DC_FP16); break;
    case DC_BF16: accumulate_queries(in, n_queries, DC_BF16); break;
    }
}

/* Some query heads of one row, and the keys [begin, end) of the segment that starts at `start`. */
typedef struct {
    const dc_attention_args *args;
    const float *q;
    const int *pages;
    int n_queries, kv_head;
    int start, begin, end;
    _Alignas(64) float scores[MAX_QUERIES][ROW];
    _Alignas(64) float outputs[MAX_QUERIES][ROW];
} segment;

static void score_keys(segment *s)
{
    const dc_kv *kv = &s->args->kv;
    int last_page = (s->end - 1) / DC_PAGE;
    products in = { .factors = s->q,
                    .factor_stride = kv->head_dim,
                    .cache = kv->keys,
                    .stride = DC_PAGE,
                    .n = kv->head_dim,
                    .tensor_cores = s->args->tensor_cores };
    for (int page = s->begin / DC_PAGE; page <= last_page; page += N_VECTORS) {
        in.sums = &s->scores[0][page * DC_PAGE - s->start];
        in.n_vectors = last_page + 1 - page;
        for (int v = 0; v < N_VECTORS; v++) {
            in.sources[v] = dc_kv_page_at(kv, s->pages[DC_MIN(page + v, last_page)], s->kv_head);
            for (int q = 0; q < s->n_queries; q++)
                vec_store(&in.sums[q * ROW + v * VEC], vec_splat(0.0f));
        }
        accumulate(&in, s->n_queries, kv->dtype);
    }
}

/* Turns scores [begin, end) into p. Hidden keys get 0, which leaves their lanes unchanged. */
static dc_softmax exponentiate(float *scores, int begin, int end, const dc_attention_args *a)
{
    int first = begin / DC_WARP_LANES * DC_WARP_LANES, last = DC_ROUND_UP(end, DC_WARP_LANES);
    float scale = a->scale, cap = a->softcap;
    for (int j = first; j < last; j++)
        scores[j] = j >= begin && j < end ? scores[j] * scale : -INFINITY;
    for (int j = begin; cap && j < end; j++)
        scores[j] = dc_softcap(scores[j], cap);
    float max = max_of(scores + first, last - first), lanes[DC_WARP_LANES] = { 0 };
    for (int j = first; j < last; j++)
        scores[j] = dc_exp(scores[j] - max);
    if (a->tensor_cores) {
        round_all(scores + first, last - first, a->kv.dtype);
        return (dc_softmax){ max, dc_mma_sum(scores + first, end - first, a->kv.dtype,
                                             a->tensor_cores) };
    }
    for (int j = first; j < last; j += DC_WARP_LANES)
        for (int l = 0; l < DC_WARP_LANES; l++)
            lanes[l] += scores[j + l];
    return (dc_softmax){ max, dc_fold_lanes(lanes, DC_WARP_LANES) };
}

/* Elements [first, first + n) of the outputs. */
static void weigh_values(segment *s, int first, int n)
{
    const dc_kv *kv = &s->args->kv;
    int last_vector = (n - 1) / VEC * VEC;
    products in = { .factor_stride = ROW,
                    .cache = kv->values,
                    .stride = kv->head_dim,
                    .tensor_cores = s->args->tensor_cores };
    for (int q = 0; q < s->n_queries; q++)
        for (int d = 0; d < DC_ROUND_UP(n, N_VECTORS * VEC); d += VEC)
            vec_store(&s->outputs[q][d], vec_splat(0.0f));
    for (int key = s->begin; key < s->end; key += in.n) {
        int slot = s->pages[key / DC_PAGE] * DC_PAGE + key % DC_PAGE;
        in.n = DC_MIN(DC_PAGE - key % DC_PAGE, s->end - key);
        in.lead = key % DC_PAGE;
        in.factors = &s->scores[0][key - s->start];
        for (int d = 0; d < n; d += N_VECTORS * VEC) {
            in.sums = &s->outputs[0][d];
            in.n_vectors = DC_CEIL_DIV(n - d, VEC);
            for (int v = 0; v < N_VECTORS; v++)
                in.sources[v] =
                    dc_kv_value_at(kv, slot, s->kv_head, first + DC_MIN(d + v * VEC, last_vector));
            accumulate(&in, s->n_queries, kv->dtype);
        }
    }
}

/* A latent head is wider than a ROW, so it goes in pieces. */
static void merge_segment(segment *s, float *out, const dc_rescale *by)
{
    int head_dim = s->args->kv.head_dim;
    for (int first = 0; first < head_dim; first += DC_MAX_HEAD_DIM) {
        int n = DC_MIN(DC_MAX_HEAD_DIM, head_dim - first);
        weigh_values(s, first, n);
        for (int q = 0; q < s->n_queries; q++) {
            float *own = out + (size_t)q * head_dim + first;
            dc_rescale factors = by[q];
            for (int d = 0; d < n; d++)
                own[d] = dc_rescaled_sum(own[d], s->outputs[q][d], factors);
        }
    }
}

static void attend(segment *s, float *out, int first_head, int position)
{
    const dc_attention_args *a = s->args;
    size_t head_dim = a->kv.head_dim;
    dc_softmax totals[MAX_QUERIES];
    dc_rescale by[MAX_QUERIES] = { 0 };
    for (int q = 0; q < MAX_QUERIES; q++)
        totals[q] = dc_attention_start(a, first_head + DC_MIN(q, s->n_queries - 1));
    memset(out, 0, s->n_queries * head_dim * sizeof *out);
    for (s->begin = dc_first_visible_key(position, a->window); s->begin <= position;
         s->begin = s->end) {
        s->start = s->begin / a->segment * a->segment;
        s->end = DC_MIN(s->start + a->segment, position + 1);
        score_keys(s);
        for (int q = 0; q < s->n_queries; q++)
            by[q] = dc_softmax_merge(
                &totals[q], exponentiate(s->scores[q], s->begin - s->start, s->end - s->start, a));
        merge_segment(s, out, by);
    }
    for (int q = 0; q < s->n_queries; q++)
        for (size_t d = 0; d < head_dim; d++)
            out[q * head_dim + d] /= totals[q].sum;
    round_all(out, s->n_queries * head_dim, dc_attention_dtype(a));
}

/* Item i is KV head i / rows of one row. Later rows see more keys, so they go first. */
static void attend_items(const void *context, size_t begin, size_t end)
{
    const dc_attention_args *a = context;
    segment s = { .args = a };
    for (size_t i = begin; i < end; i++) {
        size_t row = a->rows - 1 - i % a->rows;
        s.kv_head = (int)(i / a->rows);
        s.pages = a->paging.pages + a->paging.first_page[row];
        int head = DC_MAX(s.kv_head * a->group - a->skew, 0);
        int end_head = DC_MIN((s.kv_head + 1) * a->group - a->skew, a->n_heads);
        for (; head < end_head; head += s.n_queries) {
            size_t at = (row * a->n_heads + head) * a->kv.head_dim;
            s.n_queries = DC_MIN(MAX_QUERIES, end_head - head);
            s.q = a->q + at;
            attend(&s, a->out + at, head, a->paging.positions[row]);
        }
    }
}

void SIMD(attention)(dc_device *device, const dc_attention_args *a)
{
    if (a->rows == 0) return;
    size_t typical_keys = (size_t)a->paging.positions[a->rows / 2] + DC_PAGE;
    DC_CPU_DEFER(device, attend_items, a, (size_t)a->rows * a->kv.n_heads,
                 typical_keys * a->group * a->kv.head_dim);
}

DC_INLINE void write_head_as(const dc_kv_write_args *a, int head, dc_dtype dtype)
{
    const dc_kv kv = a->kv;
    for (size_t r = 0; r < (size_t)a->rows; r++) {
        size_t from = (r * kv.n_heads + head) * kv.head_dim;
        size_t key = dc_kv_key_at(&kv, a->slots[r], head, 0);
        size_t value = dc_kv_value_at(&kv, a->slots[r], head, 0);
        for (size_t d = 0; d < (size_t)kv.head_dim; d++)
            dc_store(kv.keys, key + d * DC_PAGE, a->k[from + d], dtype);
        for (size_t d = 0; d < (size_t)kv.head_dim; d++)
            dc_store(kv.values, value + d, a->v[from + d], dtype);
    }
}

/* By head, because the keys of neighbouring rows share cache lines. */
static void write_heads(const void *context, size_t begin, size_t end)
{
    const dc_kv_write_args *a = context;
    for (int head = (int)begin; head < (int)end; head++) {
        switch (a->kv.dtype) {
        case DC_FP32: write_head_as(a, head, DC_FP32); break;
        case DC_FP16: write_head_as(a, head, DC_FP16); break;
        case DC_BF16: write_head_as(a, head, DC_BF16); break;
        }
    }
}

void SIMD(kv_write)(dc_device *device, const dc_kv_write_args *a)
{
    DC_CPU_DEFER(device, write_heads, a, a->kv.n_heads, 8 * (size_t)a->rows * a->kv.head_dim);
}

DC_INLINE void read_row_as(const dc_kv_read_args *a, int row, dc_dtype dtype)
{
    const dc_kv kv = a->kv;
    size_t width = (size_t)kv.n_heads * kv.head_dim;
    int slot = dc_paging_slot(&a->paging, row, a->paging.positions[row]);
    for (int head = 0; head < kv.n_heads; head++) {
        float *out = a->out + 2 * width * row + (size_t)head * kv.head_dim;
        size_t key = dc_kv_key_at(&kv, slot, head, 0), value = dc_kv_value_at(&kv, slot, head, 0);
        for (size_t d = 0; d < (size_t)kv.head_dim; d++)
            out[d] = dc_load(kv.keys, key + d * DC_PAGE, dtype);
        for (size_t d = 0; d < (size_t)kv.head_dim; d++)
            out[width + d] = dc_load(kv.values, value + d, dtype);
    }
    round_all(a->out + 2 * width * row, 2 * width, DC_FP32);
}

static void read_rows(const void *context, size_t begin, size_t end)
{
    const dc_kv_read_args *a = context;
    for (int row = (int)begin; row < (int)end; row++) {
        switch (a->kv.dtype) {
        case DC_FP32: read_row_as(a, row, DC_FP32); break;
        case DC_FP16: read_row_as(a, row, DC_FP16); break;
        case DC_BF16: read_row_as(a, row, DC_BF16); break;
        }
    }
}

void SIMD(kv_read)(dc_device *device, const dc_kv_read_args *a)
{
    DC_CPU_DEFER(device, read_rows, a, a->rows, 8 * (size_t)a->kv.n_heads * a->kv.head_dim);
}
