/* The part of NCCL that detcheck calls, for one thread that drives all ranks, or for a process a
 * rank. It enforces the documented rules: one rank a GPU, groups, matching calls, and polling after
 * ncclInProgress. Its ring is invented, and only shares the real one's dependence on offset and
 * size. */
#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

#include "base/text.h"
#include "kernels/dtype.h"
#include "tools/gpusim/fabric.h"
#include "tools/gpusim/gpusim.h"

#include <assert.h>
#include <string.h>
#include <unistd.h>

enum { MAX_RANKS = FABRIC_MAX_RANKS, POLLS_IN_PROGRESS = 2 };

struct ncclComm {
    int rank, n_ranks, device;
    bool blocking, is_aborted, is_finalized;
    int polls_left; /* before it leaves ncclInProgress */
    ncclResult_t async_error;
    ncclUniqueId id;
    fabric *fabric; /* NULL unless the other ranks are in other processes */
};

typedef struct {
    ncclComm_t comm;
    enum { INIT, ALL_GATHER, ALL_REDUCE, FINALIZE } kind;
    const void *from;
    void *to;
    size_t count;
    dc_dtype dtype;
    cudaStream_t stream;
} call;

typedef struct {
    call calls[MAX_RANKS]; /* by rank */
    bool has_arrived[MAX_RANKS], is_done;
    int number, n_left;
} collective;

static struct {
    int depth, n_collectives;
    DC_LIST(call) calls;
    DC_LIST(ncclComm_t) comms; /* never freed, so that queued work can look at them */
} library;

#define REQUIRE(condition, why)                                         \
    do {                                                                \
        if (condition) break;                                           \
        gpusim_fail(CUDA_ERROR_INVALID_VALUE, "%s: %s", __func__, why); \
        return ncclInvalidUsage;                                        \
    } while (0)

ncclResult_t ncclGetVersion(int *version)
{
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    return result == ncclRemoteError ? "a simulated link failed" : gpusim_fault();
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    *id = (ncclUniqueId){ 0 };
    REQUIRE(fabric_create(id->internal, sizeof id->internal), "there is no memory to share");
    return ncclSuccess;
}

static ncclResult_t add_call(call c)
{
    REQUIRE(c.comm->polls_left == 0, "the communicator is still in progress");
    REQUIRE(!c.comm->is_aborted && !c.comm->is_finalized && !c.comm->async_error,
            "the communicator has ended or failed");
    REQUIRE(library.depth > 0, "one thread that drives several ranks needs a group");
    DC_PUSH(library.calls, c);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int n_ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t *config)
{
    REQUIRE(config->size == sizeof *config && config->magic == 0xcafebeef,
            "the config is not from NCCL_CONFIG_INITIALIZER");
    REQUIRE(n_ranks <= MAX_RANKS && rank >= 0 && rank < n_ranks && gpusim_current_device() >= 0,
            "no such rank, or no context");
    *comm = dc_memdup(&(struct ncclComm){ rank, n_ranks, gpusim_current_device(),
                                          config->blocking != 0, .id = id },
                      1, sizeof **comm);
    DC_PUSH(library.comms, *comm);
    return add_call((call){ *comm, INIT });
}

static ncclResult_t add_collective(call c, ncclDataType_t type)
{
    REQUIRE(type == ncclFloat32 || type == ncclFloat16 || type == ncclBfloat16,
            "that type is not simulated");
    REQUIRE(gpusim_stream_device(c.stream) == c.comm->device,
            "the stream belongs to another device");
    c.dtype = type == ncclFloat32 ? DC_FP32 : type == ncclFloat16 ? DC_FP16 : DC_BF16;
    return add_call(c);
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream)
{
    return add_collective((call){ comm, ALL_GATHER, from, to, count, .stream = stream }, type);
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    REQUIRE(op == ncclSum, "only sums are simulated");
    return add_collective((call){ comm, ALL_REDUCE, from, to, count, .stream = stream }, type);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm)
{
    return add_call((call){ comm, FINALIZE });
}

/* Chunks of 64 elements go round, each from the next rank. */
static void reduce(unsigned char *out, const void *const *parts, size_t n, const call *c)
{
    for (size_t i = 0; i < c->count; i++) {
        float sum = dc_load(parts[i / 64 % n], i, c->dtype);
        for (size_t hop = 1; hop < n; hop++)
            sum = dc_round(sum + dc_load(parts[(i / 64 + hop) % n], i, c->dtype), c->dtype);
        dc_store(out, i, sum, c->dtype);
    }
}

static void combine(unsigned char *out, const void *const *parts, const call *c)
{
    size_t size = c->count * dc_dtype_size(c->dtype);
    if (c->kind == ALL_REDUCE) reduce(out, parts, c->comm->n_ranks, c);
    for (int r = 0; c->kind == ALL_GATHER && r < c->comm->n_ranks; r++)
        memcpy(out + r * size, parts[r], size);
}

static void exchange(const call *calls)
{
    int n = calls->comm->n_ranks;
    size_t size = calls->count * dc_dtype_size(calls->dtype),
           total = calls->kind == ALL_GATHER ? n * size : size;
    assert(n > 0 && size > 0);
    const void *from[MAX_RANKS] = { 0 };
    void *to[MAX_RANKS];
    for (int r = 0; r < n; r++) {
        from[r] = gpusim_resolve(calls[r].comm->device, calls[r].from, size);
        to[r] = gpusim_resolve(calls[r].comm->device, calls[r].to, total);
        if (from[r] && to[r]) continue;
        gpusim_fail(CUDA_ERROR_ILLEGAL_ADDRESS,
                    "NCCL: a buffer of rank %d is not within its device's memory", r);
        return;
    }
    unsigned char *result = dc_alloc(total, 1);
    combine(result, from, calls);
    for (int r = 0; r < n; r++)
        memcpy(to[r], result, total);
    free(result);
}

/* GPUSIM_FAULT=NAME:N strikes at collective N. */
static bool is_struck(int number, const char *name)
{
    const char *fault = getenv("GPUSIM_FAULT");
    return fault && dc_starts_with(fault, name) && strtol(fault + strlen(name), NULL, 10) == number;
}

typedef struct {
    collective *collective;
    int rank;
} share;

/* A rank's share ends when every rank's stream has come this far, or when it is aborted. */
static bool take_part(void *context)
{
    const share *own = context;
    collective *c = own->collective;
    ncclComm_t comm = c->calls[own->rank].comm;
    c->has_arrived[own->rank] = true;
    if (is_struck(c->number, "nccl-error:")) comm->async_error = ncclRemoteError;
    bool can_run = !comm->is_aborted && !comm->async_error && !is_struck(c->number, "nccl-hang:");
    for (int r = 0; r < comm->n_ranks && can_run; r++) {
        if (!c->has_arrived[r]) gpusim_advance(c->calls[r].stream);
        can_run = c->has_arrived[r];
    }
    if (can_run && !c->is_done) {
        exchange(c->calls);
        c->is_done = true;
    }
    if (!c->is_done && !comm->is_aborted) return false;
    if (--c->n_left == 0) free(c);
    return true;
}

/* One process's side of a collective. */
typedef struct {
    call call;
    int number;
    bool is_posted;
} remote_share;

static ncclResult_t post(remote_share *own)
{
    const call *c = &own->call;
    size_t size = c->count * dc_dtype_size(c->dtype);
    const void *from = gpusim_resolve(c->comm->device, c->from, size);
    REQUIRE(from, "a buffer is not within its device's memory");
    REQUIRE(size <= FABRIC_MAX_BYTES, "so large a message is not simulated");
    fabric_message *m = fabric_message_of(c->comm->fabric, own->number, c->comm->rank);
    m->device = c->comm->device;
    m->kind = c->kind;
    m->dtype = c->dtype;
    m->count = c->count;
    memcpy(m->bytes, from, size);
    fabric_post(c->comm->fabric, own->number, c->comm->rank);
    own->is_posted = true;
    return ncclSuccess;
}

static ncclResult_t receive(const remote_share *own)
{
    const call *c = &own->call;
    const void *parts[MAX_RANKS] = { 0 };
    assert(c->comm->n_ranks > 0);
    for (int r = 0; r < c->comm->n_ranks; r++) {
        const fabric_message *m = fabric_message_of(c->comm->fabric, own->number, r);
        REQUIRE(m->kind == (int)c->kind && m->dtype == (int)c->dtype && m->count == c->count,
                "the ranks' calls do not match");
        REQUIRE(r == c->comm->rank || m->device != c->comm->device, "two ranks share a GPU");
        parts[r] = m->bytes;
    }
    size_t n = c->kind == ALL_GATHER ? c->comm->n_ranks * c->count : c->count;
    void *to = gpusim_resolve(c->comm->device, c->to, n * dc_dtype_size(c->dtype));
    REQUIRE(to, "a buffer is not within its device's memory");
    combine(to, parts, c);
    return ncclSuccess;
}

static bool take_part_remotely(void *context)
{
    remote_share *own = context;
    ncclComm_t comm = own->call.comm;
    if (comm->is_aborted) return true;
    if (is_struck(own->number, "nccl-error:")) comm->async_error = ncclRemoteError;
    if (!own->is_posted && !comm->async_error && !is_struck(own->number, "nccl-hang:"))
        comm->async_error = post(own);
    if (!fabric_has_all(comm->fabric, own->number, comm->n_ranks)) {
        usleep(50);
        return false;
    }
    comm->async_error = receive(own);
    return true;
}

static bool is_alone_in_process(ncclComm_t comm)
{
    int n = 0;
    for (int i = 0; i < library.comms.n; i++)
        n += dc_streq(library.comms.at[i]->id.internal, comm->id.internal);
    return n == 1 && comm->n_ranks > 1;
}

static ncclResult_t issue_remotely(call c)
{
    if (c.kind == INIT) c.comm->fabric = fabric_open(c.comm->id.internal);
    REQUIRE(c.comm->fabric, "the id is not from ncclGetUniqueId on this host");
    c.comm->is_finalized = c.kind == FINALIZE;
    c.comm->polls_left = c.comm->blocking ? 0 : POLLS_IN_PROGRESS;
    if (c.kind == ALL_GATHER || c.kind == ALL_REDUCE)
        gpusim_enqueue(
            c.stream, take_part_remotely,
            dc_memdup(&(remote_share){ c, ++library.n_collectives }, 1, sizeof(remote_share)));
    return c.comm->blocking ? ncclSuccess : ncclInProgress;
}

static ncclResult_t issue(const call *calls, int n)
{
    if (n == 1 && is_alone_in_process(calls->comm)) return issue_remotely(*calls);
    collective c = { .n_left = n };
    REQUIRE(n == calls->comm->n_ranks, "a group must hold one call from every rank");
    for (int i = 0; i < n; i++) {
        REQUIRE(calls[i].kind == calls->kind && calls[i].count == calls->count &&
                    calls[i].dtype == calls->dtype,
                "the ranks' calls do not match");
        for (int j = 0; j < i; j++)
            REQUIRE(calls[j].comm->rank != calls[i].comm->rank &&
                        calls[j].comm->device != calls[i].comm->device,
                    "two ranks share a number or a GPU");
        c.calls[calls[i].comm->rank] = calls[i];
        calls[i].comm->is_finalized = calls->kind == FINALIZE;
        calls[i].comm->polls_left = calls[i].comm->blocking ? 0 : POLLS_IN_PROGRESS;
    }
    if (calls->kind == ALL_GATHER || calls->kind == ALL_REDUCE) {
        c.number = ++library.n_collectives;
        collective *shared = dc_memdup(&c, 1, sizeof c);
        for (int r = 0; r < n; r++)
            gpusim_enqueue(c.calls[r].stream, take_part,
                           dc_memdup(&(share){ shared, r }, 1, sizeof(share)));
    }
    return calls->comm->blocking ? ncclSuccess : ncclInProgress;
}

/* nccl.h declares these two without prototypes. */
ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);

ncclResult_t ncclGroupStart(void)
{
    library.depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void)
{
    REQUIRE(library.depth > 0, "no group is open");
    if (--library.depth > 0 || library.calls.n == 0) return ncclSuccess;
    int n = library.calls.n;
    library.calls.n = 0;
    return issue(library.calls.at, n);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state)
{
    REQUIRE(!comm->is_aborted, "the communicator has ended");
    if (comm->polls_left) comm->polls_left--;
    *state = comm->polls_left ? ncclInProgress : comm->async_error;
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    REQUIRE(!comm->blocking && !comm->is_aborted,
            "only a live, non-blocking communicator can be aborted safely");
    comm->is_aborted = true;
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    REQUIRE(comm->is_finalized && !comm->polls_left && !comm->is_aborted,
            "the communicator was not finalized");
    comm->is_aborted = true;
    return ncclSuccess;
}
