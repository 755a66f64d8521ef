#include "harness/target/sender.h"

#include "base/clock.h"
#include "harness/target/api.h"
#include "harness/target/asks.h"
#include "harness/target/reply.h"

/* The exchange is first, so that a finished one leads here. */
typedef struct dc_client {
    dc_exchange exchange;
    char *path; /* NULL while it is idle */
    json_t *ask;
    double next_time; /* at which an idle client of the traffic sends again */
} client;

dc_sender dc_sender_new(dc_link *link, const dc_job *job, const dc_watch *watch)
{
    const dc_traffic *traffic = &job->settings.workload.traffic;
    int n = traffic->concurrency + DC_MAX(job->settings.engine.batch, DC_WIDE_BURST);
    return (dc_sender){ link,           job,
                        watch,          .clients = dc_alloc(n, sizeof(client)),
                        .n_clients = n, .random = { traffic->seed } };
}

static void make_idle(dc_sender *s, client *c)
{
    dc_exchange_release(s->link->http, &c->exchange);
    json_decref(c->ask);
    free(c->path);
    *c = (client){ 0 };
}

void dc_sender_release(dc_sender *s)
{
    for (int i = 0; i < s->n_clients; i++)
        make_idle(s, &s->clients[i]);
    json_decref(s->replayed);
    free(s->timings.at);
    free(s->clients);
}

static dc_status send_request(dc_sender *s, client *c, json_t *ask, bool is_traffic, dc_error *err)
{
    dc_link *link = s->link;
    make_idle(s, c); /* a wave that failed may have left it waiting */
    int salt = s->salt && !is_traffic ? s->salt : ++link->n_salts, n_open = 1;
    json_t *full = json_copy(ask), *body;
    dc_json_extend(full, json_pack("{sb so}", "warm", s->is_warm && !is_traffic, "salt",
                                   json_sprintf("detcheck-%016llx-%d", link->nonce, salt)));
    dc_status st = dc_api_encode(&body, link->api, full, &link->launch, err);
    json_decref(full);
    DC_TRY(st);
    for (int i = 0; i < s->n_clients; i++)
        n_open += s->clients[i].path != NULL;
    link->load.n_requests++;
    link->load.most_at_once = DC_MAX(link->load.most_at_once, n_open);
    const json_t *route = dc_api_route(link->api, ask);
    c->ask = json_incref(ask);
    c->path = dc_route_path(route, &link->launch);
    c->exchange =
        (dc_exchange){ c->path, json_dumps(body, JSON_COMPACT), .may_retry = true,
                       .header = json_string_value(dc_json_at(route, "milliseconds_header")) };
    json_decref(body);
    dc_http_start(link->http, &c->exchange);
    return DC_OK;
}

/* In tokens; or in bytes, on a server that counts none. */
static int length_of(const json_t *answer)
{
    const json_t *list =
        dc_json_at(answer, dc_json_at(answer, "output_ids") ? "output_ids" : "logprobs");
    if (dc_json_at(answer, "output_tokens")) return dc_json_int(answer, "output_tokens");
    return (int)(list ? json_array_size(list) : json_string_length(dc_json_at(answer, "text")));
}

static void note_reply(dc_sender *s, const client *c, const json_t *answer, int ask)
{
    const dc_exchange *e = &c->exchange;
    double milliseconds = e->header_value + dc_json_number(answer, "milliseconds") +
                          dc_json_number(answer, "prompt_milliseconds");
    DC_PUSH(s->timings, (dc_timing){ e->sent, e->looked, e->received, milliseconds / 1000,
                                     length_of(answer), ask });
    s->link->load.n_tokens += length_of(answer);
    s->n_retries += e->n_retries;
    if (!dc_json_at(s->link->about, "version"))
        json_object_set(s->link->about, "version", dc_json_at(answer, "version"));
    const char *id = dc_json_string(answer, "id"), *version = dc_json_string(answer, "version");
    if (*version) json_object_set_new(s->link->fingerprints, version, json_true());
    if (!*id) return;
    if (!s->replayed && json_object_get(s->link->reply_ids, id)) s->replayed = json_incref(c->ask);
    json_object_set_new(s->link->reply_ids, id, json_true());
}

static dc_status read_reply(json_t **answer, dc_sender *s, client *c, int ask, dc_error *err)
{
    const dc_exchange *e = &c->exchange;
    json_t *reply;
    *answer = NULL;
    dc_status st = dc_exchange_json(&reply, e, err);
    if (st == DC_OK &&
        dc_reply_read(answer, dc_api_route(s->link->api, c->ask), reply, err) != DC_OK) {
        char whose[32] = "";
        if (s->prompts && ask >= 0 && s->prompts->at[ask] >= 0)
            snprintf(whose, sizeof whose, " to prompt %d", s->prompts->at[ask]);
        st = dc_fail(err, "the reply of %s%s %s. It starts: %.200s", c->path, whose, err->message,
                     e->reply.bytes);
    }
    if (st == DC_OK) note_reply(s, c, *answer, ask);
    json_decref(reply);
    make_idle(s, c);
    return st;
}

static bool is_due(const dc_sender *s, const client *c, bool is_wave)
{
    switch (s->job->settings.workload.traffic.arrivals) {
    case DC_BURSTS: return is_wave;
    case DC_RECORDED_ARRIVALS: return dc_seconds() - s->start >= dc_job_arrival(s->job, s->n_sent);
    default: return dc_seconds() >= c->next_time;
    }
}

static dc_status drive_traffic(dc_sender *s, bool is_wave, dc_error *err)
{
    const dc_job *job = s->job;
    for (client *c = s->clients; c < s->clients + s->n_traffic; c++) {
        if (c->path || !is_due(s, c, is_wave)) continue;
        json_t *ask = dc_ask_traffic(job, s->n_sent++);
        dc_status st = send_request(s, c, ask, true, err);
        json_decref(ask);
        DC_TRY(st);
    }
    return DC_OK;
}

dc_status dc_send_wave(json_t *answers, dc_sender *s, const json_t *asks, int first, int n,
                       dc_error *err)
{
    client *wave = s->clients + s->job->settings.workload.traffic.concurrency;
    size_t start = json_array_size(answers);
    DC_TRY(drive_traffic(s, true, err));
    for (int i = 0; i < n; i++) {
        json_array_append_new(answers, json_null());
        DC_TRY(send_request(s, &wave[i], json_array_get(asks, first + i), false, err));
    }
    while (n > 0) {
        dc_exchange *ended;
        json_t *answer;
        DC_TRY(dc_link_next(&ended, s->link, s->watch, err));
        if (!ended) {
            DC_TRY(drive_traffic(s, false, err));
            continue;
        }
        client *c = (client *)ended;
        double seconds = ended->received - ended->sent;
        DC_TRY(read_reply(&answer, s, c, c >= wave ? first + (int)(c - wave) : -1, err));
        if (c >= wave) json_array_set(answers, start + (c - wave), answer);
        json_decref(answer);
        n -= c >= wave;
        if (s->job->settings.workload.traffic.arrivals == DC_RANDOM_ARRIVALS)
            c->next_time = dc_seconds() + seconds * dc_random_int(&s->random, 0, 100) / 200;
        if (n > 0) DC_TRY(drive_traffic(s, false, err));
    }
    return DC_OK;
}

dc_status dc_send_in_turn(json_t *answers, dc_sender *s, const json_t *asks, dc_error *err)
{
    for (int i = 0; i < (int)json_array_size(asks); i++)
        DC_TRY(dc_send_wave(answers, s, asks, i, 1, err));
    return DC_OK;
}

void dc_traffic_begin(dc_sender *s)
{
    s->n_traffic = s->job->settings.workload.traffic.concurrency;
    s->start = dc_seconds();
    if (s->job->settings.workload.traffic.arrivals == DC_RECORDED_ARRIVALS) s->n_sent = 0;
}

dc_status dc_traffic_end(dc_sender *s, dc_error *err)
{
    int n_busy = 0;
    for (int i = 0; i < s->n_traffic; i++)
        n_busy += s->clients[i].path != NULL;
    for (s->n_traffic = 0; n_busy > 0;) {
        dc_exchange *ended;
        json_t *answer;
        DC_TRY(dc_link_next(&ended, s->link, s->watch, err));
        if (!ended) continue;
        DC_TRY(read_reply(&answer, s, (client *)ended, -1, err));
        json_decref(answer);
        n_busy--;
    }
    return DC_OK;
}
