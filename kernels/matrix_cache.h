/* matrix_cache.h: keeps a model's matrices in device memory while the devices that use them come
 * and go. They belong to a device of the cache's own, on the same hardware, which runs nothing
 * else. So whoever borrows them shares nothing more with an earlier user.
 *
 * A user asks for its matrices in a fixed order. From the first that is not the one in its place,
 * the old ones are dropped, so the cache never holds more than one user needs. A matrix is lent
 * again only if it has the fingerprint that it was loaded with. */
#ifndef DC_MATRIX_CACHE_H
#define DC_MATRIX_CACHE_H

#include "kernels/device.h"

typedef struct {
    int n_loaded;      /* from the host */
    int n_overwritten; /* of those: again, since a user had written to them */
} dc_matrix_counts;

dc_matrix_cache *dc_matrix_cache_new(dc_device *loader); /* takes it over */
void dc_matrix_cache_free(dc_matrix_cache *cache);       /* accepts NULL */

/* Whether the device has the loader's kernels, which decide the layout. */
bool dc_matrix_cache_fits(const dc_matrix_cache *cache, const dc_device *device);

/* From now on, dc_matrix_load on `device` borrows from the cache, and adds to `counts`. The last
 * user must have ended. Weights are known by their addresses, so they must outlive the cache. */
void dc_matrix_cache_lend(dc_matrix_cache *cache, dc_device *device, dc_matrix_counts *counts);

/* For dc_matrix_load. A failure is kept by `device`. */
dc_matrix dc_matrix_cache_borrow(dc_device *device, const dc_weights *weights, dc_dtype dtype);

#endif
