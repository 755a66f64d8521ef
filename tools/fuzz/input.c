/* The files that people write: scenarios, prompts and rollouts. */
#include "harness/check/mismatch.h"
#include "harness/scenario/launch.h"
#include "harness/target/job.h"
#include "tools/fuzz/fuzz.h"

#include <string.h>

/* Whatever model it names, it gets the builtin, so nothing is fetched. No target is opened. */
static void load(const char *path)
{
    static dc_inputs builtin, none;
    if (!builtin.model) must(dc_inputs_load_model(&builtin, "builtin:tiny-llama", NULL, &ignored));
    dc_scenario *scenario;
    dc_inputs inputs;
    if (dc_scenario_load(&scenario, path, NULL, &ignored) != DC_OK) return;
    if (dc_inputs_load_like(&inputs, scenario, scenario->model ? &builtin : &none, &ignored) ==
        DC_OK) {
        const dc_run_spec *last = &scenario->matrix.runs.at[scenario->matrix.runs.n - 1];
        dc_job job = dc_job_new(&inputs, &last->settings, 1);
        if (scenario->model) json_decref(dc_job_to_json(&job));
        dc_job_release(&job);
    }
    dc_inputs_release(&inputs);
    dc_scenario_free(scenario);
}

void fuzz_scenario(const char *bytes, size_t size)
{
    if (memmem(bytes, size, "file", 4)) return; /* which could name any file of this machine */
    save("s.yaml", bytes, size);
    load("s.yaml");
}

/* As another engine's prompts, since messages then need no Python. */
void fuzz_prompts(const char *bytes, size_t size)
{
    static const char *const names[] = { "p.txt", "p.csv", "p.tsv", "p.jsonl", "p.json" };
    for (int i = 0; i < DC_COUNT(names); i++) {
        char *yaml =
            dc_format("server: {url: 'http://127.0.0.1:1'}\nprompts: {file: %s}\n", names[i]);
        save(names[i], bytes, size);
        save("s.yaml", yaml, strlen(yaml));
        load("s.yaml");
        free(yaml);
    }
}

/* Alone, and then as both files of a pair. */
void fuzz_rollouts(const char *bytes, size_t size)
{
    save("r.jsonl", bytes, size);
    for (int i = 0; i < 2; i++) {
        dc_mismatch_options options = {
            { "r.jsonl", i ? "r.jsonl" : NULL }, .dtype = -1, .command = "", .folder = "out"
        };
        json_t *result;
        if (dc_mismatch(&result, &options, &ignored) == DC_OK) render(result);
        json_decref(result);
    }
}
