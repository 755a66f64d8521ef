/* The rules of a verdict, for servers: all of a reply is compared, and evidence is the request's
 * own. */
#include "harness/target/answer.h"
#include "harness/target/gateway.h"
#include "tests/mock.h"

#define CHAT "prompts: [{messages: [{role: user, content: Hi}]}]\ngenerate: {max_tokens: 4}\n"
#define TEXT "prompts: [Hello there]\ngenerate: {max_tokens: 4}\n"
#define BATCH "vary: {batch: [1, 4]}\n"
#define SERIAL "--slots, 1, --token-seconds, 0.005"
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
    { "openai", SLOW ", --tamper, first-token", CHAT BATCH "compare: {tolerance: 0.1}\n", 1,
      "1 of 1 answer changed" },
    { "openai", "--tamper, first-token", CHAT "vary: {repeats: 2}\n", 0,
      "logprobs for only a part of the tokens" },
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
    { "openai", SERIAL, TEXT "vary: {batch: [1, 4], repeats: 2}\noptional: [batch]\n", 0,
      "not tested: batch" },
    { "openai", SERIAL, TEXT "vary: {traffic: [{concurrency: 2}, none]}\n", 2, "one at a time" },
    { "openai", SERIAL, TEXT "vary: {batch: [2], repeats: 2}\n", 0, "not tested: batch" },
    { "openai", "", "prompts: [Bye]\nvary: {restarts: 2}\n", 2, "every output is empty" },
    { "vllm", "--position-drifts-from, 37",
      "prompts: [{random: {length: 9, vocab: 99}}, {random: {length: 30, vocab: 99}}]\n"
      "generate: {max_tokens: 30}\nvary: {decode_vs_prefill: true}\n",
      1, "all 2 prompts that differ first do so at position 37" },
    { "vllm", "", TEXT "vary: {repeats: 2}\n", 0, "not tested: the server's prefix cache" },
    { "vllm", "", TEXT WARM, 0, "11 tokens from the cache" },
    { "vllm", "--no-cache-prompt", TEXT WARM, 2, "no token came from the cache" },
    { "vllm", "--no-cache-prompt", TEXT "vary: {history: [warm, cold]}\n", 2,
      "no token came from the cache" },
    { "llama.cpp", "--no-cache-prompt", TEXT "vary: {history: [warm], repeats: 2}\n", 0,
      "not tested: the prefix cache" },
    { "llama.cpp", "--cache-full, --cache-drifts", TEXT WARM, 2,
      "the cold run took as many tokens from the cache" },
    { "llama.cpp", "--cache-full",
      "prompts: [{ids: [1, 2, 3]}]\ngenerate: {max_tokens: 4}\nvary: {decode_vs_prefill: true}\n",
      2, "were not prefilled again" },
    { "ollama", "--keeps-slot, --length-drifts-from, 13", TEXT "vary: {decode_vs_prefill: true}\n",
      1, "when its own output is scored as a prompt" },
    { "openai", "", TEXT WARM, 2, "does not say whether a prompt came from its cache" },
    { "llama.cpp", "--cache-drifts, --no-cache-prompt", TEXT WARM "optional: [history]\n", 0,
      "not tested: the prefix cache" },
    { "vllm", "",
      "prompts: [Hi]\ngenerate: {temperature: 0.7, max_tokens: 4}\nvary: {repeats: 2}\n", 0,
      "sampling, since no token was seen to be other than the likeliest" },
    { "openai", "", CHAT "each: {generate.temperature: [1]}\nvary: {generate.seed: [1, 2]}\n", 0,
      "sampling, since no token" },
    { "openai", "", CHAT "vary: {generate.temperature: [0, 1]}\n", 0, "sampling, since no token" },
    { "openai", "--tamper, drawn", CHAT "vary: {generate.temperature: [0, 1]}\n", 0,
      "not tested: the server's prefix cache, which detcheck kept cold\n" },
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
    command c = run_scenario(mock_server("vllm", SERIAL ", --cache-drifts",
                                         TEXT "vary: {batch: [1, 2], history: [cold, warm]}\n"),
                             "");
    EXITS(c, 1);
    ck_assert_str_eq(string_at(item(c.result, "runs", 1), "status"), "inconclusive");
    CONTAINS(c.out, "batch=2: the varied setting had no visible effect");
}
END_TEST

START_TEST(a_finding_that_passes_does_not_excuse_a_variation_that_did_not_take_place)
{
    command c = run_scenario(mock_server("vllm", "--version, 2", TEXT "vary: {repeats: 2}\n"), "");
    write_file("r.jsonl", kept(json_dumps(item(item(c.result, "runs", 0), "requests", 0), 0)));
    const char *scenario =
        mock_server("vllm", "--no-cache-prompt",
                    TEXT WARM "reference: {path: r.jsonl, limits: {max_abs: 0.1}}\n");
    c = run_scenario(scenario, "");
    EXITS(c, 2);
    CONTAINS(c.err, "no token came from the cache");
    ck_assert(bool_at(item(c.result, "findings", 0), "excused"));
}
END_TEST

/* Of a server that somebody else runs. */
static const struct {
    const char *api, *flags, *rest;
    int status;
    const char *message;
} gateways[] = {
    { "ollama", "--misbehave replay", "  reset: false\n" TEXT "vary: {repeats: 2}\n", 2,
      "too soon to have been decoded" },
    { "openai", "--misbehave replay", TEXT "reference: r.jsonl\n", 2, "model replays it" },
    { "vllm", "--replicas 2", "prompts: [a, b]\nvary: {repeats: 2}\n", 1,
      "when the same requests are sent again" },
    { "vllm", "--replicas 3", "prompts: [a, b, c, d]\nvary: {repeats: 2}\n", 1,
      "may come from unequal replicas" },
};

START_TEST(a_gateway_does_not_pass_for_a_steady_model)
{
    write_file("r.jsonl", "{\"text\": \"\"}");
    command c = run_scenario(FORMAT("server:\n  url: %s\n  api: %s\n  model: m\n%s",
                                    start_mock(gateways[_i].api, gateways[_i].flags),
                                    gateways[_i].api, gateways[_i].rest),
                             "");
    EXITS(c, gateways[_i].status);
    CONTAINS(c.status == 2 ? c.err : c.out, gateways[_i].message);
}
END_TEST

/* A request took a second, and this is how it went when it was sent again. */
static const struct {
    dc_timing again;
    bool is_replay;
} repetitions[] = {
    { { .received = 0.05, .n_tokens = 16 }, true },
    { { .received = 0.3, .reported = 0.9, .n_tokens = 16 }, true },
    { { .received = 0.3, .reported = 0.25, .n_tokens = 16 }, false },
    { { .received = 0.05, .n_tokens = 1 }, false }, /* all but that was prefill */
};

START_TEST(a_reply_that_comes_too_soon_is_a_replay)
{
    dc_timing first = { .received = 1 };
    ck_assert(dc_gateway_is_too_quick(&first, &repetitions[_i].again) == repetitions[_i].is_replay);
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
    ADD(a_finding_that_passes_does_not_excuse_a_variation_that_did_not_take_place);
    ADD_TABLE(a_gateway_does_not_pass_for_a_steady_model, gateways);
    ADD_TABLE(a_reply_that_comes_too_soon_is_a_replay, repetitions);
    ADD(a_golden_shows_the_old_text_and_the_new_and_the_history_the_other_weights);
    ADD_TABLE(a_secret_reaches_no_file_wherever_the_scenario_holds_it, hiding_places);
}
