#include "engine/resident.h"

#include "base/text.h"
#include "kernels/cuda/cuda.h"

static dc_status open_cache(dc_matrix_cache **out, const dc_device *like, int ordinal,
                            const dc_engine_settings *settings, dc_error *err)
{
    dc_device *loader;
    DC_TRY(dc_streq(like->backend->name, "cpu")
               ? dc_cpu_open(&loader, settings->isa, like->n_threads, err)
               : dc_cuda_open(&loader, ordinal, err));
    *out = dc_matrix_cache_new(loader);
    return DC_OK;
}

dc_status dc_resident_lend(dc_resident *r, const dc_placement *placement,
                           const dc_engine_settings *settings, dc_error *err)
{
    r->counts = (dc_matrix_counts){ 0 };
    for (int i = 0; i < DC_COUNT(r->caches); i++) {
        dc_device *device = i < placement->devices.n ? placement->devices.at[i] : NULL;
        if (r->caches[i] && !(device && dc_matrix_cache_fits(r->caches[i], device))) {
            dc_matrix_cache_free(r->caches[i]);
            r->caches[i] = NULL;
        }
        if (!device) continue;
        if (!r->caches[i]) DC_TRY(open_cache(&r->caches[i], device, i, settings, err));
        dc_matrix_cache_lend(r->caches[i], device, &r->counts);
        device->clears = r->n_engines > 0;
    }
    r->n_engines++;
    return DC_OK;
}

void dc_resident_release(dc_resident *r)
{
    for (int i = 0; i < DC_COUNT(r->caches); i++)
        dc_matrix_cache_free(r->caches[i]);
    *r = (dc_resident){ 0 };
}
