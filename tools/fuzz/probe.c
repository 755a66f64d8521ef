/* What an engine leaves behind: a recording, and a probe's account of its run. */
#include "harness/check/check.h"
#include "harness/compare/locate.h"
#include "harness/target/sighting.h"
#include "harness/target/worker/driver.h"
#include "tools/fuzz/fuzz.h"

#include <string.h>

/* Runs the second job of a scenario on our engine, which pages, caches and splits it. */
static void write_recording(const char *path)
{
    static const char yaml[] = "model: builtin:tiny-qwen\nprompts: [{ids: [1, 2], copies: 2}]\n"
                               "engine: {backend: cpu, threads: 1, batch: 2, tp: 2}\n"
                               "generate: {max_tokens: 2}\naudit: true\n";
    dc_scenario *scenario;
    dc_inputs inputs;
    json_t *outcome;
    save("s.yaml", yaml, strlen(yaml));
    must(dc_scenario_load(&scenario, "s.yaml", NULL, &ignored));
    must(dc_inputs_load(&inputs, scenario, NULL, &ignored));
    dc_job job = dc_job_new(&inputs, &scenario->matrix.runs.at[0].settings, 1);
    FILE *file = fopen(path, "wbe");
    if (!file) abort();
    must(dc_drive(&outcome, &job, inputs.model, NULL, file, NULL, &ignored));
    fclose(file);
    json_decref(outcome);
    dc_job_release(&job);
    dc_inputs_release(&inputs);
    dc_scenario_free(scenario);
}

static dc_recording *open_recording(const char *path)
{
    FILE *file = fopen(path, "rbe");
    dc_recording *recording;
    if (!file) abort();
    dc_recording_open(&recording, fileno(file), &ignored);
    fclose(file);
    return recording;
}

static void read_every_row(const dc_track *track)
{
    for (dc_site at = { 0 }; at.tap < track->graph->taps.n; at.tap++) {
        for (at.position = 0; at.position < track->tokens.n; at.position++) {
            dc_row row = dc_track_row(track, at);
            if (row.values)
                dc_sha256(row.values, sizeof(float) * track->graph->taps.at[at.tap].width);
            for (int rank = 0; row.is_recorded && rank < track->n_ranks; rank++)
                dc_row_plan(row, rank, at.position);
        }
    }
}

/* Against our engine's recording, which is also the seed. */
void fuzz_recording(const char *bytes, size_t size)
{
    static dc_recording *sound;
    if (!sound) {
        write_recording("sound");
        write_recording("corpus/engine");
        sound = open_recording("sound");
    }
    save("recording", bytes, size);
    dc_recording *recording = open_recording("recording");
    if (!recording) return;
    for (int request = 0; request < 2; request++) {
        dc_track a = dc_recording_track(recording, request), b = dc_recording_track(sound, 0);
        read_every_row(&a);
        dc_recording_make_whole(&a);
        if (dc_check_widths(&a, &b, (const char *[]){ "a", "b" }, &ignored) != DC_OK) continue;
        dc_location location = dc_locate(&a, &b, (dc_search){ .measures = true });
        dc_location_release(&location);
    }
    dc_sighting seen = { json_pack("{si s[i]}", "prompt_tokens", 2, "output_ids", 1), 0, 3 };
    json_t *requests = json_pack("[{}]");
    dc_sightings_settle(recording, requests, NULL, &(dc_sightings){ &seen, 1 }, &ignored);
    json_decref(requests);
    json_decref(seen.answer);
    dc_recording_free(recording);
}

static json_t *script; /* of the probe: see seeds/probe.jsonl */

static void flatten(dc_ints *out, const json_t *value)
{
    size_t i;
    const json_t *item;
    if (json_is_integer(value)) DC_PUSH(*out, (int)json_integer_value(value));
    json_array_foreach (value, i, item)
        flatten(out, item);
}

/* A record is written as its type and its 32-bit words, so that the mutator can change a field. */
static void write_records(FILE *file, const json_t *run)
{
    json_t *graph = json_pack("{}"), *record;
    json_object_update(graph, dc_json_at(script, "graph"));
    json_object_update(graph, dc_json_at(run, "graph"));
    char *text = json_dumps(graph, JSON_COMPACT);
    fputs(DC_STREAM_MAGIC, file);
    fwrite(&(uint64_t){ DC_STREAM_VERSION }, sizeof(uint64_t), 1, file);
    dc_stream_add(file, DC_RECORD_GRAPH, text, strlen(text), NULL, 0);
    size_t i;
    json_array_foreach (dc_json_at(run, "records"), i, record) {
        dc_ints words = { 0 };
        flatten(&words, record);
        if (words.n)
            dc_stream_add(file, words.at[0], words.at + 1, sizeof(int) * (words.n - 1), NULL, 0);
        free(words.at);
    }
    dc_stream_add(file, DC_RECORD_END, NULL, 0, NULL, 0);
    free(text);
    json_decref(graph);
}

static dc_status play(dc_outcome *out, dc_target *target, const dc_job *job, const dc_watch *watch,
                      dc_error *err)
{
    int which = (job->settings.engine.batch > 1) + 2 * job->settings.torch.widen;
    const json_t *run = json_array_get(dc_json_at(script, "runs"), which);
    json_t *outcome = json_object();
    json_object_update(outcome, dc_json_at(script, "outcome"));
    json_object_update(outcome, dc_json_at(run, "outcome"));
    FILE *result = tmpfile(), *recording = tmpfile();
    if (!result || !recording) abort();
    json_dumpf(outcome, result, 0);
    write_records(recording, run);
    fflush(result);
    fflush(recording);
    dc_status st = dc_outcome_open(out, fileno(result), fileno(recording), err);
    fclose(recording);
    fclose(result);
    json_decref(outcome);
    return st;
}

static json_t *explain(dc_target *target, const dc_question *question, const dc_watch *watch)
{
    return json_deep_copy(dc_json_at(script, "explain"));
}

/* A whole check of a PyTorch model, whose probe says what the input has. */
void fuzz_probe(const char *bytes, size_t size)
{
    static const char yaml[] = "torch: {load: 'm:f'}\nprompts: [{ids: [1]}]\n"
                               "generate: {max_tokens: 1}\nvary: {batch: [1, 2]}\n"
                               "diagnose: {fix: false, threshold: false, shrink: false}\n";
    if (memmem(bytes, size, "trace", 5)) return; /* which could name any file of this machine */
    script = json_loadb(bytes, size, JSON_ALLOW_NUL, NULL);
    if (!script) return;
    dc_scenario *scenario;
    dc_inputs inputs;
    save("s.yaml", yaml, strlen(yaml));
    must(dc_scenario_load(&scenario, "s.yaml", NULL, &ignored));
    must(dc_inputs_load(&inputs, scenario, NULL, &ignored));
    dc_target target = {
        play, .explain = explain,
        .can = { .record = true, .replay = true, .force = true, .pin = true, .widen = true }
    };
    json_t *result = dc_check_on(&target, scenario, &inputs,
                                 &(dc_check_options){ .command = "", .folder = "." });
    must(dc_json_save("result.json", result, &ignored));
    render(result);
    json_decref(result);
    dc_inputs_release(&inputs);
    dc_scenario_free(scenario);
    json_decref(script);
}
