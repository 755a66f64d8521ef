#include "harness/check/check.h"

#include "base/clock.h"
#include "harness/check/commit.h"
#include "harness/check/evidence.h"
#include "harness/check/golden.h"
#include "harness/check/group.h"
#include "harness/check/keeper.h"
#include "harness/check/reference.h"
#include "harness/check/result.h"
#include "harness/check/shards.h"
#include "harness/check/verdict.h"
#include "harness/diagnose/diagnose.h"

static int end_of_group(const dc_matrix_spec *matrix, int first)
{
    int end = first + 1;
    while (end < matrix->runs.n && matrix->runs.at[end].against >= 0)
        end++;
    return end;
}

static bool compares_something(const dc_scenario *scenario, const dc_prompts *prompts)
{
    bool has_copies = false;
    for (int i = 0; i < prompts->n; i++)
        has_copies = has_copies || prompts->at[i].original != i;
    return has_copies || scenario->audits || scenario->reference || scenario->golden ||
           scenario->matrix.repeats > 1 || end_of_group(&scenario->matrix, 0) > 1;
}

static void set_golden_status(dc_session *s, const char *status)
{
    json_object_set_new(dc_json_at(s->result, "golden"), "status", json_string(status));
}

static void hold_to_golden(dc_session *s, const json_t *golden, const dc_run *baseline)
{
    dc_result_count(s->result, s->subject->prompts.n);
    dc_result_count(baseline->json, s->subject->prompts.n);
    if (dc_streq(dc_json_string(s->result, "golden.status"), "mismatch")) return;
    json_t *details = dc_golden_compare(s, golden, baseline);
    if (!details) return;
    set_golden_status(s, "mismatch");
    dc_json_extend(dc_json_at(s->result, "golden"), details);
}

static void save_golden(dc_session *s, const json_t *golden, bool is_steady)
{
    dc_error err;
    set_golden_status(s, "refused");
    if (json_array_size(dc_json_at(s->result, "errors")))
        dc_session_note(s, "%s was not written, since the check was not complete",
                        s->scenario->golden);
    else if (!is_steady)
        dc_session_error(s, "%s was not written: the baseline disagrees with its own repeats",
                         s->scenario->golden);
    else if (dc_json_save(s->scenario->golden, golden, &err) != DC_OK)
        dc_session_error(s, "%s", err.message);
    else
        set_golden_status(s, "updated");
}

/* `golden` is the one to hold the baselines to, the one to add them to, or NULL. */
static void check_groups(dc_session *s, json_t *golden, bool update, const json_t *reference)
{
    const dc_matrix_spec *matrix = &s->scenario->matrix;
    json_t *departures = json_array();
    bool all_ran = true, all_steady = true;
    for (int first = 0, end; first < matrix->runs.n; first = end) {
        end = end_of_group(matrix, first);
        dc_run baseline = dc_group_check(s, first, end, update);
        bool ran = baseline.outcome.json;
        if (ran && update) dc_golden_add(golden, s, &baseline);
        if (ran && golden && !update) hold_to_golden(s, golden, &baseline);
        if (ran && reference) dc_reference_compare(departures, s, reference, &baseline);
        all_ran = all_ran && ran;
        all_steady = all_steady && !baseline.is_unsteady;
        dc_outcome_release(&baseline.outcome);
        dc_outcome_release(&baseline.replay);
    }
    if (!s->options.shard) dc_note_idle_settings(s);
    dc_diagnose_causes(s);
    json_array_extend(dc_json_at(s->result, "findings"), departures);
    json_decref(departures);
    if (dc_is_interrupted()) dc_session_error(s, "the check was interrupted");
    dc_secrets_hide_in_json(golden, &s->scenario->secrets);
    if (update) save_golden(s, golden, all_steady);
    if (all_ran && dc_streq(dc_json_string(s->result, "golden.status"), "unchecked"))
        set_golden_status(s, "match");
}

static void run_session(dc_session *s, bool update)
{
    json_t *golden = update ? dc_golden_new(s) : NULL;
    dc_error err;
    dc_status st = s->scenario->golden && !update ? dc_golden_load(&golden, s, &err) : DC_OK;
    json_t *reference = NULL;
    if (st != DC_OK) set_golden_status(s, st == DC_NOT_FOUND ? "missing" : "unusable");
    if (st == DC_OK && s->scenario->reference)
        st = dc_reference_load(&reference, s->scenario->reference, &err);
    if (st == DC_OK) {
        dc_catch_interrupts();
        check_groups(s, golden, update, reference);
    } else {
        dc_session_error(s, "%s", err.message);
    }
    json_decref(reference);
    json_decref(golden);
}

json_t *dc_check_subject(const dc_scenario *scenario, const dc_subject *subject,
                         const dc_check_options *options)
{
    dc_session s = { scenario, subject, *options,
                     dc_result_new(scenario, subject, options->command), scenario->compare };
    s.is_compare_settled = options->is_nested; /* by the check that this one is a part of */
    if (scenario->audits && !options->is_trial) s.options.audited_ops = ~0U;
    json_object_set(s.result, "shard", options->is_nested ? NULL : options->shard);
    dc_keeper keeper;
    if (options->keep && !options->is_nested) dc_keeper_start(&keeper, &s);
    run_session(&s, options->update_golden);
    json_object_set_new(s.result, "launches", json_integer(s.n_launches));
    dc_verdict_settle(s.result, scenario->expect);
    return s.result;
}

dc_status dc_check(json_t **result, dc_scenario *scenario, const dc_check_options *options,
                   dc_error *err)
{
    *result = NULL;
    if (options->update_golden && !scenario->golden)
        return dc_fail(err, "%s: --update-golden needs a 'golden' path in the scenario",
                       scenario->path);
    if (options->update_golden && options->shard)
        return dc_fail(err,
                       "a golden holds every baseline, so --update-golden cannot go with --shard");
    if (options->update_golden) DC_TRY(dc_golden_check_replaceable(scenario->golden, err));
    double start = dc_seconds();
    dc_subject subject;
    dc_status st = dc_subject_load(&subject, scenario, options->progress, err);
    if (st == DC_OK && !compares_something(scenario, &subject.prompts))
        st = dc_fail(err,
                     "%s: there is nothing to compare: give 'vary' an axis with two values, or "
                     "restarts or repeats, or name a 'golden', or set 'audit: true'",
                     scenario->path);
    dc_check_options own = *options;
    if (st == DC_OK) st = dc_target_open(&own.target, scenario, &subject, options->folder, err);
    if (st == DC_OK && options->shard) dc_shard_begin(options->shard, scenario, &subject);
    if (st == DC_OK) {
        *result = dc_check_subject(scenario, &subject, &own);
        own.target->close(own.target);
        dc_secrets_hide_in_json(*result, &scenario->secrets);
        json_object_set_new(dc_json_at(*result, "environment"), "commit",
                            dc_commit_of(scenario->folder));
        json_object_set_new(*result, "seconds", dc_json_rounded(dc_seconds() - start, 4));
    }
    dc_progress_show(options->progress, NULL, 1);
    dc_subject_release(&subject);
    return st;
}
