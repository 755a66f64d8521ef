#include "harness/target/script.h"

#include "base/embed.h"
#include "harness/target/api.h"
#include "harness/target/asks.h"

#include <string.h>

DC_EMBED(dc_script_template, "probes/server_repro.py");

typedef struct {
    dc_launch launch;
    json_t *api;
} server;

/* Takes the ask over. The script gives "SHARED" and "OWN" fresh values. */
static json_t *request_of(const server *s, json_t *ask, int prompt, bool shares, bool is_warm)
{
    json_t *body = NULL;
    dc_json_extend(ask, json_pack("{sb ss}", "warm", is_warm, "salt", shares ? "SHARED" : "OWN"));
    dc_api_encode(&body, s->api, ask, &s->launch, &(dc_error){ "" });
    char *path = dc_route_path(dc_api_route(s->api, ask), &s->launch);
    json_t *request = json_pack("{so* so so?}", "prompt", prompt < 0 ? NULL : json_integer(prompt),
                                "path", dc_json_from_string(path), "body", body);
    free(path);
    json_decref(ask);
    return request;
}

/* Lists of requests that leave together. Traffic leaves with each wave. */
static json_t *waves_of(const server *s, const dc_job *job)
{
    json_t *waves = json_array(), *wave = NULL, *ask;
    dc_asks asks;
    dc_asks_plan(&asks, job, &(dc_error){ "" });
    const json_t *reset = s->launch.may_reset ? dc_json_at(s->api, "reset") : NULL;
    if (reset)
        json_array_append_new(waves, json_pack("[{sO so}]", "path", dc_json_at(reset, "path"),
                                               "body", dc_api_reset_body(s->api, &s->launch)));
    bool is_warm = job->earlier.n > 0;
    int n_traffic = 0;
    size_t i;
    json_array_foreach (asks.earlier, i, ask)
        json_array_append_new(waves,
                              json_pack("[o]", request_of(s, json_copy(ask), -1, true, false)));
    json_array_foreach (asks.asks, i, ask) {
        if (i % job->settings.engine.batch == 0) {
            json_array_append_new(waves, wave = json_array());
            for (int n = job->settings.workload.traffic.concurrency; n > 0; n--)
                json_array_append_new(
                    wave, request_of(s, dc_ask_traffic(job, n_traffic++), -1, false, false));
        }
        json_array_append_new(wave,
                              request_of(s, json_copy(ask), asks.prompts.at[i], is_warm, is_warm));
    }
    dc_asks_release(&asks);
    return waves;
}

/* The paths of what is compared, by name, for the routes that the scenario's prompts take. */
static json_t *compared_paths(const server *s)
{
    static const char *const routes[] = { "completion", "chat" }, *const keys[] = {
        "text", "message", "output_ids", "logprobs", "top", "finish"
    };
    json_t *all = json_object();
    for (int r = 0; r < DC_COUNT(routes); r++) {
        const json_t *route = dc_json_at(s->api, routes[r]);
        json_t *paths = json_object();
        for (int k = 0; k < DC_COUNT(keys); k++)
            json_object_set(paths, keys[k], dc_json_at(dc_json_at(route, "reply"), keys[k]));
        char *path = dc_route_path(route, &s->launch);
        if (route) json_object_set(all, path, paths);
        json_decref(paths);
        free(path);
    }
    return all;
}

/* The data stands in a raw string between triple apostrophes, so it holds none of its own. */
void dc_server_script(dc_text *out, const dc_scenario *scenario, const dc_repro_jobs *script)
{
    static const char gap[] = "{\"filled in\": true}";
    server s = { 0 };
    dc_error ignored;
    if (dc_launch_read(&s.launch, scenario, &script->jobs[0]->settings.vars, NULL, &ignored) ==
            DC_OK &&
        dc_api_load(&s.api, s.launch.api, &ignored) == DC_OK) {
        json_t *launch = dc_launch_describe(&s.launch);
        json_t *shared =
            json_pack("{ss sO* sO* ss* sf so s[{ss so} {ss so}]}", "url", s.launch.url,
                      "started_by", dc_json_at(launch, "arguments"), "with_variables",
                      dc_json_at(launch, "env"), "key_env", s.launch.key_env, "tolerance",
                      scenario->compare.tolerance, "compared", compared_paths(&s), "sides", "name",
                      script->labels[0], "waves", waves_of(&s, script->jobs[0]), "name",
                      script->labels[1], "waves", waves_of(&s, script->jobs[1]));
        if (script->between)
            json_object_set_new(shared, "between",
                                json_pack("{so}", "waves", waves_of(&s, script->between)));
        json_t *data = json_deep_copy(shared);
        dc_secrets_hide_in_json(data, &scenario->secrets);
        char *text = json_dumps(data, JSON_INDENT(1) | JSON_ENSURE_ASCII);
        const char *at = strstr(dc_script_template, gap);
        dc_text_add(out, dc_script_template, at - dc_script_template);
        dc_text_add_replaced(out, text, strlen(text), "'", "\\u0027");
        dc_text_puts(out, at + strlen(gap));
        free(text);
        json_decref(data);
        json_decref(shared);
        json_decref(launch);
    }
    json_decref(s.api);
    dc_launch_release(&s.launch);
}
