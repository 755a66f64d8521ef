/* resident.h: all that an engine leaves to the next one of the same model in this process: the
 * weight matrices, which no op writes to. Each engine still opens its own devices and libraries,
 * and has its own KV cache, activations, tactics and faults. */
#ifndef DC_RESIDENT_H
#define DC_RESIDENT_H

#include "engine/placement.h"
#include "kernels/matrix_cache.h"

/* Zeroed is empty. One engine uses it at a time, and the model must outlive it. */
typedef struct {
    dc_matrix_cache *caches[DC_MAX_RANKS]; /* by device */
    dc_matrix_counts counts;               /* of the latest engine */
    int n_engines;
} dc_resident;

/* Has the placement's devices borrow their matrices. Memory that an earlier engine may have used is
 * cleared for them, as a new process would find it. Not for the ranks of MPI. */
dc_status dc_resident_lend(dc_resident *resident, const dc_placement *placement,
                           const dc_engine_settings *settings, dc_error *err);
void dc_resident_release(dc_resident *resident);

#endif
