#include "harness/check/growth.h"

#include <math.h>

dc_gap dc_gap_of(const float *a, const float *b, int width)
{
    dc_gap gap = { 0, 0 };
    for (int i = 0; i < width; i++) {
        double difference = a[i] == b[i] ? 0 : (double)a[i] - b[i];
        gap.difference += difference * difference;
        gap.size += (double)a[i] * a[i];
    }
    return gap;
}

double dc_gap_relative(dc_gap gap)
{
    return gap.difference == 0 ? 0 : sqrt(gap.difference / gap.size);
}

dc_growth dc_growth_new(int n_layers)
{
    return (dc_growth){ n_layers };
}

void dc_growth_add(dc_growth *g, int position, int layer, dc_gap gap)
{
    if (!g->positions.n || g->positions.at[g->positions.n - 1] != position) {
        DC_PUSH(g->positions, position);
        for (int i = 0; i < g->n_layers; i++)
            DC_PUSH(g->cells, (dc_gap){ 0, 0 });
    }
    dc_gap *cell = &g->cells.at[g->cells.n - g->n_layers + layer];
    *cell = (dc_gap){ cell->difference + gap.difference, cell->size + gap.size };
}

json_t *dc_growth_finish(dc_growth *g)
{
    json_t *by_layer = json_array(), *cells = json_array();
    for (int layer = 0; layer < g->n_layers; layer++) {
        json_t *row = json_array();
        dc_gap total = { 0, 0 };
        for (int i = layer; i < g->cells.n; i += g->n_layers) {
            json_array_append_new(row, dc_json_rounded(dc_gap_relative(g->cells.at[i]), 2));
            total = (dc_gap){ total.difference + g->cells.at[i].difference,
                              total.size + g->cells.at[i].size };
        }
        json_array_append_new(by_layer, dc_json_rounded(dc_gap_relative(total), 3));
        json_array_append_new(cells, row);
    }
    json_t *json = json_pack("{so so so}", "by_layer", by_layer, "positions",
                             dc_json_from_ints(g->positions.at, g->positions.n), "cells", cells);
    if (!g->positions.n) {
        json_decref(json);
        json = json_null();
    }
    free(g->positions.at);
    free(g->cells.at);
    return json;
}

bool dc_same_experts(const float *a, const float *b, int n_slots)
{
    int n_shared = 0;
    for (int i = 0; i < n_slots * n_slots; i++)
        n_shared += a[i / n_slots] == b[i % n_slots];
    return n_shared == n_slots;
}

json_t *dc_rerouting_to_json(const float *a, const float *b, int n_slots, int layer, int position)
{
    json_t *ids[] = { json_array(), json_array() };
    for (int slot = 0; slot < n_slots; slot++) {
        json_array_append_new(ids[0], json_integer(llrintf(a[slot])));
        json_array_append_new(ids[1], json_integer(llrintf(b[slot])));
    }
    return json_pack("{si si s[oo]}", "layer", layer, "position", position, "ids", ids[0], ids[1]);
}
