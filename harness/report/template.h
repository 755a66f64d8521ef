/* template.h: fills in the files of assets/, which are embedded at build time. Every value is
 * escaped for the file's language, after what is invisible in it was made visible.
 *
 *   {{a.b}}             the value at that path, in the innermost object that has it
 *   {{|a.b}}            the same in a preformatted block; in Markdown, an indented one
 *   {{.}}               the current element
 *   {{#a}} ... {{/a}}   once for each element of an array, or once for any other value that is
 *                       present, not false and not ""; it cannot hold another of the same name
 *   {{^a}} ... {{/a}}   once, if the above would give nothing
 *   {{>name}}           another asset
 *
 * Every file can use {{policy}}, a Content-Security-Policy that admits page.css and page.js. */
#ifndef DC_TEMPLATE_H
#define DC_TEMPLATE_H

#include "base/json.h"
#include "harness/report/assets.h"
#include "harness/report/escape.h"

/* A value of more than `max_value` bytes is cut, with a mark. */
void dc_template_fill(dc_text *out, const char *source, const json_t *data, dc_escape *escape,
                      size_t max_value);

#endif
