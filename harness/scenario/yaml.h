/* yaml.h: YAML text to nodes. */
#ifndef DC_YAML_H
#define DC_YAML_H

#include "harness/scenario/node.h"

/* One document, with anchors and merge keys. A duplicate key is an error. `name` is for messages,
 * which give lines only if `has_lines`. */
dc_status dc_yaml_parse(dc_node **out, dc_document *document, const char *text, size_t size,
                        const char *name, bool has_lines, dc_error *err);

#endif
