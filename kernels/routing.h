/* routing.h: the ops of a mixture of experts, one item at a time. They are too small to be worth a
 * kernel of each kind, so every back end loops over these. Compiled as C and as CUDA. */
#ifndef DC_ROUTING_H
#define DC_ROUTING_H

#include "kernels/ops.h"

DC_INLINE float dc_as_rank(float x)
{
    return dc_is_nan(x) ? -INFINITY : x;
}

DC_INLINE void dc_score_experts_row(const dc_score_experts_args *a, size_t row)
{
    const float *logits = a->logits + row * a->n_experts;
    for (int e = 0; e < a->n_experts; e++)
        a->out[row * a->n_experts + e] =
            dc_round(dc_activate(logits[e], DC_LOGISTIC) + a->biases[e], DC_FP32);
}

DC_INLINE void dc_score_groups_row(const dc_score_groups_args *a, size_t row)
{
    const float *scores = a->scores + row * a->n_experts;
    for (int group = 0; group < a->n_groups; group++) {
        float best = -INFINITY, second = -INFINITY;
        for (int i = 0; i < a->n_experts / a->n_groups; i++, scores++) {
            second = dc_max(second, *scores > best ? best : *scores);
            best = dc_max(best, *scores);
        }
        a->out[row * a->n_groups + group] = dc_round(best + second, DC_FP32);
    }
}

DC_INLINE bool dc_is_in_kept_group(const dc_select_experts_args *a, size_t row, int expert)
{
    if (!a->groups) return true;
    const float *groups = a->groups + row * a->n_groups;
    int own = expert / (a->n_experts / a->n_groups), n_better = 0;
    for (int other = 0; other < a->n_groups; other++) {
        float x = dc_as_rank(groups[other]), y = dc_as_rank(groups[own]);
        n_better += x > y || (x == y && other < own);
    }
    return n_better < a->n_kept;
}

/* Each slot takes the best expert that comes after the previous slot's. */
DC_INLINE void dc_select_experts_row(const dc_select_experts_args *a, size_t row)
{
    const float *logits = a->logits + row * a->n_experts;
    float previous = INFINITY;
    for (int slot = 0, previous_id = -1; slot < a->n_slots; slot++) {
        float best = -INFINITY;
        int best_id = -1;
        for (int e = 0; e < a->n_experts; e++) {
            float x = dc_as_rank(logits[e]);
            bool is_left = x < previous || (x == previous && e > previous_id);
            if (!is_left || (best_id >= 0 && x <= best) || !dc_is_in_kept_group(a, row, e))
                continue;
            best = x;
            best_id = e;
        }
        a->out[row * a->n_slots + slot] = (float)best_id;
        previous = best;
        previous_id = best_id;
    }
}

DC_INLINE void dc_weigh_by_logistic(const dc_weigh_experts_args *a, size_t row)
{
    const float *logits = a->logits + row * a->n_experts, *experts = a->experts + row * a->n_slots;
    float sum = 0.0f;
    for (int slot = 0; slot < a->n_slots; slot++)
        sum += dc_activate(logits[(int)experts[slot]], DC_LOGISTIC);
    sum = a->among_chosen ? sum + 1e-20f : 1.0f;
    for (int slot = 0; slot < a->n_slots; slot++)
        a->out[row * a->n_slots + slot] = dc_round(
            dc_activate(logits[(int)experts[slot]], DC_LOGISTIC) / sum * a->scale, a->dtype);
}

DC_INLINE void dc_weigh_experts_row(const dc_weigh_experts_args *a, size_t row)
{
    if (a->scale != 0) {
        dc_weigh_by_logistic(a, row);
        return;
    }
    const float *logits = a->logits + row * a->n_experts, *experts = a->experts + row * a->n_slots;
    float max = logits[(int)experts[0]], sum = 0.0f;
    for (int i = 0; i < (a->among_chosen ? a->n_slots : a->n_experts); i++)
        sum += dc_exp(logits[a->among_chosen ? (int)experts[i] : i] - max);
    for (int slot = 0; slot < a->n_slots; slot++)
        a->out[row * a->n_slots + slot] =
            dc_round(dc_exp(logits[(int)experts[slot]] - max) / sum, a->dtype);
}

DC_INLINE void dc_add_bias_element(const dc_add_bias_args *a, size_t row, int column)
{
    size_t at = row * a->width + column, expert = (int)a->experts[row];
    a->out[at] = dc_round(a->x[at] + a->biases[expert * a->width + column], a->dtype);
}

DC_INLINE void dc_first_use_of(const dc_first_use_args *a, size_t expert)
{
    int i = 0;
    while (i < a->n && a->experts[i] != (float)(int)expert)
        i++;
    a->out[expert] = (float)i;
}

DC_INLINE bool dc_combines_slot(const dc_combine_args *a, size_t row, int slot)
{
    if (!a->is_partial) return true;
    int expert = (int)a->experts[row * a->n_slots + slot];
    return expert >= a->first_expert && expert < a->end_expert;
}

/* The slot that is added after the one whose turn was *done, which starts as -1. */
DC_INLINE int dc_next_slot(const dc_combine_args *a, size_t row, int n_done, float *done)
{
    int slot = n_done;
    float next = INFINITY;
    for (int s = 0; a->turns && s < a->n_slots; s++) {
        float own = a->turns[(int)a->experts[row * a->n_slots + s]];
        if (own <= *done || own >= next) continue;
        next = own;
        slot = s;
    }
    *done = next;
    return slot;
}

DC_INLINE float dc_slot_weight(const dc_combine_args *a, size_t row, int slot)
{
    float weight = a->weights[row * a->n_slots + slot];
    return a->logistic ? dc_activate(weight, DC_LOGISTIC) : weight;
}

DC_INLINE void dc_combine_element(const dc_combine_args *a, size_t row, int column)
{
    const float *y = a->y + row * a->n_slots * a->width + column;
    float sum = 0.0f, done = -1.0f;
    for (int turn = 0; turn < a->n_slots; turn++) {
        int slot = dc_next_slot(a, row, turn, &done);
        if (!dc_combines_slot(a, row, slot)) continue;
        float w = dc_slot_weight(a, row, slot), term = y[(size_t)slot * a->width];
        sum =
            a->turns ? dc_round(sum + dc_round(w * term, a->dtype), a->dtype) : fmaf(w, term, sum);
    }
    a->out[row * a->width + column] = dc_round(sum, a->dtype);
}

#endif
