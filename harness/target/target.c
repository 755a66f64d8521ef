#include "harness/target/target.h"

typedef struct {
    dc_target target;
    const dc_taps *taps;
} engine_target;

static dc_status run_engine(dc_outcome *out, dc_target *target, const dc_job *job,
                            const dc_watch *watch, dc_error *err)
{
    return dc_worker_run(out, job, ((engine_target *)target)->taps, watch, err);
}

static void close_engine(dc_target *target)
{
    free(target);
}

dc_status dc_target_open(dc_target **out, const dc_scenario *scenario, const dc_subject *subject,
                         const char *folder, dc_error *err)
{
    *out = NULL;
    if (scenario->target == DC_TARGET_SERVER)
        return dc_server_open(out, scenario, subject, folder, err);
    if (scenario->target == DC_TARGET_COMMAND) return dc_program_open(out, scenario, folder, err);
    *out = dc_memdup(&(engine_target){ { run_engine, close_engine, true }, &subject->model->taps },
                     1, sizeof(engine_target));
    return DC_OK;
}
