/* How an op's work is cut into pieces for the threads. */
#include "kernels/cpu/internal.h"

#include <string.h>

/* Several pieces a thread even out the load; a smallest size keeps them worth the hand-over. */
enum { PIECES_PER_THREAD = 16, MIN_PIECE_COST = 8192 };

static size_t grain_of(const dc_device *device, size_t item_cost, size_t total_cost)
{
    size_t share = total_cost / (PIECES_PER_THREAD * (size_t)device->n_threads);
    return DC_MAX(DC_CEIL_DIV(MIN_PIECE_COST, item_cost), share / item_cost);
}

void dc_cpu_share(dc_device *device, dc_range_fn *work, const void *context, size_t n,
                  size_t item_cost)
{
    item_cost = DC_MAX(item_cost, 1);
    size_t grain = grain_of(device, item_cost, n * item_cost);
    if (device->n_threads == 1 || n < 2 * grain) {
        work(context, 0, n);
        return;
    }
    device->n_shared_calls++;
    dc_pool_run(((dc_cpu *)device)->pool, work, context, n, grain);
}

void dc_cpu_defer(dc_device *device, dc_range_fn *work, const void *context, size_t context_size,
                  size_t n, size_t item_cost)
{
    if (!device->is_forked) {
        dc_cpu_share(device, work, context, n, item_cost);
        return;
    }
    dc_deferred_job job = { work, .n = n, .item_cost = DC_MAX(item_cost, 1) };
    memcpy(job.context, context, context_size);
    DC_PUSH(((dc_cpu *)device)->deferred, job);
}

static void run_pieces(const void *context, size_t begin, size_t end)
{
    const dc_deferred_job *job = context;
    for (size_t piece = begin; piece < end; piece++) {
        while (piece >= job->end_piece)
            job++;
        size_t first = (piece + DC_CEIL_DIV(job->n, job->grain) - job->end_piece) * job->grain;
        job->work(job->context, first, DC_MIN(first + job->grain, job->n));
    }
}

void dc_cpu_run_deferred(dc_device *device)
{
    dc_cpu *cpu = (dc_cpu *)device;
    size_t total_cost = 0, n_pieces = 0;
    for (int i = 0; i < cpu->deferred.n; i++)
        total_cost += cpu->deferred.at[i].n * cpu->deferred.at[i].item_cost;
    for (int i = 0; i < cpu->deferred.n; i++) {
        dc_deferred_job *job = &cpu->deferred.at[i];
        job->grain = grain_of(device, job->item_cost, total_cost);
        job->end_piece = n_pieces += DC_CEIL_DIV(job->n, job->grain);
    }
    if (n_pieces)
        dc_cpu_share(device, run_pieces, cpu->deferred.at, n_pieces, total_cost / n_pieces);
    cpu->deferred.n = 0;
}
