#include "harness/check/session.h"

#include <string.h>

dc_track dc_output_track(const dc_session *s, dc_output o)
{
    return (dc_track){ o.run->outcome.recording, o.pass * s->subject->prompts.n + o.prompt };
}

json_t *dc_output_json(const dc_session *s, dc_output o)
{
    return json_array_get(dc_json_at(o.run->outcome.json, "requests"),
                          dc_output_track(s, o).request);
}

int dc_output_prompt_length(const dc_session *s, dc_output o)
{
    return dc_json_int(dc_output_json(s, o), "prompt_tokens");
}

dc_job dc_session_job(const dc_session *s, const dc_run *run, int n_passes)
{
    dc_job job = dc_subject_job(s->subject, run->settings, n_passes);
    job.scored = run->scored ? dc_json_at(run->scored->outcome.json, "requests") : NULL;
    job.scores_prompts =
        s->compare.on <= DC_ON_LOGPROBS && (dc_scenario_varies(s->scenario, "length") ||
                                            dc_scenario_varies(s->scenario, "decode_vs_prefill"));
    for (int i = 0; run->scored && i < job.requests.n; i++)
        job.requests.at[i].forced = dc_json_to_ints(
            dc_json_at(dc_output_json(s, (dc_output){ run->scored, 0, i }), "output_ids"));
    /* A scripted clock reads otherwise in each run and each control, whatever ran before. */
    uint64_t clock = run->settings->tuning.clock;
    job.tuning.script =
        clock ? (clock << 24) + run->spec->number + (dc_run_is_control(run) << 20) : 0;
    job.restarts = dc_streq(run->spec->axis, "restarts") || dc_run_is_control(run);
    job.audit.coverage = s->scenario->diagnose.coverage;
    job.tuning.imported = json_incref(dc_json_at(run->outcome.json, "tuning"));
    return job;
}

char *dc_session_path(const dc_session *s, const char *name)
{
    static const char report[] = "${report}/";
    return dc_starts_with(name, report) ? dc_path_resolve(s->options.folder, name + strlen(report))
                                        : dc_path_resolve(s->scenario->folder, name);
}

/* A tuning file is read as late as this, since an earlier run may have exported it. */
dc_status dc_session_run(dc_outcome *out, dc_session *s, dc_job *job, const char *purpose,
                         const char *id, dc_error *err)
{
    const dc_tuning_files *files = &job->settings.tuning;
    char *label = dc_format("%s: %s %s", s->scenario->name, purpose, id);
    char *path = files->import && !job->tuning.imported ? dc_session_path(s, files->import) : NULL;

    s->n_launches++;
    *out = (dc_outcome){ 0 };
    dc_status st =
        path ? dc_json_load(&job->tuning.imported, path, JSON_REJECT_DUPLICATES, err) : DC_OK;
    if (st == DC_OK)
        st = s->options.target->run(out, s->options.target, job,
                                    &(dc_watch){ s->options.progress, label, s->options.deadline },
                                    err);
    dc_secrets_hide_in_json(out->json, &s->scenario->secrets);
    free(path);
    free(label);
    dc_job_release(job);
    return st;
}
