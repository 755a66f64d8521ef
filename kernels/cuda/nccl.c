/* Collectives through NCCL, a GPU a rank. Communicators do not block, and nothing here waits
 * without a deadline, so a stuck collective can be aborted and becomes an error. */
#include "base/clock.h"
#include "kernels/cuda/internal.h"

#include <assert.h>
#include <nccl.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>

/* clang-format off */
#define EACH_CALL(X) \
    X(ncclGetVersion) X(ncclGetErrorString) X(ncclGetUniqueId) X(ncclCommInitRankConfig) \
    X(ncclCommGetAsyncError) X(ncclCommAbort) X(ncclCommFinalize) X(ncclCommDestroy) \
    X(ncclGroupStart) X(ncclGroupEnd) X(ncclAllGather) X(ncclAllReduce)
/* clang-format on */

typedef struct {
    EACH_CALL(DC_FUNCTION)
} library;

static library nccl;

typedef struct {
    int rank;
    dc_gpu *gpu;
    ncclComm_t comm; /* NULL once it is aborted */
    dc_buffer sent, received;
} member;

typedef struct {
    dc_comm comm;
    member members[DC_MAX_RANKS]; /* those of this process */
    double deadline_s;
    bool has_failed;
} clique;

#define EACH_MEMBER(m, c) \
    for (member *m = (c)->members; m < (c)->members + (c)->comm.own.count; m++)

dc_status dc_nccl_version(char out[32], dc_error *err)
{
#define SYMBOL(name) DC_SYMBOL(library, name)
    static const dc_symbol symbols[] = { EACH_CALL(SYMBOL){ NULL } };
    int version = 0;
    if (!dc_library_open(&nccl, "libnccl.so.2", symbols, err))
        return dc_fail(err, "NCCL cannot be opened (%s)", err->message);
    if (nccl.ncclGetVersion(&version) != ncclSuccess)
        return dc_fail(err, "NCCL does not tell its version");
    snprintf(out, 32, "NCCL %d.%d.%d", version / 10000, version / 100 % 100, version % 100);
    return DC_OK;
}

/* Only marks the devices: a group may still be open. */
static void check(clique *c, ncclResult_t result, const char *what)
{
    if (result == ncclSuccess || result == ncclInProgress) return;
    dc_device_fail(c->comm.devices[c->comm.own.first], "%s: %s (NCCL_DEBUG=WARN tells more)", what,
                   nccl.ncclGetErrorString(result));
}

#define NCCL(c, call, ...) check(c, nccl.call(__VA_ARGS__), #call)

/* One rank's failure is every rank's. False if there has been one. */
static bool is_healthy(clique *c)
{
    const dc_device *failed = NULL;
    for (int r = 0; r < c->comm.n_ranks && !failed; r++)
        if (c->comm.devices[r] && c->comm.devices[r]->failed) failed = c->comm.devices[r];
    if (!failed || c->has_failed) return !failed;
    c->has_failed = true;
    EACH_MEMBER (m, c) {
        dc_device_fail(&m->gpu->device, "%s", failed->error.message);
        dc_cu.cuCtxSetCurrent(m->gpu->context);
        if (m->comm) nccl.ncclCommAbort(m->comm);
        m->comm = NULL;
    }
    return false;
}

static bool is_busy(clique *c, member *m, bool on_gpu)
{
    ncclResult_t state = ncclSuccess;
    NCCL(c, ncclCommGetAsyncError, m->comm, &state);
    check(c, state, "a collective failed");
    if (state == ncclInProgress || !on_gpu || !dc_gpu_enter(m->gpu)) return state == ncclInProgress;
    CUresult result = dc_cu.cuStreamQuery(m->gpu->stream);
    return result == CUDA_ERROR_NOT_READY || !dc_gpu_check(m->gpu, result, "cuStreamQuery");
}

/* Until NCCL has queued all that it was given and, if `on_gpu`, until the GPUs have done it. */
static bool await(clique *c, bool on_gpu)
{
    double deadline = dc_seconds() + c->deadline_s;
    while (is_healthy(c)) {
        member *busy = NULL;
        EACH_MEMBER (m, c)
            if (is_busy(c, m, on_gpu) && !busy) busy = m;
        if (!busy) break;
        if (dc_seconds() > deadline)
            dc_device_fail(&busy->gpu->device,
                           "rank %d was still waiting for a collective after %g s (half of "
                           "engine.timeout), so NCCL was aborted",
                           busy->rank, c->deadline_s);
        sched_yield();
    }
    return is_healthy(c);
}

static bool end_group(clique *c)
{
    check(c, nccl.ncclGroupEnd(), "ncclGroupEnd");
    return await(c, false);
}

/* What NCCL puts into a stream must come after the launches that are still in our queue. */
static bool start_group(clique *c)
{
    EACH_MEMBER (m, c)
        dc_gpu_enter(m->gpu);
    if (is_healthy(c)) check(c, nccl.ncclGroupStart(), "ncclGroupStart");
    return is_healthy(c);
}

/* NCCL gathers equal counts, so each shard is padded to the widest. */
static void nccl_all_gather(dc_comm *comm, float *const *wholes, float *const *shards,
                            const dc_span *columns, int rows, int width)
{
    clique *c = (clique *)comm;
    int widest = 0;
    for (int r = 0; r < comm->n_ranks; r++)
        widest = DC_MAX(widest, columns[r].count);
    size_t count = (size_t)rows * widest;
    EACH_MEMBER (m, c) {
        dc_device *device = &m->gpu->device;
        int n = columns[m->rank].count;
        dc_buffer_reserve(device, &m->received, comm->n_ranks * count * sizeof(float));
        float *sent = dc_buffer_reserve(device, &m->sent, count * sizeof(float));
        DC_RUN(device, copy, .out = sent, .x = shards[m->rank], .rows = rows, .width = n,
               .out_stride = widest, .x_stride = n);
    }
    if (!start_group(c)) return;
    EACH_MEMBER (m, c)
        NCCL(c, ncclAllGather, m->sent.memory, m->received.memory, count, ncclFloat32, m->comm,
             m->gpu->stream);
    if (!end_group(c)) return;
    EACH_MEMBER (m, c) {
        for (int from = 0; wholes[m->rank] && from < comm->n_ranks; from++)
            DC_RUN(&m->gpu->device, copy, .out = wholes[m->rank] + columns[from].first,
                   .x = (float *)m->received.memory + from * count, .rows = rows,
                   .width = columns[from].count, .out_stride = width, .x_stride = widest);
    }
}

static void nccl_all_reduce(dc_comm *comm, float *const *parts, size_t n, dc_dtype dtype)
{
    static const ncclDataType_t types[] = {
        [DC_FP32] = ncclFloat32, [DC_FP16] = ncclFloat16, [DC_BF16] = ncclBfloat16
    };
    clique *c = (clique *)comm;
    EACH_MEMBER (m, c)
        dc_gpu_narrow(m->gpu,
                      dc_buffer_reserve(&m->gpu->device, &m->sent, n * dc_dtype_size(dtype)),
                      parts[m->rank], n, dtype);
    if (!start_group(c)) return;
    EACH_MEMBER (m, c)
        NCCL(c, ncclAllReduce, m->sent.memory, m->sent.memory, n, types[dtype], ncclSum, m->comm,
             m->gpu->stream);
    if (!end_group(c)) return;
    EACH_MEMBER (m, c)
        dc_gpu_widen(m->gpu,
                     (dc_cast_args){ parts[m->rank], m->sent.memory, .n = n, .dtype = dtype });
}

static dc_status nccl_wait(dc_comm *comm, dc_error *err)
{
    return await((clique *)comm, true)
               ? DC_OK
               : dc_fail(err, "%s", comm->devices[comm->own.first]->error.message);
}

static void nccl_close(dc_comm *comm)
{
    clique *c = (clique *)comm;
    if (await(c, true) && start_group(c)) {
        EACH_MEMBER (m, c)
            NCCL(c, ncclCommFinalize, m->comm);
        end_group(c);
    }
    EACH_MEMBER (m, c) {
        if (m->comm) nccl.ncclCommDestroy(m->comm);
        m->gpu->comm = NULL;
        dc_device_release(&m->gpu->device, m->sent.memory);
        dc_device_release(&m->gpu->device, m->received.memory);
    }
    free(c);
}

static void join_ranks(clique *c)
{
    ncclUniqueId id = { 0 };
    if (dc_comm_leads(&c->comm)) NCCL(c, ncclGetUniqueId, &id);
    if (c->comm.world && is_healthy(c)) dc_world_share(c->comm.world, 0, &id, sizeof id);
    if (!start_group(c)) return;
    EACH_MEMBER (m, c) {
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        config.blocking = 0;
        if (dc_gpu_enter(m->gpu))
            NCCL(c, ncclCommInitRankConfig, &m->comm, c->comm.n_ranks, id, m->rank, &config);
    }
    end_group(c);
}

static dc_status open_clique(dc_comm **out, dc_comm comm, double deadline_s, dc_error *err)
{
    *out = NULL;
    DC_TRY(dc_nccl_version(comm.library, err));
    size_t length = strlen(comm.library);
    if (comm.world)
        snprintf(comm.library + length, sizeof comm.library - length, ", %s", comm.world->library);
    clique *c = dc_alloc(1, sizeof *c);
    *c = (clique){ comm, .deadline_s = deadline_s };
    assert(comm.own.count > 0);
    for (int i = 0; i < comm.own.count; i++) {
        int rank = comm.own.first + i;
        c->members[i] = (member){ rank, (dc_gpu *)comm.devices[rank] };
        c->members[i].gpu->comm = &c->comm;
    }
    join_ranks(c);
    dc_status st = nccl_wait(&c->comm, err);
    if (st == DC_OK)
        *out = &c->comm;
    else
        nccl_close(&c->comm);
    return st;
}

dc_status dc_comm_nccl(dc_comm **out, dc_device *const *devices, int n_ranks, double deadline_s,
                       dc_error *err)
{
    static const dc_collectives calls = { "nccl",          DC_REDUCE_NCCL, nccl_all_gather,
                                          nccl_all_reduce, nccl_wait,      nccl_close };
    dc_comm comm = { &calls, n_ranks, { 0, n_ranks } };
    for (int r = 0; r < n_ranks; r++)
        comm.devices[r] = devices[r];
    return open_clique(out, comm, deadline_s, err);
}

dc_status dc_comm_nccl_over(dc_comm **out, dc_device *device, const dc_world *world,
                            double deadline_s, dc_error *err)
{
    static const dc_collectives calls = { "mpi+nccl",      DC_REDUCE_NCCL, nccl_all_gather,
                                          nccl_all_reduce, nccl_wait,      nccl_close };
    dc_comm comm = { &calls, world->size, { world->rank, 1 }, world };
    comm.devices[world->rank] = device;
    return open_clique(out, comm, deadline_s, err);
}
