/* report.h: renderers. Each reads a result and nothing else. */
#ifndef DC_REPORT_H
#define DC_REPORT_H

#include "base/json.h"

/* The verdict for a terminal, which names `html_path` unless that is NULL. */
void dc_report_terminal(dc_text *out, const json_t *result, const char *html_path, bool colour);

/* One page that needs no other file, no network and no script. */
void dc_report_html(dc_text *out, const json_t *result);

#endif
