/* scan.h: the pieces of the gated delta rule that all back ends share; see dc_scan_args. Compiled
 * as C and as CUDA. */
#ifndef DC_SCAN_H
#define DC_SCAN_H

#include "kernels/ops.h"

typedef enum { DC_SCAN_Q, DC_SCAN_K, DC_SCAN_V } dc_scan_part;

/* One value head of one sequence. */
typedef struct {
    const dc_scan_args *args;
    dc_scan_sequence sequence;
    int head, member; /* in the cache, and in its group */
    int first, end;   /* the positions of its rows */
} dc_scan_lane;

DC_INLINE size_t dc_scan_n_lanes(const dc_scan_args *a)
{
    return (size_t)a->n_sequences * a->kv.n_heads * a->shape.group;
}

DC_INLINE dc_scan_lane dc_scan_lane_of(const dc_scan_args *a, int index)
{
    int group = a->shape.group;
    dc_scan_sequence s = a->sequences[index / group / a->kv.n_heads];
    int first = a->paging.positions[s.row];
    dc_scan_lane lane = {
        a, s, index / group % a->kv.n_heads, index % group, first, first + s.n_rows
    };
    return lane;
}

/* `side` is 0 for the key's place and 1 for the value's. */
DC_INLINE float dc_scan_input(const dc_scan_lane *l, int position, int side, int d)
{
    const dc_kv *kv = &l->args->kv;
    int slot = dc_paging_slot(&l->args->paging, l->sequence.row, position);
    return side ? dc_load(kv->values, dc_kv_value_at(kv, slot, l->head, d), kv->dtype)
                : dc_load(kv->keys, dc_kv_key_at(kv, slot, l->head, d), kv->dtype);
}

DC_INLINE float dc_scan_convolved(const dc_scan_lane *l, int position, dc_scan_part part, int d)
{
    dc_scan_shape s = l->args->shape;
    int head = l->args->first_head + l->head, side = part == DC_SCAN_K;
    int channel = (side * s.n_heads + head) * s.key_dim + d;
    if (part == DC_SCAN_V) {
        int half = s.group * s.value_dim / 2, in_head = l->member * s.value_dim + d;
        channel = 2 * (s.n_heads * s.key_dim + head * half) + in_head;
        side = in_head >= half;
        d = s.key_dim + s.group + in_head - side * half;
    }
    const float *weights = l->args->convolution + (size_t)channel * s.n_taps;
    float chain = 0.0f;
    for (int tap = 0, at = position + 1 - s.n_taps; tap < s.n_taps; tap++, at++)
        if (at >= 0) chain = fmaf(weights[tap], dc_scan_input(l, at, side, d), chain);
    return dc_activate(chain, DC_SILU);
}

DC_INLINE float dc_scan_inverse_length(const float *x, int n)
{
    float chain = 0.0f;
    for (int d = 0; d < n; d++)
        chain = fmaf(x[d], x[d], chain);
    return 1.0f / sqrtf(chain + 1e-6f);
}

/* What all columns share at one position. */
typedef struct {
    float decay, beta;
    const float *from; /* the state before it, or NULL for zeros */
    float *to;
    float *out; /* or NULL, before the sequence's rows */
    int n_outs; /* rows that get the result */
    size_t out_stride;
} dc_scan_step;

DC_INLINE float *dc_scan_state(const dc_scan_lane *l, int position)
{
    const dc_scan_args *a = l->args;
    size_t slot = position >= l->sequence.keep ? l->sequence.scratch : l->sequence.state;
    return a->states + ((slot * a->kv.n_heads + l->head) * a->shape.group + l->member) *
                           a->shape.key_dim * a->shape.value_dim;
}

DC_INLINE dc_scan_step dc_scan_step_at(const dc_scan_lane *l, int position)
{
    const dc_scan_args *a = l->args;
    dc_scan_shape s = a->shape;
    int own = (a->first_head + l->head) * s.group + l->member;
    float x = dc_scan_input(l, position, 0, s.key_dim + l->member) + a->step_biases[own];
    float softplus = x > 20.0f ? x : dc_log(1.0f + dc_exp(x));
    size_t stride = (size_t)a->kv.n_heads * s.group * s.value_dim,
           column = (size_t)(l->head * s.group + l->member) * s.value_dim;
    dc_scan_step step = {
        dc_exp(-dc_exp(a->log_rates[own]) * softplus),
        dc_activate(dc_scan_input(l, position, 1, s.key_dim + l->member), DC_LOGISTIC),
        position == l->sequence.start && l->sequence.is_blank ? NULL
                                                              : dc_scan_state(l, position - 1),
        dc_scan_state(l, position),
        position < l->first ? NULL
                            : a->out + (l->sequence.row + position - l->first) * stride + column,
        position < l->first      ? 0
        : position == l->end - 1 ? 1 + l->sequence.n_copies
                                 : 1,
        stride,
    };
    return step;
}

/* The normalised q and k, for a back end that has one thread to a lane. */
DC_INLINE void dc_scan_unit_vector(float *out, const dc_scan_lane *l, int position,
                                   dc_scan_part part)
{
    int n = l->args->shape.key_dim;
    for (int d = 0; d < n; d++)
        out[d] = dc_scan_convolved(l, position, part, d);
    float scale = dc_scan_inverse_length(out, n);
    for (int d = 0; d < n; d++)
        out[d] *= scale;
}

DC_INLINE void dc_scan_put(const dc_scan_args *a, const dc_scan_step *step, int j, float chain)
{
    for (int row = 0; row < step->n_outs; row++)
        step->out[row * step->out_stride + j] =
            dc_round(chain / sqrtf((float)a->shape.key_dim), a->kv.dtype);
}

DC_INLINE void dc_scan_column(const dc_scan_args *a, const dc_scan_step *step, const float *q,
                              const float *k, float v, int j)
{
    int n = a->shape.key_dim, width = a->shape.value_dim;
    float known = 0.0f, result = 0.0f;
    for (int d = 0, at = j; d < n; d++, at += width) {
        step->to[at] = (step->from ? step->from[at] : 0.0f) * step->decay;
        known = fmaf(step->to[at], k[d], known);
    }
    float delta = (v - known) * step->beta;
    for (int d = 0, at = j; d < n; d++, at += width) {
        step->to[at] = fmaf(k[d], delta, step->to[at]);
        result = fmaf(step->to[at], q[d], result);
    }
    dc_scan_put(a, step, j, result);
}

#endif
