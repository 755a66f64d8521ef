#include "harness/scenario/foreign.h"

#include "harness/scenario/launch.h"

#include <string.h>

static dc_status check_torch_axis(const dc_scenario *s, const dc_node *key, dc_error *err)
{
    static const char *const honoured[] = { "batch",   "tp",       "order",
                                            "history", "length",   "decode_vs_prefill",
                                            "repeats", "restarts", NULL };
    const char *axis = key->text;
    const dc_setting *setting = dc_setting_find(axis);
    if (s->target != DC_TARGET_TORCH)
        return dc_node_fail(err, key, "the axis %s needs a scenario with 'torch'", axis);
    if (dc_starts_with(axis, "torch.") ? dc_setting_evidence(setting) != NULL
                                       : dc_name_index(honoured, axis) >= 0)
        return DC_OK;
    char *name = dc_format("torch.%s", axis);
    dc_node_error(err, key, "a PyTorch model has no axis %s%s%s", axis,
                  dc_setting_find(name) ? "; write " : "", dc_setting_find(name) ? name : "");
    free(name);
    return DC_ERROR;
}

static dc_status check_torch(const dc_settings *run, const dc_node *node, dc_error *err)
{
    if (!run->torch.model == !run->torch.load)
        return dc_node_fail(
            err, node,
            "torch needs one of model, a hub id or a folder, and load, such as my_model.py:build");
    if (run->torch.cache && !dc_streq(run->torch.cache, "dynamic") &&
        !dc_streq(run->torch.cache, "static"))
        return dc_node_fail(err, node, "torch.cache must be dynamic or static");
    return DC_OK;
}

static dc_status check_axis(const dc_scenario *s, const dc_node *key, bool can_start, dc_error *err)
{
    static const char *const honoured[] = { "batch",   "traffic",  "order",
                                            "history", "length",   "decode_vs_prefill",
                                            "repeats", "restarts", NULL };
    const char *axis = key->text, *target = dc_target_names[s->target];
    if (dc_starts_with(axis, DC_VARS_PREFIX))
        return dc_node_mentions(s->launch, axis + strlen(DC_VARS_PREFIX))
                   ? DC_OK
                   : dc_node_fail(err, key,
                                  "%s varies nothing: the server or command never uses ${%s}", axis,
                                  axis + strlen(DC_VARS_PREFIX));
    if (dc_starts_with(axis, "generate.")) return DC_OK;
    if (s->target == DC_TARGET_TORCH || dc_starts_with(axis, "torch."))
        return check_torch_axis(s, key, err);
    if (s->target == DC_TARGET_ENGINE) return DC_OK;
    if (dc_name_index(honoured, axis) < 0)
        return dc_node_fail(err, key,
                            "%s is an axis of detcheck's own engine; for a %s, put a var in its "
                            "arguments and vary that",
                            axis, target);
    if (dc_streq(axis, "restarts") && !can_start)
        return dc_node_fail(err, key,
                            "restarts needs server.start, since detcheck has to start the server");
    if (s->target == DC_TARGET_COMMAND && dc_streq(axis, "traffic"))
        return dc_node_fail(err, key,
                            "a command reads all its requests at once, so it can have no traffic");
    if (s->target == DC_TARGET_COMMAND && dc_streq(axis, "batch") &&
        !dc_node_mentions(s->launch, "batch"))
        return dc_node_fail(err, key, "the command cannot know the batch size: give it ${batch}");
    return DC_OK;
}

static dc_status check_run(bool *can_start, dc_scenario *s, const dc_settings *run, dc_error *err)
{
    dc_launch launch;
    dc_status st = dc_launch_read(&launch, s, &run->vars, NULL, err);
    *can_start = launch.start.n > 0;
    dc_launch_add_secrets(&s->secrets, &launch);
    for (int i = 0; i < run->vars.n; i++)
        if (dc_is_secret_name(run->vars.names[i]))
            dc_secrets_add(&s->secrets, run->vars.values[i]->text);
    bool lacks_key =
        !launch.key_env && dc_node_mentions(s->launch, "key") && !dc_vars_get(&run->vars, "key");
    dc_launch_release(&launch);
    DC_TRY(st);
    if (lacks_key)
        return dc_node_fail(err, s->launch, "${key} needs server.key_env, or a var of that name");
    if (!*can_start && dc_node_mentions(s->launch, "port") && !dc_vars_get(&run->vars, "port"))
        return dc_node_fail(
            err, s->launch,
            "${port} needs server.start; for a running server, put its port in the url");
    return DC_OK;
}

static dc_status check_remedy_key(const dc_scenario *s, const dc_node *key, dc_error *err)
{
    char *axis = dc_format(DC_VARS_PREFIX "%s", key->text);
    bool is_varied = dc_scenario_varies(s, axis);
    free(axis);
    if (is_varied)
        return dc_node_fail(err, key, "a remedy cannot set %s, which is varied", key->text);
    if (dc_node_mentions(s->launch, key->text)) return DC_OK;
    return dc_node_fail(
        err, key, "this remedy changes nothing: the server or command never uses ${%s}", key->text);
}

static dc_status check_remedies(dc_scenario *s, dc_error *err)
{
    const dc_node *list = s->diagnose.remedies;
    for (int i = 0; i < dc_node_count(list); i++) {
        const dc_node *remedy = dc_node_at(list, i);
        if (remedy->kind != DC_NODE_MAP || !remedy->keys.n)
            return dc_node_fail(err, remedy, "a remedy is a mapping of vars to their values");
        for (int k = 0; k < remedy->keys.n; k++)
            DC_TRY(check_remedy_key(s, remedy->keys.at[k], err));
        dc_settings settings = s->matrix.runs.at[0].settings;
        DC_TRY(dc_vars_read(&settings.vars, remedy, err));
        DC_TRY(check_run(&(bool){ false }, s, &settings, err));
    }
    return DC_OK;
}

dc_status dc_check_target_keys(dc_scenario *s, const dc_node *root, dc_error *err)
{
    bool can_start = true, is_foreign = s->target != DC_TARGET_ENGINE;
    const char *target = dc_target_names[s->target];
    for (int i = 0; is_foreign && i < s->matrix.runs.n; i++) {
        const dc_settings *run = &s->matrix.runs.at[i].settings;
        DC_TRY(s->launch ? check_run(&can_start, s, run, err)
                         : check_torch(run, dc_node_get(root, "torch"), err));
        if (run->workload.history.memory)
            return dc_node_fail(err, root, "history.memory works only on the built-in engine");
    }
    const dc_node *maps[] = { dc_node_get(root, "vary"), dc_node_get(root, "each") };
    for (int m = 0; m < DC_COUNT(maps); m++)
        for (int i = 0; maps[m] && i < maps[m]->keys.n; i++)
            if (!dc_node_is_null(maps[m]->items.at[i]))
                DC_TRY(check_axis(s, maps[m]->keys.at[i], can_start, err));
    DC_TRY(check_remedies(s, err));
    if (!is_foreign) return DC_OK;
    if (dc_node_get(root, "engine"))
        return dc_node_fail(err, dc_node_get(root, "engine"),
                            "engine sets up detcheck's own engine, and this scenario is about a %s",
                            s->launch ? target : "PyTorch model");
    if (s->audits && !s->model)
        return dc_node_fail(err, dc_node_get(root, "audit"),
                            "an audit needs a model and its tensors; a command that writes traces "
                            "can name one under command.model");
    if (s->target == DC_TARGET_SERVER && s->compare.is_given && s->compare.on == DC_ON_LOGITS)
        return dc_node_fail(err, dc_node_get(root, "compare"),
                            "a server returns no logits; compare its logprobs instead");
    if (s->target == DC_TARGET_COMMAND &&
        !(dc_node_mentions(s->launch, "in") && dc_node_mentions(s->launch, "out")))
        return dc_node_fail(
            err, s->launch,
            "the command needs ${in}, the path of its requests, and ${out}, that of its answers");
    return DC_OK;
}
