/* template.h: fills in an HTML file that was embedded at build time. All text is escaped.
 *
 *   {{a.b}}             the value at that path, in the innermost object that has it
 *   {{#a}} ... {{/a}}   once for each element of an array, or once for any other value that is
 *                       present and not false; a section cannot hold another of the same name
 *   {{.}}               the current element */
#ifndef DC_TEMPLATE_H
#define DC_TEMPLATE_H

#include "base/json.h"

void dc_template_fill(dc_text *out, const char *source, const json_t *data);

#endif
