/* launch.h: a scenario's `server` or `command`, with one run's vars filled in. */
#ifndef DC_LAUNCH_H
#define DC_LAUNCH_H

#include "harness/scenario/scenario.h"

typedef struct {
    dc_strings start, stop; /* argvs, each empty or ended by NULL; a command is its `start` */
    dc_strings env;         /* NAME=VALUE */
    char *folder;           /* in which those run */
    int start_timeout, request_timeout, max_reply_mib, max_recording_mib;

    const char *url, *api, *model, *key_env, *health; /* of a server; the last three may be NULL */
    json_t *body;
    bool may_reset;            /* the server's cache, or unload its model */
    const dc_node *node;       /* all of it */
    const dc_strings *secrets; /* the scenario's */
    dc_document document;
} dc_launch;

/* `own` are the values that the target gives, such as port=8000, or NULL to leave those as they are
 * written. Release `out` whether or not this succeeds. */
dc_status dc_launch_read(dc_launch *out, const dc_scenario *scenario, const dc_vars *vars,
                         const json_t *own, dc_error *err);
void dc_launch_release(dc_launch *launch);

dc_status dc_launch_key(const char **out, const dc_launch *launch, dc_error *err); /* or NULL */
void dc_launch_add_secrets(dc_strings *secrets, const dc_launch *launch);

/* These cross secrets out. */
json_t *dc_launch_describe(const dc_launch *launch);         /* for results and goldens */
DC_NONNULL char *dc_launch_command(const dc_launch *launch); /* `start`, as a shell would take it */

#endif
