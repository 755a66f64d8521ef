/* The error by layer and position, as a grid of bounded size. Where several layers or positions
 * share a cell it shows their largest error, so no spike is lost. */
#include "harness/report/view.h"

#include <math.h>

enum { MAX_ROWS = 96, MAX_COLUMNS = 132, MAX_TICKS = 5 };

/* Shades from 1 up are equal steps in the logarithm of the error. */
enum { EQUAL = 0, N_SHADES = 6, NOT_FINITE };

/* `n` things in `n_bins` bins, in order. */
typedef struct {
    size_t n, n_bins;
} axis;

typedef struct {
    axis layers, positions;
    double *errors;     /* [layers.n_bins, positions.n_bins] */
    double least, most; /* of the finite errors above 0 */
} grid;

static size_t bin_of(axis a, size_t i)
{
    return i * a.n_bins / a.n;
}

static size_t first_in(axis a, size_t bin)
{
    return DC_CEIL_DIV(bin * a.n, a.n_bins);
}

static json_t *percent_at(axis a, size_t bin)
{
    return json_sprintf("%.2f", 100 * ((double)bin + 0.5) / (double)a.n_bins);
}

/* Returns whether there is any error. */
static bool gather(grid *g, const json_t *cells)
{
    bool has_error = false;
    for (size_t layer = 0; layer < g->layers.n; layer++) {
        const json_t *from = json_array_get(cells, layer);
        double *row = g->errors + bin_of(g->layers, layer) * g->positions.n_bins;
        for (size_t i = 0; i < DC_MIN(json_array_size(from), g->positions.n); i++) {
            double error = dc_json_to_double(json_array_get(from, i)),
                   *cell = &row[bin_of(g->positions, i)];
            *cell = isnan(error) ? INFINITY : fmax(*cell, error);
            has_error |= *cell > 0;
        }
    }
    for (size_t i = 0; i < g->layers.n_bins * g->positions.n_bins; i++) {
        if (g->errors[i] == 0 || isinf(g->errors[i])) continue;
        g->least = g->least ? fmin(g->least, g->errors[i]) : g->errors[i];
        g->most = fmax(g->most, g->errors[i]);
    }
    return has_error;
}

static int shade_of(const grid *g, double error)
{
    if (error == 0) return EQUAL;
    if (isinf(error)) return NOT_FINITE;
    double share = (log(error) - log(g->least)) / (log(g->most) - log(g->least));
    return share < 1 ? 1 + (int)(share * N_SHADES) : N_SHADES;
}

/* One SVG path for each shade, in which neighbours in a row share a rectangle. */
static json_t *shades_view(const grid *g)
{
    dc_text paths[NOT_FINITE + 1] = { 0 };
    size_t width = g->positions.n_bins;
    for (size_t y = 0; y < g->layers.n_bins; y++) {
        const double *row = g->errors + y * width;
        for (size_t x = 0, n; x < width; x += n) {
            int shade = shade_of(g, row[x]);
            for (n = 1; x + n < width && shade_of(g, row[x + n]) == shade;)
                n++;
            dc_text_printf(&paths[shade], "M%zu %zuh%zuv1H%zuz", x, y, n, x);
        }
    }
    json_t *shades = json_array();
    for (int shade = 0; shade <= NOT_FINITE; shade++)
        if (paths[shade].size)
            json_array_append_new(shades, json_pack("{si so}", "shade", shade, "path",
                                                    dc_view_pieces(dc_text_take(&paths[shade]))));
    return shades;
}

/* `names` has a number for each thing on the axis, or is NULL for their indices. */
static long long name_of(const json_t *names, size_t i)
{
    return names ? json_integer_value(json_array_get(names, i)) : (long long)i;
}

static json_t *ticks_view(axis a, const json_t *names)
{
    json_t *ticks = json_array();
    size_t n = DC_MIN(a.n_bins, MAX_TICKS);
    for (size_t i = 0; i < n; i++) {
        size_t bin = i * (a.n_bins - 1) / DC_MAX(n - 1, 1);
        json_array_append_new(ticks, json_pack("{so sI}", "at", percent_at(a, bin), "name",
                                               (json_int_t)name_of(names, first_in(a, bin))));
    }
    return ticks;
}

/* For the script's read-out: what each bin stands for, such as "4" or "4–7". */
static json_t *bins_view(axis a, const json_t *names)
{
    dc_text text = { 0 };
    for (size_t bin = 0; bin < a.n_bins; bin++) {
        size_t first = first_in(a, bin), last = first_in(a, bin + 1) - 1;
        dc_text_printf(&text, "%s%lld", bin ? " " : "", name_of(names, first));
        if (last > first) dc_text_printf(&text, "–%lld", name_of(names, last));
    }
    return dc_view_pieces(dc_text_take(&text));
}

static json_t *errors_view(const grid *g)
{
    dc_text text = { 0 };
    for (size_t i = 0; i < g->layers.n_bins * g->positions.n_bins; i++)
        dc_text_printf(&text, "%s%.2g", i ? " " : "", g->errors[i]);
    return dc_view_pieces(dc_text_take(&text));
}

/* Long outputs are sampled, so the mark goes to the nearest position that was kept. */
static json_t *origin_view(const grid *g, const json_t *f, const json_t *positions)
{
    double layer = dc_json_to_double(dc_json_at(f, "layer")),
           position = dc_json_number(f, "position");
    if (dc_streq(dc_json_string(f, "tensor"), "embed")) layer = 0;
    if (!(layer >= 0 && layer < (double)g->layers.n)) return NULL;
    size_t nearest = 0;
    for (size_t i = 1; i < g->positions.n; i++)
        if (fabs((double)name_of(positions, i) - position) <
            fabs((double)name_of(positions, nearest) - position))
            nearest = i;
    size_t column = bin_of(g->positions, nearest), row = bin_of(g->layers, (size_t)layer);
    return json_pack("{so so si si si si}", "x", percent_at(g->positions, column), "y",
                     percent_at(g->layers, row), "column", (int)column, "row", (int)row, "layer",
                     (int)layer, "position", dc_json_int(f, "position"));
}

static json_t *grid_view(const grid *g, const json_t *f, const json_t *positions)
{
    json_t *view =
        json_pack("{si si si so so so so so so so*}", "n_rows", (int)g->layers.n_bins, "n_columns",
                  (int)g->positions.n_bins, "height", (int)DC_MIN(64 + 16 * g->layers.n_bins, 320),
                  "shades", shades_view(g), "layer_ticks", ticks_view(g->layers, NULL),
                  "position_ticks", ticks_view(g->positions, positions), "layer_bins",
                  bins_view(g->layers, NULL), "position_bins", bins_view(g->positions, positions),
                  "cell_errors", errors_view(g), "origin", origin_view(g, f, positions));
    bool has_non_finite = false;
    for (size_t i = 0; i < g->layers.n_bins * g->positions.n_bins; i++)
        has_non_finite |= isinf(g->errors[i]) != 0;
    dc_json_extend(view,
                   json_pack("{so so sb sb}", "least", json_sprintf("%.2g", g->least), "most",
                             json_sprintf("%.2g", g->most), "has_non_finite", has_non_finite,
                             "is_binned", g->layers.n > MAX_ROWS || g->positions.n > MAX_COLUMNS));
    return view;
}

json_t *dc_view_heat_map(const json_t *f)
{
    const json_t *cells = dc_json_at(f, "growth.cells"),
                 *positions = dc_json_at(f, "growth.positions");
    size_t n_layers = json_array_size(cells), n_positions = json_array_size(positions);
    if (!n_layers || !n_positions) return NULL;
    grid g = { { n_layers, DC_MIN(n_layers, MAX_ROWS) },
               { n_positions, DC_MIN(n_positions, MAX_COLUMNS) } };
    g.errors = dc_alloc(g.layers.n_bins * g.positions.n_bins, sizeof *g.errors);
    json_t *view = gather(&g, cells) ? grid_view(&g, f, positions) : NULL;
    free(g.errors);
    return view;
}
