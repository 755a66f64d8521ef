/* recording.h: every row's fingerprints and plans, streamed to a scratch file by a worker and
 * mapped by the process that compares. Rows go by (request, position), never by step or batch slot.
 * The format is private to one build and is never kept. */
#ifndef DC_RECORDING_H
#define DC_RECORDING_H

#include "engine/engine.h"

#include <stdio.h>

/* Appends the step's rows of the sequences whose tag is not negative; the tag is the request. */
dc_status dc_recording_append(FILE *file, const dc_step *step, const dc_taps *taps, int n_ranks,
                              dc_error *err);

typedef struct dc_recording dc_recording;

/* `taps` must outlive it; `fd` need not. */
dc_status dc_recording_open(dc_recording **out, int fd, const dc_taps *taps, dc_error *err);
void dc_recording_free(dc_recording *recording); /* accepts NULL */

/* One request of a recording. */
typedef struct {
    const dc_recording *recording;
    int request;
} dc_track;

typedef struct {
    bool recorded; /* or the rest means nothing */
    uint64_t fingerprint;
} dc_cell;

int dc_track_length(dc_track track); /* in positions */
int dc_track_token(dc_track track, int position);
int dc_track_n_ranks(dc_track track);
const dc_taps *dc_track_taps(dc_track track);
dc_cell dc_track_cell(dc_track track, int position, int tap);
dc_plan dc_track_plan(dc_track track, int position, int tap, int rank); /* of a recorded cell */

#endif
