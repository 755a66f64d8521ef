/* From findings, errors, the golden and `expect` to the exit status. */
#include "harness/result/verdict.h"
#include "tests/sandbox.h"

#define BATCH "{'axis': 'batch', 'class': 'unknown', 'tensor': 'layers.2.q', 'layer': 2}"
#define BUG "{'axis': 'tp', 'class': 'bug'}"
#define IDENTICAL "{'verdict': 'identical'}"
#define DIVERGED "{'verdict': 'diverged'}"

static const struct {
    const char *result, *expect, *verdict;
    int status;
} cases[] = {
    { "{}", IDENTICAL, "identical", 0 },
    { "{}", DIVERGED, "identical", 1 },
    { "{'comparisons': 0}", IDENTICAL, "error", 2 },
    { "{'golden': {'status': 'mismatch'}}", IDENTICAL, "identical", 1 },
    { "{'findings': [" BATCH "]}", IDENTICAL, "diverged", 1 },
    { "{'findings': [" BATCH "]}", DIVERGED, "diverged", 0 },
    { "{'findings': [" BATCH "], 'golden': {'status': 'mismatch'}}", DIVERGED, "diverged", 1 },
    { "{'findings': [" BATCH "], 'errors': ['a crash']}", DIVERGED, "error", 2 },
    { "{'findings': [" BATCH "]}", "{'verdict': 'diverged', 'tensor': 'q', 'layer': 2}", "diverged",
      0 },
    { "{'findings': [" BATCH "]}", "{'verdict': 'diverged', 'layer': 1}", "diverged", 1 },
    { "{'findings': [" BATCH "]}", "{'verdict': 'diverged', 'axis': ['tp', 'batch']}", "diverged",
      0 },
    { "{'findings': [" BATCH "]}", "{'verdict': 'diverged', 'rank': 0}", "diverged", 1 },
    { "{'findings': [{'excused': true}]}", IDENTICAL, "diverged", 0 },
    { "{'findings': [{'excused': true}, " BATCH "]}", IDENTICAL, "diverged", 1 },
    { "{'findings': [{'excused': true}]}", "{'verdict': 'diverged', 'class': 'bug'}", "diverged",
      1 },
    { "{'findings': [{'excused': true, 'layer': 2}, {'excused': true}]}",
      "{'verdict': 'diverged', 'layer': 2}", "diverged", 0 },
    { "{'findings': [{'excused': true}], 'shard': {}}", "{'verdict': 'diverged', 'class': 'bug'}",
      "diverged", 0 },
    { "{'findings': [" BUG "]}", DIVERGED, "diverged", 1 },
    { "{'findings': [" BUG "]}", "{'verdict': 'diverged', 'axis': 'tp'}", "diverged", 1 },
    { "{'findings': [" BUG "]}", "{'verdict': 'diverged', 'class': 'bug'}", "diverged", 0 },
    { "{'findings': [" BUG ", " BATCH "]}", "{'verdict': 'diverged', 'class': 'bug'}", "diverged",
      1 },
};

static json_t *parse(const char *text)
{
    char *quoted = FORMAT("%s", text);
    for (char *c = quoted; (c = strchr(c, '\''));)
        *c = '"';
    return kept_json(json_loads(quoted, 0, NULL));
}

static json_t *settled(const char *fields, const char *expect)
{
    json_t *result = parse("{'comparisons': 1, 'errors': [], 'findings': []}");
    ck_assert_int_eq(json_object_update(result, parse(fields)), 0);
    dc_verdict_settle(result, parse(expect));
    return result;
}

START_TEST(the_exit_status_follows_the_rules)
{
    json_t *result = settled(cases[_i].result, cases[_i].expect);
    ck_assert_str_eq(string_at(result, "verdict"), cases[_i].verdict);
    ck_assert_int_eq(int_at(result, "exit_status"), cases[_i].status);
}
END_TEST

START_TEST(bugs_come_first)
{
    json_t *result = settled("{'findings': [" BATCH ", " BUG "]}", DIVERGED);
    ck_assert_int_eq(count(result, "findings"), 2);
    ck_assert_str_eq(string_at(item(result, "findings", 0), "class"), "bug");
}
END_TEST

void verdict_suite(TCase *tests)
{
    ADD_TABLE(the_exit_status_follows_the_rules, cases);
    ADD(bugs_come_first);
}
