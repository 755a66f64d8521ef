/* Outputs that differ, or show nothing, in ways that could pass for "identical". */
#include "base/safetensors.h"
#include "harness/compare/outputs.h"
#include "tests/sandbox.h"

/* A command whose baseline answers `first`, and whose second run answers `second`. */
static command answered(const char *first, const char *second, const char *rest)
{
    write_file("answers", first);
    write_file("next", second);
    write_file("engine.sh", "file=answers; grep -q 'max_tokens.:9' $1 && file=next\n"
                            "yes \"$(cat $file)\" | head -n $(wc -l <$1) >$2\n");
    return run_scenario(
        FORMAT(
            "command: [sh, engine.sh, '${in}', '${out}']\nvary: {generate.max_tokens: [2, 9]}\n%s",
            rest),
        "--set diagnose=false");
}

static const struct {
    const char *first, *second;
    int status;
} answers[] = {
    { "{\"text\": \"ab\", \"output_ids\": []}", "{\"text\": \"xyz\", \"output_ids\": []}", 1 },
    { "{\"text\": \"ab\", \"pieces\": []}", "{\"text\": \"xyz\", \"pieces\": []}", 1 },
    { "{\"output_ids\": [1, 2]}", "{\"output_ids\": [1, 2, 3]}", 0 },
    { "{\"output_ids\": [1, 2]}", "{\"output_ids\": [1]}", 1 },
    { "{\"text\": \"ab\"}", "{\"text\": \"a\"}", 1 },
    { "{\"output_ids\": [1], \"finish\": \"eos\"}", "{\"output_ids\": [1, 2, 3]}", 1 },
    { "{\"output_ids\": [1, 2]}", "{\"output_ids\": [1, 2, 3], \"finish\": \"abort\"}", 2 },
    { "{\"output_ids\": [1, 2], \"logprobs\": [-1, -2]}",
      "{\"output_ids\": [1, 2, 3], \"logprobs\": [-1, -3, -1]}", 1 },
};

START_TEST(a_shorter_output_agrees_only_if_it_was_told_to_stop)
{
    command c = answered(answers[_i].first, answers[_i].second, "prompts: [a]\n");
    EXITS(c, answers[_i].status);
}
END_TEST

START_TEST(two_empty_outputs_are_no_comparison)
{
    command c = answered("{\"text\": \"\"}\n{\"text\": \"ab\"}",
                         "{\"text\": \"\"}\n{\"text\": \"abc\"}", "prompts: [a, b]\n");
    EXITS(c, 0);
    ck_assert_int_eq(int_at(c.result, "comparisons"), 1);
    CONTAINS(c.out, "1 of the 2 outputs are empty");
}
END_TEST

static bool differ(dc_compare compare, const json_t *first, const json_t *second)
{
    dc_output a = dc_output_read(first), b = dc_output_read(second);
    bool do_differ = dc_outputs_differ(&(dc_rule){ compare }, &a, &b);
    dc_output_release(&a);
    dc_output_release(&b);
    return do_differ;
}

START_TEST(no_tolerance_excuses_a_nan)
{
    json_t *number = kept_json(json_pack("{s[i] s[f]}", "output_ids", 1, "logprobs", -1.0)),
           *nan = kept_json(json_pack("{s[i] s[s]}", "output_ids", 1, "logprobs", "nan"));
    ck_assert(differ((dc_compare){ DC_ON_LOGPROBS, 1000 }, number, nan));
}
END_TEST

START_TEST(logits_can_differ_where_tokens_and_logprobs_agree)
{
    static const char layout[] = "{s[i] s[f] ss}";
    json_t *was = kept_json(
               json_pack(layout, "output_ids", 1, "logprobs", -1.0, "logits_sha256", "1")),
           *is = kept_json(
               json_pack(layout, "output_ids", 1, "logprobs", -1.0, "logits_sha256", "2"));
    ck_assert(differ((dc_compare){ DC_ON_LOGITS }, was, is));
    ck_assert(!differ((dc_compare){ DC_ON_LOGITS }, was, was));
    ck_assert(!differ((dc_compare){ DC_ON_LOGPROBS, .is_given = true }, was, is));
}
END_TEST

START_TEST(traces_that_show_no_output_are_held_to_their_tensors_at_any_level)
{
    json_t *was = kept_json(json_pack("{s[] ss}", "output_ids", "tensors_sha256", "1")),
           *is = kept_json(json_pack("{s[] ss}", "output_ids", "tensors_sha256", "2"));
    dc_compare tokens = { DC_ON_TOKENS, .is_given = true };
    ck_assert(differ(tokens, was, is));
    ck_assert(!differ(tokens, was, was));
}
END_TEST

START_TEST(an_error_in_any_shard_is_one_of_the_merged_check)
{
    write_file("s.yaml", SHORT "vary: {prefill_chunk: [whole, 2, 500]}\n");
    EXITS(detcheck("run s.yaml --shard 1/2 --out parts/1"), 0);
    EXITS(detcheck("run s.yaml --shard 2/2 --out parts/2"), 2);
    EXITS(detcheck("report parts --out out"), 2);
}
END_TEST

START_TEST(a_reference_is_not_compared_with_its_own_tokens)
{
    write_file("r.jsonl",
               "{\"output_ids\": [1, 2, 3, 4], \"logprobs\": [null, null, null, null]}\n");
    EXITS(run_scenario(SHORT "reference: r.jsonl\n", ""), 1);
}
END_TEST

/* Two tokens, of which `second` is generated, and one tap of integers. */
static void save_trace(const char *path, int second, int value)
{
    int tokens[] = { 1, second }, values[] = { 0, value };
    dc_stored_tensor tensors[] = { { "tokens", "I32", 1, { 2 }, tokens, sizeof tokens },
                                   { "checksum", "I32", 2, { 2, 1 }, values, sizeof values } };
    dc_text file = { 0 };
    dc_safetensors_encode(
        &file, tensors, 2,
        kept_json(json_pack("{ss ss}", "detcheck_trace", "1", "prompt_tokens", "1")));
    OK(dc_file_write(path, kept(file.bytes), file.size, &err));
}

START_TEST(a_trace_that_diverged_is_found_on_either_side)
{
    save_trace("a/0.safetensors", 2, 0);
    save_trace("a/1.safetensors", 3, 0);
    save_trace("b/0.safetensors", 2, 0);
    save_trace("b/1.safetensors", 2, 0);
    command c = detcheck(_i ? "diff a b --out out" : "diff b a --out out");
    EXITS(c, 1);
}
END_TEST

START_TEST(large_integers_are_compared_exactly)
{
    save_trace("a.safetensors", 2, 1 << 30);
    save_trace("b.safetensors", 2, (1 << 30) + 1);
    command c = detcheck("diff a.safetensors b.safetensors --out out");
    EXITS(c, 1);
    CONTAINS(c.out, "checksum");
}
END_TEST

START_TEST(a_golden_of_traces_without_logits_holds_their_tensors)
{
    static const char yaml[] =
        "command: [sh, -c, 'mkdir $1; for i in $(seq $(wc -l <$0)); do cp traces/* "
        "$1/$i.safetensors; done', '${in}', '${out}']\nprompts: [a]\ngolden: g.json\n";
    save_trace("traces/0.safetensors", 2, 7);
    EXITS(run_scenario(yaml, "--update-golden"), 0);
    EXITS(run_scenario(yaml, ""), 0);
    save_trace("traces/0.safetensors", 2, 8);
    EXITS(run_scenario(yaml, ""), 1);
}
END_TEST

START_TEST(a_shard_of_another_night_or_a_damaged_one_is_refused)
{
    write_file("s.yaml", SHORT "vary: {batch: [1, 2, 3]}\n");
    EXITS(detcheck_after("export DETCHECK_COMMIT=new", "run s.yaml --shard 1/2 --out parts/1"), 0);
    EXITS(detcheck_after("export DETCHECK_COMMIT=old", "run s.yaml --shard 2/2 --out parts/2"), 0);
    CONTAINS(detcheck("report parts --out out").err, "shard 2/2 comes from another commit");
    edit_json("parts/1/result.json", _i ? "errors" : "expect", NULL);
    CONTAINS(detcheck("report parts --out out").err, "the result of shard 1/2 is damaged");
}
END_TEST

START_TEST(an_index_does_not_keep_the_pass_of_a_scenario_that_cannot_start)
{
    write_file("a.yaml", SHORT AGAIN);
    write_file("b.yaml", TINY "prompts: {file: absent.txt}\n" AGAIN);
    EXITS(detcheck("run a.yaml b.yaml --out out"), 2);
    ck_assert_int_eq(int_at(item(read_json("out/history.json"), "scenarios.b", 0), "exit_status"),
                     2);
}
END_TEST

void false_pass_suite(TCase *tests)
{
    ADD_TABLE(a_shorter_output_agrees_only_if_it_was_told_to_stop, answers);
    ADD(two_empty_outputs_are_no_comparison);
    ADD(no_tolerance_excuses_a_nan);
    ADD(logits_can_differ_where_tokens_and_logprobs_agree);
    ADD(traces_that_show_no_output_are_held_to_their_tensors_at_any_level);
    ADD(an_error_in_any_shard_is_one_of_the_merged_check);
    ADD(a_reference_is_not_compared_with_its_own_tokens);
    ADD_LOOP(a_trace_that_diverged_is_found_on_either_side, 2);
    ADD(large_integers_are_compared_exactly);
    ADD(a_golden_of_traces_without_logits_holds_their_tensors);
    ADD_LOOP(a_shard_of_another_night_or_a_damaged_one_is_refused, 2);
    ADD(an_index_does_not_keep_the_pass_of_a_scenario_that_cannot_start);
}
