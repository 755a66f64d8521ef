#include "harness/check/group.h"

#include "base/clock.h"
#include "harness/check/evidence.h"
#include "harness/check/finding.h"
#include "harness/check/golden.h"
#include "harness/check/result.h"
#include "harness/diagnose/diagnose.h"

#include <string.h>

typedef struct {
    dc_session *s;
    dc_run *runs; /* runs[0] is the baseline */
    int n_runs;   /* with the room for controls */
    dc_leads found;
} group;

static void set_status(const dc_run *run, const char *status)
{
    json_object_set_new(run->json, "status", json_string(status));
}

/* `like` is the run whose tactics it must have, or the run itself. */
static dc_status execute(dc_session *s, dc_run *run, const dc_run *like, const char *purpose,
                         int n_passes, dc_error *err)
{
    dc_job job = dc_session_job(s, like, n_passes);
    job.audit.ops = s->options.audited_ops;

    double start = dc_seconds();
    dc_status st = dc_session_run(&run->outcome, s, &job, purpose, run->id, err);
    s->run_seconds += dc_seconds() - start;
    if (st != DC_OK) dc_session_error(s, "%s: %s", run->id, err->message);
    if (st == DC_OK && !s->subject->model && !dc_demand_outputs(s, run)) {
        dc_outcome_release(&run->outcome);
        st = dc_fail(err, "its outputs cannot be compared");
    }
    if (st == DC_OK && s->options.audited_ops) run->n_audited_passes = n_passes;
    return st;
}

/* Takes the finding over. Its row's cells are read now, since most recordings do not last. */
static void add_lead(group *g, json_t *finding, dc_output a, dc_output b, dc_site site)
{
    dc_lead lead = { finding, .passes = { a.pass, b.pass }, .prompts = { a.prompt, b.prompt },
                     site };
    for (int side = !a.run; side < 2; side++) {
        dc_output output = side ? b : a;
        lead.runs[side] = g->runs + (output.run - g->runs);
        if (site.tap >= 0) lead.cells[side] = dc_track_cell(dc_output_track(g->s, output), site);
    }
    DC_PUSH(g->found, lead);
}

/* Counts the contrast, and makes a finding of it if it has a difference and `axis` is given. */
static bool conclude(group *g, dc_contrast *c, const dc_run *run, const char *axis)
{
    dc_session *s = g->s;
    dc_result_count(s->result, c->n_compared);
    if (run->json) dc_result_count(run->json, c->n_compared);
    if (c->n_differing && axis) add_lead(g, dc_finding_new(s, c, axis), c->a, c->b, c->site);
    if (!c->n_differing && s->subject->model && c->hidden.tap >= 0)
        dc_session_note(s, "%s: tensors differ, first %s at position %d, but the %s agree", run->id,
                        s->subject->model->graph.taps.at[c->hidden.tap].name, c->hidden.position,
                        dc_json_string(s->result, "compared"));
    free(c->prompts.at);
    return c->n_differing > 0;
}

/* Runs that agree under different plans may not on other prompts, which a fix has to own up to. */
static void note_other_plans(const dc_session *s, const dc_run *against, const dc_run *run)
{
    for (int prompt = 0; prompt < s->subject->prompts.n && !dc_json_at(run->json, "still_varies");
         prompt++) {
        const char *op = dc_first_op_with_other_plans(s, (dc_output){ against, 0, prompt },
                                                      (dc_output){ run, 0, prompt });
        if (op) json_object_set_new(run->json, "still_varies", json_string(op));
    }
}

/* Our engine gives each pass the same steps. Another's may differ each time, so there all count. */
static bool differs_from(group *g, const dc_run *against, const dc_run *run, const char *axis)
{
    int n_prompts = g->s->subject->prompts.n;
    int n_passes =
        g->s->subject->model
            ? 1
            : (int)json_array_size(dc_json_at(run->outcome.json, "requests")) / n_prompts;
    dc_contrast c = DC_CONTRAST;
    for (int prompt = 0; prompt < n_prompts; prompt++)
        for (int pass = 0; pass < n_passes; pass++)
            dc_contrast_add(&c, g->s, (dc_output){ against, 0, prompt },
                            (dc_output){ run, pass, prompt });
    return conclude(g, &c, run, axis);
}

static bool repeats_differ(group *g, const dc_run *run, bool is_news)
{
    dc_contrast c = DC_CONTRAST;
    for (int prompt = 0; prompt < g->s->subject->prompts.n; prompt++)
        for (int pass = 1; pass < g->s->scenario->matrix.repeats; pass++)
            dc_contrast_add(&c, g->s, (dc_output){ run, 0, prompt },
                            (dc_output){ run, pass, prompt });
    return conclude(g, &c, run, is_news ? "repeats" : NULL);
}

/* Copies that differ in a run with another finding tell the same story again. Rescored ones
 * may have been given different tokens. */
static bool copies_differ(group *g, const dc_run *run, bool is_news)
{
    const dc_prompts *prompts = &g->s->subject->prompts;
    dc_contrast c = DC_CONTRAST;
    for (int i = 0; i < prompts->n; i++)
        if (prompts->at[i].original != i && !run->scored)
            dc_contrast_add(&c, g->s, (dc_output){ run, 0, prompts->at[i].original },
                            (dc_output){ run, 0, i });
    return conclude(g, &c, run, is_news ? "copies" : NULL);
}

/* One that the neighbour has at the same tap has been reported already. */
static bool has_anomalies(group *g, const dc_run *run, const dc_run *against, const char *axis)
{
    json_t *anomalies = dc_json_at(run->outcome.json, "anomalies"), *anomaly;
    const char *kind;
    json_object_foreach (anomalies, kind, anomaly) {
        const json_t *known =
            against ? dc_json_at(dc_json_at(against->outcome.json, "anomalies"), kind) : NULL;
        if (json_equal(dc_json_at(known, "tap"), dc_json_at(anomaly, "tap"))) continue;
        int request = dc_json_int(anomaly, "request"), n_prompts = g->s->subject->prompts.n;
        dc_output output = { run, request / n_prompts, request % n_prompts };
        dc_site site = { dc_json_int(anomaly, "tap"), dc_json_int(anomaly, "position") };
        add_lead(
            g, dc_finding_of_anomaly(g->s, output, site, dc_json_int(anomaly, "rank"), axis, kind),
            (dc_output){ 0 }, output, site);
    }
    return json_object_size(anomalies) > 0;
}

static bool has_nan_logprob(group *g, const dc_run *run)
{
    size_t i, j;
    const json_t *request, *logprob;
    json_array_foreach (dc_json_at(run->outcome.json, "requests"), i, request) {
        json_array_foreach (dc_json_at(request, "logprobs"), j, logprob) {
            if (!dc_streq(json_string_value(logprob), "nan")) continue;
            dc_output output = { run, 0, (int)i % g->s->subject->prompts.n };
            json_t *finding = dc_finding_blank("not_finite", run->id, NULL, NULL, output.prompt);
            json_object_set_new(finding, "class", json_string("bug"));
            add_lead(g, finding, (dc_output){ 0 }, output, (dc_site){ -1 });
            return true;
        }
    }
    return false;
}

/* Only the first run to name a file writes it; those that vary it inherit the name. */
static void export_tuning(dc_session *s, const dc_run *run, const dc_run *against)
{
    const char *name = run->settings->tuning.export;
    if (!name || (against && dc_streq(name, against->settings->tuning.export))) return;
    char *path = dc_session_path(s, name);
    dc_error err = { "it needs tuned matmuls and autotune" };
    const json_t *tuning = dc_json_at(run->outcome.json, "tuning_export");
    if (tuning && dc_json_save(path, tuning, &err) == DC_OK)
        dc_session_note(s, "the tactics of %s were exported to %s", run->id, path);
    else
        dc_session_error(s, "%s: no tuning file was exported: %s", run->id, err.message);
    free(path);
}

static void run_and_compare(group *g, dc_run *run, dc_run *against, const dc_run_spec *spec)
{
    dc_session *s = g->s;
    dc_result_add_run(s, run, against ? against->id : NULL, spec->axis);
    if ((against && !against->outcome.json) || dc_is_interrupted()) return;
    dc_error err;
    double start = dc_seconds();
    char *purpose = dc_format("run %d of %d,", (int)(spec - s->scenario->matrix.runs.at) + 1,
                              s->scenario->matrix.runs.n);
    dc_status st = execute(s, run, run, purpose, s->scenario->matrix.repeats, &err);
    free(purpose);
    json_object_set_new(run->json, "seconds",
                        json_real(round((dc_seconds() - start) * 1000) / 1000));
    if (st != DC_OK) {
        set_status(run, "error");
        json_object_set_new(run->json, "error", dc_json_from_string(err.message));
        return;
    }
    dc_result_add_outputs(s, run);
    export_tuning(s, run, against);
    if (against) dc_demand_evidence(s, against, run, spec->axis);

    bool varies = against && differs_from(g, against, run, spec->axis),
         wavers = repeats_differ(g, run, s->subject->model || !varies);
    if (against && !varies && s->options.is_trial && s->subject->model)
        note_other_plans(s, against, run);
    bool splits = copies_differ(g, run, !varies && !wavers);
    run->is_unsteady = wavers;
    if (varies && dc_streq(spec->axis, "restarts")) against->is_unsteady = true;
    bool is_odd = (s->subject->model ? has_anomalies(g, run, against, spec->axis)
                                     : has_nan_logprob(g, run)) ||
                  json_object_size(dc_json_at(run->outcome.json, "audit.violations"));
    set_status(run, varies || wavers || splits || is_odd ? "diverged"
                    : against                            ? "identical"
                                                         : "baseline");
}

static bool blames_an_axis(const json_t *finding)
{
    static const char *const within_a_run[] = { "restarts", "repeats", "copies", NULL };
    return dc_json_at(finding, "against") &&
           dc_name_index(within_a_run, dc_json_string(finding, "axis")) < 0;
}

/* Runs `run` again, as `control`. One that disagrees is one more restart, and joins the runs. */
static void run_control(group *g, dc_run *run, dc_run *control, bool keeps_tactics)
{
    dc_session *s = g->s;
    bool is_baseline = run == g->runs;
    int stem = (int)(strlen(run->id) - (is_baseline ? strlen("baseline") : 0));
    *control = (dc_run){ dc_format("%.*s%scontrol", stem, run->id, is_baseline ? "" : ","),
                         run->spec, run->settings, run->scored };
    /* Timing has a say in another engine, so it gets several passes, if each can start cold. */
    bool needs_one =
        s->subject->model || dc_streq(dc_json_string(run->json, "observed.cache"), "fresh");
    int n_passes = needs_one ? 1 : DC_MAX(s->scenario->matrix.repeats, 2);
    dc_error err;
    run->is_unsteady =
        execute(s, control, keeps_tactics ? run : control, "running", n_passes, &err) != DC_OK;
    if (run->is_unsteady) return;
    const char *axis = s->options.target->can_restart ? "restarts" : "repeats";
    run->is_unsteady = differs_from(g, run, control, axis);
    json_array_append_new(dc_json_at(s->result, "controls"),
                          json_pack("{ss ss sO?}", "run", run->id, "status",
                                    run->is_unsteady ? "diverged" : "identical", "pid",
                                    dc_json_at(control->outcome.json, "observed.pid")));
    if (!run->is_unsteady) return;
    dc_result_add_run(s, control, run->id, axis);
    dc_result_add_outputs(s, control);
    set_status(control, "diverged");
}

/* How many findings blame an axis for a difference from `run`: `axis`, or any if that is NULL. */
static int count_accusations(const group *g, const dc_run *run, const char *axis)
{
    int n = 0;
    for (int i = 0; i < g->found.n; i++) {
        const dc_lead *lead = &g->found.at[i];
        n += lead->runs[0] == run && blames_an_axis(lead->finding) &&
             (!axis || dc_streq(dc_json_string(lead->finding, "axis"), axis));
    }
    return n;
}

/* A tuning file is meant to give the bits of the very run that exported it, so where only that is
 * in question, the control has the same tactics. */
static void run_controls(group *g, bool always_baseline)
{
    for (int i = 0, n = g->n_runs / 2; i < n && !g->s->options.is_trial; i++) {
        dc_run *run = &g->runs[i];
        int n_accusations = count_accusations(g, run, NULL);
        bool is_demanded = i == 0 && always_baseline && run->outcome.json;
        if ((n_accusations || is_demanded) && !run->is_unsteady)
            run_control(g, run, &g->runs[n + i],
                        !is_demanded && n_accusations == count_accusations(g, run, "tuning"));
    }
}

static void drop_inconclusive(group *g)
{
    int n_kept = 0;
    for (int i = 0; i < g->found.n; i++) {
        dc_lead lead = g->found.at[i];
        if (!lead.runs[0] || !lead.runs[0]->is_unsteady || !blames_an_axis(lead.finding)) {
            g->found.at[n_kept++] = lead;
            continue;
        }
        set_status(lead.runs[1], "inconclusive");
        dc_session_note(
            g->s, "%s cannot be blamed for a difference, since %s was not seen to repeat itself",
            dc_json_string(lead.finding, "axis"), lead.runs[0]->id);
        json_decref(lead.finding);
    }
    g->found.n = n_kept;
}

dc_run dc_group_check(dc_session *s, int first, int end, bool always_control)
{
    const dc_run_spec *specs = s->scenario->matrix.runs.at + first;
    int n = end - first;
    group g = { s, dc_alloc(2 * (size_t)n, sizeof(dc_run)),
                2 * n }; /* the second half is for controls */
    for (int i = 0; i < n; i++) {
        dc_run *run = &g.runs[i];
        *run = (dc_run){ specs[i].id, &specs[i], &specs[i].settings };
        dc_run *against = i ? &g.runs[specs[i].against - first] : NULL;
        if (against && specs[i].settings.workload.decode_vs_prefill)
            run->scored = against->scored ? against->scored : against;
        run_and_compare(&g, run, against, &specs[i]);
        /* Those that are compared with a run follow it at once, so most recordings can go now. */
        if (i > 0 && (i + 1 == n || specs[i + 1].against != first + i)) {
            dc_recording_free(run->outcome.recording);
            run->outcome.recording = NULL;
        }
    }

    run_controls(&g, always_control);
    drop_inconclusive(&g);
    dc_diagnose_group(s, &g.found, g.runs, g.n_runs);

    dc_run baseline = g.runs[0];
    for (int i = 1; i < 2 * n; i++) {
        dc_outcome_release(&g.runs[i].outcome);
        dc_outcome_release(&g.runs[i].replay);
        if (i >= n) free((char *)g.runs[i].id);
    }
    free(g.runs);
    return baseline;
}
