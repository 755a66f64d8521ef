#include "harness/runner/runner.h"

#include "base/clock.h"
#include "engine/serve/sampler.h"

#include <string.h>

void dc_runner_release(dc_runner *r)
{
    for (int i = 0; i < r->runs.n; i++) {
        dc_outcome_release(&r->runs.at[i]->outcome);
        free(r->runs.at[i]->generates);
        free(r->runs.at[i]->id);
        free(r->runs.at[i]);
    }
    free(r->runs.at);
    json_decref(r->idle);
}

bool dc_runner_has_time(const dc_runner *r)
{
    return dc_seconds() < r->deadline && !dc_is_interrupted();
}

dc_run *dc_runner_add(dc_runner *r, const dc_run_spec *spec, dc_run *against)
{
    dc_run *run = dc_alloc(1, sizeof *run);
    *run = (dc_run){ .id = dc_strdup(spec->id),
                     .index = r->runs.n,
                     .spec = spec,
                     .settings = spec->settings,
                     .against = against,
                     .still_varies = -1 };
    if (against && spec->settings.workload.decode_vs_prefill)
        run->scored = against->scored ? against->scored : against;
    DC_PUSH(r->runs, run);
    return run;
}

dc_run *dc_runner_add_like(dc_runner *r, const dc_run *like, dc_run_role role)
{
    dc_run *run = dc_runner_add(r, like->spec, like->against);
    free(run->id);
    run->id = dc_strdup(like->id);
    run->role = role;
    run->settings = like->settings;
    run->scored = like->scored;
    return run;
}

/* Whether the run is one of two that differ on this axis. */
static bool is_on_axis(const dc_runner *r, const dc_run *run, const char *axis)
{
    const dc_run_spec *specs = r->scenario->matrix.runs.at;
    for (const dc_run_spec *s = specs; s < specs + r->scenario->matrix.runs.n; s++)
        if (dc_streq(s->axis, axis) && (s == run->spec || specs + s->against == run->spec))
            return true;
    return false;
}

dc_job dc_runner_job(const dc_runner *r, const dc_run *run, int n_passes)
{
    dc_job job = dc_job_new(r->inputs, &run->settings, n_passes);
    job.scored = run->scored ? dc_json_at(run->scored->outcome.json, "requests") : NULL;
    job.scores_prompts =
        r->compare.on <= DC_ON_LOGPROBS && (dc_scenario_varies(r->scenario, "length") ||
                                            dc_scenario_varies(r->scenario, "decode_vs_prefill"));
    job.compares_prompts = job.scores_prompts && is_on_axis(r, run, "length");
    job.will_be_scored = job.scores_prompts && is_on_axis(r, run, "decode_vs_prefill");
    for (int i = 0; run->scored && i < job.requests.n; i++)
        job.requests.at[i].forced = dc_ints_copy(&dc_runner_output(r, run->scored, 0, i)->ids);

    /* A scripted clock reads otherwise in each run and each control, whatever ran before. */
    uint64_t clock = run->settings.tuning.clock;
    bool is_control = run->role == DC_CONTROL;
    job.tuning.script = clock ? (clock << 24) + run->spec->number + (is_control << 20) : 0;
    job.tuning.imported = json_incref(run->outcome.tuning);
    job.restarts = dc_streq(run->spec->axis, "restarts") || is_control || run->restarts;
    job.audit.coverage = r->scenario->diagnose.coverage;
    return job;
}

/* Where a run differs from itself, its process may be the cause, so none is shared. */
static dc_worker_choice worker_for(const dc_runner *r, const dc_run *run)
{
    bool is_about_restarts = is_on_axis(r, run, "restarts");
    for (int i = 0; i < r->runs.n; i++)
        is_about_restarts |= r->runs.at[i]->spec == run->spec && r->runs.at[i]->is_unsteady;
    if (is_about_restarts) return DC_OWN_WORKER;
    if (run->role == DC_AS_WRITTEN) return r->worker;
    return run->role == DC_CONTROL ? DC_FRESH_WORKER : DC_SHARED_WORKER;
}

/* A run's progress, as a part of that of all the scenario's runs. */
typedef struct {
    const dc_progress *whole;
    int index, n_runs;
} part;

static void show_part(void *context, const char *label, double fraction)
{
    const part *p = context;
    dc_progress_show(p->whole, label,
                     fraction < 0 ? fraction : (p->index + fmin(fraction, 1)) / p->n_runs);
}

static void say_in_part(void *context, const char *line)
{
    dc_progress_say(((const part *)context)->whole, line);
}

static dc_hash hash_of(const dc_job *job)
{
    json_t *json = dc_job_to_json(job);
    char *text = json_dumps(json, JSON_COMPACT);
    dc_hash hash = dc_sha256(text, strlen(text));
    free(text);
    json_decref(json);
    return hash;
}

/* Each offer keeps a recording until the check ends. */
void dc_runner_offer(dc_runner *r, dc_run *run, const dc_job *job)
{
    enum { MOST_OFFERS = 32 };
    bool is_wanted = r->depth == DC_TO_EXPLAIN && r->scenario->diagnose.fix;
    run->offered_job = is_wanted && r->n_offers++ < MOST_OFFERS ? hash_of(job) : (dc_hash){ "" };
}

void dc_runner_drop_outputs(dc_runner *r, int first)
{
    for (int i = first; i < r->runs.n; i++)
        if (!*r->runs.at[i]->offered_job.hex) dc_outcome_drop_outputs(&r->runs.at[i]->outcome);
}

static bool takes_offer(const dc_runner *r, dc_run *run, const dc_job *job)
{
    if (!r->outer || !r->outer->n_offers || run->role != DC_AS_WRITTEN ||
        job->worker != DC_SHARED_WORKER)
        return false;
    dc_hash wanted = hash_of(job);
    for (int i = 0; i < r->outer->runs.n; i++) {
        dc_run *made = r->outer->runs.at[i];
        if (!made->outcome.json || made->audited || !dc_streq(made->offered_job.hex, wanted.hex))
            continue;
        run->outcome = made->outcome;
        made->outcome = (dc_outcome){ 0 };
        return true;
    }
    return false;
}

static dc_status run_job(const dc_runner *r, dc_run *run, const dc_job *job, const char *label,
                         dc_error *err)
{
    const dc_matrix_spec *matrix = &r->scenario->matrix;
    part own = { r->progress, 0, 1 };
    if (run->role == DC_AS_WRITTEN && run->entry)
        own = (part){ r->progress, (int)(run->spec - matrix->runs.at), matrix->runs.n };
    dc_watch watch = { &(dc_progress){ show_part, &own, say_in_part }, label, r->deadline };
    return r->target->run(&run->outcome, r->target, job, &watch, err);
}

/* A tuning file is read as late as this, since an earlier run may have exported it. */
dc_status dc_runner_launch(dc_runner *r, dc_run *run, dc_job *job, const char *purpose,
                           dc_error *err)
{
    const char *import = job->tuning.imported ? NULL : job->settings.tuning.import;
    char *label = dc_format("%s: %s %s", r->scenario->name, purpose, run->id),
         *path = import ? dc_scenario_path(r->scenario, r->folder, import) : NULL;
    dc_secrets_hide(label, strlen(label), &r->scenario->secrets);
    dc_outcome *outcome = &run->outcome;
    r->n_launches++;
    job->worker = worker_for(r, run);
    dc_outcome_release(outcome);
    dc_status st =
        path ? dc_json_load(&job->tuning.imported, path, JSON_REJECT_DUPLICATES, err) : DC_OK;
    if (st == DC_OK && !takes_offer(r, run, job)) st = run_job(r, run, job, label, err);
    if (st == DC_OK) st = dc_outcome_check(outcome, job->requests.n, err);
    if (st != DC_OK) dc_outcome_release(outcome);
    dc_outcome_hide_secrets(outcome, &r->scenario->secrets);
    if (outcome->audit && job->audit.ops) run->audited = run;
    run->generates = dc_resize(run->generates, job->requests.n, sizeof *run->generates);
    for (int i = 0; i < job->requests.n; i++)
        run->generates[i] = job->requests.at[i].generate;
    free(path);
    free(label);
    dc_job_release(job);
    return st;
}

int dc_runner_n_passes(const dc_runner *r, const dc_run *run)
{
    return run->outcome.outputs.n / r->inputs->prompts.n;
}

dc_output_id dc_runner_id(const dc_runner *r, const dc_run *run, int request)
{
    int n = r->inputs->prompts.n;
    return (dc_output_id){ run->id, run->index, request / n, request % n };
}

int dc_runner_request(const dc_runner *r, dc_output_id id)
{
    return id.pass * r->inputs->prompts.n + id.prompt;
}

const dc_output *dc_runner_output(const dc_runner *r, const dc_run *run, int pass, int prompt)
{
    return &run->outcome.outputs.at[pass * r->inputs->prompts.n + prompt];
}

dc_side dc_runner_side(const dc_runner *r, const dc_run *run, int pass, int prompt)
{
    const json_t *observed = run->outcome.observed;
    dc_side side = { .id = { run->id, run->index, pass, prompt },
                     .output = dc_runner_output(r, run, pass, prompt),
                     .generate = &run->generates[prompt] };
    if (!run->outcome.recording) return side;
    side.track = dc_recording_track(run->outcome.recording, dc_runner_request(r, side.id));
    side.track.n_prompt = side.output->n_prompt;
    bool draws_its_own_way = r->target->can.schedules_itself && dc_sampler_draws(side.generate);
    side.track.generate = draws_its_own_way ? NULL : side.generate;
    side.opaque = dc_json_at(run->outcome.json, "opaque");
    side.has_timed_tactics = run->outcome.tuning;
    side.has_vendor_ranks =
        dc_streq(dc_json_string(observed, "matmul"), "vendor") && side.track.n_ranks > 1;
    return side;
}

dc_terms dc_runner_terms(const dc_runner *r, const dc_run *against, const dc_run *run,
                         const char *axis)
{
    const dc_diagnosis *wanted = &r->scenario->diagnose;
    return (dc_terms){ .rule = { r->compare, .tokenizer = r->inputs->tokenizer },
                       .axis = axis,
                       .is_forced = run->scored != against->scored,
                       .cuts_prompts =
                           against->settings.workload.length != run->settings.workload.length,
                       .is_served = r->target->can.probe,
                       .model = wanted->audit || r->audited_ops ? r->inputs->model : NULL,
                       .coverage = wanted->coverage,
                       .audits_all = r->audited_ops,
                       .result = run->role <= DC_CONTROL ? r->result : NULL };
}

/* Traces that agree are judged only under `audit: true`. */
dc_status dc_runner_add_pair(dc_comparison *c, const dc_runner *r, dc_side a, dc_side b,
                             dc_error *err)
{
    bool judges = r->target->judge_trace && a.output->trace && b.output->trace &&
                  (r->audited_ops || !dc_streq(a.output->tensors_hash, b.output->tensors_hash));
    dc_watch watch = { r->progress, "replaying a trace", r->deadline };
    if (judges) DC_TRY(r->target->judge_trace(&a.replay, r->target, a.output->trace, &watch, err));
    if (judges) DC_TRY(r->target->judge_trace(&b.replay, r->target, b.output->trace, &watch, err));
    return dc_comparison_add(c, a, b, err);
}

dc_finding *dc_runner_compare(dc_runner *r, const dc_run *against, const dc_run *run,
                              const char *axis)
{
    /* A target that can replay gives each pass the same steps, so there the first stands for all.
     * Rescored copies may have been given different tokens. */
    bool is_copies = dc_streq(axis, "copies"), is_repeats = against == run && !is_copies;
    bool takes_all = is_repeats || (!is_copies && !r->target->can.replay);
    int n_passes = takes_all ? dc_runner_n_passes(r, run) : 1;
    dc_comparison c = { dc_runner_terms(r, against, run, axis) };
    dc_error err;
    dc_status st = DC_OK;
    for (int prompt = 0; prompt < r->inputs->prompts.n; prompt++) {
        int other = is_copies ? r->inputs->prompts.at[prompt].original : prompt;
        if (is_copies && (other == prompt || run->scored)) continue;
        for (int pass = is_repeats; pass < n_passes && st == DC_OK && !dc_is_interrupted(); pass++)
            st = dc_runner_add_pair(&c, r, dc_runner_side(r, against, 0, other),
                                    dc_runner_side(r, run, pass, prompt), &err);
    }
    if (st != DC_OK)
        dc_result_error(r->result, "%s: %s", run->id, err.message);
    else if (c.n_pairs && !c.coverage.n_outputs && against != run && run->role == DC_AS_WRITTEN)
        dc_result_error(r->result,
                        "%s: every output is empty or a lone end token, which proves nothing",
                        run->id);
    return dc_comparison_finish(&c, run->entry);
}
