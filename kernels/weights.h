/* weights.h: a weight tensor as it lies in host memory, before a back end lays it out its own way.
 * It is seen as n output columns of k elements, whichever way round the checkpoint has it. */
#ifndef DC_WEIGHTS_H
#define DC_WEIGHTS_H

#include "kernels/formats.h"

typedef struct dc_weights {
    const void *bytes; /* borrowed; need not be aligned */
    dc_dtype dtype;    /* in which all values are exact */
    int n, k;
    size_t n_stride, k_stride; /* in elements */

    /* Or the columns from `first` on of several tensors side by side; see dc_weights_join. */
    const struct dc_weights *parts;
    int part_width, first;

    /* Or those of a quantised matrix: column j is its first + j * n_stride, from `first_k` on. */
    const dc_quantised *quantised;
    int first_k;

    const int *order; /* or NULL. Column j is then what order[j] would be without it */
} dc_weights;

dc_weights dc_weights_quantised(const dc_quantised *borrowed, int n);

/* Borrows `parts`, which have one shape, and pads each with zeros to `part_width` columns. The
 * result can be sliced by columns only. */
dc_weights dc_weights_join(const dc_weights *parts, int n_parts, int part_width);

dc_weights dc_weights_slice(dc_weights whole, int first_n, int n, int first_k, int k);
dc_weights dc_weights_transpose(dc_weights w); /* which is a plain array */

/* Writes the k elements of one column to `out`, converted to `dtype`. */
void dc_weights_column(void *out, dc_dtype dtype, const dc_weights *weights, int column);

/* The weights that have that column and are not joined, and its place in them; NULL for padding. */
const dc_weights *dc_weights_owner(const dc_weights *weights, int *column);

/* A whole stored column of quantised weights that are not joined. Freeing `groups` frees both. */
typedef struct {
    dc_group *groups;
    uint8_t *codes;
} dc_decoded;
dc_decoded dc_weights_decode(const dc_weights *weights, int column);

/* Element `i` of a vector, which has k = 1. */
float dc_weights_element(const dc_weights *vector, int i);

#endif
