/* packer.h: lays quantised weights out as packed.h says, in host memory. */
#ifndef DC_PACKER_H
#define DC_PACKER_H

#include "kernels/packed.h"
#include "kernels/weights.h"

/* False unless all columns are quantised, and alike. */
bool dc_packer_plan(dc_packed *out, const dc_weights *weights);

typedef struct {
    dc_packed *to; /* of the plan's size */
    const dc_weights *from;
} dc_packer;

/* After the first call, the second takes any range of panels, on any thread. */
void dc_packer_begin(const dc_packer *packer, const dc_packed *plan);
void dc_packer_fill(const void *packer, size_t begin, size_t end);

#endif
