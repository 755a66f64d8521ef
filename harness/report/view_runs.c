/* The runs of a result: as a matrix, and as what they covered. */
#include "harness/report/view.h"
#include "harness/result/output.h"

enum { MAX_ROWS = 200, MAX_COLUMNS = 16, MAX_PASSES = 6, MAX_AXES = 24, MAX_VALUES = 12 };

typedef struct {
    const char *finest;
    size_t n_columns;
    json_t *chips;
} matrix;

static json_t *chip_of_run(const matrix *m, const json_t *run, const char *what)
{
    char hash[9];
    dc_words_run_hash(hash, run, what);
    return dc_view_chip(m->chips, what, hash);
}

/* A request whose repeats disagree has several hashes. */
static json_t *cell_view(const matrix *m, const json_t *run, size_t prompt)
{
    const json_t *request = json_array_get(dc_json_at(run, "requests"), prompt),
                 *repeats = dc_json_at(request, "repeats");
    size_t n = json_array_size(repeats);
    char *column = dc_format("%zu", prompt);
    json_t *chips = json_array();
    for (size_t i = 0; i < DC_MIN(DC_MAX(n, 1), MAX_PASSES); i++)
        json_array_append_new(
            chips, dc_view_chip(m->chips, column,
                                dc_request_hash(n ? json_array_get(repeats, i) : request)));
    free(column);
    return json_pack("{so so*}", "chips", chips, "more_chips", dc_view_cut(n, MAX_PASSES));
}

static json_t *row_view(const matrix *m, const json_t *run)
{
    json_t *finest = chip_of_run(m, run, m->finest), *tokens = chip_of_run(m, run, "tokens"),
           *cells = json_array();
    for (size_t i = 0; i < m->n_columns; i++)
        json_array_append_new(cells, cell_view(m, run, i));
    return json_pack("{ss ss so* so* so so}", "id", dc_json_string(run, "id"), "status",
                     dc_json_string(run, "status"), "finest_group", finest, "token_group", tokens,
                     "cells", cells, "evidence", dc_view_text(dc_words_evidence(run)));
}

static bool is_dull(const json_t *run)
{
    const char *status = dc_json_string(run, "status");
    return dc_streq(status, "identical") || dc_streq(status, "skipped");
}

/* Where not all fit, the runs that have something to say get their rows first. */
static json_t *rows_view(const matrix *m, const json_t *runs)
{
    size_t i, n_spare = MAX_ROWS;
    const json_t *run;
    json_array_foreach (runs, i, run)
        n_spare -= n_spare && !is_dull(run);
    json_t *rows = json_array();
    json_array_foreach (runs, i, run) {
        if (json_array_size(rows) == MAX_ROWS || (is_dull(run) && !n_spare)) continue;
        n_spare -= is_dull(run);
        json_array_append_new(rows, row_view(m, run));
    }
    return rows;
}

json_t *dc_view_runs(const json_t *result, json_t *chips)
{
    const json_t *runs = dc_json_at(result, "runs");
    if (!json_array_size(runs)) return NULL;
    size_t n_prompts = json_array_size(dc_json_at(result, "prompts"));
    bool has_detail = n_prompts > 1 || dc_json_long(result, "repeats") > 1;
    matrix m = { dc_words_finest(result), has_detail ? DC_MIN(n_prompts, MAX_COLUMNS) : 0, chips };
    json_t *columns = json_array();
    for (size_t i = 0; i < m.n_columns; i++)
        json_array_append_new(columns, json_integer((json_int_t)i));
    for (size_t i = 0; i < DC_MIN(json_array_size(runs), MAX_ROWS); i++) /* A, B, C go down */
        json_decref(chip_of_run(&m, json_array_get(runs, i), m.finest));
    json_t *rows = rows_view(&m, runs);
    bool has_finest = false;
    for (size_t i = 0; i < json_array_size(rows); i++)
        has_finest |= dc_json_at(json_array_get(rows, i), "finest_group") != NULL;
    return json_pack("{ss* so so sb sb so* so*}", "finest", has_finest ? m.finest : NULL, "rows",
                     rows, "columns", columns, "has_columns", m.n_columns > 0, "is_wide",
                     m.n_columns > MAX_COLUMNS / 2, "more_rows",
                     dc_view_cut(json_array_size(runs), MAX_ROWS), "more_columns",
                     dc_view_cut(n_prompts, MAX_COLUMNS));
}

/* The values that the finished runs had on an axis, or their number if it is not a setting. */
static void say_axis(dc_lines *lines, const json_t *runs, const char *axis, long long n_runs)
{
    json_t *seen = json_object();
    dc_text text = { 0 };
    size_t i;
    const json_t *run;
    json_array_foreach (runs, i, run) {
        const json_t *value = dc_json_at(dc_json_at(run, "settings"), axis);
        if (!value || json_is_object(value) || !dc_json_at(run, "observed")) continue;
        char *shown = dc_words_value(value);
        if (!json_object_get(seen, shown) && json_object_size(seen) < MAX_VALUES)
            dc_text_printf(&text, "%s%s", text.size ? ", " : "", shown);
        json_object_set_new(seen, shown, json_true());
        free(shown);
    }
    size_t n = json_object_size(seen);
    if (n > MAX_VALUES) dc_text_printf(&text, " and %zu more", n - MAX_VALUES);
    if (n > 1)
        DC_SAY(lines, axis, "%s", text.bytes);
    else
        DC_SAY(lines, axis, "varied in %lld run%s", n_runs, dc_plural(n_runs));
    free(text.bytes);
    json_decref(seen);
}

static void add_total(json_t *totals, long long n, const char *noun)
{
    if (n > 0)
        json_array_append_new(totals, json_pack("{sI so}", "count", (json_int_t)n, "noun",
                                                json_sprintf("%s%s", noun, dc_plural(n))));
}

json_t *dc_view_coverage(const json_t *result)
{
    long long n_runs = dc_words_count_finished(result);
    if (!n_runs) return NULL;
    const json_t *runs = dc_json_at(result, "runs"), *run, *request;
    json_t *axes = json_object(), *totals = json_array(), *count;
    long long n_tokens = 0, n_repeats = dc_json_long(result, "repeats");
    size_t i, j;
    json_array_foreach (runs, i, run) {
        if (!dc_json_at(run, "observed")) continue;
        json_array_foreach (dc_json_at(run, "requests"), j, request) {
            dc_output output = dc_output_read(request);
            n_tokens += DC_MAX(dc_output_length(&output), 0);
            dc_output_release(&output);
        }
        const char *axis = dc_json_string(run, "axis");
        count = json_object_get(axes, axis);
        bool is_varied = *axis && !dc_words_is_diff(axis);
        if (is_varied && (count || json_object_size(axes) < MAX_AXES))
            json_object_set_new(axes, axis, json_integer(json_integer_value(count) + 1));
    }
    add_total(totals, n_runs, "run");
    add_total(totals, dc_json_long(result, "comparisons"), "comparison");
    add_total(totals, (long long)json_array_size(dc_json_at(result, "prompts")), "prompt");
    add_total(totals, n_tokens, "output token");

    dc_lines lines = { 0 };
    const char *axis;
    json_object_foreach (axes, axis, count)
        say_axis(&lines, runs, axis, json_integer_value(count));
    if (n_repeats > 1) DC_SAY(&lines, "repeats", "%lld passes in each run", n_repeats);
    json_decref(axes);
    return json_pack("{so so}", "totals", totals, "axes", dc_view_lines(lines));
}
