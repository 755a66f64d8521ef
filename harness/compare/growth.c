#include "harness/compare/growth.h"

#include <math.h>

dc_gap dc_gap_of(const float *a, const float *b, int width)
{
    dc_gap gap = { 0, 0 };
    for (int i = 0; i < width; i++) {
        if (dc_are_masked(a[i], b[i])) continue;
        double difference = (double)a[i] - b[i];
        gap.difference += difference * difference;
        gap.size += (double)a[i] * a[i];
    }
    return gap;
}

double dc_gap_relative(dc_gap gap)
{
    return gap.difference == 0 ? 0 : sqrt(gap.difference / gap.size);
}

dc_growth dc_growth_new(int n_positions, int n_layers)
{
    return (dc_growth){ n_positions, n_layers, dc_alloc(n_positions, sizeof(dc_gap *)) };
}

void dc_growth_add(dc_growth *g, int position, int layer, dc_gap gap)
{
    if (!g->cells[position]) g->cells[position] = dc_alloc(g->n_layers, sizeof gap);
    g->cells[position][layer] = gap;
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* One row of huge values, such as a model's first, can make up most of a layer's sums. So beside
 * those stands the median of the rows that differ. */
static void describe_layer(json_t *json, const dc_growth *g, const dc_ints *positions, int layer)
{
    json_t *cells = json_array();
    double *errors = dc_alloc(positions->n, sizeof *errors);
    int n_differing = 0;
    dc_gap total = { 0, 0 };
    for (int i = 0; i < positions->n; i++) {
        dc_gap gap = g->cells[positions->at[i]][layer];
        double error = dc_gap_relative(gap);
        json_array_append_new(cells, dc_json_rounded(error, 2));
        if (error != 0) errors[n_differing++] = isnan(error) ? INFINITY : error;
        total = (dc_gap){ total.difference + gap.difference, total.size + gap.size };
    }
    qsort(errors, n_differing, sizeof *errors, ascending);
    json_array_append_new(dc_json_at(json, "by_layer"), dc_json_rounded(dc_gap_relative(total), 3));
    json_array_append_new(dc_json_at(json, "median_by_layer"),
                          dc_json_rounded(errors[n_differing / 2], 3));
    json_array_append_new(dc_json_at(json, "cells"), cells);
    free(errors);
}

json_t *dc_growth_finish(dc_growth *g)
{
    dc_ints positions = { 0 };
    for (int i = 0; i < g->n_positions; i++)
        if (g->cells[i]) DC_PUSH(positions, i);
    json_t *json = positions.n
                       ? json_pack("{s[] s[] so s[]}", "by_layer", "median_by_layer", "positions",
                                   dc_json_from_ints(positions.at, positions.n), "cells")
                       : json_null();
    for (int layer = 0; positions.n && layer < g->n_layers; layer++)
        describe_layer(json, g, &positions, layer);
    for (int i = 0; i < positions.n; i++)
        free(g->cells[positions.at[i]]);
    free(positions.at);
    free(g->cells);
    return json;
}
