/* divergence.h: where two recordings of one prompt first differ.
 *
 * Only positions up to which the input tokens are equal can be compared. Among those, "first" is
 * the earliest tap, then the lowest position, so all that the row read was equal. Every row is
 * looked at: a difference can heal when it is rounded, so a binary search would miss some. */
#ifndef DC_DIVERGENCE_H
#define DC_DIVERGENCE_H

#include "harness/run/recording.h"

int dc_shared_positions(dc_track a, dc_track b);
dc_site dc_first_difference(dc_track a, dc_track b);

typedef struct {
    bool differ; /* in the arithmetic that they do; otherwise the ranks are 0 */
    int ranks[2];
} dc_plan_pair;

/* The first ranks whose plans for that row differ. With unequal numbers of ranks, a column may have
 * moved between any two, so all must agree. */
dc_plan_pair dc_compare_plans(dc_track a, dc_track b, dc_site site);
dc_site dc_first_plan_difference(dc_track a, dc_track b);

/* Whether some row of a tap before `tap` changed when it was computed again. Later rows may then
 * have read either version, so equal fingerprints no longer prove equal inputs. */
bool dc_was_revised(dc_track track, int tap);

typedef struct {
    int n_compared, n_differing;
} dc_tally;

dc_tally dc_tally_tap(dc_track a, dc_track b, int tap); /* over the shared positions */

#endif
