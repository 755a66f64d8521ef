/* Disks that are full or read-only, and files that two checks write at once. A limit on the size of
 * files stands in for a full disk. */
#include "base/file.h"
#include "tests/sandbox.h"

#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>

static int count_files(const char *folder)
{
    dc_strings paths = { 0 };
    OK(dc_path_list(&paths, folder, "", &err));
    int n = paths.n;
    dc_strings_free(&paths);
    return n;
}

static const char *const unwritable[] = { "in-the-way", "/proc/sys" };

START_TEST(a_report_that_cannot_be_saved_is_an_error_and_goes_elsewhere)
{
    write_file("in-the-way", "a file");
    write_file("s.yaml", SHORT AGAIN);
    command c = detcheck_after("mkdir tmp && export TMPDIR=tmp",
                               FORMAT("run s.yaml --out %s", unwritable[_i]));
    EXITS(c, 2);
    CONTAINS(c.out, "identical");
    CONTAINS(c.err,
             _i ? "/proc/sys/result.json: cannot write" : "in-the-way: cannot make the folder");
    CONTAINS(c.err, "the report is in ");
    EXITS(detcheck("report tmp --out out"), 0);
}
END_TEST

/* In blocks of 512 bytes: less than a job, than a report, and than a recording. */
static const int room[] = { 1, 12, 100 };

START_TEST(a_full_disk_is_an_error_and_spoils_no_golden)
{
    write_file("s.yaml", TINY
               "prompts: [{random: {length: 200}}]\ngenerate: {max_tokens: 2}\ngolden: g/g.json\n");
    write_file("g/g.json", "{\"detcheck\": \"golden\"}");
    write_file("out/junit.xml", "an earlier pass");
    spare_coverage();
    command c =
        detcheck_after(FORMAT("ulimit -f %d", room[_i]), "run s.yaml --out out --update-golden");
    EXITS(c, 2);
    CONTAINS(c.err, "File too large");
    ck_assert_str_eq(read_file("g/g.json"), "{\"detcheck\": \"golden\"}");
    ck_assert_int_eq(count_files("g"), 1);
    ck_assert(!dc_path_exists("out/junit.xml") ||
              strstr(read_file("out/junit.xml"), "File too large"));
}
END_TEST

START_TEST(a_write_that_fails_leaves_the_old_file_and_no_draft)
{
    static const char bytes[1 << 20];
    write_file("f/file", "old");
    struct rlimit usual;
    getrlimit(RLIMIT_FSIZE, &usual);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){ sizeof bytes - 1, usual.rlim_max });
    dc_status st = dc_file_write("f/file", bytes, sizeof bytes, &(dc_error){ "" });
    setrlimit(RLIMIT_FSIZE, &usual);
    ck_assert_int_eq(st, DC_ERROR);
    ck_assert_str_eq(read_file("f/file"), "old");
    ck_assert_int_eq(count_files("f"), 1);
}
END_TEST

START_TEST(output_that_cannot_be_written_is_no_success)
{
    command c = detcheck("--version >/dev/full");
    EXITS(c, 2);
    CONTAINS(c.err, "cannot write to standard output");
}
END_TEST

START_TEST(checks_at_once_leave_one_whole_golden_and_one_whole_report)
{
    write_file("s.yaml", SHORT "golden: g/g.json\n");
    for (int tp = 1; tp <= 4; tp++)
        start_detcheck(FORMAT("run s.yaml --out both --update-golden --set engine.tp=%d", tp));
    for (int status; wait(&status) > 0;)
        ck_assert_int_eq(status, 0);
    EXITS(detcheck("run s.yaml --out out"), 0);
    EXITS(detcheck("report both --out again"), 0);
    ck_assert(dc_streq(read_file("both/report.html"), read_file("again/report.html")));
    ck_assert_int_eq(count_files("g") + count_files("both"),
                     1 + 4 + 2); /* with a history and its index */
}
END_TEST

START_TEST(another_file_of_ours_is_not_replaced_by_a_golden)
{
    write_file("t.json", "{\"detcheck\": \"tuning\"}");
    CONTAINS(run_scenario(SHORT "golden: t.json\n", "--update-golden").err,
             "t.json is not a golden");
}
END_TEST

void disk_suite(TCase *tests)
{
    ADD_TABLE(a_report_that_cannot_be_saved_is_an_error_and_goes_elsewhere, unwritable);
    ADD_TABLE(a_full_disk_is_an_error_and_spoils_no_golden, room);
    ADD(a_write_that_fails_leaves_the_old_file_and_no_draft);
    ADD(output_that_cannot_be_written_is_no_success);
    ADD(checks_at_once_leave_one_whole_golden_and_one_whole_report);
    ADD(another_file_of_ours_is_not_replaced_by_a_golden);
}
