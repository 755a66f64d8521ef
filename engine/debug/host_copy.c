#include "engine/debug/host_copy.h"

#include "engine/exec/ranks.h"
#include "engine/exec/record.h"

#include <string.h>

static size_t n_elements(const dc_pass *p)
{
    const dc_tap *tap = dc_pass_tap(p);
    return (size_t)dc_pass_rows(p, tap) * tap->width;
}

void dc_host_copy_take(dc_host_copy *copy, const dc_pass *p)
{
    dc_host_copy_release(copy);
    copy->whole = dc_record_download(p);
    EACH_RANK_ANYWHERE (rank, p) {
        dc_shard shard = rank->taps[p->tap].shard;
        if (shard.held.count == shard.owned.count) continue;
        float *own = dc_memdup(copy->whole, n_elements(p), sizeof *own);
        dc_record_download_columns(own, p, rank, shard.held);
        if (memcmp(own, copy->whole, n_elements(p) * sizeof *own) != 0)
            copy->apart[rank->index] = own;
        else
            free(own);
    }
}

void dc_host_copy_take_parts(dc_host_copy *copy, const dc_pass *p)
{
    dc_host_copy_release(copy);
    EACH_RANK_ANYWHERE (rank, p) {
        copy->apart[rank->index] = dc_alloc(n_elements(p), sizeof(float));
        dc_record_download_columns(copy->apart[rank->index], p, rank,
                                   rank->taps[p->tap].shard.held);
    }
}

void dc_host_copy_put_row(dc_host_copy *copy, const dc_pass *p, int output, const float *row)
{
    size_t width = dc_pass_tap(p)->width;
    if (output == 0) copy->whole = dc_resize(copy->whole, n_elements(p), sizeof *row);
    memcpy(copy->whole + output * width, row, width * sizeof *row);
}

void dc_host_copy_release(dc_host_copy *copy)
{
    free(copy->whole);
    for (int rank = 0; rank < DC_MAX_RANKS; rank++)
        free(copy->apart[rank]);
    *copy = (dc_host_copy){ 0 };
}
