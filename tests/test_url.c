/* `detcheck run URL`, with and without the command that starts the server; and `init --url`. */
#include "base/file.h"
#include "harness/target/port.h"
#include "tests/mock.h"

#include <sys/wait.h>
#include <unistd.h>

#define QUICK "--token-seconds 0.01"
#define UNPROBED "--set server.probe=false "
#define BRIEF "--set generate.max_tokens=3 --set vary.batch=null"

static const char *const kinds[][2] = {
    { "vllm", "vLLM" },     { "sglang", "SGLang" },
    { "tgi", "TGI" },       { "lmdeploy", "lmdeploy" },
    { "triton", "Triton" }, { "llama.cpp", "llama-server" },
    { "ollama", "ollama" }, { "openai", "an OpenAI-style server" },
};

START_TEST(each_kind_is_detected_with_its_model)
{
    const char *url = start_mock(kinds[_i][0], "");
    command c = detcheck(FORMAT("run %s/v1 --out out " BRIEF, url));
    EXITS(c, 0);
    CONTAINS(c.out, FORMAT("m on %s", kinds[_i][1]));
    ck_assert_str_eq(string_at(c.result, "environment.api"), kinds[_i][0]);
    ck_assert_int_eq(count(c.result, "prompts"), 8);
    c = detcheck(FORMAT("init --url %s", url));
    CONTAINS(c.out, FORMAT("  api: %s\n  model: m\n", kinds[_i][0]));
}
END_TEST

static int run_script(const char *arguments)
{
    int status = system(FORMAT("python3 -B out/repro.py %s >said 2>&1", arguments));
    return WEXITSTATUS(status);
}

START_TEST(a_url_alone_finds_a_divergence_and_leaves_a_scenario_and_a_script)
{
    const char *url = start_mock("vllm", QUICK " --batch-drifts-from 2 --drift 0.5 --log log");
    command c = detcheck(FORMAT("run %s/v1/chat/completions", url));
    EXITS(c, 1);
    CONTAINS(c.out, "diverged: with 8 requests at once, ");
    CONTAINS(c.out, " of 16 answers changed\n");
    CONTAINS(c.out, "detcheck run URL -- COMMAND");
    CONTAINS(c.out, "VLLM_BATCH_INVARIANT=1");
    const char *folder = FORMAT("reports/127.0.0.1-%s", strrchr(url, ':') + 1);
    ck_assert(dc_path_exists("reports/history.json"));
    ck_assert_int_eq(rename(folder, "out"), 0);
    json_t *result = read_json("out/result.json");
    int n_sent = 0;
    for (const char *at = read_file("log"); (at = strchr(at, '\n')); at++)
        n_sent++;
    ck_assert_int_eq(int_at(result, "load.requests"), n_sent - 1); /* the first tries the route */
    ck_assert_str_eq(string_at(item(result, "runs", 2), "id"), "batch=8,history=warm");

    ck_assert_int_eq(run_script(""), 1);
    CONTAINS(read_file("said"), "in baseline and then batch=8: ");
    ck_assert_int_eq(run_script(start_mock("vllm", "")), 0);
    ck_assert_int_eq(run_script("http://127.0.0.1:1"), 2);
    EXITS(detcheck("run out/scenario.yaml --out again --set vary.history=null"), 1);
}
END_TEST

START_TEST(a_shared_server_is_not_reset_unless_that_is_asked_for)
{
    const char *url = start_mock(_i ? "ollama" : "sglang", "--log log"),
               *sign = _i ? "keep_alive" : "flush_cache";
    EXITS(detcheck(FORMAT("run %s --out out " BRIEF, url)), 0);
    CONTAINS(read_file("log"), "bakery");
    ck_assert(!strstr(read_file("log"), sign));
    EXITS(detcheck(FORMAT("run %s --out out --set server.reset=true " BRIEF, url)), 0);
    CONTAINS(read_file("log"), sign);
}
END_TEST

START_TEST(the_cache_is_blamed_alone_and_under_load)
{
    command c = detcheck(FORMAT("run %s --out out", start_mock("vllm", QUICK " --cache-drifts")));
    EXITS(c, 1);
    CONTAINS(c.out,
             "when a prompt was seen before, with 8 requests at once, the logprobs of 16 of 16");
    CONTAINS(c.out, "when a prompt was seen before, the logprobs of 16 of 16");
}
END_TEST

START_TEST(a_model_without_a_chat_template_gets_texts)
{
    command c = detcheck(FORMAT("run %s --out out " BRIEF, start_mock("vllm", "--no-chat")));
    EXITS(c, 0);
    CONTAINS(c.out, "sent as plain text, since a chat was refused");
}
END_TEST

/* The mock's second remedy fits the scenario's prompts, and not a short one. The shell's pid is
 * detcheck's, and with it no stall keeps a wave's requests apart. */
START_TEST(remedies_are_tried_in_turn_until_one_holds_on_other_prompts)
{
    command c = run_with_mock(
        "llama.cpp", QUICK " --cache-drifts --batch-drifts-from 2 --client $$",
        UNPROBED "--set 'prompts=[Hi, Hello]' --set generate.max_tokens=16 --set "
                 "'vary.batch=[1, 2]' --set vary.repeats=1 --set diagnose.budget=600");
    EXITS(c, 1);
    static const char *const statuses[] = { "diverged", "diverged_on_others", "confirmed" };
    ck_assert_int_eq(count(c.result, "remedies"), 3);
    for (int i = 0; i < 3; i++) {
        ck_assert_str_eq(string_at(item(c.result, "remedies", i), "status"), statuses[i]);
        ck_assert_double_gt(number_at(item(c.result, "remedies", i), "throughput"), 0);
    }
    ck_assert_int_ge(count(c.result, "findings"), 2);
    for (int i = 0; i < count(c.result, "findings"); i++)
        ck_assert(dc_ends_with(string_at(item(c.result, "findings", i), "fix.start"),
                               " --parallel 1 --no-cache-prompt"));
    ck_assert_int_eq(int_at(item(c.result, "findings", 0), "fix.held_out.diverged_before"), 5);
    CONTAINS(c.out, "with it, requests are served one at a time");
    CONTAINS(c.out, "restarts=2");
    ck_assert_int_eq(count_survivors(), 0);
}
END_TEST

START_TEST(a_remedy_that_the_server_refuses_is_told_and_is_no_error)
{
    command c = run_with_mock("vllm", "--restart-drifts", UNPROBED "--set 'prompts=[Hi]' " BRIEF);
    EXITS(c, 1);
    CONTAINS(c.out, "diverged: after a restart");
    CONTAINS(c.out, "no remedy worked");
    CONTAINS(string_at(item(c.result, "remedies", 0), "error"), "unrecognized arguments");
    ck_assert_str_eq(string_at(item(c.result, "remedies", 1), "status"), "diverged");
}
END_TEST

START_TEST(the_key_in_a_command_is_sent_and_is_written_nowhere)
{
    command c =
        run_with_mock("llama.cpp",
                      _i ? "--api-key=sk-0123456789"
                         : "--api-key sk-0123456789 --flash-attn 'HF_TOKEN=hf_0123456789${x}'",
                      BRIEF);
    EXITS(c, 0);
    assert_nowhere("0123456789");
    c = detcheck("run out/scenario.yaml --out again");
    EXITS(c, 2);
    CONTAINS(c.err, "DETCHECK_API_KEY");
    EXITS(
        detcheck_after("export DETCHECK_API_KEY=another-key", "run out/scenario.yaml --out again"),
        0);
}
END_TEST

START_TEST(paths_of_a_set_start_from_the_working_folder)
{
    write_file("mine.txt", "Hello\n");
    command c = detcheck(FORMAT("run %s --out out --set 'prompts=[{file: mine.txt}]' --set "
                                "golden=g.json --update-golden " BRIEF,
                                start_mock("vllm", "")));
    EXITS(c, 0);
    ck_assert(dc_path_exists("g.json"));
    CONTAINS(detcheck("run out/scenario.yaml --out again").out, "matches ");
}
END_TEST

START_TEST(init_works_while_the_server_is_down)
{
    command c = detcheck("init --url http://127.0.0.1:1");
    EXITS(c, 0);
    CONTAINS(c.err, "server.api is a guess");
    c = run_scenario(c.out, FORMAT("--set server.url=%s " BRIEF, start_mock("openai", "")));
    EXITS(c, 0);
}
END_TEST

static const char *const refusals[][2] = {
    { "http://127.0.0.1:1", "no server is up at http://127.0.0.1:1" },
    { "http://127.0.0.1:1 --", "between one URL and the command" },
    { "http://127.0.0.1:1 http://127.0.0.1:2 -- true", "between one URL and the command" },
    { "http://127.0.0.1:1 -- sh -c 'exit 4' --help", "exited with status 4" },
    { "http://me:0123456789@127.0.0.1:1", "cannot hold a password" },
    { "http://127.0.0.1:1 --out mine", "mine/scenario.yaml was not written by detcheck" },
};

START_TEST(what_cannot_be_checked_is_an_error)
{
    write_file("mine/scenario.yaml", "mine\n");
    command c = detcheck(FORMAT("run --out out %s", refusals[_i][0]));
    EXITS(c, 2);
    CONTAINS(c.err, refusals[_i][1]);
    if (c.result) assert_nowhere("0123456789");
    ck_assert_str_eq(read_file("mine/scenario.yaml"), "mine\n");
}
END_TEST

START_TEST(a_server_that_does_not_load_the_probe_keeps_its_finding)
{
    command c = run_with_mock("llama.cpp", QUICK " --cache-drifts",
                              BRIEF " --set diagnose.fix=false --set vary.restarts=null");
    EXITS(c, 1);
    const json_t *finding = item(c.result, "findings", 0);
    ck_assert_str_eq(string_at(finding, "class"), "unknown");
    CONTAINS(string_at(finding, "missing"), "the probe does not answer");
    CONTAINS(string_at(finding, "missing"), "LD_PRELOAD=");
    ck_assert_int_eq(count_survivors(), 0);
}
END_TEST

static const char *const bad_probes[][2] = {
    { "api: vllm, probe: true", "must name a folder" },
    { "api: vllm, start: [x], probe: ture", "must be true, auto, eager, or a folder" },
    { "api: vllm, start: [x], pin: [aten.linear]", "need server.probe" },
    { "api: ollama, model: m, start: [x], probe: auto", "needs the api vllm, sglang or llama.cpp" },
};

START_TEST(a_probe_that_cannot_be_had_is_refused)
{
    command c = run_scenario(
        FORMAT("server: {url: 'http://127.0.0.1:1', %s}\nprompts: [Hi]\nvary: {repeats: 2}\n",
               bad_probes[_i][0]),
        "");
    EXITS(c, 2);
    CONTAINS(c.err, bad_probes[_i][1]);
}
END_TEST

/* Without the claims, a dozen of these would be repeats. */
START_TEST(a_claimed_port_is_not_chosen_again)
{
    static bool is_taken[1 << 16];
    for (int i = 0; i < 600; i++) {
        int port = dc_free_port(&(int){ 0 });
        ck_assert(port > 0 && !is_taken[port]);
        is_taken[port] = true;
    }
}
END_TEST

START_TEST(two_checks_do_not_start_servers_at_one_url)
{
    int claim, port = dc_free_port(&(int){ 0 });
    ck_assert(dc_claim_host_of(&claim, FORMAT("http://127.0.0.1:%d", port)));
    const char *scenario =
        FORMAT("server: {url: 'http://127.0.0.1:%d/v1', model: m, start: [sh, -c, 'exit 4'],"
               " timeout: {start: 1}}\nprompts: [Hi]\nvary: {repeats: 2}\n",
               port);
    command c = run_scenario(scenario, "");
    EXITS(c, 2);
    CONTAINS(c.err, "another check is starting a server at");
    close(claim);
    CONTAINS(run_scenario(scenario, "").err, "exited with status 4");
}
END_TEST

/* The shell stands for a server that fails to open its port, and the mock for who has that. */
START_TEST(replies_do_not_count_once_our_server_has_failed)
{
    command c = run_scenario(
        FORMAT(
            "server: {url: 'http://127.0.0.1:${port}', api: vllm, model: m, start: [sh, -c,"
            " 'python3 -B \"$0\" $1 --api vllm --log log & until [ -s log ]; do :; done; exit 4',"
            " '%s', '${port}']}\nprompts: [Hi]\nvary: {repeats: 200}\n",
            in_project("tests/mock/server.py")),
        "");
    EXITS(c, 2);
    CONTAINS(c.err, "the server exited with status 4");
}
END_TEST

START_TEST(a_probes_error_is_told_though_it_is_not_utf8)
{
    write_file(
        "start.sh",
        "python3 -B \"$@\" --api vllm &\ncd \"$DETCHECK_PROBE\"\n"
        "until [ -s order ]; do sleep 0.02; done\n"
        "printf '{\"id\": \"%s\", \"error\": \"no caf\\351\"}' $(sed -n 's/^id //p' order) >reply\n"
        "wait\n");
    command c = run_scenario(
        FORMAT("server: {url: 'http://127.0.0.1:${port}', api: vllm, model: m, probe: true,"
               " start: [sh, start.sh, '%s', '${port}']}\nprompts: [Hi]\nvary: {repeats: 2}\n",
               in_project("tests/mock/server.py")),
        "");
    EXITS(c, 2);
    CONTAINS(c.err, "the probe says: no caf");
}
END_TEST

void url_suite(TCase *tests)
{
    ADD_TABLE(each_kind_is_detected_with_its_model, kinds);
    ADD(a_url_alone_finds_a_divergence_and_leaves_a_scenario_and_a_script);
    ADD_LOOP(a_shared_server_is_not_reset_unless_that_is_asked_for, 2);
    ADD(the_cache_is_blamed_alone_and_under_load);
    ADD(a_model_without_a_chat_template_gets_texts);
    ADD(remedies_are_tried_in_turn_until_one_holds_on_other_prompts);
    ADD(a_remedy_that_the_server_refuses_is_told_and_is_no_error);
    ADD_LOOP(the_key_in_a_command_is_sent_and_is_written_nowhere, 2);
    ADD(paths_of_a_set_start_from_the_working_folder);
    ADD(a_claimed_port_is_not_chosen_again);
    ADD(two_checks_do_not_start_servers_at_one_url);
    ADD(replies_do_not_count_once_our_server_has_failed);
    ADD(a_probes_error_is_told_though_it_is_not_utf8);
    ADD(init_works_while_the_server_is_down);
    ADD_TABLE(what_cannot_be_checked_is_an_error, refusals);
    ADD(a_server_that_does_not_load_the_probe_keeps_its_finding);
    ADD_TABLE(a_probe_that_cannot_be_had_is_refused, bad_probes);
}
