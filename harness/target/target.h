/* target.h: whatever a scenario checks, behind one call: our engine, a server or a command. */
#ifndef DC_TARGET_H
#define DC_TARGET_H

#include "harness/run/subject.h"
#include "harness/run/worker.h"

typedef struct dc_target dc_target;

struct dc_target {
    /* The outcome's JSON is as dc_drive gives it, without what the target cannot show. Only our
     * engine leaves a recording. */
    dc_status (*run)(dc_outcome *out, dc_target *target, const dc_job *job, const dc_watch *watch,
                     dc_error *err);
    void (*close)(dc_target *target); /* ends every process that it started, and frees it */
    bool can_restart;
};

/* Starts nothing yet, and fails if the target cannot honour a prompt or a setting. The first two
 * must outlive it. Logs go to `folder`. */
dc_status dc_target_open(dc_target **out, const dc_scenario *scenario, const dc_subject *subject,
                         const char *folder, dc_error *err);

/* The two that are not ours. */
dc_status dc_server_open(dc_target **out, const dc_scenario *scenario, const dc_subject *subject,
                         const char *folder, dc_error *err);
dc_status dc_program_open(dc_target **out, const dc_scenario *scenario, const char *folder,
                          dc_error *err);

#endif
