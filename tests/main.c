#include "tests/sandbox.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_PROCESSES = 4 };

static int process, n_processes, n_dealt, n_skipped_in_suite;
static const char *why_skipped;

void add_tests(TCase *tests, const TTest *test, int first, int end)
{
    for (int i = first; i < end; i++)
        if (n_dealt++ % n_processes == process) tcase_add_loop_test(tests, test, i, i + 1);
}

void skip(int n_tests, const char *why)
{
    n_skipped_in_suite += n_tests;
    why_skipped = why;
}

static bool is_chosen(const char *suite)
{
    const char *only = getenv("CK_RUN_SUITE"), *without = getenv("WITHOUT_SUITES");
    const char *named = without ? strstr(without, suite) : NULL;
    return (!only || dc_streq(only, suite)) && !(named && (named == without || named[-1] == ' '));
}

/* Returns the number of its tests that cannot run here. */
static int add_suite(SRunner *runner, const char *name, void (*fill)(TCase *))
{
    if (!is_chosen(name)) return 0;
    Suite *suite = suite_create(name);
    TCase *tests = tcase_create(name);
    tcase_set_timeout(tests, 600); /* against hangs; no test measures speed */
    tcase_add_checked_fixture(tests, enter_sandbox, leave_sandbox);
    n_skipped_in_suite = 0;
    fill(tests);
    if (n_skipped_in_suite && process == 0)
        printf("Skipping %d of the suite '%s': %s\n", n_skipped_in_suite, name, why_skipped);
    suite_add_tcase(suite, tests);
    srunner_add_suite(runner, suite);
    return n_skipped_in_suite;
}

typedef struct {
    int n_run, n_failed, n_skipped;
} tally;

static tally run_share(void)
{
    open_sandboxes();
    SRunner *runner = srunner_create(NULL);
    tally t = { 0 };
#define ADD_SUITE(name) t.n_skipped += add_suite(runner, #name, name##_suite);
    EACH_SUITE(ADD_SUITE)
    fflush(stdout);
    srunner_run_all(runner, getenv("CK_VERBOSITY") ? CK_ENV : CK_SILENT);
    t.n_run = srunner_ntests_run(runner);
    t.n_failed = srunner_ntests_failed(runner);
    if (t.n_failed) srunner_print(runner, CK_NORMAL);
    srunner_free(runner);
    close_sandboxes();
    return t;
}

int main(void)
{
    n_processes = (int)DC_MIN(sysconf(_SC_NPROCESSORS_ONLN), MAX_PROCESSES);
    tally *shares = mmap(NULL, sizeof(tally[MAX_PROCESSES]), PROT_READ | PROT_WRITE,
                         MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shares == MAP_FAILED) return EXIT_FAILURE;
    for (process = 0; process < n_processes; process++) {
        shares[process] = (tally){ 1, 1 }; /* unless it reports */
        if (fork() != 0) continue;
        shares[process] = run_share();
        return EXIT_SUCCESS;
    }
    tally all = { 0 };
    for (int status; wait(&status) > 0;)
        all.n_failed += status != 0;
    for (int i = 0; i < n_processes; i++)
        all = (tally){ all.n_run + shares[i].n_run, all.n_failed + shares[i].n_failed,
                       shares[i].n_skipped };
    printf("%d passed, %d failed, %d skipped\n", all.n_run - all.n_failed, all.n_failed,
           all.n_skipped);
    return all.n_failed == 0 && all.n_run > 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
