#include "harness/diagnose/case.h"

#include "base/clock.h"
#include "harness/check/check.h"
#include "harness/diagnose/scenario_of_case.h"
#include "harness/scenario/emit.h"

/* Such a run is made from its neighbour's settings, or tokens, so it cannot be a baseline. */
static bool is_derived(const dc_run_spec *run)
{
    return run->settings.workload.schedule || run->settings.workload.decode_vs_prefill;
}

static void add_run(dc_case *c, const dc_run_spec *run)
{
    c->ids[c->n_runs] = run->id;
    c->runs[c->n_runs++] = run->settings;
}

dc_case dc_case_of(const dc_session *s, const dc_cause *cause, int max_runs)
{
    const json_t *f = cause->finding;
    const char *axis = dc_json_string(f, "axis"), *side = dc_json_string(f, "side");
    const dc_run_spec *specs = s->scenario->matrix.runs.at, *run = cause->runs.at[0];
    bool has_passes = !s->subject->model || dc_streq(axis, "repeats") ||
                      dc_json_int(f, "violation.pass") || dc_json_int(f, "pass");
    dc_case c = {
        f, .restarts = dc_streq(axis, "restarts") ? DC_MAX(dc_json_int(f, "flaky.of"), 2) : 1,
        .repeats =
            DC_MAX(has_passes ? s->scenario->matrix.repeats : 1, 1 + dc_streq(axis, "repeats")),
        .prompts = { 0, s->subject->prompts.n }
    };
    if (dc_setting_find(axis) && dc_streq(side, "against") && !is_derived(run)) {
        c.axis = axis;
        add_run(&c, run);
        add_run(&c, cause->against);
    } else if (dc_setting_find(axis)) {
        c.axis = axis;
        add_run(&c, cause->against);
        for (int i = 0; i < cause->runs.n && c.n_runs < max_runs; i++)
            add_run(&c, cause->runs.at[i]);
    } else {
        for (; is_derived(run) && !dc_setting_find(run->axis); run = &specs[run->against])
            continue;
        c.axis = is_derived(run) ? run->axis : NULL;
        if (c.axis) add_run(&c, &specs[run->against]);
        add_run(&c, run);
    }
    return c;
}

void dc_case_write(dc_text *out, const dc_session *s, const dc_case *c)
{
    json_t *scenario = dc_scenario_of_case(s, c);
    dc_yaml_emit(out, scenario);
    json_decref(scenario);
}

bool dc_has_time(const dc_session *s)
{
    return dc_seconds() < s->options.deadline && !dc_is_interrupted();
}

static bool all_ran(const json_t *result)
{
    size_t i;
    const json_t *run;
    json_array_foreach (dc_json_at(result, "runs"), i, run)
        if (!dc_json_at(run, "observed")) return false;
    return true;
}

static json_t *check(const dc_session *s, const dc_case *c, dc_check_options options)
{
    if (!dc_has_time(s)) return NULL;
    dc_text text = { 0 };
    dc_case_write(&text, s, c);
    char *path = dc_path_resolve(s->options.folder, "repro.yaml");
    dc_scenario *scenario;
    dc_subject subject = { 0 };
    dc_error invalid;
    json_t *result = NULL;
    options.update_golden = false;
    options.is_nested = true;
    if (dc_scenario_parse(&scenario, path, &text, NULL, &invalid) == DC_OK &&
        dc_subject_load_like(&subject, scenario, s->subject, &invalid) == DC_OK) {
        scenario->compare = s->compare;
        scenario->diagnose = (dc_diagnosis){ .audit = !options.is_trial,
                                             .coverage = s->scenario->diagnose.coverage };
        result = dc_check_subject(scenario, &subject, &options);
    }
    dc_subject_release(&subject);
    dc_scenario_free(scenario);
    free(path);
    free(text.bytes);
    if (all_ran(result) && dc_has_time(s)) return result;
    json_decref(result);
    return NULL;
}

json_t *dc_case_try(const dc_session *s, const dc_case *c)
{
    dc_check_options options = s->options;
    options.is_trial = true;
    options.audited_ops = dc_json_at(c->finding, "violation")
                              ? 1U << dc_name_index(dc_op_names, dc_json_string(c->finding, "op"))
                              : 0;
    return check(s, c, options);
}

json_t *dc_case_check(const dc_session *s, const dc_case *c)
{
    dc_check_options options = s->options;
    options.audited_ops = 0;
    return check(s, c, options);
}

/* A trial makes no replay, so there a reordering is what its plans make it look like. */
const json_t *dc_case_shows(const dc_case *c, const json_t *result)
{
    size_t i;
    json_t *found;
    json_array_foreach (dc_json_at(result, "findings"), i, found) {
        json_t *presumed = json_copy(found);
        if (dc_finding_is(found, "unknown") && !dc_json_at(found, "missing") &&
            dc_finding_is(c->finding, "reordering"))
            json_object_set_new(presumed, "class", json_string("reordering"));
        bool is_same = dc_same_symptom(c->finding, presumed) &&
                       dc_streq(dc_json_string(c->finding, "axis"), dc_json_string(found, "axis"));
        json_decref(presumed);
        if (is_same) return found;
    }
    return NULL;
}
