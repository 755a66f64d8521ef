/* Mixtures of experts: the small ops of routing.h, shared among threads. */
#include "kernels/cpu/simd/simd.h"
#include "kernels/routing.h"

#include <string.h>

#define OVER_ITEMS(name, item, n_items, item_cost)                           \
    static void name##_items(const void *context, size_t begin, size_t end)  \
    {                                                                        \
        for (size_t i = begin; i < end; i++)                                 \
            item(context, i);                                                \
    }                                                                        \
    void SIMD(name)(dc_device * device, const dc_##name##_args *a)           \
    {                                                                        \
        dc_cpu_share(device, name##_items, a, n_items, (size_t)(item_cost)); \
    }

static void add_rounded_products(float *sums, float weight, const float *y, int n, dc_dtype dtype)
{
    enum { STRIP = 256 };
    for (int first = 0; first < n; first += STRIP) {
        float products[STRIP];
        int count = DC_MIN(STRIP, n - first);
        for (int j = 0; j < count; j++)
            products[j] = weight * y[first + j];
        add_segment(sums + first, products, count, dtype);
    }
}

static void combine_row(const dc_combine_args *a, size_t row)
{
    int width = a->width;
    float *restrict out = a->out + row * width, done = -1.0f;
    memset(out, 0, width * sizeof *out);
    for (int turn = 0; turn < a->n_slots; turn++) {
        int slot = dc_next_slot(a, row, turn, &done);
        if (!dc_combines_slot(a, row, slot)) continue;
        const float *y = a->y + (row * a->n_slots + slot) * width;
        float weight = dc_slot_weight(a, row, slot);
        if (a->turns)
            add_rounded_products(out, weight, y, width, a->dtype);
        else
            for (int j = 0; j < width; j++)
                out[j] = fmaf(weight, y[j], out[j]);
    }
    round_all(out, width, a->dtype);
}

static void add_bias_row(const dc_add_bias_args *a, size_t row)
{
    const float *x = a->x + row * a->width, *bias = a->biases + (size_t)a->experts[row] * a->width;
    float *out = a->out + row * a->width;
    for (int column = 0; column < a->width; column++)
        out[column] = x[column] + bias[column];
    round_all(out, a->width, a->dtype);
}

/* clang-format off */
OVER_ITEMS(score_experts, dc_score_experts_row, a->rows, 8L * a->n_experts)
OVER_ITEMS(score_groups, dc_score_groups_row, a->rows, 8L * a->n_experts)
OVER_ITEMS(select_experts, dc_select_experts_row, a->rows, 8L * a->n_slots * a->n_experts)
OVER_ITEMS(weigh_experts, dc_weigh_experts_row, a->rows, 32L * a->n_experts)
OVER_ITEMS(add_bias, add_bias_row, a->rows, a->width)
OVER_ITEMS(first_use, dc_first_use_of, a->n_experts, a->n)
OVER_ITEMS(combine, combine_row, a->rows, (long)a->n_slots * a->width)
/* clang-format on */
