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

/* Where an element of q, k or v lies in the cache, and the weights of its taps. */
typedef struct {
    int side, d;
    const float *weights;
} dc_scan_channel;

DC_INLINE dc_scan_channel dc_scan_channel_of(const dc_scan_lane *l, dc_scan_part part, int d)
{
    dc_scan_shape s = l->args->shape;
    int head = l->args->first_head + l->head, side = part == DC_SCAN_K;
    int index = (side * s.n_heads + head) * s.key_dim + d;
    if (part == DC_SCAN_V) {
        int half = s.group * s.value_dim / 2, in_head = l->member * s.value_dim + d;
        index = 2 * (s.n_heads * s.key_dim + head * half) + in_head;
        side = in_head >= half;
        d = s.key_dim + s.group + in_head - side * half;
    }
    dc_scan_channel channel = { side, d, l->args->convolution + (size_t)index * s.n_taps };
    return channel;
}

DC_INLINE float dc_scan_convolved(const dc_scan_lane *l, int position, dc_scan_part part, int d)
{
    dc_scan_channel c = dc_scan_channel_of(l, part, d);
    int n_taps = l->args->shape.n_taps;
    float chain = 0.0f;
    for (int tap = 0, at = position + 1 - n_taps; tap < n_taps; tap++, at++)
        if (at >= 0) chain = fmaf(c.weights[tap], dc_scan_input(l, at, c.side, c.d), chain);
    return dc_activate(chain, DC_SILU);
}

DC_INLINE float dc_scan_dot(const float *x, const float *y, int n)
{
    float chain = 0.0f;
    for (int d = 0; d < n; d++)
        chain = fmaf(x[d], y[d], chain);
    return chain;
}

DC_INLINE float dc_scan_inverse_length(float sum_of_squares)
{
    return 1.0f / sqrtf(sum_of_squares + 1e-6f);
}

DC_INLINE bool dc_scan_is_chunked(const dc_scan_lane *l)
{
    return l->args->in_chunks && l->sequence.is_prefill;
}

DC_INLINE float dc_scan_log_decay(const dc_scan_lane *l, int position)
{
    const dc_scan_args *a = l->args;
    int own = (a->first_head + l->head) * a->shape.group + l->member;
    float x = dc_scan_input(l, position, 0, a->shape.key_dim + l->member) + a->step_biases[own];
    float softplus = x > 20.0f ? x : dc_log(1.0f + dc_exp(x));
    return -dc_exp(a->log_rates[own]) * softplus;
}

DC_INLINE float dc_scan_beta(const dc_scan_lane *l, int position)
{
    return dc_activate(dc_scan_input(l, position, 1, l->args->shape.key_dim + l->member),
                       DC_LOGISTIC);
}

/* The state that takes in `position`. */
DC_INLINE float *dc_scan_state(const dc_scan_lane *l, int position)
{
    const dc_scan_args *a = l->args;
    size_t slot = position >= l->sequence.keep ? l->sequence.scratch : l->sequence.state;
    return a->states + ((slot * a->kv.n_heads + l->head) * a->shape.group + l->member) *
                           a->shape.key_dim * a->shape.value_dim;
}

/* The state before `position`, or NULL for zeros. */
DC_INLINE const float *dc_scan_state_before(const dc_scan_lane *l, int position)
{
    bool is_blank = position == l->sequence.start && l->sequence.is_blank;
    return is_blank ? NULL : dc_scan_state(l, position - 1);
}

/* The rows that get a position's result: none while a state catches up, and several for padding. */
DC_INLINE int dc_scan_n_outputs(const dc_scan_lane *l, int position)
{
    return position < l->first ? 0 : position == l->end - 1 ? 1 + l->sequence.n_copies : 1;
}

DC_INLINE float *dc_scan_output(const dc_scan_lane *l, int position, int copy)
{
    const dc_scan_args *a = l->args;
    size_t row = l->sequence.row + position - l->first + copy;
    return a->out +
           ((row * a->kv.n_heads + l->head) * a->shape.group + l->member) * a->shape.value_dim;
}

/* The normalised q and k, by one thread. */
DC_INLINE void dc_scan_unit_vector(float *out, const dc_scan_lane *l, int position,
                                   dc_scan_part part)
{
    int n = l->args->shape.key_dim;
    for (int d = 0; d < n; d++)
        out[d] = dc_scan_convolved(l, position, part, d);
    float scale = dc_scan_inverse_length(dc_scan_dot(out, out, n));
    for (int d = 0; d < n; d++)
        out[d] *= scale;
}

DC_INLINE void dc_scan_put(const dc_scan_lane *l, int position, int j, float chain)
{
    for (int copy = 0; copy < dc_scan_n_outputs(l, position); copy++)
        dc_scan_output(l, position, copy)[j] =
            dc_round(chain / sqrtf((float)l->args->shape.key_dim), l->args->kv.dtype);
}

/* One step of the recurrence, in column j. */
DC_INLINE void dc_scan_column(const dc_scan_lane *l, int position, const float *q, const float *k,
                              int j)
{
    int n = l->args->shape.key_dim, width = l->args->shape.value_dim;
    const float *from = dc_scan_state_before(l, position);
    float *to = dc_scan_state(l, position);
    float decay = dc_exp(dc_scan_log_decay(l, position)), known = 0.0f, result = 0.0f;
    for (int d = 0, at = j; d < n; d++, at += width) {
        to[at] = (from ? from[at] : 0.0f) * decay;
        known = fmaf(to[at], k[d], known);
    }
    float delta =
        (dc_scan_convolved(l, position, DC_SCAN_V, j) - known) * dc_scan_beta(l, position);
    for (int d = 0, at = j; d < n; d++, at += width) {
        to[at] = fmaf(k[d], delta, to[at]);
        result = fmaf(to[at], q[d], result);
    }
    dc_scan_put(l, position, j, result);
}

#endif
