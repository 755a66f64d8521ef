/* The `command` target: an engine that is a program. */
#include "tests/sandbox.h"

static command run_program(const char *mode, const char *rest)
{
    return diagnose_scenario(FORMAT("command: [python3, -B, '%s', '${in}', '${out}', '${batch}', "
                                    "%s]\ngenerate: {max_tokens: 3}\n%s",
                                    in_project("tests/mock/command.py"), mode, rest),
                             "");
}

START_TEST(answers_go_by_their_ids_and_a_threshold_is_found)
{
    command c = run_program("lines", "prompts: [Hello, Hi]\nvary: {order: [given, reversed], "
                                     "history: [cold, warm], restarts: 2, batch: [1, 6]}\n");
    EXITS(c, 1);
    ck_assert_int_eq(count(c.result, "findings"), 1);
    ck_assert_int_eq(int_at(item(c.result, "findings", 0), "threshold.bad"), 3);
    ck_assert_int_eq(count(item(item(c.result, "runs", 0), "requests", 1), "prompt_ids"), 2);
    write_file("elsewhere/r.yaml", read_file("out/repro.yaml"));
    EXITS(detcheck("run elsewhere/r.yaml --set diagnose=false"), 1);
}
END_TEST

START_TEST(a_trainer_scores_what_was_generated)
{
    EXITS(run_program("lines",
                      "prompts: [{random: {length: 30}}]\nvary: {decode_vs_prefill: true}\n"),
          0);
    command c = run_program(
        "lines",
        "prompts: [{random: {length: 36}}]\nvary: {decode_vs_prefill: true}\ndiagnose: false\n");
    EXITS(c, 1);
    CONTAINS(c.out, "the largest gap is 0.001");
}
END_TEST

START_TEST(traces_give_the_first_tensor)
{
    command c = run_program("traces", "prompts: [Hello]\nvary: {batch: [1, 4]}\ndiagnose: false\n");
    EXITS(c, 1);
    ck_assert_str_eq(string_at(c.result, "compared"), "logits");
    ck_assert_str_eq(string_at(item(c.result, "findings", 0), "first_difference.tensor"),
                     "layers.1.out");
    ck_assert_int_eq(int_at(item(c.result, "findings", 0), "first_difference.position"), 1);
    CONTAINS(c.out, "cannot confirm that it used");
}
END_TEST

static const struct {
    const char *mode, *message;
} failures[] = {
    { "fail", "the command exited with status 1; its log, out/command.log, ends: no such device" },
    { "short", "the command gave 1 answers to 2 requests" },
    { "silent", "the command wrote nothing to ${out}" },
};

START_TEST(a_command_that_fails_is_an_error)
{
    command c = run_program(failures[_i].mode, "prompts: [Hello]\nvary: {repeats: 2}\n");
    EXITS(c, 2);
    CONTAINS(c.err, failures[_i].message);
}
END_TEST

START_TEST(a_command_has_its_vars_its_folder_and_a_time_limit)
{
    write_file("sub/marker", "");
    command c = run_scenario(
        "command:\n  run: [sh, -c, 'ls; echo $${X} $1; sleep 60', '${in} ${out}', '${n}']\n  env: "
        "{X: 'x=${n}'}\n"
        "  folder: sub\n  timeout: 1\nvars: {n: 1.50}\nprompts: [Hi]\nvary: {repeats: 2}\n",
        "");
    EXITS(c, 2);
    CONTAINS(c.err, "the command did not end in 1 s");
    CONTAINS(read_file("out/command.log"), "marker\nx=1.50 1.50\n");
}
END_TEST

#define CANNED                                                                                  \
    "command: [sh, -c, 'yes \"$(cat $1)\" | head -n $(wc -l <$0) >$2', '${in}', '${answers}', " \
    "'${out}']\nprompts: [a, b, c]\n"
#define PLAIN(text) "{'text': '" text "'}\n"
#define SCORED(text, logprobs) "{'text': '" text "', 'logprobs': [" logprobs "]}\n"
#define NUMBERED(id, text) "{'id': " id ", 'text': '" text "'}\n"
#define ALL(logprobs) SCORED("a", logprobs) SCORED("b", logprobs) SCORED("c", logprobs)
#define THRICE(line) line line line

/* The answers to three prompts in two runs. Without `second`, both have the same. */
static const struct {
    const char *first, *second;
    int status;
    const char *message;
} answers[] = {
    { PLAIN("a") SCORED("b", "-1") PLAIN("c"), PLAIN("a") SCORED("b", "-2") PLAIN("c"), 1,
      "changes the logprobs" },
    { PLAIN("a") SCORED("b", "-1") PLAIN("c"), NULL, 0, "some answers have no logprobs" },
    { ALL("0, 0"), NULL, 0, "not tested: rounding, since every logprob is 0" },
    { ALL("-0.12, -1.5, -0.119999997"), NULL, 0, "not tested: gaps below 0.01" },
    { ALL("-0.12, -1.5, -0.1234567"), NULL, 0, "over 2 runs\n" },
    { ALL("'inf'"), NULL, 1, "a NaN" },
    { THRICE(SCORED("a", "-0.3")), NULL, 2, "they did not reach a model" },
    { THRICE(PLAIN("Quota exceeded")), NULL, 0, "all 3 prompts got one answer: Quota exceeded" },
    { PLAIN("a") PLAIN("b") PLAIN("c"),
      NUMBERED("'2'", "c") NUMBERED("'0'", "a") NUMBERED("'1'", "b"), 0, "over 2 runs\n" },
    { NUMBERED("0", "a") NUMBERED("1", "b") NUMBERED("1", "c"), NULL, 2,
      "each id from 0 to 2 once" },
};

START_TEST(a_verdict_says_what_the_answers_can_show)
{
    write_json_text("first", answers[_i].first);
    write_json_text("second", answers[_i].second ? answers[_i].second : answers[_i].first);
    command c = run_scenario(CANNED "vary: {vars.answers: [first, second]}\n", "");
    EXITS(c, answers[_i].status);
    CONTAINS(c.status == 2 ? c.err : c.out, answers[_i].message);
}
END_TEST

START_TEST(a_golden_holds_how_an_answer_ends)
{
    static const char scenario[] = CANNED "vars: {answers: now}\ngolden: g.json\n";
    write_json_text("now", PLAIN("a") PLAIN("b") "{'text': 'c', 'finish': 'stop'}");
    EXITS(run_scenario(scenario, "--update-golden"), 0);
    EXITS(run_scenario(scenario, ""), 0);
    write_json_text("now", PLAIN("a") PLAIN("b") "{'text': 'c', 'finish': 'length'}");
    EXITS(run_scenario(scenario, ""), 1);
}
END_TEST

START_TEST(merged_shards_name_the_poorest_level_that_one_compared)
{
    write_json_text("rich", ALL("-1"));
    write_json_text("poor", PLAIN("a") PLAIN("b") PLAIN("c"));
    write_file("s.yaml", CANNED "each: {vars.answers: [rich, poor]}\n" AGAIN);
    CONTAINS(detcheck("run s.yaml --shard 1/2 --out parts/1").out, "over 2 runs of shard 1/2");
    EXITS(detcheck("run s.yaml --shard 2/2 --out parts/2"), 0);
    ck_assert_str_eq(string_at(detcheck("report parts --out out").result, "compared"), "text");
}
END_TEST

START_TEST(a_var_cannot_stand_in_for_the_batch_size)
{
    command c = run_program("traces", "prompts: [Hi]\nvars: {batch: 1}\nvary: {batch: [1, 4]}\n");
    EXITS(c, 2);
    CONTAINS(c.err, "the var 'batch' hides the batch size");
}
END_TEST

/* Neither heeds its remedy. Of the first, one restart in six differs; of the second, the last of
 * many batch sizes. */
static const char *const incurables[][2] = {
    { "echo >>starts; drift=$(($(wc -l <starts) % 6 == 2))", "restarts: 2" },
    { "drift=$(($4 == 17))", "batch: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17]" },
};

START_TEST(a_remedy_that_does_nothing_is_not_confirmed)
{
    write_file("engine.sh",
               FORMAT("%s\nsed 's/.*/{\"text\": \"'$drift'\"}/' $1 >$2\n", incurables[_i][0]));
    command c = run_scenario(
        FORMAT(
            "command: [sh, engine.sh, '${in}', '${out}', '${flag}', '${batch}']\nvars: {flag: a}\n"
            "prompts: [Hi]\nvary: {%s}\n",
            incurables[_i][1]),
        "--set diagnose.fix=true --set 'diagnose.remedies=[{flag: b}]'");
    EXITS(c, 1);
    ck_assert_str_eq(string_at(item(c.result, "remedies", 0), "status"),
                     _i ? "diverged" : "diverged_on_others");
}
END_TEST

START_TEST(vars_reach_our_own_engine)
{
    command c = run_scenario("model: builtin:${m}\nengine: {tp: '${n}'}\nvars: {m: tiny-moe, n: "
                             "2}\nprompts: ['${m}']\nvary: {repeats: 2}\n",
                             "");
    EXITS(c, 0);
    ck_assert_int_eq(int_at(item(c.result, "runs", 0), "observed.ranks"), 2);
    ck_assert_str_eq(string_at(item(c.result, "prompts", 0), "text"), "${m}");
}
END_TEST

void command_suite(TCase *tests)
{
    ADD(answers_go_by_their_ids_and_a_threshold_is_found);
    ADD(a_trainer_scores_what_was_generated);
    ADD(traces_give_the_first_tensor);
    ADD_TABLE(a_command_that_fails_is_an_error, failures);
    ADD(a_command_has_its_vars_its_folder_and_a_time_limit);
    ADD_TABLE(a_verdict_says_what_the_answers_can_show, answers);
    ADD(a_golden_holds_how_an_answer_ends);
    ADD(merged_shards_name_the_poorest_level_that_one_compared);
    ADD(a_var_cannot_stand_in_for_the_batch_size);
    ADD_TABLE(a_remedy_that_does_nothing_is_not_confirmed, incurables);
    ADD(vars_reach_our_own_engine);
}
