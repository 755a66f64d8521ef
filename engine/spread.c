#include "engine/spread.h"

#include "kernels/cuda/cuda.h"
#include "kernels/mpi/share.h"

#include <sys/utsname.h>
#include <unistd.h>

static json_t *introduce(const dc_device *device, int n_gpus, const dc_world *world)
{
    struct utsname host;
    uname(&host);
    json_t *own = json_pack("{so si ss so ss so*}", "host", dc_json_from_string(host.nodename),
                            "pid", (int)getpid(), "backend", device->backend->name, "device",
                            dc_json_from_string(device->name), "kernels", device->kernels, "gpu",
                            n_gpus ? json_integer(world->local_rank % n_gpus) : NULL);
    dc_error why = { "" };
    char version[32];
    if (n_gpus && world->local_size > n_gpus)
        dc_error_set(&why, "it has %d ranks and %d GPU%s", world->local_size, n_gpus,
                     dc_plural(n_gpus));
    else if (!n_gpus || dc_nccl_version(version, &why) == DC_OK)
        return own;
    json_object_set_new(own, "no_nccl", dc_json_from_string(why.message));
    return own;
}

dc_status dc_spread_connect(dc_placement *p, int n_gpus, const dc_engine_settings *s, dc_error *err)
{
    if (!s->world) return dc_fail(err, "collectives is mpi, but mpirun did not start this engine");
    dc_device *device = p->devices.at[0];
    p->processes = dc_share_all_json(s->world, introduce(device, n_gpus, s->world));
    size_t rank;
    const json_t *other, *without_nccl = NULL;
    json_array_foreach (p->processes, rank, other) {
        if (!dc_streq(dc_json_string(other, "backend"), device->backend->name))
            return dc_fail(err, "the backend is %s here, but %s on %s; set engine.backend",
                           device->backend->name, dc_json_string(other, "backend"),
                           dc_json_string(other, "host"));
        if (!without_nccl && dc_json_at(other, "no_nccl")) without_nccl = other;
    }
    if (n_gpus && s->tp > 1 && !without_nccl)
        return dc_comm_nccl_over(&p->comm, device, s->world, s->timeout / 2.0, err);
    if (s->tp > 1 && without_nccl)
        DC_PUSH(p->notes,
                dc_format("the GPUs are connected by MPI, through host memory, since %s cannot use "
                          "NCCL: %s",
                          dc_json_string(without_nccl, "host"),
                          dc_json_string(without_nccl, "no_nccl")));
    p->comm = dc_comm_mpi(device, s->world);
    return DC_OK;
}
