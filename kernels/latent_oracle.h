/* latent_oracle.h: latent attention in fp64, as oracle.h has the other ops. */
#ifndef DC_LATENT_ORACLE_H
#define DC_LATENT_ORACLE_H

#include "kernels/oracle.h"

/* One head's keys and values at positions [0, n), which serve all its queries. It borrows
 * `latents`, [n][rope_dim + rank], and `weights`, [own_dim + value_dim][rank]. */
typedef struct dc_expansion dc_expansion;
dc_expansion *dc_expansion_new(const float *latents, int n, const float *weights,
                               dc_latent_shape shape);
void dc_expansion_free(dc_expansion *expansion); /* accepts NULL */

/* One query's value_dim outputs. The bound is that of the plan's form; for a plan without one, it
 * holds for both. */
void dc_oracle_latent_attention(dc_exact *out, const dc_expansion *expansion, const float *q,
                                int n_keys, double scale, const dc_plan *plan);

#endif
