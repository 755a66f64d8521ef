/* Arranges a result for assets/junit.xml: one test for the verdict, and one for the golden. */
#include "harness/report/record.h"
#include "harness/report/report.h"
#include "harness/report/template.h"
#include "harness/report/view.h"
#include "harness/result/verdict.h"

#include <math.h>

enum { MAX_VALUE_BYTES = 1 << 16 };

void dc_report_junit(dc_text *out, const json_t *result)
{
    const char *golden = dc_json_string(result, "golden.status");
    int status = dc_record_status(result);
    bool has_golden = *golden && !dc_streq(golden, "none"),
         golden_fails = status != DC_EXIT_PASSED && dc_streq(golden, "mismatch"),
         golden_skips = has_golden && !golden_fails && !dc_streq(golden, "match") &&
                        !dc_streq(golden, "updated"),
         verdict_fails =
             status == DC_EXIT_FAILED && !(golden_fails && dc_json_bool(result, "expect.met"));
    dc_text screen = { 0 };
    dc_report_terminal(&screen, result, NULL, false);
    json_t *view = dc_view_overview(result);
    dc_json_extend(view, json_pack("{sb sb sb sb sb}", "has_golden", has_golden, "golden_fails",
                                   golden_fails, "golden_skips", golden_skips, "verdict_fails",
                                   verdict_fails, "has_error", status == DC_EXIT_ERROR));
    dc_json_extend(view, json_pack("{si si si si so so so}", "n_tests", 1 + has_golden,
                                   "n_failures", verdict_fails + golden_fails, "n_errors",
                                   status == DC_EXIT_ERROR, "n_skipped", golden_skips, "seconds",
                                   json_sprintf("%.3f", fmax(dc_json_number(result, "seconds"), 0)),
                                   "judgement",
                                   dc_view_lines(dc_words_outcome(result, DC_OUTCOME_JUDGEMENT)),
                                   "screen", dc_view_text(dc_text_take(&screen))));
    dc_template_fill(out, dc_asset("junit.xml"), view, dc_escape_markup, MAX_VALUE_BYTES);
    json_decref(view);
}
