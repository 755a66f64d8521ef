/* The gated delta rule. A lane goes through its positions in blocks: it first convolves the inputs
 * of a whole block, and then takes them into the state, with the state's columns side by side. */
#include "kernels/scan.h"
#include "kernels/cpu/simd/simd.h"

#include <assert.h>
#include <string.h>

enum { BLOCK = DC_SCAN_CHUNK, STRIP_VECTORS = VEC_REGISTERS == 32 ? 4 : 1 };

/* Positions [begin, begin + n) of a lane. The rows of q and k are key_dim apart, and the others
 * value_dim. */
typedef struct {
    const dc_scan_lane *lane;
    int begin, n;
    size_t key_dim, value_dim;
    float *state;
    _Alignas(64) float q[BLOCK * DC_MAX_HEAD_DIM];
    float k[BLOCK * DC_MAX_HEAD_DIM], v[BLOCK * DC_MAX_HEAD_DIM];
    float results[BLOCK * DC_MAX_HEAD_DIM];
    float log_decays[BLOCK], decays[BLOCK], betas[BLOCK];
} block;

DC_INLINE void load_inputs_as(float *out, const dc_scan_lane *l, int position,
                              dc_scan_channel first, int n, dc_dtype dtype)
{
    const dc_kv *kv = &l->args->kv;
    int slot = dc_paging_slot(&l->args->paging, l->sequence.row, position);
    size_t key = dc_kv_key_at(kv, slot, l->head, first.d),
           value = dc_kv_value_at(kv, slot, l->head, first.d);
    const void *keys = kv->keys, *values = kv->values;
    for (size_t d = 0; !first.side && d < (size_t)n; d++)
        out[d] = dc_load(keys, key + d * DC_PAGE, dtype);
    for (size_t d = 0; first.side && d < (size_t)n; d++)
        out[d] = dc_load(values, value + d, dtype);
}

static void load_inputs(float *out, const dc_scan_lane *l, int position, dc_scan_channel first,
                        int n)
{
    switch (l->args->kv.dtype) {
    case DC_FP32: load_inputs_as(out, l, position, first, n, DC_FP32); break;
    case DC_FP16: load_inputs_as(out, l, position, first, n, DC_FP16); break;
    default: load_inputs_as(out, l, position, first, n, DC_BF16);
    }
}

/* Of n channels that are neighbours in the cache. Each input is loaded once, and extends the chains
 * of all positions that it reaches. */
static void convolve_run(float *out, size_t stride, const block *b, dc_scan_channel first, int n)
{
    int n_taps = b->lane->args->shape.n_taps, end = b->begin + b->n;
    float by_age[DC_MAX_SCAN_TAPS][DC_MAX_HEAD_DIM], inputs[DC_MAX_HEAD_DIM];
    for (int age = 0; age < n_taps; age++)
        for (int d = 0; d < n; d++)
            by_age[age][d] = first.weights[(d + 1) * n_taps - 1 - age];
    for (int at = DC_MAX(b->begin + 1 - n_taps, 0); at < end; at++) {
        load_inputs(inputs, b->lane, at, first, n);
        for (int position = DC_MAX(at, b->begin); position < DC_MIN(at + n_taps, end); position++) {
            float *chains = out + (position - b->begin) * stride;
            for (int d = 0; d < n; d++)
                chains[d] = fmaf(by_age[position - at][d], inputs[d], chains[d]);
        }
    }
}

/* A head's values may begin in the key's place of the cache, and end in the value's. */
static void convolve(float *out, const block *b, dc_scan_part part, int width)
{
    size_t size = (size_t)b->n * width;
    memset(out, 0, size * sizeof *out);
    dc_scan_channel first = dc_scan_channel_of(b->lane, part, 0);
    int n = DC_MIN(width, b->lane->args->kv.head_dim - first.d);
    convolve_run(out, width, b, first, n);
    if (n < width) convolve_run(out + n, width, b, dc_scan_channel_of(b->lane, part, n), width - n);
    for (size_t i = 0; i < size; i++)
        out[i] = dc_activate(out[i], DC_SILU);
}

static void scale(float *x, size_t n, float factor)
{
    for (size_t i = 0; i < n; i++)
        x[i] *= factor;
}

/* A chain of squares waits for each of its FMAs, so those of several rows go side by side. */
static void normalise(block *b)
{
    enum { ROWS = 8 };
    size_t n = b->key_dim;
    for (int first = 0; first < 2 * b->n; first += ROWS) {
        float *rows[ROWS], squares[ROWS] = { 0 };
        for (int i = 0; i < ROWS; i++)
            rows[i] = (i % 2 ? b->k : b->q) + DC_MIN((first + i) / 2, b->n - 1) * n;
        for (size_t d = 0; d < n; d++) {
            UNROLL
            for (int i = 0; i < ROWS; i++)
                squares[i] = fmaf(rows[i][d], rows[i][d], squares[i]);
        }
        for (int i = 0; i < DC_MIN(ROWS, 2 * b->n - first); i++)
            scale(rows[i], n, dc_scan_inverse_length(squares[i]));
    }
}

static void prepare(block *b)
{
    assert(b->n > 0);
    convolve(b->q, b, DC_SCAN_Q, (int)b->key_dim);
    convolve(b->k, b, DC_SCAN_K, (int)b->key_dim);
    convolve(b->v, b, DC_SCAN_V, (int)b->value_dim);
    normalise(b);
    for (int i = 0; i < b->n; i++) {
        b->log_decays[i] = dc_scan_log_decay(b->lane, b->begin + i);
        b->decays[i] = dc_exp(b->log_decays[i]);
        b->betas[i] = dc_scan_beta(b->lane, b->begin + i);
    }
    size_t size = b->key_dim * b->value_dim * sizeof *b->state;
    const float *before = dc_scan_state(b->lane, b->begin - 1);
    b->state = dc_scan_state(b->lane, b->begin);
    if (b->begin == b->lane->sequence.start && b->lane->sequence.is_blank)
        memset(b->state, 0, size);
    else if (before != b->state)
        memcpy(b->state, before, size);
}

/* Adding -0 changes no product. */
DC_INLINE vec times(vec x, float factor)
{
    return vec_fma(x, vec_splat(factor), vec_splat(-0.0f));
}

/* One pass over some columns of the state. It finishes position i, whose `known` it is given, and
 * begins position i + 1: it decays the state, and finds that one's `known`. */
DC_INLINE void pass_over_strip(vec *known, block *b, int i, size_t column, int n_vectors,
                               bool finishes, bool begins)
{
    size_t n = b->key_dim, width = b->value_dim, at = i * width + column;
    vec deltas[STRIP_VECTORS], results[STRIP_VECTORS];
    UNROLL
    for (int v = 0; v < n_vectors; v++) {
        if (finishes)
            deltas[v] =
                times(vec_fma(known[v], vec_splat(-1.0f), vec_load(&b->v[at + (size_t)v * VEC])),
                      b->betas[i]);
        known[v] = results[v] = vec_splat(0.0f);
    }
    float *state = b->state + column, decay = begins ? b->decays[i + 1] : 0.0f;
    for (size_t d = 0; d < n; d++, state += width) {
        vec k = vec_splat(finishes ? b->k[i * n + d] : 0.0f),
            q = vec_splat(finishes ? b->q[i * n + d] : 0.0f),
            next_k = vec_splat(begins ? b->k[(i + 1) * n + d] : 0.0f);
        UNROLL
        for (int v = 0; v < n_vectors; v++) {
            vec s = vec_load(state + (size_t)v * VEC);
            if (finishes) s = vec_fma(k, deltas[v], s);
            if (finishes) results[v] = vec_fma(s, q, results[v]);
            if (begins) s = times(s, decay);
            if (begins) known[v] = vec_fma(s, next_k, known[v]);
            vec_store(state + (size_t)v * VEC, s);
        }
    }
    UNROLL
    for (int v = 0; v < n_vectors; v++)
        if (finishes) vec_store(&b->results[at + (size_t)v * VEC], results[v]);
}

/* A strip stays in the L1 cache for the whole block. */
DC_INLINE void recur_in_strip(block *b, size_t column, int n_vectors)
{
    vec known[STRIP_VECTORS];
    pass_over_strip(known, b, -1, column, n_vectors, false, true);
    for (int i = 0; i < b->n - 1; i++)
        pass_over_strip(known, b, i, column, n_vectors, true, true);
    pass_over_strip(known, b, b->n - 1, column, n_vectors, true, false);
}

static void recur_in_column(block *b, size_t j)
{
    size_t n = b->key_dim, width = b->value_dim;
    float *state = b->state + j;
    for (size_t i = 0; i < (size_t)b->n; i++) {
        float known = 0.0f, result = 0.0f;
        for (size_t d = 0; d < n; d++)
            known = fmaf(state[d * width] * b->decays[i], b->k[i * n + d], known);
        float delta = (b->v[i * width + j] - known) * b->betas[i];
        for (size_t d = 0; d < n; d++) {
            state[d * width] = fmaf(b->k[i * n + d], delta, state[d * width] * b->decays[i]);
            result = fmaf(state[d * width], b->q[i * n + d], result);
        }
        b->results[i * width + j] = result;
    }
}

static void take_by_position(block *b)
{
    size_t j = 0, strip = (size_t)STRIP_VECTORS * VEC;
    for (; STRIP_VECTORS > 1 && j + strip <= b->value_dim; j += strip)
        recur_in_strip(b, j, STRIP_VECTORS);
    for (; j + VEC <= b->value_dim; j += VEC)
        recur_in_strip(b, j, 1);
    for (; j < b->value_dim; j++)
        recur_in_column(b, j);
}

/* out[i] = (S . x[i]) * exp(G[i]), and pairs[i][t] = (x[i] . k[t]) * D[i, t] for t <= i. */
static void begin_recalls(float *out, float (*pairs)[BLOCK], const block *b, const float *x,
                          const float *k_by_element)
{
    small_product p = { .sums = out,
                        .factors = x,
                        .terms = b->state,
                        .sum_stride = b->value_dim,
                        .term_stride = b->value_dim,
                        .factor_strides = { b->key_dim, 1 },
                        .rows = b->n,
                        .width = (int)b->value_dim,
                        .n = (int)b->key_dim,
                        .is_new = true };
    SIMD(extend_chains)(&p);
    p.sums = pairs[0];
    p.terms = k_by_element;
    p.sum_stride = p.term_stride = BLOCK;
    p.width = DC_ROUND_UP(b->n, VEC);
    SIMD(extend_chains)(&p);
    for (int i = 0; i < b->n; i++) {
        scale(out + i * b->value_dim, b->value_dim, dc_exp(b->log_decays[i]));
        for (int t = 0; t < DC_ROUND_UP(i + 1, VEC); t++)
            pairs[i][t] *= dc_exp(b->log_decays[i] - b->log_decays[t]);
    }
}

/* Each of `rows` rows of `sums` goes on over the first n deltas. */
static void add_deltas(float *sums, const block *b, const float *factors, int rows, int n)
{
    SIMD(extend_chains)
    (&(small_product){ .sums = sums,
                       .factors = factors,
                       .terms = b->v,
                       .sum_stride = b->value_dim,
                       .term_stride = b->value_dim,
                       .factor_strides = { BLOCK, 1 },
                       .rows = rows,
                       .width = (int)b->value_dim,
                       .n = n });
}

/* The deltas take the place of v, and the running sums that of the log decays. */
static void take_as_chunk(block *b)
{
    _Alignas(64) float k_by_element[DC_MAX_HEAD_DIM][BLOCK], known[BLOCK * DC_MAX_HEAD_DIM],
        qk[BLOCK][BLOCK], kk[BLOCK][BLOCK];
    size_t n = b->key_dim, width = b->value_dim;
    dc_dtype dtype = b->lane->args->kv.dtype;
    float sum = 0.0f, decays[BLOCK];
    for (int i = 0; i < DC_ROUND_UP(b->n, VEC); i++) {
        if (i < b->n) sum += b->log_decays[i];
        b->log_decays[i] = sum;
        for (size_t d = 0; d < n; d++)
            k_by_element[d][i] = i < b->n ? b->k[i * n + d] : 0.0f;
    }
    begin_recalls(known, kk, b, b->k, k_by_element[0]);
    round_all(b->q, b->n * n, dtype);
    begin_recalls(b->results, qk, b, b->q, k_by_element[0]);
    for (int i = 0; i < b->n; i++) {
        round_all(qk[i], DC_ROUND_UP((size_t)i + 1, VEC), dtype);
        add_deltas(known + i * width, b, kk[i], 1, i);
        float beta = b->betas[i];
        for (size_t j = i * width; j < (i + 1) * width; j++)
            b->v[j] = (b->v[j] - known[j]) * beta;
        add_deltas(b->results + i * width, b, qk[i], 1, i + 1);
        decays[i] = dc_exp(sum - b->log_decays[i]);
    }
    for (size_t d = 0; d < n; d++)
        for (int t = 0; t < b->n; t++)
            k_by_element[d][t] *= decays[t];
    scale(b->state, n * width, dc_exp(sum));
    add_deltas(b->state, b, k_by_element[0], (int)n, b->n);
}

static void put_results(const block *b)
{
    size_t width = b->value_dim;
    float root = sqrtf((float)b->key_dim);
    for (int i = 0; i < b->n; i++) {
        for (int copy = 0; copy < dc_scan_n_outputs(b->lane, b->begin + i); copy++) {
            float *out = dc_scan_output(b->lane, b->begin + i, copy);
            for (size_t j = 0; j < width; j++)
                out[j] = b->results[i * width + j] / root;
            round_all(out, width, b->lane->args->kv.dtype);
        }
    }
}

/* A block ends where the positions that are kept do, so that it has one state. */
static void scan_lanes(const void *context, size_t begin, size_t end)
{
    const dc_scan_args *a = context;
    dc_scan_lane lane;
    block b; /* too large to clear in every step */
    b.lane = &lane;
    b.key_dim = a->shape.key_dim;
    b.value_dim = a->shape.value_dim;
    for (size_t i = begin; i < end; i++) {
        lane = dc_scan_lane_of(a, (int)i);
        for (b.begin = lane.sequence.start; b.begin < lane.end; b.begin += b.n) {
            int stop =
                b.begin < lane.sequence.keep ? DC_MIN(lane.sequence.keep, lane.end) : lane.end;
            b.n = DC_MIN(BLOCK, stop - b.begin);
            prepare(&b);
            (dc_scan_is_chunked(&lane) ? take_as_chunk : take_by_position)(&b);
            put_results(&b);
        }
    }
}

void SIMD(scan)(dc_device *device, const dc_scan_args *a)
{
    size_t n_rows = DC_CEIL_DIV(a->rows, DC_MAX(a->n_sequences, 1));
    DC_CPU_DEFER(device, scan_lanes, a, dc_scan_n_lanes(a),
                 n_rows * a->shape.key_dim * a->shape.value_dim);
}
