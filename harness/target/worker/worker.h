/* worker.h: runs jobs in another process, so that a crash or a hang is a result. A job says whether
 * that has to be a fresh one, and whether it may stay for later jobs with its weights loaded. There
 * is one worker at a time, so memory holds one copy of those, and it takes no job after a failure.
 *
 * The worker dies with its parent, and their files have no names, so nothing is left behind. */
#ifndef DC_WORKER_H
#define DC_WORKER_H

#include "base/process.h"
#include "base/watch.h"
#include "harness/target/job.h"
#include "harness/target/outcome.h"

/* Zeroed is none yet. All of its jobs must have one model. */
typedef struct {
    dc_process process;
    int socket; /* to the process, if there is one */
    int n_started;
} dc_worker;

/* A worker is this same program, with the argument "worker". */
dc_status dc_worker_run(dc_outcome *out, dc_worker *worker, const dc_job *job,
                        const dc_watch *watch, dc_error *err);
void dc_worker_dismiss(dc_worker *worker); /* the one that has stayed, if any */

#endif
