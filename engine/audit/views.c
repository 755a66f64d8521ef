#include "engine/audit/views.h"

#include "engine/forward/ranks.h"
#include "engine/forward/record.h"

#include <string.h>

static size_t n_elements(const dc_pass *p)
{
    const dc_tap *tap = &p->model->taps.at[p->tap];
    return (size_t)dc_record_rows(p, tap) * tap->width;
}

void dc_view_take(dc_view *view, const dc_pass *p)
{
    dc_view_release(view);
    view->whole = dc_record_download(p);
    EACH_RANK_ANYWHERE (rank, p) {
        dc_shard shard = rank->taps[p->tap].shard;
        if (shard.held.count == shard.owned.count) continue;
        float *own = dc_memdup(view->whole, n_elements(p), sizeof *own);
        dc_record_download_columns(own, p, rank, shard.held);
        if (memcmp(own, view->whole, n_elements(p) * sizeof *own) != 0)
            view->apart[rank->index] = own;
        else
            free(own);
    }
}

void dc_view_take_parts(dc_view *view, const dc_pass *p)
{
    dc_view_release(view);
    EACH_RANK_ANYWHERE (rank, p) {
        view->apart[rank->index] = dc_alloc(n_elements(p), sizeof(float));
        dc_record_download_columns(view->apart[rank->index], p, rank,
                                   rank->taps[p->tap].shard.held);
    }
}

void dc_view_release(dc_view *view)
{
    free(view->whole);
    for (int rank = 0; rank < DC_MAX_RANKS; rank++)
        free(view->apart[rank]);
    *view = (dc_view){ 0 };
}
