#include "harness/diagnose/consequence.h"

#include "harness/check/growth.h"
#include "harness/run/parcels.h"

enum { MAX_TIED_LISTED = 16 };

/* The captured rows of one kind of tap, as [position][layer][side]. */
typedef struct {
    const float **rows;
    int n_positions, n_layers, width;
} grid;

static const float **cell(const grid *g, int position, int layer)
{
    return &g->rows[((size_t)position * g->n_layers + layer) * 2];
}

static grid collect(const dc_model *model, const dc_replay *replays, unsigned role, int n_positions)
{
    int n_layers = model->config.n_layers;
    grid g = { dc_alloc((size_t)n_positions * n_layers * 2, sizeof(float *)), n_positions,
               n_layers };
    for (int side = 0; side < 2; side++) {
        EACH_PARCEL (parcel, &replays[side].outcome->parcels) {
            if (parcel->tap < 0 || !(model->graph.taps.at[parcel->tap].roles & role) ||
                parcel->position >= n_positions)
                continue;
            cell(&g, parcel->position, model->graph.taps.at[parcel->tap].layer)[side] =
                dc_parcel_elements(parcel);
            g.width = parcel->width;
        }
    }
    return g;
}

static json_t *describe_growth(const grid *g)
{
    dc_growth growth = dc_growth_new(g->n_layers);
    for (int position = 0; position < g->n_positions; position++) {
        for (int layer = 0; layer < g->n_layers; layer++) {
            const float **rows = cell(g, position, layer);
            if (rows[0] && rows[1])
                dc_growth_add(&growth, position, layer, dc_gap_of(rows[0], rows[1], g->width));
        }
    }
    return dc_growth_finish(&growth);
}

static json_t *first_rerouting(const grid *g)
{
    for (int position = 0; position < g->n_positions; position++) {
        for (int layer = 0; layer < g->n_layers; layer++) {
            const float **rows = cell(g, position, layer);
            if (rows[0] && rows[1] && !dc_same_experts(rows[0], rows[1], g->width))
                return dc_rerouting_to_json(rows[0], rows[1], g->width, layer, position);
        }
    }
    return json_null();
}

static json_t *describe_tie(const dc_session *s, const dc_replay *replay)
{
    const dc_parcel *parcel = dc_parcel_find(&replay->outcome->parcels, "focus", "scores");
    if (!parcel) return NULL;
    const float *scores = dc_parcel_elements(parcel);
    float best = -INFINITY;
    for (int id = 0; id < parcel->width; id++)
        best = dc_max(best, scores[id]);
    json_t *ids = json_array(), *texts = json_array();
    for (int id = 0; id < parcel->width && json_array_size(ids) < MAX_TIED_LISTED; id++) {
        if (scores[id] != best) continue;
        json_array_append_new(ids, json_integer(id));
        json_array_append_new(texts, dc_subject_text(s->subject, &id, 1));
    }
    json_t *tie =
        json_array_size(ids) > 1
            ? json_pack("{so sO sO}", "score", dc_json_from_float(best), "ids", ids, "texts", texts)
            : NULL;
    json_decref(ids);
    json_decref(texts);
    return tie;
}

void dc_consequences_add(const dc_session *s, const dc_lead *lead, const dc_replay *replays)
{
    const dc_model *model = s->subject->model;
    dc_track tracks[2];
    for (int side = 0; side < 2; side++)
        tracks[side] = (dc_track){ replays[side].outcome->recording,
                                   dc_output_track(s, dc_lead_output(lead, side)).request };
    int n_positions = dc_shared_positions(tracks[0], tracks[1]);
    grid stream = collect(model, replays, DC_ROLE_STREAM, n_positions),
         experts = collect(model, replays, DC_ROLE_ROUTING, n_positions);
    dc_json_extend(lead->finding,
                   json_pack("{so so* so*}", "growth", describe_growth(&stream), "experts",
                             model->config.n_experts ? first_rerouting(&experts) : NULL, "tied",
                             describe_tie(s, &replays[1])));
    free(stream.rows);
    free(experts.rows);
}
