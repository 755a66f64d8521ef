#include "harness/scenario/launch.h"

#include "base/file.h"

#include <string.h>

static dc_status read_argv(dc_strings *out, const dc_node *node, const char *what, dc_error *err)
{
    if (!node) return DC_OK;
    if (node->kind == DC_NODE_MAP || (node->kind == DC_NODE_SCALAR && strchr(node->text, ' ')) ||
        !dc_node_count(node))
        return dc_node_fail(err, node,
                            "%s must be a list such as [program, argument, ...]; no shell reads it",
                            what);
    for (int i = 0; i < dc_node_count(node); i++) {
        const dc_node *word = dc_node_at(node, i);
        if (word->kind != DC_NODE_SCALAR || strlen(word->text) != word->size)
            return dc_node_fail(err, word, "each argument of %s must be a single value", what);
        DC_PUSH(*out, dc_strdup(word->text));
    }
    DC_PUSH(*out, NULL);
    return DC_OK;
}

static dc_status read_process(dc_launch *l, const dc_node *node, const char *scenario_folder,
                              dc_error *err)
{
    const dc_node *env = dc_node_get(node, "env");
    const char *folder = ".";
    DC_TRY(dc_node_string(&folder, dc_node_get(node, "folder"), "folder", err));
    l->folder = dc_path_resolve(scenario_folder, folder);
    if (env && env->kind != DC_NODE_MAP)
        return dc_node_fail(err, env, "env must be a mapping of names to values");
    for (int i = 0; env && i < env->keys.n; i++) {
        if (env->items.at[i]->kind != DC_NODE_SCALAR)
            return dc_node_fail(err, env->items.at[i], "each value of env must be a single one");
        if (!dc_node_is_null(env->items.at[i]))
            DC_PUSH(l->env, dc_format("%s=%s", env->keys.at[i]->text, env->items.at[i]->text));
    }
    return DC_OK;
}

static dc_status read_command(dc_launch *l, const dc_node *node, dc_error *err)
{
    static const char *const keys[] = { "run", "env", "folder", "timeout", "model", NULL };
    l->request_timeout = 3600;
    if (node->kind != DC_NODE_MAP) return read_argv(&l->start, node, "command", err);
    DC_TRY(dc_node_check_keys(node, "command", keys, err));
    if (!dc_node_get(node, "run"))
        return dc_node_fail(err, node, "command needs 'run', its program and arguments");
    DC_TRY(read_argv(&l->start, dc_node_get(node, "run"), "command.run", err));
    return dc_node_int(&l->request_timeout, dc_node_get(node, "timeout"), "command.timeout", 1,
                       1000000, err);
}

static dc_status read_url(const char **url, const dc_node *server, dc_error *err)
{
    const dc_node *node = dc_node_get(server, "url");
    DC_TRY(dc_node_string(url, node, "server.url", err));
    if (!dc_starts_with(*url, "http://") && !dc_starts_with(*url, "https://"))
        return dc_node_fail(err, node ? node : server,
                            "server needs a url that starts with http:// or https://");
    const char *host = strstr(*url, "//") + 2;
    if (memchr(host, '@', strcspn(host, "/")))
        return dc_node_fail(
            err, node, "a url goes into reports, so it cannot hold a password; see server.key_env");
    return DC_OK;
}

static dc_status read_server(dc_launch *l, const dc_node *node, dc_error *err)
{
    static const char *const keys[] = { "url",     "api",           "model", "start",   "stop",
                                        "env",     "folder",        "body",  "key_env", "health",
                                        "timeout", "max_reply",     "reset", "probe",   "pin",
                                        "widen",   "max_recording", NULL },
                             *const limits[] = { "start", "request", NULL };
    const dc_node *timeout = dc_node_get(node, "timeout"), *body = dc_node_get(node, "body");
    DC_TRY(dc_node_check_keys(node, "server", keys, err));
    DC_TRY(read_url(&l->url, node, err));
    DC_TRY(dc_node_string(&l->api, dc_node_get(node, "api"), "server.api", err));
    DC_TRY(dc_node_string(&l->model, dc_node_get(node, "model"), "server.model", err));
    DC_TRY(dc_node_string(&l->key_env, dc_node_get(node, "key_env"), "server.key_env", err));
    DC_TRY(dc_node_string(&l->health, dc_node_get(node, "health"), "server.health", err));
    DC_TRY(dc_node_bool(&l->may_reset, dc_node_get(node, "reset"), "server.reset", err));
    DC_TRY(read_argv(&l->start, dc_node_get(node, "start"), "server.start", err));
    DC_TRY(read_argv(&l->stop, dc_node_get(node, "stop"), "server.stop", err));
    if (!l->start.n && (l->stop.n || dc_node_get(node, "env")))
        return dc_node_fail(err, node, "server.stop and server.env need server.start");
    if (body && body->kind != DC_NODE_MAP)
        return dc_node_fail(err, body, "server.body must be a mapping");
    l->body = body ? dc_node_to_json(body) : NULL;
    DC_TRY(dc_node_check_keys(timeout, "server.timeout", limits, err));
    DC_TRY(dc_node_int(&l->start_timeout, dc_node_get(timeout, "start"), "timeout.start", 1,
                       1000000, err));
    DC_TRY(dc_node_int(&l->request_timeout, dc_node_get(timeout, "request"), "timeout.request", 1,
                       1000000, err));
    DC_TRY(dc_node_int(&l->max_recording_mib, dc_node_get(node, "max_recording"),
                       "server.max_recording", 1, 1 << 20, err));
    return dc_node_int(&l->max_reply_mib, dc_node_get(node, "max_reply"), "server.max_reply", 1,
                       4096, err);
}

dc_status dc_launch_read(dc_launch *out, const dc_scenario *scenario, const dc_vars *vars,
                         const json_t *own, dc_error *err)
{
    static const char *const of_server[] = { "port", "key", NULL }, *const of_command[] = {
        "in", "out", "batch", NULL
    };
    *out = (dc_launch){ .api = "openai",
                        .url = "",
                        .start_timeout = 900,
                        .request_timeout = 300,
                        .max_reply_mib = 64,
                        .max_recording_mib = 4096,
                        .may_reset = true,
                        .secrets = &scenario->secrets };
    bool is_server = scenario->target == DC_TARGET_SERVER;
    dc_vars all = *vars;
    const char *name;
    json_t *value;
    json_object_foreach ((json_t *)own, name, value)
        if (!dc_vars_get(&all, name))
            DC_TRY(dc_vars_set(&all, name,
                               dc_node_from_json(&out->document, value, scenario->path, 0), err));
    dc_node *node;
    DC_TRY(dc_vars_substitute(&node, &out->document, scenario->launch, &all,
                              is_server ? of_server : of_command, err));
    out->node = node;
    DC_TRY(is_server ? read_server(out, node, err) : read_command(out, node, err));
    return read_process(out, node, scenario->folder, err);
}

void dc_launch_release(dc_launch *l)
{
    dc_strings_free(&l->start);
    dc_strings_free(&l->stop);
    dc_strings_free(&l->env);
    free(l->folder);
    json_decref(l->body);
    dc_document_release(&l->document);
    *l = (dc_launch){ 0 };
}

char *dc_launch_command(const dc_launch *l)
{
    dc_text line = { 0 };
    for (int i = 0; i + 1 < l->start.n; i++) {
        char *word = dc_strdup(l->start.at[i]);
        dc_secrets_hide(word, strlen(word), l->secrets); /* before quoting can split one */
        dc_text_add_shell_word(&line, word);
        free(word);
    }
    return dc_text_take(&line);
}

/* The caller frees it. */
static char *name_of(const char *variable)
{
    return dc_strndup(variable, strcspn(variable, "="));
}

dc_status dc_launch_key(const char **out, const dc_launch *l, dc_error *err)
{
    *out = l->key_env ? getenv(l->key_env) : NULL;
    if (!l->key_env || (*out && **out && !strpbrk(*out, "\r\n"))) return DC_OK;
    return dc_fail(err, "the variable %s, which server.key_env names, does not hold a key",
                   l->key_env);
}

void dc_launch_add_secrets(dc_strings *secrets, const dc_launch *l)
{
    if (l->key_env) dc_secrets_add(secrets, getenv(l->key_env));
    dc_secrets_collect(secrets, l->node);
}

json_t *dc_launch_describe(const dc_launch *l)
{
    json_t *env = l->env.n ? json_object() : NULL;
    for (int i = 0; i < l->env.n; i++) {
        char *name = name_of(l->env.at[i]);
        json_object_set_new(env, name,
                            dc_json_from_string(dc_is_secret_name(name)
                                                    ? "(hidden)"
                                                    : l->env.at[i] + strlen(name) + 1));
        free(name);
    }
    char *arguments = l->start.n ? dc_launch_command(l) : NULL;
    json_t *json = json_pack("{ss* ss* ss* ss* so* sO*}", "url", *l->url ? l->url : NULL, "api",
                             *l->url ? l->api : NULL, "model", l->model, "arguments", arguments,
                             "env", env, "body", l->body);
    free(arguments);
    return json;
}
