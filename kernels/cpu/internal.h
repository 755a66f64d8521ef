/* internal.h: what the CPU's kernels share with its device. */
#ifndef DC_CPU_INTERNAL_H
#define DC_CPU_INTERNAL_H

#include "kernels/cpu/pool.h"
#include "kernels/device.h"

typedef struct {
    const void *of; /* a matrix's data */
    float *values;
} dc_plain_copy;

enum { DC_MAX_DEFERRED_CONTEXT = 192 };

/* The last step of an op, put off until the join. */
typedef struct {
    dc_range_fn *work;
    _Alignas(max_align_t) char context[DC_MAX_DEFERRED_CONTEXT];
    size_t n, item_cost;
    size_t grain, end_piece; /* items in a piece; the pieces of this job and those before it */
} dc_deferred_job;

typedef struct {
    dc_device device;
    dc_pool *pool;
    dc_buffer scratch, gathered;         /* for the length of one op */
    DC_LIST(dc_plain_copy) plain_copies; /* for OpenBLAS */
    DC_LIST(dc_deferred_job) deferred;
    size_t n_pairs_waiting; /* in `scratch`, for deferred matmuls */
} dc_cpu;

extern const dc_ops dc_ops_scalar, dc_ops_avx2, dc_ops_avx512, dc_ops_avx512bf16, dc_ops_neon;

/* Runs `work` over [0, n), on several threads if that pays. An item costs about as much as
 * `item_cost` elements of an addition. */
void dc_cpu_share(dc_device *device, dc_range_fn *work, const void *context, size_t n,
                  size_t item_cost);

/* The same for an op's last step, which after a fork waits for those of its neighbours: many narrow
 * shards then share the threads as one wide tensor does. `*context` is copied. */
#define DC_CPU_DEFER(device, work, context, n, item_cost)                                  \
    do {                                                                                   \
        _Static_assert(sizeof *(context) <= DC_MAX_DEFERRED_CONTEXT, "it must fit a job"); \
        dc_cpu_defer(device, work, context, sizeof *(context), n, item_cost);              \
    } while (0)
void dc_cpu_defer(dc_device *device, dc_range_fn *work, const void *context, size_t context_size,
                  size_t n, size_t item_cost);
void dc_cpu_run_deferred(dc_device *device);

dc_status dc_openblas_open(dc_device *device, dc_error *err);
void dc_openblas_matmul(dc_device *device, const dc_matmul_args *args, dc_vendor_plan *plan);
void dc_openblas_forget(dc_cpu *cpu, const void *memory); /* that is being released */

/* The last stage of a sum over lanes (see ops.h). */
static inline float dc_fold_lanes(float *lanes, int n_lanes)
{
    for (int s = n_lanes / 2; s > 0; s /= 2)
        for (int l = 0; l < s; l++)
            lanes[l] += lanes[l + s];
    return lanes[0];
}

#endif
