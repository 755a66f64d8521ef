/* A folder of reports that is kept from night to night shows no stale pass, and hides no failure.
 */
#include "base/file.h"
#include "tests/sandbox.h"

#include <signal.h>
#include <unistd.h>

#define NAMED "name: named\n"

static void is_error(const char *folder, const char *message)
{
    json_t *result = read_json(FORMAT("%s/result.json", folder));
    ck_assert_str_eq(string_at(result, "verdict"), "error");
    CONTAINS(json_string_value(item(result, "errors", 0)), message);
    CONTAINS(read_file(FORMAT("%s/junit.xml", folder)), "errors=\"1\"");
}

static const struct {
    const char *yaml, *arguments, *message; /* no YAML: the file is gone */
    bool stops_others;
} refusals[] = {
    { NAMED TINY AGAIN "prompts: [{file: gone.txt}]\n", "", "gone.txt: cannot read", false },
    { NAMED SHORT, "", "there is nothing to compare", false },
    { NAMED SHORT "vray: {}\n", "", "unknown key 'vray'", true },
    { NAMED "prompts: [", "", "b.yaml:", true },
    { NULL, "", "b.yaml: cannot read", true },
    { NAMED SHORT AGAIN, "--set engine.batch=0", "batch must be", true },
};

START_TEST(a_refusal_replaces_the_last_pass)
{
    write_file("a.yaml", SHORT AGAIN);
    write_file("b.yaml", NAMED SHORT AGAIN);
    EXITS(detcheck("run a.yaml b.yaml --out night"), 0);
    EXITS(detcheck("report night/named --out alone"), 0);
    unlink("b.yaml");
    if (refusals[_i].yaml) write_file("b.yaml", refusals[_i].yaml);

    command c = detcheck(FORMAT("run a.yaml b.yaml --out night %s", refusals[_i].arguments));
    EXITS(c, 2);
    is_error("night/named", refusals[_i].message);
    if (refusals[_i].stops_others) is_error("night/a", refusals[_i].message);
    const char *tally = refusals[_i].stops_others ? "2 scenarios: 2 could not be checked"
                                                  : "2 scenarios: 1 could not be checked, 1 passed";
    CONTAINS(read_file("night/index.html"), tally);
    c = detcheck("report night --out site");
    EXITS(c, 2);
    CONTAINS(read_file("site/summary.md"), tally);

    c = detcheck(FORMAT("run b.yaml --out alone %s", refusals[_i].arguments));
    EXITS(c, 2);
    is_error("alone", refusals[_i].message);
    ck_assert_str_eq(string_at(read_json("alone/result.json"), "scenario"), "named");
}
END_TEST

START_TEST(a_bad_shard_is_a_refusal_and_a_mistyped_path_leaves_no_folder)
{
    command c = run_scenario(SHORT AGAIN, "--shard 0/2");
    EXITS(c, 2);
    is_error("out", "--shard");
    c = detcheck("run absent.yaml gone.yaml");
    EXITS(c, 2);
    ck_assert(!dc_path_exists("reports"));
}
END_TEST

START_TEST(a_refusal_keeps_a_key_out_of_the_report)
{
    command c = run_scenario("nonsense: 1\n", "--set server.env.API_KEY=hunter2hunter2");
    EXITS(c, 2);
    CONTAINS(string_at(c.result, "command"), "--set server.env.API_KEY=xxxxxxxxxxxxxx");
}
END_TEST

START_TEST(a_scenario_whose_turn_never_came_is_an_error)
{
    write_file("a.yaml", SHORT AGAIN);
    write_file("b.yaml", SHORT AGAIN);
    EXITS(detcheck("run a.yaml b.yaml --out night"), 0);
    write_file("a.yaml", "command: [sh, -c, 'touch begun; exec sleep 600', '${in}', "
                         "'${out}']\nprompts: [a]\n" AGAIN);
    spare_coverage();
    pid_t pid = start_detcheck("run a.yaml b.yaml --out night");
    while (!dc_path_exists("begun"))
        usleep(10000);
    kill(pid, _i ? SIGKILL : SIGINT);
    finish_detcheck(pid);
    is_error("night/b", _i ? "detcheck was killed" : "detcheck was interrupted");
    if (_i) ck_assert_int_eq(detcheck("report night --out night").status, 2);
    CONTAINS(read_file("night/index.html"), "2 scenarios: 2 could not be checked");
}
END_TEST

/* The oldest 1, or 230, fail. */
START_TEST(an_index_of_many_scenarios_counts_all_and_lists_every_failure)
{
    enum { N = 240 };
    int n_failed = _i ? 230 : 1;
    for (int i = 0; i < N; i++)
        write_file(FORMAT("in/%03d/result.json", i),
                   FORMAT("{\"format\": 1, \"scenario\": \"s%03d\", \"verdict\": \"identical\", "
                          "\"runs\": [], \"findings\": [], \"prompts\": [], \"started\": "
                          "\"2026-01-01T%02d:%02d:00Z\", "
                          "\"exit_status\": %d}",
                          i, i / 60, i % 60, i < n_failed));
    command c = detcheck("report in --out site");
    EXITS(c, 1);
    const char *tally = FORMAT("%d scenarios: %d failed, %d passed", N, n_failed, N - n_failed),
               *page = read_file("site/index.html"), *summary = read_file("site/summary.md");
    CONTAINS(page, tally);
    CONTAINS(page, "s239/report.html");
    CONTAINS(summary, tally);
    CONTAINS(summary, FORMAT("And %d more that passed", N - DC_MAX(n_failed, 200)));
    for (int i = 0; i < n_failed; i++)
        CONTAINS(summary, FORMAT("| s%03d | **failed** |", i));
    ck_assert_int_eq(json_object_size(field_at(read_json("site/history.json"), "scenarios")), N);
}
END_TEST

void nightly_suite(TCase *tests)
{
    ADD_TABLE(a_refusal_replaces_the_last_pass, refusals);
    ADD(a_bad_shard_is_a_refusal_and_a_mistyped_path_leaves_no_folder);
    ADD(a_refusal_keeps_a_key_out_of_the_report);
    ADD_LOOP(a_scenario_whose_turn_never_came_is_an_error, 2);
    ADD_LOOP(an_index_of_many_scenarios_counts_all_and_lists_every_failure, 2);
}
