#include "harness/diagnose/inside.h"

#include "audit/envelope.h"
#include "harness/compare/growth.h"
#include "harness/diagnose/again.h"
#include "harness/diagnose/widen.h"

static const double WIDE_GAP = 1e-3;  /* between logprobs that a sampler took from fp64 */
static const double ROUNDINGS = 16;   /* by which two sound rows can be apart */
static const double LARGE_LOGIT = 32; /* whose last bit any rounding may turn */
static const double FAR_SMALLER = 8;  /* a rerun's gap, if it lacks some cause of the finding */

/* The finding keeps its own outputs, and takes the rest from what a rerun showed. Frees that. */
static void adopt(dc_inquiry *q, dc_finding *seen)
{
    static const char *const keys[] = {
        "in_prompt", "module", "elements",      "growth",           "aten",
        "cause",     "audit",  "accounted",     "kernel",           "missing",
        "spread",    "steps",  "widened_error", "first_difference", "weight"
    };
    dc_finding *f = q->f;
    for (int i = 0; i < DC_COUNT(keys); i++) {
        json_object_del(f->details, keys[i]);
        json_object_set(f->details, keys[i], json_object_get(seen->details, keys[i]));
    }
    const json_t *probe = dc_json_at(dc_runner_run_of(q->r, seen, DC_RUN)->outcome.json, "probe");
    f->needed_eager_mode =
        dc_json_at(probe, "added_flags") &&
        !dc_json_at(dc_runner_run_of(q->r, f, DC_RUN)->outcome.json, "probe.added_flags");
    dc_finding_add(f, "inside",
                   json_pack("{sO si sO*}", "engine", dc_json_at(probe, "engine"), "prompt",
                             seen->ids[DC_RUN].prompt, "added_flags",
                             f->needed_eager_mode ? dc_json_at(probe, "added_flags") : NULL));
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
static void blame_the_launch(dc_inquiry *q, const json_t *flags)
{
    dc_finding *left = NULL;
    bool has_choice = dc_json_bool(q->runs[DC_RUN]->outcome.json, "probe.can_keep_compiling"),
         is_told = !has_choice || dc_find_again(&left, q, DC_REPLAY, DC_WITHOUT_GRAPHS) == DC_OK;
    const char *culprit = !is_told ? "compilation or graphs" : left ? "compilation" : "graphs";
    dc_finding_add(q->f, "not_in_eager_mode",
                   json_pack("{sO ss}", "flags", flags, "cause", culprit));
    dc_finding_lacks(q->f, "no probe can see inside compiled code or graphs");
    dc_finding_free(left);
}

/* NULL if the finding says why it cannot be located. */
static dc_finding *locate(dc_inquiry *q)
{
    for (int side = 0; side < 2; side++) {
        dc_run *run = dc_runner_run_of(q->r, q->f, side);
        if (!run->recorded && run->outcome.recording &&
            dc_json_bool(run->outcome.json, "probe.eager"))
            run->recorded = run;
    }
    dc_finding *seen;
    if (dc_find_again(&seen, q, DC_RECORDED, DC_PROBED_EAGERLY) != DC_OK) {
        dc_finding_lacks(q->f, "the probe could not record the server's tensors: %s",
                         q->why.message);
        return NULL;
    }
    const json_t *flags = dc_json_at(q->runs[DC_RUN]->outcome.json, "probe.added_flags");
    if (!seen && flags) blame_the_launch(q, flags);
    if (!seen && !flags)
        dc_finding_lacks(q->f, "the difference did not recur in %d runs with the probe",
                         DC_MOST_TRIES);
    return seen;
}

/* Tensors aside, since no probe sees what becomes of a token once it is chosen. */
static bool replies_differ(const dc_inquiry *q)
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

/* NULL if nothing but a bug can leave a difference there. A probe that pins each op, in place of
 * widening, keeps the roundings between them, and those depend on the launch. */
static const char *excuse_for(const dc_inquiry *q, const dc_finding *left)
{
    dc_track a = dc_runner_side_of(q->r, left, DC_AGAINST).track,
             b = dc_runner_side_of(q->r, left, DC_RUN).track;
    if (a.dtype != b.dtype) return "weights that are rounded to two dtypes";
    if (a.is_sketched) return NULL;
    if (dc_starts_with(left->axis, DC_VARS_PREFIX))
        return "two launches, which may round their weights or caches otherwise";
    for (int side = 0; side < 2; side++) {
        const json_t *probe = dc_json_at(q->runs[side]->outcome.json, "probe"),
                     *kernel = json_object_get(dc_json_at(probe, "opaque"), left->place.tensor);
        if (json_is_string(kernel)) return json_string_value(kernel);
        if (!dc_json_bool(probe, "exact")) return "pins that are not exact";
    }
    return NULL;
}

static void judge_what_is_left(const dc_inquiry *q, dc_finding *left)
{
    if (!left->place.tensor || left->facts.is_in_sampler || left->is_hidden) return;
    const char *excuse = excuse_for(q, left);
    left->facts.survives_widening = !excuse;
    if (!excuse) dc_name_other_weight(q->r, left);
    if (!excuse) return;
    json_object_del(left->details, "widened_error");
    dc_finding_lacks(left, "without rounding the runs still differ, but that may come from %s",
                     excuse);
}

/* True if the latest widened runs show more than rounding: in *left, or else in `seen` itself. */
static bool is_left(dc_finding **left, const dc_inquiry *q, dc_finding *seen)
{
    if (dc_convict_kernel(q->r, seen, q->runs)) return true;
    *left = dc_runner_compare(q->r, q->runs[DC_AGAINST], q->runs[DC_RUN], q->f->axis);
    if (*left) judge_what_is_left(q, *left);
    if (dc_finding_counts(*left)) return true;
    dc_finding_free(*left);
    *left = NULL;
    if (!replies_differ(q)) return false;
    seen->facts.is_accounted_for = DC_NO;
    dc_finding_lacks(
        seen,
        "in fp64 the logits agree and the replies do not, so some cause lies after the model");
    return true;
}

/* Returns what is left of `seen` once rounding is gone; or NULL, and then that has its facts. A bug
 * may need a step of one kind, so the widened runs must have each kind that the recorded one had.
 */
static dc_finding *widen(dc_inquiry *q, dc_finding *seen)
{
    unsigned lacking = dc_kinds_of_steps(q->r, dc_runner_run_of(q->r, seen, DC_RUN));
    dc_finding *left = NULL;
    for (int n_tries = 0; n_tries < DC_MOST_TRIES; n_tries++) {
        if (dc_run_again(q, DC_WIDENED, DC_PROBED_EAGERLY, n_tries == 0) != DC_OK) {
            dc_finding_lacks(seen, "the runs could not be made in fp64: %s", q->why.message);
            return NULL;
        }
        if (is_left(&left, q, seen)) return left;
        lacking &= ~dc_kinds_of_steps(q->r, q->runs[DC_RUN]);
        if (!lacking) break;
    }
    if (lacking)
        dc_finding_lacks(seen, "in fp64 the runs agree, but none of them had %s",
                         dc_step_kinds[__builtin_ctz(lacking)]);
    else
        seen->facts.is_accounted_for = DC_YES;
    return NULL;
}

/* A difference of the latest replays at the place that they judged, in the prompt that they
 * captured; or NULL. */
static dc_finding *difference_at_focus(const dc_inquiry *q)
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
static void measure(const dc_inquiry *q, dc_finding *f)
{
    dc_track a = dc_runner_side_of(q->r, f, DC_AGAINST).track,
             b = dc_runner_side_of(q->r, f, DC_RUN).track;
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
    if (l.jump.tap >= 0 && !f->facts.jumps)
        dc_finding_lacks(f, "in fp64 the runs agreed, but here the error jumps to %.2g at %s",
                         l.jump_error, a.graph->taps.at[l.jump.tap].name);
    f->facts.jumps |= l.jump.tap >= 0;
    dc_location_release(&l);
}

/* A fault that struck at first, and never again, shows only in the size of what it did. */
static bool is_as_large(dc_inquiry *q, const dc_finding *again)
{
    double of_a_logit =
        LARGE_LOGIT * 2 * dc_rounding_unit(dc_runner_side_of(q->r, again, DC_RUN).track.dtype);
    dc_error_set(&q->why, "a rerun moved logprobs by %.2g, and at first they moved by %.2g",
                 again->max_gap, q->f->max_gap);
    return q->f->max_gap <= FAR_SMALLER * fmax(again->max_gap, WIDE_GAP) + of_a_logit;
}

/* Takes `seen` over, and returns the difference that the replays had and judged, if they did. */
static dc_finding *replay(dc_inquiry *q, dc_finding *seen)
{
    dc_finding *judged = NULL;
    for (int n_tries = 0; n_tries < 2 * DC_MOST_TRIES && !judged; n_tries++) {
        q->focus = seen;
        if (dc_run_again(q, DC_REPLAY, DC_PROBED_EAGERLY, false) != DC_OK) break;
        if (dc_convict_kernel(q->r, seen, q->runs)) return seen;
        dc_finding *again =
            dc_runner_compare(q->r, q->runs[DC_AGAINST], q->runs[DC_RUN], seen->axis);
        dc_error_set(&q->why, "the reruns agreed");
        if (again && again->place.tensor && is_as_large(q, again)) {
            dc_error_set(&q->why, "the first tensor to differ changed from run to run");
            judged = difference_at_focus(q);
            if (!judged && dc_streq(again->place.tensor, seen->place.tensor))
                DC_SWAP(judged, again);
            if (!judged) DC_SWAP(seen, again);
        }
        dc_finding_free(again);
    }
    if (!judged) {
        dc_finding_lacks(seen, "in fp64 the runs agree, but that row could not be checked: %s",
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
    dc_inquiry q = { r, f };
    if (f->kind != DC_FOUND_DIFFERENCE || dc_finding_class(f) != DC_UNKNOWN) return f;
    dc_finding *seen = locate(&q);
    if (!seen) return f;
    dc_finding *left = dc_finding_class(seen) == DC_UNKNOWN ? widen(&q, seen) : NULL;
    if (left) {
        DC_SWAP(seen, left);
        dc_finding_set_aside(left);
        json_object_set(seen->details, "first_difference",
                        left->place.tensor ? dc_json_at(left->details, "first_difference") : NULL);
        dc_finding_free(left);
    } else if (seen->facts.is_accounted_for == DC_YES && seen->place.tensor) {
        seen = replay(&q, seen);
    }
    adopt(&q, seen);
    return f;
}
