/* What people write: mistakes get one message, and harmless variety gets the same result. */
#include "base/file.h"
#include "tests/sandbox.h"

#define AGAIN "vary: {restarts: 2}\n"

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
      "pin must be matmul, attention, norm, allreduce or moe" },
    { SHORT "engine: tuned\n", "", "s.yaml:4: engine must be a mapping" },
    { SHORT "prompts: [Again]\n", "", "s.yaml:4: the key 'prompts' is given twice" },
    { SHORT "vary: {batch: [1, 2}\n", "", "s.yaml:4: not valid YAML" },
    { SHORT AGAIN "---\nname: b\n", "", "a second YAML document" },
    { SHORT "name: &a [*a]\n", "", "s.yaml:4: no anchor &a ends before this alias" },
    { SHORT "vary:\n\trestarts: 2\n", "", "s.yaml:5: not valid YAML: this line has a tab" },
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

START_TEST(a_mistake_gets_one_message_and_no_report)
{
    command c = run_scenario(mistakes[_i].yaml, mistakes[_i].arguments);
    EXITS(c, 2);
    CONTAINS(c.err, mistakes[_i].message);
    ck_assert_str_eq(strchr(c.err, '\n'), "\n");
    ck_assert(!*c.out && !c.result);
}
END_TEST

START_TEST(an_alias_bomb_is_refused)
{
    dc_text yaml = { 0 };
    dc_text_puts(&yaml, TINY "prompts:\n  - &a0 [x, x]\n");
    for (int i = 1; i < 60; i++)
        dc_text_printf(&yaml, "  - &a%d [*a%d, *a%d]\n", i, i - 1, i - 1);
    command c = run_scenario(kept(yaml.bytes), "");
    EXITS(c, 2);
    CONTAINS(c.err, "more than 4000000 values");
}
END_TEST

static const char *prompt_ids(command c)
{
    EXITS(c, 0);
    json_t *all = kept_json(json_array());
    for (int i = 0; i < count(c.result, "prompts"); i++)
        json_array_append(all,
                          dc_json_at(item(item(c.result, "runs", 0), "requests", i), "prompt_ids"));
    return kept(json_dumps(all, JSON_COMPACT));
}

#define BYTES(text) text, sizeof(text) - 1

/* Each holds the prompts "hi" and "42". */
static const struct {
    const char *name, *bytes;
    size_t size;
} files[] = {
    { "p.txt", BYTES("hi\n42") },
    { "p.TXT", BYTES("\xef\xbb\xbfhi\r\n\r\n42\r\n") },
    { "p.txt", BYTES("\xff\xfeh\0i\0\n\0"
                     "4\0"
                     "2\0") },
    { "p.jsonl", BYTES("{\"prompt\": \"hi\", \"id\": 7}\n\n{\"input_ids\": [52, 50]}\n") },
    { "p.jsonl", BYTES("\"hi\"\n[52, 50]") },
    { "p.json", BYTES("[{\"text\": \"hi\"}, \"42\"]") },
    { "p.csv", BYTES("104, 105,\n52,50\n") },
    { "p.csv", BYTES("first;second\r\n104;105\r\n;\r\n52.0;50.0\r\n") },
    { "with space.tsv", BYTES("104\t105\n\"[52, 50]\"") },
};

START_TEST(prompt_files_are_read_as_people_save_them)
{
    OK(dc_file_write(FORMAT("in/%s", files[_i].name), files[_i].bytes, files[_i].size, &err));
    write_file("in/s.yaml", FORMAT(TINY "prompts: {file: %s}\ngenerate: {max_tokens: 1}\n" AGAIN,
                                   files[_i].name));
    ck_assert_str_eq(prompt_ids(detcheck("run in/s.yaml --out out")), "[[104,105],[52,50]]");
}
END_TEST

static const struct {
    const char *name, *text, *message;
} bad_files[] = {
    { "p.csv", "1,2\n3,x\n", "p.csv:2: a token id must be" },
    { "p.csv", "1,0;2,0\n", "p.csv:1: commas are mixed with another separator" },
    { "p.csv", "n/a,2,3\n4,5\n", "p.csv:1: a token id must be" },
    { "p.csv", "1,2\n3,,4\n", "p.csv:2: a cell before the row's last id is empty" },
    { "p.csv", "only,a,heading\n", "p.csv: the file holds no prompt" },
    { "p.jsonl", "\"a\"\n{\"prompt\": }\n", "p.jsonl:2: not valid JSON" },
    { "p.jsonl", "{\"question\": \"a\"}\n", "p.jsonl:1: prompt 0 must be a text" },
    { "p.xlsx", "a", "must end in .txt" },
};

START_TEST(a_bad_prompt_file_is_named_with_its_line)
{
    write_file(bad_files[_i].name, bad_files[_i].text);
    command c = run_scenario(FORMAT(TINY "prompts: [{file: %s}]\n" AGAIN, bad_files[_i].name), "");
    EXITS(c, 2);
    CONTAINS(c.err, bad_files[_i].message);
}
END_TEST

START_TEST(prompts_that_look_like_other_types_are_text)
{
    command c = run_scenario(TINY "prompts: [007, no, null, 1e3]\n" AGAIN, "");
    ck_assert_str_eq(prompt_ids(c), "[[48,48,55],[110,111],[110,117,108,108],[49,101,51]]");
}
END_TEST

START_TEST(anchors_are_shared_but_a_set_changes_one_place)
{
    command c =
        diagnose_scenario(TINY "generate: &g {max_tokens: 2}\n"
                               "prompts: [a, {text: b, generate: *g}, {text: c, generate: {<<: "
                               "*g, max_tokens: 3}}]\n" AGAIN,
                          "--set generate.max_tokens=5");
    EXITS(c, 0);
    static const int wanted[] = { 5, 2, 3 };
    for (int i = 0; i < 3; i++)
        ck_assert_int_eq(count(item(item(c.result, "runs", 0), "requests", i), "output_ids"),
                         wanted[i]);
    ck_assert_str_eq(dc_json_string(c.result, "command"),
                     "detcheck run s.yaml --set generate.max_tokens=5");
}
END_TEST

START_TEST(random_prompts_share_the_prefix_that_they_are_given)
{
    command c = run_scenario(
        TINY "prompts: [{random: {length: 9, seed: 3, count: 2, shared_prefix: 6}}]\n" AGAIN, "");
    const json_t *a = item(item(c.result, "runs", 0), "requests", 0),
                 *b = item(item(c.result, "runs", 0), "requests", 1);
    for (int i = 0; i < 9; i++)
        ck_assert_int_eq(json_equal(item(a, "prompt_ids", i), item(b, "prompt_ids", i)), i < 6);
}
END_TEST

void input_suite(TCase *tests)
{
    ADD_TABLE(a_mistake_gets_one_message_and_no_report, mistakes);
    ADD(an_alias_bomb_is_refused);
    ADD_TABLE(prompt_files_are_read_as_people_save_them, files);
    ADD_TABLE(a_bad_prompt_file_is_named_with_its_line, bad_files);
    ADD(prompts_that_look_like_other_types_are_text);
    ADD(anchors_are_shared_but_a_set_changes_one_place);
    ADD(random_prompts_share_the_prefix_that_they_are_given);
}
