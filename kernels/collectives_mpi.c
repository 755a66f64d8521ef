/* Collectives through MPI, by way of host memory, so they serve any device. */
#include "base/mem.h"
#include "kernels/collectives.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

static dc_device *own_device(const dc_comm *comm)
{
    return comm->devices[comm->own.first];
}

/* `shards` are the ranks' columns of `rows` rows, end to end. */
static void interleave(float *whole, const float *shards, const dc_span *columns, int n_ranks,
                       size_t rows, size_t width)
{
    for (const dc_span *span = columns; span < columns + n_ranks; span++)
        for (size_t row = 0; row < rows; row++, shards += span->count)
            memcpy(whole + row * width + span->first, shards, span->count * sizeof *whole);
}

static void mpi_all_gather(dc_comm *comm, float *const *wholes, float *const *shards,
                           const dc_span *columns, int rows, int width)
{
    dc_device *device = own_device(comm);
    size_t n = (size_t)rows * width;
    if (n > INT_MAX)
        dc_device_fail(device, "%d rows of %d are too many for MPI; set engine.prefill_chunk", rows,
                       width);
    if (device->failed) return;
    int rank = comm->own.first, counts[DC_MAX_RANKS] = { 0 };
    for (int r = 0; r < comm->n_ranks; r++)
        counts[r] = rows * columns[r].count;
    float *staged = dc_alloc(2 * n, sizeof *staged), *received = staged + n;
    dc_device_download(device, staged, shards[rank], counts[rank] * sizeof *staged);
    if (!device->failed) dc_world_gather(comm->world, received, staged, counts);
    if (wholes[rank]) {
        interleave(staged, received, columns, comm->n_ranks, rows, width);
        dc_device_upload(device, wholes[rank], staged, n * sizeof *staged);
    }
    free(staged);
}

static void mpi_all_reduce(dc_comm *comm, float *const *parts, size_t n, dc_dtype dtype)
{
    dc_device *device = own_device(comm);
    float *part = parts[comm->own.first], *staged = dc_alloc(n, sizeof *staged);
    dc_device_download(device, staged, part, n * sizeof *staged);
    if (!device->failed) dc_world_sum(comm->world, staged, n, dtype);
    dc_device_upload(device, part, staged, n * sizeof *staged);
    free(staged);
}

static dc_status mpi_wait(dc_comm *comm, dc_error *err)
{
    return dc_device_wait(own_device(comm), err);
}

static void mpi_close(dc_comm *comm)
{
    free(comm);
}

dc_comm *dc_comm_mpi(dc_device *device, const dc_world *world)
{
    static const dc_collectives calls = { "mpi",          DC_REDUCE_MPI, mpi_all_gather,
                                          mpi_all_reduce, mpi_wait,      mpi_close };
    dc_comm *comm = dc_alloc(1, sizeof *comm);
    *comm = (dc_comm){ &calls, world->size, { world->rank, 1 }, world };
    comm->devices[world->rank] = device;
    snprintf(comm->library, sizeof comm->library, "%s", world->library);
    return comm;
}
