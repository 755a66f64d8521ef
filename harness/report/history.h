/* history.h: what each scenario gave, night after night. docs/formats.md has the format. */
#ifndef DC_HISTORY_H
#define DC_HISTORY_H

#include "base/json.h"

/* An empty history if there is no such file. One that is damaged, or newer, is an error. */
dc_status dc_history_load(json_t **out, const char *path, dc_error *err);

/* In the order of `started`. A result that is already there changes nothing. A scenario
 * loses its oldest entries, but is never dropped itself. */
void dc_history_add(json_t *history, const json_t *result);

/* Indices into a scenario's entries; -1 for none. */
typedef struct {
    int first;  /* where the trouble of the last entry began */
    int before; /* the entry to compare that with */
} dc_onset;

/* A failure began after the last pass: a night that could not be checked neither starts nor ends
 * it. An error began after the last entry that was none. */
dc_onset dc_history_onset(const json_t *entries);

#endif
