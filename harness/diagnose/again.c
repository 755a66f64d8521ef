#include "harness/diagnose/again.h"

#include "harness/compare/growth.h"
#include "harness/runner/evidence.h"

const char *const dc_step_kinds[] = { "a prompt that shared a step",
                                      "a step in which several requests decode",
                                      "a step that mixes decoding with a prompt",
                                      "a prompt from the cache" };

static dc_status launch(dc_inquiry *q, dc_run *run, int n_passes, bool restarts)
{
    static const char *const purposes[] = {
        [DC_REPLAY] = "auditing", [DC_WIDENED] = "widening", [DC_RECORDED] = "looking inside"
    };
    if (!dc_runner_has_time(q->r)) return dc_fail(&q->why, "the time budget ran out");
    dc_job job = dc_runner_job(q->r, run, n_passes);
    job.restarts |= restarts;
    if (run->role == DC_REPLAY && q->focus) {
        dc_track track = dc_runner_side_of(q->r, q->focus, DC_AGAINST).track;
        job.focus = q->focus->place.tensor;
        job.captured = (dc_ints){ track.tokens.at, DC_MIN(track.n_prompt, track.tokens.n) };
        job.capture =
            (dc_capture_order){ DC_CAPTURE_STREAM,
                                .stride = DC_CEIL_DIV(track.tokens.n, DC_MAX_GROWTH_POSITIONS) };
    }
    return dc_runner_launch(q->r, run, &job, purposes[run->role], &q->why);
}

static dc_run *variant_of(dc_inquiry *q, dc_run *run, dc_run_role role, dc_probing probing,
                          bool may_keep)
{
    dc_run **kept = role == DC_WIDENED    ? &run->widened
                    : role == DC_RECORDED ? &run->recorded
                                          : NULL;
    if (may_keep && kept && *kept) return *kept;
    dc_run *variant = dc_runner_add_like(q->r, run, role);
    variant->settings.probing = probing;
    variant->settings.torch.widen |= role == DC_WIDENED;
    if (kept) *kept = variant;
    return variant;
}

dc_status dc_run_again(dc_inquiry *q, dc_run_role role, dc_probing probing, bool may_keep)
{
    dc_run *against = dc_runner_run_of(q->r, q->f, DC_AGAINST),
           *own = dc_runner_run_of(q->r, q->f, DC_RUN);
    int n_passes = dc_runner_n_passes(q->r, own);
    dc_run *first = own == against ? NULL : variant_of(q, against, role, probing, may_keep);
    if (first && !first->outcome.json) DC_TRY(launch(q, first, 1, false));
    for (int n_tries = 0; n_tries < DC_MOST_TRIES; n_tries++) {
        dc_run *run = q->runs[DC_RUN] = variant_of(q, own, role, probing, may_keep && !n_tries);
        q->runs[DC_AGAINST] = first ? first : run;
        if (first && run != own) run->against = first;
        if (first && run != own && run->scored == against) run->scored = first;
        if (dc_runner_n_passes(q->r, run) < n_passes)
            DC_TRY(launch(q, run, n_passes, dc_streq(q->f->axis, "restarts")));
        if (!dc_setting_find(q->f->axis) || dc_took_place(q->r, run, &q->why)) return DC_OK;
    }
    return dc_fail(&q->why, "the varied setting had no effect in the rerun: %s", q->why.message);
}

dc_status dc_find_again(dc_finding **out, dc_inquiry *q, dc_run_role role, dc_probing probing)
{
    *out = NULL;
    for (int n_tries = 0; n_tries < DC_MOST_TRIES && !*out; n_tries++) {
        DC_TRY(dc_run_again(q, role, probing, n_tries == 0));
        *out = dc_runner_compare(q->r, q->runs[DC_AGAINST], q->runs[DC_RUN], q->f->axis);
        if (!*out || !(*out)->is_hidden || q->f->is_hidden) continue;
        dc_finding_free(*out);
        *out = NULL;
    }
    return DC_OK;
}

unsigned dc_kinds_of_steps(const dc_runner *r, const dc_run *run)
{
    unsigned kinds = 0;
    for (int i = 0; i < run->outcome.outputs.n; i++) {
        dc_output_id id = dc_runner_id(r, run, i);
        dc_track track = dc_runner_side(r, run, id.pass, id.prompt).track;
        for (int position = 0; position < track.tokens.n; position++) {
            dc_row row = dc_track_row(&track, (dc_site){ 0, position });
            int kind = row.is_inherited                         ? 3
                       : position < track.n_prompt              ? 0
                       : row.n_step_rows == row.n_step_requests ? 1
                                                                : 2;
            if (row.is_inherited || row.n_step_requests > 1) kinds |= 1U << kind;
        }
    }
    return kinds;
}
