#include "tests/sandbox.h"

#include <stdio.h>
#include <stdlib.h>

static int n_skipped;

void skip(int n_tests, const char *what, const char *why)
{
    printf("skipped: %d %s: %s\n", n_tests, what, why);
    n_skipped += n_tests;
}

static void add_suite(SRunner *runner, const char *name, void (*add_tests)(TCase *))
{
    Suite *suite = suite_create(name);
    TCase *tests = tcase_create(name);
    tcase_set_timeout(tests, 600); /* against hangs; no test measures speed */
    tcase_add_checked_fixture(tests, enter_sandbox, leave_sandbox);
    add_tests(tests);
    suite_add_tcase(suite, tests);
    srunner_add_suite(runner, suite);
}

int main(void)
{
    open_sandboxes();
    SRunner *runner = srunner_create(NULL);
#define ADD_SUITE(name) add_suite(runner, #name, name##_suite);
    EACH_SUITE(ADD_SUITE)
    fflush(stdout);
    srunner_run_all(runner, CK_ENV);
    int n_run = srunner_ntests_run(runner), n_failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    close_sandboxes();
    printf("%d passed, %d failed, %d skipped\n", n_run - n_failed, n_failed, n_skipped);
    return n_failed == 0 && n_run > 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
