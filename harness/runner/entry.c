#include "harness/runner/entry.h"

void dc_entry_begin(dc_runner *r, dc_run *run, const dc_run *against, const char *axis)
{
    run->entry =
        json_pack("{ss ss? ss? ss so sn s[]}", "id", run->id, "against",
                  against ? against->id : NULL, "axis", axis, "status", "skipped", "settings",
                  dc_scenario_settings_json(r->scenario, &run->settings), "observed", "requests");
    json_array_append_new(dc_json_at(r->result, "runs"), run->entry);
}

void dc_entry_set_status(const dc_run *run, const char *status)
{
    json_object_set_new(run->entry, "status", json_string(status));
}

/* Takes the object over. */
static json_t *values_of(json_t *object)
{
    json_t *list = json_array(), *value;
    const char *key;
    json_object_foreach (object, key, value)
        json_array_append(list, value);
    json_decref(object);
    return list;
}

static json_t *group_passes(const dc_runner *r, const dc_run *run, int prompt)
{
    json_t *groups = json_object();
    for (int pass = 0; pass < dc_runner_n_passes(r, run); pass++)
        dc_output_add_to_group(groups, dc_runner_output(r, run, pass, prompt), "passes",
                               json_integer(pass));
    return values_of(groups);
}

/* For each prompt with copies, how many different outputs they gave in all passes. */
static json_t *count_distinct(const dc_runner *r, const dc_run *run)
{
    const dc_prompts *prompts = &r->inputs->prompts;
    json_t *counts = json_array();
    int n_passes = dc_runner_n_passes(r, run);
    for (int first = 0, end; first < prompts->n; first = end) {
        json_t *tokens = json_object(), *logits = json_object();
        for (end = first; end < prompts->n && prompts->at[end].original == first; end++) {
            for (int pass = 0; pass < n_passes; pass++) {
                const dc_output *output = dc_runner_output(r, run, pass, end);
                json_object_set_new(tokens, output->tokens_hash, json_null());
                json_object_set_new(logits, dc_request_hash(output->json), json_null());
            }
        }
        if (end > first + 1)
            json_array_append_new(counts,
                                  json_pack("{si si si si}", "prompt", first, "outputs",
                                            (end - first) * n_passes, "distinct_tokens",
                                            (int)json_object_size(tokens), "distinct_logits",
                                            (int)json_object_size(logits)));
        json_decref(tokens);
        json_decref(logits);
    }
    return counts;
}

/* An output that ends in at least 24 tokens, and four rounds, of one short cycle; or NULL. */
static json_t *find_loop(const dc_ints *ids)
{
    for (int period = 1; period <= 16 && period < ids->n; period++) {
        int start = ids->n - period;
        while (start > 0 && ids->at[start - 1] == ids->at[start - 1 + period])
            start--;
        if (ids->n - start >= DC_MAX(24, 4 * period))
            return json_pack("{si si}", "start", start, "period", period);
    }
    return NULL;
}

static json_t *describe_request(dc_runner *r, const dc_run *run, int index)
{
    const dc_prompt *prompt = &r->inputs->prompts.at[index];
    const dc_output *output = dc_runner_output(r, run, 0, index);
    json_t *first = json_array_get(dc_json_at(r->runs.at[0]->entry, "requests"), index),
           *shared = dc_json_at(first, "prompt_ids"); /* held once, for all runs */
    json_t *ids = !prompt->ids.n ? json_null()
                  : json_array_size(shared) == (size_t)output->n_prompt
                      ? json_incref(shared)
                      : dc_json_from_ints(prompt->ids.at, DC_MIN(output->n_prompt, prompt->ids.n));
    json_t *request = json_pack("{si so so sn sn sn}", "prompt", index, "prompt_ids", ids, "text",
                                dc_inputs_text(r->inputs, output->ids.at, output->ids.n),
                                "output_ids", "logprobs", "logits_sha256");
    json_object_update(request, output->json);
    json_object_del(request, "trace");
    json_object_del(request, "positions");
    if (r->scenario->matrix.repeats > 1)
        json_object_set_new(request, "repeats", group_passes(r, run, index));
    if (json_object_set_new(request, "loop", find_loop(&output->ids)) == 0)
        dc_result_note(r->result, "an output of prompt %d degenerates into a loop",
                       prompt->original);
    return request;
}

static void add_environment(dc_runner *r, const dc_outcome *outcome)
{
    json_t *environment = dc_json_at(r->result, "environment");
    if (!dc_json_at(environment, "backend")) {
        json_object_update(environment, outcome->environment);
        const char *reason = r->scenario->why_cpu ? r->scenario->why_cpu
                                                  : dc_json_string(outcome->json, "backend_reason");
        if (*reason) json_object_set_new(environment, "backend_reason", json_string(reason));
    }
    json_object_update_missing(environment,
                               outcome->environment); /* libraries that only it opened */
    if (dc_json_bool(outcome->environment, "simulated"))
        json_object_set_new(environment, "simulated", json_true());
}

void dc_entry_add_outcome(dc_runner *r, const dc_run *run)
{
    const dc_outcome *outcome = &run->outcome;
    add_environment(r, outcome);
    for (size_t i = 0; i < json_array_size(outcome->notes); i++)
        dc_result_note(r->result, "%s", json_string_value(json_array_get(outcome->notes, i)));
    if (dc_json_at(outcome->json, "switched_off"))
        dc_result_switch_off(r->result, "%s", dc_json_string(outcome->json, "switched_off"));
    json_object_set(run->entry, "observed", outcome->observed);
    if (outcome->audit) dc_result_add_audit(r->result, run->entry, outcome->audit);
    json_object_set_new(run->entry, "copies", count_distinct(r, run));
    if (dc_starts_with(dc_json_string(outcome->observed, "tactics"), "scripted"))
        dc_result_note(
            r->result,
            "tactics were timed by a scripted clock (engine.tuning.clock), not by a real one");
    for (int i = 0; i < r->inputs->prompts.n; i++)
        json_array_append_new(dc_json_at(run->entry, "requests"), describe_request(r, run, i));
}

/* Where only a later pass differs, a restart's passes are all counted. Returns how many runs. */
static int group_restarts(json_t *groups, const dc_finding *f, const dc_runner *r, int first)
{
    const dc_run *against = dc_runner_run_of(r, f, DC_AGAINST);
    int n_runs = 0;
    for (int i = first; i < r->runs.n; i++) {
        const dc_run *run = r->runs.at[i];
        bool is_alike = run->spec == against->spec ||
                        (dc_streq(run->spec->axis, "restarts") && run->against == against);
        int n_passes =
            is_alike ? DC_MIN(dc_runner_n_passes(r, run), f->ids[DC_RUN].pass ? INT32_MAX : 1) : 0;
        for (int pass = 0; pass < n_passes; pass++)
            dc_output_add_to_group(
                groups, dc_runner_output(r, run, pass, f->ids[DC_RUN].prompt), "members",
                pass ? json_sprintf("%s, pass %d", run->id, pass) : json_string(run->id));
        n_runs += n_passes > 0;
    }
    return n_runs;
}

/* On another axis, passes are held to the output that they were compared with. */
void dc_describe_flakiness(dc_finding *f, const dc_runner *r, int first)
{
    const dc_prompts *prompts = &r->inputs->prompts;
    const dc_run *against = dc_runner_run_of(r, f, DC_AGAINST),
                 *run = dc_runner_run_of(r, f, DC_RUN);
    dc_output_id usual = f->ids[DC_AGAINST];
    bool is_held = dc_setting_find(f->axis);
    if (is_held && r->target->can.replay) return;
    const char *unit = is_held ? "repeats" : f->axis;
    json_t *groups = json_object(), *group;
    if (dc_streq(unit, "restarts")) f->n_restarts = group_restarts(groups, f, r, first);
    if (dc_streq(unit, "repeats") && !is_held && run != against)
        dc_output_add_to_group(groups, dc_runner_output(r, against, 0, usual.prompt), "members",
                               json_string(against->id));
    for (int i = 0; dc_streq(unit, "repeats") && i < dc_runner_n_passes(r, run); i++)
        dc_output_add_to_group(groups, dc_runner_output(r, run, i, f->ids[DC_RUN].prompt),
                               "members", json_integer(i));
    for (int i = usual.prompt;
         dc_streq(unit, "copies") && i < prompts->n && prompts->at[i].original == usual.prompt; i++)
        dc_output_add_to_group(groups, dc_runner_output(r, run, 0, i), "members", json_integer(i));

    json_t *held = dc_output_digest(dc_runner_output(r, against, usual.pass, usual.prompt));
    const char *digest;
    int n_usual = 0;
    json_object_foreach (groups, digest, group) {
        int size = (int)json_array_size(dc_json_at(group, "members"));
        f->n_alike += size;
        if (!is_held || dc_streq(digest, json_string_value(held))) n_usual = DC_MAX(n_usual, size);
    }
    f->n_odd = f->n_alike - n_usual;
    if (f->n_alike > 1 && f->n_odd)
        dc_finding_add(f, "flaky",
                       json_pack("{si si ss so}", "differing", f->n_odd, "of", f->n_alike, "unit",
                                 unit, "groups", values_of(json_incref(groups))));
    json_decref(held);
    json_decref(groups);
}
