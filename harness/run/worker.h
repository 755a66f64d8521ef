/* worker.h: runs a job in a fresh process, so that every run starts cold and a crash or a hang is a
 * result. The two sides talk through files that have no names, and the worker dies with its parent,
 * so nothing is ever left behind. */
#ifndef DC_WORKER_H
#define DC_WORKER_H

#include "base/watch.h"
#include "harness/run/job.h"
#include "harness/run/recording.h"

typedef struct {
    json_t *json; /* as dc_drive gives it */
    dc_recording *recording;
    dc_mapping parcels;
} dc_outcome;

/* Starts this same program with the argument "worker". */
dc_status dc_worker_run(dc_outcome *out, const dc_job *job, const dc_graph *taps,
                        const dc_watch *watch, dc_error *err);

/* From the descriptors of three files. Release `out` whether or not this succeeds. */
dc_status dc_outcome_open(dc_outcome *out, int result, int recording, int parcels,
                          const dc_graph *taps, dc_error *err);
void dc_outcome_release(dc_outcome *outcome); /* accepts a zeroed one */

int dc_worker_main(void); /* the other side; returns the exit status */

#endif
