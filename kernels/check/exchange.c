/* The check of a set of collectives. */
#include "kernels/check/check.h"

#include <stdlib.h>

enum { ROWS = 3, MAX_WIDTH = 3 * DC_MAX_RANKS };

#define EACH_OWN(r, comm) \
    for (int r = (comm)->own.first; r < (comm)->own.first + (comm)->own.count; r++)

typedef struct {
    dc_comm *comm;
    float *shards[DC_MAX_RANKS], *wholes[DC_MAX_RANKS];
    dc_span columns[DC_MAX_RANKS];
    int width;
} exchange;

static dc_status expect(const exchange *e, const float *want, const char *what, dc_error *err)
{
    float got[ROWS * MAX_WIDTH];
    int n = ROWS * e->width;
    EACH_OWN (r, e->comm) {
        dc_device_download(e->comm->devices[r], got, e->wholes[r], n * sizeof *got);
        DC_TRY(e->comm->calls->wait(e->comm, err));
        for (int i = 0; i < n; i++)
            if (got[i] != want[i])
                return dc_fail(err, "%s %s: element %d on rank %d is %g, not %g",
                               e->comm->calls->name, what, i, r, got[i], want[i]);
    }
    return DC_OK;
}

static dc_status try_gather(const exchange *e, dc_error *err)
{
    float whole[ROWS * MAX_WIDTH] = { 0 };
    for (int i = 0; i < ROWS * e->width; i++)
        whole[i] = (float)i + 0.5f;
    EACH_OWN (r, e->comm)
        for (size_t row = 0; row < ROWS; row++)
            dc_device_upload(e->comm->devices[r], e->shards[r] + row * e->columns[r].count,
                             whole + row * e->width + e->columns[r].first,
                             e->columns[r].count * sizeof(float));
    e->comm->calls->all_gather(e->comm, e->wholes, e->shards, e->columns, ROWS, e->width);
    return expect(e, whole, "all-gather", err);
}

/* Small whole numbers add up exactly in any order and any dtype. */
static dc_status try_reduce(const exchange *e, dc_dtype dtype, dc_error *err)
{
    float part[ROWS * MAX_WIDTH], sum[ROWS * MAX_WIDTH] = { 0 };
    int n = ROWS * e->width;
    for (int r = 0; r < e->comm->n_ranks; r++) {
        for (int i = 0; i < n; i++)
            sum[i] += part[i] = (float)((i + r * i / 3) % 4);
        if (e->comm->devices[r])
            dc_device_upload(e->comm->devices[r], e->wholes[r], part, n * sizeof *part);
    }
    e->comm->calls->all_reduce(e->comm, e->wholes, n, dtype);
    return expect(e, sum, "all-reduce", err);
}

dc_status dc_check_collectives(dc_comm *comm, dc_dtype dtype, dc_error *err)
{
    exchange e = { comm };
    for (int r = 0; r < comm->n_ranks; r++) {
        e.columns[r] = (dc_span){ e.width, 3 - r % 4 }; /* uneven, and some empty */
        e.width += e.columns[r].count;
    }
    EACH_OWN (r, comm) {
        e.shards[r] = dc_device_alloc(comm->devices[r], sizeof(float) * ROWS * MAX_WIDTH);
        e.wholes[r] = dc_device_alloc(comm->devices[r], sizeof(float) * ROWS * MAX_WIDTH);
    }
    dc_status st = comm->calls->wait(comm, err);
    if (st == DC_OK) st = try_gather(&e, err);
    if (st == DC_OK) st = try_reduce(&e, dtype, err);
    EACH_OWN (r, comm) {
        dc_device_release(comm->devices[r], e.shards[r]);
        dc_device_release(comm->devices[r], e.wholes[r]);
    }
    return st;
}
