#include "harness/compare/bare_attention.h"

#include "graph/names.h"
#include "harness/compare/locate.h"
#include "harness/compare/track_audit.h"

#include <math.h>

/* "Well inside": two engines with one definition of attention cannot differ by the rest. */
static const double INSIDE = 0.5;

/* Multiply-adds for one layer of one track. A longer one is sampled. */
static const double BUDGET = 4e6;

/* One layer's attention in one track: a graph that ends with it, and the track's rows of that. */
typedef struct {
    dc_graph graph;
    int attention;
    dc_track_audit audit;
} layer;

/* Adds the first of these taps of a layer that the track has, or returns -1. */
static int add_first(dc_graph *graph, const dc_track *track, int index, const char *const *names,
                     dc_heads heads)
{
    int found = -1;
    for (; *names && found < 0; names++) {
        char *name = dc_format("layers.%d.%s", index, *names);
        found = dc_graph_find(track->graph, name);
        free(name);
    }
    if (found < 0) return -1;
    dc_tap tap = track->graph->taps.at[found];
    tap.heads = heads;
    return dc_graph_add(graph, tap);
}

#define NAMES(...) ((const char *const[]){ __VA_ARGS__, NULL })

static int width_of(const layer *l, int tap)
{
    return tap < 0 ? 0 : l->graph.taps.at[tap].width;
}

/* False if the track lacks an input, or their widths do not divide into heads. Close it anyway. */
static bool open_layer(layer *l, const dc_track *track, const dc_tap *like, int dim)
{
    dc_heads heads = { .dim = dim };
    int q = add_first(&l->graph, track, like->layer, NAMES("q_rope", "q_norm", "q"), heads),
        k = add_first(&l->graph, track, like->layer, NAMES("k_rope", "k_norm", "k"), heads),
        v = add_first(&l->graph, track, like->layer, NAMES("v"), heads),
        cache = add_first(&l->graph, track, like->layer, NAMES("kv_cache"), heads);
    if (width_of(l, k) != width_of(l, v)) k = v = -1;
    if (cache < 0)
        cache =
            dc_graph_add(&l->graph, (dc_tap){ "", .width = 2 * width_of(l, k), .heads = heads });
    heads = (dc_heads){ like->width / dim, width_of(l, cache) / (2 * dim), dim };
    if (width_of(l, q) != like->width || like->width % dim || !heads.n_kv ||
        width_of(l, cache) % (2 * dim) || heads.n_query % heads.n_kv ||
        (k >= 0 && 2 * width_of(l, k) != width_of(l, cache)))
        return false;

    dc_tap *both = &l->graph.taps.at[cache], attention = *like;
    both->n_parts = 2;
    both->inputs[0] = k;
    both->inputs[1] = v;
    attention.inputs[0] = q;
    attention.past = cache;
    attention.heads = heads;
    attention.attention.window = 0;
    attention.attention.scale_base = (float)dim;
    l->attention = dc_graph_add(&l->graph, attention);
    dc_track_audit_open(&l->audit, track, &l->graph);
    return true;
}

static bool open_both(layer *sides, const dc_track *a, const dc_track *b, int index)
{
    const dc_tap *tap = &a->graph->taps.at[index];
    int dim = a->head_dim ? a->head_dim : b->head_dim;
    return tap->op == DC_OP_ATTENTION && dim > 0 && dim <= DC_MAX_HEAD_DIM &&
           open_layer(&sides[0], a, tap, dim) && open_layer(&sides[1], b, tap, dim);
}

static void close_both(layer *sides)
{
    for (layer *l = sides; l < sides + 2; l++) {
        dc_track_audit_close(&l->audit);
        dc_graph_release(&l->graph);
    }
}

bool dc_bare_attention_is_sound(const dc_track *a, const dc_track *b, dc_site site)
{
    layer sides[2] = { 0 };
    bool is_sound = open_both(sides, a, b, site.tap);
    for (layer *l = sides; is_sound && l < sides + 2; l++)
        is_sound =
            dc_audit_stored_row(&l->audit.stats, &l->audit.rows, l->attention, site.position);
    close_both(sides);
    return is_sound;
}

/* Both get the wider of their envelopes, or else a small departure from the guess that they share
 * would show only in the more precise one. */
static void share_envelope(dc_stored_rows *a, dc_stored_rows *b)
{
    a->dtype = b->dtype = DC_MAX(a->dtype, b->dtype);
    a->kv_dtype = b->kv_dtype = DC_MAX(a->kv_dtype, b->kv_dtype);
    a->kv_scale = b->kv_scale = fmax(a->kv_scale, b->kv_scale);
}

bool dc_bare_attention_differs(dc_site *site, int *odd, const dc_track *a, const dc_track *b)
{
    layer sides[2] = { 0 };
    dc_audit_stats stats[2] = { 0 };
    bool differs = false;
    int n = dc_shared_positions(a, b);
    if (open_both(sides, a, b, site->tap)) {
        double share = fmin(BUDGET / (2.0 * n * n * a->graph->taps.at[site->tap].width), 1);
        share_envelope(&sides[0].audit.rows, &sides[1].audit.rows);
        for (int side = 0; side < 2; side++)
            stats[side] =
                dc_audit_stored_tap(&sides[side].audit.rows, sides[side].attention, n, share);
    }
    for (int side = 0; side < 2 && !differs; side++) {
        const dc_violation *own = &stats[side].violations[DC_OP_ATTENTION];
        layer *other = &sides[!side];
        differs = own->n_elements && !stats[!side].violations[DC_OP_ATTENTION].n_elements &&
                  stats[!side].worst <= INSIDE &&
                  dc_audit_stored_row(&stats[!side], &other->audit.rows, other->attention,
                                      own->at.position);
        if (!differs) continue;
        site->position = own->at.position;
        *odd = side;
    }
    close_both(sides);
    return differs;
}
