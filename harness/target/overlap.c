#include "harness/target/overlap.h"

#include "base/status.h"

/* A server that serves in turn does not let a request that left this much later overtake. */
static const double CLEAR_LEAD = 0.02;

static double began_by(const dc_timings *all, const dc_timing *t)
{
    double start = DC_MAX(t->received - t->work, t->sent);
    for (const dc_timing *other = all->at; other < all->at + all->n; other++)
        if (other->sent > t->sent + CLEAR_LEAD && other->received < t->received - CLEAR_LEAD)
            start = DC_MIN(start, other->received - CLEAR_LEAD);
    return start;
}

int dc_overlap(const dc_timings *all)
{
    double *starts = dc_alloc(all->n, sizeof *starts);
    for (int i = 0; i < all->n; i++)
        starts[i] = began_by(all, &all->at[i]);
    int most = 0;
    for (int i = 0; i < all->n; i++) {
        int n = 1;
        for (int j = 0; j < all->n; j++)
            n += j != i && !all->at[i].is_seen_late && !all->at[j].is_seen_late &&
                 starts[j] < all->at[i].received && all->at[i].received <= all->at[j].received;
        most = DC_MAX(most, n);
    }
    free(starts);
    return most;
}
