/* track.h: the rows of one request, whoever recorded them. A stream (stream.h) and a trace file
 * (trace.h) are both read through this, so one locator and one audit serve every engine.
 *
 * A row goes by its tap and its position, never by a step or a place in a batch, which another run
 * will not repeat. A position that was computed again, as after a preemption, has several versions.
 */
#ifndef DC_TRACK_H
#define DC_TRACK_H

#include "base/json.h"
#include "graph/generate.h"
#include "graph/graph.h"
#include "kernels/formats.h"

#include <stdint.h>

typedef struct {
    int tap; /* -1 for nowhere */
    int position;
    int version; /* past a position's last, that last one */
} dc_site;

typedef struct {
    bool is_recorded; /* or its fingerprint means nothing */
    uint64_t fingerprint;
    const float *values; /* or NULL; they last until the track is read again */
    int n_versions;

    /* Only in a stream, even if this tap is not recorded: */
    bool is_inherited; /* from a cache */
    int n_step_rows, n_step_requests;

    /* Only where the track has plans: */
    int step, row; /* where it was computed; an output tap's `row` counts outputs */
    const dc_plan *plans;
    const uint16_t *plan_of_rank;
    dc_scan_history scan;
} dc_row;

/* It borrows everything from its source. */
typedef struct dc_track dc_track;
struct dc_track {
    const dc_graph *graph; /* NULL where nothing was recorded */
    dc_ints tokens;        /* by position */
    int n_prompt;          /* or 0 if that is not known */
    int n_ranks;           /* 0 without plans */
    dc_dtype dtype;        /* that the engine computed in */
    int kv_dtype;          /* any format, or -1 */
    double kv_scale;       /* what values in fp8 are multiplied by */
    bool has_int8_inputs;  /* its matmuls quantise theirs, which is about as noisy as bf16 */
    int head_dim;          /* of attention, or 0 if that is not stated */
    const char *buffers;   /* a JSON object, as a trace's metadata has it; or NULL */
    const json_t *about;   /* what a stream says of each tap, or NULL */
    bool is_sketched;      /* it was widened: each fingerprint is a double; see stream.h */
    bool is_whole;         /* every row that was computed has its values */
    bool is_order_assumed; /* the order of its taps is a guess from their names */
    bool is_dtype_assumed; /* to be fp32, since it states none and is stored so */
    bool is_recomputed;    /* attention read keys that it does not hold, from this position on: */
    int recomputed_from;
    const dc_generate *generate; /* if our own sampler chose its tokens, by these; or NULL */
    dc_ints forced;              /* its output, if that was given and not chosen */

    dc_row (*read)(const dc_track *track, dc_site site);
    void *source;
    int request;
};

/* The site may be anywhere. */
static inline dc_row dc_track_row(const dc_track *track, dc_site site)
{
    bool is_inside = site.tap >= 0 && site.position >= 0 && site.position < track->tokens.n;
    return is_inside ? track->read(track, site) : (dc_row){ false };
}

/* The same tap, by its name, in another track. */
static inline dc_site dc_site_in(const dc_track *to, const dc_graph *from, dc_site site)
{
    site.tap = site.tap < 0 ? -1 : dc_graph_find(to->graph, from->taps.at[site.tap].name);
    return site;
}

/* In which that tap's values are exact. Integers, and fp8 with its scale, need fp32. */
static inline dc_dtype dc_track_dtype(const dc_track *track, int tap)
{
    int own = track->graph->taps.at[tap].dtype;
    return own < 0 ? track->dtype : dc_format_is_fp8(own) ? DC_FP32 : (dc_dtype)own;
}

static inline dc_plan dc_row_plan(dc_row row, int rank, int position)
{
    dc_plan plan = dc_plan_for_row(row.plans[row.plan_of_rank[rank]], row.row, position);
    return dc_plan_for_scan_row(plan, row.scan, position);
}

#endif
