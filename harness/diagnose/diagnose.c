#include "harness/diagnose/diagnose.h"

#include "base/clock.h"
#include "harness/diagnose/follow.h"
#include "harness/diagnose/judge.h"

enum { MAX_FOLLOWED = 8, LEAST_BUDGET = 120, BUDGET_IN_RUNS = 20 };

static double budget_of(const dc_session *s)
{
    double given = s->scenario->diagnose.budget;
    return given > 0 ? given : fmax(LEAST_BUDGET, BUDGET_IN_RUNS * s->run_seconds);
}

/* The budget covers only the time between these two calls. A check within a diagnosis keeps the
 * deadline that it was given. */
typedef struct {
    double start, outer_deadline;
} stint;

static stint begin_stint(dc_session *s)
{
    stint t = { dc_seconds(), s->options.deadline };
    if (t.outer_deadline == 0) s->options.deadline = t.start + budget_of(s) - s->diagnosis_seconds;
    return t;
}

static void end_stint(dc_session *s, stint t)
{
    s->diagnosis_seconds += dc_seconds() - t.start;
    s->options.deadline = t.outer_deadline;
}

static void examine(dc_session *s, dc_lead *lead)
{
    if (!s->subject->model) return;
    const char *missing = lead->site.tap < 0 ? "the outputs differ, but no recorded tensor does"
                          : !s->scenario->diagnose.audit ? "the scenario turns the audit off"
                          : !dc_has_time(s) ? "the time budget ran out before the audit"
                                            : NULL;
    if (!missing) dc_judge(s, lead);
    if (missing && !s->options.is_trial)
        json_object_set_new(lead->finding, "missing", json_string(missing));
}

void dc_diagnose_group(dc_session *s, dc_leads *leads, dc_run *runs, int n_runs)
{
    stint t = begin_stint(s);
    for (int i = 0; i < leads->n; i++)
        examine(s, &leads->at[i]);
    for (int i = 0; i < n_runs; i++) {
        const dc_run_spec *specs = s->scenario->matrix.runs.at, *spec = runs[i].spec;
        if (runs[i].json)
            dc_judge_add_violations(leads, s, &runs[i],
                                    spec->against < 0 ? NULL
                                                      : &runs[specs + spec->against - runs->spec]);
    }
    dc_causes_add(s, leads, runs, n_runs);
    free(leads->at);
    end_stint(s, t);
}

/* The first finding's files have plain names. The caller frees it. */
static char *file_name(const dc_session *s, const char *stem, int index, const char *extension)
{
    dc_text name = { 0 };
    dc_text_puts(&name, stem);
    if (index > 0) dc_text_printf(&name, "-%d", index + 1);
    /* Merged shards share one folder. */
    if (s->options.shard)
        dc_text_printf(&name, "-shard-%d", dc_json_int(s->options.shard, "index"));
    dc_text_printf(&name, ".%s", extension);
    return dc_text_take(&name);
}

static bool save(dc_session *s, const char *name, const dc_text *content)
{
    char *path = dc_path_resolve(s->options.folder, name);
    dc_error err;
    bool is_saved = dc_file_write(path, content->bytes, content->size, &err) == DC_OK;
    if (!is_saved) dc_session_note(s, "%s", err.message);
    free(path);
    return is_saved;
}

static bool is_the_scenario(const dc_session *s, const char *name)
{
    char *path = dc_path_resolve(s->options.folder, name), *own = dc_path_absolute(path),
         *scenario = dc_path_absolute(s->scenario->path);
    bool is_same = dc_streq(own, scenario);
    free(scenario);
    free(own);
    free(path);
    return is_same;
}

static bool is_verified(const dc_session *s, const dc_case *c)
{
    json_t *result = dc_case_check(s, c);
    bool shows = dc_case_shows(c, result);
    json_decref(result);
    return shows;
}

/* If the smallest case does not stand a full check, the largest is written instead. */
static void write_repro(dc_session *s, json_t *finding, const dc_case *smallest,
                        const dc_case *largest, int index)
{
    bool stands = is_verified(s, smallest);
    const dc_case *c = stands || !dc_has_time(s) ? smallest : largest;
    stands = stands || (c != smallest && is_verified(s, c));
    dc_text text = { 0 };
    dc_text_printf(&text, "# Written by detcheck. It shows %s%s%s, and passes once that is gone.\n",
                   dc_finding_is(finding, "bug") ? "a bug" : "a difference",
                   dc_json_at(finding, "op") ? " in the op " : "", dc_json_string(finding, "op"));
    dc_case_write(&text, s, c);
    long n_tokens = 0;
    for (const dc_prompt *p = s->subject->prompts.at + c->prompts.first;
         p < s->subject->prompts.at + c->prompts.first + c->prompts.count; p++)
        n_tokens += c->prompt_length ? DC_MIN(p->ids.n, c->prompt_length) : p->ids.n;
    dc_secrets_hide(text.bytes, text.size, &s->scenario->secrets);
    char *name = file_name(s, "repro", index, "yaml");
    if (is_the_scenario(s, name)) {
        free(name);
        name = file_name(s, "repro-of-repro", index, "yaml");
    }
    if (save(s, name, &text))
        json_object_set_new(finding, "repro",
                            json_pack("{ss sb si sI}", "file", name, "verified", stands, "prompts",
                                      c->prompts.count, "prompt_tokens", (json_int_t)n_tokens));
    free(name);
    free(text.bytes);
}

/* What no replay shows cannot be searched for either. */
static void follow_up(dc_session *s, const dc_cause *cause, int index)
{
    const dc_diagnosis *wanted = &s->scenario->diagnose;
    json_t *finding = cause->finding;
    char *exhibit = file_name(s, "op", index, "safetensors"),
         *tuning = file_name(s, "fix-tuning", index, "json");
    if (cause->exhibit.size && save(s, exhibit, &cause->exhibit))
        json_object_set_new(finding, "tensors", json_string(exhibit));
    bool is_steady = !json_is_false(dc_json_at(finding, "replayed"));
    dc_case largest = dc_case_of(s, cause, 2), c = largest;
    if (wanted->fix && (is_steady || !dc_finding_is(finding, "bug"))) dc_find_fix(s, cause, tuning);
    if (wanted->threshold && is_steady && dc_has_time(s)) dc_find_threshold(s, &c, finding);
    if (wanted->shrink && is_steady) dc_shrink(s, &c);
    if (wanted->shrink) write_repro(s, finding, &c, is_steady ? &largest : &c, index);
    free(tuning);
    free(exhibit);
}

void dc_diagnose_causes(dc_session *s)
{
    bool is_outermost = s->options.deadline == 0;
    stint t = begin_stint(s);
    json_t *findings = dc_json_at(s->result, "findings");
    for (int bugs = 1; bugs >= 0; bugs--) {
        for (int i = 0; i < s->causes.n; i++) {
            const dc_cause *cause = s->causes.at[i];
            int index = (int)json_array_size(findings);
            if (dc_finding_is(cause->finding, "bug") != bugs) continue;
            if (is_outermost && index < MAX_FOLLOWED &&
                (dc_json_at(cause->finding, "tensor") || !s->subject->model))
                follow_up(s, cause, index);
            json_array_append(findings, cause->finding);
        }
    }
    bool is_late = s->causes.n && dc_seconds() > s->options.deadline;
    end_stint(s, t);
    if (is_late)
        dc_session_note(s,
                        "the diagnosis was cut short after %.3g s; diagnose.budget gives it more",
                        budget_of(s));
    if (s->causes.n > MAX_FOLLOWED)
        dc_session_note(s, "only the first %d findings were followed up", MAX_FOLLOWED);
    json_object_set_new(s->result, "diagnosis",
                        json_pack("{so so sb}", "seconds", dc_json_rounded(s->diagnosis_seconds, 4),
                                  "budget", dc_json_rounded(budget_of(s), 4), "complete",
                                  !is_late));
    for (int i = 0; i < s->causes.n; i++)
        dc_cause_free(s->causes.at[i]);
    free(s->causes.at);
}
