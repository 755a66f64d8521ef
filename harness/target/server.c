/* The `server` target: plays a job's passes to a live server, and reports what it saw there. */
#include "base/clock.h"
#include "base/random.h"
#include "harness/target/api.h"
#include "harness/target/asks.h"
#include "harness/target/link.h"
#include "harness/target/overlap.h"
#include "harness/target/target.h"

#include <string.h>
#include <unistd.h>

typedef struct {
    dc_target target;
    dc_link link;
    bool is_used;  /* the process that is up has been sent prompts */
    bool is_reset; /* its last reset worked */
    int n_salts;
} server;

/* The exchange is first, so that a finished one leads here. */
typedef struct {
    dc_exchange exchange;
    char *path;
    const json_t *route;

    double next_time; /* at which an idle client of the traffic sends again */
} client;

typedef struct {
    server *server;
    dc_link *link;
    const dc_job *job;
    const dc_watch *watch;
    client *clients; /* of the traffic; the wave's follow them */
    int n_clients, n_sent;
    dc_random random;
    dc_timings timings;
    int most_overlap, n_retries, salt;
} run;

static dc_status send_request(run *r, client *c, const json_t *ask, bool is_warm, int salt,
                              dc_error *err)
{
    json_t *full = json_copy((json_t *)ask), *body;
    dc_json_extend(full, json_pack("{sb so}", "warm", is_warm, "salt",
                                   json_sprintf("detcheck-%d-%.0f-%d", (int)getpid(),
                                                r->link->round_trip * 1e9, salt)));
    dc_status st = dc_api_encode(&body, r->link->api, full, &r->link->launch, err);
    json_decref(full);
    DC_TRY(st);
    c->route = dc_api_route(r->link->api, ask);
    c->path = dc_route_path(c->route, &r->link->launch);

    c->exchange = (dc_exchange){ c->path, json_dumps(body, JSON_COMPACT), .may_retry = true };
    json_decref(body);
    dc_http_start(r->link->http, &c->exchange);
    return DC_OK;
}

static void abandon(run *r, client *c)
{
    dc_exchange_release(r->link->http, &c->exchange);
    free(c->path);
    c->path = NULL;
}

/* In tokens; or in bytes, on a server that counts none. */
static int length_of(const json_t *answer)
{
    const json_t *list =
        dc_json_at(answer, dc_json_at(answer, "output_ids") ? "output_ids" : "logprobs");
    if (dc_json_at(answer, "output_tokens")) return dc_json_int(answer, "output_tokens");
    return (int)(list ? json_array_size(list) : json_string_length(dc_json_at(answer, "text")));
}

/* Most of what the server says that it took, or half of what a filler took alone. */
static double work_of(const dc_link *link, const json_t *answer)
{
    if (dc_json_at(answer, "milliseconds")) return 0.9e-3 * dc_json_number(answer, "milliseconds");
    return 0.5 * link->solo_seconds *
           DC_MIN(1, (double)length_of(answer) / DC_MAX(link->solo_tokens, 1));
}

static dc_status read_reply(json_t **answer, run *r, client *c, dc_error *err)
{
    const dc_exchange *e = &c->exchange;
    json_t *reply;
    *answer = NULL;
    dc_status st = dc_exchange_json(&reply, e, err);
    if (st == DC_OK && dc_api_decode(answer, c->route, reply, err) != DC_OK)
        st = dc_fail(err, "the reply of %s does not fit the api %s: %s: %.200s", c->path,
                     r->link->launch.api, err->message, e->reply.bytes);
    if (st == DC_OK)
        DC_PUSH(r->timings,
                (dc_timing){ e->sent, e->received, work_of(r->link, *answer), e->is_seen_late });
    if (!r->link->version) r->link->version = json_incref(dc_json_at(*answer, "version"));
    r->n_retries += e->n_retries;
    json_decref(reply);
    abandon(r, c);
    return st;
}

/* Bursts leave with each wave; other clients send again as soon as they may. */
static dc_status drive_clients(run *r, bool is_wave, dc_error *err)
{
    const dc_job *job = r->job;
    for (client *c = r->clients; c < r->clients + r->n_clients; c++) {
        if (c->path ||
            (job->settings.workload.traffic.arrivals == DC_BURSTS ? !is_wave
                                                                  : dc_seconds() < c->next_time))
            continue;
        json_t *ask = job->background.n
                          ? dc_ask_of(&job->background.at[r->n_sent % job->background.n])
                          : dc_ask_filler(job, 1000 + r->n_sent);
        r->n_sent++;
        dc_status st = send_request(r, c, ask, false, r->server->n_salts++, err);
        json_decref(ask);
        DC_TRY(st);
    }
    return DC_OK;
}

/* Sends asks[first, first + n) together, and appends their answers in that order. */
static dc_status send_wave(json_t *answers, run *r, const json_t *asks, size_t first, int n,
                           bool is_warm, dc_error *err)
{
    client *wave = r->clients + r->job->settings.workload.traffic.concurrency;
    size_t start = json_array_size(answers);
    DC_TRY(drive_clients(r, true, err));
    for (int i = 0; i < n; i++) {
        json_array_append_new(answers, json_null());
        DC_TRY(send_request(r, &wave[i], json_array_get(asks, first + i), is_warm,
                            r->job->earlier.n ? r->salt : r->server->n_salts++, err));
    }
    while (n > 0) {
        dc_exchange *ended;
        json_t *answer;
        DC_TRY(dc_link_next(&ended, r->link, r->watch, err));
        client *c = (client *)ended;
        DC_TRY(read_reply(&answer, r, c, err));
        if (c >= wave) json_array_set(answers, start + (c - wave), answer);
        json_decref(answer);
        n -= c >= wave;
        if (r->job->settings.workload.traffic.arrivals == DC_RANDOM_ARRIVALS)
            c->next_time =
                dc_seconds() + r->link->solo_seconds * dc_random_int(&r->random, 0, 100) / 200;
        if (n > 0) DC_TRY(drive_clients(r, false, err));
    }
    return DC_OK;
}

/* One at a time, and their answers are dropped. */
static dc_status send_alone(json_t **last, run *r, const json_t *asks, dc_error *err)
{
    json_t *answers = json_array();
    dc_status st = DC_OK;
    for (size_t i = 0; i < json_array_size(asks) && st == DC_OK; i++)
        st = send_wave(answers, r, asks, i, 1, false, err);
    if (last) *last = json_incref(json_array_get(answers, json_array_size(answers) - 1));
    json_decref(answers);
    return st;
}

/* The quicker of two, since the first may have to wake the server. */
static dc_status time_a_filler(run *r, dc_error *err)
{
    json_t *asks = json_pack("[oo]", dc_ask_filler(r->job, 0), dc_ask_filler(r->job, 0)),
           *answer = NULL;
    dc_status st = send_alone(&answer, r, asks, err);
    const dc_timing *t = r->timings.at;
    if (st == DC_OK && t)
        r->link->solo_seconds =
            DC_MIN(t[0].received - t[0].sent, t[1].received - t[1].sent) - r->link->round_trip;
    r->link->solo_tokens = DC_MAX(length_of(answer), 1);
    json_decref(answer);
    json_decref(asks);
    return st;
}

/* Without them, an output is joined to its prompt as text, which the result then says. */
static dc_status add_prompt_ids(json_t *answer, run *r, const json_t *ask, dc_error *err)
{
    const json_t *route = dc_json_at(r->link->api, "tokenize");
    if (!route || !dc_json_at(ask, "prompt") || dc_json_at(answer, "prompt_ids")) return DC_OK;
    json_t *body = json_pack("{sO}", dc_json_string(route, "field"), dc_json_at(ask, "prompt")),
           *reply;
    json_object_update(body, dc_json_at(route, "always"));
    if (dc_link_call(&reply, r->link, dc_json_string(route, "path"), body, r->watch, err) != DC_OK)
        return dc_watch_check(r->watch, err);
    json_t *ids = dc_api_pick(reply, dc_json_at(route, "reply"));
    if (json_array_size(ids) == (size_t)dc_json_int(answer, "prompt_tokens"))
        json_object_set(answer, "prompt_ids", ids);
    json_decref(ids);
    json_decref(reply);
    return DC_OK;
}

/* Each pass starts from an empty cache, and then has its history. */
static dc_status send_pass(json_t *answers, run *r, const dc_asks *a, int pass, dc_error *err)
{
    int batch = r->job->settings.engine.batch;
    size_t n = json_array_size(a->asks);
    r->server->is_reset = dc_link_reset(r->link, r->watch);
    r->salt = r->server->n_salts++;
    DC_TRY(send_alone(NULL, r, a->earlier, err));
    r->timings.n = 0;
    r->n_clients = r->job->settings.workload.traffic.concurrency;
    for (size_t first = 0; first < n; first += batch) {
        DC_TRY(send_wave(answers, r, a->asks, first, batch, r->job->earlier.n > 0, err));
        dc_progress_show(r->watch->progress, r->watch->label,
                         (pass + (double)(first + batch) / (double)n) / r->job->n_passes);
    }
    for (int n_busy = r->n_clients; n_busy > 0;
         n_busy--) { /* the last of the traffic are evidence too */
        dc_exchange *ended = NULL;
        json_t *answer = NULL;
        for (int i = 0; i < r->n_clients && !ended; i++)
            if (r->clients[i].path) DC_TRY(dc_link_next(&ended, r->link, r->watch, err));
        if (ended) DC_TRY(read_reply(&answer, r, (client *)ended, err));
        json_decref(answer);
    }
    r->n_clients = 0;
    int overlap = dc_overlap(&r->timings);
    r->most_overlap = DC_MAX(
        r->most_overlap, DC_MIN(overlap, batch + r->job->settings.workload.traffic.concurrency));
    for (size_t i = 0; pass == 0 && !r->job->scored && i < n; i++)
        if (a->prompts.at[i] >= 0)
            DC_TRY(add_prompt_ids(json_array_get(answers, i), r, json_array_get(a->asks, i), err));
    return DC_OK;
}

/* Whether each request can be kept from the cache by a field that the scenario leaves to us. */
static bool can_bypass_cache(const dc_link *link)
{
    const char *salt = dc_json_string(link->api, "completion.fields.salt");
    const char *field =
        *salt ? salt
              : json_object_iter_key(json_object_iter(dc_json_at(link->api, "completion.cold")));
    return field && !json_object_get(link->launch.body, field);
}

static json_t *digest_of_bodies(const run *r, const dc_asks *asks)
{
    json_t *bodies = json_array(), *ask, *body;
    size_t i;
    json_array_foreach (asks->asks, i, ask)
        if (dc_api_encode(&body, r->link->api, ask, &r->link->launch, &(dc_error){ "" }) == DC_OK)
            json_array_append_new(bodies, body);
    json_t *digest = dc_json_digest(bodies);
    json_decref(bodies);
    return digest;
}

static json_t *describe(const run *r, json_t *requests, const dc_asks *asks, bool was_fresh)
{
    json_t *launch = json_copy(r->link->description);
    json_object_del(launch, "vars");
    json_t *json = dc_asks_outcome(requests, asks, r->job, launch, "server"),
           *notes = dc_json_at(json, "notes");
    json_decref(launch);
    if (r->link->version)
        json_object_set(dc_json_at(json, "environment"), "version", r->link->version);
    bool is_hit = !r->job->earlier.n &&
                  dc_json_int(json_array_get(requests, 0), "cached_tokens") > 1 &&
                  !r->job->settings.workload.order;
    const char *cache = is_hit                               ? "unverified"
                        : can_bypass_cache(r->link)          ? "bypassed"
                        : r->server->is_reset                ? "reset"
                        : was_fresh && r->job->n_passes == 1 ? "fresh"
                                                             : "unverified";
    if (dc_streq(cache, "unverified"))
        json_array_append_new(
            notes, json_string("the server's prefix cache could not be emptied, so its state is "
                               "unverified, and a difference may come from a warm cache"));
    else if (!r->job->earlier.n)
        json_object_set_new(json, "switched_off",
                            json_string("the server's prefix cache, in runs without a history"));
    if (r->n_retries)
        json_array_append_new(
            notes, json_string("the server answered 429 or 503, and requests were sent again, so a "
                               "run with retries had another batch than planned"));
    dc_json_extend(dc_json_at(json, "observed"),
                   json_pack("{so si si ss so*}", "bodies", digest_of_bodies(r, asks), "max_batch",
                             r->most_overlap, "retries", r->n_retries, "cache", cache, "pid",
                             r->link->process.pid ? json_integer(r->link->process.pid) : NULL));
    return json;
}

static dc_status play(dc_outcome *out, run *r, const dc_asks *asks, dc_error *err)
{
    server *s = r->server;
    pid_t before = r->link->process.pid;
    bool needs_emptying = s->is_used && !can_bypass_cache(r->link) && !s->is_reset;
    DC_TRY(dc_link_raise(r->link, &r->job->settings.vars, r->job->restarts || needs_emptying,
                         r->watch, err));
    bool is_fresh = r->link->process.pid != before;
    s->is_used = true;
    if (!r->link->solo_tokens &&
        r->job->settings.engine.batch + r->job->settings.workload.traffic.concurrency > 1)
        DC_TRY(time_a_filler(r, err));
    json_t *requests = json_array();
    dc_status st = DC_OK;
    double start = dc_seconds();
    for (int pass = 0; pass < r->job->n_passes && st == DC_OK; pass++) {
        json_t *answers = json_array();
        st = send_pass(answers, r, asks, pass, err);
        if (st == DC_OK) st = dc_asks_collect(requests, asks, r->job, answers, err);
        json_decref(answers);
    }
    if (st == DC_OK) *out = dc_outcome_of(describe(r, requests, asks, is_fresh));
    json_object_set_new(out->observed, "step_seconds", dc_json_rounded(dc_seconds() - start, 4));
    json_decref(requests);
    return st;
}

static dc_status run_server(dc_outcome *out, dc_target *target, const dc_job *job,
                            const dc_watch *watch, dc_error *err)
{
    server *s = (server *)target;
    int n_slots = job->settings.workload.traffic.concurrency + job->settings.engine.batch;
    run r = { s,
              &s->link,
              job,
              watch,
              dc_alloc(n_slots, sizeof(client)),
              .random = { job->settings.workload.traffic.seed } };
    dc_asks asks;
    dc_status st = dc_asks_plan(&asks, job, err);
    if (st == DC_OK) st = play(out, &r, &asks, err);
    for (int i = 0; i < n_slots; i++)
        abandon(&r, &r.clients[i]);
    if (st != DC_OK) {
        dc_link_explain(&s->link, err);
        dc_link_drop(&s->link); /* whose state is now anybody's guess */
    }
    dc_asks_release(&asks);
    free(r.timings.at);
    free(r.clients);
    return st;
}

static void close_server(dc_target *target)
{
    server *s = (server *)target;
    dc_link_drop(&s->link);
    free(s->link.log.path);
    free(s);
}

static dc_status check_requests(const dc_job *job, const dc_launch *launch, dc_error *err)
{
    const dc_requests *lists[] = { &job->requests, &job->background, &job->earlier };
    const char *key = launch->key_env ? getenv(launch->key_env) : "none";
    if (!key || !*key || strpbrk(key, "\r\n"))
        return dc_fail(err, "the variable %s, which server.key_env names, does not hold a key",
                       launch->key_env);
    json_t *api;
    dc_status st = dc_api_load(&api, launch->api, err);
    for (int l = 0; l < DC_COUNT(lists); l++) {
        for (int i = 0; i < lists[l]->n && st == DC_OK; i++) {
            json_t *ask = dc_ask_of(&lists[l]->at[i]), *body;
            st = dc_api_encode(&body, api, ask, launch, err);
            json_decref(body);
            json_decref(ask);
        }
    }
    if (st == DC_OK && job->scores_prompts && !dc_json_at(api, "completion.scoring"))
        st = dc_fail(err,
                     "prompts of different lengths share only their prompt logprobs, which the api "
                     "%s does not give; put length under each",
                     launch->api);
    json_decref(api);
    return st;
}

dc_status dc_server_open(dc_target **out, const dc_scenario *scenario, const dc_inputs *inputs,
                         const char *folder, dc_error *err)
{
    dc_status st = DC_OK;
    bool can_start = false;
    for (const dc_run_spec *spec = scenario->matrix.runs.at;
         st == DC_OK && spec < scenario->matrix.runs.at + scenario->matrix.runs.n; spec++) {
        dc_launch launch;
        dc_job job = dc_job_new(inputs, &spec->settings, 1);
        job.scores_prompts = dc_streq(spec->axis, "length");
        st = dc_launch_read(&launch, scenario, &spec->settings.vars, NULL, err);
        if (st == DC_OK && check_requests(&job, &launch, err) != DC_OK)
            st = dc_node_fail(err, scenario->launch, "%s", err->message);
        can_start = launch.start.n > 0;
        dc_launch_release(&launch);
        dc_job_release(&job);
    }
    DC_TRY(st);
    server s = { { run_server, close_server, { .restart = can_start, .reprompt = true } },
                 { scenario, { dc_path_resolve(folder, "server.log") } } };
    *out = dc_memdup(&s, 1, sizeof s);
    return DC_OK;
}
