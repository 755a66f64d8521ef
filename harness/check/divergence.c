#include "harness/check/divergence.h"

int dc_shared_positions(dc_track a, dc_track b)
{
    int n = 0, limit = DC_MIN(dc_track_length(a), dc_track_length(b));
    while (n < limit && dc_track_token(a, n) == dc_track_token(b, n))
        n++;
    return n;
}

static bool both_recorded(dc_track a, dc_track b, dc_site site)
{
    return dc_track_cell(a, site).recorded && dc_track_cell(b, site).recorded;
}

static bool cells_differ(dc_track a, dc_track b, dc_site site)
{
    dc_cell x = dc_track_cell(a, site), y = dc_track_cell(b, site);
    return x.recorded && y.recorded && x.fingerprint != y.fingerprint;
}

/* Rows are stored whole, so this goes by position and keeps the earliest tap so far. */
static dc_site first_site(dc_track a, dc_track b, bool (*differ)(dc_track, dc_track, dc_site))
{
    dc_site first = { -1, 0 };
    int n_positions = dc_shared_positions(a, b), n_taps = dc_track_taps(a)->taps.n;
    for (dc_site at = { 0, 0 }; at.position < n_positions; at.position++) {
        int n_versions =
            DC_MAX(dc_track_n_versions(a, at.position), dc_track_n_versions(b, at.position));
        for (at.version = 0; at.version < n_versions; at.version++) {
            for (at.tap = 0; at.tap < n_taps; at.tap++) {
                if (!differ(a, b, at)) continue;
                first = at;
                n_taps = at.tap;
            }
        }
    }
    return first;
}

dc_site dc_first_difference(dc_track a, dc_track b)
{
    return first_site(a, b, cells_differ);
}

dc_plan_pair dc_compare_plans(dc_track a, dc_track b, dc_site site)
{
    int n_a = dc_track_n_ranks(a), n_b = dc_track_n_ranks(b);
    for (int i = 0; i < (n_a == n_b ? n_b : n_b + n_a); i++) {
        dc_plan_pair pair = { true, { n_a == n_b ? i : DC_MAX(i - n_b, 0), i < n_b ? i : 0 } };
        dc_plan x = dc_track_plan(a, site, pair.ranks[0]),
                y = dc_track_plan(b, site, pair.ranks[1]);
        if (!dc_plan_same(&x, &y)) return pair;
    }
    return (dc_plan_pair){ false };
}

static bool plans_differ(dc_track a, dc_track b, dc_site site)
{
    return both_recorded(a, b, site) && dc_compare_plans(a, b, site).differ;
}

dc_site dc_first_plan_difference(dc_track a, dc_track b)
{
    return first_site(a, b, plans_differ);
}

bool dc_was_revised(dc_track track, int tap)
{
    for (dc_site at = { 0 }; at.position < dc_track_length(track); at.position++) {
        for (at.version = 1; at.version < dc_track_n_versions(track, at.position); at.version++) {
            for (at.tap = 0; at.tap < tap; at.tap++) {
                dc_cell again = dc_track_cell(track, at),
                        first = dc_track_cell(track, (dc_site){ at.tap, at.position });
                if (again.recorded && first.recorded && again.fingerprint != first.fingerprint)
                    return true;
            }
        }
    }
    return false;
}

dc_tally dc_tally_tap(dc_track a, dc_track b, int tap)
{
    dc_tally tally = { 0, 0 };
    int n_positions = dc_shared_positions(a, b);
    for (dc_site at = { tap, 0 }; at.position < n_positions; at.position++) {
        tally.n_compared += both_recorded(a, b, at);
        tally.n_differing += cells_differ(a, b, at);
    }
    return tally;
}
