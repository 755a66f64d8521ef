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
    ADD(vars_reach_our_own_engine);
}
