/* vars.h: a scenario's `vars`, and their substitution for ${name}. */
#ifndef DC_VARS_H
#define DC_VARS_H

#include "harness/scenario/node.h"

enum { DC_MAX_VARS = 32 };
#define DC_VARS_PREFIX "vars."

/* It borrows names and nodes. */
typedef struct {
    int n;
    const char *names[DC_MAX_VARS];
    const dc_node *values[DC_MAX_VARS];
} dc_vars;

dc_status dc_vars_read(dc_vars *vars, const dc_node *map, dc_error *err); /* `map` may be NULL */
dc_status dc_vars_set(dc_vars *vars, const char *name, const dc_node *value, dc_error *err);
const dc_node *dc_vars_get(const dc_vars *vars, const char *name); /* or NULL */
json_t *dc_vars_to_json(const dc_vars *vars);

/* A copy of `node`, which may be NULL, in which each ${name} has its value. A scalar that is
 * nothing else takes the value's type, and in a list a list's elements. $${ stands for ${. The
 * names in `kept`, which NULL ends, stay as they are unless they are vars; any other is an error.
 */
dc_status dc_vars_substitute(dc_node **out, dc_document *document, const dc_node *node,
                             const dc_vars *vars, const char *const *kept, dc_error *err);

bool dc_node_mentions(const dc_node *node, const char *name); /* as ${name}, at any depth */

#endif
