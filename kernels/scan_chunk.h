/* scan_chunk.h: one chunk of the chunked scan; see dc_scan_args. It is a list of stages, each with
 * items that do not depend on each other, so the reference loops over them and a GPU's block shares
 * them among its threads. Compiled as C and as CUDA. */
#ifndef DC_SCAN_CHUNK_H
#define DC_SCAN_CHUNK_H

#include "kernels/scan.h"

enum { DC_SCAN_INPUTS, DC_SCAN_PAIRS, DC_SCAN_COLUMNS, DC_N_SCAN_STAGES };

typedef struct {
    const dc_scan_lane *lane;
    int begin, n; /* its positions */

    /* By position in the chunk: */
    float *q, *k;
    float *deltas;
    float *log_decays; /* the running sum, G */
    float *qk, *kk;    /* [i][t] is (q[i] . k[t]) * D[i, t], for t <= i; and the same of k[i] */
} dc_scan_chunk;

DC_INLINE size_t dc_scan_chunk_size(dc_scan_shape s) /* in floats */
{
    return (size_t)DC_SCAN_CHUNK * (2 * s.key_dim + s.value_dim + 1 + 2 * DC_SCAN_CHUNK);
}

DC_INLINE dc_scan_chunk dc_scan_chunk_at(const dc_scan_lane *l, int begin, float *memory)
{
    size_t n = DC_SCAN_CHUNK;
    dc_scan_chunk c = { l, begin, l->end - begin < DC_SCAN_CHUNK ? l->end - begin : DC_SCAN_CHUNK };
    c.q = memory;
    c.k = c.q + n * l->args->shape.key_dim;
    c.deltas = c.k + n * l->args->shape.key_dim;
    c.log_decays = c.deltas + n * l->args->shape.value_dim;
    c.qk = c.log_decays + n;
    c.kk = c.qk + n * n;
    return c;
}

DC_INLINE void dc_scan_sum_log_decays(const dc_scan_chunk *c)
{
    float sum = 0.0f;
    for (int i = 0; i < c->n; i++) {
        sum += dc_scan_log_decay(c->lane, c->begin + i);
        c->log_decays[i] = sum;
    }
}

DC_INLINE float dc_scan_decay_between(const dc_scan_chunk *c, int i, int t)
{
    return dc_exp(c->log_decays[i] - c->log_decays[t]);
}

DC_INLINE void dc_scan_inputs(const dc_scan_chunk *c, int i)
{
    size_t n = c->lane->args->shape.key_dim, at = i * n;
    dc_scan_unit_vector(c->q + at, c->lane, c->begin + i, DC_SCAN_Q);
    dc_scan_unit_vector(c->k + at, c->lane, c->begin + i, DC_SCAN_K);
    for (size_t d = at; d < at + n; d++)
        c->q[d] = dc_round(c->q[d], c->lane->args->kv.dtype);
    if (i == 0) dc_scan_sum_log_decays(c);
}

DC_INLINE void dc_scan_pair(const dc_scan_chunk *c, int i, int t)
{
    if (t > i) return;
    int n = c->lane->args->shape.key_dim;
    const float *earlier = c->k + (size_t)t * n;
    float decay = dc_scan_decay_between(c, i, t);
    c->qk[i * DC_SCAN_CHUNK + t] =
        dc_round(dc_scan_dot(c->q + (size_t)i * n, earlier, n) * decay, c->lane->args->kv.dtype);
    c->kk[i * DC_SCAN_CHUNK + t] = dc_scan_dot(c->k + (size_t)i * n, earlier, n) * decay;
}

/* `vectors` and `pairs` are q and qk, or k and kk. */
DC_INLINE float dc_scan_recall(const dc_scan_chunk *c, const float *vectors, const float *pairs,
                               int i, int n_deltas, int j)
{
    dc_scan_shape s = c->lane->args->shape;
    const float *state = dc_scan_state_before(c->lane, c->begin);
    float chain = 0.0f;
    for (int d = 0; d < s.key_dim; d++)
        chain = fmaf(state ? state[d * s.value_dim + j] : 0.0f, vectors[i * s.key_dim + d], chain);
    chain *= dc_exp(c->log_decays[i]);
    for (int t = 0; t < n_deltas; t++)
        chain = fmaf(pairs[i * DC_SCAN_CHUNK + t], c->deltas[t * s.value_dim + j], chain);
    return chain;
}

DC_INLINE void dc_scan_chunk_column(const dc_scan_chunk *c, int j)
{
    const dc_scan_lane *l = c->lane;
    int n = l->args->shape.key_dim, width = l->args->shape.value_dim, last = c->n - 1;
    for (int i = 0; i <= last; i++) {
        float v = dc_scan_convolved(l, c->begin + i, DC_SCAN_V, j);
        c->deltas[i * width + j] =
            (v - dc_scan_recall(c, c->k, c->kk, i, i, j)) * dc_scan_beta(l, c->begin + i);
        dc_scan_put(l, c->begin + i, j, dc_scan_recall(c, c->q, c->qk, i, i + 1, j));
    }
    const float *from = dc_scan_state_before(l, c->begin);
    float *to = dc_scan_state(l, c->begin), decay = dc_exp(c->log_decays[last]);
    for (int d = 0; d < n; d++)
        to[d * width + j] = (from ? from[d * width + j] : 0.0f) * decay;
    for (int t = 0; t <= last; t++) {
        decay = dc_scan_decay_between(c, last, t);
        for (int d = 0; d < n; d++)
            to[d * width + j] =
                fmaf(c->k[t * n + d] * decay, c->deltas[t * width + j], to[d * width + j]);
    }
}

DC_INLINE int dc_scan_n_items(const dc_scan_chunk *c, int stage)
{
    if (stage == DC_SCAN_INPUTS) return c->n;
    return stage == DC_SCAN_PAIRS ? c->n * c->n : c->lane->args->shape.value_dim;
}

DC_INLINE void dc_scan_item(const dc_scan_chunk *c, int stage, int item)
{
    if (stage == DC_SCAN_INPUTS)
        dc_scan_inputs(c, item);
    else if (stage == DC_SCAN_PAIRS)
        dc_scan_pair(c, item / c->n, item % c->n);
    else
        dc_scan_chunk_column(c, item);
}

#endif
