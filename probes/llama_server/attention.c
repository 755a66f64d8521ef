/* Attention from a request's own keys and values, which the probe mirrors as they are computed. The
 * server's cache and mask never enter the result. They are only compared with the mirror: exactly,
 * since the bound of a long sum in fp16 is too wide to show one wrong cell. */
#include "kernels/fingerprint.h"
#include "probes/llama_server/reference.h"
#include "probes/llama_server/vectors.h"

#include <math.h>

/* A layer's part of a mirror has the keys, the values, and a hash of both. */
enum { HASH_FLOATS = sizeof(uint64_t) / sizeof(float) };

int dc_attention_mirror_floats(const dc_tensor *result)
{
    dc_attention a = dc_attention_of(result);
    return a.key_width + a.value_width + HASH_FLOATS;
}

/* In a tensor of [size, rows, heads, streams]. */
static size_t offset_by_head(const dc_tensor *t, int row, int head)
{
    return ((row / t->ne[1] * t->ne[2] + head) * t->ne[1] + row % t->ne[1]) * t->ne[0];
}

size_t dc_attention_offset(const dc_tensor *result, int row, int head)
{
    if (!dc_is_op(result, "FLASH_ATTN_EXT")) return offset_by_head(result, row, head);
    return (row * result->ne[1] + head) * result->ne[0];
}

void dc_attention_collect(dc_recorder *r, const dc_node *node)
{
    dc_scratch *s = &r->scratch;
    dc_attention a = dc_attention_of(r->survey.nodes.at[node->result].tensor);
    bool is_all_in_one = a.is_flash && node->part == DC_RESULT;
    if (node->part == DC_NEW_KEYS) dc_read(&s->new_keys, &s->bytes, node->tensor->src[0]);
    if (node->part == DC_NEW_VALUES) dc_read(&s->new_values, &s->bytes, node->tensor->src[0]);
    if (node->part == DC_SCORES || is_all_in_one) dc_read(&s->queries, &s->bytes, a.q);
    if (node->part == DC_SOFTMAX || is_all_in_one) dc_read(&s->mask, &s->bytes, a.mask);
}

/* ---- The mirror ---- */

static void round_as_cache(dc_scratch *s, float *out, const float *x, int n, int type)
{
    if (dc_host.ggml_get_type_traits(type)->is_quantized) {
        s->bytes = dc_grow(s->bytes, dc_host.ggml_row_size(type, n));
        dc_host.ggml_get_type_traits_cpu(type)->from_float(x, s->bytes, n);
        dc_decode(out, s->bytes, n, type);
        return;
    }
    dc_dtype dtype = dc_is_type(type, "f16")    ? DC_FP16
                     : dc_is_type(type, "bf16") ? DC_BF16
                                                : DC_FP32;
    for (int i = 0; i < n; i++)
        out[i] = dc_round(x[i], dtype);
}

/* Is blind to the bits of a NaN, and not linear, so that a sum of these stands for a set. */
static uint64_t hash_cell(dc_recorder *r, float *cell, int n)
{
    for (int i = 0; i < n; i++)
        cell[i] = dc_round(cell[i], DC_FP32);
    return dc_random_at(dc_recorder_fingerprint(r, cell, n), 0);
}

/* This layer's part of the mirror, at a position of the row's request; or NULL. */
static float *mirrored(const dc_recorder *r, const dc_row *row, int position)
{
    dc_mirror *mirror = r->sequences.live.at[row->sequence].cells.at[position].mirror;
    return mirror ? mirror->floats + r->n_mirrored : NULL;
}

static void fill_mirror(dc_recorder *r, const dc_attention *a)
{
    dc_scratch *s = &r->scratch;
    for (size_t i = 0; i < (size_t)r->rows.n; i++) {
        float *keys = mirrored(r, &r->rows.at[i], r->rows.at[i].record.position);
        float *values = keys + a->key_width;
        round_as_cache(s, keys, s->new_keys + i * a->key_width, a->key_width, a->k->type);
        round_as_cache(s, values, s->new_values + i * a->value_width, a->value_width, a->v->type);
        uint64_t hash = hash_cell(r, keys, a->key_width + a->value_width);
        memcpy(values + a->value_width, &hash, sizeof hash);
    }
}

/* The positions that a row attends to: from `first` to its own. */
typedef struct {
    int index; /* among the step's rows */
    const dc_row *row;
    int first, n;
} span;

static span span_from(const dc_recorder *r, int index, int first)
{
    const dc_row *row = &r->rows.at[index];
    return (span){ index, row, first, row->record.position + 1 - first };
}

static bool is_mirrored(const dc_recorder *r, span at)
{
    for (int j = 0; j < at.n; j++)
        if (!mirrored(r, at.row, at.first + j)) return false;
    return true;
}

/* ---- The server's cache ---- */

/* Fills `hashes`, by [stream][cell]. */
static void hash_cache(dc_recorder *r, const dc_attention *a)
{
    dc_scratch *s = &r->scratch;
    size_t n_cells = a->k->ne[1], n_heads = a->k->ne[2], n_in_all = n_cells * a->k->ne[3];
    size_t key_size = a->k->ne[0], value_size = a->value_width / n_heads;
    const float *keys = dc_read(&s->inputs, &s->bytes, a->k);
    const float *values = dc_read(&s->weights, &s->bytes, a->v);
    s->hashes = dc_grow(s->hashes, n_in_all * sizeof *s->hashes);
    s->row = dc_grow(s->row, (a->key_width + a->value_width) * sizeof *s->row);
    for (size_t i = 0; i < n_in_all; i++) {
        for (size_t head = 0, cell = i % n_cells; head < n_heads; head++) {
            size_t plane = (i / n_cells * n_heads + head) * n_cells;
            memcpy(s->row + head * key_size, keys + (plane + cell) * key_size,
                   key_size * sizeof *keys);
            const float *v = values + plane * value_size;
            for (size_t j = 0; j < value_size; j++)
                s->row[a->key_width + head * value_size + j] =
                    a->is_flash ? v[cell * value_size + j] : v[j * n_cells + cell];
        }
        s->hashes[i] = hash_cell(r, s->row, a->key_width + a->value_width);
    }
}

/* Whether the cells that the mask leaves to a row are those of its request, in any order. */
static bool sees_own_cells(int *n_seen, const dc_recorder *r, const dc_attention *a, span at)
{
    size_t stream = at.index / a->q->ne[1], n_cells = a->k->ne[1];
    const float *mask =
        r->scratch.mask + (stream * a->mask->ne[1] + at.index % a->q->ne[1]) * a->mask->ne[0];
    uint64_t balance = 0, own;
    *n_seen = 0;
    for (size_t cell = 0; cell < n_cells; cell++) {
        if (mask[cell] == -INFINITY) continue;
        balance += r->scratch.hashes[stream * n_cells + cell];
        ++*n_seen;
    }
    for (int j = 0; j < at.n; j++) {
        memcpy(&own, mirrored(r, at.row, at.first + j) + a->key_width + a->value_width, sizeof own);
        balance -= own;
    }
    return balance == 0;
}

/* Nothing but the mask tells which layers have the model's window, and whether that slides or
 * comes in chunks. So a row past it gets the span that fits, and is never convicted. */
static bool find_window(span *out, const dc_recorder *r, const dc_attention *a, int index)
{
    int position = r->rows.at[index].record.position;
    int firsts[] = { 0, position + 1 - r->window, position - position % r->window };
    for (int i = 0; i < DC_COUNT(firsts); i++) {
        *out = span_from(r, index, firsts[i]);
        if (is_mirrored(r, *out) && sees_own_cells(&(int){ 0 }, r, a, *out)) return true;
    }
    return false;
}

/* Returns why the row has no span that the probe can follow, or NULL. */
static const char *find_span(span *out, const dc_recorder *r, const dc_attention *a, int index,
                             bool checks_cache)
{
    *out = span_from(r, index, 0);
    if (r->is_hybrid) return "attention in a model with recurrent layers";
    if (!r->window || out->n <= r->window)
        return is_mirrored(r, *out) ? NULL : "attention on cached keys that were not recorded";
    return checks_cache && find_window(out, r, a, index)
               ? NULL
               : "attention in a window whose cells are not the recorded ones";
}

/* ---- The arithmetic ---- */

/* What the weighted sum of n values can lose: a share of each term, and an amount for each. */
typedef struct {
    double relative, of_weight, of_sum;
} losses;

/* Flash attention may rescale its sum and add to it at every key, and keeps that sum in fp16 if the
 * values are. Without flash, the weights are rounded to the values' type, and summed in fp32. */
static losses losses_of(const dc_attention *a, int n)
{
    bool is_fp16 = dc_is_type(a->v->type, "f16");
    double in_fp32 = (4.0 * n + 8) * DC_FP32_UNIT;
    if (a->is_flash && is_fp16)
        return (losses){ expm1(2 * n * DC_FP16_UNIT + in_fp32), .of_sum = 2 * n * DC_FP16_TINY };
    double unit = is_fp16 ? DC_FP16_UNIT : dc_is_type(a->v->type, "bf16") ? DC_BF16_UNIT : 0;
    return (losses){ expm1(unit + in_fp32), .of_weight = is_fp16 ? DC_FP16_TINY : 0x1p-80 };
}

/* Sets each position's weight, up to a common factor, and its `drift`: how far that can be off, as
 * a share of it. Returns the sum of the weights. */
static double weigh(double *weights, double *drifts, dc_recorder *r, const dc_attention *a, span at,
                    int head)
{
    dc_scratch *s = &r->scratch;
    int size = a->k->ne[0], n = at.n;
    size_t column = head / (a->q->ne[2] / a->k->ne[2]) * size;
    const float *query = s->queries + offset_by_head(a->q, at.index, head);
    float offset_slack = dc_allow_for_rounding(s->slack, query, size, a->k->type);
    for (int i = 0; i < size; i++)
        s->wide[i] = query[i];

    double scale = a->softmax->op_params[0], top = -INFINITY, total = 0;
    for (int j = 0; j < n; j++) {
        const float *key = mirrored(r, at.row, at.first + j) + column;
        dc_dot_result dot = dc_dot(key, s->wide, s->slack, size);
        if (offset_slack > 0) dot.slack += offset_slack * dc_largest_magnitude(key, size);
        weights[j] = scale * dot.value;
        drifts[j] = fabs(scale) * dot.slack;
        if (weights[j] > top) top = weights[j];
    }
    for (int j = 0; j < n; j++) {
        /* The score is scaled, and the top one taken from it. An exponential costs 4 roundings, and
         * flash attention may take one more at each later key. */
        double n_roundings = 2 * (fabs(weights[j]) + top - weights[j]) + 4 * (a->is_flash ? n : 1);
        drifts[j] = expm1(drifts[j] + n_roundings * DC_FP32_UNIT);
        weights[j] = exp(weights[j] - top);
        total += weights[j];
    }
    return total;
}

/* If weight p[j] is off by the share t[j], the output o moves by the sum of p[j] t[j] (v[j] - o)
 * over that of p[j] (1 + t[j]). The bound is that with magnitudes, and the losses of summing. */
static void attend(dc_recorder *r, const dc_attention *a, const dc_tensor *result, span at,
                   int head)
{
    dc_scratch *s = &r->scratch;
    int size = result->ne[0], n = at.n;
    s->sums = dc_grow(s->sums, (size + 2 * (size_t)n) * sizeof *s->sums);
    double *weights = s->sums + size, *drifts = weights + n;
    double total = weigh(weights, drifts, r, a, at, head), least_total = 0, drift = 0;
    for (int j = 0; j < n; j++) {
        least_total += weights[j] / (1 + drifts[j]);
        drift += weights[j] * drifts[j];
    }

    size_t start = dc_attention_offset(result, at.index, head);
    float *exact = s->exact + start, *bound = s->bound + start;
    size_t column = a->key_width + head / (a->q->ne[2] / a->k->ne[2]) * size;
    losses lost = losses_of(a, n);
    memset(s->sums, 0, size * sizeof *s->sums);
    memset(bound, 0, size * sizeof *bound);
    for (int j = 0; j < n; j++) {
        double share = drifts[j] + (1 + drifts[j]) * lost.relative;
        dc_add_weighted(s->sums, bound, mirrored(r, at.row, at.first + j) + column, weights[j],
                        weights[j] * share / least_total + lost.of_weight, size);
    }
    for (int i = 0; i < size; i++) {
        exact[i] = s->sums[i] / total;
        bound[i] += fabsf(exact[i]) * drift / least_total + lost.of_sum * (1 + lost.relative);
    }
}

const char *dc_reference_attention(dc_recorder *r, const dc_node *node, bool checks_cache)
{
    dc_scratch *s = &r->scratch;
    const dc_tensor *result = node->tensor;
    dc_attention a = dc_attention_of(result);
    const char *why_left = NULL;
    fill_mirror(r, &a);
    if (checks_cache) hash_cache(r, &a);
    s->wide = dc_grow(s->wide, a.k->ne[0] * sizeof *s->wide);
    s->slack = dc_grow(s->slack, a.k->ne[0] * sizeof *s->slack);
    memcpy(s->exact, s->got, dc_n_elements(result) * sizeof *s->exact);
    memset(s->bound, 0, dc_n_elements(result) * sizeof *s->bound);
    for (int i = 0; i < r->rows.n; i++) {
        dc_row *row = &r->rows.at[i];
        span at;
        const char *opaque = find_span(&at, r, &a, i, checks_cache);
        if (opaque) why_left = opaque;
        row->reads_other_cells =
            !opaque && checks_cache && !sees_own_cells(&row->n_cells_read, r, &a, at);
        for (int head = 0; !opaque && head < a.q->ne[2]; head++)
            attend(r, &a, result, at, head);
    }
    r->n_mirrored += dc_attention_mirror_floats(result);
    return why_left;
}
