/* Both forms are judged as plain attention to the exact keys and values. What a form rounds on its
 * way becomes an error of each score and of each value. */
#include "kernels/latent_oracle.h"

#include "base/mem.h"
#include "kernels/formats.h"

#include <string.h>

static const double U = 0x1p-24;

/* A chain of FMAs, as in oracle.c, and the sum of its products' sizes. */
typedef struct {
    dc_exact exact;
    double sizes;
} chain;

static chain chain_of(const float *x, const float *y, size_t y_stride, int n)
{
    double sum = 0, partial_sums = 0, sizes = 0;
    for (int i = 0; i < n; i++) {
        double product = (double)x[i] * y[i * y_stride];
        sum += product;
        partial_sums += fabs(sum);
        sizes += fabs(product);
    }
    return (chain){ { sum, (U * partial_sums + n * 0x1p-150) / (1 - n * U) }, sizes };
}

struct dc_expansion {
    dc_latent_shape shape;
    const float *latents, *weights;
    float *keys, *values; /* [position][rope_dim + own_dim], rounded to fp32 */
    chain *chains;        /* [position][own_dim + value_dim] */
};

dc_expansion *dc_expansion_new(const float *latents, int n, const float *weights, dc_latent_shape s)
{
    size_t dim = s.rope_dim + s.own_dim, n_columns = s.own_dim + s.value_dim;
    dc_expansion *e = dc_alloc(1, sizeof *e);
    *e = (dc_expansion){ s,
                         latents,
                         weights,
                         dc_alloc(n * dim, sizeof(float)),
                         dc_alloc(n * dim, sizeof(float)),
                         dc_alloc(n * n_columns, sizeof(chain)) };
    for (size_t j = 0; j < (size_t)n; j++) {
        const float *cached = latents + j * (s.rope_dim + s.rank);
        chain *chains = e->chains + j * n_columns;
        for (size_t d = 0; d < n_columns; d++)
            chains[d] = chain_of(cached + s.rope_dim, weights + d * s.rank, 1, s.rank);
        memcpy(e->keys + j * dim, cached, s.rope_dim * sizeof *cached);
        for (int d = 0; d < s.own_dim; d++)
            e->keys[j * dim + s.rope_dim + d] = (float)chains[d].exact.value;
        for (int d = 0; d < s.value_dim; d++)
            e->values[j * dim + d] = (float)chains[s.own_dim + d].exact.value;
    }
    return e;
}

void dc_expansion_free(dc_expansion *e)
{
    if (!e) return;
    free(e->keys);
    free(e->values);
    free(e->chains);
    free(e);
}

/* What a form adds to the errors of plain attention, as dc_head has them. */
typedef struct {
    double *scores, *values;
    int n_keys;
} errors;

/* Each element of a key or a value is a chain that is rounded to the dtype. */
static void allow_expanded(errors out, const dc_expansion *e, const float *q, dc_dtype dtype)
{
    dc_latent_shape s = e->shape;
    for (size_t j = 0; j < (size_t)out.n_keys; j++) {
        const chain *chains = e->chains + j * (s.own_dim + s.value_dim);
        double score = 0, *values = out.values + j * (s.rope_dim + s.own_dim);
        for (int d = 0; d < s.own_dim; d++)
            score += fabsf(q[s.rope_dim + d]) * dc_oracle_round(chains[d].exact, dtype).bound;
        out.scores[j] = fmax(out.scores[j], score);
        for (int d = 0; d < s.value_dim; d++)
            values[d] = fmax(values[d], dc_oracle_round(chains[s.own_dim + d].exact, dtype).bound);
    }
}

/* Each element of the absorbed query is a chain that is rounded to `partial`, and a score is a
 * chain over those. The weighted sum is made of each element of the latents apart, and is rounded
 * and goes through a chain before they cancel. So a value errs by a share of its products' sizes.
 */
static void allow_absorbed(errors out, const dc_expansion *e, const float *q, dc_dtype partial)
{
    dc_latent_shape s = e->shape;
    int width = s.rope_dim + s.rank;
    float *absorbed = dc_alloc(width, sizeof *absorbed);
    double *bounds = dc_alloc(width, sizeof *bounds), floors[DC_MAX_HEAD_DIM] = { 0 },
           share = expm1((dc_oracle_attention_roundings(out.n_keys) + s.rank) * U +
                         dc_formats[partial].unit);
    memcpy(absorbed, q, s.rope_dim * sizeof *q);
    for (int r = 0; r < s.rank; r++) {
        dc_exact x = chain_of(q + s.rope_dim, e->weights + r, s.rank, s.own_dim).exact;
        absorbed[s.rope_dim + r] = (float)x.value;
        bounds[s.rope_dim + r] = dc_oracle_round(x, partial).bound;
        for (int d = 0; d < s.value_dim; d++)
            floors[d] +=
                fabsf(e->weights[(s.own_dim + d) * s.rank + r]) * dc_formats[partial].floor;
    }
    for (size_t j = 0; j < (size_t)out.n_keys; j++) {
        const float *cached = e->latents + j * width;
        const chain *chains = e->chains + j * (s.own_dim + s.value_dim) + s.own_dim;
        double moved = 0, *values = out.values + j * (s.rope_dim + s.own_dim);
        for (int r = s.rope_dim; r < width; r++)
            moved += bounds[r] * fabsf(cached[r]);
        out.scores[j] = fmax(out.scores[j], chain_of(absorbed, cached, 1, width).exact.bound +
                                                moved * (1 + 2 * width * U));
        for (int d = 0; d < s.value_dim; d++)
            values[d] = fmax(values[d], share * chains[d].sizes + floors[d]);
    }
    free(bounds);
    free(absorbed);
}

/* The keys and values that plain attention is given here were themselves rounded to fp32. */
static void allow_own_rounding(errors out, const dc_expansion *e, const float *q)
{
    size_t dim = e->shape.rope_dim + e->shape.own_dim;
    for (size_t i = 0; i < out.n_keys * dim; i++) {
        out.scores[i / dim] += U * fabs((double)q[i % dim] * e->keys[i]);
        out.values[i] += U * fabsf(e->values[i]);
    }
}

void dc_oracle_latent_attention(dc_exact *out, const dc_expansion *e, const float *q, int n_keys,
                                double scale, const dc_plan *plan)
{
    int dim = e->shape.rope_dim + e->shape.own_dim;
    errors added = { dc_alloc(n_keys, sizeof(double)),
                     dc_alloc((size_t)n_keys * dim, sizeof(double)), n_keys };
    if (plan->form != DC_ABSORBED) allow_expanded(added, e, q, plan->dtype);
    if (plan->form != DC_EXPANDED) allow_absorbed(added, e, q, plan->partial);
    allow_own_rounding(added, e, q);
    dc_exact padded[DC_MAX_HEAD_DIM];
    dc_oracle_attention(padded, &(dc_head){ .q = q,
                                            .keys = e->keys,
                                            .values = e->values,
                                            .stride = dim,
                                            .n_keys = n_keys,
                                            .head_dim = dim,
                                            .scale = scale,
                                            .dtype = plan->dtype,
                                            .chain_errors = added.scores,
                                            .value_errors = added.values });
    memcpy(out, padded, e->shape.value_dim * sizeof *out);
    free(added.scores);
    free(added.values);
}
