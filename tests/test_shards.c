/* `--shard`, and the merging of shards by `detcheck report`. */
#include "tests/sandbox.h"

#define TUNED \
    SHORT "engine: {numerics: tuned, backend: cpu}\ndiagnose: {threshold: false, shrink: false}\n"

static void run_shards(const char *yaml, int n)
{
    write_file("s.yaml", yaml);
    for (int i = 1; i <= n; i++)
        ck_assert_int_lt(
            detcheck(FORMAT("run s.yaml --shard %d/%d --out parts/%d", i, n, i)).status, 2);
}

static const char *summary(const json_t *result, const char *list, const char *const *keys)
{
    json_t *rows = kept_json(json_array());
    for (int i = 0; i < count(result, list); i++)
        for (const char *const *key = keys; *key; key++)
            json_array_append(rows, field_at(item(result, list, i), *key));
    return kept(json_dumps(rows, 0));
}

static const char *const checks[] = {
    TUNED "vary: {batch: [1, 4, 9], tp: [1, 2], restarts: 2}\nexpect: diverged\n",
    TUNED "vary: {batch: [1, 4], tp: [1, 2]}\ncombine: all\neach: {dtype: [fp32, fp16]}\n",
    SHORT "vary: {schedules: 7, repeats: 2}\n",
    SHORT "vary: {batch: [1, 2]}\nexpect: diverged\n",
};

START_TEST(merged_shards_are_one_check)
{
    static const char *const of_runs[] = { "id", "status", "requests", NULL },
                             *const of_findings[] = { "run",      "runs",   "against",  "axis",
                                                      "class",    "tensor", "position", "cause",
                                                      "elements", NULL };
    command whole = diagnose_scenario(checks[_i], "");
    run_shards(checks[_i], 3);
    command merged = detcheck("report parts/3 parts/1 parts/2 --out out");
    EXITS(merged, whole.status);
    ck_assert_str_eq(string_at(merged.result, "verdict"), string_at(whole.result, "verdict"));
    ck_assert(
        dc_streq(summary(merged.result, "runs", of_runs), summary(whole.result, "runs", of_runs)));
    ck_assert(dc_streq(summary(merged.result, "findings", of_findings),
                       summary(whole.result, "findings", of_findings)));
    if (_i == 2)
        ck_assert_int_eq(int_at(merged.result, "comparisons"), int_at(whole.result, "comparisons"));
    if (_i < 3)
        ck_assert_int_lt(count(read_json("parts/1/result.json"), "runs"),
                         count(whole.result, "runs"));
    for (int i = 0; i < count(merged.result, "findings"); i++)
        CONTAINS(
            read_file(FORMAT("out/%s", string_at(item(merged.result, "findings", i), "tensors"))) +
                8,
            string_at(item(merged.result, "findings", i), "tensor"));
}
END_TEST

START_TEST(a_missing_repeated_or_foreign_shard_is_refused)
{
    run_shards(SHORT "vary: {batch: [1, 2, 3]}\n", 2);
    EXITS(detcheck("run s.yaml --shard 2/2 --out other --set engine.dtype=fp32"), 0);
    EXITS(detcheck("run s.yaml --shard 1/2 --out again"), 0);
    CONTAINS(detcheck("report parts/1 --out out").err, "shard 2/2 is missing");
    CONTAINS(detcheck("report parts/1 again parts/2 --out out").err, "shard 1/2 is there twice");
    command c = detcheck("report parts/1 other --out out");
    EXITS(c, 2);
    CONTAINS(c.err, "belongs to another check");
    CONTAINS(detcheck("run s.yaml --shard 0/2").err, "with I from 1 to N");
}
END_TEST

START_TEST(a_baseline_that_differs_between_shards_is_a_finding)
{
    run_shards(SHORT "vary: {batch: [1, 2, 3]}\n", 2);
    json_t *shard = read_json("parts/2/result.json");
    json_object_set_new(item(item(shard, "runs", 0), "requests", 0), "logits_sha256",
                        json_string("0"));
    OK(dc_json_save("parts/2/result.json", shard, &err));
    command c = detcheck("report parts --out out");
    EXITS(c, 1);
    CONTAINS(c.out, "it gave other outputs in two shards");
}
END_TEST

START_TEST(bisect_skips_what_could_not_be_checked)
{
    EXITS(run_scenario(SHORT "vary: {batch: [1, 2]}\n", "--bisect"), 0);
    EXITS(run_scenario(SHORT "vary: {batch: [1, 2]}\nexpect: diverged\n", "--bisect"), 1);
    EXITS(run_scenario(SHORT "vary: {prefill_chunk: [whole, 500]}\n", "--bisect"), 125);
    EXITS(detcheck("run --unheard-of --bisect"), 125);
}
END_TEST

void shards_suite(TCase *tests)
{
    ADD_SAMPLE(merged_shards_are_one_check, DC_COUNT(checks), 2);
    ADD(a_missing_repeated_or_foreign_shard_is_refused);
    ADD(a_baseline_that_differs_between_shards_is_a_finding);
    ADD(bisect_skips_what_could_not_be_checked);
}
