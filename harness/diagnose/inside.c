#include "harness/diagnose/inside.h"

#include "audit/envelope.h"
#include "harness/compare/growth.h"
#include "harness/diagnose/widen.h"
#include "harness/runner/evidence.h"

enum { MOST_TRIES = 3 };

static const double WIDE_GAP = 1e-3;  /* between logprobs that a sampler took from fp64 */
static const double ROUNDINGS = 16;   /* by which two sound rows can be apart */
static const double FAR_SMALLER = 16; /* a rerun's gap, if it lacks some cause of the finding */

typedef struct {
    dc_runner *r;
    dc_finding *f;
    const dc_finding *focus; /* whose place a replay is to judge, or NULL */
    dc_run *runs[2];         /* the latest that were made */
    dc_error why;
} inquiry;

static dc_side side_of(const inquiry *q, const dc_finding *f, int side)
{
    return dc_runner_side(q->r, dc_runner_run_of(q->r, f, side), f->ids[side].pass,
                          f->ids[side].prompt);
}

static dc_status launch(inquiry *q, dc_run *run, int n_passes, bool restarts)
{
    static const char *const purposes[] = {
        [DC_REPLAY] = "judging", [DC_WIDENED] = "widening", [DC_RECORDED] = "looking inside"
    };
    if (!dc_runner_has_time(q->r)) return dc_fail(&q->why, "the time budget ran out");
    dc_job job = dc_runner_job(q->r, run, n_passes);
    job.restarts |= restarts;
    if (run->role == DC_REPLAY && q->focus) {
        dc_track track = side_of(q, q->focus, DC_AGAINST).track;
        job.focus = q->focus->place.tensor;
        job.captured = (dc_ints){ track.tokens.at, DC_MIN(track.n_prompt, track.tokens.n) };
        job.capture =
            (dc_capture_order){ DC_CAPTURE_STREAM,
                                .stride = DC_CEIL_DIV(track.tokens.n, DC_MAX_GROWTH_POSITIONS) };
    }
    return dc_runner_launch(q->r, run, &job, purposes[run->role], &q->why);
}

/* A run that was made in that role for another finding is used again, if it `may_keep` it. */
static dc_run *variant_of(inquiry *q, dc_run *run, dc_run_role role, dc_probing probing,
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

/* Makes both sides again, until the variation has taken place. */
static dc_status rerun(inquiry *q, dc_run_role role, dc_probing probing, bool may_keep)
{
    dc_run *against = dc_runner_run_of(q->r, q->f, DC_AGAINST),
           *own = dc_runner_run_of(q->r, q->f, DC_RUN);
    int n_passes = dc_runner_n_passes(q->r, own);
    dc_run *first = own == against ? NULL : variant_of(q, against, role, probing, may_keep);
    if (first && !first->outcome.json) DC_TRY(launch(q, first, 1, false));
    for (int n_tries = 0; n_tries < MOST_TRIES; n_tries++) {
        dc_run *run = q->runs[DC_RUN] = variant_of(q, own, role, probing, may_keep && !n_tries);
        q->runs[DC_AGAINST] = first ? first : run;
        if (first && run != own) run->against = first;
        if (first && run != own && run->scored == against) run->scored = first;
        if (dc_runner_n_passes(q->r, run) < n_passes)
            DC_TRY(launch(q, run, n_passes, dc_streq(q->f->axis, "restarts")));
        if (!dc_setting_find(q->f->axis) || dc_took_place(q->r, run, &q->why)) return DC_OK;
    }
    return dc_fail(&q->why, "the variation did not take place again: %s", q->why.message);
}

/* Of the latest runs. Timing has a say, so they are made again while they agree. */
static dc_status find_again(dc_finding **out, inquiry *q, dc_run_role role, dc_probing probing)
{
    *out = NULL;
    for (int n_tries = 0; n_tries < MOST_TRIES && !*out; n_tries++) {
        DC_TRY(rerun(q, role, probing, n_tries == 0));
        *out = dc_runner_compare(q->r, q->runs[DC_AGAINST], q->runs[DC_RUN], q->f->axis);
        if (!*out || !(*out)->is_hidden || q->f->is_hidden) continue;
        dc_finding_free(*out);
        *out = NULL;
    }
    return DC_OK;
}

/* The finding keeps its own outputs, and takes the rest from what a rerun showed. Frees that. */
static void adopt(inquiry *q, dc_finding *seen)
{
    static const char *const keys[] = { "in_prompt", "module", "elements",     "growth", "aten",
                                        "cause",     "audit",  "accounted",    "kernel", "missing",
                                        "spread",    "steps",  "widened_error" };
    dc_finding *f = q->f;
    for (int i = 0; i < DC_COUNT(keys); i++) {
        json_object_del(f->details, keys[i]);
        json_object_set(f->details, keys[i], json_object_get(seen->details, keys[i]));
    }
    const json_t *probe = dc_json_at(dc_runner_run_of(q->r, seen, DC_RUN)->outcome.json, "probe");
    dc_finding_add(f, "inside",
                   json_pack("{sO si sO*}", "engine", dc_json_at(probe, "engine"), "prompt",
                             seen->ids[DC_RUN].prompt, "added_flags",
                             dc_json_at(probe, "added_flags")));
    DC_SWAP(f->place, seen->place);
    DC_SWAP(f->pins, seen->pins);
    DC_SWAP(f->op_dump, seen->op_dump);
    f->dumps_script = seen->dumps_script;
    f->facts = seen->facts;
    f->guilty = seen->guilty;
    f->was_seen_inside = f->place.tensor;
    dc_finding_free(seen);
}

/* For a difference that eager mode does not have. */
static void blame_the_launch(inquiry *q, const json_t *flags)
{
    dc_finding *left = NULL;
    bool has_choice = dc_json_bool(q->runs[DC_RUN]->outcome.json, "probe.can_keep_compiling"),
         is_told = !has_choice || find_again(&left, q, DC_REPLAY, DC_WITHOUT_GRAPHS) == DC_OK;
    const char *culprit = !is_told ? "compilation or graphs" : left ? "compilation" : "graphs";
    dc_finding_add(q->f, "not_in_eager_mode",
                   json_pack("{sO ss}", "flags", flags, "cause", culprit));
    dc_finding_lacks(q->f, "no probe can see inside compiled code or graphs");
    dc_finding_free(left);
}

/* NULL if the finding says why it cannot be located. */
static dc_finding *locate(inquiry *q)
{
    for (int side = 0; side < 2; side++) {
        dc_run *run = dc_runner_run_of(q->r, q->f, side);
        if (!run->recorded && run->outcome.recording &&
            dc_json_bool(run->outcome.json, "probe.eager"))
            run->recorded = run;
    }
    dc_finding *seen;
    if (find_again(&seen, q, DC_RECORDED, DC_PROBED_EAGERLY) != DC_OK) {
        dc_finding_lacks(q->f, "the server could not be looked into: %s", q->why.message);
        return NULL;
    }
    const json_t *flags = dc_json_at(q->runs[DC_RUN]->outcome.json, "probe.added_flags");
    if (!seen && flags) blame_the_launch(q, flags);
    if (!seen && !flags)
        dc_finding_lacks(q->f, "it did not come back in %d runs with the probe", MOST_TRIES);
    return seen;
}

/* Tensors aside, since no probe sees what becomes of a token once it is chosen. */
static bool replies_differ(const inquiry *q)
{
    dc_comparison c = { dc_runner_terms(q->r, q->runs[DC_AGAINST], q->runs[DC_RUN], q->f->axis) };
    c.terms.rule.compare.tolerance = fmax(c.terms.rule.compare.tolerance, WIDE_GAP);
    c.terms.rule.skipped |= DC_FIELD_MARGINS;
    for (int i = 0; i < q->runs[DC_RUN]->outcome.outputs.n; i++) {
        dc_output_id id = dc_runner_id(q->r, q->runs[DC_RUN], i);
        dc_side a = dc_runner_side(q->r, q->runs[DC_AGAINST], 0, id.prompt),
                b = dc_runner_side(q->r, q->runs[DC_RUN], id.pass, id.prompt);
        a.track = b.track = (dc_track){ 0 };
        dc_comparison_add(&c, a, b, &(dc_error){ "" });
    }
    dc_finding *left = dc_comparison_finish(&c, NULL);
    bool differ = left;
    dc_finding_free(left);
    return differ;
}

/* A probe that pins each op in place of widening proves as much, but for kernels that it missed. */
static void judge_pinned(const inquiry *q, dc_finding *left)
{
    if (!left->place.tensor || left->facts.is_in_sampler || left->facts.survives_widening) return;
    left->facts.survives_widening = !left->is_hidden;
    for (int side = 0; side < 2; side++) {
        const json_t *probe = dc_json_at(q->runs[side]->outcome.json, "probe"),
                     *kernel = json_object_get(dc_json_at(probe, "opaque"), left->place.tensor);
        if (dc_json_bool(probe, "exact") && !kernel) continue;
        left->facts.survives_widening = false;
        dc_finding_lacks(left, "the probe can neither pin nor judge %s",
                         json_is_string(kernel) ? json_string_value(kernel) : "the kernel there");
    }
}

/* Returns what is left of `seen` once rounding is gone; or NULL, and then that has its facts. */
static dc_finding *widen(inquiry *q, dc_finding *seen)
{
    if (rerun(q, DC_WIDENED, DC_PROBED_EAGERLY, true) != DC_OK) {
        dc_finding_lacks(seen, "the runs could not be made in fp64: %s", q->why.message);
        return NULL;
    }
    if (dc_convict_kernel(q->r, seen, q->runs)) return NULL;
    dc_finding *left = dc_runner_compare(q->r, q->runs[DC_AGAINST], q->runs[DC_RUN], q->f->axis);
    if (left) judge_pinned(q, left);
    if (dc_finding_counts(left)) return left;
    dc_finding_free(left);
    if (replies_differ(q)) {
        seen->facts.is_accounted_for = DC_NO;
        dc_finding_lacks(seen,
                         "in fp64 the logits agree and the replies do not, so some cause lies "
                         "after the model");
        return NULL;
    }
    seen->facts.is_accounted_for = DC_YES;
    return NULL;
}

/* A difference of the latest replays at the place that they judged, in the prompt that they
 * captured; or NULL. */
static dc_finding *difference_at_focus(const inquiry *q)
{
    const dc_finding *focus = q->focus;
    for (int pass = 0; pass < dc_runner_n_passes(q->r, q->runs[DC_RUN]); pass++) {
        dc_comparison c = { dc_runner_terms(q->r, q->runs[DC_AGAINST], q->runs[DC_RUN],
                                            focus->axis) };
        dc_comparison_add(
            &c, dc_runner_side(q->r, q->runs[DC_AGAINST], 0, focus->ids[DC_AGAINST].prompt),
            dc_runner_side(q->r, q->runs[DC_RUN], pass, focus->ids[DC_RUN].prompt),
            &(dc_error){ "" });
        dc_finding *f = dc_comparison_finish(&c, NULL);
        if (f && dc_streq(f->place.tensor, focus->place.tensor)) return f;
        dc_finding_free(f);
    }
    return NULL;
}

/* Its kernels are sound, but the code between them may not be, and may not have struck in fp64. */
static void measure(const inquiry *q, dc_finding *f)
{
    dc_track a = side_of(q, f, DC_AGAINST).track, b = side_of(q, f, DC_RUN).track;
    dc_site site = { f->place.tap, f->place.position, f->place.version },
            other = dc_site_in(&b, a.graph, site);
    const float *x = dc_track_row(&a, site).values, *y = dc_track_row(&b, other).values;
    int width = a.graph->taps.at[site.tap].width, column = 0,
        n_shards = dc_json_int(json_array_get(b.about, other.tap), "shards");
    while (x && y && column + 1 < width && dc_bits(x[column]) == dc_bits(y[column]))
        column++;
    if (n_shards > 1) f->place.rank = column / DC_MAX(width / n_shards, 1);
    double error = x && y ? dc_gap_relative(dc_gap_of(x, y, width)) : NAN,
           bound = ROUNDINGS * dc_rounding_unit(DC_BF16);
    f->facts.jumps = !(error <= bound);
    if (f->facts.jumps)
        dc_finding_lacks(f, "in fp64 the runs agreed, but here that row is off by %.2g of its size",
                         error);
    dc_location l = dc_locate(&a, &b, (dc_search){ .measures = true });
    dc_finding_add(f, "growth", json_incref(l.growth));
    dc_location_release(&l);
}

/* Takes `seen` over, and returns the difference that the replays had and judged, if they did. */
static dc_finding *replay(inquiry *q, dc_finding *seen)
{
    dc_finding *judged = NULL;
    for (int n_tries = 0; n_tries < MOST_TRIES && !judged; n_tries++) {
        q->focus = seen;
        if (rerun(q, DC_REPLAY, DC_PROBED_EAGERLY, false) != DC_OK) break;
        dc_error_set(&q->why, "its first tensor was another each time");
        if ((judged = difference_at_focus(q))) break;
        dc_finding *moved =
            dc_runner_compare(q->r, q->runs[DC_AGAINST], q->runs[DC_RUN], seen->axis);
        if (moved && moved->place.tensor) DC_SWAP(seen, moved);
        dc_finding_free(moved);
    }
    if (!judged) {
        dc_finding_lacks(seen, "in fp64 the runs agree, but that row could not be judged: %s",
                         q->why.message);
        return seen;
    }
    dc_finding_free(seen);
    judged->facts.is_accounted_for = DC_YES;
    dc_finding_add(judged, "accounted", json_pack("{s[] sb}", "pinned", "widened", true));
    measure(q, judged);
    dc_judge_kernels(q->r, judged, q->runs);
    return judged;
}

dc_finding *dc_judge_inside(dc_runner *r, dc_finding *f)
{
    inquiry q = { r, f };
    if (f->kind != DC_FOUND_DIFFERENCE || dc_finding_class(f) != DC_UNKNOWN) return f;
    dc_finding *seen = locate(&q);
    if (!seen) return f;
    double gap = seen->max_gap;
    dc_finding *left = dc_finding_class(seen) == DC_UNKNOWN ? widen(&q, seen) : NULL;
    if (left) {
        DC_SWAP(seen, left);
        dc_finding_set_aside(left);
        json_object_set(f->details, "first_difference",
                        left->place.tensor ? dc_json_at(left->details, "first_difference") : NULL);
        dc_finding_free(left);
    } else if (seen->facts.is_accounted_for == DC_YES && seen->place.tensor) {
        seen = replay(&q, seen);
    }
    if (dc_finding_class(seen) == DC_REORDERING && f->max_gap > FAR_SMALLER * gap) {
        seen->facts.is_accounted_for = DC_NO;
        dc_finding_lacks(seen,
                         "what the probe saw is rounding, but that moved logprobs by %.2g, and at "
                         "first they moved by %.2g",
                         gap, f->max_gap);
    }
    adopt(&q, seen);
    return f;
}
