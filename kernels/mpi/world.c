#include "kernels/mpi/world.h"

#include "base/clock.h"
#include "base/library.h"
#include "kernels/ops.h"

#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Open MPI's handles are the addresses of objects in the library, so those are looked up too. */
/* clang-format off */
#define EACH_SYMBOL(X) \
    X(MPI_Init_thread) X(MPI_Finalize) X(MPI_Get_library_version) X(MPI_Comm_rank) \
    X(MPI_Comm_size) X(MPI_Comm_split_type) X(MPI_Comm_free) X(MPI_Op_create) X(MPI_Test) \
    X(MPI_Isend) X(MPI_Irecv) X(MPI_Ibcast) X(MPI_Iallgatherv) X(MPI_Allreduce) \
    X(ompi_mpi_comm_world) X(ompi_mpi_info_null) X(ompi_mpi_byte) X(ompi_mpi_float)
/* clang-format on */

typedef struct {
    EACH_SYMBOL(DC_FUNCTION)
    MPI_Op sums[DC_BF16 + 1]; /* by dtype */
} library;

static library mpi;

#define EVERYBODY ((MPI_Comm)mpi.ompi_mpi_comm_world)
#define NO_INFO ((MPI_Info)mpi.ompi_mpi_info_null)
#define BYTES ((MPI_Datatype)mpi.ompi_mpi_byte)
#define FLOATS ((MPI_Datatype)mpi.ompi_mpi_float)

enum { MAX_COUNT = 1 << 30 }; /* MPI counts in ints */

static void add(float *sums, const float *terms, int n, dc_dtype dtype)
{
    for (int i = 0; i < n; i++)
        sums[i] = dc_round(sums[i] + terms[i], dtype);
}

/* MPI has no 16-bit floats, so it chooses the order and these do the additions. */
#define DEFINE_SUM(name, dtype)                                           \
    static void name(void *terms, void *sums, int *n, MPI_Datatype *type) \
    {                                                                     \
        add(sums, terms, *n, dtype);                                      \
    }
DEFINE_SUM(add_fp32, DC_FP32)
DEFINE_SUM(add_fp16, DC_FP16)
DEFINE_SUM(add_bf16, DC_BF16)

dc_status dc_world_check_build(dc_error *err)
{
    return DC_OK;
}

dc_status dc_world_join(dc_world *out, dc_error *err)
{
#define SYMBOL(name) DC_SYMBOL(library, name)
    static const dc_symbol symbols[] = { EACH_SYMBOL(SYMBOL){ NULL } };
    if (!dc_library_open(&mpi, "libmpi.so.40", symbols, err))
        return dc_fail(err, "Open MPI cannot be opened (%s)", err->message);
    int granted, length;
    if (mpi.MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &granted) != MPI_SUCCESS)
        return dc_fail(err, "Open MPI did not start");
    mpi.MPI_Comm_rank(EVERYBODY, &out->rank);
    mpi.MPI_Comm_size(EVERYBODY, &out->size);

    MPI_Comm host;
    mpi.MPI_Comm_split_type(EVERYBODY, MPI_COMM_TYPE_SHARED, out->rank, NO_INFO, &host);
    mpi.MPI_Comm_rank(host, &out->local_rank);
    mpi.MPI_Comm_size(host, &out->local_size);
    mpi.MPI_Comm_free(&host);

    char version[MPI_MAX_LIBRARY_VERSION_STRING];
    mpi.MPI_Get_library_version(version, &length);
    snprintf(out->library, sizeof out->library, "%.*s", (int)strcspn(version, ","), version);

    mpi.MPI_Op_create(add_fp32, true, &mpi.sums[DC_FP32]);
    mpi.MPI_Op_create(add_fp16, true, &mpi.sums[DC_FP16]);
    mpi.MPI_Op_create(add_bf16, true, &mpi.sums[DC_BF16]);
    return DC_OK;
}

void dc_world_leave(void)
{
    mpi.MPI_Finalize();
}

/* MPI_Wait spins, and would take the core from the very rank that it waits for. */
static void await(MPI_Request *request)
{
    static const double spin_seconds = 50e-6;
    double start = dc_seconds();
    for (int is_done = 0; !is_done;) {
        if (dc_seconds() - start > spin_seconds) usleep(20);
        mpi.MPI_Test(request, &is_done, MPI_STATUS_IGNORE);
    }
}

void dc_world_share(const dc_world *world, int from, void *bytes, size_t size)
{
    for (size_t at = 0; at < size; at += MAX_COUNT) {
        MPI_Request request;
        mpi.MPI_Ibcast((char *)bytes + at, (int)DC_MIN(size - at, MAX_COUNT), BYTES, from,
                       EVERYBODY, &request);
        await(&request);
    }
}

void dc_world_report(const dc_world *world, int from, void *bytes, size_t size)
{
    if (from == 0 || (world->rank != from && world->rank != 0)) return;
    for (size_t at = 0; at < size; at += MAX_COUNT) {
        MPI_Request request;
        int count = (int)DC_MIN(size - at, MAX_COUNT);
        if (world->rank == from)
            mpi.MPI_Isend((char *)bytes + at, count, BYTES, 0, 0, EVERYBODY, &request);
        else
            mpi.MPI_Irecv((char *)bytes + at, count, BYTES, from, 0, EVERYBODY, &request);
        await(&request);
    }
}

void dc_world_gather(const dc_world *world, float *all, const float *own, const int *counts)
{
    int starts[DC_MAX_RANKS] = { 0 };
    for (int r = 1; r < world->size; r++)
        starts[r] = starts[r - 1] + counts[r - 1];
    MPI_Request request;
    mpi.MPI_Iallgatherv(own, counts[world->rank], FLOATS, all, counts, starts, FLOATS, EVERYBODY,
                        &request);
    await(&request);
}

/* The blocking call, since Open MPI has other algorithms for it, and those are what engines get. */
void dc_world_sum(const dc_world *world, float *values, size_t n, dc_dtype dtype)
{
    for (size_t at = 0; at < n; at += MAX_COUNT)
        mpi.MPI_Allreduce(MPI_IN_PLACE, values + at, (int)DC_MIN(n - at, MAX_COUNT), FLOATS,
                          mpi.sums[dtype], EVERYBODY);
}
