#include "harness/trace/scan.h"

#include "audit/envelope.h"
#include "harness/check/growth.h"

#include <string.h>

/* One op can amplify an error, most of all a sharp softmax. Where layers lie between two taps that
 * were recorded, they all may have. */
static const double JUMP = 8, JUMP_OVER_LAYERS = 32;
enum { MAX_GROWTH_POSITIONS = 128, BYTES_BETWEEN_DROPS = 1 << 24 };

typedef enum { SAME_ROUTE, REORDERED, REROUTED } routing;

typedef struct {
    dc_scan *scan;
    double unit;
    float *noise;        /* by position: the largest error so far, at any tap, up to there */
    char *routes;        /* by position */
    int latest_layer;    /* of the taps compared so far */
    int layer_of_router; /* whose logits were compared last */
    int n_layers, stride;
    dc_gap *cells; /* [position / stride][layer] */
} sweep;

/* Before any tap differs, two roundings and the drift of RoPE's angles are what is to be expected.
 */
static double noise_at(const sweep *w, int position)
{
    return fmax(w->noise[position], 2 * w->unit + 0x1p-22 * (16 + position));
}

static bool can_jump(const sweep *w, const dc_tap *tap, int position)
{
    bool goes_by_slot = tap->roles & DC_ROLE_BY_SLOT;
    bool is_discrete = tap->roles & (DC_ROLE_ROUTING | DC_ROLE_SAMPLER);
    return tap->width > 1 && !is_discrete && !(goes_by_slot && w->routes[position]);
}

/* Where the router's logits were compared and made no jump, other experts mean a near tie. */
static void follow_route(sweep *w, const dc_tap *tap, int position, const float *a, const float *b)
{
    if (w->routes[position] == REROUTED) return;
    bool is_same_set = dc_same_experts(a, b, tap->width);
    w->routes[position] = (char)(!is_same_set && w->layer_of_router == tap->layer ? REROUTED
                                 : memcmp(a, b, tap->width * sizeof *a)           ? REORDERED
                                                                                  : SAME_ROUTE);
    if (is_same_set || (w->scan->experts && dc_json_int(w->scan->experts, "position") <= position))
        return;
    json_decref(w->scan->experts);
    w->scan->experts = dc_rerouting_to_json(a, b, tap->width, tap->layer, position);
}

/* Returns the row's error, if that counts as noise for what follows. */
static double compare_rows(sweep *w, const dc_trace_tap *t, int position, const float *a,
                           const float *b)
{
    dc_scan *scan = w->scan;
    const dc_tap *tap = &t->tap;
    dc_gap gap = dc_gap_of(a, b, tap->width);
    dc_place here = { t, position, dc_gap_relative(gap), noise_at(w, position) };
    scan->n_rows++;
    if (!scan->difference.tap && memcmp(a, b, tap->width * sizeof *a) != 0) scan->difference = here;
    if (tap->roles & DC_ROLE_STREAM && position % w->stride == 0)
        w->cells[(size_t)(position / w->stride) * w->n_layers + tap->layer] = gap;
    if (tap->roles & DC_ROLE_ROUTING && tap->width <= DC_MAX_EXPERTS)
        follow_route(w, tap, position, a, b);
    if (!can_jump(w, tap, position)) return 0;
    bool skips_layers = tap->layer >= 0 ? tap->layer > w->latest_layer + 1
                                        : tap->op != DC_OP_EMBED && w->latest_layer < 0;
    bool jumps = !(here.error <= (skips_layers ? JUMP_OVER_LAYERS : JUMP) * here.before) &&
                 w->routes[position] != REROUTED;
    if (jumps && !scan->jump.tap &&
        !(scan->is_explained && scan->is_explained(scan->context, t->name, position)))
        scan->jump = here;
    return here.error;
}

static void compare_taps(sweep *w, const dc_trace_tap *first, const dc_trace_tap *second)
{
    int width = first->tap.width, rows_between_drops = DC_MAX(BYTES_BETWEEN_DROPS / 4 / width, 1);
    float *a = dc_alloc(2 * (size_t)width, sizeof *a), *b = a + width, worst = 0;
    for (int position = 0; position < w->scan->n_positions; position++) {
        int n_holders = dc_trace_row(a, first, position) + dc_trace_row(b, second, position);
        w->scan->n_rows_alone += n_holders == 1;
        if (n_holders == 2) worst = fmaxf(worst, (float)compare_rows(w, first, position, a, b));
        if (n_holders == 2 && !w->scan->difference.tap &&
            dc_trace_integers_differ(first, second, position))
            w->scan->difference = (dc_place){ first, position };
        w->noise[position] = fmaxf(w->noise[position], worst);
        for (int side = 0; side < 2 && position % rows_between_drops == 0; side++)
            dc_file_drop_pages(&w->scan->traces[side]->file.mapping);
    }
    w->latest_layer = DC_MAX(w->latest_layer, first->tap.layer);
    if (first->tap.roles & DC_ROLE_ROUTER_SCORES) w->layer_of_router = first->tap.layer;
    free(a);
}

static json_t *describe_growth(const sweep *w)
{
    dc_growth growth = dc_growth_new(w->n_layers);
    for (int i = 0; i < DC_CEIL_DIV(w->scan->n_positions, w->stride) * w->n_layers; i++)
        if (w->cells[i].size != 0)
            dc_growth_add(&growth, i / w->n_layers * w->stride, i % w->n_layers, w->cells[i]);
    return dc_growth_finish(&growth);
}

dc_status dc_scan_run(dc_scan *scan, dc_error *err)
{
    const dc_trace *a = scan->traces[0], *b = scan->traces[1];
    int n = 0, n_layers = 1;
    while (n < DC_MIN(a->tokens.n, b->tokens.n) && a->tokens.at[n] == b->tokens.at[n])
        n++;
    scan->n_positions = n;
    for (int i = 0; i < a->taps.n; i++) {
        const dc_trace_tap *own = &a->taps.at[i], *other = dc_trace_find(b, own->name);
        n_layers = DC_MAX(n_layers, own->tap.layer + 1);
        if (other && other->tap.width != own->tap.width)
            return dc_fail(err, "%s is %d wide in %s, and %d in %s", own->name, own->tap.width,
                           a->file.path, other->tap.width, b->file.path);
    }
    int narrowest = DC_MAX(DC_MAX((int)a->dtype, a->kv_dtype), DC_MAX((int)b->dtype, b->kv_dtype));
    sweep w = { scan,
                dc_rounding_unit(narrowest),
                dc_alloc(n, sizeof(float)),
                dc_alloc(n, 1),
                -1,
                -1,
                n_layers,
                DC_MAX(DC_CEIL_DIV(n, MAX_GROWTH_POSITIONS), 1),
                dc_alloc((size_t)MAX_GROWTH_POSITIONS * n_layers, sizeof(dc_gap)) };
    for (int i = 0; i < a->taps.n; i++) {
        const dc_trace_tap *other = dc_trace_find(b, a->taps.at[i].name);
        if (other) compare_taps(&w, &a->taps.at[i], other);
    }
    scan->growth = describe_growth(&w);
    free(w.noise);
    free(w.routes);
    free(w.cells);
    return DC_OK;
}
