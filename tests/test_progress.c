/* What is shown while a check runs, on a made-up clock. */
#include "harness/check/check.h"
#include "harness/cli/meter.h"
#include "tests/sandbox.h"

static const char *shown(dc_meter *m, const char *label, double fraction, double now,
                         bool is_terminal)
{
    dc_text text = { 0 };
    dc_meter_update(&text, m, label, fraction, now, is_terminal);
    return kept(dc_text_take(&text));
}

START_TEST(a_log_gets_the_time_left_and_a_line_every_half_minute)
{
    static const struct {
        double now, fraction;
        const char *label, *line;
    } reports[] = {
        { 1, 0, "a", "" },
        { 10, 0.001, "a", "" },
        { 11, 0.001, "a", "a: 0%, 2.8 h left\n" },
        { 31, 0.1, "b", "b: 10%, 4 min left\n" },
        { 60, 0.5, "b", "" },
        { 61, -1, "", "b: 50%, 60 s left\n" },
        { 91, 0, "next", "next\n" },
        { 121, 0.75, "next", "next: 75%, 10 s left\n" },
        { 151, -1, "", "next: 75%, 20 s left\n" },
        { 181, 1, "\033", "\\x1b: 100%\n" },
    };
    dc_meter m = { 0 };
    for (int i = 0; i < DC_COUNT(reports); i++)
        ck_assert_str_eq(shown(&m, reports[i].label, reports[i].fraction, reports[i].now, false),
                         reports[i].line);
}
END_TEST

START_TEST(a_terminal_gets_one_bar_that_is_wiped_at_the_end)
{
    dc_meter m = { 0 };
    ck_assert_str_eq(shown(&m, "a", 0, 1, true), "");
    ck_assert_str_eq(shown(&m, "a", 0.25, 2, true), "\r\033[K[#####               ]  25% a");
    ck_assert_str_eq(shown(&m, "a", 0.5, 9, true),
                     "\r\033[K[##########          ]  50%, 8 s left a");
    ck_assert_int_eq(strlen(shown(&m, FORMAT("%0200d", 0), 0.5, 10, true)),
                     strlen("\r\033[K") + 79);
    ck_assert_str_eq(shown(&m, NULL, 1, 11, true), "\r\033[K");
}
END_TEST

static void check_part(void *n_seen, const char *label, double fraction)
{
    if (!label) return;
    bool is_second = strstr(label, "run 2 of 2");
    ck_assert_msg(is_second ? fraction >= 0.5 : fraction <= 0.5, "%s: %g", label, fraction);
    *(int *)n_seen += is_second;
}

START_TEST(progress_is_that_of_all_runs)
{
    write_file("s.yaml", SHORT AGAIN);
    dc_scenario *scenario;
    OK(dc_scenario_load(&scenario, "s.yaml", NULL, &err));
    int n_seen = 0;
    json_t *result;
    dc_check_options options = { .folder = "out",
                                 .command = "",
                                 .progress = &(dc_progress){ check_part, &n_seen } };
    OK(dc_check(&result, scenario, &options, &err));
    ck_assert_str_eq(string_at(kept_json(result), "verdict"), "identical");
    ck_assert_int_gt(n_seen, 0);
    dc_scenario_free(scenario);
}
END_TEST

void progress_suite(TCase *tests)
{
    ADD(a_log_gets_the_time_left_and_a_line_every_half_minute);
    ADD(a_terminal_gets_one_bar_that_is_wiped_at_the_end);
    ADD(progress_is_that_of_all_runs);
}
