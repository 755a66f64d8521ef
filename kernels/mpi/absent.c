/* What stands in for world.c where the build found no mpi.h. No world can be joined, so nothing
 * reaches the calls that need one. */
#include "kernels/mpi/world.h"

#ifndef DC_HAVE_MPI
#include <stdlib.h>

dc_status dc_world_check_build(dc_error *err)
{
    return dc_fail(err, "detcheck was built without Open MPI; install it (on Debian, "
                        "libopenmpi-dev) and run make again");
}

dc_status dc_world_join(dc_world *out, dc_error *err)
{
    return dc_world_check_build(err);
}

void dc_world_leave(void)
{
    abort();
}

void dc_world_share(const dc_world *world, int from, void *bytes, size_t size)
{
    abort();
}

void dc_world_report(const dc_world *world, int from, void *bytes, size_t size)
{
    abort();
}

void dc_world_gather(const dc_world *world, float *all, const float *own, const int *counts)
{
    abort();
}

void dc_world_sum(const dc_world *world, float *values, size_t n, dc_dtype dtype)
{
    abort();
}
#endif
