#include "harness/check/scorer.h"

#include "base/file.h"
#include "harness/scenario/emit.h"

#include <unistd.h>

enum { TOKENS_PER_JOB = 1 << 17, N_SAMPLED = 8 };

static const dc_strings no_secrets;

static dc_status open_engine(dc_scorer *s, dc_error *err)
{
    if (s->dtype < 0) s->dtype = s->inputs.model->config.dtype;
    json_t *json =
        json_pack("{ss so s{ss} s[{s[i]}] s{si}}", "name", "mismatch", "model",
                  dc_json_from_string(s->model), "engine", "dtype", dc_dtype_names[s->dtype],
                  "prompts", "ids", 0, "generate", "max_tokens", 1);
    dc_text text = { 0 };
    dc_yaml_emit(&text, json);
    dc_status st = dc_scenario_parse(&s->scenario, "--model", &text, NULL, err);
    free(text.bytes);
    json_decref(json);
    DC_TRY(st);
    DC_TRY(dc_inputs_load_like(&s->scenario_inputs, s->scenario, &s->inputs, err));
    if (!dc_inputs_fit_in_memory(&s->inputs, &s->scenario->matrix.runs.at[0].settings.engine))
        return dc_fail(err, "the weights of %s do not fit in memory", s->model);
    s->runner = (dc_runner){ s->scenario, &s->scenario_inputs, .folder = s->folder,
                             .progress = s->progress };
    return dc_target_open(&s->runner.target, s->scenario, &s->scenario_inputs, s->folder, err);
}

dc_status dc_scorer_open(dc_scorer *s, dc_error *err)
{
    s->python =
        (dc_python){ .secrets = &no_secrets, { dc_path_resolve(s->folder, "torch.log") }, -1 };
    dc_status st = dc_inputs_load_model(&s->inputs, s->model, s->progress, err);
    if (st != DC_OK && (!s->inputs.refused_model || s->kind == DC_ENGINE_SCORER)) return DC_ERROR;
    if (st != DC_OK && s->kind == DC_ANY_SCORER)
        dc_result_note(s->result, "the built-in engine cannot read this model: %s", err->message);
    if (st != DC_OK) s->kind = DC_TRANSFORMERS_SCORER;
    if (s->kind == DC_ANY_SCORER) s->kind = DC_ENGINE_SCORER;
    json_object_set_new(s->result, "model",
                        json_pack("{so}", "name", dc_json_from_string(s->model)));
    if (st == DC_OK) dc_result_set_model(s->result, s->model, &s->inputs);
    json_object_set_new(dc_json_at(s->result, "model"), "scored_by",
                        json_string(s->kind == DC_ENGINE_SCORER ? "engine" : "transformers"));
    if (s->kind == DC_ENGINE_SCORER) return open_engine(s, err);
    if (st == DC_OK && !dc_path_is_folder(s->inputs.model->checkpoint->source))
        return dc_fail(err, "transformers cannot load %s", s->model);
    return DC_OK;
}

void dc_scorer_close(dc_scorer *s)
{
    if (s->runner.target) s->runner.target->close(s->runner.target);
    dc_runner_release(&s->runner);
    dc_inputs_release(&s->scenario_inputs);
    dc_scenario_free(s->scenario);
    dc_inputs_release(&s->inputs);
    if (s->python.secrets) dc_python_release(&s->python);
}

/* The first `n` tokens of a rollout's response. */
typedef struct {
    const dc_rollout *rollout;
    int n;
    double *logprobs; /* where they go; NULL if its logits are wanted instead */
} task;

typedef DC_LIST(task) tasks;

static dc_ints ids_of(const task *t, bool of_response)
{
    int n_prompt = dc_rollout_n_prompt(t->rollout);
    return (dc_ints){ t->rollout->tokens.at + (of_response ? n_prompt : 0),
                      of_response ? t->n : n_prompt };
}

static dc_status check_task(const dc_scorer *s, const task *t, dc_error *err)
{
    const dc_rollout *r = t->rollout;
    const dc_config *config = s->inputs.model ? &s->inputs.model->config : NULL;
    int n = dc_rollout_n_prompt(r) + t->n;
    if (n == t->n)
        return dc_fail(err,
                       "--model needs the token ids of each prompt and response, and row %d "
                       "lacks them",
                       r->line);
    if (config && n > config->context)
        return dc_fail(err, "row %d has %d tokens, and the model's context holds %d", r->line, n,
                       config->context);
    for (int i = 0; i < n; i++)
        if (r->tokens.at[i] < 0 || (config && r->tokens.at[i] >= config->vocab))
            return dc_fail(err, "token %d of row %d is outside the model's vocabulary", i, r->line);
    return DC_OK;
}

static void add_row(dc_fit_rows *rows, const float *logits, int vocab, const dc_rollout *r, int i)
{
    if (logits && dc_rollout_has_gap(r, i))
        dc_fit_rows_add(rows, logits, vocab, r->tokens.at[dc_rollout_n_prompt(r) + i],
                        (double[]){ r->logprobs[0][i], r->logprobs[1][i] });
}

void dc_fit_rows_add_track(dc_fit_rows *rows, const dc_track *track, const dc_rollout *r, int n)
{
    int tap = dc_graph_find_role(track->graph, DC_ROLE_LOGITS);
    for (int i = 0; i < DC_MIN(n, r->n); i++)
        add_row(rows, dc_track_row(track, (dc_site){ tap, track->n_prompt - 1 + i }).values,
                track->graph->taps.at[tap].width, r, i);
}

static dc_status run_engine(dc_fit_rows *rows, dc_scorer *s, const tasks *all, const char *label,
                            dc_error *err)
{
    dc_run *run = dc_runner_add(&s->runner, s->scenario->matrix.runs.at, NULL);
    run->settings.workload.decode_vs_prefill = true;
    dc_job job = dc_runner_job(&s->runner, run, 1);
    dc_request model = job.requests.at[--job.requests.n];
    free(model.ids.at);
    for (int i = 0; i < all->n; i++) {
        dc_ints prompt = ids_of(&all->at[i], false), response = ids_of(&all->at[i], true);
        DC_PUSH(job.requests,
                (dc_request){ dc_ints_copy(&prompt), model.generate, dc_ints_copy(&response) });
    }
    if (rows) job.capture.scope = DC_CAPTURE_LOGITS;
    DC_TRY(dc_runner_launch(&s->runner, run, &job, label, err));
    for (int i = 0; i < all->n; i++) {
        const task *t = &all->at[i];
        const dc_doubles *scored = &run->outcome.outputs.at[i].logprobs;
        if (scored->n != t->n) return dc_fail(err, "the engine scored only a part of a rollout");
        for (int j = 0; !rows && j < t->n; j++)
            t->logprobs[j] = (float)scored->at[j];
        if (!rows) continue;
        dc_track track = dc_recording_track(run->outcome.recording, i);
        track.n_prompt = dc_rollout_n_prompt(t->rollout);
        dc_fit_rows_add_track(rows, &track, t->rollout, t->n);
    }
    dc_outcome_release(&run->outcome);
    return DC_OK;
}

static json_t *python_job(const dc_scorer *s, const char *key, json_t *value)
{
    const char *folder =
        s->inputs.model ? s->inputs.model->checkpoint->source : s->inputs.refused_model;
    return json_pack("{s{so} s{so ss*}}", "rollouts", key, value, "torch", "model",
                     dc_json_from_string(folder), "dtype",
                     s->dtype < 0 ? NULL : dc_dtype_names[s->dtype]);
}

/* The recording has a row of floats for each token: its logprob, or all its logits. */
static dc_status read_floats(dc_fit_rows *rows, dc_scorer *s, const tasks *all, const int fds[2],
                             dc_error *err)
{
    json_t *answer = dc_json_read_fd(fds[0]);
    int width = dc_json_int(answer, "width");
    if (s->dtype < 0) s->dtype = dc_name_index(dc_dtype_names, dc_json_string(answer, "dtype"));
    dc_mapping file = { 0 };
    dc_status st = width > 0 ? dc_file_map_fd(&file, fds[1], "transformers' scores", err)
                             : dc_fail(err, "transformers could not score the rollouts: %s",
                                       dc_json_string(answer, "error"));
    size_t at = 0;
    for (const task *t = all->at; st == DC_OK && t < all->at + all->n; t++) {
        if (at + (size_t)t->n * width > file.size / sizeof(float))
            st = dc_fail(err, "transformers scored only a part of a rollout");
        for (int i = 0; st == DC_OK && i < t->n; i++, at += width) {
            const float *row = (const float *)file.bytes + at;
            if (rows) add_row(rows, row, width, t->rollout, i);
            if (!rows) t->logprobs[i] = *row;
        }
    }
    dc_file_unmap(&file);
    json_decref(answer);
    return st;
}

static dc_status run_transformers(dc_fit_rows *rows, dc_scorer *s, const tasks *all,
                                  const char *label, dc_error *err)
{
    json_t *list = json_array();
    for (int i = 0; i < all->n; i++) {
        dc_ints prompt = ids_of(&all->at[i], false), response = ids_of(&all->at[i], true);
        json_array_append_new(list, json_pack("[oo]", dc_json_from_ints(prompt.at, prompt.n),
                                              dc_json_from_ints(response.at, response.n)));
    }
    int fds[2];
    dc_status st =
        dc_python_exchange(fds, &s->python, python_job(s, rows ? "logits" : "score", list),
                           &(dc_watch){ s->progress, label }, err);
    if (st == DC_OK) st = read_floats(rows, s, all, fds, err);
    for (int i = 0; i < 2; i++)
        if (fds[i] >= 0) close(fds[i]);
    return st;
}

static dc_status run_tasks(dc_fit_rows *rows, dc_scorer *s, const tasks *all, dc_error *err)
{
    dc_status st = DC_OK;
    for (int i = 0; i < all->n; i++)
        DC_TRY(check_task(s, &all->at[i], err));
    for (int first = 0, end = 0; first < all->n && st == DC_OK; first = end) {
        for (long n_tokens = 0; end < all->n && n_tokens < TOKENS_PER_JOB; end++)
            n_tokens += dc_rollout_n_prompt(all->at[end].rollout) + all->at[end].n;
        char *label = dc_format("scoring rollouts %d to %d of %d", first + 1, end, all->n);
        st = (s->kind == DC_ENGINE_SCORER ? run_engine : run_transformers)(
            rows, s, &(tasks){ all->at + first, end - first }, label, err);
        free(label);
    }
    return st;
}

/* Scores are fp32, and a file may spell the same one with fewer digits. */
dc_status dc_scorer_score(dc_scorer *s, dc_rollouts *rollouts, int side, dc_error *err)
{
    tasks all = { 0 };
    for (dc_rollout *r = rollouts->at; r < rollouts->at + rollouts->n; r++) {
        r->logprobs[side] = dc_alloc(r->n, sizeof(double));
        if (r->n) DC_PUSH(all, (task){ r, r->n, r->logprobs[side] });
    }
    dc_status st = run_tasks(NULL, s, &all, err);
    free(all.at);
    EACH_GAP (r, i, rollouts)
        if ((float)r->logprobs[!side][i] == r->logprobs[side][i])
            r->logprobs[side][i] = r->logprobs[!side][i];
    return st;
}

dc_status dc_scorer_sample(dc_fit_rows *out, dc_scorer *s, const dc_rollouts *rollouts,
                           dc_error *err)
{
    tasks all = { 0 };
    int n = DC_MIN(rollouts->n, N_SAMPLED);
    for (long long i = 0; i < n; i++) {
        const dc_rollout *r = &rollouts->at[i * rollouts->n / n];
        if (r->n && dc_rollout_n_prompt(r))
            DC_PUSH(all, (task){ r, DC_MIN(r->n, DC_MAX_FIT_ROWS / n) });
    }
    if (!all.n)
        dc_result_note(s->result, "the model was not run: the rollouts lack their prompts' ids");
    dc_status st = run_tasks(out, s, &all, err);
    free(all.at);
    return st;
}

dc_status dc_scorer_spell(dc_scorer *s, json_t *worst, dc_error *err)
{
    if (s->kind != DC_TRANSFORMERS_SCORER || s->inputs.tokenizer || !json_array_size(worst))
        return DC_OK;
    json_t *ids = json_array(), *token;
    size_t i;
    json_array_foreach (worst, i, token)
        json_array_append(ids, dc_json_at(token, "ids"));
    json_t *answer = dc_python_ask(&s->python, python_job(s, "spell", ids),
                                   &(dc_watch){ s->progress, "loading the tokenizer" }, err);
    if (!answer) return DC_ERROR;
    json_array_foreach (worst, i, token)
        if (!json_array_size(dc_json_at(token, "texts")))
            json_object_set(token, "texts", json_array_get(dc_json_at(answer, "texts"), i));
    json_decref(answer);
    return DC_OK;
}
