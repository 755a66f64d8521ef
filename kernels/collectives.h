/* collectives.h: what the ranks of a tensor-parallel model exchange. One thread drives all ranks
 * of a process, so a call takes each one's buffer, by rank; those of other processes are not read.
 * Like ops, calls are queued and fail through the devices. */
#ifndef DC_COLLECTIVES_H
#define DC_COLLECTIVES_H

#include "kernels/device.h"
#include "kernels/mpi/world.h"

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
    /* Waits for all that is queued on this process's ranks. */
    dc_status (*wait)(dc_comm *comm, dc_error *err);
    void (*close)(dc_comm *comm);
} dc_collectives;

struct dc_comm {
    const dc_collectives *calls;
    int n_ranks;
    dc_span own;                      /* the ranks of this process */
    const dc_world *world;            /* NULL if those are all; borrowed */
    dc_device *devices[DC_MAX_RANKS]; /* borrowed; NULL for the ranks of other processes */
    char library[64];                 /* and its version, or "" */
};

/* Any number of ranks on one device. */
dc_comm *dc_comm_local(dc_device *device, int n_ranks);

/* One rank in each process. */
dc_comm *dc_comm_mpi(dc_device *device, const dc_world *world);

/* The process of rank 0 leads: it alone learns what every rank has, to record and to judge it. */
static inline bool dc_comm_leads(const dc_comm *comm)
{
    return comm->own.first == 0;
}

/* Every process makes these calls, after a wait. One whose device has failed sends nothing more,
 * and its exit ends the others. `memory` is on the rank's device, and so NULL in other processes.
 *
 * The leader gets a rank's host memory; the leader gets its device memory; all get rank 0's
 * host memory; all get its device memory. */
void dc_comm_report(const dc_comm *comm, int rank, void *bytes, size_t size);
void dc_comm_fetch(const dc_comm *comm, int rank, void *to, const void *memory, size_t offset,
                   size_t size);
void dc_comm_share(const dc_comm *comm, void *bytes, size_t size);
void dc_comm_publish(const dc_comm *comm, void *to, const void *memory, size_t offset, size_t size);

#endif
