/* Arranges a result for assets/report.html. */
#include "harness/report/record.h"
#include "harness/report/report.h"
#include "harness/report/template.h"
#include "harness/report/view.h"
#include "harness/result/verdict.h"

enum { MAX_PAGE_BYTES = 4500 * 1000, MAX_VALUE_BYTES = 4096, MAX_FINDINGS = 32 };
enum { MAX_PROMPTS = 20, MAX_PROMPT_BYTES = 1000 };

static json_t *prompts_view(const json_t *result)
{
    const json_t *prompts = dc_json_at(result, "prompts");
    const json_t *outputs = dc_json_at(json_array_get(dc_json_at(result, "runs"), 0), "requests");
    json_t *view = json_array();
    for (size_t i = 0; i < DC_MIN(json_array_size(prompts), MAX_PROMPTS); i++) {
        const json_t *prompt = json_array_get(prompts, i), *output = json_array_get(outputs, i);
        json_array_append_new(
            view,
            json_pack("{si so* so* sO*}", "index", (int)i, "length",
                      dc_json_int(prompt, "tokens") > 0
                          ? json_integer(dc_json_int(prompt, "tokens"))
                          : NULL,
                      "input", dc_view_tail(dc_json_at(prompt, "text"), MAX_PROMPT_BYTES), "output",
                      dc_json_at(output, dc_json_at(output, "text") ? "text" : "output_ids")));
    }
    return view;
}

static json_t *facts_view(const json_t *object)
{
    dc_lines lines = { 0 };
    json_t *flat = dc_view_flat(object), *value;
    const char *key;
    json_object_foreach (flat, key, value)
        DC_PUSH(lines, (dc_line){ dc_strdup(key), dc_words_value(value) });
    json_decref(flat);
    return dc_view_lines(lines);
}

static void add_findings(json_t *view, json_t *chips, const json_t *all, size_t max_findings)
{
    json_t *findings = json_array();
    for (size_t i = 0; i < DC_MIN(json_array_size(all), max_findings); i++) {
        json_t *finding = dc_view_finding(json_array_get(all, i), chips);
        json_object_set_new(finding, "is_first", json_boolean(i == 0));
        json_object_set_new(finding, "is_on_top",
                            json_boolean(i == 0 && !json_array_size(dc_json_at(view, "digest"))));
        json_array_append_new(findings, finding);
    }
    dc_json_extend(view, json_pack("{so sO? so?}", "findings", findings, "first",
                                   json_array_get(findings, 0), "more_findings",
                                   dc_view_cut(json_array_size(all), max_findings)));
}

/* What decides the exit status belongs on the first screen, and the rest below. */
static void split_outcome(json_t *view, const json_t *result)
{
    dc_json_extend(view, json_pack("{so so}", "judgement",
                                   dc_view_lines(dc_words_outcome(result, DC_OUTCOME_JUDGEMENT)),
                                   "support",
                                   dc_view_lines(dc_words_outcome(result, DC_OUTCOME_SUPPORT))));
}

static json_t *golden_view(const json_t *result)
{
    const json_t *difference = dc_json_at(result, "golden.difference");
    if (!difference) return NULL;
    const json_t *prompt =
        json_array_get(dc_json_at(result, "prompts"), dc_json_int(difference, "outputs.shown"));
    json_t *view = dc_view_output(difference);
    dc_json_extend(view,
                   json_pack("{si so*}", "index", dc_json_int(difference, "outputs.shown"), "input",
                             dc_view_tail(dc_json_at(prompt, "text"), MAX_PROMPT_BYTES)));
    return view;
}

static json_t *page_view(const json_t *result, json_t *chips)
{
    const json_t *baseline = json_array_get(dc_json_at(result, "runs"), 0);
    size_t n_findings = json_array_size(dc_json_at(result, "findings"));
    bool passed = dc_record_status(result) == DC_EXIT_PASSED;
    json_t *view = dc_view_overview(result);
    split_outcome(view, result);
    json_object_set_new(view, "golden", golden_view(result));
    dc_json_extend(
        view, json_pack("{sb sb sb so* so* so so* so so so}", "is_calm", passed && !n_findings,
                        "is_expected", passed && n_findings, "has_several", n_findings > 1,
                        "matrix", dc_view_runs(result, chips), "coverage", dc_view_coverage(result),
                        "prompts", prompts_view(result), "more_prompts",
                        dc_view_cut(json_array_size(dc_json_at(result, "prompts")), MAX_PROMPTS),
                        "environment", facts_view(dc_json_at(result, "environment")), "model",
                        facts_view(dc_json_at(result, "model")), "settings",
                        facts_view(dc_json_at(baseline, "settings"))));
    json_object_set_new(view, "gap", dc_view_gap(result));
    return view;
}

/* A page that is too large gets fewer findings, and in the end shorter texts. */
void dc_report_html(dc_text *out, const json_t *result)
{
    json_t *chips = json_object(), *view = page_view(result, chips);
    size_t start = out->size, max_findings = MAX_FINDINGS, max_value = MAX_VALUE_BYTES;
    for (;;) {
        add_findings(view, chips, dc_json_at(result, "findings"), max_findings);
        dc_template_fill(out, dc_asset("report.html"), view, dc_escape_markup, max_value);
        if (out->size - start <= MAX_PAGE_BYTES || max_value <= DC_VIEW_PIECE) break;
        out->size = start;
        *(max_findings > 1 ? &max_findings : &max_value) /= 2;
    }
    json_decref(chips);
    json_decref(view);
}
