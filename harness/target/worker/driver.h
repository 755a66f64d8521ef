/* driver.h: plays a job to an engine in this process. Arrivals are scripted by step and seeded, so
 * each pass, and each replay, has the same steps. */
#ifndef DC_DRIVER_H
#define DC_DRIVER_H

#include "base/progress.h"
#include "harness/target/job.h"

#include <stdio.h>

/* *out has "requests", "observed", "environment", "backend_reason" and "notes"; and
 * where they apply, the "tuning" in use and the "tuning_export". `progress` is told of
 * every step. `resident` may be NULL. */
dc_status dc_drive(json_t **out, const dc_job *job, const dc_model *model, dc_resident *resident,
                   FILE *recording, const dc_progress *progress, dc_error *err);

#endif
