/* link.h: a server that is up: started and waited for if it is ours to start, and asked to forget.
 */
#ifndef DC_LINK_H
#define DC_LINK_H

#include "base/watch.h"
#include "harness/target/http.h"
#include "harness/target/logfile.h"
#include "harness/target/overlap.h"

typedef struct {
    long long n_requests, n_tokens; /* for outputs, and in those */
    int most_at_once;
} dc_server_load;

typedef struct {
    const dc_scenario *scenario;
    dc_logfile log;
    unsigned long long nonce; /* which keeps its salts apart from those of other checks */
    int n_salts;
    dc_server_load load;

    /* While it is up: */
    dc_launch launch;
    json_t *description; /* of that, with ${port} as it is written */
    json_t *additions;   /* "env" and "flags" that it has beyond that, or NULL */
    json_t *api;
    dc_http *http;
    dc_process process;

    /* What has been found out about it since: */
    json_t *about; /* or NULL */
    dc_pace pace;
    json_t *prefills;                        /* milliseconds, by the digest of a request */
    json_t *reply_ids, *fingerprints;        /* as keys */
    bool has_loose_ids;                      /* two replies had one id, and were no replay */
    bool was_tested_for_replays, may_replay; /* and refused that test */
} dc_link;

dc_link dc_link_new(const dc_scenario *scenario, const char *folder); /* for its log */
void dc_link_release(dc_link *link);

/* Keeps the server that is up if it has these vars and additions, unless it is to be `fresh` and
 * can be. Takes `additions` over. */
dc_status dc_link_raise(dc_link *link, const dc_vars *vars, json_t *additions, bool fresh,
                        const dc_watch *watch, dc_error *err);
void dc_link_drop(dc_link *link);

/* The next exchange to end, or NULL after a tenth of a second. Fails on an interrupt, at the
 * deadline, or if the server dies. */
dc_status dc_link_next(dc_exchange **out, dc_link *link, const dc_watch *watch, dc_error *err);

/* One request alone. `body` may be NULL, and is taken over. */
dc_status dc_link_call(json_t **reply, dc_link *link, const char *path, json_t *body,
                       const dc_watch *watch, dc_error *err);

/* The reply to a GET, or "". The caller frees it. */
DC_NONNULL char *dc_link_text(dc_link *link, const char *path, const dc_watch *watch);

/* If it may and can. True if the server then says that its cache is empty. */
bool dc_link_reset(dc_link *link, const dc_watch *watch);

/* Fails if the server that we started has failed, as it does if another took its port first. */
dc_status dc_link_demand_alive(dc_link *link, dc_error *err);

/* Adds how the server died, if it has. */
void dc_link_explain(dc_link *link, dc_error *err);

#endif
