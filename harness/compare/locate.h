/* locate.h: where two tracks of one request first differ. It is the one locator, for every engine.
 *
 * Taps are matched by name, and only positions up to which the tokens are equal can be compared.
 * Among those, "first" is the earliest tap, then the lowest position, so all that the row read was
 * equal. Every row is looked at: a difference can heal when it is rounded, so a binary search would
 * miss some.
 *
 * Where rows have their values, the same sweep can go on and measure: how the difference grows,
 * whether it changes a choice of experts, and whether it jumps. A jump is a sudden rise in error,
 * to over 8 times the largest error upstream. */
#ifndef DC_LOCATE_H
#define DC_LOCATE_H

#include "base/json.h"
#include "harness/recording/track.h"

enum { DC_MAX_LOWER_SITES = 3 };

typedef struct {
    unsigned ignored_ops; /* bit 1 << op for each whose taps are passed over */
    bool measures;

    /* If set, is asked about each jump, and true makes it rounding. */
    bool (*is_explained)(void *context, dc_site site);
    void *context;
} dc_search;

/* Its sites are those of the first track. The counts end at the first difference, unless it
 * measured.
 */
typedef struct {
    dc_site first;
    int n_positions; /* up to which the tokens are equal */

    long n_rows,
        n_computed_rows; /* that were compared; and that are more than zeros or a table's entry */
    long n_rows_alone;   /* of shared taps, that one side lacks */

    /* After `first`, the first difference at a lower position than the one before. No row reads a
     * later position, so each of these has a cause of its own. */
    dc_site lower[DC_MAX_LOWER_SITES];
    int n_lower;

    dc_site jump;
    double jump_error, error_before; /* relative */
    dc_ints differing_taps;
    json_t *growth, *experts; /* as a finding has them; the second is NULL for none */
} dc_location;

/* Taps of one name must be of one width. Release the location if it measured. */
dc_location dc_locate(const dc_track *a, const dc_track *b, dc_search search);
void dc_location_release(dc_location *location);

dc_status dc_check_widths(const dc_track *a, const dc_track *b, const char *const paths[2],
                          dc_error *err);

int dc_shared_positions(const dc_track *a, const dc_track *b);
int dc_count_differing(const dc_track *a, const dc_track *b,
                       int tap); /* positions; the tap is a's */
double dc_largest_sketch_gap(const dc_track *a, const dc_track *b, int tap);

#endif
