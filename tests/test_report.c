/* The files of a report, and `detcheck report`. tests/full/test_browser.py looks at the pages. */
#include "base/file.h"
#include "base/random.h"
#include "harness/report/history.h"
#include "harness/report/report.h"
#include "tests/sandbox.h"

#include <unistd.h>

enum { MAX_PAGE = 5 * 1000 * 1000 };

static json_t *parsed(const char *text)
{
    json_t *json = json_loads(text, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
    ck_assert_msg(json, "%s", text);
    return kept_json(json);
}

/* A diagnosed divergence that was expected, with these members changed. */
static json_t *sample(const char *changes)
{
    json_t *result = read_json(in_project("reports/sample/result.json"));
    json_object_update(result, parsed(changes));
    return result;
}

static json_t *night(const char *scenario, int day, int status, const char *driver)
{
    return sample(FORMAT("{\"scenario\": \"%s\", \"started\": \"2026-%02d-%02dT02:00:00Z\", "
                         "\"exit_status\": %d, \"environment\": {\"driver\": \"%s\"}}",
                         scenario, 1 + day / 28, 1 + day % 28, status, driver));
}

static void save(const char *path, const json_t *json)
{
    OK(dc_json_save(path, json, &err));
}

static const char *rendered(void (*render)(dc_text *, const json_t *), const json_t *result)
{
    dc_text text = { 0 };
    render(&text, result);
    return kept(dc_text_take(&text));
}

/* What expat makes of it: the suite's counts, and each test with the elements that it holds. */
static const char *read_junit(const char *path)
{
    write_file("junit.py",
               "import sys, xml.etree.ElementTree as xml\n"
               "suite = xml.parse(sys.argv[1]).find('testsuite')\n"
               "print(*map(suite.get, ['tests', 'failures', 'errors', 'skipped']), end='')\n"
               "for case in suite:\n"
               "    print(';', case.get('name'), *[part.tag for part in case], end='')\n");
    ck_assert_int_eq(system(FORMAT("python3 -S junit.py '%s' >junit.txt", path)), 0);
    return read_file("junit.txt");
}

#define MISMATCH "\"golden\": {\"status\": \"mismatch\"}"
#define UNMET "\"expect\": {\"met\": false}"

static const struct {
    const char *changes;
    int status;
    const char *junit;
} outcomes[] = {
    { "{}", 0, "1 0 0 0; verdict system-out" },
    { "{\"golden\": {\"status\": \"match\"}}", 0, "2 0 0 0; verdict system-out; golden" },
    { "{\"exit_status\": 1, " UNMET "}", 1, "1 1 0 0; verdict failure system-out" },
    { "{\"exit_status\": 1, " MISMATCH "}", 1, "2 1 0 0; verdict system-out; golden failure" },
    { "{\"exit_status\": 1, " MISMATCH ", " UNMET "}", 1,
      "2 2 0 0; verdict failure system-out; golden failure" },
    { "{\"exit_status\": 2, \"golden\": {\"status\": \"missing\"}}", 2,
      "2 0 1 1; verdict error system-out; golden skipped" },
    { "{\"exit_status\": null}", 2, "1 0 1 0; verdict error system-out" },
    { "{\"exit_status\": 256}", 2, "1 0 1 0; verdict error system-out" },
};

START_TEST(junit_agrees_with_the_exit_status)
{
    save("in.json", sample(outcomes[_i].changes));
    command c = detcheck("report in.json --out out");
    EXITS(c, outcomes[_i].status);
    ck_assert_str_eq(read_junit("out/junit.xml"), outcomes[_i].junit);
}
END_TEST

START_TEST(a_report_is_made_again_from_its_result_alone)
{
    setenv("GITHUB_STEP_SUMMARY", "step.md", 1);
    write_file("step.md", "Earlier\n");
    command first = detcheck(FORMAT("run %s --out a", in_project("scenarios/moe-repeat.yaml"))),
            again = detcheck("report a --out b");
    EXITS(first, 0);
    EXITS(again, 0);
    ck_assert_int_eq(system("diff -r a b"), 0);
    ck_assert(dc_path_exists("b/repro.yaml") && dc_path_exists("b/op.safetensors"));
    const char *summary = read_file("a/summary.md");
    CONTAINS(summary, "| first at | layers.0.router_weights, position 0");
    ck_assert(dc_streq(read_file("step.md"), FORMAT("Earlier\n%s%s", summary, summary)));

    setenv("GITHUB_STEP_SUMMARY", "no/such/folder", 1);
    command in_place = detcheck("report b --out b");
    EXITS(in_place, 0);
    CONTAINS(in_place.err, "cannot append the summary");
    ck_assert_int_eq(system("diff -r a b"), 0);
}
END_TEST

static void check_bytes_are_harmless(const char *text)
{
    ck_assert_int_eq(dc_utf8_valid_prefix(text, strlen(text)), strlen(text));
    ck_assert(!strpbrk(text, "\033\007\r") && !strstr(text, "\xc2\x9b"));
    ck_assert(!strstr(text, (const char[]){ '\xe2', '\x80', '\xae', 0 }));
}

START_TEST(hostile_text_stays_text)
{
    command c = run_scenario(TINY "name: \"<i>\\e[2J\"\nprompts: "
                                  "[\"</pre><script>alert(1)</script>\\e[31m\\0\"]\n"
                                  "vary: {restarts: 2}\n",
                             "--out \"$(printf 'out\\033\\377')\"");
    EXITS(c, 0);
    const char *page = read_file("out\033\377/report.html");
    CONTAINS(page, "&#60;script&#62;alert(1)&#60;/script&#62;\\x1b[31m\\x00");
    ck_assert(!strstr(strstr(page, "<body>"), "<script") && !strstr(page, "<i>") &&
              !strstr(page, "{{") && !strstr(page, "://"));
    check_bytes_are_harmless(page);
    check_bytes_are_harmless(c.out);
    CONTAINS(c.out, "out\\x1b\\xff/report.html");
    ck_assert_str_eq(string_at(read_json("out\033\377/result.json"), "scenario"), "<i>\033[2J");
    ck_assert_str_eq(read_junit("out\033\377/junit.xml"), "1 0 0 0; verdict system-out");
}
END_TEST

/* A copy in which each member has one chance in `odds` to be one of `values`; with odds of 0, in
 * which each string is. */
static json_t *mutated(json_t *json, const json_t *values, int odds, dc_random *random)
{
    json_t *copy = json_copy(json), *member;
    const char *key;
    size_t i;
    if (odds ? dc_random_int(random, 1, odds) == 1 : json_is_string(json)) {
        json_decref(copy);
        return json_deep_copy(
            json_array_get(values, dc_random_int(random, 0, (int)json_array_size(values) - 1)));
    }
    json_array_foreach (json, i, member)
        json_array_set_new(copy, i, mutated(member, values, odds, random));
    json_object_foreach (json, key, member)
        json_object_set_new(copy, key, mutated(member, values, odds, random));
    return copy;
}

START_TEST(hostile_text_in_every_field_stays_text)
{
    json_t *text = parsed("[\"<b>]]>&x;'\\\" [a](b) *c* _d_ `e` | @f www.g.h i://j\\n# k\\r"
                          "\\u001b[2J\\u0007\\u009b\\u202e\\uffff\\u0000\"]");
    json_t *result = kept_json(
        mutated(sample("{\"exit_status\": 1, \"errors\": [\"\"]}"), text, 0, &(dc_random){ 1 }));
    save("in.json", result);
    command one = detcheck("report in.json --out out"),
            several = detcheck("report in.json in.json --out site");
    EXITS(one, 1);
    EXITS(several, 1);
    ck_assert(json_equal(read_json("in.json"), one.result));
    const char *pages[] = { read_file("out/report.html"), read_file("site/index.html"),
                            read_file("out/junit.xml") },
               *others[] = { read_file("out/summary.md"), read_file("site/summary.md"), one.out,
                             one.err, several.out };
    for (int i = 0; i < DC_COUNT(pages); i++) {
        check_bytes_are_harmless(pages[i]);
        CONTAINS(pages[i], "&#60;b&#62;]]&#62;&#38;x;&#39;&#34;");
        ck_assert(!strstr(pages[i], "<b>]]"));
    }
    for (int i = 0; i < DC_COUNT(others); i++) {
        check_bytes_are_harmless(others[i]);
        CONTAINS(others[i], i < 2 ? "\\\\n\\# k" : "\\n# k");
        ck_assert(!strstr(others[i], "\n# k"));
    }
    CONTAINS(others[0], "\\[a\\](b) \\*c\\* \\_d\\_ \\`e\\` \\| \\@f www\\.g.h i\\://j\\\\n\\# k");
    ck_assert_str_eq(read_junit("out/junit.xml"),
                     "2 1 0 1; verdict failure system-out; golden skipped");
}
END_TEST

START_TEST(any_json_renders)
{
    json_t *values = parsed("[null, true, -1, 9223372036854775807, -9223372036854775808, 1e308, "
                            "5e-324, \"\", \"nan\", \"\\u0000é\", [], [null, [1]], {}]"),
           *result = sample("{}"), *history;
    json_object_update(
        item(result, "findings", 0),
        parsed("{\"flaky\": {\"of\": 2, \"groups\": [{\"members\": [0, 1]}]}, \"hints\": [\"h\"], "
               "\"violation\": {\"bound\": 1}, \"changes\": [{\"key\": \"k\"}], "
               "\"experts\": {\"ids\": [[1], [2]]}, \"tied\": {\"ids\": [1]}}"));
    if (_i % 2) {
        write_file("r.jsonl",
                   "{\"tokens\": [1, 2, 3, 4, 5, 6, 7, 8, 9], \"logprobs\": [-3, -1, -1, -1, -2, "
                   "-2, -2, -2], \"trainer_logprobs\": [-3, -1, -1, -1, -2, -2, -2, -9]}");
        json_t *gap =
            field_at(detcheck("mismatch r.jsonl --limit k3=0 --out out").result, "mismatch");
        json_object_set(result, "mismatch", gap);
        json_object_set(item(result, "findings", 0), "mismatch", gap);
    }
    OK(dc_history_load(&history, "none.json", &err));
    dc_random random = { (uint64_t)_i };
    for (int round = 0; round < 60; round++) {
        json_t *mutant = mutated(result, values, 4 + round, &random);
        dc_text screen = { 0 };
        dc_report_terminal(&screen, mutant, NULL, false);
        check_bytes_are_harmless(kept(screen.bytes));
        ck_assert(dc_ends_with(rendered(dc_report_html, mutant), "</html>\n"));
        ck_assert(dc_ends_with(rendered(dc_report_junit, mutant), "</testsuites>\n"));
        CONTAINS(rendered(dc_report_markdown, mutant), "To run it again");
        dc_history_add(history, mutant);
        json_decref(mutant);
    }
    CONTAINS(rendered(dc_report_index_markdown, kept_json(history)), "| batch-size |");
}
END_TEST

/* `n` references to one value. */
static json_t *repeated(json_t *value, int n)
{
    json_t *array = json_array();
    while (n--)
        json_array_append(array, value);
    return array;
}

START_TEST(a_wide_heat_map_keeps_its_spike_and_many_fit_a_page)
{
    enum { LAYERS = 80, POSITIONS = 8192 };
    json_t *result = sample("{}"), *finding = item(result, "findings", 0),
           *row = kept_json(json_array()), *positions = json_array();
    for (int i = 0; i < POSITIONS; i++) {
        json_array_append_new(row, json_real(i == 4001 ? 7 : i / 63 % 2 ? 1.1e-5 : 0));
        json_array_append_new(positions, json_integer(i));
    }
    json_object_set_new(
        finding, "growth",
        json_pack("{so so}", "positions", positions, "cells", repeated(row, LAYERS)));
    json_object_set_new(result, "findings", repeated(finding, 500));
    const char *page = rendered(dc_report_html, result);
    ck_assert_int_lt(strlen(page), MAX_PAGE);
    CONTAINS(page, "errors from 1.1e-05 to 7");
    CONTAINS(page, "A cell shows the largest of several errors");
    CONTAINS(page, "more findings are in result.json");
}
END_TEST

START_TEST(many_runs_and_huge_texts_are_cut_with_a_mark)
{
    json_t *result = sample("{}"), *runs = repeated(parsed("{\"status\": \"identical\"}"), 9999);
    json_array_append(runs, parsed("{\"id\": \"the-last\", \"status\": \"diverged\"}"));
    json_object_set_new(result, "runs", runs);
    const char *page = rendered(dc_report_html, result);
    CONTAINS(page, "9800 more runs are in result.json");
    CONTAINS(page, "the-last");

    char *huge = memset(kept(dc_alloc(6001, 1)), '<', 6000);
    result = sample("{}");
    json_object_set_new(result, "runs", repeated(item(result, "runs", 0), 1));
    result = kept_json(mutated(result, kept_json(json_pack("[s]", huge)), 0, &(dc_random){ 1 }));
    json_object_set_new(result, "runs", repeated(item(result, "runs", 0), 10000));
    page = rendered(dc_report_html, result);
    ck_assert_int_lt(strlen(page), MAX_PAGE);
    CONTAINS(page, "more bytes are cut");
    ck_assert_int_lt(strlen(rendered(dc_report_markdown, result)), 1 << 20);
}
END_TEST

START_TEST(the_index_says_when_a_scenario_first_failed_and_what_changed)
{
    static const char *const drivers[] = { "550", "550", "555", "560", "565", "570" };
    static const int statuses[] = { 1, 0, 2, 1, 2, 1 };
    for (int day = 0; day < DC_COUNT(statuses); day++) {
        save(FORMAT("in/%d/result.json", 9 - day), night("a", day, statuses[day], drivers[day]));
        write_file(FORMAT("in/%d/repro.yaml", 9 - day), drivers[day]);
    }
    save("b.json", night("b", 0, 0, "550"));
    command c = detcheck("report in b.json --out site");
    EXITS(c, 1);
    CONTAINS(c.out, "failed  a  batch=4 changes the logits");
    CONTAINS(read_file("site/summary.md"), "| 2026-01-04 02\\:00 | driver was 550 and is now 560.");
    CONTAINS(read_file("site/index.html"), "2 scenarios: 1 failed, 1 passed");
    CONTAINS(read_file("site/index.html"), "href=\"b/report.html\"");
    ck_assert_str_eq(read_file("site/a/repro.yaml"), "570");

    const char *history = read_file("site/history.json");
    c = detcheck("report in/8 --out site"); /* an old night again */
    EXITS(c, 0);
    c = detcheck("report site --out site");
    EXITS(c, 1);
    ck_assert(dc_streq(read_file("site/history.json"), history));
    ck_assert_str_eq(read_file("site/a/repro.yaml"), "570");

    save("a.json", night("a", 9, 0, "575")); /* without its files */
    c = detcheck("report a.json --out site");
    EXITS(c, 0);
    CONTAINS(read_file("site/index.html"), "2 scenarios: 2 passed");
    ck_assert(!dc_path_exists("site/a/repro.yaml"));
}
END_TEST

START_TEST(a_history_is_bounded_and_keeps_the_onset)
{
    json_t *history;
    OK(dc_history_load(&history, "none.json", &err));
    for (int day = 0; day < 120; day++)
        dc_history_add(history, night("a", day, day >= 3, day >= 3 ? "new" : "old"));
    json_t *before = kept_json(json_deep_copy(kept_json(history)));
    ck_assert_int_eq(count(history, "scenarios.a"), 90);
    CONTAINS(rendered(dc_report_index_markdown, history), "01-04 02\\:00 | driver was old and is");
    dc_history_add(history, night("a", 1, 0, "old"));
    dc_history_add(history, night("a", 9, 1, "new"));
    ck_assert(json_equal(history, before));
}
END_TEST

#define HISTORY "{\"detcheck\": \"history\", \"format\": "

static const struct {
    const char *text, *message;
} bad_histories[] = {
    { "", "not valid JSON" },
    { HISTORY "2}", "newer format" },
    { HISTORY "1}", "damaged" },
    { HISTORY "1, \"scenarios\": {\"a\": []}}", "damaged" },
    { HISTORY "1, \"scenarios\": {\"a\": [{\"id\": 1}]}}", "damaged" },
};

START_TEST(a_history_that_cannot_be_read_is_left_alone)
{
    save("a.json", sample("{}"));
    write_file("site/history.json", bad_histories[_i].text);
    command c = detcheck("report a.json --out site");
    EXITS(c, 2);
    CONTAINS(c.err, bad_histories[_i].message);
    ck_assert_str_eq(read_file("site/history.json"), bad_histories[_i].text);
}
END_TEST

START_TEST(writers_side_by_side_lose_nothing)
{
    pid_t writers[6];
    for (int i = 0; i < 2 * DC_COUNT(writers); i++)
        save(FORMAT("in-%d/%d/result.json", i / 2, i), night("a", i, 0, "550"));
    for (int i = 0; i < DC_COUNT(writers); i++)
        writers[i] = start_detcheck(FORMAT("report in-%d --out site", i));
    for (int i = 0; i < DC_COUNT(writers); i++)
        ck_assert_int_eq(finish_detcheck(writers[i]).status, 0);
    ck_assert_int_eq(count(read_json("site/history.json"), "scenarios.a"), 12);
    CONTAINS(string_at(read_json("site/a/result.json"), "started"), "01-12");
}
END_TEST

START_TEST(names_in_a_result_reach_no_other_file)
{
    write_file("private.yaml", "private");
    save("in/a/result.json",
         sample("{\"scenario\": \"../up\", \"findings\": [{\"repro\": {\"file\": \"link.yaml\"}}, "
                "{\"repro\": {\"file\": \"../../private.yaml\"}}]}"));
    save("in/b/result.json", sample("{\"scenario\": \"history.json\"}"));
    ck_assert_int_eq(symlink("../../private.yaml", "in/a/link.yaml"), 0);
    command c = detcheck("report in --out deep/site");
    EXITS(c, 0);
    ck_assert_int_eq(system("test $(ls deep/site/scenario-*/report.html | wc -l) = 2"), 0);
    ck_assert_int_eq(system("test -z \"$(find deep -name '*.yaml' -o -name up)\""), 0);
}
END_TEST

static const struct {
    const char *arguments, *message;
} misuses[] = {
    { "--out out", "which results?" },
    { "good.json", "--out needs a folder" },
    { "good.json --in out", "unknown option --in" },
    { "good.json absent --out out", "absent: cannot read" },
    { "good.json . --out out", "there is no result.json in this folder" },
    { "good.json newer.json --out out", "newer format" },
};

START_TEST(bad_input_is_an_error_and_writes_nothing)
{
    save("good.json", sample("{}"));
    save("newer.json", sample("{\"format\": 2}"));
    command c = detcheck(FORMAT("report %s", misuses[_i].arguments));
    EXITS(c, 2);
    CONTAINS(c.err, misuses[_i].message);
    ck_assert(!dc_path_exists("out"));
}
END_TEST

START_TEST(a_run_of_several_scenarios_has_an_index)
{
    EXITS(detcheck(FORMAT("run %s %s --out out", in_project("scenarios/moe-repeat.yaml"),
                          in_project("scenarios/tuning-import.yaml"))),
          0);
    CONTAINS(read_file("out/index.html"), "moe-repeat/report.html");
    CONTAINS(read_file("out/index.html"), "tuning-import/report.html");
}
END_TEST

void report_suite(TCase *tests)
{
    ADD_TABLE(junit_agrees_with_the_exit_status, outcomes);
    ADD(a_report_is_made_again_from_its_result_alone);
    ADD(hostile_text_stays_text);
    ADD(hostile_text_in_every_field_stays_text);
    ADD_LOOP(any_json_renders, 2);
    ADD(a_wide_heat_map_keeps_its_spike_and_many_fit_a_page);
    ADD(many_runs_and_huge_texts_are_cut_with_a_mark);
    ADD(the_index_says_when_a_scenario_first_failed_and_what_changed);
    ADD(a_history_is_bounded_and_keeps_the_onset);
    ADD_TABLE(a_history_that_cannot_be_read_is_left_alone, bad_histories);
    ADD(writers_side_by_side_lose_nothing);
    ADD(a_run_of_several_scenarios_has_an_index);
    ADD(names_in_a_result_reach_no_other_file);
    ADD_TABLE(bad_input_is_an_error_and_writes_nothing, misuses);
}
