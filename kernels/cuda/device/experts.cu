/* Mixtures of experts: the small ops of routing.h with a thread to an item, and the sorting that
 * lets a GEMM take each expert's rows together. */
#include "kernels/cuda/device/common.cuh"
#include "kernels/routing.h"

KERNEL(score_experts, dc_score_experts_args, DC_FLAT_THREADS)
{
    if (flat_index() < a.rows) dc_score_experts_row(&a, flat_index());
}

KERNEL(score_groups, dc_score_groups_args, DC_FLAT_THREADS)
{
    if (flat_index() < a.rows) dc_score_groups_row(&a, flat_index());
}

KERNEL(select_experts, dc_select_experts_args, DC_FLAT_THREADS)
{
    if (flat_index() < a.rows) dc_select_experts_row(&a, flat_index());
}

KERNEL(weigh_experts, dc_weigh_experts_args, DC_FLAT_THREADS)
{
    if (flat_index() < a.rows) dc_weigh_experts_row(&a, flat_index());
}

KERNEL(add_bias, dc_add_bias_args, DC_FLAT_THREADS)
{
    size_t row = flat_index() / a.width;
    if (row < a.rows) dc_add_bias_element(&a, row, flat_index() % a.width);
}

KERNEL(first_use, dc_first_use_args, DC_FLAT_THREADS)
{
    if (flat_index() < a.n_experts) dc_first_use_of(&a, flat_index());
}

KERNEL(combine, dc_combine_args, DC_FLAT_THREADS)
{
    size_t row = flat_index() / a.width;
    if (row < a.rows) dc_combine_element(&a, row, flat_index() % a.width);
}

/* One block, with a thread to an expert. `order` starts full of -1. */
KERNEL(group_rows, dc_grouped_args, DC_MAX_EXPERTS)
{
    __shared__ int n_tiles[DC_MAX_EXPERTS];
    const dc_matmul_args &m = a.matmul;
    float expert = (float)threadIdx.x;
    int n_rows = 0, at = 0;
    for (int row = 0; row < m.rows; row++)
        n_rows += m.experts[row] == expert;
    n_tiles[threadIdx.x] = DC_CEIL_DIV(n_rows, DC_SMALL_TILE_ROWS);
    __syncthreads();
    for (int earlier = 0; earlier < threadIdx.x; earlier++)
        at += n_tiles[earlier] * DC_SMALL_TILE_ROWS;
    for (int row = 0; row < m.rows; row++)
        if (m.experts[row] == expert) a.order[at++] = row;
}
