/* suites.h: the list of test suites, and the shorthand that they are written in. */
#ifndef DC_SUITES_H
#define DC_SUITES_H

#include "base/status.h"

#include <check.h>
#include <stdbool.h>
#include <string.h>

/* Each adds its tests to `tests`. CK_RUN_SUITE=name runs one alone. */
#define EACH_SUITE(X) \
    X(arith)          \
    X(ops)            \
    X(tensor_cores)   \
    X(text)           \
    X(checkpoint)     \
    X(gguf)           \
    X(hash)           \
    X(layers)         \
    X(graph)          \
    X(engine)         \
    X(divergence)     \
    X(stream)         \
    X(classify)       \
    X(verdict)        \
    X(verdict_cases)  \
    X(trace_verdicts) \
    X(trace_causes)   \
    X(evidence)       \
    X(run)            \
    X(report)         \
    X(progress)       \
    X(nightly)        \
    X(overrides)      \
    X(bounds)         \
    X(faults)         \
    X(audit)          \
    X(diagnosis)      \
    X(cost)           \
    X(sampler)        \
    X(serving)        \
    X(families)       \
    X(quantised)      \
    X(speculation)    \
    X(tuning)         \
    X(shards)         \
    X(threads)        \
    X(limits)         \
    X(formats)        \
    X(snapshots)      \
    X(false_pass)     \
    X(disk)           \
    X(spelling)       \
    X(input)          \
    X(golden)         \
    X(process)        \
    X(workers)        \
    X(capacity)       \
    X(mpi)            \
    X(server)         \
    X(replies)        \
    X(url)            \
    X(overlap)        \
    X(command)        \
    X(trace)          \
    X(mismatch)       \
    X(patterns)       \
    X(no_gpu)         \
    X(gpu)            \
    X(cublas)         \
    X(doctor)         \
    X(hardware)       \
    X(simulator)

#define DECLARE_SUITE(name) void name##_suite(TCase *tests);
EACH_SUITE(DECLARE_SUITE)

/* Tests for _i in [first, end). They are dealt out among several processes. */
void add_tests(TCase *tests, const TTest *test, int first, int end);

bool is_dealt_here(void); /* the next test, if Check's own calls add it */

#define ADD(test) add_tests(tests, test, 0, 1)
#define ADD_LOOP(test, n) add_tests(tests, test, 0, n)
#define ADD_TABLE(test, table) ADD_LOOP(test, DC_COUNT(table))

/* Long tests of many cases. Without THOROUGH=1, which CI sets, only every `stride`th is run. */
void add_sample(TCase *tests, const TTest *test, int first, int end, int stride);
bool is_thorough(void);
#define ADD_SAMPLE(test, n, stride) add_sample(tests, test, 0, n, stride)

/* Says that `n_tests` cannot run on this machine, and counts them in the summary. */
void skip(int n_tests, const char *why);

/* Runs a test for _i in [first, end), or skips those if there is a reason to. */
#define ADD_UNLESS(why_not, test, first, end) \
    ((why_not) ? skip((end) - (first), why_not) : add_tests(tests, test, first, end))

/* `err` is the dc_error of the test. */
#define OK(call)                                                       \
    do {                                                               \
        dc_error err = { { 0 } };                                      \
        dc_status status_ = (call);                                    \
        ck_assert_msg(status_ == DC_OK, "%s: %s", #call, err.message); \
    } while (0)

#define CONTAINS(text, part)                                                                \
    do {                                                                                    \
        const char *text_ = (text), *part_ = (part);                                        \
        ck_assert_msg(*part_ &&strstr(text_, part_), "expected \"%s\" in:\n%.3000s", part_, \
                      text_);                                                               \
    } while (0)

#endif
