/* Whole results, held to the snapshots in tests/snapshots/expected. SNAPSHOT=pattern picks cases by
 * name, and REWRITE=1 writes their files instead of comparing. */
#include "tests/sandbox.h"
#include "tests/snapshot.h"

#include <fnmatch.h>

typedef struct {
    const char *name;
    const char *steps[4]; /* the last one gives the result; $PROJECT is the project's root */
    bool is_long;
    bool is_by_chance; /* only the verdict and the first finding's place are the same each time */
} snapshot_case;

#define RUN(path) "run \"$PROJECT\"/" path " --set diagnose.budget=3000"
#define SCENARIO(name) name, .steps = { RUN("scenarios/" name ".yaml") }
#define FAULT_UNDER(numerics, name) \
    RUN("tests/snapshots/faults/" name ".yaml") " --set engine.numerics=" numerics
#define INVARIANT(name) name ".invariant", .steps = { FAULT_UNDER("invariant", name) }
#define TUNED(name) name ".tuned", .steps = { FAULT_UNDER("tuned", name) }
#define SOUND(name) \
    name ".sound", .steps = { FAULT_UNDER("tuned", name) " --set engine.faults=null" }
#define TRACE(out, more) "trace \"$PROJECT\"/tests/snapshots/two-prompts.yaml --out " out " " more
#define TWO_PROMPTS(more) RUN("tests/snapshots/two-prompts.yaml") " " more
#define MOE "--set model=builtin:tiny-moe "
#define NOISY "--set engine.numerics=tuned --set engine.tp=4 "
#define BAD_ROPE "--set engine.dtype=fp16 --set 'engine.faults=[{batch-rope: 23}]' "
#define FP32 "--set engine.dtype=fp32 "

static const snapshot_case cases[] = {
    { SCENARIO("async-load"), .is_long = true },
    { SCENARIO("batch-size") },
    { SCENARIO("busy-neighbours"), .is_long = true },
    { SCENARIO("invariance") },
    { SCENARIO("invariance-moe") },
    { SCENARIO("invariance-neox") },
    { SCENARIO("long-prompt"), .is_long = true },
    { SCENARIO("moe-repeat") },
    { SCENARIO("restart-autotune") },
    { SCENARIO("rl-mismatch") },
    { "schedules", { RUN("scenarios/schedules.yaml") " --set vary.schedules=20" } },
    { SCENARIO("shared-scale") },
    { SCENARIO("speculation") },
    { SCENARIO("tensor-cores") },
    { SCENARIO("tensor-core-attention") },
    { SCENARIO("tensor-parallel") },
    { SCENARIO("top-k-ties"), .is_long = true },
    { SCENARIO("tuning-import") },

    { INVARIANT("gate-overread") },
    { TUNED("gate-overread") },
    { SOUND("gate-overread") },
    { INVARIANT("long-prefill") },
    { TUNED("long-prefill") },
    { SOUND("long-prefill") },
    { TUNED("tuning-rank0") },
    { SOUND("tuning-rank0") },
    { INVARIANT("stale-page") },
    { TUNED("stale-page") },
    { SOUND("stale-page") },
    { INVARIANT("slot-overflow") },
    { TUNED("slot-overflow") },
    { SOUND("slot-overflow") },
    { INVARIANT("padding-write") },
    { TUNED("padding-write") },
    { SOUND("padding-write") },
    { INVARIANT("mixed-step-offset") },
    { TUNED("mixed-step-offset") },
    { SOUND("mixed-step-offset") },
    { TUNED("lse-layout") },
    { SOUND("lse-layout") },
    { INVARIANT("prefix-key") },
    { TUNED("prefix-key") },
    { SOUND("prefix-key") },
    { INVARIANT("batch-rope") },
    { TUNED("batch-rope") },
    { SOUND("batch-rope") },
    { INVARIANT("rank-ties") },
    { TUNED("rank-ties") },
    { SOUND("rank-ties") },
    { INVARIANT("penalty-order") },
    { TUNED("penalty-order") },
    { SOUND("penalty-order") },
    { INVARIANT("rng-reset") },
    { TUNED("rng-reset") },
    { SOUND("rng-reset") },
    { INVARIANT("rare-flip"), .is_by_chance = true, .is_long = true },
    { TUNED("rare-flip"), .is_by_chance = true, .is_long = true },

    { "diff-identical",
      { TRACE("a", MOE), TRACE("b", MOE "--set engine.tp=3"),
        "diff a b --model builtin:tiny-moe" } },
    { "diff-rounding", { TRACE("a", MOE), TRACE("b", MOE NOISY), "diff a b --allow-rounding" } },
    { "diff-rounding-audited",
      { TRACE("a", MOE), TRACE("b", MOE NOISY), "diff a b --model builtin:tiny-moe" } },
    { "diff-jump", { TRACE("a", FP32), TRACE("b", BAD_ROPE), "diff a b" } },
    { "diff-bug",
      { TRACE("a", FP32), TRACE("b", BAD_ROPE), "diff a b --model builtin:tiny-llama" } },
    { "diff-sampled", { TRACE("a", ""), TRACE("b", "--set generate.temperature=3"), "diff a b" } },
    { "diff-results",
      { TWO_PROMPTS("--set vary.batch=[1,2] --out a"),
        TWO_PROMPTS("--set vary.batch=[1,2] --out b " FP32), "diff a b" } },
    { "reference-identical", { TRACE("a", ""), TWO_PROMPTS("--set reference=\"$PWD\"/a") } },
    { "reference-rounding", { TRACE("a", ""), TWO_PROMPTS("--set reference=\"$PWD\"/a " FP32) } },
    { "reference-bug", { TRACE("a", FP32), TWO_PROMPTS("--set reference=\"$PWD\"/a " BAD_ROPE) } },
    { "reference-logprobs",
      { TWO_PROMPTS("--set reference=\"$PROJECT\"/tests/snapshots/rollouts.jsonl "
                    "--set compare.tolerance=0.001") } },
};

static json_t *without_chance(const json_t *result)
{
    const json_t *f = item(result, "findings", 0);
    return kept_json(json_pack(
        "{sO sO sO s{sO sO sO}}", "verdict", json_object_get(result, "verdict"), "exit_status",
        json_object_get(result, "exit_status"), "errors", json_object_get(result, "errors"),
        "first_finding", "class", json_object_get(f, "class"), "tensor",
        json_object_get(f, "tensor"), "op", json_object_get(f, "op")));
}

START_TEST(a_result_matches_its_snapshot)
{
    const snapshot_case *t = &cases[_i];
    setenv("PROJECT", kept(realpath(in_project("."), NULL)), 1);
    int last = 0;
    for (; t->steps[last + 1]; last++) {
        command step = detcheck(t->steps[last]);
        EXITS(step, 0);
    }
    command c = detcheck(FORMAT("%s --out out", t->steps[last]));
    ck_assert_msg(c.result, "%s wrote no result:\n%.2000s", t->name, c.err);
    EXITS(c, json_integer_value(json_object_get(c.result, "exit_status")));
    const json_t *actual = snapshot_of(t->is_by_chance ? without_chance(c.result) : c.result);
    const char *path = in_project(FORMAT("tests/snapshots/expected/%s.json", t->name));
    if (dc_streq(getenv("REWRITE"), "1")) write_file(path, snapshot_text(actual));
    const char *lines = snapshot_differences(read_json(path), actual);
    ck_assert_msg(!*lines, "%s:\n%.3500s", t->name, lines);
}
END_TEST

#define RUNS(a, b) "{\"runs\": [{\"id\": \"a\"" a "}, {\"id\": \"b\"" b "}]}"
#define TEN "0.125, 0.125, 0.125, 0.125, 0.125, 0.125, 0.125, 0.125, 0.125, 0.125, "
#define LONG_LIST(last) ", \"logprobs\": [" TEN TEN TEN last "]"

static const struct {
    const char *before, *after, *complaint;
} changes[] = {
    { "{\"a\": 1}", "{\"a\": 1, \"b\": 2}", NULL },
    { "{\"a\": 1}", "{\"a\": 2}", "a is 2, not 1" },
    { "{\"a\": null}", "{}", "a is missing" },
    { "{\"a\": [1]}", "{\"a\": 1}", "a is 1, not [1]" },
    { "{\"seconds\": 1.5}", "{\"seconds\": 2.5}", NULL },
    { "{\"seconds\": 1.5}", "{}", "seconds is missing" },
    { "{\"model\": {\"taps\": 69}}", "{\"model\": {\"taps\": 72}}", NULL },
    { "{\"model\": {\"taps\": 69}}", "{\"model\": {\"taps\": 68}}", "model.taps is 68, not 69" },
    { "{\"findings\": []}", "{\"findings\": [{}]}", "findings has 1 items, not 0" },
    { "{\"findings\": [{\"rank\": 0}]}", "{\"findings\": [{\"rank\": 1}]}",
      "findings[0].rank is 1" },
    { RUNS("", ""), "{\"runs\": [{\"id\": \"a\"}]}", "runs.# is 1, not 2" },
    { RUNS(", \"n\": 1", ""), RUNS(", \"n\": 1", ", \"n\": 1"), NULL },
    { RUNS(", \"n\": 1", ", \"n\": 1"), RUNS(", \"n\": 1", ""), "runs.n is [1,\"(absent)\"]" },
    { RUNS(LONG_LIST("1"), ""), RUNS(LONG_LIST("1") ", \"new\": 1", ""), NULL },
    { RUNS(LONG_LIST("1"), ""), RUNS(LONG_LIST("2"), ""), "runs.logprobs is \"(2: " },
};

START_TEST(a_snapshot_allows_new_fields_and_no_other_change)
{
    write_file("before.json", changes[_i].before);
    write_file("after.json", changes[_i].after);
    write_file("stored.json", snapshot_text(snapshot_of(read_json("before.json"))));
    const char *lines =
        snapshot_differences(read_json("stored.json"), snapshot_of(read_json("after.json")));
    if (changes[_i].complaint)
        CONTAINS(lines, changes[_i].complaint);
    else
        ck_assert_str_eq(lines, "");
}
END_TEST

void snapshots_suite(TCase *tests)
{
    const char *pattern = getenv("SNAPSHOT");
    for (int i = 0; i < DC_COUNT(cases); i++) {
        if (pattern && fnmatch(pattern, cases[i].name, 0) != 0) continue;
        bool is_left_out = (cases[i].is_long || i % 4) && !pattern && !is_thorough();
        ADD_UNLESS(is_left_out ? "THOROUGH=1 runs them" : NULL, a_result_matches_its_snapshot, i,
                   i + 1);
    }
    if (!pattern) ADD_TABLE(a_snapshot_allows_new_fields_and_no_other_change, changes);
}
