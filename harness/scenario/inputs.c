#include "harness/scenario/inputs.h"

#include "base/capacity.h"
#include "base/file.h"
#include "engine/load/gguf/file.h"
#include "engine/load/hash.h"
#include "engine/load/hub.h"
#include "kernels/cuda/cuda.h"

enum { MAX_OUTPUTS = 10000000, TRACE_CONCURRENCY = 16 };

static dc_status find_model(char **source, dc_inputs *s, const char *name, const char *folder,
                            const dc_progress *progress, dc_error *err)
{
    *source =
        dc_starts_with(name, DC_BUILTIN_PREFIX) ? dc_strdup(name) : dc_path_resolve(folder, name);
    if (dc_starts_with(name, DC_BUILTIN_PREFIX) || dc_path_is_folder(*source) ||
        dc_gguf_is_at(*source))
        return DC_OK;
    if (dc_path_exists(*source))
        return dc_fail(err, "%s is a file; give the folder that holds config.json, or a GGUF file",
                       *source);
    bool is_gguf = dc_ends_with(name, ".gguf");
    if (!dc_hub_is_id(name))
        return is_gguf ? dc_fail(err,
                                 "there is no file %s; one on the hub is named as "
                                 "org/name/file.gguf",
                                 *source)
                       : dc_fail(err,
                                 "there is no folder %s, and '%s' is neither a hub id "
                                 "(org/name) nor a builtin",
                                 *source, name);
    free(*source);
    if (dc_hub_fetch(source, &s->notes, name, progress, err) == DC_OK) return DC_OK;
    return is_gguf ? dc_fail(err, "%s is not a local file, and %s", name, err->message) : DC_ERROR;
}

static void offer_torch(const char *model, dc_error *err)
{
    json_t *name = dc_json_from_string(model);
    char *quoted = json_dumps(name, JSON_ENCODE_ANY);
    dc_error_set(err,
                 "%s. If transformers loads the model, this scenario checks it in PyTorch: "
                 "{torch: {model: %s}, prompts: [Hello], vary: {batch: [1, 4]}}",
                 err->message, quoted);
    free(quoted);
    json_decref(name);
}

static dc_status load_model(dc_inputs *s, const dc_node *name, const char *folder,
                            const dc_progress *progress, dc_error *err)
{
    char *source = NULL;
    dc_status st = find_model(&source, s, name->text, folder, progress, err);
    bool blames_a_file = st == DC_OK && !dc_starts_with(source, DC_BUILTIN_PREFIX);
    if (st == DC_OK) st = dc_model_open(&s->model, source, err);
    if (st != DC_OK && blames_a_file && !dc_gguf_is_at(source))
        s->refused_model = dc_strdup(source);
    free(source);
    if (st != DC_OK) return blames_a_file ? st : dc_node_fail(err, name, "%s", err->message);
    for (int i = 0; i < s->model->notes.n; i++)
        DC_PUSH(s->notes, dc_strdup(s->model->notes.at[i]));
    return DC_OK;
}

dc_status dc_inputs_take_foreign_traces(dc_inputs *s, dc_error *err)
{
    const dc_model *model = s->model;
    const dc_config *c = &model->config;
    bool is_traced_in_part = c->family->is_traced_in_part || c->is_multimodal || c->logit_cap != 0;
    if (!is_traced_in_part || !dc_path_is_folder(model->checkpoint->source)) return DC_OK;
    dc_error_set(err, "other engines' traces of %s have too few of the built-in engine's taps",
                 model->config.family->model_type);
    s->refused_model = dc_strdup(model->checkpoint->source);
    dc_model_free(s->model);
    s->model = NULL;
    return DC_UNSUPPORTED;
}

const dc_prompts *dc_inputs_others(const dc_inputs *s, const dc_node *node)
{
    for (int i = 0; i < s->others.n; i++)
        if (s->others.at[i].node == node) return &s->others.at[i].prompts;
    return NULL;
}

static dc_status add_other(dc_inputs *s, const dc_node *node, const dc_prompt_context *context,
                           dc_error *err)
{
    if (!node || dc_inputs_others(s, node)) return DC_OK;
    DC_PUSH(s->others, (dc_prompt_set){ node });
    return dc_prompts_read(&s->others.at[s->others.n - 1].prompts, node, context, err);
}

/* Ids need no tokenizer, so one that is missing or unsupported is an error only for a text. */
static dc_status load_prompts(dc_inputs *s, dc_scenario *scenario, dc_error *err)
{
    dc_error why = { "" };
    const dc_model *model = scenario->target == DC_TARGET_ENGINE ? s->model : NULL;
    if (model && !s->borrows_model && dc_model_tokenizer(&s->tokenizer, s->model, &why) == DC_ERROR)
        DC_PUSH(s->notes, dc_format("outputs have no text: %s", why.message));
    dc_prompt_context context = { model ? &model->config : NULL,
                                  s->tokenizer,
                                  why.message,
                                  model ? model->checkpoint : NULL,
                                  scenario->folder,
                                  &scenario->document,
                                  &s->notes };
    DC_TRY(dc_prompts_read(&s->prompts, scenario->prompts, &context, err));
    for (int i = 0; i < scenario->matrix.runs.n; i++) {
        const dc_workload *w = &scenario->matrix.runs.at[i].settings.workload;
        DC_TRY(add_other(s, w->traffic.prompts, &context, err));
        DC_TRY(add_other(s, w->history.after, &context, err));
    }
    return DC_OK;
}

static int cut_length(const dc_prompt *prompt, int cut)
{
    return cut ? DC_MIN(prompt->ids.n, cut) : prompt->ids.n;
}

/* Also widens `limits` to hold them. `prompts` may be NULL. */
static dc_status check_fit(dc_mix_limits *limits, const dc_inputs *s, const dc_prompts *prompts,
                           const dc_settings *run, dc_error *err)
{
    const dc_config *c = &s->model->config;
    for (int i = 0; prompts && i < prompts->n; i++) {
        const dc_node *at = prompts->at[i].source;
        dc_generate g = dc_prompt_settings(&prompts->at[i], run).generate;
        int n = cut_length(&prompts->at[i], prompts == &s->prompts ? run->workload.length : 0),
            n_pages = DC_CEIL_DIV(n + g.max_tokens, DC_PAGE);
        if (n + g.max_tokens > c->context)
            return dc_node_fail(
                err, at,
                "this prompt has %d tokens and max_tokens is %d, but the model's context holds %d",
                n, g.max_tokens, c->context);
        if (run->engine.kv_blocks && n_pages > run->engine.kv_blocks)
            return dc_node_fail(
                err, at,
                "this prompt and its output need %d KV blocks of %d tokens, and kv_blocks is %d",
                n_pages, DC_PAGE, run->engine.kv_blocks);
        if (g.stop[0] && !s->tokenizer)
            return dc_node_fail(
                err, at, "stop strings need a tokenizer, and this model has none; use stop_ids");
        for (int j = 0; j < g.stop_ids.n; j++)
            if (g.stop_ids.at[j] >= c->vocab)
                return dc_node_fail(err, at,
                                    "the stop id %d is outside the model's vocabulary of %d",
                                    g.stop_ids.at[j], c->vocab);
        if (prompts == &s->prompts) limits->longest_prompt = DC_MAX(limits->longest_prompt, n);
        limits->longest_sequence = DC_MAX(limits->longest_sequence, n + g.max_tokens);
    }
    return DC_OK;
}

/* The requests of a trace come at their own times. */
static dc_status settle_traffic(dc_traffic *t, const dc_prompts *prompts, const char *path,
                                dc_error *err)
{
    bool is_timed = prompts;
    for (int i = 0; prompts && i < prompts->n; i++)
        is_timed &= prompts->at[i].arrival >= 0;
    if (is_timed && !t->has_own_arrivals) t->arrivals = DC_RECORDED_ARRIVALS;
    if (is_timed && !t->has_own_concurrency) t->concurrency = TRACE_CONCURRENCY;
    if (is_timed || t->arrivals != DC_RECORDED_ARRIVALS) return DC_OK;
    return dc_fail(
        err, "%s: recorded arrivals need a trace, or prompts that each have an 'arrival'", path);
}

/* LongRoPE's two tables make two functions, whose difference is neither rounding nor a bug. */
static dc_status check_rope_tables(const dc_inputs *s, const dc_scenario *scenario,
                                   const dc_run_spec *run, dc_error *err)
{
    if (run->against < 0) return DC_OK;
    const dc_rope *rope = &s->model->config.rope;
    const dc_settings *sides[] = { &scenario->matrix.runs.at[run->against].settings,
                                   &run->settings };
    for (const dc_prompt *p = s->prompts.at; p < s->prompts.at + s->prompts.n; p++) {
        int lengths[2];
        for (int i = 0; i < 2; i++)
            lengths[i] = cut_length(p, sides[i]->workload.length) +
                         dc_prompt_settings(p, sides[i]).generate.max_tokens;
        if (dc_rope_table_for(rope, lengths[0]) != dc_rope_table_for(rope, lengths[1]))
            return dc_node_fail(err, p->source,
                                "along %s, this prompt and its output go from %d tokens to %d, and "
                                "past %g the model "
                                "takes another LongRoPE table; keep both runs on one side of that",
                                run->axis, lengths[0], lengths[1], rope->original_context);
    }
    return DC_OK;
}

static dc_status settle_run(const dc_inputs *s, const dc_scenario *scenario, dc_run_spec *run,
                            dc_error *err)
{
    dc_settings *settings = &run->settings;
    dc_workload *w = &settings->workload;
    DC_TRY(
        settle_traffic(&w->traffic, dc_inputs_others(s, w->traffic.prompts), scenario->path, err));
    for (int i = 0; w->length && scenario->launch && i < s->prompts.n; i++)
        if (s->prompts.at[i].given)
            return dc_node_fail(err, s->prompts.at[i].source,
                                "length counts tokens, so here it needs prompts of ids");
    if (scenario->target != DC_TARGET_ENGINE) return DC_OK;
    dc_mix_limits limits = { .compares_logits = scenario->compare.on == DC_ON_LOGITS };
    if (settings->engine.dtype == DC_DTYPE_OF_CHECKPOINT)
        settings->engine.dtype = s->model->config.dtype;
    DC_TRY(check_fit(&limits, s, &s->prompts, settings, err));
    DC_TRY(check_fit(&limits, s, dc_inputs_others(s, w->traffic.prompts), settings, err));
    DC_TRY(check_fit(&limits, s, dc_inputs_others(s, w->history.after), settings, err));
    if (dc_streq(run->axis, "length") && !limits.compares_logits)
        return dc_fail(err,
                       "%s: prompts of different lengths share no output, so the length axis needs "
                       "'compare: logits'",
                       scenario->path);
    int length = w->length;
    if (w->schedule) dc_workload_mix(w, &settings->engine, limits);
    if (check_rope_tables(s, scenario, run, err) != DC_OK)
        w->length = length; /* if the mix cut it */
    return check_rope_tables(s, scenario, run, err);
}

static dc_status load_workload(dc_inputs *out, dc_scenario *scenario, dc_error *err)
{
    DC_TRY(load_prompts(out, scenario, err));
    for (int i = 0; i < scenario->matrix.runs.n; i++)
        DC_TRY(settle_run(out, scenario, &scenario->matrix.runs.at[i], err));
    if (scenario->compare.on == DC_ON_TEXT && scenario->target == DC_TARGET_ENGINE &&
        !out->tokenizer)
        return dc_node_fail(err, scenario->model,
                            "this model has no tokenizer, so its text cannot be compared");
    if ((long)scenario->matrix.repeats * out->prompts.n > MAX_OUTPUTS)
        return dc_fail(err, "%s: repeats times prompts can be %d at most", scenario->path,
                       MAX_OUTPUTS);
    return DC_OK;
}

/* A GPU refuses what does not fit by itself, and other hosts have their own memory. */
bool dc_inputs_fit_in_memory(const dc_inputs *s, const dc_engine_settings *e)
{
    return !s->model || dc_model_size(s->model, e->dtype) <= dc_memory_capacity() ||
           e->collectives == DC_COMM_MPI ||
           (e->backend != DC_BACKEND_CPU && dc_cuda_count(&(int){ 0 }, &(dc_error){ "" }) == DC_OK);
}

/* Hashing such a model would take minutes, and loading it would get some process killed. */
static dc_status check_memory(const dc_inputs *s, const dc_scenario *scenario, dc_error *err)
{
    for (int i = 0; i < scenario->matrix.runs.n; i++) {
        const dc_engine_settings *e = &scenario->matrix.runs.at[i].settings.engine;
        if (!dc_inputs_fit_in_memory(s, e))
            return dc_node_fail(err, scenario->model,
                                "the weights take %.1f GiB in %s, and there are %.1f GiB of memory",
                                (double)dc_model_size(s->model, e->dtype) / 0x1p30,
                                dc_dtype_names[e->dtype], (double)dc_memory_capacity() / 0x1p30);
    }
    return DC_OK;
}

dc_status dc_inputs_load(dc_inputs *out, dc_scenario *scenario, const dc_progress *progress,
                         dc_error *err)
{
    *out = (dc_inputs){ 0 };
    dc_status st =
        scenario->model ? load_model(out, scenario->model, scenario->folder, progress, err) : DC_OK;
    if (out->model && scenario->target == DC_TARGET_COMMAND)
        st = dc_inputs_take_foreign_traces(out, err);
    if (st == DC_UNSUPPORTED && out->refused_model && scenario->target == DC_TARGET_ENGINE)
        offer_torch(scenario->model->text, err);
    if (st != DC_OK) {
        if (!out->refused_model || scenario->target != DC_TARGET_COMMAND) return DC_ERROR;
        DC_PUSH(out->notes, dc_format("transformers checks the traces, since the built-in engine "
                                      "does not support this model: %s",
                                      err->message));
    }
    DC_TRY(load_workload(out, scenario, err));
    if (scenario->target == DC_TARGET_ENGINE) DC_TRY(check_memory(out, scenario, err));
    if (out->model) out->model_hash = dc_checkpoint_hash(out->model->checkpoint, progress);
    return DC_OK;
}

dc_status dc_inputs_load_model(dc_inputs *out, const char *name, const dc_progress *progress,
                               dc_error *err)
{
    *out = (dc_inputs){ 0 };
    DC_TRY(
        load_model(out, &(dc_node){ .file = "--model", .text = (char *)name }, ".", progress, err));
    dc_model_tokenizer(&out->tokenizer, out->model, err); /* without one, outputs have no text */
    out->model_hash = dc_checkpoint_hash(out->model->checkpoint, progress);
    return DC_OK;
}

dc_status dc_inputs_load_like(dc_inputs *out, dc_scenario *scenario, const dc_inputs *other,
                              dc_error *err)
{
    *out = (dc_inputs){ other->model, NULL, other->model_hash, other->tokenizer,
                        .borrows_model = true };
    return load_workload(out, scenario, err);
}

void dc_inputs_release(dc_inputs *s)
{
    for (int i = 0; i < s->others.n; i++)
        dc_prompts_release(&s->others.at[i].prompts);
    free(s->others.at);
    dc_prompts_release(&s->prompts);
    dc_strings_free(&s->notes);
    free(s->refused_model);
    if (s->borrows_model) return;
    dc_tokenizer_free(s->tokenizer);
    dc_model_free(s->model);
}

json_t *dc_inputs_text(const dc_inputs *s, const int *ids, int n_ids)
{
    if (!s->tokenizer) return json_null();
    dc_text text = { 0 };
    dc_tokenizer_decode(&text, s->tokenizer, ids, n_ids);
    json_t *json = dc_json_from_bytes(text.bytes, text.size);
    free(text.bytes);
    return json;
}
