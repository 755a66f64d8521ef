#include "harness/target/http.h"

#include "base/clock.h"
#include "base/curl.h"
#include "harness/target/reply.h"

#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { MAX_RETRIES = 4, MAX_WAIT_SECONDS = 30, MAX_QUOTED = 300 };

struct dc_transfer {
    dc_http *http;
    dc_exchange *exchange;
    CURL *curl;
    double not_before; /* of a retry that waits, or 0 */
    bool is_too_large, has_ended;
    char cause[CURL_ERROR_SIZE];
};

struct dc_http {
    CURLM *multi;
    struct curl_slist *headers;
    char *url;
    int timeout, max_reply_mib;
    DC_LIST(struct dc_transfer *) transfers;
    double last_look; /* at the sockets */
};

dc_http *dc_http_new(const dc_launch *launch, const char *key)
{
    dc_http *http = dc_alloc(1, sizeof *http);
    *http = (dc_http){ curl_multi_init(), NULL, dc_strdup(launch->url), launch->request_timeout,
                       launch->max_reply_mib };
    if (dc_ends_with(http->url, "/")) http->url[strlen(http->url) - 1] = '\0';
    if (dc_ends_with(http->url, "/v1"))
        http->url[strlen(http->url) - 3] = '\0'; /* as clients of OpenAI's API have it */
    char *authorization = dc_format("Authorization: Bearer %s", key ? key : "");
    const char *lines[] = { "Content-Type: application/json", "Expect:", authorization };
    for (int i = 0; i < DC_COUNT(lines) - !key; i++)
        http->headers = curl_slist_append(http->headers, lines[i]);
    free(authorization);
    return http;
}

void dc_http_free(dc_http *http)
{
    if (!http) return;
    curl_multi_cleanup(http->multi);
    curl_slist_free_all(http->headers);
    free(http->transfers.at);
    free(http->url);
    free(http);
}

static size_t receive(char *bytes, size_t size, size_t count, void *context)
{
    struct dc_transfer *t = context;
    t->is_too_large = t->exchange->reply.size + size * count > (size_t)t->http->max_reply_mib << 20;
    if (t->is_too_large) return 0;
    dc_text_add(&t->exchange->reply, bytes, size * count);
    return size * count;
}

static size_t receive_header(char *bytes, size_t size, size_t count, void *context)
{
    dc_exchange *e = context;
    char *line = dc_strndup(bytes, size * count);
    size_t n = strlen(e->header);
    if (!strncasecmp(line, e->header, n) && line[n] == ':')
        e->header_value = strtod(line + n + 1, NULL);
    free(line);
    return size * count;
}

static void send_off(struct dc_transfer *t)
{
    t->not_before = 0;
    t->exchange->reply.size = 0;
    t->exchange->sent = dc_seconds();
    curl_multi_add_handle(t->http->multi, t->curl);
}

static int timeout_of(const struct dc_transfer *t)
{
    return t->exchange->timeout ? t->exchange->timeout : t->http->timeout;
}

void dc_http_start(dc_http *http, dc_exchange *exchange)
{
    struct dc_transfer *t = exchange->transfer = dc_alloc(1, sizeof *t);
    char *url = dc_format("%s%s", http->url, exchange->path);
    *t = (struct dc_transfer){ http, exchange, dc_curl_new(url, http->headers, t->cause) };
    free(url);
    if (exchange->body) curl_easy_setopt(t->curl, CURLOPT_POSTFIELDS, exchange->body);
    if (strstr(http->url, "://127.") || strstr(http->url, "://localhost") ||
        strstr(http->url, "://[::1]"))
        curl_easy_setopt(t->curl, CURLOPT_NOPROXY, "*");
    curl_easy_setopt(t->curl, CURLOPT_FORBID_REUSE, 1L); /* or libcurl may send it twice, unasked */
    curl_easy_setopt(t->curl, CURLOPT_TIMEOUT, (long)timeout_of(t));
    curl_easy_setopt(t->curl, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(t->curl, CURLOPT_WRITEDATA, t);
    if (exchange->header) {
        curl_easy_setopt(t->curl, CURLOPT_HEADERFUNCTION, receive_header);
        curl_easy_setopt(t->curl, CURLOPT_HEADERDATA, exchange);
    }
    DC_PUSH(http->transfers, t);
    send_off(t);
}

static void forget(dc_http *http, struct dc_transfer *t)
{
    for (int i = 0; i < http->transfers.n; i++)
        if (http->transfers.at[i] == t)
            http->transfers.at[i] = http->transfers.at[--http->transfers.n];
    curl_multi_remove_handle(http->multi, t->curl);
    curl_easy_cleanup(t->curl);
    t->exchange->transfer = NULL;
    free(t);
}

static void conclude(struct dc_transfer *t, CURLcode code)
{
    dc_exchange *e = t->exchange;
    e->received = dc_seconds();
    e->looked = DC_MAX(t->http->last_look, e->sent);
    e->status = 0;
    if (code == CURLE_OK) curl_easy_getinfo(t->curl, CURLINFO_RESPONSE_CODE, &e->status);
    if (t->is_too_large)
        dc_error_set(&e->why, "the reply is larger than %d MiB (server.max_reply)",
                     t->http->max_reply_mib);
    else if (code == CURLE_OPERATION_TIMEDOUT)
        dc_error_set(&e->why, "no whole reply came in %d s (server.timeout.request)",
                     timeout_of(t));
    else if (code != CURLE_OK)
        dc_error_set(&e->why, "%s", *t->cause ? t->cause : curl_easy_strerror(code));
    t->has_ended =
        !e->may_retry || (e->status != 429 && e->status != 503) || e->n_retries == MAX_RETRIES;
    if (t->has_ended) return;
    curl_off_t asked = 0;
    curl_easy_getinfo(t->curl, CURLINFO_RETRY_AFTER, &asked);
    curl_multi_remove_handle(t->http->multi, t->curl);
    t->not_before = e->received + (asked > 0 ? (double)DC_MIN(asked, MAX_WAIT_SECONDS)
                                             : 0.1 * (1 << e->n_retries));
    e->n_retries++;
}

static void look(dc_http *http)
{
    double start = dc_seconds();
    for (int i = 0; i < http->transfers.n; i++)
        if (http->transfers.at[i]->not_before > 0 && start > http->transfers.at[i]->not_before)
            send_off(http->transfers.at[i]);
    curl_multi_perform(http->multi, &(int){ 0 });
    for (CURLMsg *message; (message = curl_multi_info_read(http->multi, &(int){ 0 }));) {
        int i = 0;
        while (http->transfers.at[i]->curl != message->easy_handle)
            i++;
        conclude(http->transfers.at[i], message->data.result);
    }
    http->last_look = start;
}

/* It looks often, since the time between two looks is lost as evidence of overlap. */
dc_exchange *dc_http_wait(dc_http *http)
{
    for (double deadline = dc_seconds() + 0.1; dc_seconds() < deadline;
         curl_multi_poll(http->multi, NULL, 0, 2, NULL)) {
        look(http);
        for (int i = 0; i < http->transfers.n; i++) {
            dc_exchange *e = http->transfers.at[i]->exchange;
            if (!e->transfer->has_ended) continue;
            forget(http, e->transfer);
            return e;
        }
    }
    return NULL;
}

void dc_exchange_release(dc_http *http, dc_exchange *e)
{
    if (e->transfer) forget(http, e->transfer);
    free(e->body);
    free(e->reply.bytes);
    *e = (dc_exchange){ 0 };
}

dc_status dc_exchange_json(json_t **out, const dc_exchange *e, dc_error *err)
{
    *out = NULL;
    const char *text = e->reply.size ? e->reply.bytes : "";
    if (!e->status) return dc_fail(err, "%s: %s", e->path, e->why.message);
    if (e->status != 200)
        return dc_fail(err, "%s answered %ld%s: %.*s", e->path, e->status,
                       e->n_retries ? ", and so did each retry" : "", MAX_QUOTED, text);
    json_error_t cause;
    json_t *json = dc_reply_parse(text, e->reply.size, &cause), *error = dc_json_at(json, "error");
    if (!json)
        return dc_fail(err, "%s did not answer with JSON (%s): %.*s", e->path, cause.text,
                       MAX_QUOTED, text);
    if (!json_string_length(error) && !json_object_size(error) && !json_is_true(error)) {
        *out = json;
        return DC_OK;
    }
    char *said = json_dumps(error, JSON_ENCODE_ANY);
    dc_error_set(err, "%s answered 200, but with an error: %.*s", e->path, MAX_QUOTED, said);
    free(said);
    json_decref(json);
    return DC_ERROR;
}
