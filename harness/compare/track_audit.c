#include "harness/compare/track_audit.h"

#include <string.h>

static bool read_row(float *out, void *context, int tap, int position)
{
    const dc_track_audit *a = context;
    const dc_graph *graph = a->rows.graph;
    const float *values =
        dc_track_row(a->track, dc_site_in(a->track, graph, (dc_site){ tap, position })).values;
    return values && memcpy(out, values, graph->taps.at[tap].width * sizeof *out);
}

void dc_track_audit_open(dc_track_audit *out, const dc_track *track, const dc_graph *graph)
{
    int *formats = dc_alloc(graph->taps.n, sizeof *formats);
    for (int tap = 0; tap < graph->taps.n; tap++) {
        int own = dc_graph_find(track->graph, graph->taps.at[tap].name);
        formats[tap] = own < 0 ? -1 : track->graph->taps.at[own].dtype;
    }
    *out = (dc_track_audit){ .track = track,
                             .rows = { .graph = graph,
                                       .tokens = track->tokens,
                                       .n_prompt = track->n_prompt,
                                       .dtype = track->dtype,
                                       .kv_dtype = track->kv_dtype,
                                       .is_recomputed = track->is_recomputed,
                                       .recomputed_from = track->recomputed_from,
                                       .generate = track->generate,
                                       .read = read_row,
                                       .context = out,
                                       .forced = track->forced,
                                       .kv_scale = track->kv_scale,
                                       .formats = formats },
                             .judged = dc_alloc(graph->taps.n, sizeof *out->judged),
                             .formats = formats };
}

void dc_track_audit_close(dc_track_audit *audit)
{
    free(audit->judged);
    free(audit->formats);
}
