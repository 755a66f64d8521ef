#include "base/mem.h"
#include "kernels/collectives.h"

static void local_all_gather(dc_comm *comm, float *const *wholes, float *const *shards,
                             const dc_span *columns, int rows, int width)
{
    dc_device_fork(comm->devices[0]);
    for (int to = 0; to < comm->n_ranks; to++) {
        for (int from = 0; wholes[to] && from < comm->n_ranks; from++)
            DC_RUN(comm->devices[0], copy, .out = wholes[to] + columns[from].first,
                   .x = shards[from], .rows = rows, .width = columns[from].count,
                   .out_stride = width, .x_stride = columns[from].count);
    }
    dc_device_join(comm->devices[0]);
}

static void local_all_reduce(dc_comm *comm, float *const *parts, size_t n, dc_dtype dtype)
{
    dc_device *device = comm->devices[0];
    dc_ring_sum_args sum = { .out = parts[0], .n = n, .n_ranks = comm->n_ranks, .dtype = dtype };
    for (int rank = 0; rank < comm->n_ranks; rank++)
        sum.parts[rank] = parts[rank];
    if (!device->failed) device->ops->ring_sum(device, &sum);
    for (int rank = 1; rank < comm->n_ranks; rank++)
        DC_RUN(device, copy, .out = parts[rank], .x = parts[0], .rows = 1, .width = (int)n);
}

static dc_status local_wait(dc_comm *comm, dc_error *err)
{
    return dc_device_wait(comm->devices[0], err);
}

static void local_close(dc_comm *comm)
{
    free(comm);
}

dc_comm *dc_comm_local(dc_device *device, int n_ranks)
{
    static const dc_collectives calls = { "local",          DC_REDUCE_RING, local_all_gather,
                                          local_all_reduce, local_wait,     local_close };
    dc_comm *comm = dc_alloc(1, sizeof *comm);
    comm->calls = &calls;
    comm->n_ranks = comm->own.count = n_ranks;
    for (int rank = 0; rank < n_ranks; rank++)
        comm->devices[rank] = device;
    return comm;
}
