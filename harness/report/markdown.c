/* Arranges a result for assets/summary.md. It is short, since GitHub drops a step's summary once
 * that passes 1 MiB. */
#include "harness/report/report.h"
#include "harness/report/template.h"
#include "harness/report/view.h"

enum { MAX_FINDINGS = 3, MAX_VALUE_BYTES = 600 };

void dc_report_markdown(dc_text *out, const json_t *result)
{
    const json_t *all = dc_json_at(result, "findings");
    json_t *view = dc_view_overview(result), *findings = json_array();
    for (size_t i = 0; i < DC_MIN(json_array_size(all), MAX_FINDINGS); i++) {
        const json_t *f = json_array_get(all, i);
        json_array_append_new(findings,
                              json_pack("{so so}", "title", dc_view_text(dc_words_finding_title(f)),
                                        "lines", dc_view_lines(dc_words_finding(f, DC_TOPIC_ALL))));
    }
    dc_json_extend(view, json_pack("{so so* so}", "findings", findings, "more_findings",
                                   dc_view_cut(json_array_size(all), MAX_FINDINGS), "outcome",
                                   dc_view_lines(dc_words_outcome(result, DC_OUTCOME_ALL))));
    dc_template_fill(out, dc_asset("summary.md"), view, dc_escape_markdown, MAX_VALUE_BYTES);
    json_decref(view);
}
