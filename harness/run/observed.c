#include "harness/run/observed.h"

#include <unistd.h>

void dc_observed_add_step(dc_observed *o, const dc_step *step)
{
    int n_compared = 0, n_prefilling = 0;
    for (const dc_slice *slice = step->slices; slice < step->slices + step->n_slices; slice++) {
        n_prefilling += slice->first < slice->sequence->n_prompt;
        if (slice->sequence->tag < 0) continue;
        n_compared++;
        o->max_chunk = DC_MAX(o->max_chunk, slice->n_rows);
    }
    if (n_compared == 0) return;
    o->n_steps++;
    o->n_mixed_steps += n_prefilling > 0 && n_prefilling < step->n_slices;
    o->max_batch = DC_MAX(o->max_batch, step->n_slices);
    o->max_rows = DC_MAX(o->max_rows, step->n_rows);
}

json_t *dc_observed_to_json(const dc_observed *o, const dc_engine *engine,
                            const dc_engine_settings *settings)
{
    const dc_comm *comm = dc_engine_comm(engine);
    const dc_device *device = comm->devices[0];
    json_t *tuned_ops = json_array();
    for (int op = 0; op < DC_N_PINNABLE_OPS; op++)
        if (dc_is_tuned(dc_engine_numerics(settings), op))
            json_array_append_new(tuned_ops, json_string(dc_op_names[op]));
    return json_pack("{si si si si si si si ss si ss ss ss so}", "pid", (int)getpid(), "steps",
                     o->n_steps, "mixed_steps", o->n_mixed_steps, "max_batch", o->max_batch,
                     "max_rows", o->max_rows, "max_chunk", o->max_chunk, "ranks", comm->n_ranks,
                     "collectives", comm->n_ranks > 1 ? comm->calls->name : "none", "threads",
                     device->n_shared_calls ? device->n_threads : 1, "backend",
                     device->backend->name, "kernels", device->kernels, "dtype",
                     dc_dtype_names[settings->dtype], "tuned_ops", tuned_ops);
}

json_t *dc_environment_of(const dc_engine *engine)
{
    const dc_device *device = dc_engine_comm(engine)->devices[0];
    return json_pack("{ss so sb ss}", "backend", device->backend->name, "device",
                     dc_json_from_string(device->name), "simulated", false, "kernels",
                     device->kernels);
}
