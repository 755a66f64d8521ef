/* A gap between two sets of logprobs, for assets/gap.html. Coordinates are percentages. */
#include "harness/report/gap_words.h"
#include "harness/report/view.h"

#include <math.h>

enum { MAX_CELLS = 64, MAX_BARS = 256, MAX_WORST = 10, MAX_IDS = 32, N_SHADES = 6 };

static double item_of(const json_t *list, size_t i)
{
    double value = json_number_value(json_array_get(list, i));
    return fmin(fmax(value, 0), 1e30);
}

static double largest_of(const json_t *list, size_t n)
{
    double top = 0;
    for (size_t i = 0; i < n; i++)
        top = fmax(top, item_of(list, i));
    return top;
}

static json_t *box(double x, double y, double width, double height, json_t *title)
{
    return json_pack("{so so so so so}", "x", json_sprintf("%.2f", 100 * x), "y",
                     json_sprintf("%.2f", 100 * (1 - y - height)), "width",
                     json_sprintf("%.2f", 100 * width), "height",
                     json_sprintf("%.2f", 100 * height), "title", title);
}

static json_t *scatter_view(const json_t *rows)
{
    size_t n = DC_MIN(json_array_size(rows), MAX_CELLS);
    double top = 1, step = 1 / (double)DC_MAX(n, 1);
    for (size_t y = 0; y < n; y++)
        top = fmax(top, largest_of(json_array_get(rows, y), n));
    json_t *cells = json_array();
    for (size_t i = 0; i < n * n; i++) {
        size_t row = i / n, column = i % n;
        double count = item_of(json_array_get(rows, row), column), x = (double)column * step,
               y = (double)row * step;
        if (count < 1) continue;
        json_t *cell = box(x, y, step, step, json_sprintf("%.2f and %.2f: %.0f", x, y, count));
        json_object_set_new(
            cell, "shade",
            json_integer(3 + (int)((N_SHADES - 3) * log(count) / log(top + 1) + 0.5)));
        json_array_append_new(cells, cell);
    }
    return cells;
}

static json_t *positions_view(const json_t *by_position, const char *key, const char *caption)
{
    const json_t *values = dc_json_at(by_position, key);
    size_t n = DC_MIN(json_array_size(values), MAX_BARS);
    double top = largest_of(values, n), width = fmax(dc_json_int(by_position, "width"), 1);
    if (top == 0) return NULL;
    json_t *bars = json_array();
    for (size_t i = 0; i < n; i++)
        json_array_append_new(
            bars,
            box(((double)i + 0.1) / (double)n, 0, 0.8 / (double)n, item_of(values, i) / top,
                json_sprintf("from token %.0f: %.3g, of %.0f tokens", (double)i * width,
                             item_of(values, i), item_of(dc_json_at(by_position, "tokens"), i))));
    return json_pack("{ss so so s[{si ss} {si so}]}", "caption", caption, "top",
                     json_sprintf("%.2g", top), "bars", bars, "ticks", "x", 0, "label", "0", "x",
                     100, "label", json_sprintf("%.0f", (double)n * width));
}

/* Bins go outward from the middle one, four to a decade, starting at 1e-6. */
static json_t *histogram_view(const json_t *counts)
{
    static const struct {
        int steps;
        const char *label;
    } ticks[] = { { -25, "−1" }, { -13, "−0.001" }, { 0, "0" }, { 13, "0.001" }, { 25, "1" } };
    int n = (int)DC_MIN(json_array_size(counts), MAX_BARS), middle = n / 2;
    double top = largest_of(counts, n);
    if (top == 0) return NULL;
    json_t *bars = json_array(), *marks = json_array();
    for (int i = 0; i < n; i++) {
        double from =
            i == middle ? 0 : copysign(pow(10, (abs(i - middle) - 1) / 4.0 - 6), i - middle);
        json_array_append_new(
            bars, box((i + 0.1) / n, 0, 0.8 / n, log1p(item_of(counts, i)) / log1p(top),
                      json_sprintf("from %.2g outward: %.0f", from, item_of(counts, i))));
    }
    for (int i = 0; i < DC_COUNT(ticks); i++) {
        double edge =
            middle + 0.5 + ticks[i].steps - (ticks[i].steps ? copysign(0.5, ticks[i].steps) : 0);
        json_array_append_new(marks, json_pack("{so ss}", "x", json_sprintf("%.2f", 100 * edge / n),
                                               "label", ticks[i].label));
    }
    return json_pack("{ss so so so}", "caption", "Tokens by their gap; both scales are logarithmic",
                     "top", json_sprintf("%.0f", top), "bars", bars, "ticks", marks);
}

/* What comes before the token, the token, or what follows: as text, or else as ids. */
static json_t *part_view(const json_t *token, int part)
{
    json_t *text = json_array_get(dc_json_at(token, "texts"), part);
    if (json_is_string(text)) return json_incref(text);
    const json_t *ids = json_array_get(dc_json_at(token, "ids"), part);
    dc_text list = { 0 };
    for (size_t i = 0; i < DC_MIN(json_array_size(ids), MAX_IDS); i++)
        dc_text_printf(&list,
                       part == 0   ? "%lld "
                       : part == 1 ? "%lld"
                                   : " %lld",
                       json_integer_value(json_array_get(ids, i)));
    return dc_view_text(dc_text_take(&list));
}

static json_t *worst_view(const json_t *gap)
{
    const json_t *all = dc_json_at(gap, "worst");
    json_t *view = json_array();
    for (size_t i = 0; i < DC_MIN(json_array_size(all), MAX_WORST); i++) {
        const json_t *token = json_array_get(all, i), *logprobs = dc_json_at(token, "logprobs");
        double r = dc_json_to_double(json_array_get(logprobs, 0)),
               t = dc_json_to_double(json_array_get(logprobs, 1));
        json_array_append_new(view,
                              json_pack("{so so so so so}", "place",
                                        dc_view_text(dc_words_gap_place(gap, token)), "values",
                                        json_sprintf("%+.3g, from %.4g to %.4g", t - r, r, t),
                                        "before", part_view(token, 0), "own", part_view(token, 1),
                                        "after", part_view(token, 2)));
    }
    return view;
}

json_t *dc_view_gap(const json_t *result)
{
    const json_t *gap = dc_json_at(result, "mismatch"),
                 *by_position = dc_json_at(gap, "charts.by_position"),
                 *first = json_array_get(dc_json_at(gap, "worst"), 0);
    if (!gap) return NULL;
    json_t *charts = json_array();
    json_array_append_new(charts,
                          positions_view(by_position, "mean_abs", "The mean gap, by output token"));
    json_array_append_new(
        charts, positions_view(by_position, "max_abs", "The largest gap, by output token"));
    json_array_append_new(charts, histogram_view(dc_json_at(gap, "charts.histogram")));
    return json_pack("{sb so ss ss so so so sb}", "differs", dc_json_long(gap, "differing") > 0,
                     "lines", dc_view_lines(dc_words_outcome(result, DC_OUTCOME_GAP)), "across",
                     dc_words_gap_side(gap, 0), "up", dc_words_gap_side(gap, 1), "cells",
                     scatter_view(dc_json_at(gap, "charts.scatter")), "charts", charts, "worst",
                     worst_view(gap), "has_text", json_array_size(dc_json_at(first, "texts")) > 0);
}
