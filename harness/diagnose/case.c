#include "harness/diagnose/case.h"

#include "base/file.h"
#include "harness/diagnose/brief.h"
#include "harness/diagnose/merge.h"
#include "harness/diagnose/scenario_of_case.h"
#include "harness/runner/group.h"
#include "harness/scenario/emit.h"

/* Such a run is made from its neighbour's settings, or tokens, so it cannot be a baseline. */
static bool is_derived(const dc_run *run)
{
    return run->settings.workload.schedule || run->settings.workload.decode_vs_prefill;
}

static void add_run(dc_case *c, const dc_run *run)
{
    c->sources[c->n_runs] = run;
    dc_settings *settings = &c->runs[c->n_runs++];
    *settings = run->settings;
    if (!c->finding->was_seen_inside) return;
    settings->probing = DC_PROBED_EAGERLY;
    settings->torch.widen |= c->finding->facts.survives_widening;
}

dc_case dc_case_of(const dc_runner *r, dc_finding *f, int max_runs)
{
    const dc_run *run = dc_runner_run_of(r, f, DC_RUN);
    bool is_repeats = dc_streq(f->axis, "repeats");
    bool has_passes =
        !r->target->can.replay || is_repeats || f->violation_pass > 0 || f->ids[DC_RUN].pass;
    dc_case c = { r, f, .restarts = dc_streq(f->axis, "restarts") ? DC_MAX(f->n_restarts, 2) : 1,
                  .repeats = DC_MAX(has_passes ? r->scenario->matrix.repeats : 1, 1 + is_repeats),
                  .prompts = { 0, r->inputs->prompts.n } };
    if (!dc_setting_find(f->axis)) {
        while (is_derived(run) && !dc_setting_find(run->spec->axis))
            run = run->against;
        c.axis = is_derived(run) ? run->spec->axis : NULL;
        if (c.axis) add_run(&c, run->against);
        add_run(&c, run);
        return c;
    }
    c.axis = f->axis;
    bool is_reversed = f->guilty == 1U << DC_AGAINST && !is_derived(run);
    add_run(&c, is_reversed ? run : dc_neighbour_of(r, f));
    add_run(&c, is_reversed ? dc_neighbour_of(r, f) : run);
    for (int i = 0; i < f->others.n && c.n_runs < max_runs && !is_reversed; i++)
        add_run(&c, r->runs.at[f->others.at[i]]);
    return c;
}

/* Variables that are secrets are left to the environment of whoever runs it. */
static void hide_secrets(json_t *json, const dc_scenario *scenario)
{
    json_t *env = dc_json_at(dc_json_at(json, dc_target_names[scenario->target]), "env"), *value;
    const char *name;
    void *next;
    json_object_foreach_safe (env, next, name, value)
        if (dc_is_secret_name(name)) json_object_del(env, name);
    dc_secrets_hide_in_json(json, &scenario->secrets);
}

void dc_case_write(dc_text *out, const dc_case *c, bool hides_secrets)
{
    json_t *own = dc_scenario_of_case(c), *scenario = json_deep_copy(own);
    json_decref(own);
    if (hides_secrets) hide_secrets(scenario, c->runner->scenario);
    dc_yaml_emit(out, scenario);
    json_decref(scenario);
}

static dc_status load(dc_trial *t, const dc_case *c, dc_error *err)
{
    dc_text text = { 0 };
    dc_case_write(&text, c, false);
    char *path = dc_path_resolve(c->runner->folder, "repro.yaml");
    dc_status st = dc_scenario_parse(&t->scenario, path, &text, NULL, err);
    free(path);
    free(text.bytes);
    return st == DC_OK ? dc_inputs_load_like(&t->inputs, t->scenario, c->runner->inputs, err) : st;
}

/* False unless all runs were made. */
static bool run(dc_trial *t, const dc_case *c, dc_depth depth)
{
    const dc_runner *outer = c->runner;
    const dc_finding *f = c->finding;
    unsigned own_op = f->violation_pass >= 0 && f->place.op >= 0 ? 1U << f->place.op : 0;
    t->scenario->diagnose = outer->scenario->diagnose;
    t->scenario->diagnose.audit = depth > DC_TO_LOCATE || own_op;
    t->runner = (dc_runner){ .outer = outer,
                             .scenario = t->scenario,
                             .inputs = &t->inputs,
                             .target = outer->target,
                             .folder = outer->folder,
                             .progress = outer->progress,
                             .depth = depth,
                             .audited_ops = depth == DC_TO_LOCATE ? own_op
                                            : t->scenario->audits ? ~0U
                                                                  : 0,
                             .deadline = outer->deadline,
                             .result = dc_result_blank("", "", outer->compare),
                             .worker = c->confirms ? DC_FRESH_WORKER : DC_SHARED_WORKER,
                             .compare = outer->compare,
                             .is_compare_settled = true };
    dc_findings found = { 0 };
    dc_judge_and_merge(&t->findings, &t->runner, &found,
                       dc_group_run(&found, &t->runner, 0, false));
    dc_findings_put_bugs_first(&t->findings);
    for (int i = 0; i < t->scenario->matrix.runs.n; i++)
        if (!t->runner.runs.at[i]->outcome.json) return false;
    return dc_runner_has_time(outer);
}

static dc_trial *try_whole(const dc_case *c, dc_depth depth)
{
    dc_trial *t = dc_alloc(1, sizeof *t);
    dc_error why = { "the time for the diagnosis ran out" };
    if (dc_runner_has_time(c->runner) && load(t, c, &why) == DC_OK && run(t, c, depth)) return t;
    for (int i = t->runner.runs.n - 1; i >= 0; i--)
        if (dc_json_at(t->runner.runs.at[i]->entry, "error"))
            dc_error_set(&why, "%s", dc_json_string(t->runner.runs.at[i]->entry, "error"));
    if (c->why) *c->why = why;
    dc_trial_free(t);
    return NULL;
}

/* A target that judges its own ops does so only in a trial that classifies. */
dc_trial *dc_case_try(const dc_case *c, dc_depth depth)
{
    if (depth != DC_TO_LOCATE) return try_whole(c, depth);
    if (dc_case_shows_ops(c) && c->finding->facts.is_violation) depth = DC_TO_CLASSIFY;
    dc_case brief = *c;
    brief.max_tokens = dc_brief_tokens(c);
    dc_trial *t = brief.max_tokens ? try_whole(&brief, depth) : NULL;
    if (dc_brief_settles(c, t)) return t;
    dc_trial_free(t);
    return try_whole(c, depth);
}

void dc_trial_free(dc_trial *t)
{
    if (!t) return;
    dc_findings_release(&t->findings);
    json_decref(t->runner.result);
    dc_runner_release(&t->runner);
    dc_inputs_release(&t->inputs);
    dc_scenario_free(t->scenario);
    free(t);
}

bool dc_trial_agrees(const dc_trial *t)
{
    return t && !t->findings.n;
}

bool dc_trial_has_errors(const dc_trial *t)
{
    return t && json_array_size(dc_json_at(t->runner.result, "errors"));
}

/* A trial that only locates makes no replay, so there a reordering is what its plans look like. */
const dc_finding *dc_case_shown_in(const dc_case *c, const dc_trial *t)
{
    dc_symptom own = dc_symptom_of(c->finding);
    for (int i = 0; t && i < t->findings.n; i++) {
        const dc_finding *found = t->findings.at[i];
        dc_symptom symptom = dc_symptom_of(found);
        if (t->runner.depth == DC_TO_LOCATE && own.class == DC_REORDERING &&
            dc_may_be_rounding(&found->facts))
            symptom.class = DC_REORDERING;
        if (dc_same_symptom(own, symptom) && dc_streq(own.axis, symptom.axis)) return found;
    }
    return NULL;
}
