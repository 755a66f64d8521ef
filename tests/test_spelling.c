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
    { "p.jsonl", BYTES("{\"question\": \"hi\", \"score\": NaN}\n{\"Problem\": \"42\"}") },
    { "p.jsonl", BYTES("{\"instruction\": \"hi\", \"input\": \"\"}\n{\"instruction\": \"42\", "
                       "\"input\": NaN}") },
    { "p.jsonl", BYTES("{\"turns\": [\"hi\", \"more\"]}\n{\"turns\": [{\"content\": \"42\"}]}") },
    { "p.jsonl", BYTES("{\"PROMPT\": \"hi\", \"id\": 18446744073709551615}\n{\"input\": \"42\"}") },
    { "p.jsonl", BYTES("{\"prompt\": \"hi\", \"Text\": \"x\", \"question\": "
                       "\"y\"}\n{\"input_ids\": \"52 50\"}") },
    { "p.jsonl",
      BYTES("{\"text\": \"x\", \"input_ids\": [0, 104, 105], \"attention_mask\": [0, 1, 1]}\n"
            "{\"prompt\": \"42\", \"messages\": [{\"role\": \"user\", \"content\": \"42\"}]}") },
    { "p.json", BYTES("{\"version\": 1, \"prompts\": [\"hi\", \"42\"]}") },
    { "p.json", BYTES("{\"train\": [{\"question\": \"hi\"}, {\"question\": \"42\"}]}") },
    { "p.json", BYTES("{\"text\": [\"hi\", \"42\"]}") },
    { "p.csv", BYTES("prompt\nhi\n42") },
    { "p.csv", BYTES("\xef\xbb\xbfMy "
                     "set\r\n\r\nID;Question;Answer\r\n1;\"hi\";\"a;\r\nb\"\r\n;;\r\n2;42;\r\n") },
    { "p.csv", BYTES("Prompts\nprompt\nhi\n42") },
    { "p.csv", BYTES("id, text\n1, \"hi\"\n2, 42\n") },
    { "p.tsv", BYTES("prompt\ttokens\nhi\t2\n42\t2\n") },
    { "p.csv", BYTES("prompt\n104,105\n\"[52, 50]\"\n") },
    { "p.csv", BYTES("Prompts\na,b\n104,105\n52,50\n") },
    { "p.csv", BYTES(",input_ids,label\n0,\"[104, 105]\",1\n1,52 50,0\n") },
    { "p.csv", BYTES("input_ids\n\"[104\n 105]\"\n\"[52 50]\"\n") },
    { "p.csv", BYTES("1.040000000000000000e+02,1.050000000000000000e+02\n5.2e1,5.0e1\n") },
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
    { "p.jsonl", "{\"ask\": \"a\"}\n", "but has ask; name the field with 'key'" },
    { "p.csv", "id,a,b\n0,5,17\n", "p.csv:1: the column 'id' would be read as a token" },
    { "p.csv", ",a,b\n0,5,17\n", "p.csv:1: the column '' would be read" },
    { "p.csv", "id,tokens\n0,5,17\n", "p.csv:2: this row has 3 cells and the heading has 2" },
    { "p.csv", "prompt\nWhy, then?\n", "p.csv:2: this row has 2 cells" },
    { "p.csv", "prompt,id\nWhy\nthen?,1\n", "p.csv:2: this row has 1 cell " },
    { "p.csv", "prompt\n\"Why\nthen?\n", "p.csv:2: a quote is not closed" },
    { "p.csv", "prompt\n\"Why\" then?\nb\n", "p.csv:2: a quote is not closed" },
    { "p.csv", "prompt,question\na,b\n,c\n", "p.csv:3: prompt 1 is empty in 'prompt'" },
    { "p.csv", "prompt,prompt\na,b\n", "two columns are called 'prompt'" },
    { "p.csv", "prompt\na\nprompt\nb\n", "p.csv:3: this row repeats the heading" },
    { "p.csv", "What is it\nName a river\n42\n", "no heading such as 'prompt'" },
    { "p.csv", "prompt\n\"[{'role': 'user', 'content': 'a'}]\"\n", "Python's own notation" },
    { "p.csv", "[5 17\n 42]\n", "p.csv:1: this list of ids goes on" },
    { "p.csv", "1,1.2E+02\n", "not '1.2E+02'" },
    { "p.csv", "TIMESTAMP,ContextTokens,GeneratedTokens\n1/2/24 10:00,5,5\n",
      "not '1/2/24 10:00'" },
    { "p.jsonl",
      "{\"timestamp\": 0, \"input_length\": 40, \"output_length\": 1, \"hash_ids\": [1, 2, 3]}",
      "3 hash_ids do not fit 40 tokens" },
    { "p.jsonl", "{\"prompt\": NaN}", "has prompt (empty)" },
    { "p.jsonl", "{\"messages\": [{\"role\": \"user\", \"body\": \"a\"}]}",
      "message 0 needs a role and a content" },
    { "p.jsonl", "{\"messages\": [{\"role\": \"user\", \"content\": null}]}",
      "message 0 needs a role and a content" },
    { "p.jsonl", "{\"conversations\": [{\"from\": \"client\", \"value\": \"a\"}]}",
      "a turn from 'client'" },
    { "p.jsonl",
      "{\"url\": \"/v1/responses\", \"body\": {\"input\": \"a\", \"previous_response_id\": \"r\"}}",
      "whose text is on a server" },
    { "p.json", "{\"columns\": [\"a\", \"b\"], \"data\": [[1, 2]]}", "but has columns, data" },
    { "p.json", "[\"a\" \"b\"]", "p.json:1: not valid JSON" },
    { "p.jsonl.gz", "\x1f\x8b\x08", "its gzip data is cut short" },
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
    { "p.jsonl",
      "{\"url\": \"/v1/responses\", \"body\": {\"instructions\": \"s\", \"input\": \"u\"}}", "" },
    { "p.jsonl",
      "{\"url\": \"/v1/responses\", \"body\": {\"input\": [" SYSTEM ", {\"type\": \"message\", "
      "\"role\": \"user\", \"content\": [{\"type\": \"input_text\", \"text\": \"u\"}]}]}}",
      "" },
    { "p.jsonl",
      "{\"Messages\": [{\"Role\": \"System\", \"Content\": \"s\"}, {\"role\": \"user\", \"text\": "
      "\"u\"}]}",
      "" },
    { "p.jsonl", "{\"system\": \"s\", \"conversations\": [{\"from\": \"Human\", \"text\": \"u\"}]}",
      "" },
    { "p.jsonl", "{\"messages\": [" SYSTEM ", " USER "], \"tools\": [{\"type\": \"function\"}]}",
      "template does not use 'tools'" },
    { "p.csv",
      "messages\n\"[{\"\"role\"\": \"\"system\"\", \"\"content\"\": \"\"s\"\"}, {\"\"role\"\": "
      "\"\"user\"\", \"\"content\"\": \"\"u\"\"}]\"",
      "" },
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

static command run_entry(const char *entry)
{
    return run_scenario(FORMAT(TINY "prompts: [%s]\ngenerate: {max_tokens: 1}\n" AGAIN, entry), "");
}

START_TEST(a_key_names_the_field_or_the_column)
{
    write_file("p.jsonl",
               "{\"prompt\": \"x\", \"a\": {\"Ask\": \"hi\"}}\n{\"a\": {\"ask\": \"42\"}}\n{");
    write_file("p.csv", "prompt|Ask\nx|hi\ny|42\n");
    write_file("n.csv", "prompt\n42\n");
    ck_assert_str_eq(prompt_ids(run_entry("{file: p.jsonl, key: a.ask, limit: 1}")), "[[104,105]]");
    ck_assert_str_eq(prompt_ids(run_entry("{file: p.csv, key: ask}")), "[[104,105],[52,50]]");
    ck_assert_str_eq(prompt_ids(run_entry("{file: n.csv, key: prompt}")), "[[52,50]]");
    CONTAINS(run_entry("{file: p.jsonl, key: prompt}").err,
             "p.jsonl:2: prompt 1 has nothing in 'prompt'");
    CONTAINS(run_entry("{file: p.csv, key: asc}").err, "no column is called 'asc'");
    CONTAINS(run_entry("{text: a, key: b}").err, "'key' goes with 'file' only");
}
END_TEST

START_TEST(an_instruction_is_followed_by_its_input)
{
    ck_assert_str_eq(prompt_ids(run_file("p.csv", "Instruction,Input,Output\na,b,c\n")),
                     "[[97,10,10,98]]");
}
END_TEST

START_TEST(a_files_name_is_not_taken_for_a_prompt)
{
    write_file("p.txt", "hi");
    CONTAINS(run_entry("p.txt").err, "'p.txt' is a file");
    CONTAINS(run_entry("q.txt").out, "a file goes under 'file'");
    EXITS(run_entry("{text: p.txt}"), 0);
}
END_TEST

START_TEST(gzip_is_read_unless_it_has_no_end)
{
    write_file("s.yaml", TINY "prompts: {file: p.csv.gz}\ngenerate: {max_tokens: 1}\n" AGAIN);
    ck_assert_str_eq(prompt_ids(detcheck_after("printf 'text\\nhi\\n' | gzip >p.csv.gz",
                                               "run s.yaml --out out")),
                     "[[104,105]]");
    command c =
        detcheck_after("head -c 10000000 /dev/zero | gzip >z; cat z z z z z z z z >p.csv.gz",
                       "run s.yaml --out out");
    EXITS(c, 2);
    CONTAINS(c.err, "it expands to over 200 times its size");
}
END_TEST

START_TEST(a_trace_gives_its_lengths_and_shared_prefixes)
{
    write_file(
        "t.jsonl",
        "{\"timestamp\": 5, \"input_length\": 20, \"output_length\": 4, \"hash_ids\": [7, 1, 2]}\n"
        "{\"timestamp\": 9, \"input_length\": 17, \"output_length\": 3, \"hash_ids\": [7, 3]}\n");
    command c = run_entry("{file: t.jsonl, block_size: 8}");
    EXITS(c, 0);
    const json_t *a = item(item(c.result, "runs", 0), "requests", 0),
                 *b = item(item(c.result, "runs", 0), "requests", 1);
    ck_assert(count(a, "prompt_ids") == 20 && count(a, "output_ids") == 4);
    ck_assert(count(b, "prompt_ids") == 17 && count(b, "output_ids") == 3);
    for (int i = 0; i < 10; i++)
        ck_assert_int_eq(json_equal(item(a, "prompt_ids", i), item(b, "prompt_ids", i)), i < 8);
}
END_TEST

/* The prompt takes 20 steps, which stand for half a second. */
static const struct {
    const char *second, *third;
    int max_batch;
} arrivals[] = { { "00.0", "00.0", 4 }, { "00.2", "09.0", 3 }, { "00.6", "09.0", 2 } };

START_TEST(a_traces_requests_come_at_their_times)
{
    write_file("t.csv",
               FORMAT("TIMESTAMP,ContextTokens,GeneratedTokens\n2024-01-02 10:00:00,40,50\n"
                      "2024-01-02 10:00:%s,9,50\n2024-01-02T11:00:%s+01:00,9000,50\n",
                      arrivals[_i].second, arrivals[_i].third));
    command c =
        run_scenario(TINY "prompts: [Hi]\ngenerate: {max_tokens: 20, ignore_eos: true}\n"
                          "vary: {traffic: [none, {prompts: {file: t.csv}, concurrency: 3}]}\n",
                     "");
    EXITS(c, 0);
    ck_assert_int_eq(int_at(item(c.result, "runs", 1), "observed.max_batch"),
                     arrivals[_i].max_batch);
    CONTAINS(c.out, "cut to fit the model's context");
}
END_TEST

START_TEST(a_config_may_hold_what_python_writes)
{
    save_builtin("builtin:tiny-llama", "m", 1);
    write_file("m/config.json", FORMAT("{\"limit\": [0.0, Infinity, NaN],%s",
                                       strchr(read_file("m/config.json"), '{') + 1));
    EXITS(run_scenario("model: m\nprompts: [{ids: [1]}]\ngenerate: {max_tokens: 2}\n" AGAIN, ""),
          0);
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
    ADD(a_key_names_the_field_or_the_column);
    ADD(an_instruction_is_followed_by_its_input);
    ADD(a_files_name_is_not_taken_for_a_prompt);
    ADD(gzip_is_read_unless_it_has_no_end);
    ADD(a_trace_gives_its_lengths_and_shared_prefixes);
    ADD_TABLE(a_traces_requests_come_at_their_times, arrivals);
    ADD(a_config_may_hold_what_python_writes);
    ADD_TABLE(a_scenario_is_read_however_it_was_saved, spellings);
    ADD(paths_may_have_spaces_and_a_tilde);
}
