#include "harness/compare/locate.h"

#include "audit/envelope.h"
#include "graph/names.h"
#include "harness/compare/growth.h"
#include "harness/compare/near_tie.h"

#include <string.h>

/* One op can amplify an error, most of all a sharp softmax. Where layers lie between two taps that
 * were recorded, they all may have. */
static const double JUMP = 8, JUMP_OVER_LAYERS = 32;

/* Sound models in fp64 differ by about 1e-13, and a bug of 0.2% in one column of 4,096 gives 3e-5.
 */
static const double WIDE_NOISE = 1e-8;

typedef enum { SAME_ROUTE, REORDERED, REROUTED } routing;

typedef struct {
    const dc_track *a, *b;
    dc_search search;
    dc_location found;

    /* For measuring: */
    double unit;         /* of the coarser dtype */
    double fp8_unit;     /* of an fp8 rounding that the tap in hand is the first to show, or 0 */
    double least_size;   /* that a row of the tap in hand counts as having, squared */
    int layers_attended; /* so many have shown their attention, or some tap after it */
    float *noise;        /* by position: the largest error so far, at any tap, up to there */
    routing *routes;     /* by position */
    int latest_layer;    /* of the taps compared so far */
    int layer_of_router; /* whose scores were compared last */
    int stride;          /* of the positions whose growth is kept */
    dc_growth growth;
} sweep;

int dc_shared_positions(const dc_track *a, const dc_track *b)
{
    int n = 0;
    while (n < DC_MIN(a->tokens.n, b->tokens.n) && a->tokens.at[n] == b->tokens.at[n])
        n++;
    return n;
}

static double sketch_gap(dc_row x, dc_row y)
{
    double a, b;
    memcpy(&a, &x.fingerprint, sizeof a);
    memcpy(&b, &y.fingerprint, sizeof b);
    return x.is_recorded && y.is_recorded ? fabs(a - b) : 0;
}

static bool rows_differ(const dc_track *a, dc_row x, dc_row y)
{
    return x.is_recorded && y.is_recorded && x.fingerprint != y.fingerprint &&
           !(a->is_sketched && sketch_gap(x, y) < WIDE_NOISE);
}

static bool are_same_experts(const float *a, const float *b, int top_k)
{
    int n_shared = 0;
    for (int i = 0; i < top_k * top_k; i++)
        n_shared += a[i / top_k] == b[i % top_k];
    return n_shared == top_k;
}

static json_t *describe_experts(const float *ids, int top_k)
{
    json_t *json = json_array();
    for (int i = 0; i < top_k; i++)
        json_array_append_new(json, json_integer(llrintf(ids[i])));
    return json;
}

/* Where the router's scores were compared and made no jump, other experts mean a near tie, unless
 * the scores show that there was none. */
static void follow_route(sweep *w, const dc_tap *tap, int position, const float *x, const float *y)
{
    if (w->routes[position] == REROUTED || tap->width > DC_MAX_EXPERTS) return;
    float a[DC_MAX_EXPERTS], b[DC_MAX_EXPERTS]; /* since the scores are read next */
    memcpy(a, x, tap->width * sizeof *a);
    memcpy(b, y, tap->width * sizeof *b);
    bool is_same_set = are_same_experts(a, b, tap->width);
    bool is_tie = !is_same_set && w->layer_of_router == tap->layer &&
                  dc_may_be_near_tie(w->a, w->b, tap, position, a, b);
    w->routes[position] = is_tie                                 ? REROUTED
                          : memcmp(a, b, tap->width * sizeof *a) ? REORDERED
                                                                 : SAME_ROUTE;
    json_t **experts = &w->found.experts;
    if (is_same_set || (*experts && dc_json_int(*experts, "position") <= position)) return;
    json_decref(*experts);
    *experts = json_pack("{si si s[oo]}", "layer", tap->layer, "position", position, "ids",
                         describe_experts(a, tap->width), describe_experts(b, tap->width));
}

static bool can_jump(const sweep *w, const dc_tap *tap, int position)
{
    return (tap->width > 1 || tap->op == DC_OP_OPAQUE) &&
           !(tap->roles & (DC_ROLE_INTEGER | DC_ROLE_SAMPLER)) &&
           !(tap->roles & DC_ROLE_BY_SLOT && w->routes[position] != SAME_ROUTE);
}

/* Returns the row's error, if that counts as noise for what follows. */
static double measure(sweep *w, dc_site site, const float *a, const float *b)
{
    const dc_tap *tap = &w->a->graph->taps.at[site.tap];
    dc_gap gap = dc_gap_of(a, b, tap->width);
    if (tap->roles & DC_ROLE_STREAM && tap->layer >= 0 && site.position % w->stride == 0 &&
        gap.size != 0)
        dc_growth_add(&w->growth, site.position, tap->layer, gap);
    if (tap->roles & DC_ROLE_ROUTING) follow_route(w, tap, site.position, a, b);
    if (!can_jump(w, tap, site.position)) return 0;
    gap.size = fmax(gap.size, w->least_size);

    /* Before any tap differs, two roundings and the drift of RoPE's angles are to be expected. */
    double error = dc_gap_relative(gap),
           expected = fmax(2 * w->unit + 0x1p-22 * (16 + site.position), w->fp8_unit),
           before = fmax(w->noise[site.position], expected);
    bool skips_layers = tap->layer >= 0 ? tap->layer > w->latest_layer + 1
                                        : tap->op != DC_OP_EMBED && w->latest_layer < 0;
    bool jumps = !(error <= (skips_layers ? JUMP_OVER_LAYERS : JUMP) * before) &&
                 w->routes[site.position] != REROUTED;
    if (jumps && w->found.jump.tap < 0 &&
        !(w->search.is_explained && w->search.is_explained(w->search.context, site))) {
        w->found.jump = site;
        w->found.jump_error = error;
        w->found.error_before = before;
    }
    return error;
}

static void note_difference(dc_location *l, dc_site site)
{
    if (l->first.tap < 0) l->first = site;
    dc_site latest = l->n_lower ? l->lower[l->n_lower - 1] : l->first;
    if (site.position < latest.position && l->n_lower < DC_MAX_LOWER_SITES)
        l->lower[l->n_lower++] = site;
}

/* A tracer that reads a buffer before it is written gets rows of zeros, whose fingerprint is 0. */
static bool is_computed(const dc_tap *tap, dc_row row)
{
    return tap->op != DC_OP_EMBED && (row.fingerprint || tap->width == 1);
}

/* True if some version of the position differs. */
static bool compare_position(sweep *w, dc_site site, int other, float *worst)
{
    const dc_tap *tap = &w->a->graph->taps.at[site.tap];
    dc_location *found = &w->found;
    bool differs = false;
    for (int n_versions = 1; site.version < n_versions && !differs; site.version++) {
        dc_row x = dc_track_row(w->a, site),
               y = dc_track_row(w->b, (dc_site){ other, site.position, site.version });
        n_versions = DC_MAX(x.n_versions, y.n_versions);
        found->n_rows += x.is_recorded && y.is_recorded;
        found->n_computed_rows += x.is_recorded && y.is_recorded && is_computed(tap, x);
        found->n_rows_alone += x.is_recorded != y.is_recorded;
        differs = rows_differ(w->a, x, y);
        if (differs) note_difference(found, site);
        if (w->search.measures && x.values && y.values && site.version == 0)
            *worst = fmaxf(*worst, (float)measure(w, site, x.values, y.values));
    }
    return differs;
}

/* An fp8 cache adds its noise at the cache and at attention. Where those were not recorded, it
 * shows at the next tap that was. From there on it has been measured, like all other noise. */
static void expect_fp8(sweep *w, const dc_tap *tap, const dc_tap *other)
{
    int n_attended = dc_tap_layers_attended(tap);
    bool meets_cache = n_attended > w->layers_attended || tap->roles & DC_ROLE_CACHE ||
                       dc_streq(dc_tap_short_name(tap), "k_rope");
    int format = DC_MAX(DC_MAX(tap->dtype, other->dtype),
                        meets_cache ? DC_MAX(w->a->kv_dtype, w->b->kv_dtype) : -1);
    w->fp8_unit = dc_format_is_fp8(format) ? dc_formats[format].unit : 0;
    if (tap->op != DC_OP_OPAQUE) w->layers_attended = DC_MAX(w->layers_attended, n_attended);
}

/* One number, such as a row's checksum, may be near 0 by chance, so it goes by those around it. */
static double least_size_of(const sweep *w, int tap)
{
    double largest = 0;
    for (int i = 0; w->a->graph->taps.at[tap].width == 1 && i < w->found.n_positions; i++) {
        const float *x = dc_track_row(w->a, (dc_site){ tap, i }).values;
        if (x) largest = fmax(largest, dc_gap_of(x, x, 1).size);
    }
    return largest;
}

static void compare_taps(sweep *w, int own, int other)
{
    const dc_tap *tap = &w->a->graph->taps.at[own];
    bool differs = false;
    float worst = 0;
    if (w->search.measures) expect_fp8(w, tap, &w->b->graph->taps.at[other]);
    if (w->search.measures) w->least_size = least_size_of(w, own);
    for (int i = 0; i < w->found.n_positions && (w->search.measures || !differs); i++) {
        differs |= compare_position(w, (dc_site){ own, i }, other, &worst);
        if (w->search.measures) w->noise[i] = fmaxf(w->noise[i], worst);
    }
    if (differs && w->search.measures) DC_PUSH(w->found.differing_taps, own);
    w->latest_layer = DC_MAX(w->latest_layer, tap->layer);
    if (tap->roles & DC_ROLE_ROUTER_SCORES) w->layer_of_router = tap->layer;
}

static dc_dtype narrowest_dtype(const dc_track *t)
{
    if (t->has_int8_inputs) return DC_BF16;
    return DC_MAX((int)t->dtype, dc_format_is_fp8(t->kv_dtype) ? -1 : t->kv_dtype);
}

static void prepare_to_measure(sweep *w)
{
    const dc_track *a = w->a, *b = w->b;
    int n = w->found.n_positions, n_layers = 1;
    for (int i = 0; i < a->graph->taps.n; i++)
        n_layers = DC_MAX(n_layers, a->graph->taps.at[i].layer + 1);
    w->unit = dc_rounding_unit(DC_MAX(narrowest_dtype(a), narrowest_dtype(b)));
    w->noise = dc_alloc(n, sizeof *w->noise);
    w->routes = dc_alloc(n, sizeof *w->routes);
    w->stride = a->is_whole ? DC_MAX(DC_CEIL_DIV(n, DC_MAX_GROWTH_POSITIONS), 1) : 1;
    w->growth = dc_growth_new(n, n_layers);
}

dc_location dc_locate(const dc_track *a, const dc_track *b, dc_search search)
{
    sweep w = { a, b, search, .latest_layer = -1, .layer_of_router = -1 };
    w.found =
        (dc_location){ .first.tap = -1, .jump.tap = -1, .n_positions = dc_shared_positions(a, b) };
    if (search.measures) prepare_to_measure(&w);
    const dc_graph *order = a->is_order_assumed && !b->is_order_assumed ? b->graph : a->graph;
    for (int i = 0; i < order->taps.n && (search.measures || w.found.first.tap < 0); i++) {
        const dc_tap *tap = &order->taps.at[i];
        int own = dc_graph_find(a->graph, tap->name), other = dc_graph_find(b->graph, tap->name);
        if (own >= 0 && other >= 0 && !(search.ignored_ops >> tap->op & 1))
            compare_taps(&w, own, other);
    }
    if (search.measures) w.found.growth = dc_growth_finish(&w.growth);
    free(w.noise);
    free(w.routes);
    return w.found;
}

void dc_location_release(dc_location *l)
{
    free(l->differing_taps.at);
    json_decref(l->growth);
    json_decref(l->experts);
}

dc_status dc_check_widths(const dc_track *a, const dc_track *b, const char *const paths[2],
                          dc_error *err)
{
    for (const dc_tap *own = a->graph->taps.at; own < a->graph->taps.at + a->graph->taps.n; own++) {
        int other = dc_graph_find(b->graph, own->name);
        if (other >= 0 && b->graph->taps.at[other].width != own->width)
            return dc_fail(err, "%s is %d wide in %s, and %d in %s", own->name, own->width,
                           paths[0], b->graph->taps.at[other].width, paths[1]);
    }
    return DC_OK;
}

int dc_count_differing(const dc_track *a, const dc_track *b, int tap)
{
    int n = 0, other = dc_site_in(b, a->graph, (dc_site){ tap }).tap;
    for (int i = dc_shared_positions(a, b) - 1; i >= 0; i--)
        n += rows_differ(a, dc_track_row(a, (dc_site){ tap, i }),
                         dc_track_row(b, (dc_site){ other, i }));
    return n;
}

double dc_largest_sketch_gap(const dc_track *a, const dc_track *b, int tap)
{
    int other = dc_site_in(b, a->graph, (dc_site){ tap }).tap;
    double largest = 0;
    for (int i = dc_shared_positions(a, b) - 1; i >= 0; i--)
        largest = fmax(largest, sketch_gap(dc_track_row(a, (dc_site){ tap, i }),
                                           dc_track_row(b, (dc_site){ other, i })));
    return largest;
}
