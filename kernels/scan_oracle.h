/* scan_oracle.h: the gated delta rule in fp64, as oracle.h has the other ops. */
#ifndef DC_SCAN_ORACLE_H
#define DC_SCAN_ORACLE_H

#include "kernels/oracle.h"

/* One head of one sequence. The weights are those of dc_scan_args, on the host. */
typedef struct {
    const float *left, *right; /* its two places in the cache, from position 0 on */
    size_t stride;             /* between positions */
    const float *convolution, *log_rates, *step_biases;
    dc_scan_shape shape;
    int head;
    dc_dtype dtype;
    bool may_be_chunked; /* then the bound holds wherever chunks began, and where none did */
    bool is_decoding;    /* the rows that are asked for were in no chunk, whatever came before */
} dc_scan_head;

/* `out` is [positions from `first` to `end`][group * value_dim]. It starts from position 0, since a
 * state is no input that an op could be given wrong. */
void dc_oracle_scan(dc_exact *out, const dc_scan_head *head, int first, int end);

#endif
