#include "harness/check/check.h"

#include "base/clock.h"
#include "harness/check/autosave.h"
#include "harness/check/commit.h"
#include "harness/check/golden.h"
#include "harness/check/reference.h"
#include "harness/check/shards.h"
#include "harness/diagnose/diagnose.h"
#include "harness/result/verdict.h"
#include "harness/runner/evidence.h"
#include "harness/runner/group.h"

typedef struct {
    dc_runner runner;
    const dc_check_options *options;
    json_t *golden; /* to hold the baselines to, or to add them to; or NULL */
    dc_outputs reference;
} check;

static bool compares_something(const dc_scenario *scenario, const dc_prompts *prompts)
{
    bool has_copies = false;
    for (int i = 0; i < prompts->n; i++)
        has_copies = has_copies || prompts->at[i].original != i;
    return has_copies || scenario->audits || scenario->reference || scenario->golden ||
           scenario->matrix.repeats > 1 || dc_group_end(&scenario->matrix, 0) > 1;
}

static void set_golden_status(json_t *result, const char *status)
{
    json_object_set_new(dc_json_at(result, "golden"), "status", json_string(status));
}

static void save_golden(const dc_runner *r, json_t *golden, bool is_steady)
{
    const char *path = r->scenario->golden;
    dc_error err;
    dc_secrets_hide_in_json(golden, &r->scenario->secrets);
    set_golden_status(r->result, "refused");
    if (json_array_size(dc_json_at(r->result, "errors")))
        dc_result_note(r->result, "%s was not written, since the check was not complete", path);
    else if (!is_steady)
        dc_result_error(r->result,
                        "%s was not written: the baseline disagrees with its own repeats", path);
    else if (dc_json_save(path, golden, &err) != DC_OK)
        dc_result_error(r->result, "%s", err.message);
    else
        set_golden_status(r->result, "updated");
}

static void check_groups(check *c)
{
    dc_runner *r = &c->runner;
    const dc_matrix_spec *matrix = &r->scenario->matrix;
    dc_diagnoser diagnoser = { r, dc_json_int(c->options->shard, "index") };
    json_t *departures = json_array();
    bool update = c->options->update_golden, all_ran = true, all_steady = true;
    for (int first = 0; first < matrix->runs.n; first = dc_group_end(matrix, first)) {
        dc_findings found = { 0 };
        dc_run *baseline = dc_group_run(&found, r, first, update);
        dc_diagnose_group(&diagnoser, &found, baseline);
        bool ran = baseline->outcome.json;
        if (ran && c->golden) (update ? dc_golden_add : dc_golden_compare)(c->golden, r, baseline);
        if (ran && r->scenario->reference)
            json_array_append_new(departures, dc_reference_compare(r, &c->reference, baseline));
        all_ran = all_ran && ran;
        all_steady = all_steady && !baseline->is_unsteady;
        dc_runner_drop_outputs(r, baseline->index);
    }
    if (!c->options->shard) dc_note_idle_settings(r->result);
    dc_diagnose_finish(&diagnoser);
    json_array_extend(dc_json_at(r->result, "findings"), departures);
    json_decref(departures);
    dc_excuse_idle_runs(r);
    if (dc_is_interrupted()) dc_result_error(r->result, "the check was interrupted");
    if (update) save_golden(r, c->golden, all_steady);
    if (all_ran && dc_streq(dc_json_string(r->result, "golden.status"), "unchecked"))
        set_golden_status(r->result, "match");
}

static dc_status load_standards(check *c, dc_error *err)
{
    const dc_runner *r = &c->runner;
    if (c->options->update_golden) c->golden = dc_golden_new(r);
    dc_status st = r->scenario->golden && !c->golden ? dc_golden_load(&c->golden, r, err) : DC_OK;
    if (st != DC_OK) set_golden_status(r->result, st == DC_NOT_FOUND ? "missing" : "unusable");
    DC_TRY(st);
    return r->scenario->reference ? dc_reference_load(&c->reference, r->scenario->reference, err)
                                  : DC_OK;
}

json_t *dc_check_on(dc_target *target, const dc_scenario *scenario, const dc_inputs *inputs,
                    const dc_check_options *options)
{
    json_t *result = dc_result_new(scenario, inputs, options->command);
    check c = { { .scenario = scenario,
                  .inputs = inputs,
                  .target = target,
                  .folder = options->folder,
                  .progress = options->progress,
                  .depth = DC_TO_EXPLAIN,
                  .audited_ops = scenario->audits ? ~0U : 0,
                  .result = result,
                  .compare = scenario->compare },
                options };
    json_object_set(result, "shard", options->shard);
    dc_autosave autosave;
    if (options->save) dc_autosave_start(&autosave, &c.runner, options->save);
    dc_error err;
    if (load_standards(&c, &err) == DC_OK) {
        dc_catch_interrupts();
        check_groups(&c);
    } else {
        dc_result_error(result, "%s", err.message);
    }
    json_object_set_new(result, "launches", json_integer(c.runner.n_launches));
    if (target->sum_up) dc_json_extend(result, target->sum_up(target));
    dc_verdict_settle(result, scenario->expect);
    dc_outputs_release(&c.reference);
    json_decref(c.golden);
    dc_runner_release(&c.runner);
    return result;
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
    dc_inputs inputs;
    dc_status st = dc_inputs_load(&inputs, scenario, options->progress, err);
    if (st == DC_OK && !compares_something(scenario, &inputs.prompts))
        st = dc_fail(err,
                     "%s: there is nothing to compare: give 'vary' an axis with two values, or "
                     "restarts or repeats, or name a 'golden', or set 'audit: true'",
                     scenario->path);
    dc_target *target;
    if (st == DC_OK) st = dc_target_open(&target, scenario, &inputs, options->folder, err);
    if (st == DC_OK && options->shard) dc_shard_begin(options->shard, scenario, &inputs);
    if (st == DC_OK) {
        *result = dc_check_on(target, scenario, &inputs, options);
        target->close(target);
        dc_secrets_hide_in_json(*result, &scenario->secrets);
        json_object_set_new(dc_json_at(*result, "environment"), "commit",
                            dc_commit_of(scenario->folder));
        json_object_set_new(*result, "seconds", dc_json_rounded(dc_seconds() - start, 4));
    }
    dc_progress_show(options->progress, NULL, 1);
    dc_inputs_release(&inputs);
    return st;
}
