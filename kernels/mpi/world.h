/* world.h: the processes that mpirun started together, one for each rank. Open MPI is opened when
 * it is first needed, so one binary starts on any machine.
 *
 * All of them make the same calls in the same order. No call fails: if MPI meets an error, or a
 * process ends early, mpirun ends the rest. */
#ifndef DC_WORLD_H
#define DC_WORLD_H

#include "base/status.h"
#include "kernels/dtype.h"

typedef struct {
    int rank, size;
    int local_rank, local_size; /* among those on the same host */
    char library[32];           /* and its version */
} dc_world;

dc_status dc_world_check_build(dc_error *err); /* fails if detcheck was built without MPI */

dc_status dc_world_join(dc_world *out, dc_error *err); /* once in a process */
void dc_world_leave(void); /* waits for the others, so a process that has failed just exits */

/* The bytes that rank `from` has go to every other process, or to rank 0 alone. */
void dc_world_share(const dc_world *world, int from, void *bytes, size_t size);
void dc_world_report(const dc_world *world, int from, void *bytes, size_t size);

/* Rank r has counts[r] floats in `own`. They are laid end to end in everybody's `all`. */
void dc_world_gather(const dc_world *world, float *all, const float *own, const int *counts);

/* MPI_Allreduce, in whatever order it likes. Each addition rounds to `dtype`. */
void dc_world_sum(const dc_world *world, float *values, size_t n, dc_dtype dtype);

#endif
