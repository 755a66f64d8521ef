/* The rules of a verdict, for servers: all of a reply is compared, and evidence is the request's
 * own. */
#include "harness/target/answer.h"
#include "tests/mock.h"

#define CHAT "prompts: [{messages: [{role: user, content: Hi}]}]\ngenerate: {max_tokens: 4}\n"
#define TEXT "prompts: [Hello there]\ngenerate: {max_tokens: 4}\n"
#define BATCH "vary: {batch: [1, 4]}\n"
#define WARM "vary: {history: [cold, warm]}\n"

static const struct {
    const char *api, *flags, *rest;
    int status;
    const char *message;
} cases[] = {
    { "openai", SLOW ", --tamper, text", CHAT BATCH, 1, "\"\" becomes \"!\"" },
    { "openai", SLOW ", --tamper, reasoning", CHAT BATCH, 1,
      "reasoning_content: Let me think. becomes Add them." },
    { "openai", SLOW ", --tamper, tool", CHAT BATCH, 1,
      "with 4 requests at once, 1 of 1 answer changed\n" },
    { "openai", SLOW ", --tamper, runner-up", CHAT BATCH, 1,
      "output token 1 leads by 0.25 against 1.25" },
    { "openai", SLOW ", --tamper, other-runner-up", CHAT BATCH, 1, "the best tokens: " },
    { "openai", SLOW ", --tamper, finish", CHAT BATCH, 1, "'length' becomes 'content_filter'" },
    { "openai", SLOW ", --tamper, null", CHAT BATCH, 1, " against none" },
    { "openai", SLOW ", --tamper, floor", CHAT BATCH, 1, " against none" },
    { "openai", SLOW ", --tamper, no-logprobs", CHAT BATCH, 1, "though not the text" },
    { "openai", SLOW ", --tamper, extra", CHAT BATCH, 2,
      "contradicts itself: it has 19 logprobs for 16 tokens" },
    { "openai", "--tamper, steady-tool", CHAT "vary: {repeats: 2}\n", 0, "agree exactly" },
    { "openai", "--tamper, only-reasoning", CHAT "vary: {repeats: 2}\n", 0, "(4 tokens)" },
    { "openai", "--tamper, nul", CHAT "vary: {repeats: 2}\n", 0, "(4 tokens)" },
    { "openai", "--tamper, error", CHAT "vary: {repeats: 2}\n", 2,
      "answered 200, but with an error" },
    { "openai", "--misbehave, replay", CHAT "vary: {repeats: 3}\n", 2,
      "a cache in front of the model replays it" },
    { "openai", "--misbehave, one-id", CHAT "vary: {repeats: 3}\n", 0, "agree exactly" },
    { "openai", "--slots, 1, --latency, 0.15, --seconds, 0.03", TEXT BATCH, 2, "one at a time" },
    { "openai", "--slots, 1, --slow-starts, 3, --token-seconds, 0.005", TEXT BATCH, 2,
      "one at a time" },
    { "openai", SLOW ", --misbehave, turn-away", TEXT BATCH, 2,
      "none of the prompts was seen beside another" },
    { "openai", "--slots, 1, --token-seconds, 0.005",
      TEXT "vary: {batch: [1, 4], repeats: 2}\noptional: [batch]\n", 0, "not tested: batch" },
    { "openai", "", "prompts: [Bye]\nvary: {restarts: 2}\n", 2, "every output is empty" },
    { "vllm", "--position-drifts-from, 37",
      "prompts: [{random: {length: 9, vocab: 99}}, {random: {length: 30, vocab: 99}}]\n"
      "generate: {max_tokens: 30}\nvary: {decode_vs_prefill: true}\n",
      1, "all 2 prompts that differ first do so at position 37" },
    { "vllm", "", TEXT "vary: {repeats: 2}\n", 0, "not tested: the server's prefix cache" },
    { "vllm", "", TEXT WARM, 0, "11 tokens from the cache" },
    { "vllm", "--no-cache-prompt", TEXT WARM, 2, "no token came from the cache" },
    { "openai", "", TEXT WARM, 2, "does not say whether a prompt came from its cache" },
    { "llama.cpp", "--cache-drifts, --no-cache-prompt", TEXT WARM "optional: [history]\n", 0,
      "not tested: the prefix cache" },
    { "vllm", "",
      "prompts: [Hi]\ngenerate: {temperature: 0.7, max_tokens: 4}\nvary: {repeats: 2}\n", 0,
      "agree exactly" },
    { "sglang", "--cache-drifts, --deterministic", TEXT WARM, 1,
      "diverged: although --enable-deterministic-inference is on, when a prompt was seen before" },
    { "vllm", "--cache-drifts", "  env: {VLLM_BATCH_INVARIANT: 1}\n" TEXT WARM, 1,
      "diverged: although VLLM_BATCH_INVARIANT=1 is on" },
};

START_TEST(each_kind_of_reply_gets_its_verdict)
{
    command c = run_scenario(mock_server(cases[_i].api, cases[_i].flags, cases[_i].rest), "");
    EXITS(c, cases[_i].status);
    CONTAINS(c.status == 2 ? c.err : c.out, cases[_i].message);
}
END_TEST

/* Those keep a request from the cache. */
START_TEST(only_a_scoring_request_asks_for_prompt_logprobs)
{
    EXITS(run_scenario(mock_server("vllm", "--log, log",
                                   TEXT "vary: {decode_vs_prefill: true, history: [cold, warm]}\n"),
                       ""),
          0);
    json_t *lines;
    OK(dc_jsonl_load(&lines, "log", &err));
    kept_json(lines);
    int n_scoring = 0;
    for (size_t i = 0; i < json_array_size(lines); i++) {
        const json_t *body = field_at(json_array_get(lines, i), "body");
        ck_assert(has_field(body, "prompt_logprobs") == json_is_array(field_at(body, "prompt")));
        n_scoring += has_field(body, "prompt_logprobs");
    }
    ck_assert_int_eq(n_scoring, 1);
}
END_TEST

START_TEST(a_variation_that_did_not_take_place_does_not_hide_a_divergence)
{
    command c =
        run_scenario(mock_server("vllm", "--slots, 1, --token-seconds, 0.005, --cache-drifts",
                                 TEXT "vary: {batch: [1, 2], history: [cold, warm]}\n"),
                     "");
    EXITS(c, 1);
    ck_assert_str_eq(string_at(item(c.result, "runs", 1), "status"), "inconclusive");
    CONTAINS(c.out, "batch=2: the varied setting had no visible effect");
}
END_TEST

START_TEST(a_golden_shows_the_old_text_and_the_new_and_the_history_the_other_weights)
{
    const char *scenario = mock_server("llama.cpp", "--drift, 0.5, --weights, '${w}'",
                                       TEXT "golden: g.json\nvars: {w: q8}\n");
    command old = run_scenario(scenario, "--update-golden"),
            c = run_scenario(scenario, "--set vars.w=q4");
    EXITS(c, 1);
    const char *was = string_at(item(item(old.result, "runs", 0), "requests", 0), "text"),
               *now = string_at(item(item(c.result, "runs", 0), "requests", 0), "text");
    ck_assert_str_ne(was, now);
    CONTAINS(c.out, "since the golden was written 1 of 1 answer changed");
    CONTAINS(c.out, FORMAT("was      prompt 0: \"%s\"\nnow      prompt 0: \"%s\"", was, now));
    CONTAINS(c.out, "environment.served.model_path was q8 and is now q4");
    CONTAINS(read_file("out/report.html"), FORMAT("%.2s</span><mark>%c</mark>", was, was[2]));
    CONTAINS(read_file("out/report.html"), FORMAT("%.2s</span><mark>%c</mark>", now, now[2]));
    CONTAINS(read_file("out/index.html"), "<dt>model</dt><dd>changed on");
    CONTAINS(read_file("out/summary.md"), "## detcheck s: failed");
}
END_TEST

static const char *const hiding_places[][2] = {
    { "--api-key, sk-0123456789", "  key_env: TEST_KEY\n" },
    { "--api-key, '${key}'", "  key_env: TEST_KEY\n" },
    { "--hf-token=sk-0123456789", "" },
    { "", "  env: {my_api_key: sk-0123456789}\n" },
    { "", "  env: {PROXY: 'http://me:sk-0123456789@127.0.0.1:1'}\n" },
    { "", "  body: {api_key: sk-0123456789}\n" },
    { "--flash-attn, '${password}'", "vars: {password: sk-0123456789}\n" },
};

START_TEST(a_secret_reaches_no_file_wherever_the_scenario_holds_it)
{
    setenv("TEST_KEY", "sk-0123456789", 1);
    command c = diagnose_scenario(
        mock_server(
            "llama.cpp", FORMAT("--cache-drifts, %s", hiding_places[_i][0]),
            FORMAT("%sprompts: [H]\ngenerate: {max_tokens: 1}\n" WARM, hiding_places[_i][1])),
        "");
    EXITS(c, 1);
    ck_assert(bool_at(item(c.result, "findings", 0), "repro.verified"));
    assert_nowhere("0123456789");
}
END_TEST

void replies_suite(TCase *tests)
{
    ADD_TABLE(each_kind_of_reply_gets_its_verdict, cases);
    ADD(only_a_scoring_request_asks_for_prompt_logprobs);
    ADD(a_variation_that_did_not_take_place_does_not_hide_a_divergence);
    ADD(a_golden_shows_the_old_text_and_the_new_and_the_history_the_other_weights);
    ADD_TABLE(a_secret_reaches_no_file_wherever_the_scenario_holds_it, hiding_places);
}
