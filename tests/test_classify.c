/* The one classifier: what each set of facts means, and what can never be called rounding. */
#include "harness/result/classify.h"
#include "tests/suites.h"

#define LOCATED .is_located = true
#define SOUND LOCATED, .is_sound = DC_YES
#define ACCOUNTED SOUND, .is_accounted_for = DC_YES

static const struct {
    const char *name;
    dc_facts facts;
    dc_class want;
    bool may_be_rounding;
} cases[] = {
    { "only outputs were seen", { false }, DC_UNKNOWN },
    { "other plans, and nothing more was tried", { LOCATED }, DC_UNKNOWN, true },
    { "the first row is sound, and the rest was not tried", { SOUND }, DC_UNKNOWN, true },
    { "pins remove it, but its row was not judged",
      { LOCATED, .is_accounted_for = DC_YES },
      DC_UNKNOWN,
      true },
    { "traces, all judged", { ACCOUNTED }, DC_REORDERING, true },
    { "replayed, audited and pinned", { ACCOUNTED, .is_repeatable = DC_YES }, DC_REORDERING, true },
    { "something is left", { SOUND, .is_accounted_for = DC_NO }, DC_UNKNOWN },
    { "a replay computed other values", { ACCOUNTED, .is_repeatable = DC_NO }, DC_UNKNOWN },
    { "a jump behind rounding", { ACCOUNTED, .jumps = true }, DC_UNKNOWN },
    { "a violation behind rounding", { ACCOUNTED, .is_violation = true }, DC_BUG },
    { "a NaN logprob, with no tensor on show", { .is_violation = true }, DC_BUG },
    { "equal inputs and plans, within the bound", { SOUND, .same_arithmetic = true }, DC_BUG },
    { "a race that no replay repeats",
      { LOCATED, .same_arithmetic = true, .is_repeatable = DC_NO },
      DC_BUG },
    { "another temperature",
      { LOCATED, .is_in_sampler = true, .same_sampler = DC_NO, .same_arithmetic = true },
      DC_SAMPLING },
    { "another temperature, and a wrong draw",
      { LOCATED, .is_violation = true, .is_in_sampler = true, .same_sampler = DC_NO },
      DC_BUG },
    { "a sampler that is not ours", { LOCATED, .is_in_sampler = true }, DC_SAMPLING },
    { "a server's tokens, from equal logprobs",
      { .is_in_sampler = true, .same_sampler = DC_NO },
      DC_SAMPLING },
    { "our sampler, with equal settings",
      { LOCATED, .is_in_sampler = true, .same_sampler = DC_YES },
      DC_BUG },
    { "another sampler behind rounding", { ACCOUNTED, .is_in_sampler = true }, DC_SAMPLING },
};

START_TEST(facts_decide_the_class)
{
    dc_class got = dc_classify(&cases[_i].facts);
    ck_assert_msg(got == cases[_i].want, "%s: %s", cases[_i].name, dc_class_names[got]);
    ck_assert_msg(dc_may_be_rounding(&cases[_i].facts) == cases[_i].may_be_rounding, "%s",
                  cases[_i].name);
}
END_TEST

START_TEST(of_all_sets_of_facts_only_a_whole_account_is_rounding)
{
    int n_reorderings = 0;
    for (int i = 0; i < 64 * 81; i++) {
        int t = i / 64;
        dc_facts f = { .is_violation = i & 1,
                       .is_located = i & 2,
                       .is_in_sampler = i & 4,
                       .same_arithmetic = i & 8,
                       .jumps = i & 16,
                       .survives_widening = i & 32,
                       .same_sampler = t % 3,
                       .is_repeatable = t / 3 % 3,
                       .is_sound = t / 9 % 3,
                       .is_accounted_for = t / 27 };
        if (f.is_violation || f.survives_widening) ck_assert_int_eq(dc_classify(&f), DC_BUG);
        if (dc_classify(&f) != DC_REORDERING) continue;
        n_reorderings++;
        ck_assert_int_eq(i % 64, 2);
        ck_assert(f.is_sound == DC_YES && f.is_accounted_for == DC_YES && f.is_repeatable != DC_NO);
    }
    ck_assert_int_eq(n_reorderings,
                     6); /* whatever the samplers (3), with or without a replay (2) */
}
END_TEST

void classify_suite(TCase *tests)
{
    ADD_TABLE(facts_decide_the_class, cases);
    ADD(of_all_sets_of_facts_only_a_whole_account_is_rounding);
}
