/* worker.h: runs a job in a fresh process, so that every run starts cold and a crash or a hang is a
 * result. The two sides talk through files that have no names, and the worker dies with its parent,
 * so nothing is ever left behind. */
#ifndef DC_WORKER_H
#define DC_WORKER_H

#include "base/watch.h"
#include "harness/target/job.h"
#include "harness/target/outcome.h"

/* Starts this same program with the argument "worker". */
dc_status dc_worker_run(dc_outcome *out, const dc_job *job, const dc_watch *watch, dc_error *err);

int dc_worker_main(void); /* the other side; returns the exit status */

#endif
