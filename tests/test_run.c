/* `detcheck run`, from a scenario to its verdict, result and report. */
#include "base/digest.h"
#include "tests/sandbox.h"

#define TUNED TINY "engine: {numerics: tuned, backend: cpu}\nprompts: [What is deep learning?]\n"

static const char *run_ids(const json_t *result)
{
    dc_text ids = { 0 };
    for (int i = 0; i < count(result, "runs"); i++) {
        const json_t *run = item(result, "runs", i);
        dc_text_printf(&ids, "%s%s<%s", i ? " " : "", string_at(run, "id"),
                       is_null_at(run, "against") ? "" : string_at(run, "against"));
    }
    return kept(dc_text_take(&ids));
}

static const char *const shipped[] = {
    "batch-size",        "tensor-parallel",       "rl-mismatch",
    "invariance",        "invariance-moe",        "invariance-neox",
    "moe-repeat",        "restart-autotune",      "tuning-import",
    "tensor-cores",      "tensor-core-attention", "latent-attention",
    "invariance-hybrid", "chunked-scan",          "absorbed-attention",
    "expert-parallel"
};

START_TEST(a_shipped_scenario_gives_what_it_expects)
{
    command c = detcheck(
        FORMAT("run '%s.yaml' --out out", in_project(FORMAT("scenarios/%s", shipped[_i]))));
    EXITS(c, 0);
}
END_TEST

START_TEST(a_finding_names_the_tensor_the_plans_and_the_elements)
{
    command c = run_scenario(TUNED "vary: {batch: [1, 4]}\n", "");
    EXITS(c, 1);
    CONTAINS(c.out, "diverged: batch=4 changes the logits by rounding, first at layers.0.q\n");
    CONTAINS(
        c.out,
        "first at  layers.0.q, position 0 (in the prompt): matmul on rank 0, from equal inputs\n");
    CONTAINS(c.out, "baseline  K=128 in 2 splits of 64, added in bf16 (22 rows in the step)\n");
    CONTAINS(c.out, "NOT MET: the verdict is diverged, not identical");
    CONTAINS(c.out, "out/report.html");
    for (const char *line = c.err; *line; line = strchr(line, '\n') + 1)
        ck_assert_msg(dc_starts_with(line, "s: "), "more than a slow machine's progress: %s", line);

    const json_t *finding = item(c.result, "findings", 0),
                 *element = item(finding, "elements.first", 0);
    ck_assert_str_eq(string_at(finding, "against"), "baseline");
    ck_assert_str_eq(string_at(item(finding, "plans", 1), "tactic"), "one-pass");
    ck_assert(!json_equal(item(element, "bits", 0), item(element, "bits", 1)));
    ck_assert_int_eq(int_at(element, "ulps"),
                     labs(strtol(json_string_value(item(element, "bits", 0)), NULL, 16) -
                          strtol(json_string_value(item(element, "bits", 1)), NULL, 16)));
    ck_assert_str_eq(string_at(item(c.result, "controls", 0), "status"), "identical");

    int index = int_at(finding, "token.index");
    for (int side = 0; side < 2; side++) {
        const json_t *request = item(item(c.result, "runs", side), "requests", 0);
        ck_assert(json_equal(item(request, "output_ids", index), item(finding, "token.ids", side)));
    }
    ck_assert_int_ge(int_at(finding, "forced.differing"), 1);
    ck_assert_int_lt(int_at(finding, "forced.differing"), 8); /* of 32: the texts stay in step */
}
END_TEST

START_TEST(tuned_batch_and_tp_diverge_at_an_op_whose_plans_differ)
{
    static const char *const dtypes[] = { "fp32", "float16", "BF16" };
    command c = run_scenario(
        TUNED "vary: {batch: [1, 16], tp: [1, 4], restarts: 2, repeats: 2}\nexpect: diverged\n",
        FORMAT("--set engine.dtype=%s", dtypes[_i]));
    EXITS(c, 0);
    ck_assert_int_eq(count(c.result, "findings"), 2);
    for (int i = 0; i < 2; i++) {
        const json_t *finding = item(c.result, "findings", i);
        ck_assert_str_eq(string_at(finding, "axis"), i ? "tp" : "batch");
        ck_assert(bool_at(finding, "plans_differ"));
        if (_i == 0)
            ck_assert_str_eq(string_at(finding, "tensor"),
                             string_at(finding, "first_plan_difference.tensor"));
    }
}
END_TEST

/* Whether OpenBLAS changes with the batch depends on the processor; that it is not ours does not.
 */
START_TEST(the_vendor_tactic_is_openblas_on_a_cpu)
{
    command c = run_scenario(
        TUNED "vary: {matmul: [own, vendor]}\nexpect: {op: matmul, class: reordering}\n", "");
    EXITS(c, 0);
    CONTAINS(c.out, "by OpenBLAS sgemm");
    CONTAINS(string_at(c.result, "environment.matmul_library"), "OpenBLAS 0.");
}
END_TEST

START_TEST(every_axis_leaves_evidence)
{
    command c = run_scenario(SHORT "engine: {backend: cpu}\n"
                                   "vary: {batch: [1, 5], tp: [1, 3], threads: [1, 3], "
                                   "prefill_chunk: [whole, 7], restarts: 2, repeats: 3}\n",
                             "");
    EXITS(c, 0);
    ck_assert_str_eq(run_ids(c.result),
                     "baseline< batch=5<baseline tp=3<baseline threads=3<baseline "
                     "prefill_chunk=7<baseline restarts=2<baseline");
    static const char *const fields[] = { "observed.max_batch", "observed.ranks",
                                          "observed.threads", "observed.max_chunk" };
    static const int wanted[] = { 5, 3, 3, 7 };
    for (int i = 0; i < 4; i++)
        ck_assert_int_eq(int_at(item(c.result, "runs", i + 1), fields[i]), wanted[i]);
    ck_assert_int_ne(int_at(item(c.result, "runs", 0), "observed.pid"),
                     int_at(item(c.result, "runs", 5), "observed.pid"));
    ck_assert_int_eq(int_at(c.result, "comparisons"), 5 + 6 * 2);

    const json_t *request = item(item(c.result, "runs", 0), "requests", 0);
    ck_assert_int_eq(count(item(request, "repeats", 0), "passes"), 3);
    dc_ints ids = dc_json_to_ints(field_at(request, "output_ids"));
    dc_hash hash = dc_sha256(ids.at, ids.n * sizeof(int));
    ck_assert_str_eq(string_at(request, "tokens_sha256"), hash.hex);
    free(ids.at);
}
END_TEST

START_TEST(combine_and_each_pair_each_run_with_its_neighbour)
{
    command c = run_scenario(SHORT "vary: {batch: [1, 2], engine.tp: [1, 2]}\ncombine: all\n", "");
    EXITS(c, 0);
    ck_assert_str_eq(run_ids(c.result),
                     "baseline< batch=2<baseline batch=2,tp=2<batch=2 tp=2<baseline");
    c = run_scenario(SHORT "vary: {batch: [1, 2]}\neach: {dtype: [fp32, bf16]}\n", "");
    EXITS(c, 0);
    ck_assert_str_eq(run_ids(c.result),
                     "dtype=fp32/baseline< dtype=fp32/batch=2<dtype=fp32/baseline "
                     "dtype=bf16/baseline< dtype=bf16/batch=2<dtype=bf16/baseline");
    ck_assert_str_eq(string_at(item(c.result, "runs", 3), "settings.dtype"), "bf16");
}
END_TEST

static const char *const idle_axes[] = {
    "vary: {prefill_chunk: [whole, 500]}",
    "vary: {pin: [[], [matmul]]}",
    "vary: {dtype: [bf16, bfloat16]}",
    "vary: {timeout: [100, 200]}",
    "vary: {prefix_cache: [false, true]}",
    "vary: {kv_blocks: [auto, 99]}",
    "vary: {order: [given, reversed]}",
    "vary: {length: [5, 60]}",
    "vary: {generate.seed: [1, 2]}",
    "vary: {generate.stop: [never, nowhere]}",
    "engine: {numerics: tuned}\nvary: {pin: [[], [moe, allreduce]]}",
    "vary: {autotune: [false, true]}",
    "engine: {backend: cpu, isa: scalar}\nvary: {threads: [1, 2]}",
};

START_TEST(a_variation_that_did_not_happen_is_no_pass)
{
    command c = run_scenario(FORMAT(SHORT "%s\n", idle_axes[_i]), "");
    EXITS(c, 2);
    CONTAINS(c.err, "the varied setting had no effect");
    ck_assert_str_eq(string_at(c.result, "verdict"), "error");
}
END_TEST

static const struct {
    const char *compare;
    int status;
} levels[] = {
    { "{on: logits}", 1 },       { "{on: logprobs}", 1 }, { "{on: logprobs, tolerance: 1e-9}", 1 },
    { "{tolerance: 0.001}", 0 }, { "{on: tokens}", 0 },   { "text", 0 },
};

START_TEST(weaker_comparisons_excuse_small_differences_and_say_so)
{
    command c =
        run_scenario(TUNED "vary: {batch: [1, 4]}\n",
                     FORMAT("--set engine.dtype=fp32 --set 'compare=%s'", levels[_i].compare));
    EXITS(c, levels[_i].status);
    if (c.status == 0) CONTAINS(c.out, "tensors differ, first layers.0.q");
}
END_TEST

START_TEST(outputs_of_unequal_length_are_compared_on_what_they_share)
{
    command c = run_scenario(SHORT "vary: {generate.max_tokens: [3, 9]}\n", "");
    EXITS(c, 0);
    /* In the second run, the fifth prompt is prefilled beside three rows, not three prompts. */
    c = run_scenario(
        TINY "engine: {numerics: tuned, dtype: fp32, batch: 4, backend: cpu}\n"
             "prompts: [{text: a, generate: {max_tokens: 1}}, {random: {length: 16, count: 7}}]\n"
             "vary: {generate.max_tokens: [1, 9]}\n",
        "");
    EXITS(c, 1);
}
END_TEST

START_TEST(copies_are_compared_with_each_other)
{
    static const char scenario[] =
        TINY "prompts: [{text: Hello there, copies: 9}]\ngenerate: {max_tokens: 4}\n"
             "engine: {batch: 2, tp: 4, backend: cpu}\n";
    command c = run_scenario(scenario, "");
    EXITS(c, 0);
    ck_assert_int_eq(int_at(c.result, "comparisons"), 8);
    c = run_scenario(scenario, "--set engine.numerics=tuned");
    EXITS(c, 1);
    ck_assert_str_eq(string_at(item(c.result, "findings", 0), "axis"), "copies");
    ck_assert_str_eq(string_at(item(c.result, "findings", 0), "op"), "allreduce");
}
END_TEST

START_TEST(what_had_little_or_no_effect_is_noted)
{
    command c =
        run_scenario(SHORT "engine: {autotune: true, kv_blocks: 6}\nvary: {batch: [1, 16]}\n", "");
    EXITS(c, 0);
    CONTAINS(c.out, "engine.autotune had no effect: no run has tuned matmuls");
    CONTAINS(c.out, "sequences ever shared a step");
    ck_assert_int_eq(count(c.result, "notes"), 2);
}
END_TEST

START_TEST(rescoring_follows_the_other_axes)
{
    command c = run_scenario(
        SHORT "vary: {decode_vs_prefill: true, generate.max_tokens: [4, 9]}\ncombine: all\n", "");
    EXITS(c, 0);
    ck_assert_str_eq(string_at(item(c.result, "runs", 2), "against"), "generate.max_tokens=9");
    ck_assert_int_eq(int_at(item(c.result, "runs", 2), "observed.rescored_rows"), 8);
}
END_TEST

START_TEST(several_scenarios_get_a_folder_each_and_the_worst_status)
{
    write_file("a.yaml", TUNED "vary: {batch: [1, 4]}\n");
    write_file("b.yaml", SHORT "vary: {batch: [1, 4]}\n");
    command c = detcheck("run a.yaml b.yaml");
    EXITS(c, 1);
    ck_assert_str_eq(string_at(read_json("reports/a/result.json"), "verdict"), "diverged");
    ck_assert_str_eq(string_at(read_json("reports/b/result.json"), "verdict"), "identical");
    CONTAINS(read_file("reports/a/report.html"), "K=128 in one pass");
}
END_TEST

void run_suite(TCase *tests)
{
    ADD_TABLE(a_shipped_scenario_gives_what_it_expects, shipped);
    ADD(a_finding_names_the_tensor_the_plans_and_the_elements);
    ADD_LOOP(tuned_batch_and_tp_diverge_at_an_op_whose_plans_differ, 3);
    ADD(the_vendor_tactic_is_openblas_on_a_cpu);
    ADD(every_axis_leaves_evidence);
    ADD(combine_and_each_pair_each_run_with_its_neighbour);
    ADD_TABLE(a_variation_that_did_not_happen_is_no_pass, idle_axes);
    ADD_TABLE(weaker_comparisons_excuse_small_differences_and_say_so, levels);
    ADD(outputs_of_unequal_length_are_compared_on_what_they_share);
    ADD(copies_are_compared_with_each_other);
    ADD(what_had_little_or_no_effect_is_noted);
    ADD(rescoring_follows_the_other_axes);
    ADD(several_scenarios_get_a_folder_each_and_the_worst_status);
}
