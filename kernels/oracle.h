/* oracle.h: each op in fp64, with a bound on how far correct fp32 arithmetic can lie from that.
 * It uses libm and none of the kernels' code, so it can tell when they are all wrong alike.
 * Pointers are host memory. The bounds are derived beside the code. */
#ifndef DC_ORACLE_H
#define DC_ORACLE_H

#include "kernels/plan.h"

typedef struct {
    double value, bound;
} dc_exact;

bool dc_exact_admits(dc_exact exact, float result); /* never a NaN */

dc_exact dc_oracle_round(dc_exact x, dc_dtype dtype); /* widens it by one rounding */
dc_exact dc_oracle_add(float a, float b, dc_dtype dtype);

typedef struct {
    double cosine, sine;
    double error; /* the most by which a correct table's entries differ from those */
} dc_turn;

dc_exact dc_oracle_rotate(float x, float partner, dc_turn turn, dc_dtype dtype);
dc_exact dc_oracle_gate(float logit, float y, dc_dtype dtype); /* y times the logistic function */
dc_exact dc_oracle_activate(float x, float factor, dc_activation kind, dc_dtype dtype);
dc_exact dc_oracle_activated(const dc_activate_args *args, size_t i); /* of any kind */
dc_exact dc_oracle_scale(float x, float scale, dc_dtype dtype);

/* One output of a matmul, from plan->terms elements of x and w. */
dc_exact dc_oracle_dot(const float *x, const float *w, float bias, const dc_plan *plan);

/* `parts`, added one by one in `dtype`, in any order. */
dc_exact dc_oracle_reduce(const float *parts, int n, dc_dtype dtype);

/* One row's routing: the slots' ids, or their weights. */
void dc_oracle_select_experts(dc_exact *out, const dc_select_experts_args *args);
void dc_oracle_weigh_experts(dc_exact *out, const dc_weigh_experts_args *args);
dc_exact dc_oracle_expert_score(float logit, float bias);
dc_exact dc_oracle_group_score(const float *scores, int n);

/* The sum of n products, in any order, with each product and each sum rounded to `partial`. */
dc_exact dc_oracle_mix(const float *weights, const float *y, size_t y_stride, int n,
                       dc_dtype partial, dc_dtype dtype);

dc_exact dc_oracle_log_sum(const float *logits, int n);

/* Row 0 of `args`. */
void dc_oracle_norm(dc_exact *out, const dc_norm_args *args);

typedef struct {
    const float *q, *keys, *values; /* key j is at keys + j * stride */
    size_t stride;
    int n_keys, head_dim;
    double scale;
    dc_dtype dtype;
    dc_tensor_cores tensor_cores;
    double softcap;    /* or 0 */
    const float *sink; /* or NULL */

    /* Or NULL. Where keys and values are themselves computed, the most by which that moves each
     * key's product with q, and each value, laid out as those are. */
    const double *chain_errors, *value_errors;
} dc_head;

void dc_oracle_attention(dc_exact *out, const dc_head *head); /* head_dim outputs */
double dc_oracle_attention_roundings(int n_keys); /* the most that one weighted value meets */

#endif
