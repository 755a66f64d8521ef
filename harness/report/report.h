/* report.h: renderers. Each reads a result and nothing else, and trusts none of it: a field may be
 * missing, of another type, or huge. What they cut, they mark. */
#ifndef DC_REPORT_H
#define DC_REPORT_H

#include "base/json.h"

/* The verdict for a terminal, which names `html_path` unless that is NULL. */
void dc_report_terminal(dc_text *out, const json_t *result, const char *html_path, bool colour);

/* A line for each member of an object of results, and `index_path` unless that is NULL. */
void dc_report_terminal_list(dc_text *out, const json_t *results, const char *index_path,
                             bool colour);

/* One page of less than 5 MB that needs no other file and no network. Its script only enhances. */
void dc_report_html(dc_text *out, const json_t *result);

void dc_report_junit(dc_text *out, const json_t *result);
void dc_report_markdown(dc_text *out, const json_t *result);

/* The scenarios of a history. Those whose report lies under `folder` are linked to it; that of
 * `own`, which may be NULL, lies in the folder itself. */
void dc_report_index_html(dc_text *out, const json_t *history, const char *folder, const char *own);
void dc_report_index_markdown(dc_text *out, const json_t *history);

#endif
