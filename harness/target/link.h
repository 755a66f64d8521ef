/* link.h: a server that is up: started and waited for if it is ours to start, and asked to forget.
 */
#ifndef DC_LINK_H
#define DC_LINK_H

#include "base/watch.h"
#include "harness/target/http.h"
#include "harness/target/logfile.h"

typedef struct {
    const dc_scenario *scenario;
    dc_logfile log;

    /* While it is up: */
    dc_launch launch;
    json_t *description; /* of that, with ${port} as it is written */
    json_t *api, *version;

    dc_http *http;
    dc_process process;
    double round_trip; /* of a request that needs no work */

    /* A filler alone, once it has been timed: */
    double solo_seconds;
    int solo_tokens;
} dc_link;

/* Keeps the server that is up if it has these vars, unless it is to be `fresh` and can be. */
dc_status dc_link_raise(dc_link *link, const dc_vars *vars, bool fresh, const dc_watch *watch,
                        dc_error *err);
void dc_link_drop(dc_link *link);

/* The next exchange to end. Fails on an interrupt, at the deadline, or if the server dies. */
dc_status dc_link_next(dc_exchange **out, dc_link *link, const dc_watch *watch, dc_error *err);

/* One request alone. `body` may be NULL, and is taken over. */
dc_status dc_link_call(json_t **reply, dc_link *link, const char *path, json_t *body,
                       const dc_watch *watch, dc_error *err);

bool dc_link_reset(dc_link *link,
                   const dc_watch *watch); /* true if the server says that its cache is empty */

/* Adds how the server died, if it has. */
void dc_link_explain(dc_link *link, dc_error *err);

#endif
