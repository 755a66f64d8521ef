/* Files as people save them give the same result as clean ones, or a message that says why not. */
#include "base/file.h"
#include "tests/sandbox.h"

static const char *prompt_ids(command c)
{
    EXITS(c, 0);
    json_t *all = kept_json(json_array());
    for (int i = 0; i < count(c.result, "prompts"); i++)
        json_array_append(all,
                          field_at(item(item(c.result, "runs", 0), "requests", i), "prompt_ids"));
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
    { "p.txt", BYTES("hi\r42\r") },
    { "p.jsonl", BYTES("{\"prompt\": \"hi\",},\n[52, 50,],\n") },
    { "p.jsonl", BYTES("{\"model\": \"m\", \"prompt\": [\"hi\", [52, 50]]}") },
    { "p.json", BYTES("[\n  \"hi\",\n  {\"ids\": [52, 50, ], },\n]\n") },
    { "p.json", BYTES("{\"text\": \"hi\"}\n{\"text\": \"42\"}\n") },
    { "p.jsonl", BYTES("[\n  \"hi\",\n  \"42\"\n]") },
    { "p.jsonl", BYTES("[\"hi\", {\"text\": \"42\"}]") },
    { "p.json", BYTES("{\"text\": \"hi\"},\n{\"text\": \"42\"},\n") },
    { "p.csv", BYTES("token ids\n104 105\n52  50\n") },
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
    { "p.csv", "id,tokens\n0,\"5 17\"\n", "p.csv:1: the column 'id' would be read as a token" },
    { "p.csv", ",input_ids\n0,\"[5, 17]\"\n", "p.csv:1: the column '' would be read" },
    { "p.csv", "ids,label\n\"5 17\",1\n", "p.csv:1: the column 'label' would be read" },
    { "p.csv", "prompt\nWhy is it so?\n", "texts go in a .txt" },
    { "p.json", "\"a\"\n\n[,]", "p.json:3: not valid JSON" },
    { "p.jsonl", "{\"text\": \"a\", \"text\": \"b\"}", "duplicate object key" },
    { "p.jsonl", "{\"text\": \"a\", \"prompt\": \"b\"}", "and another key that holds a prompt" },
    { "p.jsonl", "[{\"role\": \"user\", \"content\": [{\"type\": \"image_url\"}]}]",
      "part 0 of a message has no text" },
    { "p.json", "[\"a\", \"\"]", "this prompt is empty (prompt 1 of the file)" },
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

START_TEST(a_nul_does_not_cut_a_file_short)
{
    OK(dc_file_write("p.txt", BYTES("\xff\xfeh\0\n\0\0\0i\0"), &err));
    command c = run_scenario(TINY "prompts: {file: p.txt}\n" AGAIN, "");
    EXITS(c, 2);
    CONTAINS(c.err, "p.txt:2: this is not UTF-8 text");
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
    ck_assert_str_eq(string_at(c.result, "command"),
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

static command run_file(const char *name, const char *text)
{
    write_file(name, text);
    return run_scenario(FORMAT(TINY "prompts: {file: %s}\ngenerate: {max_tokens: 1}\n" AGAIN, name),
                        "");
}

#define SYSTEM "{\"role\": \"system\", \"content\": \"s\"}"
#define USER "{\"role\": \"user\", \"content\": \"u\"}"

static const struct {
    const char *name, *text, *note;
} chats[] = {
    { "p.jsonl", "{\"model\": \"m\", \"messages\": [" SYSTEM ", " USER "], \"max_tokens\": 9}",
      "not used: model, max_tokens" },
    { "p.jsonl",
      "{\"custom_id\": \"1\", \"url\": \"/v1/chat/completions\", \"body\": {\"messages\": [" SYSTEM
      ", " USER "]}}",
      "" },
    { "p.jsonl",
      "{\"messages\": [" SYSTEM
      ", {\"role\": \"user\", \"content\": [{\"type\": \"text\", \"text\": \"u\"}]}]}",
      "" },
    { "p.json", "[" SYSTEM ", " USER "]", "" },
    { "p.json", "[[" SYSTEM ", " USER "]]", "" },
    { "p.json",
      "[{\"conversations\": []}, {\"conversations\": [{\"from\": \"system\", \"value\": \"s\"}, "
      "{\"from\": \"human\", \"value\": \"u\"}, {\"from\": \"gpt\", \"value\": \"a\"}]}]",
      "cut after the user's last turn" },
    { "p.jsonl",
      "{\"conversation\": [" SYSTEM ", " USER ", {\"role\": \"assistant\", \"content\": \"a\"}]}",
      "cut after" },
};

START_TEST(each_way_to_store_a_chat_gives_one_prompt)
{
    command c = run_file(chats[_i].name, chats[_i].text);
    EXITS(c, 0);
    ck_assert_int_eq(count(c.result, "prompts"), 1);
    ck_assert_str_eq(string_at(item(c.result, "prompts", 0), "text"),
                     "system: s\nuser: u\nassistant:");
    if (*chats[_i].note)
        CONTAINS(kept(json_dumps(field_at(c.result, "notes"), 0)), chats[_i].note);
    else
        ck_assert_int_eq(count(c.result, "notes"), 0);
}
END_TEST

START_TEST(a_prompts_own_bytes_are_never_altered)
{
    ck_assert_str_eq(prompt_ids(run_file("p.txt", " a\rb,\t\r\n")), "[[32,97,13,98,44,9]]");
    ck_assert_str_eq(prompt_ids(run_file("p.json", "[\"\\\",]\\u0000e\xcc\x81\",]")),
                     "[[34,44,93,0,101,204,129]]");
}
END_TEST

START_TEST(what_may_have_been_meant_otherwise_is_noted)
{
    CONTAINS(run_file("p.txt", "5, 17, 42\n").out, "if they are token ids");
    CONTAINS(run_file("p.csv", "0,1,2\n5,17,42\n").out, "if it is a heading");
}
END_TEST

static const char *logits_of(const char *arguments)
{
    command c = detcheck(FORMAT("run %s --out out", arguments));
    EXITS(c, 0);
    return string_at(item(item(c.result, "runs", 0), "requests", 0), "logits_sha256");
}

#define CLEAN \
    TINY "prompts:\n  - |\n    a\n    b\nengine: {dtype: fp16, pin: [norm]}\nvary: {repeats: 2}\n"

static const char *const spellings[] = {
    "\xef\xbb\xbf" CLEAN,
    "model: builtin:tiny-llama\r\n\r\nprompts:\r\n  - |\r\n    a\r\n    b\r\nengine: {dtype: "
    "fp16}\r\nvary: {repeats: 2}",
    TINY
    "prompts: [\"a\\nb\\n\",]\nengine: {dtype: float16, pin: norm,}\nvary: {repeats: 2, tp: 1}\n",
    "---\n" TINY "prompts: \"a\\nb\\n\"\nengine: {dtype: FP16}\nvary: {repeats: '2'}\n...\n",
    NULL, /* UTF-16 */
};

START_TEST(a_scenario_is_read_however_it_was_saved)
{
    dc_text text = { 0 };
    dc_text_puts(&text, spellings[_i] ? spellings[_i] : "\xfe\xff");
    for (const char *c = CLEAN; !spellings[_i] && *c; c++)
        dc_text_add(&text, (char[]){ 0, *c }, 2);
    OK(dc_file_write("other.yaml", kept(text.bytes), text.size, &err));
    write_file("clean.yaml", CLEAN);
    const char *wanted = logits_of("clean.yaml");
    ck_assert_str_eq(logits_of("other.yaml"), wanted);
}
END_TEST

START_TEST(paths_may_have_spaces_and_a_tilde)
{
    write_file("my home/a b/p.txt", "Hi");
    write_file("my home/a b/s.yaml",
               TINY "prompts: {file: ~/a b/p.txt}\ngenerate: {max_tokens: 1}\ngolden: ~/g.json\n");
    EXITS(detcheck_after("export HOME=\"$PWD/my home\"",
                         "run '~/a b/s.yaml' --out=~/r --update-golden"),
          0);
    ck_assert(dc_path_exists("my home/g.json") && dc_path_exists("my home/r/result.json") &&
              !dc_path_exists("~"));
}
END_TEST

void spelling_suite(TCase *tests)
{
    ADD_TABLE(prompt_files_are_read_as_people_save_them, files);
    ADD_TABLE(a_bad_prompt_file_is_named_with_its_line, bad_files);
    ADD(a_nul_does_not_cut_a_file_short);
    ADD(prompts_that_look_like_other_types_are_text);
    ADD(anchors_are_shared_but_a_set_changes_one_place);
    ADD(random_prompts_share_the_prefix_that_they_are_given);
    ADD_TABLE(each_way_to_store_a_chat_gives_one_prompt, chats);
    ADD(a_prompts_own_bytes_are_never_altered);
    ADD(what_may_have_been_meant_otherwise_is_noted);
    ADD_TABLE(a_scenario_is_read_however_it_was_saved, spellings);
    ADD(paths_may_have_spaces_and_a_tilde);
}
