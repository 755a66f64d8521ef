/* sighting.h: which of a probe's requests each answer came from. A probe knows none of our ids, so
 * they go by their tokens, among the requests that it first saw while that pass was under way. */
#ifndef DC_SIGHTING_H
#define DC_SIGHTING_H

#include "base/json.h"
#include "harness/recording/stream.h"

typedef struct {
    json_t *answer; /* owned */
    int first, end; /* of the probe's requests */
} dc_sighting;

typedef DC_LIST(dc_sighting) dc_sightings; /* one for each output of a job, in their order */

/* Renumbers the recording's requests as the outputs. Each of `requests` gets its exact `batch` and
 * `cached_tokens`, and the `violation` of a probe's report, which may be NULL, the new number. */
dc_status dc_sightings_settle(dc_recording *recording, json_t *requests, json_t *violation,
                              const dc_sightings *sightings, dc_error *err);
void dc_sightings_release(dc_sightings *sightings);

#endif
