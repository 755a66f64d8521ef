/* api.h: the table in apis.yaml, and the body that it makes of a request, as asks.h has those. */
#ifndef DC_API_H
#define DC_API_H

#include "harness/scenario/launch.h"

json_t *dc_apis_load(void); /* all of them, by name */
dc_status dc_api_load(json_t **out, const char *name, dc_error *err);

const json_t *dc_api_route(const json_t *api, const json_t *ask); /* NULL if it has none for that */
DC_NONNULL char *dc_route_path(const json_t *route, const dc_launch *launch);

/* Fails if the server would refuse or misread one of the request's keys. */
dc_status dc_api_encode(json_t **body, const json_t *api, const json_t *ask,
                        const dc_launch *launch, dc_error *err);

json_t *dc_api_reset_body(const json_t *api, const dc_launch *launch);

/* What lies at a path of the table, or at the first of several that has something. May be NULL. */
json_t *dc_api_pick(const json_t *reply, const json_t *paths);

#endif
