/* The `server` target, against a mock that speaks each api and misbehaves on request. */
#include "base/file.h"
#include "tests/mock.h"

#include <signal.h>
#include <unistd.h>

#define PROMPT "prompts: [Hello there]\ngenerate: {max_tokens: 4}\n"
#define IDS "prompts: [{random: {length: 60, vocab: 200}}]\ngenerate: {max_tokens: 4}\n"

static const struct {
    const char *api, *cache;
    bool has_ids, has_margins;
} apis[] = {
    { "openai", "fresh", false, true }, { "vllm", "bypassed", true, true },
    { "sglang", "reset", true },        { "tgi", "fresh", true, true },
    { "lmdeploy", "fresh", true },      { "triton", "fresh" },
    { "ollama", "reset", false, true }, { "llama.cpp", "bypassed", true, true },
};

/* The mock's cache drifts, so a run that did not start cold would show. */
START_TEST(each_api_is_sent_what_it_takes_and_starts_cold)
{
    command c =
        run_scenario(mock_server(apis[_i].api, "--cache-drifts",
                                 "prompts: [Hello there, Hi]\ngenerate: {max_tokens: 4}\n"
                                 "vary: {order: [given, reversed], history: [cold, warm]}\n"),
                     "");
    EXITS(c, 1);
    ck_assert_str_eq(string_at(c.result, "compared"), "logprobs");
    ck_assert_int_eq(count(c.result, "findings"), 1);
    const json_t *finding = item(c.result, "findings", 0), *run = item(c.result, "runs", 0),
                 *request = item(run, "requests", 0);
    ck_assert_str_eq(string_at(finding, "axis"), "history");
    ck_assert_double_eq_tol(number_at(finding, "logprobs.max_gap"), 1e-3, 1e-9);
    ck_assert_str_eq(string_at(run, "observed.cache"), apis[_i].cache);
    ck_assert_int_eq(strlen(string_at(request, "text")), 4);
    if (apis[_i].has_ids)
        ck_assert_int_eq(count(request, "output_ids"), 4);
    else
        ck_assert(is_null_at(request, "output_ids"));
    if (apis[_i].has_margins) ck_assert(json_real_value(item(request, "margins", 0)) == 0.25);
    CONTAINS(c.err, "starting python3 -B ");
    ck_assert_int_eq(count_survivors(), 0);
}
END_TEST

START_TEST(sampling_leaves_out_what_a_server_refuses)
{
    EXITS(run_scenario(mock_server("tgi", "",
                                   "prompts: [Hi]\ngenerate: {temperature: 0.7, top_p: 1, top_k: "
                                   "5}\nvary: {repeats: 2}\n"),
                       ""),
          0);
    EXITS(run_scenario(
              mock_server("vllm", "",
                          "prompts: [{messages: [{role: user, content: Hi}]}]\ngenerate: {top_k: "
                          "1}\nvary: {repeats: 2}\n"),
              ""),
          0);
}
END_TEST

START_TEST(a_batch_finding_has_its_token_its_threshold_and_the_launch_that_removes_it)
{
    command c =
        diagnose_scenario(mock_server("vllm", "--token-seconds, 0.03, --drift, 0.5, '${flags}'",
                                      PROMPT "vary: {batch: [1, 4]}\neach: {vars.flags: "
                                             "[[--batch-drifts-from, 3], [--slots, 8]]}\n"),
                          "--set diagnose.shrink=false --set generate.max_tokens=16");
    EXITS(c, 1);
    const json_t *f = item(c.result, "findings", 0);
    ck_assert_int_eq(int_at(item(c.result, "runs", 1), "observed.max_batch"), 4);
    ck_assert_int_eq(int_at(f, "position"), 11);
    ck_assert_int_eq(int_at(f, "token.index"), 2);
    ck_assert_int_eq(int_at(f, "threshold.bad"), 3);
    CONTAINS(c.out, "it had led the runner-up by 0.25");
    CONTAINS(c.out, "--set 'each.vars.flags=[[\"--slots\", 8]]', confirmed by a run");
}
END_TEST

START_TEST(a_server_that_serves_in_turn_does_not_pass_the_batch_axis)
{
    command c = run_scenario(
        mock_server("vllm", SLOW ", --slots, 1",
                    FORMAT(PROMPT "vary: {%s}\n",
                           _i ? "batch: [1, 4]" : "traffic: [none, {concurrency: 2}]")),
        "");
    EXITS(c, 2);
    CONTAINS(c.err, "the requests were served one at a time");
}
END_TEST

START_TEST(traffic_is_seen_and_a_tolerance_excuses_a_small_gap)
{
    const char *scenario =
        mock_server("sglang", SLOW ", --batch-drifts-from, 2",
                    PROMPT "vary: {traffic: [none, {concurrency: 2}], repeats: 2}\n");
    command c = run_scenario(scenario, "");
    EXITS(c, 1);
    CONTAINS(c.out, "2 of 2 repeats differ");
    EXITS(run_scenario(scenario, "--set compare.tolerance=0.01"), 0);
}
END_TEST

START_TEST(a_length_threshold_comes_from_prompt_logprobs_and_its_repro_runs)
{
    command c = diagnose_scenario(
        mock_server("vllm", "--length-drifts-from, 41", IDS "vary: {length: {from: 10, to: 60}}\n"),
        "");
    EXITS(c, 1);
    ck_assert_int_eq(int_at(item(c.result, "findings", 0), "threshold.bad"), 41);
    ck_assert(bool_at(item(c.result, "findings", 0), "repro.verified"));
    c = detcheck("run out/repro.yaml --out out --set diagnose=false");
    ck_assert_str_eq(string_at(item(c.result, "findings", 0), "run"), "length=41");
}
END_TEST

/* By prompt logprobs, by ids, and by text. */
START_TEST(outputs_are_scored_again_in_the_best_way_on_offer)
{
    static const char *const dialects[] = { "sglang", "lmdeploy", "ollama" }, *const prompts[] = {
        PROMPT, IDS, PROMPT
    };
    const char *rest = FORMAT("%svary: {decode_vs_prefill: true}\n", prompts[_i]);
    command c = run_scenario(mock_server(dialects[_i], "", rest), "");
    EXITS(c, 0);
    ck_assert_int_eq(int_at(item(c.result, "runs", 1), "observed.requests"), _i ? 4 : 1);
    c = run_scenario(mock_server(dialects[_i],
                                 _i == 1 ? "--length-drifts-from, 62" : "--length-drifts-from, 13",
                                 rest),
                     "");
    EXITS(c, 1);
    ck_assert_int_eq(int_at(item(c.result, "findings", 0), "logprobs.index"), _i ? 2 : 0);
}
END_TEST

START_TEST(restarts_are_new_processes)
{
    command c = run_scenario(
        mock_server("vllm", "--restart-drifts", PROMPT "vary: {restarts: 3, repeats: 2}\n"), "");
    EXITS(c, 1);
    CONTAINS(c.out, "2 of 3 restarts differ from the most common output");
}
END_TEST

START_TEST(a_golden_catches_an_upgrade_and_says_what_changed)
{
    const char *scenario =
        mock_server("vllm", "--version, '${v}'", PROMPT "golden: g.json\nvars: {v: '1.0'}\n");
    EXITS(run_scenario(scenario, "--update-golden"), 0);
    EXITS(run_scenario(scenario, ""), 0);
    command c = run_scenario(scenario, "--set vars.v=1.10");
    EXITS(c, 1);
    CONTAINS(c.out, "environment.version was 1.0 and is now 1.10");
    CONTAINS(c.out, "environment.arguments was ");
    EXITS(run_scenario(scenario, "--set 'server.body={logprobs: null}'"),
          1); /* what it had is now missing */
}
END_TEST

START_TEST(missing_logprobs_are_never_equal)
{
    const char *scenario =
        mock_server("openai", "--misbehave, floor", PROMPT "vary: {restarts: 2}\n");
    CONTAINS(run_scenario(scenario, "").out, "1 logprobs are missing");
    EXITS(run_scenario(scenario, "--set compare=logprobs"), 2);
    command c = run_scenario(scenario, "--set 'server.body={logprobs: null}'");
    CONTAINS(c.out, "only their texts are compared, which hide most differences");
    EXITS(run_scenario(scenario, "--set 'server.body={logprobs: null}' --set compare=tokens"), 2);
}
END_TEST

START_TEST(a_token_without_an_entry_leaves_a_gap)
{
    command c = run_scenario(
        mock_server("llama.cpp", "",
                    "prompts: [Hello]\ngenerate: {max_tokens: 80}\nvary: {repeats: 2}\n"),
        "");
    const json_t *request = item(item(c.result, "runs", 0), "requests", 0);
    CONTAINS(string_at(request, "text"), "q");
    for (int i = 0; i < 80; i++)
        ck_assert(json_is_null(item(request, "logprobs", i)) ==
                  (string_at(request, "text")[i] == 'q'));
}
END_TEST

static const struct {
    const char *how, *message;
} misdeeds[] = {
    { "hang", "no whole reply came in 2 s" },
    { "die", "the server exited with status 3; its log, out/server.log, ends: out of memory" },
    { "busy", "answered 429, and so did each retry" },
    { "html", "did not answer with JSON" },
    { "huge", "the reply is larger than 2 MiB" },
    { "strange", "does not fit the api: text is not a text" },
    { "loading", "the server was not ready in 5 s" },
    { "tell", "Bearer xxxx" },
};

START_TEST(a_misbehaving_server_is_an_error_and_leaves_nothing_behind)
{
    setenv("TEST_KEY", "sk-0123456789", 1);
    command c = run_scenario(
        mock_server(
            "openai", FORMAT("--misbehave, %s", misdeeds[_i].how),
            "  timeout: {start: 5, request: 2}\n  max_reply: 2\n  key_env: TEST_KEY\n" PROMPT
            "vary: {repeats: 2}\n"),
        "");
    EXITS(c, 2);
    CONTAINS(c.err, misdeeds[_i].message);
    ck_assert_int_eq(count_survivors(), 0);
    ck_assert(!strchr(c.err, '\033'));
    assert_nowhere("0123456789");
}
END_TEST

static const struct {
    const char *api, *flags, *rest, *message;
    int status;
} near_passes[] = {
    { "openai", "--cache-drifts", "prompts: [Bye, Hello]\nvary: {history: [cold, warm]}\n",
      "the logprobs of 1 of 1 answer changed", 1 },
    { "triton", "--misbehave, nan", PROMPT "vary: {repeats: 2}\n", "a NaN", 1 },
    { "triton", "--restart-drifts", PROMPT "vary: {generate.max_tokens: [4, 6]}\n",
      "after a restart, the logprobs", 1 },
    { "vllm", "", "  body: {max_tokens: 4, top_k: 1}\n" PROMPT "vary: {generate.top_k: [1, 2]}\n",
      "both runs sent the same requests", 2 },
    { "sglang", "", "prompts: [Hi]\nvary: {history: [cold, warm]}\n", "2 tokens from the cache",
      0 },
    { "openai", SLOW ", --slots, 1",
      "  body: {logprobs: null}\nprompts: [{text: Hi, copies: 4}]\nvary: {batch: [1, 4]}\n",
      "one at a time", 2 },
};

START_TEST(what_was_not_compared_or_not_varied_is_no_pass)
{
    command c = run_scenario(
        mock_server(near_passes[_i].api, near_passes[_i].flags, near_passes[_i].rest), "");
    EXITS(c, near_passes[_i].status);
    CONTAINS(c.status == 2 ? c.err : c.out, near_passes[_i].message);
}
END_TEST

START_TEST(secrets_reach_no_file_however_they_are_passed)
{
    setenv("TEST_KEY", "sk-0123456789", 1);
    command c = diagnose_scenario(
        mock_server(
            "vllm", "--cache-drifts, --api-key, sk-0123456789",
            "  key_env: TEST_KEY\n  env: {HF_TOKEN: '${t}'}\nvars: {t: hf_0123456789}\ngolden: "
            "g.json\n"
            "prompts: [H]\ngenerate: {max_tokens: 1}\nvary: {history: [cold, warm]}\n"),
        "--update-golden");
    EXITS(c, 1);
    CONTAINS(c.err, "--api-key xxxxxxxxxxxxx");
    CONTAINS(string_at(c.result, "environment.arguments"), "--api-key xxxxxxxxxxxxx");
    CONTAINS(read_file("g.json"), "--api-key xxxxxxxxxxxxx");
    CONTAINS(read_file("out/repro.yaml"), "xxxxxxxxxxxxx");
    ck_assert(!strstr(read_file("g.json"), "0123456789"));
    assert_nowhere("0123456789");
}
END_TEST

START_TEST(a_retry_marks_its_run)
{
    command c = run_scenario(
        mock_server("vllm", "--misbehave, busy-once", PROMPT "vary: {repeats: 3}\n"), "");
    EXITS(c, 0);
    CONTAINS(c.out, "MARKED: 1 retries");
}
END_TEST

START_TEST(a_signal_ends_the_servers_whole_group_and_runs_its_stop)
{
    write_file("s.yaml", mock_server("openai", "--misbehave, hang, --api-key, '${key}'",
                                     "  stop: [touch, stopped]\n  key_env: TEST_KEY\n" PROMPT
                                     "vary: {repeats: 2}\n"));
    setenv("TEST_KEY", "sk-0123456789", 1);
    pid_t pid = start_detcheck("run s.yaml --out out");
    while (!dc_path_exists("out/server.log") || !strstr(read_file("out/server.log"), "hanging"))
        usleep(10000);
    kill(pid, _i ? SIGKILL : SIGINT);
    EXITS(finish_detcheck(pid), _i ? 128 + SIGKILL : 2);
    for (int i = 0; _i && i < 3000 && count_survivors(); i++)
        usleep(10000);
    ck_assert_int_eq(count_survivors(), 0);
    ck_assert(dc_path_exists("stopped"));
    assert_nowhere("0123456789");
}
END_TEST

#define AT "server: {url: 'http://127.0.0.1:1'"

static const struct {
    const char *yaml, *message;
} refusals[] = {
    { AT "}\nvary: {tp: [1, 2]}", "tp is an axis of detcheck's own engine" },
    { AT "}\nvary: {restarts: 2}", "restarts needs server.start" },
    { AT "}\nvary: {vars.x: [1, 2]}", "vars.x varies nothing" },
    { AT "}\nmodel: builtin:tiny-llama", "one of model, server and command" },
    { AT "}\nengine: {dtype: fp16}", "this scenario is about a server" },
    { AT "}\ncompare: logits", "a server returns no logits" },
    { AT "}\nvary: {history: [cold, nan]}", "only on the built-in engine" },
    { AT "}\nvary: {length: [1, 2]}", "needs prompts of ids" },
    { AT ", start: vllm serve m}", "no shell reads it" },
    { AT ", start: [vllm, '${tp}']}", "there is no var 'tp'" },
    { AT ", api: vlm}\nvary: {repeats: 2}", "did you mean 'vllm'?" },
    { AT ", api: ollama}\nvary: {repeats: 2}", "needs server.model" },
    { AT ", key_env: NO_SUCH_KEY}\nvary: {repeats: 2}", "does not hold a key" },
    { AT "}\nvary: {generate.ignore_eos: [true, false]}", "has no place for generate.ignore_eos" },
    { "server: {url: 'http://me:secret@127.0.0.1:1'}", "cannot hold a password" },
    { "server: {url: 'http://127.0.0.1:${port}', start: [no-such-program]}\nvary: {repeats: 2}",
      "cannot start no-such-program" },
    { "server: {url: 'http://127.0.0.1:${port}', start: [sh, -c, 'exit 4']}\nvary: {repeats: 2}",
      "exited with status 4" },
};

START_TEST(what_a_server_cannot_honour_is_an_error)
{
    command c = run_scenario(FORMAT("%s\n" PROMPT, refusals[_i].yaml), "");
    EXITS(c, 2);
    CONTAINS(c.err, refusals[_i].message);
}
END_TEST

void server_suite(TCase *tests)
{
    ADD_TABLE(each_api_is_sent_what_it_takes_and_starts_cold, apis);
    ADD(sampling_leaves_out_what_a_server_refuses);
    ADD(a_batch_finding_has_its_token_its_threshold_and_the_launch_that_removes_it);
    ADD_LOOP(a_server_that_serves_in_turn_does_not_pass_the_batch_axis, 2);
    ADD(traffic_is_seen_and_a_tolerance_excuses_a_small_gap);
    ADD(a_length_threshold_comes_from_prompt_logprobs_and_its_repro_runs);
    ADD_LOOP(outputs_are_scored_again_in_the_best_way_on_offer, 3);
    ADD(restarts_are_new_processes);
    ADD(a_golden_catches_an_upgrade_and_says_what_changed);
    ADD(missing_logprobs_are_never_equal);
    ADD(a_token_without_an_entry_leaves_a_gap);
    ADD_TABLE(a_misbehaving_server_is_an_error_and_leaves_nothing_behind, misdeeds);
    ADD_TABLE(what_was_not_compared_or_not_varied_is_no_pass, near_passes);
    ADD(secrets_reach_no_file_however_they_are_passed);
    ADD(a_retry_marks_its_run);
    ADD_LOOP(a_signal_ends_the_servers_whole_group_and_runs_its_stop, 2);
    ADD_TABLE(what_a_server_cannot_honour_is_an_error, refusals);
}
