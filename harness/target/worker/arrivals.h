/* arrivals.h: who is submitted to the engine, and cancelled, before each step of a pass: prompts,
 * the fillers that keep `batch` in flight, and background traffic. It goes by seeds and by steps,
 * never by the clock, so each pass and each replay has the same script. */
#ifndef DC_ARRIVALS_H
#define DC_ARRIVALS_H

#include "harness/target/job.h"

enum { DC_NOT_COMPARED = -1 }; /* the tag of all but the prompts */

/* Sets the engine's batch, positions and pages, to hold all that can be in flight together. */
void dc_arrivals_size(dc_engine_options *options, const dc_job *job, const dc_config *config);

int *dc_arrivals_order(const dc_job *job); /* of its requests; the caller frees it */

typedef struct dc_script dc_script;

dc_script *dc_script_new(const dc_job *job, const dc_config *config, dc_engine *engine, int pass);
void dc_script_free(dc_script *script); /* cancels what is left */

/* Frees the sequences that have finished, and submits at least enough for the next step to have
 * work. Returns the number that it cancelled. */
int dc_script_advance(dc_script *script);

#endif
