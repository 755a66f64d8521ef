/* collectives.h: what the ranks of a tensor-parallel model exchange. One thread drives all ranks,
 * so a call takes every rank's buffer. Like ops, calls are queued and fail through the devices. */
#ifndef DC_COLLECTIVES_H
#define DC_COLLECTIVES_H

#include "kernels/device.h"

typedef struct {
    int first, count;
} dc_span;

typedef struct dc_comm dc_comm;

typedef struct {
    const char *name;
    dc_reduction reduction;
    /* Rank r has columns[r] of a tensor in shards[r]. Each wholes[r] that is not NULL receives all
     * `width` columns. No arithmetic is done. */
    void (*all_gather)(dc_comm *comm, float *const *wholes, float *const *shards,
                       const dc_span *columns, int rows, int width);
    /* Each of `parts` becomes their sum, which is made in `dtype`. */
    void (*all_reduce)(dc_comm *comm, float *const *parts, size_t n, dc_dtype dtype);
    /* Waits for all that is queued on all ranks. */
    dc_status (*wait)(dc_comm *comm, dc_error *err);
    void (*close)(dc_comm *comm);
} dc_collectives;

struct dc_comm {
    const dc_collectives *calls;
    int n_ranks;
    dc_device *devices[DC_MAX_RANKS]; /* borrowed */
    char library[32];                 /* and its version, or "" */
};

/* Any number of ranks on one device. */
dc_comm *dc_comm_local(dc_device *device, int n_ranks);

#endif
