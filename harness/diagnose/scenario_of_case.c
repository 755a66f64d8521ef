#include "harness/diagnose/scenario_of_case.h"

#include "base/file.h"
#include "harness/scenario/launch.h"
#include "harness/scenario/probing.h"

#include <string.h>

/* A text is cut at so many bytes. */
static json_t *content_json(const dc_prompt *p, int length)
{
    if (!p->given)
        return json_pack(
            "{so}", "ids",
            dc_json_from_ints(p->ids.at, length ? DC_MIN(length, p->ids.n) : p->ids.n));
    if (json_is_object(p->given)) return json_copy(p->given);
    if (!json_is_string(p->given)) return json_pack("{sO}", "messages", p->given);
    const char *text = json_string_value(p->given);
    size_t size = json_string_length(p->given);
    return json_pack("{ss%}", "text", text,
                     dc_utf8_valid_prefix(text, length ? DC_MIN((size_t)length, size) : size));
}

static json_t *prompts_json(const dc_prompts *all, dc_span span, int length, int max_tokens)
{
    json_t *list = json_array();
    for (int i = span.first, end = span.first + span.count, copies; i < end; i += copies) {
        const dc_prompt *p = &all->at[i];
        for (copies = 1; i + copies < end && p[copies].original == p->original;)
            copies++;
        json_t *generate = p->generate ? dc_node_to_json(p->generate) : NULL;
        if (max_tokens) json_object_del(generate, "max_tokens");
        json_t *entry = content_json(p, length);
        dc_json_extend(entry,
                       json_pack("{so* so*}", "copies", copies > 1 ? json_integer(copies) : NULL,
                                 "generate", generate));
        if (p->arrival >= 0) json_object_set_new(entry, "arrival", json_integer(p->arrival));
        json_array_append_new(list, entry);
    }
    return list;
}

/* Every prompt is changed in the same way, which keeps what they share. Without a vocabulary, the
 * only ids known to be valid are a prompt's own. */
static void hold_out(json_t *prompt, int round, int vocab)
{
    json_t *messages = json_deep_copy(dc_json_at(prompt, "messages")),
           *ids = dc_json_at(prompt, "ids"), *id;
    json_t *holder = messages ? json_array_get(messages, json_array_size(messages) - 1) : prompt;
    const char *key = messages ? "content" : "text";
    if (json_is_string(dc_json_at(holder, key)))
        json_object_set_new(holder, key,
                            json_sprintf("Part %d. %s", round + 1, dc_json_string(holder, key)));
    json_object_set_new(prompt, "messages", messages);
    size_t i;
    json_array_foreach (ids, i, id)
        if (vocab)
            json_integer_set(id, (json_integer_value(id) + 1 + 37 * round % DC_MAX(vocab - 1, 1)) %
                                     vocab);
    if (!vocab) json_array_insert(ids, 0, json_array_get(ids, json_array_size(ids) - 1));
}

/* A server chooses its kernels by the rows in a step, and a setting that is good for long prompts
 * may not be for these. */
static void add_short_prompts(json_t *list, const dc_prompt *like)
{
    static const char *const texts[] = { "Count to twenty",
                                         "Which birds can swim, and how do they?" };
    for (int i = 0; i < DC_COUNT(texts) && like->given; i++)
        json_array_append_new(
            list, json_is_string(like->given)
                      ? json_pack("{ss}", "text", texts[i])
                      : json_pack("{s[{ss ss}]}", "messages", "role", "user", "content", texts[i]));
}

static json_t *own_prompts_json(const dc_case *c)
{
    const dc_inputs *inputs = c->runner->inputs;
    const dc_prompt *first = &inputs->prompts.at[c->prompts.first];
    json_t *list = prompts_json(&inputs->prompts, c->prompts, c->prompt_length, c->max_tokens),
           *prompt;
    if (!c->held_out) return list;
    int half = DC_CEIL_DIV(first->ids.n + (int)json_string_length(first->given), 2);
    json_t *shorter =
        prompts_json(&inputs->prompts, (dc_span){ c->prompts.first, 1 }, half, c->max_tokens);
    int vocab = inputs->model ? inputs->model->config.vocab : 0;
    size_t i;
    json_array_foreach (list, i, prompt)
        hold_out(prompt, c->held_out, vocab);
    hold_out(json_array_get(shorter, 0), c->held_out + 1, vocab);
    json_array_extend(list, shorter);
    json_decref(shorter);
    if (c->runner->target->can.schedules_itself) add_short_prompts(list, first);
    return list;
}

static void inline_prompts(json_t *value, const char *key, const dc_case *c, const dc_node *node)
{
    const dc_prompts *prompts = dc_inputs_others(c->runner->inputs, node);
    if (prompts)
        json_object_set_new(value, key, prompts_json(prompts, (dc_span){ 0, prompts->n }, 0, 0));
}

/* A file that one run of the case exports for another gets a name of its own, so that no trial
 * writes over the user's. */
static void settle_tuning(json_t *value, const dc_case *c, const dc_tuning_files *files)
{
    static const char passed_on[] = "${report}/repro-tuning.json";
    bool is_made = false, is_used = false;
    for (int i = 0; i < c->n_runs; i++) {
        is_made |= dc_streq(c->runs[i].tuning.export, files->import);
        is_used |= dc_streq(c->runs[i].tuning.import, files->export);
    }
    json_object_del(value, "export");
    if (is_used) json_object_set_new(value, "export", json_string(passed_on));
    if (!files->import) return;
    char *path = dc_scenario_path(c->runner->scenario, c->runner->folder, files->import),
         *absolute = dc_path_absolute(path);
    json_object_set_new(value, "import", dc_json_from_string(is_made ? passed_on : absolute));
    free(absolute);
    free(path);
}

static json_t *value_of(const dc_case *c, const dc_settings *run, const char *name)
{
    json_t *value = dc_settings_get(run, name);
    if (dc_streq(name, "torch.model") || dc_streq(name, "torch.load")) {
        json_t *absolute =
            dc_torch_source_to_json(json_string_value(value), c->runner->scenario->folder);
        json_decref(value);
        return absolute;
    }
    if (dc_streq(name, "traffic"))
        inline_prompts(value, "prompts", c, run->workload.traffic.prompts);
    const dc_history *history = &run->workload.history;
    if (dc_streq(name, "history") && history->warm && !history->memory && !history->after) {
        json_decref(value);
        return json_string("warm"); /* as people write it, so that a trial's run has the same id */
    }
    if (dc_streq(name, "history")) inline_prompts(value, "after", c, history->after);
    if (dc_streq(name, "tuning")) settle_tuning(value, c, &run->tuning);
    return value;
}

/* Runs that a change to the case has made alike are restarts of one another. */
static void add_axis(json_t *vary, const dc_case *c)
{
    json_t *values = json_array();
    for (int i = dc_streq(c->axis, "schedules"); i < c->n_runs; i++) {
        json_t *value = value_of(c, &c->runs[i], c->axis);
        bool is_new = true;
        for (size_t j = 0; j < json_array_size(values); j++)
            is_new &= !json_equal(value, json_array_get(values, j));
        if (is_new) json_array_append(values, value);
        json_decref(value);
    }
    if (json_array_size(values) == 1 && !dc_streq(c->axis, "schedules"))
        json_object_set_new(vary, "restarts", json_integer(2));
    json_object_set(vary, c->axis, dc_streq(c->axis, "decode_vs_prefill") ? json_true() : values);
    json_decref(values);
}

/* Each value of each axis is in some run that is held against the baseline itself. */
static void add_all_axes(json_t *vary, const dc_case *whole)
{
    const dc_runner *r = whole->runner;
    for (int i = 0; i < r->runs.n; i++) {
        const dc_run *run = r->runs.at[i];
        const char *axis = run->spec->axis;
        if (run->role != DC_AS_WRITTEN || run->against != whole->sources[0] ||
            !dc_setting_find(axis))
            continue;
        dc_case pair = *whole;
        pair.axis = axis;
        pair.runs[pair.n_runs++] = run->settings;
        if (json_array_size(json_object_get(vary, axis)) > 1)
            json_array_append_new(json_object_get(vary, axis),
                                  value_of(&pair, &run->settings, axis));
        else
            add_axis(vary, &pair);
    }
}

/* Without the axis, and without what the defaults say already. */
static json_t *section_json(const dc_case *c, const char *section)
{
    dc_settings defaults = dc_settings_default(), base = c->runs[0];
    if (c->max_tokens) base.generate.max_tokens = c->max_tokens;
    base.workload.decode_vs_prefill = false;
    json_t *all = dc_settings_to_json(&base, section),
           *usual = dc_settings_to_json(&defaults, section), *kept = json_object(), *given;
    bool has_prefix = dc_streq(section, "generate") || dc_streq(section, "torch");
    const char *key;
    json_object_foreach (all, key, given) {
        char *name = has_prefix ? dc_format("%s.%s", section, key) : dc_strdup(key);
        if (!dc_streq(name, c->axis) && !json_equal(given, json_object_get(usual, key))) {
            json_t *value = value_of(c, &base, name);
            json_object_set_new(kept, key,
                                dc_streq(section, "workload") ? json_pack("[o]", value) : value);
        }
        free(name);
    }
    json_decref(all);
    json_decref(usual);
    return kept;
}

static json_t *model_json(const dc_case *c)
{
    const char *name = c->runner->scenario->model->text;
    char *path = dc_path_resolve(c->runner->scenario->folder, name),
         *absolute = dc_checkpoint_absolute(path);
    json_t *json = dc_json_from_string(dc_path_exists(path) ? absolute : name);
    free(absolute);
    free(path);
    return json;
}

/* It names another report's folder, so that running a repro leaves the report that holds it alone.
 */
static json_t *repro_name(const char *name)
{
    char *longer = dc_format("%s-repro", name);
    json_t *json = dc_json_from_string(longer);
    free(longer);
    return json;
}

static json_t *unless_empty(json_t *object)
{
    if (json_object_size(object)) return object;
    json_decref(object);
    return NULL;
}

/* As it was written, with the folder that its programs run in. */
static json_t *launch_json(const dc_case *c)
{
    json_t *json = dc_node_to_literal(c->runner->scenario->launch);
    if (!json_is_object(json)) json = json_pack("{so}", "run", json);
    if (c->runner->scenario->model) json_object_set_new(json, "model", model_json(c));
    if (c->runner->scenario->has_probe) dc_probing_write(json, c->runner->scenario, c->runs);
    dc_launch launch;
    if (dc_launch_read(&launch, c->runner->scenario, &c->runs[0].vars, NULL, &(dc_error){ "" }) ==
            DC_OK &&
        launch.start.n) {
        const dc_node *given =
            dc_node_get(c->runner->scenario->launch, "folder"); /* which may hold a var */
        char *absolute = dc_path_absolute(c->runner->scenario->folder),
             *folder = dc_path_resolve(absolute, given ? given->text : ".");
        bool is_absolute = given && dc_starts_with(given->text, "${") &&
                           !dc_starts_with(launch.folder, c->runner->scenario->folder);
        if (!is_absolute)
            json_object_set_new(json, "folder", dc_json_from_string(given ? folder : absolute));
        free(folder);
        free(absolute);
    }
    dc_launch_release(&launch);
    return json;
}

static json_t *target_json(const dc_case *c)
{
    if (c->runner->scenario->target == DC_TARGET_ENGINE)
        return json_pack("{so so*}", "model", model_json(c), "engine",
                         unless_empty(section_json(c, "engine")));
    if (c->runner->scenario->target == DC_TARGET_TORCH)
        return json_pack("{so}", "torch", section_json(c, "torch"));
    return json_pack("{so so*}", dc_target_names[c->runner->scenario->target], launch_json(c),
                     "vars", unless_empty(dc_vars_to_json(&c->runs[0].vars)));
}

/* The repro of a bug passes once that is gone, though its runs may still round differently. */
static json_t *compare_json(const dc_case *c)
{
    dc_compare compare = c->runner->scenario->compare;
    json_t *json = compare.is_given && compare.on
                       ? json_pack("{ss sf}", "on", dc_compare_names[compare.on], "tolerance",
                                   compare.tolerance)
                       : json_object();
    if (dc_finding_class(c->finding) == DC_BUG)
        json_object_set_new(json, "allow_rounding", json_true());
    return json;
}

json_t *dc_scenario_of_case(const dc_case *c)
{
    json_t *vary = section_json(c, "workload"),
           *json = json_pack("{so}", "name", repro_name(c->runner->scenario->name));
    if (c->runner->scenario->target != DC_TARGET_ENGINE && c->runs[0].engine.batch > 1)
        json_object_set_new(vary, "batch", json_pack("[i]", c->runs[0].engine.batch));
    if (c->runner->scenario->target == DC_TARGET_TORCH && c->runs[0].engine.tp > 1)
        json_object_set_new(vary, "tp", json_pack("[i]", c->runs[0].engine.tp));
    if (c->axis) add_axis(vary, c);
    if (c->is_whole) add_all_axes(vary, c);
    if (c->restarts > 1) json_object_set_new(vary, "restarts", json_integer(c->restarts));
    if (c->repeats > 1) json_object_set_new(vary, "repeats", json_integer(c->repeats));
    double coverage = c->runner->scenario->diagnose.coverage;
    bool audits = c->finding->facts.is_violation && c->runner->scenario->model;
    dc_json_extend(json, target_json(c));
    dc_json_extend(json, json_pack("{so so* so* so* so* so*}", "prompts", own_prompts_json(c),
                                   "generate", unless_empty(section_json(c, "generate")), "vary",
                                   unless_empty(vary), "compare", unless_empty(compare_json(c)),
                                   "audit", audits ? json_true() : NULL, "diagnose",
                                   coverage > 0 ? json_pack("{sf}", "coverage", coverage) : NULL));
    const dc_node *combine = dc_node_get(c->runner->scenario->root, "combine");
    if (c->is_whole && combine) json_object_set_new(json, "combine", dc_node_to_json(combine));
    return json;
}
