/* What users have stored must open in every later release. The files of tests/formats were written
 * by the release that brought their format, and are never written again. */
#include "tests/sandbox.h"

#include <unistd.h>

static const char *stored(const char *name)
{
    return in_project(FORMAT("tests/formats/%s", name));
}

/* The scenario and its golden, beside the mocks that the scenario starts. */
static void fetch_scenario(const char *name)
{
    ck_assert_int_eq(symlink(in_project("tests/mock"), "mock"), 0);
    write_file("s.yaml", read_file(stored(FORMAT("%s.yaml", name))));
    const char *golden = FORMAT("golden-1-%s.json", name);
    write_file(golden, read_file(stored(golden)));
}

static const struct {
    const char *file;
    int status;
    const char *shown; /* on the terminal and on the page */
} results[] = {
    { "result-1.json", 0, "layers.0." },
    { "result-1-server.json", 0, "-0.944359375" },
    { "result-1-command.json", 0, "-0.944359375" },
    { "result-1-diff.json", 1, "layers.0.q_rope" },
};

START_TEST(a_result_of_format_1_opens_whole)
{
    command c = detcheck(FORMAT("report %s --out out", stored(results[_i].file)));
    EXITS(c, results[_i].status);
    ck_assert(json_equal(c.result, read_json(stored(results[_i].file))));
    CONTAINS(c.out, "diverged: ");
    CONTAINS(c.out, results[_i].shown);
    CONTAINS(read_file("out/report.html"), results[_i].shown);
    const json_t *f = item(c.result, "findings", 0);
    if (!is_null_at(f, "tensor")) CONTAINS(read_file("out/report.html"), string_at(f, "tensor"));
}
END_TEST

static const char *const other_engines[] = { "server", "command" };

START_TEST(a_result_of_format_1_is_compared_with_a_new_one)
{
    const char *diff =
        FORMAT("diff %s new --out out", stored(FORMAT("result-1-%s.json", other_engines[_i])));
    fetch_scenario(other_engines[_i]);
    command c = detcheck("run s.yaml --set diagnose=false --out new");
    EXITS(c, 0);
    c = detcheck(diff);
    EXITS(c, 0);
    ck_assert_int_ge(int_at(c.result, "comparisons"), 2);
    json_t *changed = read_json("new/result.json");
    json_t *request = item(item(changed, "runs", 1), "requests", 0);
    json_array_set_new(field_at(request, "logprobs"), 1, json_real(-7));
    json_object_set_new(request, "logprobs_sha256", json_sprintf("%064d", 0));
    write_file("new/result.json", kept(json_dumps(changed, 0)));
    c = detcheck(diff);
    EXITS(c, 1);
    ck_assert_int_eq(int_at(item(c.result, "findings", 0), "logprobs.index"), 1);
}
END_TEST

START_TEST(shards_of_format_1_are_merged)
{
    command c =
        detcheck(FORMAT("report %s %s --out out", stored("shards-1/2"), stored("shards-1/1")));
    EXITS(c, 1);
    ck_assert_int_eq(int_at(c.result, "shards"), 2);
    static const char *const runs[][2] = { { "baseline", "baseline" },
                                           { "tp=2", "identical" },
                                           { "traffic=#1", "diverged" } };
    ck_assert_int_eq(count(c.result, "runs"), DC_COUNT(runs));
    for (int i = 0; i < DC_COUNT(runs); i++) {
        ck_assert_str_eq(string_at(item(c.result, "runs", i), "id"), runs[i][0]);
        ck_assert_str_eq(string_at(item(c.result, "runs", i), "status"), runs[i][1]);
    }
    ck_assert(json_equal(field_at(c.result, "findings"),
                         field_at(read_json(stored("shards-1/2/result.json")), "findings")));
    static const char *const files[] = { "op-shard-2.safetensors", "repro-shard-2.yaml" };
    for (int i = 0; i < DC_COUNT(files); i++)
        ck_assert_int_eq(
            system(FORMAT("cmp '%s/%s' out/%s", stored("shards-1/2"), files[i], files[i])), 0);
}
END_TEST

START_TEST(a_stored_repro_shows_its_bug_until_that_is_gone)
{
    const char *run = FORMAT("run %s --out out", stored("shards-1/2/repro-shard-2.yaml"));
    command c = detcheck(run);
    EXITS(c, 1);
    ck_assert_str_eq(string_at(item(c.result, "findings", 0), "class"), "bug");
    ck_assert_str_eq(string_at(item(c.result, "findings", 0), "tensor"), "layers.0.q_rope");
    c = detcheck(FORMAT("%s --set engine.faults=null", run));
    EXITS(c, 0);
}
END_TEST

typedef struct {
    json_t *header;
    const char *data;
} tensor_file;

static tensor_file read_tensors(const char *path)
{
    const char *bytes = read_file(path);
    uint64_t size;
    memcpy(&size, bytes, sizeof size);
    return (tensor_file){ kept_json(json_loadb(bytes + sizeof size, size, 0, NULL)),
                          bytes + sizeof size + size };
}

static long long offset_of(const json_t *tensor, int end)
{
    return json_integer_value(item(tensor, "data_offsets", end));
}

/* Users' scripts read this file, so it must keep its names, types and values. */
START_TEST(an_ops_tensors_are_written_as_they_were)
{
    command c =
        detcheck(FORMAT("run %s --set diagnose.shrink=false --out out", stored("shards.yaml")));
    EXITS(c, 1);
    tensor_file was = read_tensors(stored("shards-1/2/op-shard-2.safetensors")),
                is = read_tensors("out/op.safetensors");
    const char *name;
    json_t *old;
    json_object_foreach (field_at(was.header, "__metadata__"), name, old)
        ck_assert_str_eq(string_at(field_at(is.header, "__metadata__"), name),
                         json_string_value(old));
    json_object_del(was.header, "__metadata__");
    ck_assert_int_eq(json_object_size(was.header), 6);
    json_object_foreach (was.header, name, old) {
        const json_t *new = json_object_get(is.header, name);
        ck_assert_msg(new, "%s is absent", name);
        ck_assert_str_eq(string_at(new, "dtype"), string_at(old, "dtype"));
        ck_assert(json_equal(field_at(new, "shape"), field_at(old, "shape")));
        const char *a = was.data + offset_of(old, 0), *b = is.data + offset_of(new, 0);
        size_t size = (size_t)(offset_of(old, 1) - offset_of(old, 0));
        if (!dc_streq(string_at(old, "dtype"), "F64")) {
            ck_assert_msg(memcmp(a, b, size) == 0, "%s differs", name);
            continue;
        }
        for (size_t at = 0; at < size; at += sizeof(double)) { /* these come from libm */
            double x, y;
            memcpy(&x, a + at, sizeof x);
            memcpy(&y, b + at, sizeof y);
            ck_assert_double_eq_tol(x, y, 1e-12);
        }
    }
}
END_TEST

/* The traces of `own-taps` have no logits, so their golden is one hash of taps such as blocks.2,
 * blocks.10 and logprob, in the order that its release gave them. */
static const struct {
    const char *name, *drift;
} goldens[] = {
    { "server", "--set 'server.start=[python3, -B, mock/server.py, \"${port}\", --api, vllm, "
                "--cache-drifts, --version, \"2\"]'" },
    { "command", "--set 'command=[python3, -B, mock/command.py, \"${in}\", \"${out}\", 4, lines]' "
                 "--set vary=null" },
    { "traces",
      "--set 'command=[python3, -B, mock/command.py, \"${in}\", \"${out}\", 4, traces]'" },
    { "own-taps",
      "--set 'command=[python3, -B, mock/command.py, \"${in}\", \"${out}\", 4, own-taps]'" },
};

START_TEST(a_golden_of_another_engine_matches_until_that_drifts)
{
    fetch_scenario(goldens[_i].name);
    command c = detcheck("run s.yaml --set diagnose=false --out out");
    EXITS(c, 0);
    ck_assert_str_eq(string_at(c.result, "golden.status"), "match");
    c = detcheck(FORMAT("run s.yaml --set diagnose=false --out out %s", goldens[_i].drift));
    EXITS(c, 1);
    ck_assert_str_eq(string_at(c.result, "golden.status"), "mismatch");
}
END_TEST

/* A mismatch is named from the stored fingerprints, so it shows that those still have their bits.
 */
START_TEST(a_golden_of_format_1_matches)
{
    command c = detcheck(FORMAT("run %s --out out", stored("golden.yaml")));
    EXITS(c, 0);
    ck_assert_str_eq(string_at(c.result, "golden.status"), "match");
    write_file("golden.yaml", read_file(stored("golden.yaml")));
    json_t *golden = read_json(stored("golden-1.json"));
    json_object_set_new(item(item(golden, "baselines", 0), "requests", 0), "logits_sha256",
                        json_sprintf("%064d", 0));
    json_object_set_new(field_at(item(golden, "baselines", 0), "taps"), "token", json_string("0"));
    OK(dc_json_save("golden-1.json", golden, &err));
    c = detcheck("run golden.yaml --out out");
    EXITS(c, 1);
    ck_assert_str_eq(string_at(c.result, "golden.tensor"), "token");
}
END_TEST

START_TEST(a_trace_of_format_1_is_equal_to_a_new_one)
{
    EXITS(detcheck(FORMAT("trace %s --set generate.max_tokens=1 --out new", stored("golden.yaml"))),
          0);
    command c = detcheck(
        FORMAT("diff %s new --model builtin:tiny-llama --out out", stored("trace-1.safetensors")));
    EXITS(c, 0);
    ck_assert_int_eq(count(c.result, "notes"), 1); /* of the taps after `token` */
    CONTAINS(c.out, "3 of the 72 taps of new, such as logprob, are in it alone");
}
END_TEST

START_TEST(a_trace_of_experts_is_equal_to_a_new_one_and_shows_a_bug)
{
    const char *trace = FORMAT("trace %s --out new", stored("moe.yaml")),
               *diff = FORMAT("diff %s new --model builtin:tiny-moe --out out",
                              stored("trace-1-moe.safetensors"));
    EXITS(detcheck(trace), 0);
    command c = detcheck(diff);
    EXITS(c, 0);
    ck_assert_int_eq(int_at(item(c.result, "runs", 0), "observed.taps"), 75);
    EXITS(detcheck(FORMAT("%s --set 'engine.faults=[{batch-rope: 1}]'", trace)), 0);
    c = detcheck(diff);
    EXITS(c, 1);
    const json_t *f = item(c.result, "findings", 0);
    ck_assert_str_eq(string_at(f, "class"), "bug");
    ck_assert_str_eq(string_at(f, "side"), "run");
    ck_assert_str_eq(string_at(f, "tensor"), "layers.0.q_rope");
}
END_TEST

/* A tuning file names the processor that it was made on, so this gets the name of the present one.
 */
static command import_tuning(const char *scenario, const char *file, const char *format)
{
    write_file("tuning.yaml", read_file(stored(scenario)));
    command here = detcheck("run tuning.yaml --set engine.tuning=null --out out");
    write_file(file, read_file(stored(file)));
    edit_json(file, "device",
              kept(json_dumps(field_at(here.result, "environment.device"), JSON_ENCODE_ANY)));
    edit_json(file, "format", format);
    return detcheck("run tuning.yaml --set engine.tuning.export=again.json --out out");
}

static const struct {
    const char *scenario, *file;
} tunings[] = { { "tuning.yaml", "tuning-1.json" }, { "tuning-moe.yaml", "tuning-1-moe.json" } };

START_TEST(a_tuning_file_of_format_1_is_followed)
{
    EXITS(import_tuning(tunings[_i].scenario, tunings[_i].file, "1"), 0);
    ck_assert(json_equal(read_json("again.json"), read_json(tunings[_i].file)));
}
END_TEST

static const struct {
    const char *file, *scenario;
} histories[] = { { "history-1.json", "golden" },
                  { "history-1-findings.json", "server" },
                  { "history-1-findings.json", "shards" } };

START_TEST(a_history_of_format_1_is_continued)
{
    const char *path = FORMAT("scenarios.%s", histories[_i].scenario);
    write_file("out/history.json", read_file(stored(histories[_i].file)));
    EXITS(detcheck(FORMAT("report %s --out out", stored("result-1.json"))), 0);
    ck_assert(json_equal(field_at(read_json("out/history.json"), path),
                         field_at(read_json(stored(histories[_i].file)), path)));
    CONTAINS(read_file("out/index.html"), histories[_i].scenario);
}
END_TEST

static const char *const newer[] = { "2", "4294967297" };

START_TEST(a_newer_format_is_refused)
{
    CONTAINS(import_tuning("tuning.yaml", "tuning-1.json", newer[_i]).err,
             "the tuning file has a newer format");
    write_file("r.json", read_file(stored("result-1.json")));
    edit_json("r.json", "format", newer[_i]);
    CONTAINS(detcheck("report r.json --out out").err, "this result has a newer format");
    static const char *const versions[] = { "format", "arithmetic", "fingerprint" };
    for (int i = 0; i < DC_COUNT(versions); i++) {
        write_file("golden.yaml", read_file(stored("golden.yaml")));
        write_file("golden-1.json", read_file(stored("golden-1.json")));
        edit_json("golden-1.json", versions[i], newer[_i]);
        command c = detcheck("run golden.yaml --out out");
        EXITS(c, 2);
        CONTAINS(c.err, "this golden has a newer format");
    }
}
END_TEST

void formats_suite(TCase *tests)
{
    ADD_TABLE(a_result_of_format_1_opens_whole, results);
    ADD_TABLE(a_result_of_format_1_is_compared_with_a_new_one, other_engines);
    ADD(shards_of_format_1_are_merged);
    ADD(a_stored_repro_shows_its_bug_until_that_is_gone);
    ADD(an_ops_tensors_are_written_as_they_were);
    ADD_TABLE(a_golden_of_another_engine_matches_until_that_drifts, goldens);
    ADD(a_golden_of_format_1_matches);
    ADD(a_trace_of_format_1_is_equal_to_a_new_one);
    ADD(a_trace_of_experts_is_equal_to_a_new_one_and_shows_a_bug);
    ADD_TABLE(a_tuning_file_of_format_1_is_followed, tunings);
    ADD_TABLE(a_history_of_format_1_is_continued, histories);
    ADD_TABLE(a_newer_format_is_refused, newer);
}
