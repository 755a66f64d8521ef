/* A number for each layer, as a bar chart whose coordinates are percentages. */
#include "harness/report/view.h"

#include <math.h>

enum { MAX_BARS = 256 };

/* The layer with the largest value in [first, end). One that is not finite beats all. */
static size_t peak_of(const json_t *by_layer, size_t first, size_t end)
{
    size_t peak = first;
    for (size_t i = first; i < end; i++) {
        double value = dc_json_to_double(json_array_get(by_layer, i));
        if (!isfinite(value)) return i;
        if (value > dc_json_to_double(json_array_get(by_layer, peak))) peak = i;
    }
    return peak;
}

json_t *dc_view_bars(const json_t *by_layer, const char *title)
{
    size_t n = json_array_size(by_layer), n_bars = DC_MIN(n, MAX_BARS);
    double top = 0;
    for (size_t i = 0; i < n; i++) {
        double value = dc_json_to_double(json_array_get(by_layer, i));
        if (isfinite(value)) top = fmax(top, value);
    }
    if (top == 0) return NULL;
    json_t *bars = json_array();
    for (size_t i = 0; i < n_bars; i++) {
        size_t layer = peak_of(by_layer, i * n / n_bars, (i + 1) * n / n_bars);
        double value = dc_json_to_double(json_array_get(by_layer, layer)),
               height = isfinite(value) ? fmax(value, 0) / top * 100 : 100,
               step = 100.0 / (double)n_bars;
        json_array_append_new(bars, json_pack("{sI so sb so so so so}", "layer", (json_int_t)layer,
                                              "value", json_sprintf("%.5g", value), "is_finite",
                                              isfinite(value) != 0, "x",
                                              json_sprintf("%.2f", step * ((double)i + 0.1)),
                                              "width", json_sprintf("%.2f", step * 0.8), "y",
                                              json_sprintf("%.1f", 100 - height), "height",
                                              json_sprintf("%.1f", height)));
    }
    return json_pack("{ss so sI sb so}", "caption", title, "top", json_sprintf("%.5g", top), "last",
                     (json_int_t)n - 1, "is_binned", n > n_bars, "bars", bars);
}
