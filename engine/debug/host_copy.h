/* host_copy.h: one tap on the host, as each rank has it. Ranks that hold the same columns
 * nearly always hold the same bits, so one copy serves all but those that differ. */
#ifndef DC_HOST_COPY_H
#define DC_HOST_COPY_H

#include "engine/exec/pass.h"

typedef struct {
    float *whole;               /* each column from its owner */
    float *apart[DC_MAX_RANKS]; /* the same with a rank's own columns, if those differ; or NULL */
} dc_host_copy;

/* Both download the pass's current tap. Before an all-reduce, every rank's tensor is apart. */
void dc_host_copy_take(dc_host_copy *copy, const dc_pass *pass);
void dc_host_copy_take_parts(dc_host_copy *copy, const dc_pass *pass);

/* For a tap that the host computes, in order of its outputs. */
void dc_host_copy_put_row(dc_host_copy *copy, const dc_pass *pass, int output, const float *row);

void dc_host_copy_release(dc_host_copy *copy); /* accepts a zeroed one */

static inline const float *dc_host_copy_of(const dc_host_copy *copy, int rank)
{
    return copy->apart[rank] ? copy->apart[rank] : copy->whole;
}

#endif
