#include "harness/target/about.h"

#include "harness/target/api.h"

#include <math.h>
#include <string.h>

/* `route` is {path, body}. NULL if the server has no such route. */
static json_t *ask(dc_link *link, const json_t *route, const dc_watch *watch)
{
    char *path = dc_route_path(route, &link->launch);
    json_t *reply;
    dc_link_call(&reply, link, path, json_incref(dc_json_at(route, "body")), watch,
                 &(dc_error){ "" });
    free(path);
    return reply;
}

static json_t *ask_for_value(dc_link *link, const json_t *route, const dc_watch *watch)
{
    json_t *reply = ask(link, route, watch),
           *value = dc_api_pick(reply, dc_json_at(route, "reply"));
    json_decref(reply);
    return value;
}

static bool is_recognised(dc_link *link, const json_t *api, const dc_watch *watch)
{
    bool is_it = false;
    size_t i;
    const json_t *sign;
    json_array_foreach (dc_json_at(api, "is"), i, sign) {
        json_t *value = is_it ? NULL : ask_for_value(link, sign, watch),
               *wanted = dc_json_at(sign, "value");
        is_it |= value && (!wanted || json_equal(value, wanted));
        json_decref(value);
    }
    return is_it;
}

/* Most kinds also speak OpenAI's API, so that one comes last. */
char *dc_about_kind(dc_link *link, const dc_watch *watch)
{
    json_t *apis = dc_apis_load(), *api;
    const char *name, *kind = NULL;
    json_object_foreach (apis, name, api)
        if (!kind && !dc_streq(name, "openai") && is_recognised(link, api, watch)) kind = name;
    if (!kind && is_recognised(link, json_object_get(apis, "openai"), watch)) kind = "openai";
    char *copy = kind ? dc_strdup(kind) : NULL;
    json_decref(apis);
    return copy;
}

json_t *dc_about_models(dc_link *link, const dc_watch *watch)
{
    json_t *names = json_array(), *route, *name;
    size_t i, j;
    json_array_foreach (dc_json_at(link->api, "models"), i, route) {
        json_t *found = json_array_size(names) ? NULL : ask_for_value(link, route, watch);
        if (json_is_string(found)) json_array_append(names, found);
        json_array_foreach (found, j, name)
            if (json_is_string(name)) json_array_append(names, name);
        json_decref(found);
    }
    return names;
}

/* A server with one model answers under any name. ollama adds ":latest" to a name without a tag. */
static const json_t *entry_of_model(const json_t *list, const char *model)
{
    size_t i;
    const json_t *entry;
    json_array_foreach (list, i, entry) {
        const char *name = dc_json_string(entry, dc_json_at(entry, "id") ? "id" : "name");
        if (model && dc_starts_with(name, model) &&
            (!name[strlen(model)] || dc_streq(name + strlen(model), ":latest")))
            return entry;
    }
    return !model || json_array_size(list) == 1 ? json_array_get(list, 0) : NULL;
}

static void add_facts(json_t *facts, dc_link *link, const json_t *route, const dc_watch *watch)
{
    json_t *reply = ask(link, route, watch), *paths;
    const char *list = dc_json_string(route, "entry"), *key;
    const json_t *from =
        *list ? entry_of_model(dc_json_at(reply, list), link->launch.model) : reply;
    if (*list)
        json_object_set(facts, "name", dc_json_at(from, dc_json_at(from, "id") ? "id" : "name"));
    json_object_foreach (dc_json_at(route, "reply"), key, paths)
        if (!json_object_get(facts, key)) json_object_set_new(facts, key, dc_api_pick(from, paths));
    json_decref(reply);
}

/* `flag` is an argument or NAME=VALUE. A server that we start also has our own variables. */
static bool is_launched_with(const dc_launch *launch, const char *flag)
{
    size_t n = strcspn(flag, "=");
    for (int i = 0; i < launch->start.n; i++)
        if (dc_streq(launch->start.at[i], flag)) return true;
    for (int i = 0; i < launch->env.n; i++)
        if (!strncmp(launch->env.at[i], flag, n + 1)) return dc_streq(launch->env.at[i], flag);
    char *name = dc_strndup(flag, n);
    bool is_inherited = launch->start.n && flag[n] && dc_streq(getenv(name), flag + n + 1);
    free(name);
    return is_inherited;
}

json_t *dc_about_server(dc_link *link, const dc_watch *watch)
{
    json_t *facts = json_object(), *route;
    size_t i;
    json_array_foreach (dc_json_at(link->api, "about"), i, route)
        add_facts(facts, link, route, watch);
    const char *flag = dc_json_string(link->api, "deterministic");
    bool promises =
        *flag && (dc_json_bool(facts, "deterministic") || is_launched_with(&link->launch, flag));
    json_t *about =
        json_pack("{sO sO* ss*}", "server", dc_json_at(link->api, "title"), "version",
                  dc_json_at(facts, "version"), "deterministic", promises ? flag : NULL);
    json_object_del(facts, "version");
    json_object_del(facts, "deterministic");
    if (json_object_size(facts)) json_object_set(about, "served", facts);
    json_decref(facts);
    return about;
}

/* Over all its labels, in Prometheus's text format. */
static double total_of(const char *text, const char *counter)
{
    double total = NAN;
    size_t n = strlen(counter);
    for (const char *line = text, *end; *line; line = end + (*end != '\0')) {
        end = strchrnul(line, '\n');
        if (strncmp(line, counter, n) != 0 || !strchr("{ ", line[n])) continue;
        const char *labels_end = memrchr(line, '}', end - line);
        total = (isnan(total) ? 0 : total) + strtod(labels_end ? labels_end + 1 : line + n, NULL);
    }
    return total;
}

dc_cache_counters dc_about_cache(dc_link *link, const dc_watch *watch)
{
    const json_t *route = dc_json_at(link->api, "counters");
    char *text = route ? dc_link_text(link, dc_json_string(route, "path"), watch) : dc_strdup("");
    dc_cache_counters counters = { total_of(text, dc_json_string(route, "queries")),
                                   total_of(text, dc_json_string(route, "hits")) };
    free(text);
    return counters;
}
