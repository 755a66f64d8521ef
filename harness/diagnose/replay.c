#include "harness/diagnose/replay.h"

#include "harness/check/result.h"
#include "harness/run/parcels.h"
#include "kernels/fingerprint.h"

enum { MAX_CAPTURED_POSITIONS = 128 };

/* How often the model chose another token than the one that it was given. */
static json_t *describe_forced(dc_track track, const dc_ints *forced)
{
    int n_other = 0, first = dc_track_length(track) - forced->n;
    int token = dc_graph_find_role(dc_track_taps(track), DC_ROLE_CHOICE);
    for (int i = 0; i < forced->n; i++) {
        float given = (float)forced->at[i];
        n_other += dc_track_cell(track, (dc_site){ token, first + i }).fingerprint !=
                   dc_fingerprint(&given, 1);
    }
    return json_pack("{si si}", "tokens", forced->n, "differing", n_other);
}

const dc_outcome *dc_run_audit(const dc_run *run)
{
    if (!run->n_audited_passes) return NULL;
    return run->replay.json ? &run->replay : &run->outcome;
}

static int length_of(const dc_session *s, dc_output output)
{
    return dc_output_prompt_length(s, output) +
           (int)json_array_size(dc_json_at(dc_output_json(s, output), "output_ids"));
}

static void find_row(dc_replay *r, const dc_lead *lead, int side)
{
    const dc_parcel *row = dc_parcel_find(&r->outcome->parcels, "focus", "output");
    if (row && dc_fingerprint(dc_parcel_elements(row), row->width) == lead->cells[side].fingerprint)
        r->row = dc_parcel_elements(row);
    else
        dc_error_set(&r->why_not, "it computed other values this time");
}

void dc_replay_side(dc_replay *out, dc_session *s, const dc_lead *lead, int side)
{
    dc_run *run = lead->runs[side];
    dc_output output = dc_lead_output(lead, side), first = dc_lead_output(lead, !lead->runs[0]);
    int request = dc_output_track(s, output).request, n_passes = output.pass + 1;
    bool audits = run->n_audited_passes < n_passes;
    dc_job job = dc_session_job(s, run, n_passes);
    job.audit.ops = audits ? ~0U : 0;
    job.audit.focus = (dc_row_id){ lead->site.tap,         request,
                                   lead->site.position,    0,
                                   lead->cells[side].step, lead->cells[side].place };
    job.capture = (dc_capture_order){ DC_CAPTURE_STREAM,
                                      DC_CEIL_DIV(length_of(s, first), MAX_CAPTURED_POSITIONS) };
    dc_ints forced = { 0 };
    if (side == 1 && !run->scored && dc_json_at(lead->finding, "token")) {
        const json_t *ids = dc_json_at(dc_output_json(s, first), "output_ids");
        forced = dc_json_to_ints(ids);
        job.requests.at[output.prompt].forced = dc_json_to_ints(ids);
    }

    *out = (dc_replay){ 0 };
    if (dc_session_run(&out->own, s, &job, "auditing", run->id, &out->why_not) == DC_OK)
        out->outcome = &out->own;
    if (out->outcome && audits) {
        dc_outcome_release(&run->replay);
        run->replay = out->own;
        run->n_audited_passes = n_passes;
        out->own = (dc_outcome){ 0 };
        out->outcome = &run->replay;
        dc_result_add_audit(s->result, run->json, dc_json_at(run->replay.json, "audit"));
    }
    if (out->outcome) find_row(out, lead, side);
    if (out->outcome && out->row && forced.n)
        json_object_set_new(
            lead->finding, "forced",
            describe_forced((dc_track){ out->outcome->recording, request }, &forced));
    free(forced.at);
}
