/* A --set that has no effect says so. */
#include "harness/scenario/scenario.h"
#include "tests/sandbox.h"

#define MODE "vars: {mode: invariant, spare: 1}\nengine: {numerics: '${mode}'}\n"
#define COMMAND \
    "command: [x, '${in}', '${out}', '${flags}', '$${shell}']\nprompts: [a]\nvars: {flags: a}\n"

static const struct {
    const char *yaml, *set, *note; /* "" for none */
} cases[] = {
    { SHORT MODE, "vars.mode=tuned", "" },
    { SHORT MODE, "vars.Mode=tuned",
      "--set vars.Mode has no effect, because nothing uses ${Mode}; did you mean vars.mode?" },
    { SHORT MODE, "vars.spare=2", "nothing uses ${spare}" },
    { SHORT MODE, "vars={mode: tuned, mood: 1}", "nothing uses ${mood}" },
    { SHORT, "vars.a=1", "nothing uses ${a}" },
    { SHORT "each: {numerics: [invariant]}\n", "engine.numerics=tuned",
      "--set engine.numerics has no effect, because each.numerics overrides it in every run" },
    { SHORT "vary: {engine.batch: [1, 2]}\n", "engine={batch: 4}", "vary.engine.batch overrides" },
    { SHORT "vary: {generate.max_tokens: [1, 2]}\n", "generate.max_tokens=3",
      "vary.generate.max_tokens overrides" },
    { SHORT "each: {tuning: [{clock: 1}]}\nengine: {tuning: {clock: 2}}\n", "engine.tuning.clock=3",
      "each.tuning overrides" },
    { SHORT "vary: {batch: null}\n", "engine.batch=4", "" },
    { SHORT "vary: {batch: [1, 2]}\nengine: {batch: 3}\n", "engine.tp=2", "" },
    { "torch: {model: m}\nprompts: [a]\nvary: {torch.dtype: [fp32, bf16]}\n", "torch.dtype=fp16",
      "vary.torch.dtype overrides" },
    { COMMAND, "vars.flags=b", "" },
    { COMMAND, "vars.shell=b", "nothing uses ${shell}" },
    { COMMAND "vary: {vars.flags: [a, b]}\n", "vars.flags=c", "vary.vars.flags overrides" },
    { COMMAND "vary: {vars.flags: [a, b]}\ngolden: '${flags}.json'\n", "vars.flags=c", "" },
};

START_TEST(a_set_gets_a_note_exactly_if_no_run_uses_it)
{
    write_file("s.yaml", cases[_i].yaml);
    dc_scenario *s;
    OK(dc_scenario_load(&s, "s.yaml", &(dc_strings){ (char *[]){ (char *)cases[_i].set }, 1 },
                        &err));
    ck_assert_int_eq(s->notes.n, *cases[_i].note != '\0');
    if (s->notes.n) CONTAINS(s->notes.at[0], cases[_i].note);
    dc_scenario_free(s);
}
END_TEST

START_TEST(the_note_reaches_the_result_and_the_terminal)
{
    command c = run_scenario(SHORT MODE AGAIN, "--set vars.mod=tuned");
    EXITS(c, 0);
    CONTAINS(json_string_value(item(c.result, "notes", 0)), "did you mean vars.mode?");
    CONTAINS(c.out, "did you mean vars.mode?");
    c = detcheck("trace s.yaml --out traces --set vars.mod=tuned");
    EXITS(c, 0);
    CONTAINS(c.err, "did you mean vars.mode?");
}
END_TEST

void overrides_suite(TCase *tests)
{
    ADD_TABLE(a_set_gets_a_note_exactly_if_no_run_uses_it, cases);
    ADD(the_note_reaches_the_result_and_the_terminal);
}
