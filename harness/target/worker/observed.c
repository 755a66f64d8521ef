#include "harness/target/worker/observed.h"

#include "base/random.h"

#include <string.h>
#include <unistd.h>

static void stir(uint64_t *digest, int value)
{
    *digest = dc_random_at(*digest, (uint64_t)value);
}

void dc_observed_add_step(dc_observed *o, const dc_step *step, int number)
{
    int n_compared = 0, n_prefilling = 0;
    for (const dc_slice *slice = step->slices; slice < step->slices + step->n_slices; slice++) {
        const dc_sequence *s = slice->sequence;
        int n_known = slice->n_rows - slice->n_drafts;
        n_prefilling += slice->first < s->n_prompt || n_known > 1;
        if (s->tag < 0) continue;
        n_compared++;
        o->max_chunk = DC_MAX(o->max_chunk, n_known);
        o->n_drafts += slice->n_drafts;
        o->n_rejected += slice->n_rejected;
        o->n_drafting += s->finish && s->has_drafted;
        o->max_prompt = DC_MAX(o->max_prompt, s->n_prompt);
        if (slice->inherits) o->n_cache_hits += slice->first;
        if (s->forced.n && n_known > 1)
            o->n_rescored_rows +=
                DC_MAX(slice->first + slice->n_rows - DC_MAX(slice->first, s->n_prompt), 0);
    }
    if (n_compared == 0) return;
    o->n_steps++;
    o->n_mixed_steps += n_prefilling > 0 && n_prefilling < step->n_slices;
    o->max_batch = DC_MAX(o->max_batch, step->n_slices);
    o->max_rows = DC_MAX(o->max_rows, step->n_rows);
    o->n_padded_rows += step->batch->n_padding;
    stir(&o->steps_digest, number);
    for (int row = 0; row < step->n_rows; row++) {
        stir(&o->steps_digest, step->batch->tokens.at[row]);
        stir(&o->steps_digest, step->batch->slots.at[row]);
    }
}

void dc_observed_add_earlier(dc_observed *o, const dc_sequence *finished)
{
    o->n_earlier++;
    for (int i = 0; i < finished->tokens.n; i++)
        stir(&o->earlier_digest, finished->tokens.at[i]);
}

static json_t *hex(uint64_t digest)
{
    return json_sprintf("%016llx", (unsigned long long)digest);
}

/* Where the matmul tactics came from, and a digest of them. */
static json_t *tactics_of(const dc_engine *engine, const dc_job *job)
{
    if (!dc_engine_tuning(engine)) return json_string("usual");
    char *text =
        json_dumps(dc_json_at(dc_engine_tuning(engine), "ranks"), JSON_COMPACT | JSON_SORT_KEYS);
    dc_hash hash = dc_sha256(text, strlen(text));
    free(text);
    return json_sprintf("%s %.8s",
                        job->tuning.imported ? "imported"
                        : job->tuning.script ? "scripted"
                                             : "timed",
                        hash.hex);
}

static bool shares_scales(const dc_graph *graph, dc_numerics numerics)
{
    for (int i = 0; i < graph->taps.n; i++)
        if (dc_tap_shares_scale(&graph->taps.at[i], numerics)) return true;
    return false;
}

static json_t *setup_of(const dc_observed *o, const dc_engine *engine, const dc_job *job)
{
    const dc_engine_settings *settings = &job->settings.engine;
    const dc_placement *placement = dc_engine_placement(engine);
    const dc_comm *comm = placement->comm;
    const dc_device *device = placement->devices.at[0];
    json_t *tuned_ops = json_array();
    dc_numerics used = dc_engine_numerics(settings);
    unsigned ops = dc_graph_ops(o->graph);
    used.tuned_ops &= DC_PINNABLE_OPS & (ops | (unsigned)(comm->n_ranks > 1) << DC_OP_ALLREDUCE);
    if (!shares_scales(o->graph, used)) used.tuned_ops &= ~(1U << DC_OP_QUANTIZE);
    if (o->max_chunk <= 1 && !o->n_drafts) used.tuned_ops &= ~(1U << DC_OP_SCAN); /* no chunks */
    for (int op = 0; op < DC_N_OPS; op++)
        if (dc_is_tuned(used, op)) json_array_append_new(tuned_ops, json_string(dc_op_names[op]));
    if (placement->vendor_matmul && !(ops >> DC_OP_MOE & 1) && !dc_engine_tuning(engine) &&
        !used.tensor_core_attention)
        used.tensor_cores = DC_NO_TENSOR_CORES; /* the vendor has every matmul */
    return json_pack(
        "{si si ss si ss sb ss ss ss so ss so so* ss* so* so*}", "ranks", comm->n_ranks, "devices",
        placement->devices.n, "collectives", comm->n_ranks > 1 ? comm->calls->name : "none",
        "threads", device->n_shared_calls || placement->vendor_matmul ? device->n_threads : 1,
        "backend", device->backend->name, "simulated", device->is_simulated, "kernels",
        device->kernels, "matmul", placement->vendor_matmul ? "vendor" : "own", "tensor_cores",
        dc_tensor_cores_names[used.tensor_cores], "tactics", tactics_of(engine, job), "dtype",
        dc_dtype_names[settings->dtype], "tuned_ops", tuned_ops, "tensor_core_attention",
        used.tensor_core_attention ? json_true() : NULL, "kv_dtype",
        used.has_fp8_cache && ops >> DC_OP_ATTENTION & 1 ? "fp8" : NULL, "quantized_activations",
        ops >> DC_OP_QUANTIZE & 1 && !used.keeps_activations ? json_true() : NULL,
        "expert_parallel",
        dc_sharding_of(comm->n_ranks, used).expert_parallel ? json_true() : NULL);
}

/* Under MPI: each rank's process, the host of each, and the devices of them all. */
static json_t *spread_of(json_t *processes)
{
    json_t *hosts = json_array(), *devices = json_object();
    size_t rank;
    const json_t *process;
    json_array_foreach (processes, rank, process) {
        json_array_append(hosts, dc_json_at(process, "host"));
        char *device =
            dc_format("%s %d", dc_json_string(process, "host"), dc_json_int(process, "gpu"));
        json_object_set(devices, device, json_true());
        free(device);
    }
    int n_devices = (int)json_object_size(devices);
    json_decref(devices);
    return json_pack("{sO so si}", "processes", processes, "hosts", hosts, "devices", n_devices);
}

json_t *dc_observed_to_json(const dc_observed *o, const dc_engine *engine, const dc_job *job)
{
    const dc_scheduler *scheduler = dc_engine_scheduler(engine);
    const dc_device *device = dc_engine_placement(engine)->devices.at[0];
    int n_evicted = dc_kv_pool_n_evicted(scheduler->pool);
    json_t *json = json_pack("{si si si so si si si si}", "pid", (int)getpid(), "steps", o->n_steps,
                             "mixed_steps", o->n_mixed_steps, "steps_digest", hex(o->steps_digest),
                             "max_batch", o->max_batch, "max_rows", o->max_rows, "max_chunk",
                             o->max_chunk, "max_prompt", o->max_prompt);
    dc_json_extend(
        json,
        json_pack("{sI si si si si sI s{si so ss}}", "cache_hits", (json_int_t)o->n_cache_hits,
                  "preemptions", scheduler->n_preemptions, "evictions", n_evicted, "pool_shortages",
                  scheduler->n_preemptions + scheduler->n_stalls + n_evicted, "cancellations",
                  o->n_cancellations, "rescored_rows", (json_int_t)o->n_rescored_rows, "history",
                  "requests", o->n_earlier, "digest", hex(o->earlier_digest), "memory",
                  dc_memory_names[!device->fills      ? DC_MEMORY_UNTOUCHED
                                  : device->fill_byte ? DC_MEMORY_NAN
                                                      : DC_MEMORY_ZEROS]));
    dc_json_extend(json, json_pack("{si sf so}", "pool_blocks", o->n_pages, "step_seconds",
                                   round(o->seconds * 1e6) / 1e6, "faults",
                                   dc_setting_value(&job->settings, dc_setting_find("faults"))));
    dc_json_extend(json, json_pack("{sI s{sI sI}}", "fused_ops", (json_int_t)device->n_fused_ops,
                                   "graphs", "launches", (json_int_t)device->n_graph_launches,
                                   "padded_rows", (json_int_t)o->n_padded_rows));
    if (o->n_drafts)
        dc_json_extend(json, json_pack("{s{sI sI si}}", "drafts", "tokens", (json_int_t)o->n_drafts,
                                       "accepted", (json_int_t)(o->n_drafts - o->n_rejected),
                                       "requests", o->n_drafting));
    dc_json_extend(json, setup_of(o, engine, job));
    json_t *processes = dc_engine_placement(engine)->processes;
    if (processes) dc_json_extend(json, spread_of(processes));
    return json;
}

/* Those that can change what a library computes. */
static json_t *library_variables(void)
{
    static const char *const prefixes[] = { "CUBLAS_",      "CUBLASLT_",
                                            "CUDA_MPS_",    "NVIDIA_TF32_OVERRIDE=",
                                            "NCCL_",        "OPENBLAS_",
                                            "OMPI_MCA_coll" };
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
