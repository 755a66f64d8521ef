/* vectors.h: the probe's inner loops. Each gives the same bits with every instruction set. */
#ifndef DC_LLAMA_VECTORS_H
#define DC_LLAMA_VECTORS_H

#include <stdint.h>

typedef struct {
    double value;
    float slack;
} dc_dot_result;

/* The sum of w[i] * x[i] in fp64, and that of |w[i]| * slack[i].
 * Order: lane l adds the products l, l + 16, ...; then lane l adds lane l + s for s = 8, 4, 2, 1;
 * then the last n % 16 products follow. */
dc_dot_result dc_dot(const float *w, const double *x, const float *slack, int n);

/* sums[i] += weight * v[i], and slacks[i] += slack * |v[i]|. */
void dc_add_weighted(double *sums, float *slacks, const float *v, double weight, float slack,
                     int n);

float dc_largest_magnitude(const float *x, int n);
void dc_widen_fp16(float *out, const uint16_t *halves, int64_t n);

/* dc_fingerprint, from a table of its keys. */
uint64_t dc_keyed_sum(const float *row, const uint64_t *keys, int n);

#endif
