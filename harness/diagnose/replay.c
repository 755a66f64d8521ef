#include "harness/diagnose/replay.h"

#include "harness/compare/growth.h"
#include "kernels/fingerprint.h"

#include <string.h>

static dc_side side_of(const dc_runner *r, const dc_run *run, dc_output_id id)
{
    return dc_runner_side(r, run, id.pass, id.prompt);
}

static dc_capture_order capture_of(const dc_runner *r, const dc_finding *f, int side)
{
    const dc_output *first =
        side_of(r, dc_runner_run_of(r, f, DC_AGAINST), f->ids[DC_AGAINST]).output;
    return (dc_capture_order){ .scope = DC_CAPTURE_STREAM,
                               .request = dc_runner_request(r, f->ids[side]),
                               .position = f->place.position,
                               .stride = DC_CEIL_DIV(first->n_prompt + first->ids.n,
                                                     DC_MAX_GROWTH_POSITIONS) };
}

dc_status dc_replay_side(dc_run **out, dc_runner *r, const dc_finding *f, int side, dc_error *err)
{
    dc_run *run = dc_runner_run_of(r, f, side), *latest = run->latest_replay;
    dc_output_id id = f->ids[side];
    dc_side own = side_of(r, run, id);
    int tap = f->place.tensor ? dc_graph_find(own.track.graph, f->place.tensor) : -1;
    dc_row row = dc_track_row(&own.track, (dc_site){ tap, f->place.position, f->place.version });
    dc_row_id focus = { tap, dc_runner_request(r, id), f->place.position, 0, row.step, row.row };
    *out = latest;
    if (latest && !memcmp(&latest->focus, &focus, sizeof focus)) return DC_OK;

    bool audits = !run->audited || dc_runner_n_passes(r, run->audited) <= id.pass;
    dc_job job = dc_runner_job(r, run, id.pass + 1);
    job.audit.ops = audits ? ~0U : 0;
    job.audit.focus = focus;
    if (f->kind == DC_FOUND_DIFFERENCE && r->depth == DC_TO_EXPLAIN)
        job.capture = capture_of(r, f, side);
    *out = dc_runner_add_like(r, run, DC_REPLAY);
    DC_TRY(dc_runner_launch(r, *out, &job, "auditing", err));
    (*out)->focus = focus;
    (*out)->captured = job.capture.scope ? focus.request : -1;
    run->latest_replay = *out;
    if (audits) run->audited = *out;
    if (audits && run->role <= DC_CONTROL && (*out)->outcome.audit)
        dc_result_add_audit(r->result, run->entry, (*out)->outcome.audit);
    return DC_OK;
}

dc_run *dc_replay_closer(dc_runner *r, const dc_run *run, unsigned ops, double share)
{
    dc_run *replay = dc_runner_add_like(r, run, DC_REPLAY);
    dc_job job = dc_runner_job(r, run, dc_runner_n_passes(r, run->audited));
    job.audit.ops = ops;
    job.audit.coverage = fmin(share, 1);
    return dc_runner_launch(r, replay, &job, "auditing more of", &(dc_error){ "" }) == DC_OK
               ? replay
               : NULL;
}

double dc_share_judged(const dc_audit_stats *stats, unsigned ops)
{
    double least = 1;
    for (int op = 0; op < DC_N_OPS; op++) {
        dc_work work = dc_work_of(op);
        if (ops >> op & 1 && stats->n_computed[work])
            least = fmin(least, (double)stats->n_judged[work] / (double)stats->n_computed[work]);
    }
    return least;
}

dc_finding *dc_replay_departure(const dc_runner *r, const dc_run *run, const dc_run *replay)
{
    dc_comparison c = { dc_runner_terms(r, run, replay, NULL) };
    for (int i = 0; i < replay->outcome.outputs.n; i++) {
        dc_output_id id = dc_runner_id(r, run, i);
        dc_comparison_add(&c, side_of(r, run, id), side_of(r, replay, id), &(dc_error){ "" });
    }
    return dc_comparison_finish(&c, NULL);
}

/* How often the model chose another token than the one that it was given. */
static json_t *describe_forced(const dc_track *track, const dc_ints *forced)
{
    int n_other = 0, tap = dc_graph_find_role(track->graph, DC_ROLE_CHOICE);
    for (int i = 0; i < forced->n; i++)
        n_other += dc_track_row(track, (dc_site){ tap, track->n_prompt - 1 + i }).fingerprint !=
                   dc_fingerprint(&(float){ (float)forced->at[i] }, 1);
    return json_pack("{si si}", "tokens", forced->n, "differing", n_other);
}

/* The audit's replay serves, if it captured this output and no tokens have to be forced. */
static const dc_run *capture(dc_runner *r, const dc_finding *f, int side, const dc_ints *forced)
{
    const dc_run *run = dc_runner_run_of(r, f, side);
    dc_capture_order order = capture_of(r, f, side);
    if (!forced && run->latest_replay && run->latest_replay->captured == order.request)
        return run->latest_replay;
    dc_run *replay = dc_runner_add_like(r, run, DC_REPLAY);
    dc_job job = dc_runner_job(r, run, f->ids[side].pass + 1);
    job.capture = order;
    if (forced) job.requests.at[f->ids[side].prompt].forced = dc_ints_copy(forced);
    return dc_runner_launch(r, replay, &job, "measuring", &(dc_error){ "" }) == DC_OK ? replay
                                                                                      : NULL;
}

void dc_replay_consequences(dc_runner *r, dc_finding *f)
{
    const dc_output *first =
        side_of(r, dc_runner_run_of(r, f, DC_AGAINST), f->ids[DC_AGAINST]).output;
    bool follows =
        f->tokens_part && r->target->can.force && !dc_runner_run_of(r, f, DC_RUN)->scored;
    dc_side sides[2];
    for (int side = 0; side < 2; side++) {
        const dc_run *replay = capture(r, f, side, side == DC_RUN && follows ? &first->ids : NULL);
        if (!replay) return;
        sides[side] = side_of(r, replay, f->ids[side]);
    }
    dc_location l = dc_locate(&sides[0].track, &sides[1].track, (dc_search){ .measures = true });
    dc_finding_add(f, "growth", json_incref(l.growth));
    if (dc_graph_find_role(sides[0].track.graph, DC_ROLE_ROUTING) >= 0)
        dc_finding_add(f, "experts", l.experts ? json_incref(l.experts) : json_null());
    if (follows) dc_finding_add(f, "forced", describe_forced(&sides[DC_RUN].track, &first->ids));
    dc_location_release(&l);
}
