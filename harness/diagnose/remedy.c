/* Fixes for a server or a command, of which we can change only the launch. */
#include "harness/diagnose/confirm.h"
#include "harness/diagnose/follow.h"
#include "harness/scenario/launch.h"

/* Chance decides some differences, so it takes as many tries as would show one 19 times in 20.
 * Those are passes, unless each process gives the same in all its passes. */
static void add_tries(dc_case *c, const dc_finding *f)
{
    enum { LEAST_TRIES = 3, MOST_TRIES = 60 };
    double rate = fmax(f->n_odd, 1) / (fmax(f->n_alike, 1) + 1);
    int n = (int)fmin(ceil(log(0.05) / log1p(-rate)), MOST_TRIES);
    int *tries = dc_streq(f->axis, "restarts") && !f->ids[DC_RUN].pass ? &c->restarts : &c->repeats;
    *tries = DC_MAX(*tries, n);
    c->repeats = DC_MAX(c->repeats, LEAST_TRIES);
}

static dc_case launched_with(dc_case c, const dc_vars *change)
{
    for (int run = 0; run < c.n_runs; run++)
        for (int i = 0; i < change->n; i++)
            dc_vars_set(&c.runs[run].vars, change->names[i], change->values[i], &(dc_error){ "" });
    return c;
}

/* A launch may keep a variation from taking place, as a batch limit of 1 does. Any other error
 * leaves something uncompared. */
static bool holds_in(const dc_trial *t)
{
    return t && dc_trial_agrees(t) &&
           json_array_size(dc_json_at(t->runner.result, "errors")) ==
               json_object_size(t->runner.idle);
}

/* As a shell would take it. */
static json_t *describe_start(const dc_case *changed)
{
    dc_launch launch;
    dc_launch_read(&launch, changed->runner->scenario, &changed->runs[0].vars, NULL,
                   &(dc_error){ "" });
    dc_text line = { 0 };
    if (launch.env.n) dc_text_puts(&line, "env");
    for (int i = 0; i < launch.env.n; i++)
        dc_text_add_shell_word(&line, launch.env.at[i]);
    char *command = dc_launch_command(&launch);
    dc_text_printf(&line, "%s%s", line.size ? " " : "", command);
    json_t *json = dc_json_from_string(line.bytes);
    free(command);
    free(line.bytes);
    dc_launch_release(&launch);
    return json;
}

static json_t *describe_fix(const dc_case *c, const dc_vars *change, const dc_trial *own,
                            int passes)
{
    json_t *set = json_object(), *prevented = json_array(), *idle;
    for (int i = 0; i < change->n; i++) {
        char *key = dc_format(DC_VARS_PREFIX "%s", change->names[i]);
        dc_json_extend(set, dc_fix_set(c, key, key, dc_node_to_literal(change->values[i])));
        free(key);
    }
    const char *id;
    json_object_foreach (own->runner.idle, id, idle)
        dc_json_add_line(prevented, "%s", dc_json_string(idle, "axis"));
    dc_case changed = launched_with(*c, change);
    json_t *fix = dc_fix_describe(c, set, own);
    dc_json_extend(
        fix, json_pack("{sb so si so*}", "prevents_variation", own->runner.idle != NULL, "prevents",
                       prevented, "passes", passes, "start",
                       c->runner->target->can.schedules_itself ? describe_start(&changed) : NULL));
    return fix;
}

static bool try_var(dc_case c, const dc_vars *change, bool may_serialise)
{
    add_tries(&c, c.finding);
    dc_trial *own = dc_fix_try(launched_with(c, change), 0);
    bool is_serial = dc_trial_has_errors(own);
    dc_trial *other = holds_in(own) && (may_serialise || !is_serial)
                          ? dc_fix_try(launched_with(c, change), 1)
                          : NULL;
    bool holds = holds_in(other) && (is_serial || !dc_trial_has_errors(other));
    if (holds) {
        json_t *fix = describe_fix(&c, change, own, c.repeats);
        json_object_set_new(fix, "held_out", dc_fix_describe_held_out(&c, 1));
        dc_finding_add(c.finding, "fix", fix);
    }
    dc_trial_free(other);
    dc_trial_free(own);
    return holds;
}

static bool is_first_use(const dc_run_spec *runs, const dc_run_spec *run, const char *name,
                         const dc_node *value)
{
    while (dc_vars_get(&runs->settings.vars, name) != value)
        runs++;
    return runs == run;
}

/* One that keeps the variation from taking place is the last resort. */
void dc_try_other_launches(const dc_case *c)
{
    const dc_run_spec *runs = c->runner->scenario->matrix.runs.at;
    for (int may_serialise = 0; may_serialise < 2; may_serialise++) {
        for (const dc_run_spec *run = runs; run < runs + c->runner->scenario->matrix.runs.n;
             run++) {
            const dc_vars *vars = &run->settings.vars;
            for (int i = 0; i < vars->n; i++) {
                const dc_node *own = dc_vars_get(&c->runs[0].vars, vars->names[i]);
                bool is_axis = own != dc_vars_get(&c->runs[c->n_runs - 1].vars, vars->names[i]);
                if (own != vars->values[i] && !is_axis &&
                    is_first_use(runs, run, vars->names[i], vars->values[i]) &&
                    try_var(*c, &(dc_vars){ 1, { vars->names[i] }, { vars->values[i] } },
                            may_serialise))
                    return;
            }
        }
    }
}

static const dc_run *baseline_of(const dc_run *run)
{
    return run->against ? baseline_of(run->against) : run;
}

static bool is_under(const dc_runner *r, const dc_finding *f, const dc_run *baseline)
{
    return baseline_of(dc_runner_run_of(r, f, DC_RUN))->spec == baseline->spec;
}

/* In output tokens a second, over all runs of a baseline that have several requests open. */
static double throughput_of(const dc_runner *r, const dc_run *baseline)
{
    double n_tokens[2] = { 0 }, seconds[2] = { 0 };
    for (int i = 0; i < r->runs.n; i++) {
        const dc_run *run = r->runs.at[i];
        if (run->role != DC_AS_WRITTEN || baseline_of(run) != baseline) continue;
        bool is_loaded =
            run->settings.engine.batch + run->settings.workload.traffic.concurrency > 1;
        double own = dc_json_number(run->outcome.observed, "step_seconds");
        seconds[is_loaded] += own;
        n_tokens[is_loaded] += own * dc_json_number(run->outcome.observed, "tokens_per_second");
    }
    return n_tokens[seconds[1] > 0] / seconds[seconds[1] > 0];
}

static void describe_outcome(json_t *row, const dc_trial *t, const char *if_diverged, dc_error *why)
{
    const json_t *error = json_array_get(dc_json_at(t ? t->runner.result : NULL, "errors"), 0);
    json_t *runs = json_array();
    for (int i = 0; t && i < t->findings.n; i++)
        dc_json_add_line(runs, "%s", t->findings.at[i]->ids[DC_RUN].run);
    const char *status = holds_in(t) ? "confirmed" : t && t->findings.n ? if_diverged : "error";
    dc_json_extend(row, json_pack("{ss so}", "status", status, "diverges_in", runs));
    if (dc_streq(status, "error"))
        json_object_set_new(row, "error",
                            dc_json_from_string(error ? json_string_value(error) : why->message));
}

/* It must pass the scenario as that stands, and then the `longer` one on other prompts. Returns
 * the fix, or NULL. */
static json_t *try_remedy(json_t *row, const dc_case *whole, const dc_case *longer,
                          const dc_vars *change)
{
    dc_error why = { "" };
    dc_case changed = launched_with(*whole, change);
    changed.why = &why;
    dc_trial *own = dc_fix_try(changed, 0), *other = NULL;
    describe_outcome(row, own, "diverged", &why);
    double before = throughput_of(whole->runner, whole->sources[0]),
           after = own ? throughput_of(&own->runner, own->runner.runs.at[0]) : 0;
    if (before > 0 && after > 0)
        dc_json_extend(row, json_pack("{s[oo] so}", "tokens_per_second", dc_json_rounded(before, 3),
                                      dc_json_rounded(after, 3), "throughput",
                                      dc_json_rounded(after / before, 3)));
    changed.repeats = longer->repeats;
    changed.restarts = longer->restarts;
    if (holds_in(own))
        describe_outcome(row, other = dc_fix_try(changed, 1), "diverged_on_others", &why);
    json_t *fix = holds_in(other) ? describe_fix(whole, change, own, longer->repeats) : NULL;
    dc_trial_free(other);
    dc_trial_free(own);
    return fix;
}

static void remedy_group(const dc_runner *r, const dc_findings *findings, const dc_run *baseline)
{
    dc_case whole = { r,
                      .runs = { baseline->settings },
                      .sources = { baseline },
                      .n_runs = 1,
                      .repeats = r->scenario->matrix.repeats,
                      .prompts = { 0, r->inputs->prompts.n },
                      .is_whole = true };
    for (int i = findings->n - 1; i >= 0; i--) {
        if (!is_under(r, findings->at[i], baseline)) continue;
        dc_case own = dc_case_of(r, whole.finding = findings->at[i], 2);
        whole.restarts = DC_MAX(whole.restarts, own.restarts);
        whole.repeats = DC_MAX(whole.repeats, own.repeats);
    }
    if (!whole.finding) return;
    dc_case longer = whole;
    for (int i = 0; i < findings->n; i++)
        if (is_under(r, findings->at[i], baseline)) add_tries(&longer, findings->at[i]);
    const dc_node *remedies = r->scenario->diagnose.remedies;
    json_t *fix = NULL;
    for (int i = 0; i < dc_node_count(remedies); i++) {
        dc_vars change = { 0 };
        dc_vars_read(&change, dc_node_at(remedies, i), &(dc_error){ "" });
        json_t *row = json_pack("{ss so ss}", "baseline", baseline->id, "vars",
                                dc_vars_to_json(&change), "status", "not_tried");
        if (!fix && dc_runner_has_time(r)) {
            char line[64];
            snprintf(line, sizeof line, "trying remedy %d of %d", i + 1, dc_node_count(remedies));
            dc_progress_say(r->progress, line);
            fix = try_remedy(row, &whole, &longer, &change);
            if (fix)
                dc_progress_say(r->progress,
                                "it works; checking that the other prompts differ without it");
        }
        json_array_append_new(dc_json_at(r->result, "remedies"), row);
    }
    if (fix) json_object_set_new(fix, "held_out", dc_fix_describe_held_out(&whole, 1));
    for (int i = 0; fix && i < findings->n; i++)
        if (is_under(r, findings->at[i], baseline))
            json_object_set(findings->at[i]->details, "fix", fix);
    json_decref(fix);
}

void dc_try_remedies(const dc_runner *r, const dc_findings *findings)
{
    if (!r->scenario->diagnose.remedies || !findings->n) return;
    json_object_set_new(r->result, "remedies", json_array());
    for (int i = 0; i < r->runs.n; i++)
        if (r->runs.at[i]->role == DC_AS_WRITTEN && !r->runs.at[i]->against)
            remedy_group(r, findings, r->runs.at[i]);
}
