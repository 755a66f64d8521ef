/* The sentences about one finding: its class and cause, its place, what came of it, what to do. */
#include "harness/report/gap_words.h"
#include "harness/result/output.h"

#include <string.h>

static bool is(const json_t *finding, const char *key, const char *value)
{
    return dc_streq(dc_json_string(finding, key), value);
}

static double number_at(const json_t *value, const char *list, size_t i)
{
    return dc_json_to_double(json_array_get(dc_json_at(value, list), i));
}

/* NULL for a difference between two outputs. */
static const char *anomaly_of(const json_t *finding)
{
    return is(finding, "kind", "not_finite")       ? "a NaN or an infinity"
           : is(finding, "kind", "ranks_disagree") ? "ranks that disagree"
           : is(finding, "kind", "audit")          ? "an op outside its rounding bound"
                                                   : NULL;
}

static bool is_probed(const json_t *f)
{
    return dc_json_at(f, "steps") || dc_json_at(f, "inside");
}

/* Its tensor is one number that stands for a token, or for an ending. */
static bool is_choice(const json_t *f)
{
    return is(f, "op", "sample") || is(f, "op", "append") || is(f, "op", "stop");
}

static bool is_after_logits(const json_t *f)
{
    return is_choice(f) || is(f, "op", "scores") || is(f, "op", "logprob");
}

char *dc_words_finding_headline(const json_t *f, const char *compared)
{
    if (is(f, "kind", "mismatch")) return dc_words_gap_headline(dc_json_at(f, "mismatch"));
    if (is(f, "class", "bug") && is_after_logits(f)) compared = "output";
    const char *run = dc_json_string(f, "run"), *tensor = dc_json_string(f, "tensor");
    dc_text text = { 0 };
    if (anomaly_of(f))
        dc_text_printf(&text, "%s has %s", run, anomaly_of(f));
    else if (is(f, "axis", "reference") || dc_words_is_diff(dc_json_string(f, "axis")))
        dc_text_printf(&text, "%s differs from %s", run,
                       is(f, "axis", "reference") ? "the reference" : dc_json_string(f, "against"));
    else if (dc_json_bool(f, "outputs_agree"))
        dc_text_printf(&text, "%s changes tensors, though not yet the %s", run, compared);
    else if (is(f, "class", "sampling"))
        dc_text_printf(&text, "%s changes the tokens, from equal %s", run,
                       *tensor ? "logits" : compared);
    else if (is(f, "against", run))
        dc_text_printf(&text, "the %s of one prompt differ within %s", dc_json_string(f, "axis"),
                       run);
    else
        dc_text_printf(&text, "%s changes the %s", run, compared);
    if (*tensor && !anomaly_of(f) && is(f, "class", "bug"))
        dc_text_printf(&text, ", by a bug%s%s at %s", is(f, "side", "against") ? " of " : "",
                       is(f, "side", "against") ? dc_json_string(f, "against") : "", tensor);
    else if (dc_json_at(f, "beyond_rounding"))
        dc_text_printf(&text,
                       dc_json_at(f, "beyond_rounding.error") ? ", with a jump in error at %s"
                                                              : ", beyond rounding at %s",
                       tensor);
    else if (*tensor && !is(f, "class", "sampling"))
        dc_text_printf(&text, "%s, first at %s", is(f, "class", "reordering") ? " by rounding" : "",
                       tensor);
    if (dc_json_bool(f, "excused") && is(f, "class", "unknown"))
        dc_text_puts(&text, "; its cause is unknown");
    return dc_words_visible(dc_text_take(&text));
}

char *dc_words_side(const json_t *finding, int side)
{
    const char *axis = dc_json_string(finding, "axis");
    if (dc_streq(axis, "repeats") && is(finding, "against", dc_json_string(finding, "run")))
        return dc_format("pass %d", side ? dc_json_int(finding, "pass") : 0);
    if (dc_streq(axis, "copies"))
        return dc_format("prompt %d", dc_json_int(finding, side ? "prompt" : "against_prompt"));
    return dc_words_value(dc_json_at(finding, side ? "run" : "against"));
}

char *dc_words_finding_title(const json_t *f)
{
    enum { MAX_NAMED = 3 };
    if (is(f, "kind", "mismatch")) return dc_words_gap_title(dc_json_at(f, "mismatch"));
    const json_t *runs = dc_json_at(f, "runs");
    int n_differing = dc_json_int(f, "outputs.differing"), n = dc_json_int(f, "outputs.compared");
    dc_text text = { 0 };
    dc_text_puts(&text, dc_json_string(f, "run"));
    if (anomaly_of(f))
        dc_text_printf(&text, ": %s", anomaly_of(f));
    else if (is(f, "against", dc_json_string(f, "run")) && !n_differing)
        dc_text_printf(&text, ": its %s", dc_json_string(f, "axis"));
    else if (is(f, "against", dc_json_string(f, "run")))
        dc_text_printf(&text, ": %d of %d %s differ from the first", n_differing, n,
                       dc_json_string(f, "axis"));
    else
        dc_text_printf(&text, " against %s", dc_json_string(f, "against"));
    if (n > 1 && n_differing && !is(f, "against", dc_json_string(f, "run")))
        dc_text_printf(&text, ": %d of %d %s differ", n_differing, n,
                       dc_json_at(f, "flaky") && (!dc_json_at(f, "tensor") || is_probed(f))
                           ? "outputs"
                           : "prompts");
    if (n != 1) dc_text_printf(&text, "; prompt %d", dc_json_int(f, "prompt"));
    for (size_t i = 1; i < DC_MIN(json_array_size(runs), MAX_NAMED + 1); i++)
        dc_text_printf(&text, "%s%s", i == 1 ? "; the same in " : ", ", dc_words_item(runs, i));
    if (json_array_size(runs) > MAX_NAMED + 1)
        dc_text_printf(&text, " and %zu more", json_array_size(runs) - MAX_NAMED - 1);
    return dc_words_visible(dc_text_take(&text));
}

static const char *ending_of(double finish)
{
    static const char *const endings[] = { "gone on", "ended at max_tokens",
                                           "ended at an end token", "ended at a stop string or id",
                                           "been cancelled" };
    return finish >= 0 && finish < DC_COUNT(endings) ? endings[(int)finish] : "ended somehow";
}

static void say_violation(dc_lines *lines, const json_t *f)
{
    const json_t *v = dc_json_at(f, "violation");
    const char *run = is(f, "side", "both") ? "both" : dc_json_string(v, "run");
    double value = dc_json_to_float(dc_json_at(v, "value")), exact = dc_json_number(v, "exact"),
           bound = dc_json_number(v, "bound");
    int column = dc_json_int(v, "column");
    long long n = dc_json_long(v, "elements");
    if (is(f, "op", "kv_write")) {
        DC_SAY(lines, "class",
               "bug in %s: the cache does not hold what was written for this position", run);
        if (dc_json_bool(v, "foreign_prefix"))
            DC_SAY(lines, "cause", "its row was written after other tokens");
        else
            DC_SAY(lines, "cause", "[%d] reads %.9g, and %.9g was written", column, value, exact);
        return;
    }
    if (is(f, "op", "stop")) {
        DC_SAY(lines, "class", "bug in %s: a request did not end as its settings say", run);
        DC_SAY(lines, "cause", "after this token it has %s, where it should have %s",
               ending_of(value), ending_of(exact));
        return;
    }
    if (is(v, "of", "frequency")) {
        DC_SAY(lines, "class",
               "bug in %s: RoPE's frequencies were rounded to %s, an error that grows with the "
               "position",
               run, dc_json_string(v, "frequencies"));
        DC_SAY(lines, "cause", "inv_freq[%d] is %.9g, and the model defines it as %.9g", column,
               value, exact);
        return;
    }
    DC_SAY(lines, "class", "bug in %s: %lld element%s that no rounding explains", run, n,
           dc_plural(n));
    if (dc_json_at(v, "of"))
        DC_SAY(lines, "cause", "it reports %.9g for the top score's %s; the scores give %.9g",
               value, dc_json_string(v, "of"), exact);
    else if (bound > 0)
        DC_SAY(lines, "cause",
               "[%d] is %.9g; its inputs give %.9g in fp64, and rounding can add %.2g", column,
               value, exact, bound);
    else
        DC_SAY(lines, "cause", "[%d] is %.9g; its inputs give exactly %.9g", column, value, exact);
}

static void say_bug_of_module(dc_lines *lines, const json_t *f)
{
    const json_t *kernel = dc_json_at(f, "kernel");
    if (kernel) {
        char *shapes = dc_words_value(dc_json_at(kernel, "shapes"));
        DC_SAY(lines, "class",
               "bug in %s: a kernel's result is too far from what its inputs give in fp64",
               dc_json_string(kernel, "run"));
        if (dc_json_number(kernel, "bound") > 0)
            DC_SAY(lines, "cause", "%s on %s is off by %.2g of its size, and rounding can add %.2g",
                   dc_json_string(kernel, "op"), shapes, dc_json_number(kernel, "error"),
                   dc_json_number(kernel, "bound"));
        free(shapes);
        return;
    }
    if (!dc_json_at(f, "widened_error")) {
        DC_SAY(lines, "class",
               "bug: with every op in one order of summation, the runs still differ");
        return;
    }
    DC_SAY(lines, "class",
           "bug: in fp64, where rounding is gone, the runs still differ, by about %g of that row",
           dc_json_number(f, "widened_error"));
    if (dc_json_at(f, "weight"))
        DC_SAY(lines, "cause", "they do not have the same weights: %s differs",
               dc_json_string(f, "weight"));
}

static void say_aten(dc_lines *lines, const json_t *f)
{
    const json_t *aten = dc_json_at(f, "aten");
    DC_SAY(lines, "cause", "%s in %s gives other bits for the same row", dc_json_string(aten, "op"),
           dc_json_string(aten, "dtype"));
    for (int side = 0; side < 2; side++) {
        char *label = dc_words_side(f, side),
             *shapes = dc_words_value(json_array_get(dc_json_at(aten, "shapes"), side));
        const char *order = dc_words_item(dc_json_at(aten, "orders"), side);
        DC_SAY(lines, label, "on %s%s%s", shapes, *order ? ": " : "", order);
        free(shapes);
        free(label);
    }
}

/* What the reruns showed. */
static void say_account(dc_lines *lines, const json_t *f)
{
    const json_t *account = dc_json_at(f, "accounted");
    if (account && json_object_get(f, "module"))
        DC_SAY(lines, "", "in fp64 nothing is left of it");
    else if (account)
        DC_SAY(lines, "", "%s nothing is left of it%s",
               json_array_size(dc_json_at(account, "pinned")) ? "with every op pinned"
                                                              : "when both round alike",
               dc_json_bool(account, "widened") ? ", and in fp32 every op is within its bound too"
                                                : "");
    if (dc_json_at(account, "why_not_widened"))
        DC_SAY(lines, "", "a very small bug could hide in it, since no run in fp32 was made: %s",
               dc_json_string(account, "why_not_widened"));
    if (dc_json_at(f, "uncovered_by") && !dc_json_at(f, "widened_error"))
        DC_SAY(lines, "", "rounding hid it; all that follows is of a rerun %s",
               is(f, "uncovered_by", "pinning") ? "with every op pinned" : "in fp32");
}

static void say_class(dc_lines *lines, const json_t *f)
{
    bool is_hidden = false;
    for (int side = 0; side < 2; side++)
        is_hidden |= dc_json_bool(json_array_get(dc_json_at(f, "plans"), side), "hidden");
    if (dc_json_at(f, "violation"))
        say_violation(lines, f);
    else if (dc_json_at(f, "replay"))
        DC_SAY(lines, "class",
               "bug in %s: that row is off by %.2g of its size from what the model makes of its "
               "inputs, and rounding can add %.2g",
               is(f, "side", "both") ? "both" : dc_json_string(f, "replay.run"),
               dc_json_number(f, "replay.error"), dc_json_number(f, "replay.bound"));
    else if (dc_json_at(f, "widened_error") || dc_json_at(f, "kernel") ||
             (is(f, "class", "bug") && dc_json_at(f, "inside") && !is_choice(f)))
        say_bug_of_module(lines, f);
    else if (is(f, "kind", "not_finite") && !dc_json_at(f, "tensor"))
        DC_SAY(lines, "class", "bug: a logprob is not finite; in fp16 this can be an overflow");
    else if (is(f, "kind", "not_finite"))
        DC_SAY(lines, "class",
               "bug: all earlier taps were finite; in fp16 this can be an overflow");
    else if (is(f, "kind", "ranks_disagree"))
        DC_SAY(lines, "class", "bug: every rank should have the bits of rank 0 here");
    else if (is(f, "class", "bug") && !json_array_size(dc_json_at(f, "plans")))
        DC_SAY(lines, "class",
               "bug: the sampler's settings are equal, and do not give both results");
    else if (is(f, "class", "bug"))
        DC_SAY(lines, "class", "bug: equal inputs and equal plans gave different results");
    else if (dc_json_at(f, "temperature"))
        dc_words_reference_temperature(lines, f);
    else if (is(f, "class", "sampling") && dc_json_at(f, "first_difference") &&
             !is(dc_json_at(f, "first_difference"), "tensor", dc_json_string(f, "tensor")))
        DC_SAY(lines, "class",
               "sampling: the logits differ too, but that is not why the tokens part");
    else if (is(f, "class", "sampling") &&
             (!dc_json_at(f, "tensor") || dc_json_at(f, "only_rounding")))
        DC_SAY(lines, "class", "sampling: all is equal up to the choice of that token");
    else if (is(f, "class", "reordering") && !dc_json_at(f, "audit"))
        DC_SAY(lines, "class",
               "reordering: every op that was judged is within its envelope around fp64");
    else if (is(f, "class", "sampling"))
        DC_SAY(lines, "class", "sampling: the logits are equal, and %s",
               dc_json_at(f, "steps") ? "the server draws otherwise"
                                      : "the sampler's settings are not");
    else if (is(f, "class", "reordering"))
        DC_SAY(
            lines, "class",
            "reordering: both results are within the rounding bound of fp64 (%.2g and %.2g of it)",
            number_at(f, "audit.error_over_bound", 0), number_at(f, "audit.error_over_bound", 1));
    else
        DC_SAY(lines, "class", "unknown%s%s", dc_json_at(f, "missing") ? ": " : "",
               dc_json_string(f, "missing"));
    if (is(f, "class", "reordering") && dc_json_at(f, "audit.bound_over_rms"))
        DC_SAY(lines, "", "the bounds are %.3g%% and %.3g%% of that row's RMS",
               100 * number_at(f, "audit.bound_over_rms", 0),
               100 * number_at(f, "audit.bound_over_rms", 1));
    say_account(lines, f);
    if (is(f, "class", "reordering") && is_hidden)
        DC_SAY(lines, "",
               "a library hides its partial sums, so the bound is that of the worst order");
    if (!is(f, "class", "unknown") && dc_json_at(f, "missing"))
        DC_SAY(lines, "", "%s", dc_json_string(f, "missing"));
    if (dc_json_at(f, "aten")) say_aten(lines, f);
    if (dc_json_at(f, "cause")) DC_SAY(lines, "cause", "%s", dc_json_string(f, "cause"));
}

static void say_plans(dc_lines *lines, const json_t *finding)
{
    for (int side = 0; side < 2 && json_array_size(dc_json_at(finding, "plans")) == 2; side++) {
        const json_t *plan = json_array_get(dc_json_at(finding, "plans"), side);
        char *label = dc_words_side(finding, side);
        int rows = dc_json_int(plan, "rows");
        DC_SAY(lines, label, "%s (%d row%s in the step)", dc_json_string(plan, "description"), rows,
               dc_plural(rows));
        free(label);
    }
}

static void say_elements(dc_lines *lines, const json_t *elements)
{
    const json_t *first = json_array_get(dc_json_at(elements, "first"), 0);
    const json_t *values = dc_json_at(first, "values"), *bits = dc_json_at(first, "bits");
    long long ulps = dc_json_long(first, "ulps");
    DC_SAY(lines, "elements", "%d of %d differ, by at most %.3g in a row whose RMS is %.3g",
           dc_json_int(elements, "differing"), dc_json_int(elements, "width"),
           dc_json_to_float(dc_json_at(elements, "max_gap")),
           dc_json_to_float(dc_json_at(elements, "rms")));
    DC_SAY(lines, "", "[%d] is %.9g (%s) against %.9g (%s), %lld ulp%s apart",
           dc_json_int(first, "index"), dc_json_to_float(json_array_get(values, 0)),
           dc_words_item(bits, 0), dc_json_to_float(json_array_get(values, 1)),
           dc_words_item(bits, 1), ulps, dc_plural(ulps));
}

static void say_other_places(dc_lines *lines, const json_t *f)
{
    const json_t *plans = dc_json_at(f, "first_plan_difference"),
                 *aside = dc_json_at(f, "first_difference");
    bool is_harmless = dc_json_bool(aside, "within_bounds") && dc_json_bool(aside, "plans_differ");
    if (aside && (!is(aside, "tensor", dc_json_string(f, "tensor")) || is_harmless))
        DC_SAY(lines, "also", "their bits first differ at %s, position %d%s",
               dc_json_string(aside, "tensor"), dc_json_int(aside, "position"),
               is_harmless ? ", by harmless rounding" : "");
    size_t i;
    const json_t *lower;
    int below = dc_json_int(aside, "position");
    json_array_foreach (dc_json_at(f, "lower_positions"), i, lower) {
        DC_SAY(lines, "also", "before position %d they differ first at %s, position %d", below,
               dc_json_string(lower, "tensor"), dc_json_int(lower, "position"));
        below = dc_json_int(lower, "position");
    }
    if (plans && !is(plans, "tensor", dc_json_string(f, "tensor")) &&
        dc_json_bool(f, "plans_differ"))
        DC_SAY(lines, "earlier",
               "the plans differ from %s (%s) on, but those sums rounded to the same values",
               dc_json_string(plans, "tensor"), dc_json_string(plans, "op"));
}

static void say_place(dc_lines *lines, const json_t *f)
{
    dc_text text = { 0 };
    dc_text_printf(&text, "%s, position %d", dc_json_string(f, "tensor"),
                   dc_json_int(f, "position"));
    if (dc_json_at(f, "in_prompt") && !is_after_logits(f))
        dc_text_puts(&text, dc_json_bool(f, "in_prompt") ? " (in the prompt)" : " (generated)");
    if (*dc_json_string(f, "module"))
        dc_text_printf(&text, ", in the module %s", dc_json_string(f, "module"));
    else if (dc_json_at(f, "op"))
        dc_text_printf(&text, ": %s", dc_json_string(f, "op"));
    if (dc_json_at(f, "rank") && !is_after_logits(f))
        dc_text_printf(&text, " on rank %d", dc_json_int(f, "rank"));
    DC_SAY(lines, "first at", "%s%s", text.bytes,
           dc_json_at(f, "first_difference") || anomaly_of(f) ? "" : ", from equal inputs");
    free(text.bytes);
    dc_words_inside(lines, f);
    if (dc_json_bool(f, "order_assumed"))
        DC_SAY(
            lines, "",
            "the traces do not say in which order their taps ran, so it is assumed from the names");
    if (dc_json_at(f, "beyond_rounding.error"))
        DC_SAY(lines, "jump",
               "its relative error is %.2g, and nothing before it had more than %.2g",
               dc_json_to_double(dc_json_at(f, "beyond_rounding.error")),
               dc_json_number(f, "beyond_rounding.before"));
}

static void say_details(dc_lines *lines, const json_t *f)
{
    if (dc_json_at(f, "elements") && !is_choice(f)) say_elements(lines, dc_json_at(f, "elements"));
    size_t i;
    const json_t *hint;
    json_array_foreach (dc_json_at(f, "hints"), i, hint)
        DC_SAY(lines, "hint", "%s", json_is_string(hint) ? json_string_value(hint) : "");
    say_other_places(lines, f);
}

static void say_logprobs(dc_lines *lines, const json_t *f)
{
    const json_t *logprobs = dc_json_at(f, "logprobs");
    double own = dc_json_to_double(dc_json_at(logprobs, "max_gap")),
           all = dc_json_number(f, "outputs.max_gap");
    bool is_output = dc_json_at(logprobs, "index");
    char position[32] = "";
    if (is_output && dc_json_at(logprobs, "position"))
        snprintf(position, sizeof position, " (position %d)", dc_json_int(logprobs, "position"));
    char values[2][32] = { "none", "none" };
    for (int side = 0; side < 2; side++)
        if (!json_is_null(json_array_get(dc_json_at(logprobs, "values"), side)))
            snprintf(values[side], sizeof values[side], "%.9g",
                     number_at(logprobs, "values", side));
    DC_SAY(lines, "logprobs", "first differ at %s %d%s: %s against %s; the largest gap is %.3g",
           is_output ? "output token" : "prompt position",
           dc_json_int(logprobs, is_output ? "index" : "position"), position, values[0], values[1],
           fmax(own, all));
    if (all > own)
        DC_SAY(lines, "", "that gap is in prompt %d; in this one it is %.3g",
               dc_json_int(f, "outputs.max_gap_prompt"), own);
}

static void say_flakiness(dc_lines *lines, const json_t *f)
{
    enum { MAX_GROUPS = 5 };
    const json_t *flaky = dc_json_at(f, "flaky"), *groups = dc_json_at(flaky, "groups");
    dc_text text = { 0 };
    for (size_t i = 0; i < DC_MIN(json_array_size(groups), MAX_GROUPS); i++) {
        const json_t *group = json_array_get(groups, i);
        dc_text_printf(&text, "%s%.8s x%zu", i ? ", " : "", dc_request_hash(group),
                       json_array_size(dc_json_at(group, "members")));
    }
    DC_SAY(lines, "how often", "%d of %d %s %s; %zu distinct: %s%s",
           dc_json_int(flaky, "differing"), dc_json_int(flaky, "of"), dc_json_string(flaky, "unit"),
           is(flaky, "unit", dc_json_string(f, "axis")) ? "differ from the commonest output"
                                                        : "differ",
           json_array_size(groups), text.size ? text.bytes : "",
           json_array_size(groups) > MAX_GROUPS ? ", ..." : "");
    free(text.bytes);
}

static void say_growth(dc_lines *lines, const json_t *f)
{
    enum { MAX_SHOWN = 6 };
    const char *errors =
        dc_json_at(f, "growth.median_by_layer") ? "growth.median_by_layer" : "growth.by_layer";
    int n = (int)json_array_size(dc_json_at(f, errors)), n_shown = DC_MIN(n, MAX_SHOWN);
    dc_text sizes = { 0 }, layers = { 0 };
    bool grows = false;
    for (int i = 0; i < n_shown; i++) {
        int layer = (int)((long long)i * (n - 1) / DC_MAX(n_shown - 1, 1));
        grows |= number_at(f, errors, layer) != 0;
        dc_text_printf(&sizes, "%s%.2g", i ? ", " : "", number_at(f, errors, layer));
        dc_text_printf(&layers, "%s%d", i ? ", " : "", layer);
    }
    if (grows)
        DC_SAY(lines, "growth", "the stream's relative error is %s after layer%s %s", sizes.bytes,
               dc_plural(n), layers.bytes);
    free(sizes.bytes);
    free(layers.bytes);
    const json_t *experts = dc_json_at(f, "experts");
    if (experts) {
        char *was = dc_words_value(json_array_get(dc_json_at(experts, "ids"), 0)),
             *now = dc_words_value(json_array_get(dc_json_at(experts, "ids"), 1));
        DC_SAY(lines, "experts", "first change at position %d, layer %d: %s becomes %s",
               dc_json_int(experts, "position"), dc_json_int(experts, "layer"), was, now);
        free(was);
        free(now);
    } else if (grows && json_object_get(f, "experts")) {
        DC_SAY(lines, "experts", "no choice has changed yet");
    }
}

static char *token_name(const json_t *token, int side)
{
    const json_t *text = json_array_get(dc_json_at(token, "texts"), side);
    char *shown = dc_words_value(
        json_is_string(text) ? text : json_array_get(dc_json_at(token, "ids"), side));
    char *name = dc_format(json_is_string(text) ? "\"%s\"" : "id %s", shown);
    free(shown);
    return name;
}

static void say_no_token(dc_lines *lines, const json_t *f)
{
    const json_t *first = json_array_get(dc_json_at(f, "texts"), 0),
                 *second = json_array_get(dc_json_at(f, "texts"), 1);
    double n = number_at(f, "lengths", 0), m = number_at(f, "lengths", 1);
    if (n != m && !isnan(n))
        DC_SAY(lines, "tokens", "agree as far as both go, but one output has %g and the other %g",
               n, m);
    else if (!json_equal(dc_json_at(first, "rest"), dc_json_at(second, "rest")) && first)
        DC_SAY(lines, "texts", "part at byte %zu: \"%.20s\" becomes \"%.20s\"",
               json_string_length(dc_json_at(first, "shared")), dc_json_string(first, "rest"),
               dc_json_string(second, "rest"));
    else if (!dc_json_at(f, "part"))
        DC_SAY(lines, "tokens", "none has changed yet");
}

static void say_tokens(dc_lines *lines, const json_t *finding)
{
    const json_t *token = dc_json_at(finding, "token"), *forced = dc_json_at(finding, "forced");
    if (!token) {
        say_no_token(lines, finding);
        return;
    }
    char *was = token_name(token, 0), *is = token_name(token, 1), lead[64] = "";
    if (!isnan(number_at(token, "margins", 0)))
        snprintf(lead, sizeof lead, "; its lead over the next was %.3g",
                 number_at(token, "margins", 0));
    DC_SAY(lines, "tokens", "part at output token %d: %s becomes %s%s", dc_json_int(token, "index"),
           was, is, lead);
    long long n_tied = json_integer_value(json_array_get(dc_json_at(token, "ties"), 0));
    dc_text tied = { 0 };
    for (int i = 0; i < (int)json_array_size(dc_json_at(finding, "tied.ids")); i++) {
        char *name = token_name(dc_json_at(finding, "tied"), i);
        dc_text_printf(&tied, "%s%s", i ? ", " : ": ", name);
        free(name);
    }
    if (n_tied > 1)
        DC_SAY(lines, "", "%lld tokens are tied for the top score there%s", n_tied,
               tied.size ? tied.bytes : "");
    free(tied.bytes);
    if (forced)
        DC_SAY(lines, "", "when both follow the same text, %d of %d choices differ",
               dc_json_int(forced, "differing"), dc_json_int(forced, "tokens"));
    free(was);
    free(is);
}

static void say_values(dc_lines *lines, const char *label, const char *what, const json_t *pair)
{
    char *was = dc_words_value(json_array_get(pair, 0)),
         *now = dc_words_value(json_array_get(pair, 1));
    DC_SAY(lines, label, "%.80s: %.300s becomes %.300s", what, was, now);
    free(was);
    free(now);
}

static void say_output(dc_lines *lines, const json_t *f)
{
    if (dc_json_at(f, "logprobs") && (!dc_json_at(f, "tensor") || is_probed(f)))
        say_logprobs(lines, f);
    if (dc_json_at(f, "outputs.position"))
        DC_SAY(lines, "position",
               "all %zu prompts that differ part at position %d, whatever their lengths",
               json_array_size(dc_json_at(f, "prompts")), dc_json_int(f, "outputs.position"));
    if (dc_json_at(f, "part"))
        say_values(lines, "reply", dc_json_string(f, "part.name"), dc_json_at(f, "part.values"));
    if (dc_json_at(f, "top"))
        say_values(lines, "runner-up", "the best tokens", dc_json_at(f, "top.values"));
    const json_t *finishes = dc_json_at(f, "finishes");
    if (finishes)
        DC_SAY(lines, "finish", "'%s' becomes '%s'", dc_words_item(finishes, 0),
               dc_words_item(finishes, 1));
    if (dc_json_at(f, "margins") && !dc_json_at(f, "tensor"))
        DC_SAY(lines, "runner-up", "output token %d leads by %.9g against %.9g",
               dc_json_int(f, "margins.index"), number_at(f, "margins.values", 0),
               number_at(f, "margins.values", 1));
    if (dc_json_at(f, "token") || (dc_json_at(f, "lengths") && !is(f, "axis", "length")))
        say_tokens(lines, f);
}

char *dc_words_fix(const json_t *fix)
{
    dc_text text = { 0 };
    size_t i;
    const json_t *value;
    const json_t *pins =
        dc_json_at(fix, "in_python") || json_object_get(dc_json_at(fix, "set"), "server.pin")
            ? NULL
            : dc_json_at(fix, "pin");
    json_array_foreach (pins, i, value)
        dc_text_printf(&text, "%s%s", i ? "," : "--set 'engine.pin=[",
                       dc_words_item(dc_json_at(fix, "pin"), i));
    dc_text_puts(&text, i ? "]'" : "");
    const char *key;
    json_object_foreach (dc_json_at(fix, "set"), key, value) {
        char *shown = dc_words_value(value);
        dc_text_printf(&text, "%s--set '%s=%s'", text.size ? " " : "", key, shown);
        free(shown);
    }
    return dc_text_take(&text);
}

static void say_fix(dc_lines *lines, const json_t *f)
{
    const json_t *fix = dc_json_at(f, "fix"), *causes = dc_json_at(f, "causes");
    for (size_t i = 1; i < json_array_size(causes); i++) {
        const json_t *next = json_array_get(causes, i);
        DC_SAY(lines, i == 1 ? "behind it" : "", "%s: %s", dc_json_string(next, "tensor"),
               dc_json_at(next, "cause")    ? dc_json_string(next, "cause")
               : dc_json_at(next, "module") ? "it differs next"
                                            : "it differs under equal plans");
    }
    const json_t *pinned = dc_json_at(f, "pinned");
    if (pinned) {
        char *flags = dc_words_fix(pinned);
        DC_SAY(lines, "confirmed",
               "the runs agree with %s, as do %d other prompts, of which %d differ without it",
               flags, dc_json_int(pinned, "held_out.prompts"),
               dc_json_int(pinned, "held_out.diverged_before"));
        free(flags);
    }
    if (!fix) {
        if (json_array_size(causes) && !pinned)
            DC_SAY(lines, "fix", "no set of pins was seen to make the runs agree");
        return;
    }
    char *flags = dc_words_fix(fix);
    if (dc_json_bool(fix, "workaround"))
        DC_SAY(lines, "avoid it", "%s, confirmed by a run; the kernel still has its bug", flags);
    else if (dc_json_at(fix, "cost"))
        DC_SAY(lines, "fix", "%s, confirmed by a run whose steps took %.2g s instead of %.2g s",
               flags, number_at(fix, "cost.seconds", 1), number_at(fix, "cost.seconds", 0));
    else
        DC_SAY(lines, "fix", "%s, confirmed by a run", flags);
    if (dc_json_at(fix, "start")) DC_SAY(lines, "", "that is: %s", dc_json_string(fix, "start"));
    if (dc_json_at(fix, "in_python"))
        DC_SAY(lines, "", "in your own code: %s", dc_json_string(fix, "in_python"));
    if (dc_json_at(fix, "held_out"))
        DC_SAY(lines, "", "it also holds on %d other prompts, of which %d differ%s without it",
               dc_json_int(fix, "held_out.prompts"), dc_json_int(fix, "held_out.diverged_before"),
               dc_json_int(fix, "held_out.diverged_before") == 1 ? "s" : "");
    if (dc_json_bool(fix, "prevents_variation"))
        DC_SAY(lines, "", "it works by keeping the variation from taking place");
    if (dc_json_at(fix, "still_varies"))
        DC_SAY(lines, "",
               "the plans of %s still differ; these prompts round alike, and others may not",
               dc_json_string(fix, "still_varies"));
    free(flags);
}

static void say_threshold(dc_lines *lines, const json_t *f)
{
    const json_t *threshold = dc_json_at(f, "threshold");
    const char *axis = dc_json_string(f, "axis");
    if (!threshold) return;
    double bad = dc_json_number(threshold, "bad"),
           first = dc_json_number(threshold, "first_differing");
    DC_SAY(lines, "threshold", "%s=%.12g is free of it, and %s=%.12g shows it%s%s", axis,
           dc_json_number(threshold, "good"), axis, bad,
           dc_json_bool(threshold, "exact") || dc_json_bool(threshold, "complete")
               ? ""
               : "; the search ended early",
           dc_json_bool(threshold, "monotonic") ? ""
                                                : "; not monotonic: it goes away again further on");
    if (first != bad) DC_SAY(lines, "", "%s=%.12g already differs, in another way", axis, first);
}

static void say_repro(dc_lines *lines, const json_t *f)
{
    const json_t *repro = dc_json_at(f, "repro");
    int n_prompts = dc_json_int(repro, "prompts"), n_tokens = dc_json_int(repro, "prompt_tokens");
    char tokens[32] = "";
    if (n_tokens) snprintf(tokens, sizeof tokens, ", %d token%s", n_tokens, dc_plural(n_tokens));
    if (repro)
        DC_SAY(lines, "repro", "%s, beside the report: %d prompt%s%s%s",
               dc_json_string(repro, "file"), n_prompts, dc_plural(n_prompts), tokens,
               dc_json_bool(repro, "verified") ? "" : "; it was NOT seen to show this again");
    if (dc_json_at(f, "script"))
        DC_SAY(lines, repro ? "" : "repro", "%s %s", dc_json_string(f, "script"),
               dc_json_at(f, "tensor") && !is_probed(f)
                   ? "runs that one op both ways, and needs only torch"
                   : "sends these requests both ways, and needs only Python");
    if (dc_json_at(f, "op_script"))
        DC_SAY(lines, repro || dc_json_at(f, "script") ? "" : "repro",
               "%s runs that one op both ways, and needs only torch",
               dc_json_string(f, "op_script"));
    if (dc_json_at(f, "tensors"))
        DC_SAY(lines, repro ? "" : "tensors", "%s has the op's inputs and outputs",
               dc_json_string(f, "tensors"));
}

dc_lines dc_words_finding(const json_t *f, unsigned topics)
{
    dc_lines lines = { 0 };
    if (!dc_json_at(f, "tensor")) topics &= ~(DC_TOPIC_PLACE | DC_TOPIC_PLANS | DC_TOPIC_ELEMENTS);
    if (dc_json_at(f, "mismatch")) topics = dc_words_gap_finding(&lines, f, topics);
    if (topics & DC_TOPIC_CLASS) say_class(&lines, f);
    if (topics & DC_TOPIC_PLACE) say_place(&lines, f);
    if (topics & DC_TOPIC_PLANS && dc_json_bool(f, "plans_differ")) say_plans(&lines, f);
    if (topics & DC_TOPIC_ELEMENTS) say_details(&lines, f);
    if (topics & DC_TOPIC_FLAKINESS && dc_json_at(f, "flaky")) say_flakiness(&lines, f);
    if (topics & DC_TOPIC_GROWTH) say_growth(&lines, f);
    if (topics & DC_TOPIC_OUTPUT) say_output(&lines, f);
    if (topics & DC_TOPIC_CHANGES) dc_words_changes(&lines, "changed", dc_json_at(f, "changes"));
    if (topics & DC_TOPIC_FIX) say_fix(&lines, f);
    if (topics & DC_TOPIC_THRESHOLD) say_threshold(&lines, f);
    if (topics & DC_TOPIC_REPRO) say_repro(&lines, f);
    return lines;
}
