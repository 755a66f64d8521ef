/* The jobs that a diagnosis gives the engine: which it spares, and which must stay whole. */
#include "harness/check/check.h"
#include "tests/verdicts.h"

enum { MAX_JOBS = 64, WHOLE = 48, MATMUL = 1 << DC_OP_MATMUL, ATTENTION = 1 << DC_OP_ATTENTION };

#define TUNED TINY "engine: {numerics: tuned, backend: cpu, dtype: bf16}\n"

typedef struct {
    unsigned pin;
    int n_prompts, n_tokens;
    bool is_fresh, is_audited, is_wide;
} job_kind;

static job_kind jobs[MAX_JOBS];
static int n_jobs;
static dc_target engine;
static unsigned idle_pins; /* that the engine is not given */

static dc_status note_job(dc_outcome *out, dc_target *target, const dc_job *job,
                          const dc_watch *watch, dc_error *err)
{
    const dc_engine_settings *e = &job->settings.engine;
    ck_assert_int_lt(n_jobs, MAX_JOBS);
    jobs[n_jobs++] = (job_kind){ e->tuned ? e->pin : ~0U,
                                 job->requests.n,
                                 job->requests.at[0].generate.max_tokens,
                                 job->worker != DC_SHARED_WORKER,
                                 job->audit.ops == ~0U,
                                 e->dtype == DC_FP32 };
    dc_job given = *job;
    given.settings.engine.pin &= ~idle_pins;
    return engine.run(out, target, &given, watch, err);
}

/* Its one finding, which is a reordering. */
static const json_t *diagnose(const char *yaml)
{
    write_file("s.yaml", FORMAT("%sprompts: [What is deep learning?]\n"
                                "generate: {max_tokens: %d, ignore_eos: true}\n"
                                "diagnose: {threshold: false, shrink: false, budget: 3000}\n",
                                yaml, WHOLE));
    dc_scenario *scenario;
    dc_inputs inputs;
    dc_target *target;
    OK(dc_scenario_load(&scenario, "s.yaml", NULL, &err));
    OK(dc_inputs_load(&inputs, scenario, NULL, &err));
    OK(dc_target_open(&target, scenario, &inputs, ".", &err));
    engine = *target;
    target->run = note_job;
    n_jobs = 0;
    json_t *result = kept_json(dc_check_on(target, scenario, &inputs,
                                           &(dc_check_options){ .command = "", .folder = "." }));
    target->close(target);
    dc_inputs_release(&inputs);
    dc_scenario_free(scenario);
    ck_assert_int_eq(count(result, "findings"), 1);
    const json_t *f = item(result, "findings", 0);
    ck_assert_str_eq(string_at(f, "class"), "reordering");
    return f;
}

/* An `n_tokens` of 0 is any number below the whole. */
static int count_jobs(job_kind like)
{
    int n = 0;
    for (const job_kind *j = jobs; j < jobs + n_jobs; j++)
        n += j->pin == like.pin && j->n_prompts == like.n_prompts &&
             (like.n_tokens ? j->n_tokens == like.n_tokens : j->n_tokens < WHOLE) &&
             j->is_fresh == like.is_fresh && j->is_audited == like.is_audited &&
             j->is_wide == like.is_wide;
    return n;
}

START_TEST(the_verdict_and_the_fix_rest_on_whole_runs_that_are_made_once)
{
    const json_t *f = diagnose(TUNED "vary: {batch: [1, 4, 9]}\n");
    ck_assert_str_eq(json_text_at(f, "fix.pin"), "[\"matmul\", \"attention\"]");
    ck_assert(json_equal(field_at(f, "accounted.pinned"), field_at(f, "fix.pin")));
    ck_assert_int_eq(count_jobs((job_kind){ 0, 1, WHOLE, .is_audited = true }), 3);
    ck_assert_int_eq(count_jobs((job_kind){ 0, 1, WHOLE, .is_audited = true, .is_wide = true }), 3);
    ck_assert_int_eq(count_jobs((job_kind){ MATMUL | ATTENTION, 1, WHOLE }), 3);
    ck_assert_int_eq(count_jobs((job_kind){ MATMUL | ATTENTION, 2, WHOLE, .is_fresh = true }), 3);
    ck_assert_int_eq(count_jobs((job_kind){ ~0U, 1, WHOLE }), 0);
}
END_TEST

START_TEST(a_trial_that_differs_early_is_not_made_whole)
{
    const json_t *f = diagnose(TUNED "vary: {batch: [1, 4]}\n");
    ck_assert_int_eq(count_jobs((job_kind){ ATTENTION, 1 }), 2);
    ck_assert_int_eq(count_jobs((job_kind){ ATTENTION, 1, WHOLE }), 0);
    ck_assert_int_eq(count_jobs((job_kind){ 0, 2 }), 2);
    ck_assert_int_eq(count_jobs((job_kind){ 0, 2, WHOLE }), 0);
    ck_assert_int_eq(int_at(f, "fix.held_out.diverged_before"), 2);
}
END_TEST

/* Attention's plans differ many tokens before its results do. */
START_TEST(a_brief_trial_that_agrees_frees_no_pin)
{
    const json_t *f = diagnose(TUNED "vary: {batch: [1, 4]}\n");
    ck_assert_int_eq(count_jobs((job_kind){ MATMUL, 1 }), 2);
    ck_assert_int_eq(count_jobs((job_kind){ MATMUL, 1, WHOLE }), 2);
    CONTAINS(json_text_at(f, "fix.pin"), "attention");
}
END_TEST

/* There a prompt that ends early would give the next one other neighbours. */
START_TEST(held_out_prompts_under_traffic_are_whole)
{
    diagnose(TUNED "vary: {traffic: [none, {concurrency: 3}]}\n");
    ck_assert_int_eq(count_jobs((job_kind){ 0, 2 }), 0);
    ck_assert_int_eq(count_jobs((job_kind){ 0, 2, WHOLE }), 2);
}
END_TEST

START_TEST(what_the_first_pins_leave_is_tried_with_all_ops_pinned)
{
    idle_pins = ATTENTION;
    const json_t *f = diagnose(TUNED "vary: {batch: [1, 4]}\n");
    idle_pins = 0;
    ck_assert_int_eq(count_jobs((job_kind){ ~0U, 1, WHOLE }), 2);
    ck_assert_int_eq(count(f, "accounted.pinned"), __builtin_popcount(DC_COMMON_PINS));
    ck_assert(is_null_at(f, "fix"));
}
END_TEST

START_TEST(an_all_reduce_behind_a_reordered_matmul_is_among_the_first_pins)
{
    const json_t *f = diagnose(TUNED "vary: {batch: [1, 4], tp: [4]}\n");
    CONTAINS(json_text_at(f, "accounted.pinned"), "allreduce");
    ck_assert_int_eq(count_jobs((job_kind){ ~0U, 1, WHOLE }), 0);
}
END_TEST

void cost_suite(TCase *tests)
{
    ADD(the_verdict_and_the_fix_rest_on_whole_runs_that_are_made_once);
    ADD(a_trial_that_differs_early_is_not_made_whole);
    ADD(a_brief_trial_that_agrees_frees_no_pin);
    ADD(held_out_prompts_under_traffic_are_whole);
    ADD(what_the_first_pins_leave_is_tried_with_all_ops_pinned);
    ADD(an_all_reduce_behind_a_reordered_matmul_is_among_the_first_pins);
}
