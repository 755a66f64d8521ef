/* What follows a divergence: its cause, a confirmed fix, the threshold and the smallest scenario.
 */
#include "base/file.h"
#include "harness/report/words.h"
#include "tests/sandbox.h"

#include <math.h>

#define TUNED SHORT "engine: {numerics: tuned, backend: cpu, dtype: fp32}\n"
#define LONG_PREFILL                                                     \
    "model: builtin:tiny-neox\nengine: {faults: [{long-prefill: 37}]}\n" \
    "prompts: [{ids: [5]}, {random: {length: 70}}]\ngenerate: {max_tokens: 2}\n"

static const json_t *only_finding(command c)
{
    ck_assert_msg(count(c.result, "findings") == 1, "%.3000s%s", c.out, c.err);
    return item(c.result, "findings", 0);
}

START_TEST(the_fix_is_enough_and_each_of_its_pins_is_needed)
{
    static const char scenario[] = TUNED "vary: {batch: [1, 4, 9], generate.max_tokens: [24]}\n";
    command c = run_scenario(scenario, "--set diagnose.fix=true");
    const json_t *f = only_finding(c), *fix = field_at(f, "fix");
    ck_assert_int_eq(count(f, "runs"), 2);
    ck_assert_int_eq(count(fix, "runs"), 2);
    ck_assert_int_ge(count(f, "causes"), 2);
    ck_assert(number_at(fix, "cost.ratio") > 0);
    CONTAINS(c.out, "the matmul went from 2 K-splits added in fp32 to one pass when the step grew "
                    "from 11 rows to 78");
    EXITS(run_scenario(scenario, kept(dc_words_fix(fix))), 0);
    for (int i = 0; i < count(fix, "pin"); i++) {
        json_t *fewer = kept_json(json_deep_copy(fix));
        json_array_remove(field_at(fewer, "pin"), i);
        EXITS(run_scenario(scenario, kept(dc_words_fix(fewer))), 1);
    }
}
END_TEST

/* Attention differs first, but by less than the tolerance. */
START_TEST(a_fix_leaves_out_a_pin_that_the_later_ones_make_needless)
{
    static const char scenario[] =
        TINY "engine: {backend: cpu, dtype: bf16, tp: 2, pin: [matmul, norm]}\n"
             "prompts: [{random: {length: 200}}]\ngenerate: {max_tokens: 1}\n"
             "compare: {tolerance: 0.003}\nvary: {numerics: [invariant, tuned]}\n";
    const json_t *f = only_finding(run_scenario(scenario, "--set diagnose.fix=true"));
    ck_assert_str_eq(string_at(item(f, "causes", 0), "op"), "attention");
    ck_assert(json_equal(field_at(f, "fix.pin"),
                         kept_json(json_pack("[sss]", "matmul", "norm", "allreduce"))));
    EXITS(run_scenario(scenario, kept(dc_words_fix(field_at(f, "fix")))), 0);
}
END_TEST

START_TEST(a_fix_replaces_what_each_would_put_over_it)
{
    static const char scenario[] = TUNED "vary: {batch: [1, 4]}\neach: {pin: [[norm]]}\n";
    const json_t *fix =
        field_at(only_finding(run_scenario(scenario, "--set diagnose.fix=true")), "fix");
    EXITS(run_scenario(scenario, kept(dc_words_fix(fix))), 0);
}
END_TEST

START_TEST(a_bug_that_the_search_meets_is_reported)
{
    command c = run_scenario(
        TINY "prompts: [{random: {length: 20}}]\ngenerate: {max_tokens: 4}\nvary: {batch: [1, 8]}\n"
             "engine: {numerics: tuned, faults: [lse-layout], backend: cpu}\nexpect: diverged\n",
        "--set diagnose.threshold=true");
    EXITS(c, 1);
    CONTAINS(c.out, "the search for a threshold met a bug at batch=2");
}
END_TEST

START_TEST(a_fix_that_leaves_other_plans_apart_says_so)
{
    command c = run_scenario(
        SHORT "engine: {numerics: tuned, backend: cpu, dtype: bf16}\nvary: {batch: [1, 30]}\n",
        "--set diagnose.fix=true");
    ck_assert_str_eq(string_at(only_finding(c), "fix.still_varies"), "norm");
    CONTAINS(c.out, "norm still sums in different orders");
}
END_TEST

START_TEST(restarts_are_fixed_by_a_tuning_file)
{
    static const char scenario[] =
        TUNED "vary: {restarts: 3, autotune: [true], tuning: [{clock: 1}]}\n";
    const json_t *f = only_finding(run_scenario(scenario, "--set diagnose.fix=true"));
    CONTAINS(string_at(f, "cause"), "timed at start-up");
    ck_assert_int_eq(int_at(f, "flaky.of"), 3);
    EXITS(run_scenario(scenario, kept(dc_words_fix(field_at(f, "fix")))), 0);
    ck_assert(dc_path_exists("out/fix-tuning.json"));
}
END_TEST

START_TEST(a_pin_avoids_a_bug_and_does_not_clear_it)
{
    command c = run_scenario(
        TINY "prompts: [{random: {length: 50}}]\ngenerate: {max_tokens: 4}\n"
             "engine: {numerics: tuned, faults: [lse-layout]}\nvary: {batch: [1, 4]}\n",
        "--set diagnose.fix=true");
    const json_t *f = only_finding(c);
    ck_assert_str_eq(string_at(f, "class"), "bug");
    ck_assert_str_eq(string_at(f, "side"), "run");
    ck_assert_str_eq(string_at(f, "first_difference.op"), "matmul");
    CONTAINS(c.out, "by harmless rounding");
    CONTAINS(c.out,
             "--set 'engine.pin=[attention]', confirmed by a run; the kernel still has its bug");
}
END_TEST

static const struct {
    const char *vary, *side;
    int good, bad;
} boundaries[] = {
    { "length: {from: 10, to: 70}", "run", 37, 38 },
    { "length: [whole, 20]", "against", 37, 38 },
    { "prefill_chunk: [whole, 8]", "against", 37, 38 },
};

START_TEST(a_threshold_is_found_from_either_side)
{
    const json_t *f = only_finding(run_scenario(
        FORMAT(LONG_PREFILL "vary: {%s}\n", boundaries[_i].vary), "--set diagnose.threshold=true"));
    ck_assert_str_eq(string_at(f, "side"), boundaries[_i].side);
    ck_assert_int_eq(int_at(f, "threshold.good"), boundaries[_i].good);
    ck_assert_int_eq(int_at(f, "threshold.bad"), boundaries[_i].bad);
    ck_assert(bool_at(f, "threshold.monotonic") && bool_at(f, "threshold.exact"));
}
END_TEST

/* Padding is needed only where the rows of a step are no multiple of 8, and the last slot is live
 * only while the pool is full. */
START_TEST(a_boundary_that_is_not_monotonic_is_said_to_be_so)
{
    command c = run_scenario(
        TINY
        "engine: {faults: [padding-write], batch: 2}\ngenerate: {max_tokens: 1}\n"
        "prompts: [{random: {length: 21}}, {random: {length: 64}}]\nvary: {kv_blocks: [9, 6]}\n",
        "--set diagnose.threshold=true");
    ck_assert_int_eq(int_at(only_finding(c), "threshold.good"), 7);
    c = run_scenario(TINY "engine: {numerics: tuned, pin: [attention], dtype: fp32}\ngenerate: "
                          "{max_tokens: 1}\nprompts: [{random: {length: 72}}]\n"
                          "vary: {prefill_chunk: [4, 23]}\n",
                     "--set diagnose.threshold=true");
    ck_assert(!bool_at(only_finding(c), "threshold.monotonic"));
    CONTAINS(c.out, "not monotonic");
}
END_TEST

START_TEST(a_repro_is_smaller_and_runs_from_anywhere)
{
    save_builtin("builtin:tiny-neox", "a model", 1);
    write_file("neighbours.csv", "1,2,3\n");
    command c = diagnose_scenario(LONG_PREFILL
                                  "vary: {length: {from: 10, to: 70}, traffic: [{prompts: {file: "
                                  "neighbours.csv}}], tp: [2]}\n",
                                  "--set 'model=a model' --set generate.temperature=0.1");
    const json_t *f = only_finding(c);
    ck_assert(bool_at(f, "repro.verified"));
    ck_assert_int_eq(int_at(f, "repro.prompt_tokens"), 38);
    const char *repro = read_file("out/repro.yaml");
    write_file("far/away/r.yaml", repro);
    c = detcheck("run far/away/r.yaml --out out --set diagnose.shrink=false");
    EXITS(c, 1);
    ck_assert_str_eq(string_at(only_finding(c), "tensor"), "layers.0.kv_cache");
    ck_assert(number_at(item(c.result, "runs", 0), "settings.generate.temperature") == 0.1);
    for (int i = 0; i < count(c.result, "runs"); i++) { /* without the neighbours and the ranks */
        ck_assert_int_eq(int_at(item(c.result, "runs", i), "observed.max_batch"), 1);
        ck_assert_int_eq(int_at(item(c.result, "runs", i), "observed.ranks"), 1);
    }

    EXITS(detcheck("run far/away/r.yaml --out later"), 1);
    ck_assert(dc_path_exists("later/repro.yaml") && dc_path_exists("later/op.safetensors"));
    EXITS(detcheck("run far/away/r.yaml --out later --set engine.faults=null"), 0);
    ck_assert(!dc_path_exists("later/repro.yaml") && !dc_path_exists("later/op.safetensors"));
}
END_TEST

/* No threshold has led the way, and the last lengths that are tried are free of the bug. */
START_TEST(shrinking_stops_at_the_smallest_case_that_shows_the_finding)
{
    const json_t *f = only_finding(
        run_scenario(LONG_PREFILL "vary: {prefill_chunk: [whole, 8]}\n",
                     "--set diagnose.shrink=true --set 'engine.faults=[{long-prefill: 35}]'"));
    ck_assert(bool_at(f, "repro.verified"));
    ck_assert_int_eq(int_at(f, "repro.prompts"), 1);
    ck_assert_int_eq(int_at(f, "repro.prompt_tokens"), 36);
}
END_TEST

START_TEST(a_repro_keeps_strings_that_look_like_something_else)
{
    command c = diagnose_scenario(
        TUNED "vary: {tp: [1, 2], generate.stop: [['null', '1', 'a: b', \"\\e\"]]}\n", "");
    const json_t *stop = field_at(item(c.result, "runs", 0), "settings.generate.stop");
    c = detcheck("run out/repro.yaml --out out --set diagnose=false");
    ck_assert(json_equal(field_at(item(c.result, "runs", 0), "settings.generate.stop"), stop));
    ck_assert(dc_path_exists("out/repro.yaml"));
}
END_TEST

START_TEST(a_flaky_bug_is_located_without_a_replay)
{
    command c = run_scenario(TINY "prompts: [Hi]\ngenerate: {max_tokens: 1}\nengine: {faults: "
                                  "[{rare-flip: 10}]}\nvary: {repeats: 250}\n",
                             "");
    const json_t *f = only_finding(c);
    ck_assert_str_eq(string_at(f, "tensor"), "layers.0.act");
    ck_assert_str_eq(string_at(f, "class"), "bug");
    ck_assert_int_eq(int_at(f, "flaky.of"), 250);
    ck_assert_int_lt(int_at(f, "flaky.differing"), 100);
    ck_assert_int_ge(count(f, "flaky.groups"), 2);
    CONTAINS(c.out, " of 250 repeats differ from the most common output");
}
END_TEST

START_TEST(a_clean_result_says_what_it_could_have_missed)
{
    command c = run_scenario(SHORT "vary: {repeats: 101}\n", "");
    EXITS(c, 0);
    ck_assert_double_eq_tol(pow(1 - number_at(c.result, "detection.rate"), 100), 0.05, 1e-3);
    CONTAINS(c.out, "affects under 2.9% of outputs could have been missed");
}
END_TEST

START_TEST(past_its_budget_a_diagnosis_reports_what_is_known)
{
    command c = diagnose_scenario(TUNED "vary: {batch: [1, 4]}\ndiagnose: {budget: 0.001}\n", "");
    EXITS(c, 1);
    const json_t *f = only_finding(c);
    ck_assert_str_eq(string_at(f, "tensor"), "layers.0.q");
    ck_assert_str_eq(string_at(f, "class"), "unknown");
    CONTAINS(string_at(f, "missing"), "the time budget ran out");
    CONTAINS(c.out, "the search for one was cut short");
    CONTAINS(c.out, "there was no time to try it");
    ck_assert(is_null_at(f, "fix") && !bool_at(f, "repro.verified") &&
              !bool_at(c.result, "diagnosis.complete"));
}
END_TEST

START_TEST(locating_takes_no_run_but_the_control)
{
    command c = diagnose_scenario(TUNED "vary: {batch: [1, 4]}\ndiagnose: false\n", "");
    ck_assert_str_eq(string_at(only_finding(c), "tensor"), "layers.0.q");
    ck_assert_int_eq(int_at(c.result, "launches"), 3);
    CONTAINS(c.out, "unknown: the scenario turns the audit off");
}
END_TEST

START_TEST(the_error_starts_in_the_layer_and_at_the_position_of_its_cause)
{
    const json_t *f = only_finding(run_scenario(
        "model: builtin:tiny-moe\nengine: {numerics: tuned, dtype: bf16, backend: cpu}\n"
        "prompts: [What is deep learning?]\ngenerate: {max_tokens: 48}\nvary: {decode_vs_prefill: "
        "true}\n",
        ""));
    ck_assert_int_eq(count(f, "growth.by_layer"), 3);
    ck_assert_int_eq(count(f, "growth.positions"), 22 + 47);
    ck_assert(json_real_value(item(f, "growth.by_layer", 2)) >
              json_real_value(item(f, "growth.by_layer", 0)));
    ck_assert(json_real_value(json_array_get(item(f, "growth.cells", 0), int_at(f, "position"))) >
              0);
    ck_assert(!json_equal(item(f, "experts.ids", 0), item(f, "experts.ids", 1)));
}
END_TEST

void diagnosis_suite(TCase *tests)
{
    ADD(the_fix_is_enough_and_each_of_its_pins_is_needed);
    ADD(a_fix_leaves_out_a_pin_that_the_later_ones_make_needless);
    ADD(a_fix_replaces_what_each_would_put_over_it);
    ADD(a_bug_that_the_search_meets_is_reported);
    ADD(a_fix_that_leaves_other_plans_apart_says_so);
    ADD(restarts_are_fixed_by_a_tuning_file);
    ADD(a_pin_avoids_a_bug_and_does_not_clear_it);
    ADD_TABLE(a_threshold_is_found_from_either_side, boundaries);
    ADD(a_boundary_that_is_not_monotonic_is_said_to_be_so);
    ADD(a_repro_is_smaller_and_runs_from_anywhere);
    ADD(shrinking_stops_at_the_smallest_case_that_shows_the_finding);
    ADD(a_repro_keeps_strings_that_look_like_something_else);
    ADD(a_flaky_bug_is_located_without_a_replay);
    ADD(a_clean_result_says_what_it_could_have_missed);
    ADD(past_its_budget_a_diagnosis_reports_what_is_known);
    ADD(locating_takes_no_run_but_the_control);
    ADD(the_error_starts_in_the_layer_and_at_the_position_of_its_cause);
}
