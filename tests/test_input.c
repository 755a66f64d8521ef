/* Mistakes in a scenario or on the command line get one message. */
#include "tests/sandbox.h"

static const struct {
    const char *yaml, *arguments, *message;
} mistakes[] = {
    { SHORT "varry: {}\n", "",
      "s.yaml:4: unknown key 'varry' in a scenario; did you mean 'vary'?" },
    { SHORT "engine:\n  dtpye: fp16\n", "",
      "s.yaml:5: unknown key 'dtpye' in engine; did you mean 'dtype'?" },
    { SHORT "vary:\n  batch_size: [1, 2]\n", "",
      "s.yaml:5: unknown key 'batch_size' in vary; did you mean 'batch'?" },
    { SHORT "vary:\n  batch: [1,\n    many]\n", "",
      "s.yaml:6: batch must be a whole number from 1 to 4096, not 'many'" },
    { SHORT "vary: {tp: [1, 0]}\n", "",
      "s.yaml:4: tp must be a whole number from 1 to 64, not '0'" },
    { SHORT "vary: {batch: [1, 2.5]}\n", "", "not '2.5'" },
    { SHORT "vary: {batch: []}\n", "", "s.yaml:4: batch needs at least one value" },
    { SHORT "vary: {batch: [2, 2]}\n", "", "batch has the value 2 twice" },
    { SHORT "vary: {restarts: [1, 2]}\n", "",
      "restarts must be a whole number from 1 to 10000, not a list" },
    { SHORT "vary: {tp: [1, 2]}\neach: {tp: [1]}\n", "", "s.yaml:4: tp is an axis already" },
    { SHORT "vary: {restarts: 9000, tp: [1, 2]}\ncombine: all\n", "",
      "18000 runs, and the limit is 10000" },
    { SHORT "vary: [batch]\n", "", "s.yaml:4: vary must be a mapping" },
    { SHORT "engine: {dtype: int8}\n", "",
      "s.yaml:4: dtype must be fp32, fp16 or bf16, not 'int8'" },
    { SHORT "engine: {pin: [softmax]}\n", "",
      "pin must be matmul, attention, norm, allreduce, moe" },
    { SHORT "engine: tuned\n", "", "s.yaml:4: engine must be a mapping" },
    { SHORT "prompts: [Again]\n", "", "s.yaml:4: the key 'prompts' is given twice" },
    { SHORT "vary: {batch: [1, 2}\n", "", "s.yaml:4: not valid YAML" },
    { SHORT AGAIN "---\nname: b\n", "", "a second YAML document" },
    { SHORT "name: &a [*a]\n", "", "s.yaml:4: no anchor &a ends before this alias" },
    { SHORT "vary:\n\trestarts: 2\n", "", "s.yaml:5: not valid YAML: this line has a tab" },
    { SHORT "name:\xc2\xa0x\n" AGAIN, "", "followed by a no-break space" },
    { SHORT "name: ../up\n", "", "name cannot hold a slash" },
    { SHORT AGAIN "expect: {axes: batch}\n", "",
      "s.yaml:5: unknown key 'axes' in expect; did you mean 'axis'?" },
    { SHORT AGAIN "compare: {on: logits, tolerance: 0.1}\n", "",
      "a tolerance applies to logprobs only" },
    { SHORT, "", "s.yaml: there is nothing to compare" },
    { SHORT "vary: {batch: [4]}\n", "", "s.yaml: there is nothing to compare" },
    { SHORT AGAIN, "--update-golden", "--update-golden needs a 'golden' path" },
    { SHORT AGAIN, "--set engine.tpp=2",
      "--set engine.tpp=2: unknown key 'tpp' in engine; did you mean 'tp'?" },
    { SHORT AGAIN, "--set engine.tp", "expected KEY=VALUE" },
    { SHORT AGAIN, "--frobnicate", "unknown option --frobnicate" },
    { "", "", "s.yaml: the file is empty" },
    { "prompts: [Hi]\n", "", "a scenario needs a model" },
    { TINY, "", "a scenario needs at least one entry in 'prompts'" },
    { "model: builtin:tiny-lama\nprompts: [Hi]\n", "",
      "s.yaml:1: there is no model 'builtin:tiny-lama'; did you mean 'builtin:tiny-llama'?" },
    { "model: ./nowhere\nprompts: [Hi]\n", "", "s.yaml:1: there is no folder ./nowhere" },
    { "model: some/model\nprompts: [Hi]\n", "", "HF_HUB_OFFLINE forbids a download" },
    { TINY "prompts:\n  - ids: [5,\n      256]\n", "",
      "s.yaml:4: a token id must be a whole number from 0 to 255, not '256': the model's "
      "vocabulary" },
    { TINY "prompts:\n  - Hi\n  - random: {length: 2040}\n", "",
      "s.yaml:4: this prompt has 2040 tokens and max_tokens is 32, but the model's context holds "
      "2048" },
    { TINY "prompts: [Hi]\nvary: {generate.max_tokens: [1, 5000]}\n", "", "max_tokens is 5000" },
    { SHORT "engine: {kv_blocks: 1}\n" AGAIN, "--set generate.max_tokens=9",
      "s.yaml:2: this prompt and its output need 2 KV blocks" },
    { SHORT "vary: {traffic: [none, {concurency: 2}]}\n", "",
      "s.yaml:4: unknown key 'concurency' in traffic" },
    { SHORT "vary: {length: [4, 8]}\ncompare: tokens\n", "",
      "the length axis needs 'compare: logits'" },
    { SHORT "vary: {batch: [1, 2], schedules: 2}\ncombine: all\n", "",
      "s.yaml:4: each schedule chooses its own batch" },
    { SHORT AGAIN "expect: {axis: bacth}\n", "",
      "s.yaml:5: expect.axis: there is no axis 'bacth'" },
    { SHORT "golden: s.yaml\n", "--update-golden",
      "s.yaml is not a golden, so it is not replaced" },
    { SHORT "each: {schedules: 3}\n", "", "s.yaml:4: schedules needs a baseline" },
    { SHORT AGAIN, "--set generate.top_p=2", "generate.top_p must be a number" },
    { SHORT AGAIN, "--set generate.stop_ids=[300]", "the stop id 300 is outside" },
    { TINY "prompts: [{messages: [{content: Hi}]}]\n", "", "s.yaml:2: message 0 needs a role" },
    { TINY "prompts: ['']\n", "", "s.yaml:2: this prompt is empty" },
    { TINY "prompts:\n  - Question: why?\n", "", "needs quotes" },
    { TINY "prompts: [{text: a, ids: [1]}]\n", "", "exactly one of" },
    { TINY "prompts: [{file: absent.txt}]\n", "", "s.yaml:2: absent.txt: cannot read" },
    { TINY "prompts: [caf\xe9]\n", "", "s.yaml:2: this is not UTF-8 text" },
};

START_TEST(a_mistake_gets_one_message_and_no_run)
{
    command c = run_scenario(mistakes[_i].yaml, mistakes[_i].arguments);
    EXITS(c, 2);
    CONTAINS(c.err, mistakes[_i].message);
    ck_assert_str_eq(strchr(c.err, '\n'), "\n");
    ck_assert_str_eq(c.out, "");
    bool is_understood = !dc_starts_with(mistakes[_i].message, "unknown option");
    ck_assert_str_eq(dc_json_string(c.result, "verdict"), is_understood ? "error" : "");
    if (is_understood) ck_assert_int_eq(count(c.result, "runs"), 0);
}
END_TEST

void input_suite(TCase *tests)
{
    ADD_TABLE(a_mistake_gets_one_message_and_no_run, mistakes);
}
