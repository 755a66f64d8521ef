#include "harness/compare/near_tie.h"

/* Both tracks' rows of one tap. They last until either is read again. */
typedef struct {
    const float *a, *b;
    int width; /* 0 unless both are held */
} scores;

static scores scores_of(const dc_track *a, const dc_track *b, int layer, const char *kind,
                        int position)
{
    char *name = dc_format("layers.%d.%s", layer, kind);
    dc_site site = { dc_graph_find(a->graph, name), position };
    scores s = { dc_track_row(a, site).values,
                 dc_track_row(b, dc_site_in(b, a->graph, site)).values };
    if (s.a && s.b) s.width = a->graph->taps.at[site.tap].width;
    free(name);
    return s;
}

static bool change_places(scores s, int i, int j)
{
    return s.a[i] >= s.a[j] && s.b[i] <= s.b[j];
}

static bool is_chosen(int expert, const float *ids, int top_k)
{
    for (int slot = 0; slot < top_k; slot++)
        if (ids[slot] == (float)expert) return true;
    return false;
}

bool dc_may_be_near_tie(const dc_track *a, const dc_track *b, const dc_tap *routing, int position,
                        const float *x, const float *y)
{
    int top_k = routing->width;
    scores s = scores_of(a, b, routing->layer, "router_scores", position);
    if (!s.width) return true;
    for (int dropped = 0; dropped < s.width; dropped++) {
        if (!is_chosen(dropped, x, top_k) || is_chosen(dropped, y, top_k)) continue;
        for (int added = 0; added < s.width; added++)
            if (change_places(s, dropped, added) && is_chosen(added, y, top_k) &&
                !is_chosen(added, x, top_k))
                return true;
    }
    s = scores_of(a, b, routing->layer, "router_groups", position);
    for (int i = 0; i < DC_MIN(s.width, DC_MAX_EXPERTS); i++)
        for (int j = 0; j < DC_MIN(s.width, DC_MAX_EXPERTS); j++)
            if (i != j && change_places(s, i, j)) return true;
    return false;
}
