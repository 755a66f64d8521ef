/* What a verdict rests on: a pass says what it covered, rounding accounts for the whole difference,
 * and a fix, a threshold or a summary holds beyond the one output that is shown. */
#include "tests/verdicts.h"

#define LONE_END "{\"output_ids\": [0], \"logprobs\": [-0.5], \"finish\": \"eos\"}\n"
#define ANSWER "{\"output_ids\": [7, 0], \"logprobs\": [-1, -0.5], \"finish\": \"eos\"}\n"
#define ONE_TOKEN "{\"output_ids\": [7], \"logprobs\": [-1], \"finish\": \"length\"}\n"

/* The answers to two prompts, in each of two runs. */
static const struct {
    const char *first, *second;
    int status;
} endings[] = {
    { LONE_END LONE_END, LONE_END LONE_END, 2 },
    { LONE_END ANSWER, LONE_END ANSWER, 0 },
    { ONE_TOKEN ONE_TOKEN, ONE_TOKEN ONE_TOKEN, 0 },
    { LONE_END LONE_END, LONE_END ANSWER, 1 },
};

static command run_on_answers(const char *first, const char *second, const char *arguments)
{
    write_file("first", first);
    write_file("second", second);
    write_file("engine.sh", "yes \"$(cat $1)\" | head -n $(wc -l <$2) >$3\n");
    return run_scenario("command: [sh, engine.sh, '${answers}', '${in}', '${out}']\n"
                        "prompts: [a, b]\nvary: {vars.answers: [first, second]}\n",
                        arguments);
}

START_TEST(a_lone_end_token_is_no_evidence)
{
    EXITS(run_on_answers(endings[_i].first, endings[_i].second, ""), endings[_i].status);
}
END_TEST

/* One field of two answers whose tokens are equal. */
static const struct {
    const char *first, *second, *shown;
} fields[] = {
    { "\"finish\": \"stop\"", "\"finish\": \"length\"", "'stop' becomes 'length'" },
    { "\"finish\": \"stop\"", "\"finish\": null", "'stop' becomes ''" },
    { "\"text\": \"ab\"", "\"text\": \"aB\"", "first differ at byte 1" },
    { "\"margins\": [1, 2]", "\"margins\": [1, 2.5]", "leads by 2 against 2.5" },
};

START_TEST(all_that_a_caller_sees_is_compared_unless_the_scenario_narrows_it)
{
    static const char answer[] = "{\"output_ids\": [7, 8], \"logprobs\": [-1, -2], %s}\n";
    const char *first = FORMAT(answer, fields[_i].first),
               *second = FORMAT(answer, fields[_i].second);
    EXITS(run_on_answers(first, first, ""), 0);
    command c = run_on_answers(first, second, "");
    EXITS(c, 1);
    CONTAINS(c.out, fields[_i].shown);
    EXITS(run_on_answers(first, second, "--set compare=logprobs"), 0);
}
END_TEST

START_TEST(a_logprob_that_only_one_side_has_is_a_difference)
{
    static const char answer[] = "{\"output_ids\": [7, 8], \"logprobs\": [-1, %s]}\n";
    EXITS(run_on_answers(FORMAT(answer, "null"), FORMAT(answer, "-9999"), ""), 0);
    EXITS(run_on_answers(FORMAT(answer, "-2"), FORMAT(answer, _i ? "null" : "-9999"), ""), 1);
}
END_TEST

START_TEST(a_pass_says_which_prompts_met_the_variation)
{
    command c =
        run_scenario(TINY "prompts: [{random: {length: 40}, copies: 2}, Hi]\n"
                          "generate: {max_tokens: 2}\nvary: {prefix_cache: [false, true]}\n",
                     "");
    EXITS(c, 0);
    CONTAINS(c.out, "only 1 of the 3 prompts took tokens from the cache");
    ck_assert_int_eq(int_at(item(item(c.result, "runs", 1), "requests", 1), "cached_tokens"), 32);
}
END_TEST

START_TEST(a_model_that_only_ever_ends_is_no_pass)
{
    static const char scenario[] =
        "model: m\nprompts: [{ids: [5, 17]}]\ngenerate: {max_tokens: 3}\n"
        "vary: {batch: [1, 2]}\n";
    save_builtin("builtin:tiny-llama", "m", 1);
    command c = run_scenario(scenario, "");
    EXITS(c, 0);
    const json_t *request = item(item(c.result, "runs", 0), "requests", 0);
    edit_json("m/config.json", "eos_token_id",
              FORMAT("%lld", json_integer_value(item(request, "output_ids", 0))));
    EXITS(run_scenario(scenario, "--set generate.ignore_eos=true"), 0);
    EXITS(run_scenario(scenario, ""), 2);
}
END_TEST

static command pass_of(const char *prompts, int max_tokens)
{
    command c = run_scenario(
        FORMAT(TINY "prompts: [%s]\ngenerate: {max_tokens: %d}\nvary: {batch: [1, 2, 3]}\n",
               prompts, max_tokens),
        "");
    EXITS(c, 0);
    return c;
}

START_TEST(a_pass_says_how_much_it_covered)
{
    command one = pass_of("abc", 7), two = pass_of("abc, xyz", 7), longer = pass_of("abcdef", 7);
    ck_assert_int_eq(int_at(one.result, "coverage.outputs"), int_at(one.result, "comparisons"));
    ck_assert_int_eq(int_at(one.result, "coverage.tokens"),
                     7 * int_at(one.result, "coverage.outputs"));
    CONTAINS(headline(one), FORMAT("%lld tokens", int_at(one.result, "coverage.tokens")));
    static const char *const counts[] = { "coverage.outputs", "coverage.tokens", "coverage.rows" };
    for (int i = 0; i < DC_COUNT(counts); i++) {
        ck_assert_int_gt(int_at(one.result, counts[i]), 0);
        ck_assert_int_eq(int_at(two.result, counts[i]), 2 * int_at(one.result, counts[i]));
    }
    ck_assert_int_eq(int_at(longer.result, "coverage.tokens"),
                     int_at(one.result, "coverage.tokens"));
    ck_assert_int_gt(int_at(longer.result, "coverage.rows"), int_at(one.result, "coverage.rows"));
    long long n_taps = int_at(one.result, "model.taps");
    ck_assert_str_eq(json_text_at(one.result, "coverage.taps"),
                     FORMAT("[%lld, %lld]", n_taps, n_taps));
    ck_assert_int_eq(count(one.result, "coverage.switched_off"), 0);
}
END_TEST

START_TEST(a_pass_says_that_it_saw_no_tensor_and_bypassed_the_cache)
{
    command c =
        run_scenario(FORMAT("server:\n  url: http://127.0.0.1:${port}\n  api: llama.cpp\n"
                            "  start: [python3, -B, '%s', '${port}', --api, llama.cpp]\n"
                            "prompts: [Hi]\ngenerate: {max_tokens: 4}\nvary: {repeats: 2}\n",
                            in_project("tests/mock/server.py")),
                     "");
    EXITS(c, 0);
    ck_assert_str_eq(string_at(item(c.result, "runs", 0), "observed.cache"), "bypassed");
    ck_assert_int_eq(int_at(c.result, "coverage.tokens"), 4 * int_at(c.result, "coverage.outputs"));
    ck_assert_int_eq(int_at(c.result, "coverage.rows"), 0);
    CONTAINS(json_text_at(c.result, "coverage.switched_off"), "cache");
}
END_TEST

static const struct {
    const char *engine, *vary, *needed_pin; /* NULL if no pin can help */
} roundings[] = {
    { "numerics: tuned, dtype: fp32", "batch: [1, 4]", "matmul" },
    { "numerics: tuned, dtype: bf16", "tp: [1, 4]", "allreduce" },
    { "numerics: invariant", "dtype: [bf16, fp16]" },
};

/* With `fix: false` too: the class rests on the account. */
START_TEST(rounding_accounts_for_the_whole_difference)
{
    const char *scenario = FORMAT(GREEDY "engine: {backend: cpu, %s}\nvary: {%s}\n",
                                  roundings[_i].engine, roundings[_i].vary);
    command c = run_scenario(scenario, "");
    EXITS(c, 1);
    const json_t *f = first_finding(c);
    ck_assert_int_eq(count(c.result, "findings"), 1);
    ck_assert_str_eq(string_at(f, "class"), "reordering");
    if (!roundings[_i].needed_pin) {
        ck_assert(bool_at(f, "accounted.widened"));
        return;
    }
    const char *pinned = json_text_at(f, "accounted.pinned");
    CONTAINS(pinned, roundings[_i].needed_pin);
    EXITS(run_scenario(scenario, FORMAT("--set 'engine.pin=%s'", pinned)), 0);
}
END_TEST

/* batch-rope gives a step with a long neighbour the angles of a linear scaling by 2. So a model's
 * own `factor` sets the size of the bug, and 2 makes it none. */
static command run_with_rope_bug(const char *factor, int last_id, const char *arguments)
{
    save_builtin("builtin:tiny-llama", "m", 1);
    edit_json("m/config.json", "rope_scaling",
              FORMAT("{\"rope_type\": \"linear\", \"factor\": %s}", factor));
    return run_scenario(
        FORMAT("model: m\nengine: {backend: cpu, numerics: tuned, faults: [{batch-rope: 30}]}\n"
               "prompts: [{ids: [5, 17, 42, %d]}]\ngenerate: {max_tokens: 1}\n"
               "vary: {traffic: [none, {prompts: [{random: {length: 70}}]}]}\n",
               last_id),
        arguments);
}

/* In each, every op of the two runs themselves is within its bf16 bound. */
static const struct {
    const char *name, *factor;
    int last_id;
    const char *uncovered_by; /* any of them */
} hidden_bugs[] = {
    { "moves a bit only when pinned", "2.00002", 8, "pinning widening" },
    { "moves no bit in bf16", "2.00001", 12, "widening" },
};

START_TEST(a_bug_behind_rounding_is_a_finding_of_its_own)
{
    const char *name = hidden_bugs[_i].name, *rounding = "--set 'expect={class: reordering}'";
    EXITS(run_with_rope_bug("2", hidden_bugs[_i].last_id, rounding), 0);
    command c = run_with_rope_bug(hidden_bugs[_i].factor, hidden_bugs[_i].last_id, rounding);
    const json_t *f = first_finding(c);
    ck_assert_msg(dc_streq(string_at(f, "class"), "bug"), "%s:\n%.3000s", name, c.out);
    ck_assert_str_eq(string_at(f, "op"), "rope");
    CONTAINS(hidden_bugs[_i].uncovered_by, string_at(f, "uncovered_by"));
    EXITS(c, 1);
}
END_TEST

/* In fp32 nothing is widened, and so small a bug is within every bound. */
START_TEST(what_is_left_with_all_ops_pinned_is_not_rounding)
{
    const char *arguments = "--set engine.dtype=fp32 --set 'expect={class: reordering}'";
    EXITS(run_with_rope_bug("2", 8, arguments), 0);
    command c = run_with_rope_bug("2.0000005", 8, arguments);
    EXITS(c, 1);
    ck_assert_str_eq(string_at(first_finding(c), "class"), "bug");
    ck_assert_str_eq(string_at(first_finding(c), "op"), "rope");
    ck_assert_str_eq(string_at(first_finding(c), "uncovered_by"), "pinning");
}
END_TEST

START_TEST(a_bug_in_a_tensor_is_a_finding_though_the_outputs_agree)
{
    EXITS(run_with_rope_bug("2", 11, "--set engine.numerics=invariant"), 0);
    command c = run_with_rope_bug("2.00002", 11, "--set engine.numerics=invariant");
    ck_assert_str_eq(string_at(item(item(c.result, "runs", 0), "requests", 0), "logits_sha256"),
                     string_at(item(item(c.result, "runs", 1), "requests", 0), "logits_sha256"));
    EXITS(c, 1);
    ck_assert_str_eq(string_at(first_finding(c), "class"), "bug");
    ck_assert_str_eq(string_at(first_finding(c), "op"), "rope");
}
END_TEST

START_TEST(the_repro_of_a_bug_passes_without_it_though_rounding_is_left)
{
    EXITS(
        diagnose_scenario(
            TINY
            "engine: {numerics: tuned, matmul: own, faults: lse-layout}\n"
            "prompts: [{random: {length: 50}}]\ngenerate: {max_tokens: 8}\nvary: {batch: [1, 4]}\n",
            "--set diagnose.threshold=false"),
        1);
    write_file("r.yaml", read_file("out/repro.yaml"));
    EXITS(detcheck("run r.yaml --out out --set 'diagnose={shrink: false, fix: false}'"), 1);
    command c = detcheck("run r.yaml --out out --set 'diagnose={shrink: false, fix: false}' --set "
                         "engine.faults=null");
    EXITS(c, 0);
    ck_assert_str_eq(string_at(first_finding(c), "class"), "reordering");
}
END_TEST

/* Only a tuned kernel has this bug, so pins take it away, and it strikes one row. */
START_TEST(a_bug_that_a_sampled_audit_passes_over_is_not_rounding)
{
    command c = run_scenario(
        TINY
        "engine: {numerics: tuned, matmul: own, faults: lse-layout}\n"
        "prompts: [{random: {length: 50}}]\ngenerate: {max_tokens: 2}\nvary: {batch: [1, 4]}\n",
        "--set diagnose.coverage=0.001");
    ck_assert_str_eq(string_at(first_finding(c), "class"), "bug");
    ck_assert_str_eq(string_at(first_finding(c), "uncovered_by"), "widening");
    ck_assert_str_eq(string_at(first_finding(c), "tensor"), "layers.0.attn");
}
END_TEST

START_TEST(a_fix_is_confirmed_on_prompts_that_the_search_did_not_use)
{
    command c = run_scenario(
        GREEDY "engine: {backend: cpu, numerics: tuned, dtype: fp32}\nvary: {batch: [1, 4]}\n",
        "--set diagnose.fix=true");
    const json_t *fix = field_at(first_finding(c), "fix");
    ck_assert(bool_at(fix, "confirmed"));
    ck_assert_int_gt(int_at(fix, "held_out.diverged_before"), 0);
    ck_assert_int_le(int_at(fix, "held_out.diverged_before"), int_at(fix, "held_out.prompts"));
}
END_TEST

static const struct {
    const char *remedies, *confirmed;
} remedies[] = { { "none, lucky, real", "real" }, { "none, lucky" } };

START_TEST(a_fix_that_works_for_one_prompt_is_not_confirmed)
{
    command c = run_scenario(
        FORMAT("command: [%s, remedy, '${remedy}', '${batch}']\nprompts: [Hi]\n"
               "generate: {max_tokens: 2}\nvary: {batch: [1, 2]}\neach: {vars.remedy: [%s]}\n",
               mock("knobs.py"), remedies[_i].remedies),
        "--set diagnose.fix=true");
    EXITS(c, 1);
    const json_t *f = first_finding(c);
    bool is_confirmed = !is_null_at(f, "fix") && bool_at(f, "fix.confirmed");
    ck_assert_msg(is_confirmed == (remedies[_i].confirmed != NULL), "%.3000s", c.out);
    if (!is_confirmed) return;
    CONTAINS(json_text_at(f, "fix.set"), remedies[_i].confirmed);
    ck_assert_int_gt(int_at(f, "fix.held_out.diverged_before"), 0);
}
END_TEST

static const char *const gaps[] = { "'0.001', '0.25', '0.01'", "'0.25', '0', '0.001'",
                                    "'0', '0.001', '0.25'" };

START_TEST(the_largest_gap_is_that_of_all_outputs)
{
    command c = run_scenario(FORMAT("command: [%s, gaps, '${on}']\nprompts: [%s]\n"
                                    "generate: {max_tokens: 2}\nvary: {vars.on: [0, 1]}\n",
                                    mock("knobs.py"), gaps[_i]),
                             "");
    EXITS(c, 1);
    ck_assert_double_eq_tol(number_at(first_finding(c), "outputs.max_gap"), 0.25, 1e-6);
}
END_TEST

static const json_t *threshold_of_var(const char *limit, const char *values)
{
    command c = run_scenario(FORMAT("command: [%s, limit, '%s', '${x}']\nprompts: [Hi]\n"
                                    "generate: {max_tokens: 2}\nvary: {vars.x: [%s]}\n",
                                    mock("knobs.py"), limit, values),
                             "--set diagnose.threshold=true");
    EXITS(c, 1);
    return field_at(first_finding(c), "threshold");
}

/* The baseline's side is the good one. */
static const struct {
    const char *limit, *values;
    int good, bad;
} whole_vars[] = { { "37", "1, 64", 36, 37 },
                   { "37", "64, 1", 37, 36 },
                   { "-2", "-9, 9", -3, -2 } };

START_TEST(a_whole_numbered_var_has_an_exact_threshold)
{
    const json_t *t = threshold_of_var(whole_vars[_i].limit, whole_vars[_i].values);
    ck_assert_int_eq(int_at(t, "good"), whole_vars[_i].good);
    ck_assert_int_eq(int_at(t, "bad"), whole_vars[_i].bad);
    ck_assert(bool_at(t, "exact") && bool_at(t, "monotonic"));
}
END_TEST

START_TEST(a_real_valued_var_has_a_narrow_threshold)
{
    const json_t *t = threshold_of_var("0.37", "0.1, 0.9");
    double good = number_at(t, "good"), bad = number_at(t, "bad");
    ck_assert_msg(good < 0.37 && 0.37 <= bad && bad - good < 0.05, "%g and %g", good, bad);
    ck_assert(!bool_at(t, "exact"));
}
END_TEST

static command run_at_temperature(double temperature, const char *arguments)
{
    return run_scenario(FORMAT(GREEDY
                               "compare: tokens\nvary: {generate.temperature: [0.01, %.17g]}\n",
                               temperature),
                        arguments);
}

START_TEST(a_temperature_has_a_threshold_that_runs_bear_out)
{
    command c = run_at_temperature(5, "--set diagnose.threshold=true");
    double good = number_at(first_finding(c), "threshold.good"),
           bad = number_at(first_finding(c), "threshold.bad");
    ck_assert_msg(0.01 < good && good < bad && bad - good < 0.25, "%g and %g", good, bad);
    EXITS(run_at_temperature(good, ""), 0);
    EXITS(run_at_temperature(bad, ""), 1);
}
END_TEST

void evidence_suite(TCase *tests)
{
    ADD_TABLE(a_lone_end_token_is_no_evidence, endings);
    ADD_TABLE(all_that_a_caller_sees_is_compared_unless_the_scenario_narrows_it, fields);
    ADD_LOOP(a_logprob_that_only_one_side_has_is_a_difference, 2);
    ADD(a_pass_says_which_prompts_met_the_variation);
    ADD(a_model_that_only_ever_ends_is_no_pass);
    ADD(a_pass_says_how_much_it_covered);
    ADD(a_pass_says_that_it_saw_no_tensor_and_bypassed_the_cache);
    ADD_TABLE(rounding_accounts_for_the_whole_difference, roundings);
    ADD_TABLE(a_bug_behind_rounding_is_a_finding_of_its_own, hidden_bugs);
    ADD(what_is_left_with_all_ops_pinned_is_not_rounding);
    ADD(a_bug_in_a_tensor_is_a_finding_though_the_outputs_agree);
    ADD(the_repro_of_a_bug_passes_without_it_though_rounding_is_left);
    ADD(a_bug_that_a_sampled_audit_passes_over_is_not_rounding);
    ADD(a_fix_is_confirmed_on_prompts_that_the_search_did_not_use);
    ADD_TABLE(a_fix_that_works_for_one_prompt_is_not_confirmed, remedies);
    ADD_TABLE(the_largest_gap_is_that_of_all_outputs, gaps);
    ADD_TABLE(a_whole_numbered_var_has_an_exact_threshold, whole_vars);
    ADD(a_real_valued_var_has_a_narrow_threshold);
    ADD(a_temperature_has_a_threshold_that_runs_bear_out);
}
