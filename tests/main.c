#include "tests/sandbox.h"

#include <stdio.h>
#include <stdlib.h>

static int n_skipped_in_suite;
static const char *why_skipped;

void skip(int n_tests, const char *why)
{
    n_skipped_in_suite += n_tests;
    why_skipped = why;
}

/* Returns the number of its tests that cannot run here. */
static int add_suite(SRunner *runner, const char *name, void (*add_tests)(TCase *))
{
    if (getenv("CK_RUN_SUITE") && !dc_streq(getenv("CK_RUN_SUITE"), name)) return 0;
    Suite *suite = suite_create(name);
    TCase *tests = tcase_create(name);
    tcase_set_timeout(tests, 600); /* against hangs; no test measures speed */
    tcase_add_checked_fixture(tests, enter_sandbox, leave_sandbox);
    n_skipped_in_suite = 0;
    add_tests(tests);
    if (n_skipped_in_suite)
        printf("Skipping %d of the suite '%s': %s\n", n_skipped_in_suite, name, why_skipped);
    suite_add_tcase(suite, tests);
    srunner_add_suite(runner, suite);
    return n_skipped_in_suite;
}

int main(void)
{
    open_sandboxes();
    SRunner *runner = srunner_create(NULL);
    int n_skipped = 0;
#define ADD_SUITE(name) n_skipped += add_suite(runner, #name, name##_suite);
    EACH_SUITE(ADD_SUITE)
    fflush(stdout);
    srunner_run_all(runner, CK_ENV);
    int n_run = srunner_ntests_run(runner), n_failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    close_sandboxes();
    printf("%d passed, %d failed, %d skipped\n", n_run - n_failed, n_failed, n_skipped);
    return n_failed == 0 && n_run > 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
