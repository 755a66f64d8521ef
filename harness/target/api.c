#include "harness/target/api.h"

#include "base/embed.h"
#include "harness/scenario/yaml.h"

#include <string.h>

DC_EMBED(dc_api_table, "harness/target/apis.yaml");

json_t *dc_apis_load(void)
{
    dc_document document = { 0 };
    dc_node *table = NULL;
    dc_yaml_parse(&table, &document, dc_api_table, strlen(dc_api_table), "apis.yaml", true,
                  &(dc_error){ "" });
    json_t *apis = dc_node_to_json(table);
    dc_document_release(&document);
    return apis;
}

dc_status dc_api_load(json_t **out, const char *name, dc_error *err)
{
    json_t *apis = dc_apis_load(), *api;
    *out = json_incref(json_object_get(apis, name));
    if (!*out) {
        DC_LIST(const char *) names = { 0 };
        const char *key;
        json_object_foreach (apis, key, api)
            DC_PUSH(names, key);
        DC_PUSH(names, NULL);
        char *all = dc_name_list(names.at);
        dc_error_set(err, "server.api must be %s; did you mean '%s'?", all,
                     dc_name_nearest(names.at, name));
        free(all);
        free(names.at);
    }
    json_decref(apis);
    return *out ? DC_OK : DC_ERROR;
}

const json_t *dc_api_route(const json_t *api, const json_t *ask)
{
    return dc_json_at(api, dc_json_at(ask, "messages") ? "chat" : "completion");
}

char *dc_route_path(const json_t *route, const dc_launch *launch)
{
    const char *path = dc_json_string(route, "path"), *gap = strstr(path, "%s");
    return gap && launch->model
               ? dc_format("%.*s%s%s", (int)(gap - path), path, launch->model, gap + 2)
               : dc_strdup(path);
}

/* Objects are merged, and a null removes its key. */
static void merge(json_t *body, const json_t *more)
{
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)more, key, value) {
        if (json_is_null(value))
            json_object_del(body, key);
        else if (json_is_object(value) && json_is_object(json_object_get(body, key)))
            merge(json_object_get(body, key), value);
        else
            json_object_set_new(body, key, json_deep_copy(value));
    }
}

static void put(json_t *body, const char *path, json_t *value)
{
    char *key = dc_strndup(path, strcspn(path, "."));
    const char *rest = path + strlen(key);
    if (!json_object_get(body, key) || !*rest)
        json_object_set_new(body, key, *rest ? json_object() : json_incref(value));
    if (*rest) put(json_object_get(body, key), rest + 1, value);
    free(key);
}

/* Greedy decoding has its own spelling. A value that a route `refuses` is its default too. */
static bool is_left_out(const json_t *route, const char *key, const json_t *value, bool draws)
{
    static const char *const of_draws[] = { "temperature", "top_k", "top_p", "seed", NULL },
                             *const ours[] = { "id", "warm", "prompt_logprobs", NULL };
    const json_t *refused = json_object_get(dc_json_at(route, "refuses"), key);
    return dc_name_index(ours, key) >= 0 || (!draws && dc_name_index(of_draws, key) >= 0) ||
           (refused && json_number_value(value) == json_number_value(refused));
}

static dc_status put_fields(json_t *body, const json_t *route, const json_t *ask, const char *api,
                            dc_error *err)
{
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)ask, key, value) {
        const char *field = dc_json_string(dc_json_at(route, "fields"), key);
        if (is_left_out(route, key, value, dc_json_number(ask, "temperature") > 0)) continue;
        if (*field)
            put(body, field, value);
        else if (dc_streq(key, "ids"))
            return dc_fail(err, "the api %s takes no prompts of token ids", api);
        else if (!dc_streq(key, "salt") && !(dc_streq(key, "seed") && !json_integer_value(value)))
            return dc_fail(
                err, "the api %s has no place for generate.%s; server.body sends a field as it is",
                api, key);
    }
    return DC_OK;
}

dc_status dc_api_encode(json_t **body, const json_t *api, const json_t *ask,
                        const dc_launch *launch, dc_error *err)
{
    const json_t *route = dc_api_route(api, ask);
    *body = NULL;
    if (!route) return dc_fail(err, "the api %s takes no messages", launch->api);
    if (dc_json_bool(route, "needs_model") && !launch->model)
        return dc_fail(err, "the api %s needs server.model", launch->api);
    json_t *json = json_object();
    if (launch->model && dc_json_at(route, "fields.model"))
        json_object_set_new(json, "model", json_string(launch->model));
    merge(json, dc_json_at(route, "always"));
    merge(json, dc_json_at(route, dc_json_number(ask, "temperature") > 0 ? "sampling" : "greedy"));
    if (!dc_json_bool(ask, "warm")) merge(json, dc_json_at(route, "cold"));
    if (dc_json_bool(ask, "prompt_logprobs")) merge(json, dc_json_at(route, "scoring"));
    dc_status st = put_fields(json, route, ask, launch->api, err);
    merge(json, launch->body);
    if (st == DC_OK) *body = json_incref(json);
    json_decref(json);
    return st;
}

json_t *dc_api_reset_body(const json_t *api, const dc_launch *launch)
{
    json_t *body =
        json_pack("{ss*}", "model", dc_json_bool(api, "reset.needs_model") ? launch->model : NULL);
    json_object_update(body, dc_json_at(api, "reset.always"));
    return body;
}

/* A new reference, or NULL. Under a *, what is missing is null, unless all of it is. */
static json_t *follow(const json_t *value, const char *path)
{
    if (!value || json_is_null(value)) return NULL;
    if (!*path) return json_incref((json_t *)value);
    size_t n = strcspn(path, "."), i;
    const char *rest = path + n + (path[n] == '.');
    if (*path == '?')
        return follow(json_object_iter_value(json_object_iter((json_t *)value)), rest);
    if (*path != '*')
        return follow(json_is_array(value) && *path <= '9'
                          ? json_array_get(value, strtoul(path, NULL, 10))
                          : json_object_getn(value, path, n),
                      rest);
    json_t *all = json_array(), *element;
    bool has_any = false;
    json_array_foreach (value, i, element) {
        json_t *found = follow(element, rest);
        has_any |= found != NULL;
        json_array_append_new(all, found ? found : json_null());
    }
    if (!has_any) json_decref(all);
    return has_any ? all : NULL;
}

json_t *dc_api_pick(const json_t *reply, const json_t *paths)
{
    json_t *found = json_is_string(paths) ? follow(reply, json_string_value(paths)) : NULL;
    for (size_t i = 0; !found && i < json_array_size(paths); i++)
        found = dc_api_pick(reply, json_array_get(paths, i));
    return found;
}
