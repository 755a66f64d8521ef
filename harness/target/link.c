#include "harness/target/link.h"

#include "base/clock.h"
#include "base/file.h"
#include "harness/target/api.h"
#include "harness/target/port.h"

#include <poll.h>
#include <sys/random.h>
#include <unistd.h>

enum { HEALTH_SECONDS = 20, RESET_TRIES = 5 };

dc_link dc_link_new(const dc_scenario *scenario, const char *folder)
{
    dc_link link = { scenario, { dc_path_resolve(folder, "server.log") } };
    if (getrandom(&link.nonce, sizeof link.nonce, 0) < 0) abort();
    return link;
}

void dc_link_release(dc_link *link)
{
    dc_link_drop(link);
    free(link->log.path);
}

/* With a `stop`, the starting program may end well and leave the server to run, as docker -d does.
 */
static bool has_died(dc_link *link, int milliseconds)
{
    return dc_process_wait(&link->process, milliseconds) &&
           (link->process.status || !link->launch.stop.n);
}

dc_status dc_link_next(dc_exchange **out, dc_link *link, const dc_watch *watch, dc_error *err)
{
    *out = dc_http_wait(link->http);
    dc_progress_tick(watch->progress);
    DC_TRY(dc_watch_check(watch, err));
    return !*out && has_died(link, 0) ? dc_fail(err, "a request got no reply") : DC_OK;
}

static dc_status exchange(dc_exchange *e, dc_link *link, const dc_watch *watch, dc_error *err)
{
    dc_http_start(link->http, e);
    for (dc_exchange *ended = NULL; !ended;)
        DC_TRY(dc_link_next(&ended, link, watch, err));
    return DC_OK;
}

static char *dump(json_t *body)
{
    char *text = body ? json_dumps(body, JSON_COMPACT) : NULL;
    json_decref(body);
    return text;
}

dc_status dc_link_call(json_t **reply, dc_link *link, const char *path, json_t *body,
                       const dc_watch *watch, dc_error *err)
{
    dc_exchange e = { path, dump(body), .timeout = body ? 0 : HEALTH_SECONDS };
    *reply = NULL;
    dc_status st = exchange(&e, link, watch, err);
    if (st == DC_OK) st = dc_exchange_json(reply, &e, err);
    dc_exchange_release(link->http, &e);
    return st;
}

char *dc_link_text(dc_link *link, const char *path, const dc_watch *watch)
{
    dc_exchange e = { path, .timeout = HEALTH_SECONDS };
    bool is_answered = exchange(&e, link, watch, &(dc_error){ "" }) == DC_OK && e.status == 200;
    char *text = is_answered ? dc_text_take(&e.reply) : dc_strdup("");
    dc_exchange_release(link->http, &e);
    return text;
}

/* *status is 0 if nothing answers, and `err` then says why. */
static dc_status ask_health(long *status, dc_link *link, const dc_watch *watch, dc_error *err)
{
    const char *path =
        link->launch.health ? link->launch.health : dc_json_string(link->api, "health");
    dc_exchange e = { path, .timeout = DC_MIN(HEALTH_SECONDS, link->launch.request_timeout) };
    dc_status st = exchange(&e, link, watch, err);
    *status = e.status;
    if (st == DC_OK && e.status) dc_error_set(err, "%s answered %ld", path, e.status);
    if (st == DC_OK && !e.status) dc_error_set(err, "%s", e.why.message);
    dc_exchange_release(link->http, &e);
    return st;
}

/* Any reply but an error of the server's own shows that it is up, since not all have that route. */
static dc_status await_health(dc_link *link, const dc_watch *watch, dc_error *err)
{
    const dc_launch *l = &link->launch;
    for (double deadline = dc_seconds() + l->start_timeout;; poll(NULL, 0, 50)) {
        long status;
        DC_TRY(ask_health(&status, link, watch, err));
        if (status == 401 || status == 403)
            return dc_fail(
                err,
                "%s, so the API key is missing or wrong. Put the key in a variable, and add "
                "--set server.key_env=VARIABLE",
                err->message);
        if (status && status < 500) return DC_OK;
        if (has_died(link, 0)) return dc_fail(err, "it never answered at %s", l->url);
        if (!l->start.n && status != 503)
            return dc_fail(err, "no server is up at %s: %s", l->url, err->message);
        if (dc_seconds() > deadline)
            return dc_fail(err, "the server was not ready in %d s (server.timeout.start): %s",
                           l->start_timeout, err->message);
        dc_progress_show(watch->progress, "waiting for the server", 0);
    }
}

static void add_to_launch(dc_launch *launch, const json_t *additions)
{
    size_t i;
    const json_t *word;
    json_array_foreach (dc_json_at(additions, "env"), i, word)
        DC_PUSH(launch->env, dc_strdup(json_string_value(word)));
    json_array_foreach (dc_json_at(additions, "flags"), i, word) {
        launch->start.at[launch->start.n - 1] = dc_strdup(json_string_value(word));
        DC_PUSH(launch->start, NULL);
    }
}

/* Another check that is starting a server there soon makes it answer, or else gives up. */
static dc_status claim_url(int *claim, dc_link *link, const dc_watch *watch, dc_error *err)
{
    const dc_launch *l = &link->launch;
    for (double deadline = dc_seconds() + l->start_timeout;; poll(NULL, 0, 50)) {
        bool is_ours = dc_claim_host_of(claim, l->url);
        long status;
        DC_TRY(ask_health(&status, link, watch, err));
        if (status || (!is_ours && dc_seconds() > deadline))
            return dc_fail(err,
                           "%s at %s; stop it or use another port, so that detcheck can start the "
                           "server",
                           status ? "something already answers"
                                  : "another check is starting a server",
                           l->url);
        if (is_ours) return DC_OK;
        dc_progress_show(watch->progress, "waiting for another check's server at that URL", 0);
    }
}

static dc_status start(dc_link *link, const dc_watch *watch, dc_error *err)
{
    int claim;
    dc_status st = claim_url(&claim, link, watch, err);
    if (st == DC_OK)
        st =
            dc_logfile_start(&link->process, &link->log, &link->launch, NULL, watch->progress, err);
    if (st == DC_OK) st = await_health(link, watch, err);
    if (claim >= 0) close(claim);
    return st;
}

static dc_status bring_up(dc_link *link, const dc_vars *vars, const char *key, int port,
                          const dc_watch *watch, dc_error *err)
{
    json_t *own = json_pack("{si ss*}", "port", port, "key", key);
    dc_status st = dc_launch_read(&link->launch, link->scenario, vars, own, err);
    json_decref(own);
    DC_TRY(st);
    add_to_launch(&link->launch, link->additions);
    DC_TRY(dc_api_load(&link->api, link->launch.api, err));
    link->http = dc_http_new(&link->launch, key);
    link->prefills = json_object();
    link->reply_ids = json_object();
    link->fingerprints = json_object();
    DC_TRY(link->launch.start.n ? start(link, watch, err) : await_health(link, watch, err));
    dc_progress_show(watch->progress, watch->label, 0);
    return DC_OK;
}

dc_status dc_link_raise(dc_link *link, const dc_vars *vars, json_t *additions, bool fresh,
                        const dc_watch *watch, dc_error *err)
{
    dc_launch written;
    dc_status st = dc_launch_read(&written, link->scenario, vars, NULL, err);
    const char *key = NULL;
    if (st == DC_OK) st = dc_launch_key(&key, &written, err);
    json_t *description = dc_launch_describe(&written), *values = dc_vars_to_json(vars);
    json_object_set_new(description, "vars", values); /* which tell hidden values apart */
    bool is_kept = json_equal(description, link->description) && !(fresh && written.start.n) &&
                   (additions ? json_equal(additions, link->additions) : !link->additions) &&
                   !has_died(link, 0);
    dc_launch_release(&written);
    if (!is_kept) dc_link_drop(link);
    json_decref(link->description);
    link->description = description;
    json_decref(link->additions);
    link->additions = additions;
    if (st != DC_OK || is_kept) return st;
    int claim = -1,
        port = dc_node_mentions(link->scenario->launch, "port") ? dc_free_port(&claim) : 0;
    st = bring_up(link, vars, key, port, watch, err);
    if (claim >= 0) close(claim);
    return st;
}

void dc_link_drop(dc_link *link)
{
    dc_process_stop(&link->process);
    dc_http_free(link->http);
    dc_launch_release(&link->launch);
    json_decref(link->description);
    json_decref(link->additions);
    json_decref(link->api);
    json_decref(link->about);
    json_decref(link->prefills);
    json_decref(link->reply_ids);
    json_decref(link->fingerprints);
    *link = (dc_link){ link->scenario, link->log, link->nonce, link->n_salts, link->load };
}

/* A server may refuse while it still works on requests that were given up. */
bool dc_link_reset(dc_link *link, const dc_watch *watch)
{
    const json_t *route = dc_json_at(link->api, "reset");
    long status = route && link->launch.may_reset ? 400 : 0;
    for (int i = 0; status == 400 && i < RESET_TRIES; i++) {
        dc_exchange e = { dc_json_string(route, "path"),
                          dump(dc_api_reset_body(link->api, &link->launch)) };
        poll(NULL, 0, 200 * i);
        status = exchange(&e, link, watch, &(dc_error){ "" }) == DC_OK ? e.status : 0;
        dc_exchange_release(link->http, &e);
    }
    return status == 200;
}

dc_status dc_link_demand_alive(dc_link *link, dc_error *err)
{
    return has_died(link, 0) && link->process.status
               ? dc_fail(err, "the replies at %s may have come from another program",
                         link->launch.url)
               : DC_OK;
}

void dc_link_explain(dc_link *link, dc_error *err)
{
    if (!dc_is_interrupted() && has_died(link, 200)) {
        dc_error end;
        dc_logfile_explain_end(&end, &link->log, &link->process, "the server");
        dc_error_set(err, "%s; %s", err->message, end.message);
    }
}
