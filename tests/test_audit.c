/* The audit: correct arithmetic stays within its bounds, and each planted fault does not. */
#include "audit/choice.h"
#include "audit/stats.h"
#include "base/random.h"
#include "engine/debug/faults/names.h"
#include "engine/serve/sampler.h"
#include "tests/sandbox.h"

START_TEST(selftest_finds_a_fault)
{
    command c = detcheck(FORMAT("selftest %s", dc_fault_names[_i]));
    EXITS(c, 0);
    CONTAINS(c.out, "1 of 1 faults found");
}
END_TEST

static const char *const builtins[] = { "tiny-llama", "tiny-moe", "tiny-neox" };

START_TEST(every_element_of_a_sound_engine_is_within_its_bound)
{
    command c = run_scenario(
        FORMAT("model: builtin:%s\nengine: {dtype: %s, tp: 3, batch: 2, prefix_cache: true, "
               "prefill_chunk: 20}\n"
               "prompts: [{random: {length: 24, count: 2, shared_prefix: 17}, generate: "
               "{temperature: 0.7, top_k: 9, top_p: 0.9, "
               "repetition_penalty: 1.3, presence_penalty: 0.5, frequency_penalty: 0.1}}]\n"
               "generate: {max_tokens: 6}\neach: {numerics: [invariant, tuned]}\nvary: {history: "
               "[warm]}\naudit: true\n",
               builtins[_i / 3], dc_dtype_names[_i % 3]),
        "");
    EXITS(c, 0);
    CONTAINS(c.out, "checked against fp64 (all of them); none is outside its bound");
    ck_assert_int_gt(dc_json_int(c.result, "audit.elements.attention.judged"), 10000);
    ck_assert_int_eq(dc_json_int(c.result, "launches"), 2);
    /* A bound that is never nearly reached would be too wide to show anything. */
    ck_assert(dc_json_number(item(c.result, "runs", 0), "audit.error_over_bound") > 0.5);
}
END_TEST

START_TEST(an_audit_changes_no_bit)
{
    EXITS(detcheck(FORMAT("run '%s' --out out --set audit=true --set 'vary={tp: [1, 2]}'",
                          in_project("scenarios/invariance-moe.yaml"))),
          0);
    ck_assert_str_eq(dc_json_string(read_json("out/result.json"), "golden.status"), "match");
}
END_TEST

#define SHARED_BUG                                                                              \
    TINY "engine: {faults: [{batch-rope: 4}]}\nprompts: [Hello there]\ngenerate: {max_tokens: " \
         "2}\nvary: {restarts: 2}\n"

START_TEST(a_bug_that_all_runs_share_needs_audit_true)
{
    EXITS(run_scenario(SHARED_BUG, ""), 0);
    command c = run_scenario(SHARED_BUG "audit: true\n", "");
    EXITS(c, 1);
    const json_t *finding = item(c.result, "findings", 0);
    ck_assert_int_eq(count(c.result, "findings"), 1);
    ck_assert_int_eq(count(finding, "runs"), 2);
    ck_assert_str_eq(dc_json_string(finding, "kind"), "audit");
    ck_assert_str_eq(dc_json_string(finding, "tensor"), "layers.0.q_rope");
    ck_assert_ptr_null(dc_json_at(finding, "axis"));
    EXITS(run_scenario(SHARED_BUG "audit: true\nexpect: diverged\n", ""), 1);
}
END_TEST

START_TEST(a_shared_bug_is_reported_beside_the_rounding_that_set_off_the_audit)
{
    command c = run_scenario(SHARED_BUG, "--set engine.numerics=tuned --set 'vary={tp: [1, 2]}'");
    ck_assert_int_eq(count(c.result, "findings"), 2);
    ck_assert_str_eq(dc_json_string(item(c.result, "findings", 0), "op"), "rope");
    ck_assert_str_eq(dc_json_string(item(c.result, "findings", 1), "class"), "reordering");
}
END_TEST

START_TEST(a_sample_is_reported_as_one_and_still_judges_the_first_difference)
{
    command c = run_scenario(SHORT "engine: {numerics: tuned}\nvary: {batch: [1, 4]}\n",
                             "--set diagnose.coverage=0.05");
    double share = dc_json_number(c.result, "audit.elements.matmul.judged") /
                   dc_json_number(c.result, "audit.elements.matmul.computed");
    ck_assert_msg(share > 0.02 && share < 0.1, "%g", share);
    CONTAINS(c.out, "% of matmul");
    ck_assert_str_eq(dc_json_string(item(c.result, "findings", 0), "class"), "reordering");
}
END_TEST

START_TEST(a_draw_has_one_right_token)
{
    enum { VOCAB = 50 };
    dc_random random = { _i };
    int n_open = 0;
    dc_generate generate = {
        .temperature = 1, .top_k = _i % 2 * 7, .top_p = _i > 1 ? 0.8 : 0, .seed = _i
    };
    dc_request_facts request = { .generate = &generate };
    for (int position = 1; position < 500; position++) {
        float scores[VOCAB];
        for (int id = 0; id < VOCAB; id++)
            scores[id] = (float)dc_random_int(&random, -20, 20) / 8;
        int token = dc_sampler_choose(scores, VOCAB, &generate, position).token;
        dc_operands row = { &request, position - 1, { scores } };
        ck_assert_int_eq(dc_recompute_token(&row, VOCAB, (float)token), token);
        for (int other = 0; other < VOCAB; other++)
            n_open += other != token && dc_recompute_token(&row, VOCAB, (float)other) == other;
    }
    ck_assert_int_le(n_open, 2); /* a draw within 1e-5 of a boundary admits both neighbours */
}
END_TEST

/* A bound from the sizes of the inputs alone would miss this. */
START_TEST(a_rank_that_is_dropped_from_an_all_reduce_is_outside_the_bound)
{
    float parts[] = { 1.5f, -0.75f, 2.25f, -1, 0.25f, -2, 1.25f, -0.5f }, sum = 0;
    for (int i = 0; i < 8; i++)
        sum = dc_round(sum + parts[i], DC_BF16);
    dc_exact exact = dc_oracle_reduce(parts, 8, DC_BF16);
    ck_assert(dc_exact_admits(exact, sum));
    for (int i = 0; i < 8; i++)
        ck_assert(!dc_exact_admits(exact, sum - parts[i]));
}
END_TEST

START_TEST(what_is_not_finite_is_outside_every_bound)
{
    dc_audit_stats ledger = { 0 };
    dc_exact wide = { .value = 1, .bound = 1e30 };
    ck_assert(dc_audit_admits(&ledger, DC_OP_MATMUL, wide, 2));
    ck_assert(!dc_audit_admits(&ledger, DC_OP_MATMUL, wide, NAN));
    ck_assert(!dc_audit_admits(&ledger, DC_OP_MATMUL, wide, INFINITY));
}
END_TEST

START_TEST(of_two_bugs_in_one_run_the_earlier_explains_the_difference)
{
    command c = run_scenario(
        SHORT "engine: {faults: [{batch-rope: 30}, mixed-step-offset]}\n"
              "vary: {traffic: [none, {concurrency: 3, prompts: [{random: {length: 40}}]}]}\n",
        "");
    ck_assert_int_ge(count(c.result, "findings"), 2);
    ck_assert_str_eq(dc_json_string(item(c.result, "findings", 0), "kind"), "difference");
    ck_assert_str_eq(dc_json_string(item(c.result, "findings", 0), "tensor"), "layers.0.q_rope");
    ck_assert_str_eq(dc_json_string(item(c.result, "findings", 1), "op"), "attention");
}
END_TEST

void audit_suite(TCase *tests)
{
    ADD(what_is_not_finite_is_outside_every_bound);
    ADD(of_two_bugs_in_one_run_the_earlier_explains_the_difference);
    ADD_SAMPLE(selftest_finds_a_fault, DC_N_FAULTS, 7);
    ADD_LOOP(every_element_of_a_sound_engine_is_within_its_bound, 9);
    ADD(an_audit_changes_no_bit);
    ADD(a_bug_that_all_runs_share_needs_audit_true);
    ADD(a_shared_bug_is_reported_beside_the_rounding_that_set_off_the_audit);
    ADD(a_sample_is_reported_as_one_and_still_judges_the_first_difference);
    ADD_LOOP(a_draw_has_one_right_token, 4);
    ADD(a_rank_that_is_dropped_from_an_all_reduce_is_outside_the_bound);
}
