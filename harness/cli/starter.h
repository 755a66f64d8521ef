/* starter.h: the scenario for a server of which only the URL is known. */
#ifndef DC_STARTER_H
#define DC_STARTER_H

#include "harness/scenario/scenario.h"

typedef struct {
    const char *url;
    char **command;         /* that starts it, which NULL ends; or NULL */
    const dc_strings *sets; /* their paths start from the working folder */
    const char *folder;     /* of the report */
} dc_starter;

bool dc_is_url(const char *word);
DC_NONNULL char *dc_starter_name(const char *url); /* its host and port; the caller frees it */

/* Asks the server what it is, and saves the scenario in the folder, without its secrets. */
dc_status dc_starter_load(dc_scenario **out, const dc_starter *starter, dc_error *err);

/* The same scenario as a text. It sends no prompt, and the server may be down. */
dc_status dc_starter_write(dc_text *out, const char *url, dc_error *err);

#endif
