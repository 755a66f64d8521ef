/* Small products of matrices that lie in plain rows, for the scan and for latent attention. A tile
 * keeps its chains in registers. */
#include "kernels/cpu/simd/simd.h"

enum { TILE_ROWS = 4, TILE_VECTORS = VEC_REGISTERS / 8, ROW_VECTORS = 4 };

DC_INLINE void extend_tile(const small_product *p, size_t row, size_t column, int rows,
                           int n_vectors)
{
    vec chains[TILE_ROWS][ROW_VECTORS];
    float *sums = p->sums + row * p->sum_stride + column;
    const float *factors = p->factors + row * p->factor_strides[0], *terms = p->terms + column;
    UNROLL
    for (int i = 0; i < rows; i++) {
        UNROLL
        for (int v = 0; v < n_vectors; v++)
            chains[i][v] =
                p->is_new ? vec_splat(0.0f) : vec_load(&sums[i * p->sum_stride + (size_t)v * VEC]);
    }
    for (size_t t = 0; t < (size_t)p->n; t++) {
        UNROLL
        for (int v = 0; v < n_vectors; v++) {
            vec term = vec_load(&terms[t * p->term_stride + (size_t)v * VEC]);
            UNROLL
            for (int i = 0; i < rows; i++)
                chains[i][v] =
                    vec_fma(vec_splat(factors[i * p->factor_strides[0] + t * p->factor_strides[1]]),
                            term, chains[i][v]);
        }
    }
    UNROLL
    for (int i = 0; i < rows; i++) {
        UNROLL
        for (int v = 0; v < n_vectors; v++)
            vec_store(&sums[i * p->sum_stride + (size_t)v * VEC], chains[i][v]);
    }
}

static void extend_element(const small_product *p, size_t row, size_t column)
{
    float *sum = &p->sums[row * p->sum_stride + column], chain = p->is_new ? 0.0f : *sum;
    for (size_t t = 0; t < (size_t)p->n; t++)
        chain = fmaf(p->factors[row * p->factor_strides[0] + t * p->factor_strides[1]],
                     p->terms[t * p->term_stride + column], chain);
    *sum = chain;
}

DC_INLINE void extend_rows(const small_product *p, int row, int rows, int n_vectors)
{
    int column = 0;
    for (; n_vectors > 1 && column + n_vectors * VEC <= p->width; column += n_vectors * VEC)
        extend_tile(p, row, column, rows, n_vectors);
    for (; column + VEC <= p->width; column += VEC)
        extend_tile(p, row, column, rows, 1);
    for (; column < p->width; column++)
        for (int i = 0; i < rows; i++)
            extend_element(p, row + i, column);
}

void SIMD(extend_chains)(const small_product *product)
{
    const small_product p = *product; /* which no store can then change */
    int row = 0;
    for (; row + TILE_ROWS <= p.rows; row += TILE_ROWS)
        extend_rows(&p, row, TILE_ROWS, TILE_VECTORS);
    for (; row < p.rows; row++)
        extend_rows(&p, row, 1, ROW_VECTORS);
}
