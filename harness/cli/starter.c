#include "harness/cli/starter.h"

#include "base/embed.h"
#include "base/file.h"
#include "base/text_file.h"
#include "harness/cli/cli.h"
#include "harness/scenario/emit.h"
#include "harness/scenario/overrides.h"
#include "harness/scenario/yaml.h"
#include "harness/target/about.h"
#include "harness/target/api.h"

#include <string.h>

DC_EMBED(dc_starter_of_server, "harness/cli/starters/server.yaml");

#define MARK "# 'detcheck run URL' writes this anew each time. To change it, make a copy.\n"
#define KEY_VARIABLE "DETCHECK_API_KEY"

typedef struct {
    const dc_starter *given; /* without a folder, it is not to be run */
    json_t *server;          /* as far as it is known */
    json_t *remedies;
    bool takes_chat;
    dc_strings notes; /* on what had to be chosen or assumed */
    dc_strings secrets;
} draft;

bool dc_is_url(const char *word)
{
    return dc_starts_with(word, "http://") || dc_starts_with(word, "https://");
}

char *dc_starter_name(const char *url)
{
    const char *host = strstr(url, "//") + 2, *user = memrchr(host, '@', strcspn(host, "/?#"));
    if (user) host = user + 1;
    host += strspn(host, ".[:");
    char *name = dc_strndup(host, DC_MIN(strcspn(host, "/?#"), 100));
    for (char *c = name; (c = strpbrk(c, ":]"));)
        *c = '-';
    return name;
}

/* As a scenario spells it, in which ${ starts a var. */
static json_t *verbatim(const char *text, size_t size)
{
    dc_text escaped = { 0 };
    dc_text_add(&escaped, "", 0);
    dc_text_add_replaced(&escaped, text, size, "${", "$${");
    json_t *json = dc_json_from_bytes(escaped.bytes, escaped.size);
    free(escaped.bytes);
    return json;
}

/* People paste the address of a route, too. */
static json_t *root_of(const char *url)
{
    static const char *const routes[] = { "/v1/chat/completions", "/v1/completions", "/v1/models",
                                          "/api/generate", "/api/chat" };
    size_t size = strlen(url);
    for (int i = 0; i < DC_COUNT(routes); i++)
        if (dc_ends_with(url, routes[i])) size -= strlen(routes[i]);
    return verbatim(url, size);
}

/* The key that a command gives its server is also the one to send. It moves to a variable. */
static void add_command(json_t *server, char **command)
{
    static const char flag[] = "--api-key";
    json_t *start = json_array();
    for (char **word = command; *word; word++) {
        bool is_joined = dc_starts_with(*word, flag) && (*word)[strlen(flag)] == '=';
        bool is_key = (is_joined || (word > command && dc_streq(word[-1], flag))) &&
                      !dc_json_at(server, "key_env");
        if (is_key) {
            setenv(KEY_VARIABLE, *word + (is_joined ? sizeof flag : 0), 1);
            json_object_set_new(server, "key_env", json_string(KEY_VARIABLE));
        }
        json_array_append_new(start, is_key ? json_string(is_joined ? "--api-key=${key}" : "${key}")
                                            : verbatim(*word, strlen(*word)));
    }
    json_array_append_new(start, json_string("${flags}"));
    char *folder = dc_path_absolute(".");
    dc_json_extend(server, json_pack("{so ss so}", "start", start, "env", "${env}", "folder",
                                     verbatim(folder, strlen(folder))));
    free(folder);
}

/* Without a chat template, a model tends to end a question at once. */
static json_t *prompt_of(const draft *d, const json_t *text)
{
    return d->takes_chat ? json_pack("{s[{ss sO}]}", "messages", "role", "user", "content", text)
                         : json_sprintf("%s\n\nAnswer:", json_string_value(text));
}

static void make_absolute(json_t *holder, const char *key)
{
    if (!json_is_string(dc_json_at(holder, key))) return;
    char *folder = dc_path_absolute("."),
         *path = dc_path_resolve(folder, dc_json_string(holder, key));
    json_object_set_new(holder, key, dc_json_from_string(path));
    free(path);
    free(folder);
}

/* The scenario is saved in the report's folder, and its paths are meant from here. */
static void settle_paths(json_t *json)
{
    static const char *const keys[] = { "golden", "reference", "path", "file" };
    size_t i;
    const char *key;
    json_t *member;
    for (int k = 0; k < DC_COUNT(keys); k++)
        make_absolute(json, keys[k]);
    json_array_foreach (json, i, member)
        settle_paths(member);
    json_object_foreach (json, key, member)
        if (!dc_streq(key, "server") && !dc_streq(key, "vars") && !dc_streq(key, "messages") &&
            !dc_streq(key, "tools"))
            settle_paths(member);
}

static dc_status compose(json_t **out, const draft *d, dc_error *err)
{
    dc_document document = { 0 };
    dc_node *root;
    dc_yaml_parse(&root, &document, dc_starter_of_server, strlen(dc_starter_of_server), "", true,
                  err);
    char *name = dc_starter_name(d->given->url);
    json_t *json =
               json_pack("{so sO so*}", "name", dc_json_from_string(name), "server", d->server,
                         "vars", d->given->command ? json_pack("{s[] s{}}", "flags", "env") : NULL),
           *prompt;
    free(name);
    dc_json_extend(json, dc_node_to_json(root));
    size_t i;
    json_array_foreach (dc_json_at(json, "prompts"), i, prompt)
        json_array_set_new(dc_json_at(json, "prompts"), i, prompt_of(d, prompt));
    if (d->given->command) {
        json_object_set_new(dc_json_at(json, "vary"), "restarts", json_integer(2));
        json_object_set(dc_json_at(json, "diagnose"), "remedies", d->remedies);
    }
    root = dc_node_from_json(&document, json, "the scenario", 0);
    json_decref(json);
    dc_status st = DC_OK;
    for (int s = 0; s < d->given->sets->n && st == DC_OK; s++)
        st = dc_override_apply(&root, &document, d->given->sets->at[s], err);
    settle_paths(*out = dc_node_to_literal(root));
    dc_document_release(&document);
    return st;
}

static dc_status try_prompt(const draft *d, dc_link *link, const dc_watch *watch, dc_error *err)
{
    json_t *text = json_string("Hello"), *prompt = prompt_of(d, text), *body, *reply = NULL,
           *ask = d->takes_chat ? json_incref(prompt) : json_pack("{sO}", "prompt", prompt);
    json_object_set_new(ask, "max_tokens", json_integer(1));
    char *path = dc_route_path(dc_api_route(link->api, ask), &link->launch);
    dc_status st = dc_api_encode(&body, link->api, ask, &link->launch, err);
    if (st == DC_OK) st = dc_link_call(&reply, link, path, body, watch, err);
    free(path);
    json_decref(reply);
    json_decref(ask);
    json_decref(prompt);
    json_decref(text);
    return st;
}

/* A base model has no chat template. */
static dc_status choose_route(draft *d, dc_link *link, const dc_watch *watch, dc_error *err)
{
    d->takes_chat = dc_json_at(link->api, "chat");
    if (!d->given->folder || try_prompt(d, link, watch, err) == DC_OK) return DC_OK;
    bool took_chat = d->takes_chat;
    d->takes_chat = false;
    if (!took_chat || try_prompt(d, link, watch, &(dc_error){ "" }) != DC_OK) return DC_ERROR;
    DC_PUSH(d->notes, dc_format("the prompts are sent as plain text, since a chat was refused: %s",
                                err->message));
    return DC_OK;
}

static void choose_model(draft *d, dc_link *link, const dc_watch *watch)
{
    json_t *models = dc_about_models(link, watch), *first = json_array_get(models, 0);
    if (first) {
        json_object_set_new(d->server, "model",
                            verbatim(json_string_value(first), json_string_length(first)));
        link->launch.model = dc_document_name(&link->launch.document, json_string_value(first));
    }
    if (json_array_size(models) > 1)
        DC_PUSH(d->notes, dc_format("the server has %zu models, and %s is the first; --set "
                                    "server.model=NAME takes another",
                                    json_array_size(models), link->launch.model));
    json_decref(models);
}

static dc_status question(draft *d, dc_link *link, dc_error *err)
{
    dc_watch watch = { dc_cli_progress(), "asking the server what it is" };
    DC_TRY(dc_link_raise(link, &link->scenario->matrix.runs.at[0].settings.vars, NULL, false,
                         &watch, err));
    if (!dc_node_get(link->scenario->launch, "api")) {
        char *kind = dc_about_kind(link, &watch);
        if (!kind)
            DC_PUSH(d->notes, dc_strdup("the server is of no known kind, so detcheck uses OpenAI's "
                                        "API; --set server.api=NAME chooses another"));
        json_object_set_new(d->server, "api", json_string(kind ? kind : "openai"));
        free(kind);
        link->launch.api = dc_json_string(d->server, "api");
        json_decref(link->api);
        DC_TRY(dc_api_load(&link->api, link->launch.api, err));
    }
    d->remedies = json_incref(dc_json_at(link->api, "remedies"));
    if (d->given->command && dc_json_at(link->api, "probe"))
        json_object_set_new(d->server, "probe", json_string("auto"));
    if (!link->launch.model) choose_model(d, link, &watch);
    return choose_route(d, link, &watch, err);
}

/* By the scenario as it stands before anything is known, so that every --set applies already. */
static dc_status detect(draft *d, dc_error *err)
{
    json_t *json;
    dc_text text = { 0 };
    dc_scenario *scenario = NULL;
    dc_status st = compose(&json, d, err);
    dc_yaml_emit(&text, json);
    if (st == DC_OK) st = dc_scenario_parse(&scenario, "the scenario", &text, NULL, err);
    json_decref(json);
    free(text.bytes);
    DC_TRY(st);
    for (int i = 0; i < scenario->secrets.n; i++)
        dc_secrets_add(&d->secrets, scenario->secrets.at[i]);
    dc_link link = dc_link_new(scenario, d->given->folder ? d->given->folder : ".");
    st = question(d, &link, err);
    if (st != DC_OK) dc_link_explain(&link, err);
    dc_link_release(&link);
    dc_scenario_free(scenario);
    dc_progress_show(dc_cli_progress(), NULL, 1);
    if (st == DC_OK || d->given->folder) return st;
    DC_PUSH(d->notes, dc_format("%s. So server.api is a guess: vllm, sglang, tgi, lmdeploy, "
                                "triton, llama.cpp and ollama show more",
                                err->message));
    json_object_set_new(d->server, "api", json_string("openai"));
    return DC_OK;
}

static dc_status draw_up(json_t **out, draft *d, dc_error *err)
{
    d->server = json_pack("{so}", "url", root_of(d->given->url));
    d->takes_chat = true;
    if (d->given->command)
        add_command(d->server, d->given->command);
    else
        json_object_set_new(d->server, "reset", json_false()); /* since others may be using it */
    *out = NULL;
    dc_status st = detect(d, err);
    if (st == DC_OK) st = compose(out, d, err);
    if (st != DC_OK) dc_secrets_hide(err->message, strlen(err->message), &d->secrets);
    json_decref(d->server);
    json_decref(d->remedies);
    dc_strings_free(&d->secrets);
    return st;
}

/* After the starter's first comment. */
static void emit(dc_text *out, const char *first_line, const json_t *json)
{
    dc_text_printf(out, "%s#\n%.*s", first_line,
                   (int)(strstr(dc_starter_of_server, "\n\n") + 2 - dc_starter_of_server),
                   dc_starter_of_server);
    dc_yaml_emit(out, json);
}

dc_status dc_starter_write(dc_text *out, const char *url, dc_error *err)
{
    draft d = { &(dc_starter){ url, NULL, &(dc_strings){ 0 } } };
    json_t *json;
    dc_status st = draw_up(&json, &d, err);
    if (st == DC_OK) emit(out, "# Run this with: detcheck run FILE\n", json);
    for (int i = 0; i < d.notes.n; i++)
        dc_progress_say(dc_cli_progress(), d.notes.at[i]);
    dc_strings_free(&d.notes);
    json_decref(json);
    return st;
}

static dc_status check_replaceable(const char *path, dc_error *err)
{
    dc_text old = { 0 };
    dc_status st = dc_file_read(&old, path, DC_MAX_TEXT_FILE, err);
    if (st == DC_OK && old.size && !dc_starts_with(old.bytes, MARK))
        st = dc_fail(
            err, "%s was not written by detcheck, so it is not replaced; give another --out", path);
    free(old.bytes);
    return st == DC_NOT_FOUND ? DC_OK : st;
}

static dc_status parse_and_save(dc_scenario **out, json_t *json, const char *path, dc_error *err)
{
    dc_text text = { 0 };
    emit(&text, MARK, json);
    dc_status st = dc_scenario_parse(out, path, &text, NULL, err);
    free(dc_text_take(&text));
    DC_TRY(st);
    dc_secrets_hide_in_json(json, &(*out)->secrets);
    emit(&text, MARK, json);
    st = dc_file_write(path, text.bytes, text.size, err);
    free(text.bytes);
    return st;
}

dc_status dc_starter_load(dc_scenario **out, const dc_starter *given, dc_error *err)
{
    draft d = { given };
    json_t *json = NULL;
    char *path = dc_path_resolve(given->folder, "scenario.yaml");
    dc_status st = check_replaceable(path, err);
    if (st == DC_OK) st = draw_up(&json, &d, err);
    if (st == DC_OK) st = parse_and_save(out, json, path, err);
    DC_PUSH(d.notes, dc_format("the scenario that was used is %s", path));
    for (int i = 0; st == DC_OK && i < d.notes.n; i++)
        DC_PUSH((*out)->notes, dc_strdup(d.notes.at[i]));
    dc_strings_free(&d.notes);
    json_decref(json);
    free(path);
    return st;
}
