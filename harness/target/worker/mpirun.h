/* mpirun.h: runs a job with a process for each rank, under Open MPI's mpirun. The outcome is a
 * worker's. mpirun has a guardian, and ranks die with mpirun, so nothing is left behind. */
#ifndef DC_MPIRUN_H
#define DC_MPIRUN_H

#include "base/watch.h"
#include "harness/target/job.h"
#include "harness/target/outcome.h"

typedef struct dc_mpirun dc_mpirun;

/* Starts nothing. The first two must outlive it. Its log goes to `folder`. */
dc_status dc_mpirun_new(dc_mpirun **out, const dc_scenario *scenario, const dc_inputs *inputs,
                        const char *folder, dc_error *err);
void dc_mpirun_free(dc_mpirun *mpirun); /* accepts NULL */

/* Says the command line first, unless it has said that one already. */
dc_status dc_mpirun_run(dc_outcome *out, dc_mpirun *mpirun, const dc_job *job,
                        const dc_watch *watch, dc_error *err);

/* What the log says went wrong in the latest start, or "". The caller frees it. */
DC_NONNULL char *dc_mpirun_complaint(const char *log_path);

#endif
