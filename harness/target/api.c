#include "harness/target/api.h"

#include "base/embed.h"
#include "harness/scenario/yaml.h"
#include "harness/target/answer.h"

#include <math.h>
#include <string.h>

DC_EMBED(dc_api_table, "harness/target/apis.yaml");

dc_status dc_api_load(json_t **out, const char *name, dc_error *err)
{
    dc_document document = { 0 };
    dc_node *table = NULL;
    dc_status st = dc_yaml_parse(&table, &document, dc_api_table, strlen(dc_api_table), "apis.yaml",
                                 true, err);
    const dc_node *api = dc_node_get(table, name);
    *out = api ? dc_node_to_json(api) : NULL;
    if (st == DC_OK && !api) {
        const char **names = dc_alloc(table->keys.n + 1, sizeof *names);
        for (int i = 0; i < table->keys.n; i++)
            names[i] = table->keys.at[i]->text;
        char *all = dc_name_list(names);
        st = dc_fail(err, "server.api must be %s; did you mean '%s'?", all,
                     dc_name_nearest(names, name));
        free(all);
        free(names);
    }
    dc_document_release(&document);
    return st;
}

const json_t *dc_api_route(const json_t *api, const json_t *ask)
{
    return dc_json_at(api, dc_json_at(ask, "messages") ? "chat" : "completion");
}

char *dc_route_path(const json_t *route, const dc_launch *launch)
{
    const char *path = dc_json_string(route, "path"), *gap = strstr(path, "%s");
    return gap ? dc_format("%.*s%s%s", (int)(gap - path), path, launch->model, gap + 2)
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

/* Greedy decoding has its own spelling, and no use for these; nor has a cut that keeps everything.
 */
static bool is_left_out(const char *key, const json_t *value, bool draws)
{
    static const char *const of_draws[] = { "temperature", "top_k", "top_p", "seed", NULL },
                             *const ours[] = { "id", "warm", "prompt_logprobs", NULL };
    return dc_name_index(ours, key) >= 0 || (!draws && dc_name_index(of_draws, key) >= 0) ||
           (dc_streq(key, "top_p") && json_number_value(value) == 1);
}

static dc_status put_fields(json_t *body, const json_t *route, const json_t *ask, const char *api,
                            dc_error *err)
{
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)ask, key, value) {
        const char *field = dc_json_string(dc_json_at(route, "fields"), key);
        if (is_left_out(key, value, dc_json_number(ask, "temperature") > 0)) continue;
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
    merge(json, dc_json_at(route, dc_json_bool(ask, "warm") ? "warm" : "cold"));
    if (dc_json_bool(ask, "prompt_logprobs")) merge(json, dc_json_at(route, "scoring"));
    dc_status st = put_fields(json, route, ask, launch->api, err);
    merge(json, launch->body);
    if (st == DC_OK) *body = json_incref(json);
    json_decref(json);
    return st;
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

/* The best tokens at one position come as {text: logprob}, [{logprob}] or [[logprob, id]]. */
static json_t *margin_of(json_t *top)
{
    double best = -INFINITY, second = -INFINITY;
    void *member = json_object_iter(top);
    for (size_t i = 0; member || i < json_array_size(top);
         i++, member = json_object_iter_next(top, member)) {
        const json_t *entry = member ? json_object_iter_value(member) : json_array_get(top, i);
        entry = json_is_array(entry)    ? json_array_get(entry, 0)
                : json_is_object(entry) ? json_object_get(entry, "logprob")
                                        : entry;
        double logprob = json_is_number(entry) ? json_number_value(entry) : -INFINITY;
        second = fmax(second, fmin(best, logprob));
        best = fmax(best, logprob);
    }
    return isfinite(second) ? dc_json_from_float((float)(best - second)) : json_null();
}

/* llama.cpp gives a token that ends inside a character no entry, so the lists get a gap there. */
static void align(json_t *answer)
{
    static const char *const lists[] = { "logprob_ids", "logprobs", "margins", "pieces" };
    const json_t *ids = dc_json_at(answer, "output_ids"),
                 *named = dc_json_at(answer, "logprob_ids");
    for (size_t i = 0;
         named && json_array_size(named) < json_array_size(ids) && i < json_array_size(ids); i++) {
        if (json_equal(json_array_get(ids, i), json_array_get(named, i))) continue;
        for (int l = 0; l < DC_COUNT(lists); l++)
            json_array_insert_new(dc_json_at(answer, lists[l]), i, json_null());
    }
}

dc_status dc_api_decode(json_t **answer, const json_t *route, const json_t *reply, dc_error *err)
{
    json_t *picked = json_object(), *paths, *top, *margins = json_array();
    const char *key;
    json_object_foreach (dc_json_at(route, "reply"), key, paths) {
        json_t *found = dc_api_pick(reply, paths);
        if (found) json_object_set_new(picked, key, found);
    }
    size_t i;
    json_array_foreach (dc_json_at(picked, "top"), i, top)
        json_array_append_new(margins, margin_of(top));
    if (i > 0) json_object_set(picked, "margins", margins);
    align(picked);
    dc_status st = dc_answer_read(answer, picked, err);
    json_decref(margins);
    json_decref(picked);
    return st;
}
