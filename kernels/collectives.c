/* How host memory gets from a rank's process to the others. */
#include "kernels/collectives.h"

static bool can_send(const dc_comm *comm)
{
    return comm->world && !comm->devices[comm->own.first]->failed;
}

void dc_comm_report(const dc_comm *comm, int rank, void *bytes, size_t size)
{
    if (can_send(comm)) dc_world_report(comm->world, rank, bytes, size);
}

void dc_comm_fetch(const dc_comm *comm, int rank, void *to, const void *memory, size_t offset,
                   size_t size)
{
    if (size && memory)
        dc_device_download(comm->devices[rank], to, (const char *)memory + offset, size);
    dc_comm_report(comm, rank, to, size);
}

void dc_comm_share(const dc_comm *comm, void *bytes, size_t size)
{
    if (can_send(comm)) dc_world_share(comm->world, 0, bytes, size);
}

void dc_comm_publish(const dc_comm *comm, void *to, const void *memory, size_t offset, size_t size)
{
    dc_comm_fetch(comm, 0, to, memory, offset, size);
    dc_comm_share(comm, to, size);
}
