/* Arranges a history for assets/index.html and assets/index.md. */
#include "base/file.h"
#include "harness/report/escape.h"
#include "harness/report/history.h"
#include "harness/report/record.h"
#include "harness/report/report.h"
#include "harness/report/template.h"
#include "harness/report/view.h"
#include "harness/result/result.h"
#include "harness/result/verdict.h"

#include <string.h>

enum { MAX_MARKS = 30, MAX_TURNS = 8, MAX_MARKDOWN_ROWS = 200, MAX_VALUE_BYTES = 600 };

/* "2026-03-01T02:00:07Z" reads "2026-03-01 02:00". */
static json_t *time_view(const json_t *entry)
{
    const char *time = dc_json_string(entry, "started");
    bool is_usual = strlen(time) == 20 && time[10] == 'T';
    return dc_view_text(is_usual ? dc_format("%.10s %.5s", time, time + 11) : dc_strdup(time));
}

static json_t *entry_view(const json_t *entry)
{
    return json_pack(
        "{so ss ss ss}", "time", time_view(entry), "grade", dc_words_grade(dc_record_status(entry)),
        "verdict", dc_json_string(entry, "verdict"), "headline", dc_json_string(entry, "headline"));
}

/* An entry, with what changed since an earlier one, which may be NULL. */
static json_t *step_view(const json_t *before, const json_t *entry)
{
    json_t *view = entry_view(entry), *changes = json_array();
    dc_lines lines = { 0 };
    if (before)
        dc_list_changes(changes, "", dc_json_at(before, "environment"),
                        dc_json_at(entry, "environment"));
    dc_words_changes(&lines, "changed", changes);
    if (before && !lines.n) DC_SAY(&lines, "changed", "nothing in the environment");
    dc_json_extend(view, json_pack("{so so*}", "changes", dc_view_lines(lines), "before",
                                   before ? entry_view(before) : NULL));
    json_decref(changes);
    return view;
}

/* By its digest, its name, or what its server says of it. An entry that lacks those tells nothing.
 */
static bool has_other_model(const json_t *before, const json_t *entry)
{
    const char *key;
    const json_t *value;
    json_object_foreach (dc_json_at(entry, "environment"), key, value) {
        const json_t *old = json_object_get(dc_json_at(before, "environment"), key);
        if ((dc_starts_with(key, "model") || dc_starts_with(key, "served.")) && old &&
            !json_equal(old, value))
            return true;
    }
    return false;
}

/* The entries whose status or model is not that of the one before, latest first. */
static void add_turns(json_t *view, const json_t *entries)
{
    json_t *turns = json_array();
    size_t n_turns = 0;
    for (size_t i = json_array_size(entries) - 1; i > 0; i--) {
        const json_t *before = json_array_get(entries, i - 1), *entry = json_array_get(entries, i);
        bool is_new_model = has_other_model(before, entry);
        if (is_new_model && !dc_json_at(view, "new_model"))
            json_object_set_new(view, "new_model", step_view(before, entry));
        if ((is_new_model || dc_record_status(before) != dc_record_status(entry)) &&
            n_turns++ < MAX_TURNS)
            json_array_append_new(turns, step_view(before, entry));
    }
    dc_json_extend(view, json_pack("{sb so so*}", "has_turns", n_turns > 0, "turns", turns,
                                   "more_turns", dc_view_cut(n_turns, MAX_TURNS)));
}

static json_t *link_view(const char *scenario, const char *folder)
{
    char *name = dc_record_folder(scenario), *path = dc_format("%s/%s/report.html", folder, name);
    json_t *url = dc_path_exists(path) ? dc_view_text(dc_escape_url(name)) : NULL;
    free(path);
    free(name);
    return url;
}

static json_t *scenario_view(const char *name, const json_t *entries, const char *folder)
{
    size_t n = json_array_size(entries);
    json_t *view = entry_view(json_array_get(entries, n - 1)), *marks = json_array();
    for (size_t i = n - DC_MIN(n, MAX_MARKS); i < n; i++)
        json_array_append_new(marks, entry_view(json_array_get(entries, i)));
    dc_onset onset = dc_history_onset(entries);
    dc_json_extend(view,
                   json_pack("{ss so* so so* so*}", "name", name, "url",
                             folder ? link_view(name, folder) : NULL, "marks", marks, "more_marks",
                             dc_view_cut(n, MAX_MARKS), "onset",
                             onset.first < 0 ? NULL
                                             : step_view(json_array_get(entries, onset.before),
                                                         json_array_get(entries, onset.first))));
    add_turns(view, entries);
    return view;
}

static json_t *index_view(const json_t *history, const char *folder)
{
    static const int order[] = { DC_EXIT_ERROR, DC_EXIT_FAILED, DC_EXIT_PASSED };
    json_t *scenarios = json_array();
    dc_text tally = { 0 };
    for (int i = 0; i < DC_COUNT(order); i++) {
        size_t start = json_array_size(scenarios);
        const char *name;
        const json_t *entries;
        json_object_foreach (dc_json_at(history, "scenarios"), name, entries)
            if (dc_record_status(json_array_get(entries, json_array_size(entries) - 1)) == order[i])
                json_array_append_new(scenarios, scenario_view(name, entries, folder));
        size_t n = json_array_size(scenarios) - start;
        if (n)
            dc_text_printf(&tally, "%s%zu %s", tally.size ? ", " : "", n,
                           order[i] == DC_EXIT_ERROR ? "could not be checked"
                                                     : dc_words_grade(order[i]));
    }
    return json_pack("{so si ss ss so}", "scenarios", scenarios, "n_scenarios",
                     (int)json_array_size(scenarios), "plural",
                     dc_plural((long long)json_array_size(scenarios)), "grade",
                     dc_json_string(json_array_get(scenarios, 0), "grade"), "tally",
                     dc_view_text(dc_text_take(&tally)));
}

void dc_report_index_html(dc_text *out, const json_t *history, const char *folder, const char *own)
{
    json_t *view = index_view(history, folder), *scenario;
    size_t i;
    json_array_foreach (dc_json_at(view, "scenarios"), i, scenario)
        if (dc_streq(dc_json_string(scenario, "name"), own))
            json_object_set_new(scenario, "url", json_string("."));
    dc_template_fill(out, dc_asset("index.html"), view, dc_escape_markup, MAX_VALUE_BYTES);
    json_decref(view);
}

void dc_report_index_markdown(dc_text *out, const json_t *history)
{
    json_t *view = index_view(history, NULL), *rows = dc_json_at(view, "scenarios");
    size_t n = json_array_size(rows), n_kept = n; /* only passes are cut, and those come last */
    while (n_kept > MAX_MARKDOWN_ROWS &&
           dc_streq(dc_json_string(json_array_get(rows, n_kept - 1), "grade"), "passed"))
        json_array_remove(rows, --n_kept);
    json_object_set_new(view, "more_passes", dc_view_cut(n, n_kept));
    dc_template_fill(out, dc_asset("index.md"), view, dc_escape_markdown, MAX_VALUE_BYTES);
    json_decref(view);
}
