/* recording.h: every row's fingerprints and plans, streamed to a scratch file by a worker and
 * mapped by the process that compares. Rows go by (request, position), never by step or batch slot.
 * The format is private to one build and is never kept.
 *
 * A position that comes from the prefix cache has the row of whoever wrote it there. One that is
 * computed again after a preemption has several versions. */
#ifndef DC_RECORDING_H
#define DC_RECORDING_H

#include "engine/engine.h"

#include <stdio.h>

typedef struct {
    FILE *file;
    const dc_graph *taps;
    int n_ranks;
    bool keeps_all; /* rows of any sequence may be inherited later */
    int n_steps;
} dc_recorder;

/* A sequence's tag is its request, unless it is negative. */
dc_status dc_recorder_add(dc_recorder *recorder, const dc_step *step, dc_error *err);

typedef struct dc_recording dc_recording;

/* `taps` must outlive it; `fd` need not. */
dc_status dc_recording_open(dc_recording **out, int fd, const dc_graph *taps, dc_error *err);
void dc_recording_free(dc_recording *recording); /* accepts NULL */

/* One request of a recording. */
typedef struct {
    const dc_recording *recording;
    int request;
} dc_track;

typedef struct {
    int tap; /* -1 for nowhere */
    int position;
    int version; /* past a position's last, that last one */
} dc_site;

typedef struct {
    bool recorded; /* or the rest means nothing */
    uint64_t fingerprint;
    int step, place; /* where it was computed; an output tap's place counts outputs */
} dc_cell;

int dc_track_length(dc_track track); /* in positions */
int dc_track_token(dc_track track, int position);
int dc_track_n_versions(dc_track track, int position);
int dc_track_n_ranks(dc_track track);
const dc_graph *dc_track_taps(dc_track track);
dc_cell dc_track_cell(dc_track track, dc_site site);
dc_plan dc_track_plan(dc_track track, dc_site site, int rank); /* of a recorded cell */

#endif
