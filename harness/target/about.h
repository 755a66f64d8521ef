/* about.h: what a server that is up says of itself: its kind, its models, its version, its
 * counters. Nothing here generates a token or changes the server. */
#ifndef DC_ABOUT_H
#define DC_ABOUT_H

#include "harness/target/link.h"

/* The name of its api, or NULL if it answers as none does. The caller frees it. */
char *dc_about_kind(dc_link *link, const dc_watch *watch);

json_t *dc_about_models(dc_link *link, const dc_watch *watch); /* their names; perhaps none */

/* For a result's environment: "server", and any of "version", "deterministic" and "served". */
json_t *dc_about_server(dc_link *link, const dc_watch *watch);

typedef struct {
    double n_queried, n_hits; /* tokens, of all its clients; NaN if it does not count them */
} dc_cache_counters;

dc_cache_counters dc_about_cache(dc_link *link, const dc_watch *watch);

#endif
