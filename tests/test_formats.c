/* What users have stored must open in every later release. The files of tests/formats were written
 * by the release that brought their format, and are never written again. */
#include "base/file.h"
#include "tests/sandbox.h"

static const char *stored(const char *name)
{
    return in_project(FORMAT("tests/formats/%s", name));
}

START_TEST(a_result_of_format_1_opens_whole)
{
    EXITS(detcheck(FORMAT("report %s --out out", stored("result-1.json"))), 0);
    json_t *result = read_json(stored("result-1.json"));
    ck_assert(json_equal(read_json("out/result.json"), result));
    CONTAINS(read_file("out/report.html"), dc_json_string(item(result, "findings", 0), "tensor"));
}
END_TEST

/* A mismatch is named from the stored fingerprints, so it shows that those still have their bits.
 */
START_TEST(a_golden_of_format_1_matches)
{
    command c = detcheck(FORMAT("run %s --out out", stored("golden.yaml")));
    EXITS(c, 0);
    ck_assert_str_eq(dc_json_string(c.result, "golden.status"), "match");
    write_file("golden.yaml", read_file(stored("golden.yaml")));
    json_t *golden = read_json(stored("golden-1.json"));
    json_object_set_new(item(item(golden, "baselines", 0), "requests", 0), "logits_sha256",
                        json_sprintf("%064d", 0));
    json_object_set_new(dc_json_at(item(golden, "baselines", 0), "taps"), "token",
                        json_string("0"));
    OK(dc_json_save("golden-1.json", golden, &err));
    c = detcheck("run golden.yaml --out out");
    EXITS(c, 1);
    ck_assert_str_eq(dc_json_string(c.result, "golden.tensor"), "token");
}
END_TEST

START_TEST(a_trace_of_format_1_is_equal_to_a_new_one)
{
    EXITS(detcheck(FORMAT("trace %s --set generate.max_tokens=1 --out new", stored("golden.yaml"))),
          0);
    command c = detcheck(
        FORMAT("diff %s new --model builtin:tiny-llama --out out", stored("trace-1.safetensors")));
    EXITS(c, 0);
    ck_assert_int_eq(count(c.result, "notes"), 0);
}
END_TEST

/* A tuning file names the processor that it was made on, so this gets the name of the present one.
 */
static command import_tuning(const char *key, const char *value)
{
    write_file("tuning.yaml", read_file(stored("tuning.yaml")));
    command here = detcheck("run tuning.yaml --set engine.tuning=null --out out");
    write_file("tuning-1.json", read_file(stored("tuning-1.json")));
    edit_json("tuning-1.json", "device",
              kept(json_dumps(dc_json_at(here.result, "environment.device"), JSON_ENCODE_ANY)));
    edit_json("tuning-1.json", key, value);
    return detcheck("run tuning.yaml --set engine.tuning.export=again.json --out out");
}

START_TEST(a_tuning_file_of_format_1_is_followed)
{
    EXITS(import_tuning("format", "1"), 0);
    ck_assert(json_equal(read_json("again.json"), read_json("tuning-1.json")));
}
END_TEST

START_TEST(a_history_of_format_1_is_continued)
{
    write_file("out/history.json", read_file(stored("history-1.json")));
    EXITS(detcheck(FORMAT("report %s --out out", stored("result-1.json"))), 0);
    ck_assert(json_equal(dc_json_at(read_json("out/history.json"), "scenarios.golden"),
                         dc_json_at(read_json(stored("history-1.json")), "scenarios.golden")));
    CONTAINS(read_file("out/index.html"), "golden");
}
END_TEST

static const char *const newer[] = { "2", "4294967297" };

START_TEST(a_newer_format_is_refused)
{
    CONTAINS(import_tuning("format", newer[_i]).err, "the tuning file has a newer format");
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
    ADD(a_result_of_format_1_opens_whole);
    ADD(a_golden_of_format_1_matches);
    ADD(a_trace_of_format_1_is_equal_to_a_new_one);
    ADD(a_tuning_file_of_format_1_is_followed);
    ADD(a_history_of_format_1_is_continued);
    ADD_TABLE(a_newer_format_is_refused, newer);
}
