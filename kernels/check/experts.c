/* The cases for mixtures of experts. */
#include "kernels/check/trial.h"

/* Distinct experts for each row. */
static float *random_experts(dc_trial *t, size_t rows, int n_experts, int n_slots)
{
    float *experts = dc_trial_host(t, rows * n_slots, sizeof *experts);
    for (size_t r = 0; r < rows; r++) {
        int first = dc_random_int(&t->random, 0, n_experts - 1), step = r % 2 ? 1 : n_experts - 1;
        for (int slot = 0; slot < n_slots; slot++)
            experts[r * n_slots + slot] = (float)((first + slot * step) % n_experts);
    }
    return experts;
}

/* rows, experts, slots, among the chosen, logistic weights, groups, kept groups. Every other row
 * has a tie for the top, of the experts and of the groups. */
void dc_try_routing(dc_trial *t, const int *shape)
{
    size_t rows = shape[0], n_experts = shape[1], n_slots = shape[2], n = rows * n_slots,
           n_groups = shape[5];
    float *host = dc_trial_values(t, rows * n_experts, 4),
          *groups = n_groups ? dc_trial_values(t, rows * n_groups, 2) : NULL;
    for (size_t r = 1; r < rows; r += 2) {
        host[r * n_experts + 1] = host[r * n_experts + n_experts - 1] = 5;
        for (size_t group = 1; group < n_groups; group++)
            groups[r * n_groups + group] = 3;
    }
    float *out = dc_trial_output(t, 2 * n), scale = shape[4] ? 2.5f : 0;
    const float *logits = UPLOAD(host, rows * n_experts);
    DC_RUN(t->device, select_experts, out, logits, shape[0], shape[1], shape[2],
           UPLOAD(groups, rows * n_groups), shape[5], shape[6]);
    DC_RUN(t->device, weigh_experts, out + n, logits, out, shape[0], shape[1], shape[2], shape[3],
           t->dtype, scale);
    for (size_t r = 0; r < rows; r++, host += n_experts) {
        float ids[DC_MAX_EXPERTS];
        dc_oracle_select_experts(t->exact + r * n_slots,
                                 &(dc_select_experts_args){ NULL, host, 1, shape[1], shape[2],
                                                            groups ? groups + r * n_groups : NULL,
                                                            shape[5], shape[6] });
        for (size_t slot = 0; slot < n_slots; slot++)
            ids[slot] = (float)t->exact[r * n_slots + slot].value;
        dc_oracle_weigh_experts(t->exact + n + r * n_slots,
                                &(dc_weigh_experts_args){ NULL, host, ids, 1, shape[1], shape[2],
                                                          shape[3], t->dtype, scale });
    }
}

/* rows, experts, groups */
void dc_try_scores(dc_trial *t, const int *shape)
{
    size_t n = (size_t)shape[0] * shape[1], n_sums = (size_t)shape[0] * shape[2];
    int size = shape[1] / shape[2];
    const float *host = dc_trial_values(t, n, 9), *biases = dc_trial_values(t, shape[1], 1),
                *x = UPLOAD(host, n);
    float *out = dc_trial_output(t, n + n_sums);
    DC_RUN(t->device, score_experts, out, x, UPLOAD(biases, shape[1]), shape[0], shape[1]);
    DC_RUN(t->device, score_groups, out + n, x, shape[0], shape[1], shape[2]);
    for (size_t i = 0; i < n; i++)
        t->exact[i] = dc_oracle_expert_score(host[i], biases[i % shape[1]]);
    for (size_t i = 0; i < n_sums; i++)
        t->exact[n + i] = dc_oracle_group_score(host + i * size, size);
}

/* tokens, experts, slots, n, k, whether a token's slots share their x */
void dc_try_expert_matmul(dc_trial *t, const int *shape)
{
    size_t rows = (size_t)shape[0] * shape[2], n = shape[3], k = shape[4],
           padded = DC_ROUND_UP(n, DC_PANEL);
    int fan = shape[5] ? shape[2] : 1;
    const float *experts = random_experts(t, shape[0], shape[1], shape[2]);
    const float *x = dc_trial_values(t, rows / fan * k, 1),
                *w = dc_trial_values(t, shape[1] * padded * k, 1);
    dc_plan plan =
        dc_plan_matmul((dc_numerics){ 0, t->dtype, t->tensor_cores }, (int)rows, shape[4]);
    dc_matmul_args args = { dc_trial_output(t, rows * n), .rows = (int)rows, .n = shape[3],
                            .n_experts = shape[1], .fan = fan };
    args.x = UPLOAD(x, rows / fan * k);
    args.experts = UPLOAD(experts, rows);
    args.w = dc_trial_matrix(t, w, shape[1] * (int)padded, shape[4]);
    dc_device_matmul(t->device, args, &plan, false);
    for (size_t i = 0; i < rows * n; i++)
        t->exact[i] = dc_oracle_dot(x + i / n / fan * k,
                                    w + ((size_t)experts[i / n] * padded + i % n) * k, 0, &plan);
}

/* tokens, experts, slots, width */
void dc_try_add_bias(dc_trial *t, const int *shape)
{
    size_t rows = (size_t)shape[0] * shape[2], width = shape[3], n = rows * width;
    const float *experts = random_experts(t, shape[0], shape[1], shape[2]);
    const float *x = dc_trial_values(t, n, 4), *biases = dc_trial_values(t, shape[1] * width, 1);
    float *out = dc_trial_output(t, n);
    DC_RUN(t->device, add_bias, out, UPLOAD(x, n), UPLOAD(biases, shape[1] * width),
           UPLOAD(experts, rows), (int)rows, shape[3], t->dtype);
    for (size_t i = 0; i < n; i++)
        t->exact[i] =
            dc_oracle_add(x[i], biases[(size_t)experts[i / width] * width + i % width], t->dtype);
}

/* rows, experts, slots, width, kind: 0 by slot, 1 by first use, 2 logistic; and the experts
 * from 1 on that a partial sum has */
void dc_try_combine(dc_trial *t, const int *shape)
{
    size_t n_slots = shape[2], width = shape[3], n = shape[0] * n_slots, n_out = shape[0] * width;
    const float *ids = random_experts(t, shape[0], shape[1], shape[2]), *experts = UPLOAD(ids, n);
    float *weights = dc_trial_values(t, n, 3);
    const float *y = dc_trial_values(t, n * width, 2);
    float *out = dc_trial_output(t, n_out + shape[1]);
    DC_RUN(t->device, first_use, out + n_out, experts, (int)n, shape[1]);
    DC_RUN(t->device, combine, .out = out, .y = UPLOAD(y, n * width), .weights = UPLOAD(weights, n),
           .experts = experts, .turns = shape[4] == 1 ? out + n_out : NULL, .rows = shape[0],
           .n_slots = shape[2], .width = shape[3], .logistic = shape[4] == 2, .dtype = t->dtype,
           .is_partial = shape[5], .first_expert = 1, .end_expert = 1 + shape[5]);
    for (size_t i = n; i-- > 0;)
        t->exact[n_out + (size_t)ids[i]] = (dc_exact){ (double)i, 0 };
    for (size_t i = 0; shape[5] && i < n; i++)
        if (ids[i] < 1 || ids[i] > (float)shape[5]) weights[i] = 0;
    for (size_t i = 0; i < n_out; i++) {
        const float *own = weights + i / width * n_slots,
                    *terms = y + i / width * n_slots * width + i % width;
        if (shape[4] == 2 && *own != 0) /* SiLU is x times the logistic function */
            t->exact[i] = dc_oracle_activate(*own, *terms / *own, DC_SILU, t->dtype);
        else if (shape[4] != 2)
            t->exact[i] =
                dc_oracle_mix(own, terms, width, shape[2], shape[4] ? t->dtype : DC_FP32, t->dtype);
    }
}
