#include "harness/runner/group.h"

#include "base/clock.h"
#include "harness/runner/entry.h"
#include "harness/runner/evidence.h"
#include "harness/runner/substance.h"

#include <string.h>

typedef struct {
    dc_runner *r;
    dc_findings *found;
    dc_run *baseline;
} group;

int dc_group_end(const dc_matrix_spec *matrix, int first)
{
    int end = first + 1;
    while (end < matrix->runs.n && matrix->runs.at[end].against >= 0)
        end++;
    return end;
}

/* `like` is the run whose tactics it must have, or the run itself. */
static dc_status execute(dc_runner *r, dc_run *run, const dc_run *like, const char *purpose,
                         int n_passes, dc_error *err)
{
    dc_job job = dc_runner_job(r, like, n_passes);
    job.audit.ops = r->audited_ops;
    double start = dc_seconds();
    dc_status st = dc_runner_launch(r, run, &job, purpose, err);
    r->run_seconds += dc_seconds() - start;
    if (st != DC_OK) dc_result_error(r->result, "%s: %s", run->id, err->message);
    if (st == DC_OK && !dc_demand_outputs(r, run)) {
        dc_outcome_release(&run->outcome);
        st = dc_fail(err, "its outputs cannot be compared");
    }
    return st;
}

/* True if they differ. The finding is kept only if it `is_news`. */
static bool differ(group *g, const dc_run *against, const dc_run *run, const char *axis,
                   bool is_news)
{
    dc_finding *f = dc_runner_compare(g->r, against, run, axis);
    bool counts = dc_finding_counts(f);
    if (f && is_news)
        DC_PUSH(*g->found, f);
    else
        dc_finding_free(f);
    return counts;
}

/* Runs that agree under different plans may not on other prompts, which a fix has to own up to. */
static void note_other_plans(const dc_runner *r, dc_run *run)
{
    for (int prompt = 0; prompt < r->inputs->prompts.n && run->still_varies < 0; prompt++) {
        dc_side a = dc_runner_side(r, run->against, 0, prompt),
                b = dc_runner_side(r, run, 0, prompt);
        run->still_varies = dc_first_op_with_other_plans(&a.track, &b.track);
    }
}

static const dc_anomaly_record *next_anomaly(const dc_run *run, const dc_anomaly_record *previous)
{
    return run && run->outcome.recording
               ? dc_recording_next(run->outcome.recording, DC_RECORD_ANOMALY, previous)
               : NULL;
}

/* One that the neighbour has at the same tap has been reported already. */
static bool has_anomalies(group *g, const dc_run *run)
{
    for (const dc_anomaly_record *a = NULL; (a = next_anomaly(run, a));) {
        bool is_known = false;
        for (const dc_anomaly_record *b = NULL; (b = next_anomaly(run->against, b));)
            is_known |= a->kind == b->kind && a->tap == b->tap;
        if (is_known) continue;
        dc_output_id id = dc_runner_id(g->r, run, a->request);
        dc_side side = dc_runner_side(g->r, run, id.pass, id.prompt);
        dc_finding *f = dc_finding_new(a->kind ? DC_FOUND_RANKS_DISAGREE : DC_FOUND_NOT_FINITE,
                                       run->spec->axis, (dc_output_id){ 0 }, id);
        dc_site site = { a->tap, a->position };
        if (side.track.n_ranks)
            dc_plans_examine(f, &(dc_pair){ NULL, { side, side } }, site);
        else
            dc_modules_place(f, &side.track, site);
        json_array_remove(dc_json_at(f->details, "plans"), 1);
        f->place.rank = a->rank;
        DC_PUSH(*g->found, f);
    }
    return next_anomaly(run, NULL);
}

/* Minus infinity is a probability of 0, which a sampler's cut can give. */
static bool has_nan(const dc_doubles *logprobs, int first)
{
    for (int i = first; i < logprobs->n; i++)
        if (!(logprobs->at[i] < INFINITY)) return true;
    return false;
}

/* A prompt's first token has no logprob, and some engines write NaN for that. */
static bool has_nan_logprob(group *g, const dc_run *run)
{
    for (int i = 0; i < run->outcome.outputs.n; i++) {
        const dc_output *o = &run->outcome.outputs.at[i];
        if (!has_nan(&o->logprobs, 0) && !has_nan(&o->prompt_logprobs, 1)) continue;
        DC_PUSH(*g->found, dc_finding_new(DC_FOUND_NOT_FINITE, NULL, (dc_output_id){ 0 },
                                          dc_runner_id(g->r, run, i)));
        return true;
    }
    return false;
}

/* Only the first run to name a file writes it; those that vary it inherit the name. */
static void export_tuning(dc_runner *r, const dc_run *run)
{
    const char *name = run->settings.tuning.export;
    if (!name || (run->against && dc_streq(name, run->against->settings.tuning.export))) return;
    char *path = dc_scenario_path(r->scenario, r->folder, name);
    dc_error err = { "it needs tuned matmuls and autotune" };
    if (run->outcome.tuning_export && dc_json_save(path, run->outcome.tuning_export, &err) == DC_OK)
        dc_result_note(r->result, "the tactics of %s were exported to %s", run->id, path);
    else
        dc_result_error(r->result, "%s: no tuning file was exported: %s", run->id, err.message);
    free(path);
}

/* Repeats and copies that differ in a run with another finding tell the same story again, unless
 * that finding looked at one pass only. Returns whether anything is wrong with the run. */
static bool compare(group *g, dc_run *run)
{
    dc_runner *r = g->r;
    const char *axis = run->spec->axis;
    dc_demand_evidence(r, run);
    bool varies = run->against && differ(g, run->against, run, axis, true);
    run->is_unsteady = differ(g, run, run, "repeats", r->target->can.replay || !varies);
    bool splits = differ(g, run, run, "copies", !varies && !run->is_unsteady);
    if (varies && dc_streq(axis, "restarts")) run->against->is_unsteady = true;
    if (run->against && !varies && r->depth == DC_TO_LOCATE && r->target->can.record)
        note_other_plans(r, run);
    bool is_odd = has_anomalies(g, run) || has_nan_logprob(g, run) ||
                  dc_first_violation(run->outcome.audit, ~0U) >= 0;
    return varies || run->is_unsteady || splits || is_odd;
}

/* Its axis could not be blamed for anything, and a server is spared the load. */
static bool is_futile(const dc_runner *r, const dc_run *run)
{
    return r->target->can.schedules_itself && r->depth == DC_TO_EXPLAIN && run->against &&
           run->against->against && run->against->is_unsteady;
}

/* False if nothing is wrong with it, nor in need of a closer look. */
static bool run_and_compare(group *g, dc_run *run)
{
    dc_runner *r = g->r;
    const dc_matrix_spec *matrix = &r->scenario->matrix;
    dc_entry_begin(r, run, run->against, run->spec->axis);
    if ((run->against && !run->against->outcome.json) || dc_is_interrupted()) return false;
    if (is_futile(r, run)) {
        dc_result_note(
            r->result,
            "%s was skipped, since %s already gives different answers when it is repeated", run->id,
            run->against->id);
        return false;
    }
    dc_error err;
    double start = dc_seconds();
    char *purpose = dc_format("%srun %d of %d,", r->outer ? "a trial of the diagnosis, " : "",
                              (int)(run->spec - matrix->runs.at) + 1, matrix->runs.n);
    dc_status st = execute(r, run, run, purpose, matrix->repeats, &err);
    free(purpose);
    json_object_set_new(run->entry, "seconds",
                        json_real(round((dc_seconds() - start) * 1000) / 1000));
    if (st != DC_OK) {
        dc_entry_set_status(run, "error");
        json_object_set_new(run->entry, "error", dc_json_from_string(err.message));
        return false;
    }
    dc_entry_add_outcome(r, run);
    export_tuning(r, run);
    int n_found = g->found->n;
    bool is_wrong = compare(g, run);
    dc_entry_set_status(run, is_wrong ? "diverged" : run->against ? "identical" : "baseline");
    return is_wrong || g->found->n > n_found;
}

static bool blames_an_axis(const dc_finding *f)
{
    return f->kind == DC_FOUND_DIFFERENCE && dc_finding_counts(f) && dc_setting_find(f->axis);
}

/* One that disagrees is one more restart, and joins the runs. */
static void run_control(group *g, dc_run *run, bool keeps_tactics)
{
    dc_runner *r = g->r;
    dc_run *control = dc_runner_add_like(r, run, DC_CONTROL);
    int stem = (int)(strlen(run->id) - (run->against ? 0 : strlen("baseline")));
    free(control->id);
    control->id = dc_format("%.*s%scontrol", stem, run->id, run->against ? "," : "");

    /* Where timing has a say, it gets several passes, if each can start cold. */
    bool needs_one =
        r->target->can.replay || dc_streq(dc_json_string(run->outcome.observed, "cache"), "fresh");
    int repeats = r->scenario->matrix.repeats, n_passes = needs_one ? 1 : DC_MAX(repeats, 2);
    if (r->target->can.schedules_itself && repeats == 2)
        n_passes = 1; /* three in all, as with one */
    run->is_unsteady = execute(r, control, keeps_tactics ? run : control, "running", n_passes,
                               &(dc_error){ "" }) != DC_OK;
    if (run->is_unsteady) return;
    const char *axis = r->target->can.restart ? "restarts" : "repeats";
    run->is_unsteady = differ(g, run, control, axis, true);
    json_array_append_new(
        dc_json_at(r->result, "controls"),
        json_pack("{ss ss sO?}", "run", run->id, "status",
                  run->is_unsteady ? "diverged" : "identical", "pid",
                  r->target->can.restart ? dc_json_at(control->outcome.observed, "pid") : NULL));
    if (!run->is_unsteady) return;
    dc_entry_begin(r, control, run, axis);
    dc_entry_add_outcome(r, control);
    dc_entry_set_status(control, "diverged");
}

/* How many findings blame an axis for a difference from `run`: `axis`, or any if that is NULL. */
static int count_blame(const group *g, const dc_run *run, const char *axis)
{
    int n = 0;
    for (int i = 0; i < g->found->n; i++) {
        const dc_finding *f = g->found->at[i];
        n += blames_an_axis(f) && f->ids[DC_AGAINST].index == run->index &&
             (!axis || dc_streq(f->axis, axis));
    }
    return n;
}

/* A tuning file is meant to give the bits of the very run that exported it, so where only that is
 * in question, the control has the same tactics. */
static void run_controls(group *g, bool always_baseline)
{
    for (int i = g->baseline->index, end = g->r->runs.n; i < end; i++) {
        dc_run *run = g->r->runs.at[i];
        int n_blamed = count_blame(g, run, NULL);
        bool is_demanded = run == g->baseline && always_baseline && run->outcome.json;
        if ((n_blamed || is_demanded) && !run->is_unsteady)
            run_control(g, run, !is_demanded && n_blamed == count_blame(g, run, "tuning"));
    }
}

static void drop_inconclusive(group *g)
{
    int n_kept = 0;
    for (int i = 0; i < g->found->n; i++) {
        dc_finding *f = g->found->at[i];
        if (!blames_an_axis(f) || !dc_runner_run_of(g->r, f, DC_AGAINST)->is_unsteady) {
            g->found->at[n_kept++] = f;
            continue;
        }
        dc_entry_set_status(dc_runner_run_of(g->r, f, DC_RUN), "inconclusive");
        dc_result_note(
            g->r->result,
            "%s cannot be blamed for a difference, since %s could not be shown to be reproducible",
            f->axis, f->ids[DC_AGAINST].run);
        dc_finding_free(f);
    }
    g->found->n = n_kept;
}

dc_run *dc_group_run(dc_findings *found, dc_runner *r, int first, bool always_control)
{
    const dc_run_spec *specs = r->scenario->matrix.runs.at;
    int end = dc_group_end(&r->scenario->matrix, first), offset = r->runs.n - first;
    group g = { r, found, .baseline = dc_runner_add(r, &specs[first], NULL) };
    for (int i = first; i < end; i++) {
        dc_run *run = i == first
                          ? g.baseline
                          : dc_runner_add(r, &specs[i], r->runs.at[specs[i].against + offset]);

        /* Those that are compared with a run follow it at once, so most recordings can go now. */
        bool is_needed = i == first || (i + 1 < end && specs[i + 1].against == i);
        if (!run_and_compare(&g, run) && !is_needed) dc_outcome_drop_recording(&run->outcome);
    }
    if (r->depth > DC_TO_LOCATE) run_controls(&g, always_control);
    drop_inconclusive(&g);
    for (int i = 0; i < found->n; i++)
        if (found->at[i]->kind == DC_FOUND_DIFFERENCE)
            dc_describe_flakiness(found->at[i], r, g.baseline->index);
    return g.baseline;
}
