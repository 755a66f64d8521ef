/* Arranges a result for assets/report.html. */
#include "base/embed.h"
#include "harness/report/report.h"
#include "harness/report/template.h"
#include "harness/report/words.h"

DC_EMBED(dc_report_page, "harness/report/assets/report.html");

enum { MAX_FINDINGS = 50, MAX_PROMPTS = 20, MAX_PROMPT_BYTES = 2000 };

static json_t *taken(char *text)
{
    json_t *json = dc_json_from_string(text);
    free(text);
    return json;
}

static json_t *lines_view(dc_lines lines)
{
    json_t *view = json_array();
    for (int i = 0; i < lines.n; i++)
        json_array_append_new(
            view, json_pack("{ss ss}", "label", lines.at[i].label, "text", lines.at[i].text));
    dc_lines_release(&lines);
    return view;
}

/* Marks the hex digits from the first one that differs. */
static json_t *elements_view(const json_t *elements)
{
    json_t *rows = json_array();
    size_t i;
    const json_t *element;
    json_array_foreach (dc_json_at(elements, "first"), i, element) {
        const char *bits[2];
        for (int side = 0; side < 2; side++)
            bits[side] = json_string_value(json_array_get(dc_json_at(element, "bits"), side));
        size_t same = 0;
        while (bits[0][same] && bits[0][same] == bits[1][same])
            same++;
        json_t *cells = json_array();
        for (int side = 0; side < 2; side++)
            json_array_append_new(cells,
                                  json_pack("{sO ss% ss}", "value",
                                            json_array_get(dc_json_at(element, "values"), side),
                                            "same", bits[side], same, "other", bits[side] + same));
        json_array_append_new(rows, json_pack("{sO sO so}", "index", dc_json_at(element, "index"),
                                              "ulps", dc_json_at(element, "ulps"), "cells", cells));
    }
    return json_pack("{si si so}", "listed", (int)json_array_size(rows), "differing",
                     dc_json_int(elements, "differing"), "rows", rows);
}

static json_t *spread_view(const json_t *spread)
{
    json_t *bars = json_array();
    int n_positions = DC_MAX(dc_json_int(spread, "positions"), 1);
    size_t layer;
    const json_t *count;
    json_array_foreach (dc_json_at(spread, "differing_by_layer"), layer, count)
        json_array_append_new(
            bars, json_pack("{si sO sI}", "layer", (int)layer, "count", count, "percent",
                            DC_CEIL_DIV(100 * json_integer_value(count), n_positions)));
    return json_pack("{si si so}", "positions", n_positions, "last", (int)json_array_size(bars) - 1,
                     "bars", bars);
}

static json_t *finding_view(const json_t *finding, bool is_first)
{
    json_t *sides = json_array();
    for (int side = 0; side < 2; side++)
        json_array_append_new(sides, json_pack("{so sO?}", "name",
                                               taken(dc_words_side(finding, side)), "output",
                                               json_array_get(dc_json_at(finding, "texts"), side)));
    const json_t *elements = dc_json_at(finding, "elements");
    return json_pack("{so sb so so sb so* so*}", "title", taken(dc_words_finding_title(finding)),
                     "open", is_first, "lines", lines_view(dc_words_finding(finding)), "sides",
                     sides, "has_texts", dc_json_at(finding, "texts") != NULL, "elements",
                     elements ? elements_view(elements) : NULL, "spread",
                     dc_json_at(finding, "spread") ? spread_view(dc_json_at(finding, "spread"))
                                                   : NULL);
}

/* Runs with equal logits get the same letter, and the same colour while colours last. */
static json_t *runs_view(const json_t *runs, const char *finest)
{
    json_t *view = json_array(), *groups = json_object();
    size_t i;
    const json_t *run;
    json_array_foreach (runs, i, run) {
        char logits[9], tokens[9];
        dc_words_run_hash(logits, run, finest);
        dc_words_run_hash(tokens, run, "tokens");
        if (dc_json_at(run, "observed") && !json_object_get(groups, logits))
            json_object_set_new(groups, logits, json_integer((json_int_t)json_object_size(groups)));
        int n = dc_json_int(groups, logits);
        json_t *group =
            !dc_json_at(groups, logits)
                ? NULL
                : json_pack("{si so}", "hue", (210 + 137 * n) % 360, "letter",
                            n < 26 ? json_sprintf("%c", 'A' + n) : json_sprintf("%d", n + 1));
        json_array_append_new(
            view, json_pack("{ss ss so* ss ss so}", "id", dc_json_string(run, "id"), "status",
                            dc_json_string(run, "status"), "group", group, "logits", logits,
                            "tokens", tokens, "evidence", taken(dc_words_evidence(run))));
    }
    json_decref(groups);
    return view;
}

static json_t *prompts_view(const json_t *result)
{
    const json_t *prompts = dc_json_at(result, "prompts");
    const json_t *outputs = dc_json_at(json_array_get(dc_json_at(result, "runs"), 0), "requests");
    json_t *view = json_array();
    for (size_t i = 0; i < DC_MIN(json_array_size(prompts), MAX_PROMPTS); i++) {
        const json_t *prompt = json_array_get(prompts, i), *output = json_array_get(outputs, i),
                     *text = dc_json_at(prompt, "text");
        size_t size = json_string_length(text),
               cut = size > MAX_PROMPT_BYTES ? size - MAX_PROMPT_BYTES : 0;
        json_array_append_new(
            view, json_pack("{si si sb so sO?}", "index", (int)i, "length",
                            dc_json_int(prompt, "tokens"), "is_cut", cut > 0, "input",
                            dc_json_from_bytes(dc_json_string(prompt, "text") + cut, size - cut),
                            "output", dc_json_at(output, text ? "text" : "output_ids")));
    }
    return view;
}

static void add_facts(json_t *view, const char *prefix, json_t *object)
{
    const char *key;
    json_t *value;
    json_object_foreach (object, key, value) {
        char *name = dc_format("%s%s%s", prefix, key, json_is_object(value) ? "." : "");
        if (json_is_object(value))
            add_facts(view, name, value);
        else if (!json_is_null(value))
            json_array_append_new(
                view, json_pack("{ss so}", "label", name, "text", taken(dc_words_value(value))));
        free(name);
    }
}

static json_t *count_beyond(const json_t *array, size_t limit)
{
    size_t n = json_array_size(array);
    return n > limit ? json_integer((json_int_t)(n - limit)) : json_null();
}

void dc_report_html(dc_text *out, const json_t *result)
{
    const json_t *all = dc_json_at(result, "findings");
    json_t *findings = json_array(), *facts = json_array(), *settings = json_array();
    for (size_t i = 0; i < DC_MIN(json_array_size(all), MAX_FINDINGS); i++)
        json_array_append_new(findings, finding_view(json_array_get(all, i), i == 0));
    add_facts(facts, "model.", dc_json_at(result, "model"));
    add_facts(facts, "", dc_json_at(result, "environment"));
    add_facts(settings, "", dc_json_at(json_array_get(dc_json_at(result, "runs"), 0), "settings"));
    json_t *view =
        json_pack("{sO so so so so so so so so so so}", "result", result, "headline",
                  taken(dc_words_headline(result)), "subject", taken(dc_words_subject(result)),
                  "outcome", lines_view(dc_words_outcome(result)), "findings", findings,
                  "more_findings", count_beyond(all, MAX_FINDINGS), "runs",
                  runs_view(dc_json_at(result, "runs"), dc_words_finest(result)), "prompts",
                  prompts_view(result), "more_prompts",
                  count_beyond(dc_json_at(result, "prompts"), MAX_PROMPTS), "facts", facts,
                  "settings", settings);
    dc_template_fill(out, dc_report_page, view);
    json_decref(view);
}
