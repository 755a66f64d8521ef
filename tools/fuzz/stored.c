/* What detcheck stored earlier: goldens, tuning files, references, histories, results and traces.
 */
#include "harness/check/check.h"
#include "harness/check/diff.h"
#include "harness/check/shards.h"
#include "harness/report/history.h"
#include "harness/report/report.h"
#include "harness/result/result.h"
#include "harness/target/worker/driver.h"
#include "tools/fuzz/fuzz.h"

#include <string.h>
#include <unistd.h>

static dc_inputs builtin;

/* A worker's job, in this process, where its coverage counts. */
static dc_status run_here(dc_outcome *out, dc_target *target, const dc_job *job,
                          const dc_watch *watch, dc_error *err)
{
    FILE *recording = tmpfile();
    json_t *json;
    if (!recording) abort();
    dc_status st = dc_drive(&json, job, builtin.model, NULL, recording, NULL, err);
    fflush(recording);
    *out = dc_outcome_of(json);
    if (st == DC_OK) st = dc_recording_open(&out->recording, fileno(recording), err);
    fclose(recording);
    return st;
}

/* run.sh copies the scenarios of tests/formats here. */
static void check(const char *path)
{
    if (!builtin.model) must(dc_inputs_load_model(&builtin, "builtin:tiny-llama", NULL, &ignored));
    dc_scenario *scenario;
    dc_inputs inputs;
    must(dc_scenario_load(&scenario, path, NULL, &ignored));
    must(dc_inputs_load_like(&inputs, scenario, &builtin, &ignored));
    dc_target target = { run_here, .can = { .record = true, .replay = true, .force = true } };
    json_t *result = dc_check_on(&target, scenario, &inputs,
                                 &(dc_check_options){ .command = "", .folder = "." });
    render(result);
    json_decref(result);
    dc_inputs_release(&inputs);
    dc_scenario_free(scenario);
}

void fuzz_golden(const char *bytes, size_t size)
{
    save("golden-1.json", bytes, size);
    check("golden.yaml");
}

void fuzz_tuning(const char *bytes, size_t size)
{
    save("tuning-1.json", bytes, size);
    check("tuning.yaml");
}

void fuzz_reference(const char *bytes, size_t size)
{
    static const char yaml[] = "model: builtin:tiny-llama\nengine: {backend: cpu, threads: 1}\n"
                               "prompts: [{ids: [1, 2]}]\ngenerate: {max_tokens: 2}\n"
                               "diagnose: false\nreference: r.jsonl\n";
    if (memmem(bytes, size, "trace", 5)) return; /* which could name any file of this machine */
    save("s.yaml", yaml, sizeof yaml - 1);
    save("r.jsonl", bytes, size);
    check("s.yaml");
}

/* It gains a night, and is rendered. */
void fuzz_history(const char *bytes, size_t size)
{
    static json_t *result;
    if (!result) must(dc_result_load(&result, "result-1.json", &ignored));
    json_t *history;
    dc_text text = { 0 };
    save("history.json", bytes, size);
    if (dc_history_load(&history, "history.json", &ignored) != DC_OK) return;
    dc_history_add(history, result);
    dc_report_index_html(&text, history, ".", NULL);
    dc_report_index_markdown(&text, history);
    free(text.bytes);
    json_decref(history);
}

static void diff(dc_status (*compare)(json_t **, const dc_diff_options *, dc_error *),
                 const char *a, const char *b, const char *model)
{
    json_t *result;
    if (compare(&result, &(dc_diff_options){ { a, b }, model, .command = "", .folder = "." },
                &ignored) == DC_OK)
        render(result);
    json_decref(result);
}

/* Alone, against a sound one, and as a shard beside a sound shard. */
void fuzz_result(const char *bytes, size_t size)
{
    json_t *result, *other, *merged;
    save("result.json", bytes, size);
    if (dc_result_load(&result, "result.json", &ignored) != DC_OK) return;
    render(result);
    diff(dc_diff_results, "result.json", "shard-2/result.json", NULL);
    must(dc_result_load(&other, "shard-2", &ignored));
    json_t *both = json_pack("[oo]", result, other);
    if (dc_shards_merge(&merged, both, &ignored) == DC_OK) render(json_array_get(merged, 0));
    json_decref(merged);
    json_decref(both);
}

/* The audit is slow, so only some inputs get it. */
void fuzz_trace(const char *bytes, size_t size)
{
    save("t.safetensors", bytes, size);
    const char *paths[] = { "t.safetensors", "trace-1.safetensors" };
    diff(dc_diff_traces, paths[size % 2], paths[1 - size % 2],
         size % 7 ? NULL : "builtin:tiny-llama");
    diff(dc_diff_traces, paths[0], paths[0], NULL);
}
