/* http.h: many requests to one server at once, on libcurl's multi interface. It follows no
 * redirect, caps each reply, and tries again a few times after a 429 or a 503. */
#ifndef DC_HTTP_H
#define DC_HTTP_H

#include "harness/scenario/launch.h"

typedef struct dc_http dc_http;

typedef struct {
    const char *path; /* borrowed */
    char *body;       /* JSON to POST, or NULL to GET; owned */
    bool may_retry;
    int timeout; /* in seconds, or 0 for the launch's */

    long status; /* 0 if no whole reply came, and then `why` says why */
    dc_error why;
    dc_text reply;
    double sent, received; /* by dc_seconds, of the last try */
    double looked;         /* when the reply was last seen not to be there */
    const char *header;    /* the name of one whose number is wanted, or NULL; borrowed */
    double header_value;
    int n_retries;

    struct dc_transfer *transfer; /* while it is under way */
} dc_exchange;

dc_http *dc_http_new(const dc_launch *launch, const char *key); /* `key` may be NULL */
void dc_http_free(dc_http *http); /* accepts NULL; release its exchanges first */

/* Exchanges that are started between two waits leave together. */
void dc_http_start(dc_http *http, dc_exchange *exchange);
dc_exchange *
dc_http_wait(dc_http *http); /* one that has ended, or NULL after a tenth of a second */
void dc_exchange_release(dc_http *http, dc_exchange *exchange); /* cancels it if need be */

/* Fails, with the start of what the server said, unless it answered 200 with JSON that holds no
 * "error". */
dc_status dc_exchange_json(json_t **out, const dc_exchange *exchange, dc_error *err);

#endif
