#include "harness/target/overlap.h"

#include "base/status.h"

#include <math.h>

enum { NARROW_BURST = 4, FIRST_TOKENS = 16, MOST_TOKENS = 128, MOST_ROUNDS = 5 };

static const double RESOLUTION = 0.01; /* seconds, below which clocks and schedulers decide */

/* By when its service had begun, less the way back. */
static double start_of(const dc_pace *p, const dc_timing *t)
{
    double work = fmax(p->per_request + p->per_token * DC_MAX(t->n_tokens - 1, 0),
                       0.9 * t->reported - p->jitter);
    return fmax(t->received - work, t->sent);
}

static bool is_served_at(const dc_pace *p, const dc_timing *t, double time)
{
    return start_of(p, t) <= time && time < t->looked;
}

static int most_served_with(const dc_pace *p, const dc_timing *all, int n, const dc_timing *one)
{
    int most = 1;
    for (const dc_timing *last = all; last < all + n; last++) {
        double time = start_of(p, last);
        if (!is_served_at(p, one, time)) continue;
        int n_served = 0;
        for (const dc_timing *t = all; t < all + n; t++)
            n_served += is_served_at(p, t, time);
        most = DC_MAX(most, n_served);
    }
    return most;
}

int dc_overlap(const dc_pace *p, const dc_timings *all, const dc_timing *one)
{
    if (!p->is_concurrent) return 1;
    int most = most_served_with(p, all->at, all->n, one);
    for (const dc_timing *t = all->at; t < all->at + all->n && most < 2; t++)
        most += t != one && t->sent < one->sent + RESOLUTION &&
                t->received > fmin(start_of(p, one), one->received - RESOLUTION);
    return most;
}

static int by_value(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void sort_latencies(double *out, const dc_timing *t, int n)
{
    for (int i = 0; i < n; i++)
        out[i] = t[i].received - t[i].sent;
    qsort(out, n, sizeof *out, by_value);
}

/* In a queue with one server, most gaps are near the mean. `alone` is when the first would end. */
static bool is_bunched(const dc_timing *burst, const double *latencies, double alone)
{
    enum { N_GAPS = DC_WIDE_BURST - 1 };
    double gaps[N_GAPS], mean = (latencies[N_GAPS] - alone) / N_GAPS, blind = 0;
    for (int i = 0; i < N_GAPS; i++)
        gaps[i] = latencies[i + 1] - latencies[i];
    for (int i = 0; i < DC_WIDE_BURST; i++)
        blind = fmax(blind, burst[i].received - burst[i].looked);
    qsort(gaps, N_GAPS, sizeof *gaps, by_value);
    return gaps[N_GAPS / 2] < mean / 4 && blind < 2 * mean;
}

/* For a server whose time does not visibly grow with its tokens. The slowest requests that were
 * alone do not count as noise, since one stall would then excuse a queue. */
static void judge_wide_burst(dc_pace *p, const dc_timing *burst)
{
    enum { N_ALONE = DC_N_SHORT_ALONE + DC_N_LONG_ALONE };
    double together[DC_WIDE_BURST], alone[N_ALONE];
    sort_latencies(together, burst, DC_WIDE_BURST);
    sort_latencies(alone, burst + DC_WIDE_BURST, N_ALONE);
    double usual = alone[N_ALONE / 2], noise = 2 * (usual - alone[0]),
           wait = together[DC_WIDE_BURST * 3 / 4] - usual,
           allowed = noise + fmax(2 * RESOLUTION, 0.05 * usual);
    if (wait < allowed) {
        p->is_concurrent = true;
        p->per_request = fmin(alone[0] / 2 + noise, usual);
    } else if (is_bunched(burst, together, usual)) {
        p->is_concurrent = ++p->n_bunched > 1;
        p->per_request = fmin(wait / DC_WIDE_BURST + noise, usual);
    } else {
        p->n_queued += wait > 3 * allowed;
    }
}

void dc_pace_begin(dc_pace *p)
{
    *p = (dc_pace){ .burst = NARROW_BURST, .n_tokens = FIRST_TOKENS };
}

void dc_pace_add_round(dc_pace *p, const dc_timings *round)
{
    const dc_timing *burst = round->at, *longs = burst + p->burst + DC_N_SHORT_ALONE;
    double brief[DC_N_SHORT_ALONE], whole[DC_N_LONG_ALONE];
    sort_latencies(brief, burst + p->burst, DC_N_SHORT_ALONE);
    sort_latencies(whole, longs, DC_N_LONG_ALONE);
    int n_tokens = 2;
    for (int i = 0; i < DC_N_LONG_ALONE; i++)
        n_tokens = DC_MAX(n_tokens, longs[i].n_tokens);
    double slowest = brief[DC_N_SHORT_ALONE - 1], decoding = whole[0] - slowest;
    p->jitter = 2 * (slowest - brief[0]) + RESOLUTION;
    p->per_request = 0;
    p->per_token = decoding > 2 * p->jitter ? decoding / 2 / (n_tokens - 1) : 0;
    for (int i = 0; i < p->burst; i++)
        p->is_concurrent |= most_served_with(p, burst, p->burst, &burst[i]) > 1;
    if (p->per_token > 0)
        p->n_queued++;
    else if (!p->is_concurrent && p->burst == DC_WIDE_BURST)
        judge_wide_burst(p, burst);
    p->is_settled = p->is_concurrent || p->n_queued == 2 || ++p->n_rounds == MOST_ROUNDS;
    if (p->per_token > 0) return;
    p->burst = DC_WIDE_BURST;
    if (decoding < 0.25) p->n_tokens = DC_MIN(4 * p->n_tokens, MOST_TOKENS);
}
