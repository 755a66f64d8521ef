#include "harness/run/subject.h"

#include "engine/checkpoint/hub.h"

static dc_status find_model(char **source, dc_subject *s, const dc_scenario *scenario,
                            const dc_progress *progress, dc_error *err)
{
    const char *name = scenario->model->text;
    *source = dc_starts_with(name, DC_BUILTIN_PREFIX) ? dc_strdup(name)
                                                      : dc_path_resolve(scenario->folder, name);
    if (dc_starts_with(name, DC_BUILTIN_PREFIX) || dc_path_is_folder(*source)) return DC_OK;
    if (dc_path_exists(*source))
        return dc_fail(err, "%s is a file; give the folder that holds config.json", *source);
    if (!dc_hub_is_id(name))
        return dc_fail(
            err, "there is no folder %s, and '%s' is neither a hub id (org/name) nor a builtin",
            *source, name);
    free(*source);
    return dc_hub_fetch(source, &s->notes, name, progress, err);
}

static dc_status load_model(dc_subject *s, const dc_scenario *scenario, const dc_progress *progress,
                            dc_error *err)
{
    char *source = NULL;
    dc_status st = find_model(&source, s, scenario, progress, err);
    bool blames_a_file = st == DC_OK && !dc_starts_with(source, DC_BUILTIN_PREFIX);
    if (st == DC_OK) st = dc_model_open(&s->model, source, err);
    free(source);
    if (st != DC_OK)
        return blames_a_file ? DC_ERROR : dc_node_fail(err, scenario->model, "%s", err->message);
    for (int i = 0; i < s->model->notes.n; i++)
        DC_PUSH(s->notes, dc_strdup(s->model->notes.at[i]));
    return DC_OK;
}

/* Ids need no tokenizer, so one that is missing or unsupported is an error only for a text. */
static dc_status load_prompts(dc_subject *s, dc_scenario *scenario, dc_error *err)
{
    dc_error why = { "" };
    char *path = dc_format("%s/tokenizer.json", s->model->checkpoint->source);
    if (dc_checkpoint_is_builtin(s->model->checkpoint))
        s->tokenizer = dc_tokenizer_of_bytes();
    else if (dc_tokenizer_load(&s->tokenizer, path, &why) == DC_ERROR)
        DC_PUSH(s->notes, dc_format("outputs have no text: %s", why.message));
    free(path);
    dc_prompt_context context = { &s->model->config, s->tokenizer,        why.message,
                                  scenario->folder,  &scenario->document, &s->notes };
    return dc_prompts_read(&s->prompts, scenario->prompts, &context, err);
}

dc_status dc_subject_load(dc_subject *out, dc_scenario *scenario, const dc_progress *progress,
                          dc_error *err)
{
    *out = (dc_subject){ 0 };
    DC_TRY(load_model(out, scenario, progress, err));
    DC_TRY(load_prompts(out, scenario, err));
    for (int i = 0; i < scenario->matrix.runs.n; i++) {
        dc_settings *settings = &scenario->matrix.runs.at[i].settings;
        if (settings->engine.dtype == DC_DTYPE_OF_CHECKPOINT)
            settings->engine.dtype = out->model->config.dtype;
        DC_TRY(dc_prompts_check_fit(&out->prompts, settings, out->model->config.context, err));
        if (scenario->compare.on == DC_ON_TEXT && !out->tokenizer)
            return dc_node_fail(err, scenario->model,
                                "this model has no tokenizer, so its text cannot be compared");
    }
    if ((long)scenario->matrix.repeats * out->prompts.n > 10000000)
        return dc_fail(err, "%s: repeats times prompts can be 10000000 at most", scenario->path);
    out->model_hash = dc_checkpoint_hash(out->model->checkpoint);
    return DC_OK;
}

void dc_subject_release(dc_subject *s)
{
    dc_prompts_release(&s->prompts);
    dc_tokenizer_free(s->tokenizer);
    dc_model_free(s->model);
    dc_strings_free(&s->notes);
}

dc_job dc_subject_job(const dc_subject *s, const dc_settings *settings, int n_passes)
{
    dc_job job = { dc_strdup(s->model->checkpoint->source), *settings, .n_passes = n_passes,
                   .probe.tap = -1 };
    for (int i = 0; i < s->prompts.n; i++) {
        const dc_prompt *prompt = &s->prompts.at[i];
        dc_ints ids = { dc_memdup(prompt->ids.at, prompt->ids.n, sizeof(int)), prompt->ids.n,
                        prompt->ids.n };
        DC_PUSH(job.requests, (dc_request){ ids, dc_prompt_settings(prompt, settings).generate });
    }
    return job;
}

json_t *dc_subject_text(const dc_subject *s, const int *ids, int n_ids)
{
    if (!s->tokenizer) return json_null();
    dc_text text = { 0 };
    dc_tokenizer_decode(&text, s->tokenizer, ids, n_ids);
    json_t *json = dc_json_from_bytes(text.bytes, text.size);
    free(text.bytes);
    return json;
}
