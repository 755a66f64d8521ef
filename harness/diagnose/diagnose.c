#include "harness/diagnose/diagnose.h"

#include "base/clock.h"
#include "base/file.h"
#include "harness/diagnose/follow.h"
#include "harness/diagnose/merge.h"

enum { MAX_FOLLOWED = 8, LEAST_BUDGET = 120, BUDGET_IN_RUNS = 20 };

/* A probe gets as much again, so that it leaves a server's remedies their time. */
static double budget_of(const dc_runner *r)
{
    double given = r->scenario->diagnose.budget;
    return given > 0
               ? given
               : (1 + r->target->can.probe) * fmax(LEAST_BUDGET, BUDGET_IN_RUNS * r->run_seconds);
}

/* The budget covers only the time between these two calls. */
static double start_clock(dc_diagnoser *d)
{
    double start = dc_seconds();
    d->runner->deadline = start + budget_of(d->runner) - d->seconds;
    return start;
}

static void stop_clock(dc_diagnoser *d, double start)
{
    d->seconds += dc_seconds() - start;
    d->runner->deadline = 0;
}

/* The diagnosis of a server takes minutes, so its user is told what is known before the fix is. */
static void tell_early(const dc_runner *r, const dc_finding *f)
{
    if (!r->target->can.schedules_itself || !f->place.tensor) return;
    char *line =
        dc_format("so far: %s first differs at %s, and its class is %s", f->ids[DC_RUN].run,
                  f->place.tensor, dc_class_names[dc_finding_class(f)]);
    dc_progress_say(r->progress, line);
    free(line);
}

void dc_diagnose_group(dc_diagnoser *d, dc_findings *found, const dc_run *baseline)
{
    double start = start_clock(d);
    int first = d->findings.n;
    dc_judge_and_merge(&d->findings, d->runner, found, baseline);
    for (int i = first; i < d->findings.n; i++)
        tell_early(d->runner, d->findings.at[i]);
    stop_clock(d, start);
}

/* The first finding's files have plain names. The caller frees it. */
static char *file_name(const dc_diagnoser *d, const char *stem, int index, const char *extension)
{
    dc_text name = { 0 };
    dc_text_puts(&name, stem);
    if (index > 0) dc_text_printf(&name, "-%d", index + 1);
    /* Merged shards share one folder. */
    if (d->shard) dc_text_printf(&name, "-shard-%d", d->shard);
    dc_text_printf(&name, ".%s", extension);
    return dc_text_take(&name);
}

static bool save(const dc_runner *r, const char *name, const dc_text *content)
{
    char *path = dc_path_resolve(r->folder, name);
    dc_error err;
    bool is_saved = dc_file_write(path, content->bytes, content->size, &err) == DC_OK;
    if (!is_saved) dc_result_note(r->result, "%s", err.message);
    free(path);
    return is_saved;
}

static bool is_the_scenario(const dc_runner *r, const char *name)
{
    char *path = dc_path_resolve(r->folder, name), *own = dc_path_absolute(path),
         *scenario = dc_path_absolute(r->scenario->path);
    bool is_same = dc_streq(own, scenario);
    free(scenario);
    free(own);
    free(path);
    return is_same;
}

/* Also counts its prompts' tokens. Only the target knows those of a text. */
static bool is_verified(long *n_tokens, const dc_case *c)
{
    dc_case confirmation = *c;
    confirmation.confirms = true;
    dc_trial *trial = dc_case_try(&confirmation, DC_TO_CLASSIFY);
    bool shows = dc_case_shown_in(c, trial);
    *n_tokens = 0;
    for (int i = 0; i < c->prompts.count; i++) {
        const dc_prompt *p = &c->runner->inputs->prompts.at[c->prompts.first + i];
        if (p->given && trial && c->runner->target->can.record)
            *n_tokens += dc_runner_output(&trial->runner, trial->runner.runs.at[0], 0, i)->n_prompt;
        else
            *n_tokens += c->prompt_length ? DC_MIN(p->ids.n, c->prompt_length) : p->ids.n;
    }
    dc_trial_free(trial);
    return shows;
}

/* If the smallest case does not stand a full check, the largest is written instead. */
static void write_repro(const dc_diagnoser *d, const dc_case *smallest, const dc_case *largest,
                        int index)
{
    const dc_runner *r = d->runner;
    long n_tokens;
    bool stands = is_verified(&n_tokens, smallest);
    const dc_case *c = stands || !dc_runner_has_time(r) ? smallest : largest;
    stands = stands || (c != smallest && is_verified(&n_tokens, c));
    dc_symptom symptom = dc_symptom_of(c->finding);
    dc_text text = { 0 };
    dc_text_printf(&text, "# Written by detcheck. It shows %s%s%s, and passes once that is gone.\n",
                   symptom.class == DC_BUG ? "a bug" : "a difference",
                   *symptom.op ? " in the op " : "", symptom.op);
    dc_case_write(&text, c, true);
    char *name = file_name(d, "repro", index, "yaml");
    if (is_the_scenario(r, name)) {
        free(name);
        name = file_name(d, "repro-of-repro", index, "yaml");
    }
    if (save(r, name, &text))
        dc_finding_add(c->finding, "repro",
                       json_pack("{ss sb so* si sI}", "file", name, "verified", stands, "cut_short",
                                 stands || dc_runner_has_time(r) ? NULL : json_true(), "prompts",
                                 c->prompts.count, "prompt_tokens", (json_int_t)n_tokens));
    free(name);
    free(text.bytes);
}

/* Of a difference that requests alone bring about, on one launch. A control comes after other runs,
 * whose requests may be what changed the server. */
static void write_script(const dc_diagnoser *d, dc_finding *f, int index)
{
    const dc_runner *r = d->runner;
    static const char *const axes[] = { "batch", "traffic", "history", "order", "repeats", NULL };
    const dc_run *runs[] = { dc_runner_run_of(r, f, DC_AGAINST), dc_runner_run_of(r, f, DC_RUN) };
    if (!runs[0] || !runs[1] || runs[1]->scored || dc_name_index(axes, f->axis) < 0) return;
    dc_job jobs[] = { dc_runner_job(r, runs[0], 1), dc_runner_job(r, runs[1], 1) };
    const dc_run *next = runs[1]->role == DC_CONTROL ? r->runs.at[runs[0]->index + 1] : NULL;
    bool has_between =
        next && next->against == runs[0] && dc_name_index(axes, next->spec->axis) >= 0;
    dc_job between = has_between ? dc_runner_job(r, next, 1) : (dc_job){ 0 };
    dc_text script = { 0 };
    r->target->script(&script, r->target,
                      &(dc_repro_jobs){ { &jobs[0], &jobs[1] },
                                        has_between ? &between : NULL,
                                        { runs[0]->id, runs[1]->id } });
    char *name = file_name(d, "repro", index, "py");
    if (script.size && save(r, name, &script)) dc_finding_add(f, "script", json_string(name));
    free(name);
    free(script.bytes);
    dc_job_release(&between);
    dc_job_release(&jobs[0]);
    dc_job_release(&jobs[1]);
}

/* What no replay shows cannot be searched for either. */
static void follow_up(const dc_diagnoser *d, dc_finding *f, int index)
{
    const dc_runner *r = d->runner;
    const dc_diagnosis *wanted = &r->scenario->diagnose;
    if (r->target->script) write_script(d, f, index);
    char *dump = file_name(d, "op", index, f->dumps_script ? "py" : "safetensors"),
         *tuning = file_name(d, "fix-tuning", index, "json");
    if (f->op_dump.size && save(r, dump, &f->op_dump))
        dc_finding_add(f,
                       !f->dumps_script    ? "tensors"
                       : r->target->script ? "op_script"
                                           : "script",
                       json_string(dump));
    bool is_steady = f->facts.is_repeatable != DC_NO;
    dc_document document = { 0 };
    dc_case largest = dc_case_of(r, f, 2), c = largest;
    if (wanted->fix && !dc_json_at(f->details, "fix") &&
        (is_steady || dc_finding_class(f) != DC_BUG))
        dc_find_fix(r, f, tuning);
    if (wanted->fix && r->target->can.probe) dc_find_pins(r, f);
    if (wanted->fix && !dc_json_at(f->details, "fix") && !dc_runner_has_time(r))
        dc_finding_add(f, "cut_short", json_true());
    if (wanted->threshold && is_steady && dc_runner_has_time(r))
        dc_find_threshold(&c, &document, &d->findings);
    if (wanted->shrink && is_steady) dc_shrink(&c);
    if (wanted->shrink) write_repro(d, &c, is_steady ? &largest : &c, index);
    dc_document_release(&document);
    free(tuning);
    free(dump);
}

void dc_diagnose_finish(dc_diagnoser *d)
{
    dc_runner *r = d->runner;
    double start = start_clock(d);
    json_t *reported = dc_json_at(r->result, "findings");
    dc_findings_put_bugs_first(&d->findings);
    if (r->scenario->diagnose.fix) dc_try_remedies(r, &d->findings);
    for (int i = 0; i < d->findings.n; i++) {
        dc_finding *f = d->findings.at[i];
        int index = (int)json_array_size(reported);
        if (index < MAX_FOLLOWED && (f->place.tensor || !r->target->can.record))
            follow_up(d, f, index);
        if (r->scenario->compare.allows_rounding)
            dc_finding_excuse(f, dc_finding_class(f) == DC_REORDERING && !f->needed_eager_mode);
        json_array_append_new(reported, dc_finding_to_json(f));
    }
    bool is_late = d->findings.n && dc_seconds() > r->deadline;
    stop_clock(d, start);
    if (is_late)
        dc_result_note(r->result,
                       "the diagnosis was cut short after %.3g s; diagnose.budget gives it more",
                       budget_of(r));
    if (d->findings.n > MAX_FOLLOWED)
        dc_result_note(r->result, "only the first %d findings were followed up", MAX_FOLLOWED);
    json_object_set_new(r->result, "diagnosis",
                        json_pack("{so so sb}", "seconds", dc_json_rounded(d->seconds, 4), "budget",
                                  dc_json_rounded(budget_of(r), 4), "complete", !is_late));
    dc_findings_release(&d->findings);
}
