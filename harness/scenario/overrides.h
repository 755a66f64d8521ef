/* overrides.h: `--set KEY=VALUE`, and notes on those that change nothing. */
#ifndef DC_OVERRIDES_H
#define DC_OVERRIDES_H

#include "harness/scenario/node.h"

/* A copy of `map` with one dotted key changed. Anchors may share the original, so it stays. */
dc_node *dc_override_key(dc_document *document, const dc_node *map, const char *path,
                         dc_node *value);

/* Replaces *root, which may be NULL, by such a copy. `set` is KEY=VALUE. */
dc_status dc_override_apply(dc_node **root, dc_document *document, const char *set, dc_error *err);

/* The scenario's keys that vars reach once, with the values under `vars`. NULL ends them. A server
 * or a command gets each run's values instead. */
extern const char *const dc_keys_with_vars[];

/* Adds a sentence for each value from a --set that no run will use. `root` is a scenario before
 * its vars are substituted. */
void dc_override_note_unused(dc_strings *notes, const dc_node *root);

#endif
