#include "harness/target/worker/work.h"
#include "tests/platform.h"
#include "tests/sandbox.h"

#include <fnmatch.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* Tests are dealt into shares, and each share runs in a process on one core: engines on two cores
 * would mostly wait for each other's threads. Many tests sleep, so a core takes two at a time. */
enum { MAX_CORES = 4, PER_CORE = 2, N_SHARES = 47 };

static int share, n_dealt, n_skipped_in_suite, n_left_out;
static const char *why_skipped;

bool is_dealt_here(void)
{
    return n_dealt++ % N_SHARES == share;
}

void add_tests(TCase *tests, const TTest *test, int first, int end)
{
    const char *pattern = getenv("TESTS");
    if (pattern && fnmatch(pattern, test->name, FNM_EXTMATCH) != 0) return;
    for (int i = first; i < end; i++)
        if (is_dealt_here()) tcase_add_loop_test(tests, test, i, i + 1);
}

bool is_thorough(void)
{
    return dc_streq(getenv("THOROUGH"), "1");
}

void add_sample(TCase *tests, const TTest *test, int first, int end, int stride)
{
    for (int i = first; i < end; i++) {
        if (is_thorough() || (i - first) % stride == 0)
            add_tests(tests, test, i, i + 1);
        else
            n_left_out++;
    }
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
    if (n_skipped_in_suite && share == 0)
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
    if (n_left_out && share == 0)
        printf("Skipping %d long cases, which THOROUGH=1 runs\n", n_left_out);
    t.n_skipped += n_left_out;
    fflush(stdout);
    srunner_run_all(runner, getenv("CK_VERBOSITY") ? CK_ENV : CK_SILENT);
    t.n_run = srunner_ntests_run(runner);
    t.n_failed = srunner_ntests_failed(runner);
    if (t.n_failed) srunner_print(runner, CK_NORMAL);
    srunner_free(runner);
    close_sandboxes();
    return t;
}

static pid_t start_share(tally *out, int core)
{
    *out = (tally){ 1, 1 }; /* unless it reports */
    pid_t pid = fork();
    if (pid != 0) return pid;
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(core, &one);
    sched_setaffinity(0, sizeof one, &one);
    *out = run_share();
    exit(EXIT_SUCCESS);
}

/* Returns how many did not end well. */
static int run_shares(tally *shares)
{
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return 1;
    struct {
        int core;
        pid_t pid;
    } slots[MAX_CORES * PER_CORE];
    int n_slots = 0, n_lost = 0, status;
    for (int core = 0; core < CPU_SETSIZE && n_slots < DC_COUNT(slots); core++)
        for (int i = 0; i < PER_CORE && CPU_ISSET(core, &allowed); i++, n_slots++, share++) {
            slots[n_slots].core = core;
            slots[n_slots].pid = start_share(&shares[share], core);
        }
    for (pid_t pid; (pid = wait(&status)) > 0; n_lost += status != 0)
        for (int i = 0; i < n_slots && share < N_SHARES; i++)
            if (slots[i].pid == pid) {
                slots[i].pid = start_share(&shares[share], slots[i].core);
                share++;
            }
    return n_lost;
}

int main(int argc, char **argv)
{
    if (argc == 2 && !strcmp(argv[1], "worker")) return dc_worker_main(); /* that a test started */
    if (is_chosen("hardware")) why_no_hardware(&(int){ 0 });              /* once, for all shares */
    tally *shares = mmap(NULL, sizeof(tally[N_SHARES]), PROT_READ | PROT_WRITE,
                         MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shares == MAP_FAILED) return EXIT_FAILURE;
    tally all = { .n_failed = run_shares(shares) };
    for (int i = 0; i < N_SHARES; i++)
        all = (tally){ all.n_run + shares[i].n_run, all.n_failed + shares[i].n_failed,
                       shares[i].n_skipped };
    printf("%d passed, %d failed, %d skipped\n", all.n_run - all.n_failed, all.n_failed,
           all.n_skipped);
    return all.n_failed == 0 && all.n_run > 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
