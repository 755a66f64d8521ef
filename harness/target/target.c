#include "harness/target/target.h"

#include "harness/target/worker/mpirun.h"
#include "harness/target/worker/worker.h"

typedef struct {
    dc_target target;
    dc_worker worker;
    dc_mpirun *mpirun; /* NULL unless some run needs it */
} engine_target;

static dc_status run_engine(dc_outcome *out, dc_target *target, const dc_job *job,
                            const dc_watch *watch, dc_error *err)
{
    engine_target *engine = (engine_target *)target;
    if (job->settings.engine.collectives != DC_COMM_MPI)
        return dc_worker_run(out, &engine->worker, job, watch, err);
    dc_worker_dismiss(&engine->worker);
    return dc_mpirun_run(out, engine->mpirun, job, watch, err);
}

static json_t *count_workers(const dc_target *target)
{
    return json_pack("{si}", "workers", ((const engine_target *)target)->worker.n_started);
}

static void close_engine(dc_target *target)
{
    dc_worker_dismiss(&((engine_target *)target)->worker);
    dc_mpirun_free(((engine_target *)target)->mpirun);
    free(target);
}

dc_status dc_target_open(dc_target **out, const dc_scenario *scenario, const dc_inputs *inputs,
                         const char *folder, dc_error *err)
{
    *out = NULL;
    if (scenario->target == DC_TARGET_SERVER)
        return dc_server_open(out, scenario, inputs, folder, err);
    if (scenario->target == DC_TARGET_COMMAND)
        return dc_program_open(out, scenario, inputs, folder, err);
    if (scenario->target == DC_TARGET_TORCH)
        return dc_torch_open(out, scenario, inputs, folder, err);
    engine_target engine = { { run_engine,
                               close_engine,
                               { .restart = true,
                                 .record = true,
                                 .replay = true,
                                 .force = true,
                                 .reprompt = true,
                                 .pin = true,
                                 .widen = true },
                               .sum_up = count_workers } };
    for (int i = 0; i < scenario->matrix.runs.n && !engine.mpirun; i++)
        if (scenario->matrix.runs.at[i].settings.engine.collectives == DC_COMM_MPI)
            DC_TRY(dc_mpirun_new(&engine.mpirun, scenario, inputs, folder, err));
    *out = dc_memdup(&engine, 1, sizeof engine);
    return DC_OK;
}
