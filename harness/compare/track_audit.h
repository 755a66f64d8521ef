/* track_audit.h: a whole track, as the audit reads it. Its taps are those of a graph that says how
 * to compute them, and are matched by name. */
#ifndef DC_TRACK_AUDIT_H
#define DC_TRACK_AUDIT_H

#include "audit/stored.h"
#include "harness/recording/track.h"

/* It borrows the track and the graph, and must stay where it was opened. */
typedef struct {
    const dc_track *track;
    dc_stored_rows rows;
    dc_audit_stats stats;
    bool *judged; /* this and the next by the graph's tap */
    int *formats;
} dc_track_audit;

/* Taps of one name must be of one width. */
void dc_track_audit_open(dc_track_audit *out, const dc_track *track, const dc_graph *graph);
void dc_track_audit_close(dc_track_audit *audit); /* accepts a zeroed one */

#endif
