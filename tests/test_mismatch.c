/* `detcheck mismatch`, and the same statistics and limits under `reference:`. The statistics are
 * held to NumPy's in tests/full/test_mismatch.py. */
#include "base/file.h"
#include "tests/sandbox.h"

#include <math.h>
#include <unistd.h>
#include <zlib.h>

static command mismatch(const char *first, const char *second, const char *arguments)
{
    write_json_text("a.jsonl", first);
    if (second) write_json_text("b.jsonl", second);
    return detcheck(FORMAT("mismatch a.jsonl %s %s --out out", second ? "b.jsonl" : "", arguments));
}

#define BOTH "'rollout_logprobs': [-1, -2], 'trainer_logprobs': [-1.5, -1.75]"
#define PADDED "'logprobs': [-1, -2, 0, 0], 'trainer_logprobs': [-1.5, -1.75, 0, 0]"
#define EIGHT "[-1, -2, -3, -4, -5, -6, -7, -8]"
#define OURS "'logprobs': [-1, -2]"
#define THEIRS "'logprobs': [-1.5, -1.75]"

/* In each, the gaps that count are -0.5 and 0.25, after a prompt of `n_prompt` tokens. */
static const struct {
    const char *first, *second, *arguments;
    int n_prompt;
} spellings[] = {
    { "{" BOTH "}", NULL, "" },
    { "\xef\xbb\xbf\r\n{" BOTH "}\r\n \r\n", NULL, "" },
    { "[{" BOTH "}]", NULL, "" },
    { "[\r\n {\r\n  'logprobs': [\r\n   -1,\r\n   -2\r\n  ],\r\n"
      "  'trainer_logprobs': [\r\n   -1.5,\r\n   -1.75\r\n  ]\r\n }\r\n]",
      NULL, "" },
    { "{'Rollout_Log_Probs':[ -1e0 , -2.0 ],'OLD_LOG_PROBS':[-1.5,-175e-2], 'text': '[1] \\' [2]'}",
      NULL, "" },
    { "{" OURS ", 'trainer_logprobs': [-1.5, -1.75], 'reward': NaN}", NULL, "" },
    { "{'rollout_log_probs': [-1, -2], 'log_probs': [-1.5, -1.75]}", NULL, "" },
    { "{" BOTH ", 'log_probs': [-9, -9], 'prompt_ids': [7, 8, 9], 'output_ids': [1, 2]}", NULL, "",
      3 },
    { "{" BOTH ", 'tokens': [7, 8, 9, 1, 2], 'response_length': 2}", NULL, "", 3 },
    { "{" BOTH ", 'prompt_ids': [0, 0, 9], 'prompt_mask': [0, 0, 1], 'completion_ids': [1, 2]}",
      NULL, "", 1 },
    { "{" BOTH
      ", 'input_ids': [0, 8, 9, 1, 2], 'attention_mask': [0, 1, 1, 1, 1], 'responses': [1, 2]}",
      NULL, "", 2 },
    { "{'token_ids': [[7, 8, 1, 5, 2, 0]], 'token_loss_mask': [[0, 0, 1, 0, 1, 0]], "
      "'generation_logprobs': [[0, 0, -1, null, -2, NaN]], "
      "'prev_logprobs': [[0, -3, -1.5, -8, -1.75, -Infinity]], 'sample_loss_mask': [1.0]}\n"
      "{'generation_logprobs': [[-1]], 'prev_logprobs': [[-5]], 'sample_loss_mask': [0.0]}",
      NULL, "", 2 },
    { "{'tokens': [7, 8, 1, 2], 'prompt_ids': [7, 8], 'rollout_logprobs': [0, -1, -2], "
      "'trainer_logprobs': [-4, -1.5, -1.75]}",
      NULL, "", 2 },
    { "{'vllm': {'lp': [-1, -2, -3]}, 'fsdp': [-1.5, -1.75, 0], 'keep': [true, true, false]}", NULL,
      "--field rollout=vllm.lp --field trainer=fsdp --field mask=keep" },
    { "{" BOTH ", 'input_ids': [7], 'output_ids': [1, 2]}", NULL, "--field prompt_ids=input_ids",
      1 },
    { "{" OURS "}", "{" THEIRS "}", "" },
    { "{" BOTH ", 'id': 1}", "{" THEIRS ", 'id': '1', 'tokens': [7, 1, 2]}", "", 1 },
    { "{'logprobs': [-1, -2, -7], 'tokens': [7, 1, 2, 3], 'loss_mask': [1, 1, 0]}",
      "{'logprobs': [-1.5, -1.75, -1], 'tokens': [7, 1, 2, 3]}", "", 1 },
    { "{" OURS ", 'prompt_ids': [7], 'output_ids': [1, 2]}",
      "{'logprobs': [0, -1.5, -1.75, 0], 'token_ids': [7, 1, 2, 0], 'mask': [0, 1, 1, 0]}", "", 1 },
};

START_TEST(each_layout_gives_the_same_gaps)
{
    command c = mismatch(spellings[_i].first, spellings[_i].second, spellings[_i].arguments);
    EXITS(c, 1);
    ck_assert_int_eq(int_at(c.result, "mismatch.tokens"), 2);
    ck_assert_int_eq(int_at(c.result, "mismatch.sequences"), 1);
    ck_assert_double_eq(number_at(c.result, "mismatch.mean"), -0.125);
    ck_assert_double_eq(number_at(c.result, "mismatch.max_abs"), 0.5);
    ck_assert_int_eq(dc_json_int(item(c.result, "mismatch.worst", 0), "position"),
                     spellings[_i].n_prompt);
    ck_assert(dc_path_exists("out/worst.yaml") == (spellings[_i].n_prompt > 0));
}
END_TEST

static const struct {
    const char *first, *second, *arguments, *cause;
} refusals[] = {
    { "", NULL, "", "a.jsonl: it holds no rollouts" },
    { "Step 12\n{" BOTH "}", NULL, "", "a.jsonl:1: each line must be a JSON object" },
    { "{" BOTH "}\n{'rollout_logprobs': [-1, -2", NULL, "", "a.jsonl:2: each line must be" },
    { "{'lp': [-1], 'text': 'a'}", NULL, "", "Its fields are: lp, text" },
    { "{" OURS "}", NULL, "", "has only the rollout's logprobs" },
    { "{" BOTH "}\n{" OURS "}", NULL, "", "a.jsonl:2: the trainer's logprobs are in only one" },
    { "{" OURS ", 'trainer_logprobs': [-1]}", NULL, "",
      "'logprobs' has 2 values and 'trainer_logprobs' has 1" },
    { "{" BOTH ", 'output_ids': [1]}", NULL, "", "'output_ids' has 1 values" },
    { "{" BOTH ", 'input_ids': [7], 'output_ids': [1, 2]}", NULL, "",
      "--field prompt_ids=input_ids" },
    { "{" BOTH ", 'mask': [1, 1, 1]}", NULL, "", "'mask' has 3 values" },
    { "{" BOTH ", 'mask': [1, 1, 1], 'tokens': [1, 2, 3]}", NULL, "",
      "counts token 0, which has no logprob" },
    { "{" BOTH ", 'mask': [1, 0.5]}", NULL, "", "must hold only 0 and 1" },
    { "{" BOTH ", 'mask': [0, 0]}", NULL, "", "every token is masked" },
    { "{" BOTH ", 'mask': [1, 1], 'loss_mask': [1, 0]}", NULL, "", "both 'mask' and 'loss_mask'" },
    { "{" BOTH ", 'tokens': [1, 2, 3, 4], 'response_length': 3}", NULL, "",
      "'response_length' is 3" },
    { "{" BOTH ", 'output_ids': [1, 2.5]}", NULL, "", "value 1 of 'output_ids' is not a token id" },
    { "{" BOTH ", 'tokens': ['a', 'b']}", NULL, "", "'tokens' must be one list of numbers" },
    { "{'logprobs': [[-1], [-2]]}", NULL, "", "'logprobs' must be one list of numbers" },
    { "{" OURS ", 'trainer_logprobs': [-1, null]}", NULL, "", "trainer's logprob 1 is null" },
    { "{" OURS ", 'trainer_logprobs': [0.4, 0.1]}", NULL, "", "they are not logprobs" },
    { "{'logprobs': [0, 0], 'trainer_logprobs': [0, 0]}", NULL, "", "they are not logprobs" },
    { "{" PADDED "}", NULL, "--limit mean_abs=0.2", "2 of 4 tokens look like padding" },
    { "{'logprobs': [-100, -100, -1]}", "{'logprobs': [-100, -100, -2]}", "",
      "2 of 3 tokens look like" },
    { "{'logprobs': [-0.5, -1, -1]}", "{'logprobs': [-0.7, -1, -1]}", "",
      "2 of 3 tokens look like" },
    { "{'logprobs': [-0.5, -100, -100], 'mask': [0, 1, 1]}", "{'logprobs': [-0.7, -100, -100]}", "",
      "2 of 2 tokens look like" },
    { "{'logprobs': [0, 0, -0.5, 0], 'attention_mask': [1, 1, 1, 0]}",
      "{'logprobs': [0, 0, -0.7, 0]}", "--limit mean_abs=0.1", "2 of 3 tokens look like" },
    { "{" OURS "}", NULL, "a.jsonl", "'logprobs' would be compared with itself" },
    { "{" OURS "}", NULL, "--field rollout=logprobs --field trainer=logprobs", "with itself" },
    { "{" BOTH "}", NULL, "--field mask=keep", "no row has the field 'keep'" },
    { "{" BOTH "}", NULL, "--field masks=keep", "--field needs ROLE=NAME" },
    { "{" BOTH "}", NULL, "--limit kl=1", "there is no statistic 'kl'" },
    { "{" BOTH "}", NULL, "--limit k3=nan", "must be a number" },
    { "{" BOTH "}", NULL, "--limit mult_error=0.05", "mult_error is 1 when there is no gap" },
    { "{" BOTH "}", NULL, "--limit k3=1 --limit gen_kl_error=2", "k3 has two limits" },
    { "{" OURS "}", NULL, "--model builtin:tiny-llama", "--model needs the token ids" },
    { "{" OURS ", 'tokens': [1, 2, 999]}", NULL, "--model builtin:tiny-llama",
      "token 2 of row 1 is outside the model's vocabulary" },
    { "{'trainer_logprobs': [-1]}", "{'rollout_logprobs': [-1]}", "", "give the rollouts first" },
    { "{" OURS "}\n{" OURS "}", "{" OURS "}", "", "no ids or tokens to pair them by" },
    { "{" OURS ", 'id': 1}", "{" OURS ", 'id': 2}", "", "no rollout of a.jsonl has the id" },
    { "{" OURS ", 'id': 1}\n{" OURS ", 'id': 2}", "{" OURS ", 'id': 1}", "--limit k3=1",
      "no partner, by id, for 1 rollout of a.jsonl, the first in row 2" },
    { "{" OURS ", 'id': 1}\n{" OURS ", 'id': 1}", "{" OURS ", 'id': 1}", "",
      "several rollouts have the id '1'" },
    { "{" OURS ", 'id': 1, 'output_ids': [1, 2]}", "{" OURS ", 'id': 1, 'output_ids': [1, 3]}", "",
      "token 1 is 2 in one and 3 in the other" },
    { "{" OURS ", 'mask': [1, 1]}", "{" OURS ", 'mask': [1, 0]}", "",
      "one has 2 logprobs and the other 1" },
    { "{'logprobs': [-1, -2, -3], 'mask': [1, 1, 1]}",
      "{'logprobs': [-1, -2, -3], 'mask': [1, 0, 1]}", "", "their masks differ at token 1" },
};

START_TEST(bad_input_is_refused_with_its_cause)
{
    command c = mismatch(refusals[_i].first, refusals[_i].second, refusals[_i].arguments);
    EXITS(c, 2);
    CONTAINS(c.err, refusals[_i].cause);
}
END_TEST

/* What tells two rollouts apart. */
static const char *const keys[][3] = {
    { "'id': 'x'", "'id': 'y'", "id" },
    { "'id': 0, 'output_ids': [1]", "'id': 0, 'output_ids': [2]", "id" },
    { "'prompt_ids': [7], 'output_ids': [1]", "'prompt_ids': [7], 'output_ids': [2]", "tokens" },
    { "'prompt_ids': [7], 'output_ids': [1]", "'prompt_ids': [8], 'output_ids': [1]", "tokens" },
};

START_TEST(rollouts_in_another_order_are_paired)
{
    const char *x = FORMAT("{%s, 'logprobs': [-1]}\n", keys[_i][0]),
               *y = FORMAT("{%s, 'logprobs': [-2]}\n", keys[_i][1]);
    command c = mismatch(FORMAT("%s%s", x, y), FORMAT("%s%s", y, x), "");
    EXITS(c, 0);
    CONTAINS(c.out,
             "identical: the trainer's logprobs equal the rollout's (2 tokens of 2 rollouts)");
    CONTAINS(c.out, "trainer  'logprobs' of b.jsonl");
    ck_assert_str_eq(string_at(c.result, "mismatch.paired_by"), keys[_i][2]);
}
END_TEST

static const struct {
    const char *rows, *arguments;
    int status;
    const char *said;
} limits[] = {
    { "{" PADDED "}", "--limit mean_abs=0.2 --field mask=", 0, "4 tokens" },
    { "{" PADDED ", 'mask': [1, 1, 1, 1]}", "--limit mean_abs=0.2", 0, "4 tokens" },
    { "{" BOTH "}\n{'logprobs': " EIGHT ", 'trainer_logprobs': " EIGHT "}", "--limit mean_abs=0.1",
      0, "1 of the 2 rollouts have no gap at all" },
    { "{" BOTH "}", "--limit max_abs=0.5", 0, "within the limits" },
    { "{" BOTH "}", "--limit max_abs=0.49 --limit k3=1", 1,
      "max_abs is 0.5, beyond its limit of 0.49" },
    { "{" BOTH "}", "--limit mean=0.1", 1, "mean is -0.125, beyond its limit of 0.1" },
    { "{" BOTH "}", "--limit ess=0.8 --limit rollout_corr/kl=0.2", 0, "every limit holds" },
    { "{" BOTH "}", "--limit ess=0.9", 1, "below its limit of 0.9" },
    { "{'logprobs': [-1], 'trainer_logprobs': [-1.5]}", "--limit pearson=0", 1, "below its limit" },
    { "{'logprobs': [-1], 'trainer_logprobs': [-1.0000000001]}", "", 1, "differ" },
    { "{" OURS ", 'trainer_logprobs': [-1, NaN]}", "--limit k3=1", 1, "some are not finite" },
    { "{" OURS ", 'trainer_logprobs': [-1, -9999]}", "--limit k3=1", 1, "some are not finite" },
    { "{'logprobs': [NaN], 'trainer_logprobs': [NaN]}", "", 1, "some are not finite" },
    { "{'logprobs': [-900, -1], 'trainer_logprobs': [-1, -1]}", "--limit k3=1e30", 1, "k3 is inf" },
};

START_TEST(limits_define_a_pass)
{
    command c = mismatch(limits[_i].rows, NULL, limits[_i].arguments);
    EXITS(c, limits[_i].status);
    CONTAINS(c.out, limits[_i].said);
    ck_assert_str_eq(string_at(c.result, "verdict"), "diverged");
}
END_TEST

START_TEST(huge_input_is_refused_before_it_is_read)
{
    write_file("huge.jsonl", "");
    ck_assert_int_eq(truncate("huge.jsonl", 5LL << 30), 0);
    CONTAINS(detcheck("mismatch huge.jsonl").err, "larger than the limit of 4096 MiB");

    char *spaces = memset(kept(dc_alloc(1 << 20, 1)), ' ', 1 << 20);
    spaces[0] = '\n';
    gzFile bomb = gzopen("bomb.jsonl.gz", "wb1R");
    for (int i = 0; i < 70; i++)
        gzwrite(bomb, spaces, 1 << 20);
    gzclose(bomb);
    CONTAINS(detcheck("mismatch bomb.jsonl.gz").err, "expands to over 200 times its size");
}
END_TEST

#define SAMPLED \
    TINY "prompts: [What is deep learning?, Hi, Hi]\ngenerate: {max_tokens: 24, temperature: 1}\n"

/* The engine's own rollouts, with a bias on each logprob and a spike in the last, which come in
 * reverse order. */
static void save_rollouts(double bias, double spike)
{
    command c =
        run_scenario(TINY "prompts: [What is deep learning?, {text: Hi, generate: {seed: 1}}, Hi]\n"
                          "generate: {max_tokens: 24, temperature: 1}\nvary: {repeats: 2}\n",
                     "");
    EXITS(c, 0);
    const char *lines = "";
    for (int i = 0; i < 3; i++) {
        json_t *request = item(item(c.result, "runs", 0), "requests", i),
               *logprobs = field_at(request, "logprobs"), *value;
        size_t j;
        json_array_foreach (logprobs, j, value)
            json_array_set_new(
                logprobs, j,
                json_real(json_number_value(value) + bias + (i == 2 && j == 9) * spike));
        json_t *row = kept_json(json_pack("{si sO sO sO}", "id", i, "prompt_ids",
                                          field_at(request, "prompt_ids"), "output_ids",
                                          field_at(request, "output_ids"), "logprobs", logprobs));
        lines = FORMAT("%s\n%s", kept(json_dumps(row, 0)), lines);
    }
    write_file("r.jsonl", lines);
}

static const char *const next_steps[][2] = {
    { "", "next        add --dtype" },
    { "", "that is a guess at your dtype" },
    { "--dtype bf16", "next        run worst.yaml" },
    { "--dtype fp32", "more than rounding. To see which side is off, add --model" },
};

START_TEST(noise_is_rounding_only_in_the_dtype_that_the_user_has)
{
    command c = detcheck(FORMAT("mismatch '%s' --field rollout=processed_logprobs --out out %s",
                                in_project("docs/rollouts.jsonl"), next_steps[_i][0]));
    EXITS(c, 1);
    CONTAINS(c.out, next_steps[_i][1]);
    ck_assert(bool_at(c.result, "mismatch.noise.assumed") == !*next_steps[_i][0]);
}
END_TEST

START_TEST(the_engine_scores_rollouts_and_its_scenario_finds_a_tensor)
{
    save_rollouts(0, 0);
    command c = detcheck("mismatch r.jsonl --model builtin:tiny-llama --out out");
    EXITS(c, 0);
    ck_assert_int_eq(int_at(c.result, "mismatch.tokens"), 72);
    c = detcheck("mismatch r.jsonl --model builtin:tiny-llama --dtype fp32 --out out");
    EXITS(c, 1);
    CONTAINS(c.out, "noise of the size that bf16 gives, which is too much for this dtype");

    save_rollouts(0, -24.7);
    c = detcheck("mismatch r.jsonl --model builtin:tiny-llama --out out");
    EXITS(c, 1);
    CONTAINS(c.out, "it looks like 1 spike");
    CONTAINS(c.out, "more than rounding, so test your own code");
    ck_assert(!dc_json_at(c.result, "mismatch.stray")); /* the model is one of the sides */
    CONTAINS(c.out, "output token 9 of row 1 (id 2)");
    CONTAINS(read_file("out/report.html"), "<pre><span class=\"faint\">Hi");
    c = detcheck("run out/worst.yaml --set diagnose=false --out out");
    EXITS(c, 1);
    ck_assert_int_eq(int_at(item(c.result, "prompts", 0), "tokens"), 2 + 9);
    CONTAINS(string_at(item(c.result, "findings", 0), "tensor"), "layers.");
}
END_TEST

static const struct {
    double bias, spike;
    const char *limits, *compare;
    int status;
    const char *said;
} references[] = {
    { 0, 0, "", "", 0, "identical" },
    { -0.35, 0, "", "compare: {tolerance: 0.4}", 0, "a constant bias of +0.35" },
    { -0.35, 0, "mean: 0.01", "compare: {tolerance: 0.4}", 1, "mean is 0.35, beyond its limit" },
    { -0.35, 0, "mean: 0.4", "", 0, "every limit holds" },
    { -0.35, 0, "mean: 0.4", "compare: {tolerance: 0.3}", 1, "differs from the reference" },
    { 0, -24.7, "", "", 1, "output token 9 of prompt 2" },
    { 0, -24.7, "k3: 1", "", 1, "it looks like 1 spike" },
    { 0, 0, "k3: 1", "compare: tokens", 2, "limits are on logprobs" },
    { 0, 0, "k4: 1", "", 2, "there is no statistic 'k4'" },
};

START_TEST(a_reference_has_the_same_statistics_and_limits)
{
    save_rollouts(references[_i].bias, references[_i].spike);
    command c = run_scenario(FORMAT(SAMPLED "reference: {path: r.jsonl, limits: {%s}}\n%s\n",
                                    references[_i].limits, references[_i].compare),
                             "");
    EXITS(c, references[_i].status);
    CONTAINS(c.status == 2 ? c.err : c.out, references[_i].said);
    if (c.status == 2) return;
    ck_assert_int_eq(int_at(c.result, "mismatch.tokens"), 72);
    ck_assert_double_eq_tol(number_at(c.result, "mismatch.mean"),
                            -references[_i].bias - references[_i].spike / 72, 1e-6);
}
END_TEST

/* A command cannot be made to follow the reference, so nothing is known past a token that differs.
 */
START_TEST(limits_do_not_excuse_other_tokens)
{
    write_json_text("r.jsonl", "{'output_ids': [1, 2, 3], 'logprobs': [-1, -2, -3]}\n");
    write_json_text(
        "own.jsonl",
        FORMAT("{'id': 0, 'output_ids': [1, 2, %d], 'logprobs': [-1, -2.1, -3]}\n", 3 + _i));
    command c =
        run_scenario("command: [sh, -c, 'cp own.jsonl $0', '${out}', '${in}']\nprompts: [Hi]\n"
                     "reference: {path: r.jsonl, limits: {max_abs: 0.2}}\n",
                     "");
    EXITS(c, _i);
    ck_assert_int_eq(int_at(c.result, "mismatch.tokens"), 3 - _i);
}
END_TEST

START_TEST(a_gap_in_the_rollouts_that_are_padded_is_named)
{
    static const char *const masks[] = { "'prompt_mask': [%d, 1]",
                                         "'attention_mask': [%d, 1, 1, 1, 1, 1, 1, 1, 1, 1]" };
    const char *rows = "";
    for (int i = 0; i < 4; i++)
        rows = FORMAT("%s{'logprobs': " EIGHT ", 'trainer_logprobs': %s, %s}\n", rows,
                      i ? "[-3, -1.1, -5, -2, -7, -4, -9, -6]"
                        : "[-1.1, -2, -3, -4, -5, -6, -7, -7.9]",
                      FORMAT(masks[_i], !i));
    command c = mismatch(rows, NULL, "");
    EXITS(c, 1);
    CONTAINS(c.out, "it looks like a mistake with left padding");
    CONTAINS(c.out, "in the 3 rollouts that are padded on the left");
}
END_TEST

START_TEST(the_report_has_its_charts_and_text_stays_text)
{
    command c = mismatch("{" BOTH ", 'id': '<i>\\u001b', 'pieces': ['<b>', ' & on']}", NULL, "");
    EXITS(c, 1);
    const json_t *charts = field_at(c.result, "mismatch.charts");
    ck_assert_int_eq(json_integer_value(json_array_get(
                         item(charts, "scatter", (int)(50 * exp(-1.5))), (int)(50 * exp(-1)))),
                     1);
    ck_assert_double_eq(json_number_value(item(charts, "by_position.mean_abs", 1)), 0.25);
    ck_assert_int_eq(json_integer_value(item(charts, "histogram", 32 - 23)), 1); /* 0.32 to 0.56 */
    ck_assert_int_eq(json_integer_value(item(charts, "histogram", 32 + 22)), 1);
    const char *page = read_file("out/report.html");
    CONTAINS(page, "<title>0.36 and 0.22: 1</title>");
    CONTAINS(page, "<title>from token 1: 0.25, of 1 tokens</title>");
    CONTAINS(page, "<title>from -0.32 outward: 1</title>");
    CONTAINS(page, "<mark>&#60;b&#62;</mark><span class=\"faint\"> &#38; on</span>");
    ck_assert(!strstr(page, "<i>") && !strchr(page, '\033') && !strchr(c.out, '\033'));
    write_file("saved.json", read_file("out/result.json"));
    EXITS(detcheck("report saved.json --out again"), 1);
    ck_assert(dc_streq(read_file("again/report.html"), page));
}
END_TEST

void mismatch_suite(TCase *tests)
{
    ADD_TABLE(each_layout_gives_the_same_gaps, spellings);
    ADD_TABLE(bad_input_is_refused_with_its_cause, refusals);
    ADD_TABLE(rollouts_in_another_order_are_paired, keys);
    ADD_TABLE(limits_define_a_pass, limits);
    ADD(huge_input_is_refused_before_it_is_read);
    ADD_TABLE(noise_is_rounding_only_in_the_dtype_that_the_user_has, next_steps);
    ADD(the_engine_scores_rollouts_and_its_scenario_finds_a_tensor);
    ADD_TABLE(a_reference_has_the_same_statistics_and_limits, references);
    ADD_LOOP(limits_do_not_excuse_other_tokens, 2);
    ADD_LOOP(a_gap_in_the_rollouts_that_are_padded_is_named, 2);
    ADD(the_report_has_its_charts_and_text_stays_text);
}
