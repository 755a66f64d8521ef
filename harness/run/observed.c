#include "harness/run/observed.h"

#include <string.h>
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
    const dc_placement *placement = dc_engine_placement(engine);
    const dc_comm *comm = placement->comm;
    const dc_device *device = comm->devices[0];
    json_t *tuned_ops = json_array();
    for (int op = 0; op < DC_N_PINNABLE_OPS; op++)
        if (dc_is_tuned(dc_engine_numerics(settings), op))
            json_array_append_new(tuned_ops, json_string(dc_op_names[op]));
    return json_pack("{si si si si si si si si ss si ss sb ss ss ss so}", "pid", (int)getpid(),
                     "steps", o->n_steps, "mixed_steps", o->n_mixed_steps, "max_batch",
                     o->max_batch, "max_rows", o->max_rows, "max_chunk", o->max_chunk, "ranks",
                     comm->n_ranks, "devices", placement->devices.n, "collectives",
                     comm->n_ranks > 1 ? comm->calls->name : "none", "threads",
                     device->n_shared_calls || placement->vendor_matmul ? device->n_threads : 1,
                     "backend", device->backend->name, "simulated", device->is_simulated, "kernels",
                     device->kernels, "matmul", placement->vendor_matmul ? "vendor" : "own",
                     "dtype", dc_dtype_names[settings->dtype], "tuned_ops", tuned_ops);
}

/* Those that can change what a library computes. */
static json_t *library_variables(void)
{
    static const char *const prefixes[] = { "CUBLAS_", "NVIDIA_TF32_OVERRIDE=", "NCCL_",
                                            "OPENBLAS_" };
    json_t *variables = json_object();
    for (char **entry = environ; *entry; entry++) {
        for (int i = 0; i < DC_COUNT(prefixes); i++) {
            if (!dc_starts_with(*entry, prefixes[i]) || !strchr(*entry, '=')) continue;
            char *name = dc_strndup(*entry, strcspn(*entry, "="));
            json_object_set_new(variables, name, dc_json_from_string(strchr(*entry, '=') + 1));
            free(name);
        }
    }
    return variables;
}

json_t *dc_environment_of(const dc_engine *engine)
{
    const dc_placement *placement = dc_engine_placement(engine);
    const dc_device *device = placement->devices.at[0];
    json_t *json = json_pack("{ss so sb ss}", "backend", device->backend->name, "device",
                             dc_json_from_string(device->name), "simulated", device->is_simulated,
                             "kernels", device->kernels);
    if (*device->details) json_object_set_new(json, "details", json_string(device->details));
    if (*device->vendor)
        json_object_set_new(json, "matmul_library", dc_json_from_string(device->vendor));
    if (*placement->comm->library)
        json_object_set_new(json, "collectives_library", json_string(placement->comm->library));
    if (*device->vendor || *placement->comm->library)
        json_object_set_new(json, "variables", library_variables());
    return json;
}
