/* Whether a finding is rounding or a bug, and why. */
#include "harness/report/gap_words.h"
#include "harness/report/topics.h"
#include "kernels/plan.h"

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
    const char *run = is(f, "side", "both") ? "both runs" : dc_json_string(v, "run");
    double value = dc_json_to_float(dc_json_at(v, "value")), exact = dc_json_number(v, "exact"),
           bound = dc_json_number(v, "bound");
    int column = dc_json_int(v, "column");
    long long n = dc_json_long(v, "elements");
    if (is(f, "op", "kv_write")) {
        DC_SAY(lines, "class",
               "bug in %s: the cache does not hold what was written for this position", run);
        if (dc_json_bool(v, "foreign_prefix"))
            DC_SAY(lines, "cause", "the cached row was computed after different tokens");
        else
            DC_SAY(lines, "cause", "element %d reads %.9g, but %.9g was written", column, value,
                   exact);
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
    DC_SAY(lines, "class", "bug in %s: %lld element%s wrong by more than rounding", run, n,
           dc_plural(n));
    if (dc_json_at(v, "of"))
        DC_SAY(lines, "cause", "it reports %.9g for the top score's %s; the scores give %.9g",
               value, dc_json_string(v, "of"), exact);
    else if (bound > 0)
        DC_SAY(
            lines, "cause",
            "element %d is %.9g; its inputs give %.9g in fp64, and rounding explains at most %.2g",
            column, value, exact, bound);
    else
        DC_SAY(lines, "cause", "element %d is %.9g; its inputs give exactly %.9g", column, value,
               exact);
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
            DC_SAY(lines, "cause",
                   "%s on %s has a relative error of %.2g, and rounding explains at most %.2g",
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
           "bug: the runs still differ in fp64, so it is not rounding (relative error about %g)",
           dc_json_number(f, "widened_error"));
    if (dc_json_at(f, "weight"))
        DC_SAY(lines, "cause", "they do not have the same weights: %s differs",
               dc_json_string(f, "weight"));
}

static void say_aten(dc_lines *lines, const json_t *f)
{
    const json_t *aten = dc_json_at(f, "aten");
    DC_SAY(lines, "cause", "%s in %s gives different bits for the same input row",
           dc_json_string(aten, "op"), dc_json_string(aten, "dtype"));
    for (int side = 0; side < 2; side++) {
        char *label = dc_words_side(f, side),
             *shapes = dc_words_value(json_array_get(dc_json_at(aten, "shapes"), side));
        const char *order = dc_words_item(dc_json_at(aten, "orders"), side);
        DC_SAY(lines, label, "on %s%s%s", shapes, *order ? ": " : "", order);
        free(shapes);
        free(label);
    }
}

static void say_what_pins_leave(dc_lines *lines, const json_t *account)
{
    const json_t *pins = dc_json_at(account, "pinned");
    size_t n = json_array_size(pins);
    dc_text names = { 0 };
    unsigned unpinned = DC_COMMON_PINS;
    for (size_t i = 0; i < n; i++) {
        const char *name = dc_words_item(pins, i);
        int op = dc_name_index(dc_op_names, name);
        dc_text_printf(&names, "%s%s", i == 0 ? "" : i + 1 < n ? ", " : " and ", name);
        if (op >= 0) unpinned &= ~(1U << op);
    }
    char *when = n ? dc_format("with %s pinned", unpinned ? names.bytes : "every op")
                   : dc_strdup("when both round alike");
    DC_SAY(lines, "", "the runs agree %s%s", when,
           dc_json_bool(account, "widened") ? ", and a rerun in fp32 shows no bug either" : "");
    free(when);
    free(names.bytes);
}

/* What the reruns showed. */
static void say_account(dc_lines *lines, const json_t *f)
{
    const json_t *account = dc_json_at(f, "accounted");
    if (account && json_object_get(f, "module"))
        DC_SAY(lines, "", "the runs agree when both are made in fp64");
    else if (account)
        say_what_pins_leave(lines, account);
    if (dc_json_at(account, "why_not_widened"))
        DC_SAY(lines, "", "a very small bug could hide in it, since no run in fp32 was made: %s",
               dc_json_string(account, "why_not_widened"));
    if (dc_json_at(f, "uncovered_by") && !dc_json_at(f, "widened_error"))
        DC_SAY(lines, "", "rounding hid it; the lines below describe a rerun %s",
               is(f, "uncovered_by", "pinning") ? "with the reordered ops pinned" : "in fp32");
}

/* With two digits. */
static double percent_of_bound(const json_t *f, int side)
{
    json_t *rounded = dc_json_rounded(100 * number_at(f, "audit.error_over_bound", side), 2);
    double percent = json_number_value(rounded);
    json_decref(rounded);
    return percent;
}

void dc_say_class(dc_lines *lines, const json_t *f)
{
    bool is_hidden = false;
    for (int side = 0; side < 2; side++)
        is_hidden |= dc_json_bool(json_array_get(dc_json_at(f, "plans"), side), "hidden");
    if (dc_json_at(f, "violation"))
        say_violation(lines, f);
    else if (dc_json_at(f, "replay"))
        DC_SAY(lines, "class",
               "bug in %s: that row has a relative error of %.2g against the model run on the same "
               "inputs, and rounding explains at most %.2g",
               is(f, "side", "both") ? "both runs" : dc_json_string(f, "replay.run"),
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
        DC_SAY(lines, "class", "bug: the same sampler settings cannot give both results");
    else if (is(f, "class", "bug"))
        DC_SAY(lines, "class", "bug: equal inputs and equal plans gave different results");
    else if (dc_json_at(f, "temperature"))
        dc_words_reference_temperature(lines, f);
    else if (is(f, "class", "sampling") && dc_json_at(f, "first_difference") &&
             !is(dc_json_at(f, "first_difference"), "tensor", dc_json_string(f, "tensor")))
        DC_SAY(lines, "class",
               "sampling: the logits differ too, but that is not why the tokens differ");
    else if (is(f, "class", "sampling") &&
             (!dc_json_at(f, "tensor") || dc_json_at(f, "only_rounding")))
        DC_SAY(lines, "class", "sampling: everything is equal until that token is chosen");
    else if (is(f, "class", "reordering") && !dc_json_at(f, "audit"))
        DC_SAY(lines, "class",
               "reordering: only rounding; every op that was checked is within its rounding bound");
    else if (is(f, "class", "sampling"))
        DC_SAY(lines, "class", "sampling: the logits are equal, and %s",
               dc_json_at(f, "steps") ? "the server samples differently from them"
                                      : "the sampler's settings are not");
    else if (is(f, "class", "reordering"))
        DC_SAY(lines, "class",
               "reordering: only rounding; the runs have %g%% and %g%% of the error that "
               "rounding can cause",
               percent_of_bound(f, 0), percent_of_bound(f, 1));
    else
        DC_SAY(lines, "class", "unknown%s%s", dc_json_at(f, "missing") ? ": " : "",
               dc_json_string(f, "missing"));
    if (is(f, "class", "reordering") && dc_json_at(f, "audit.bound_over_rms"))
        DC_SAY(lines, "", "that limit is %.3g%% and %.3g%% of the row's typical size (RMS)",
               100 * number_at(f, "audit.bound_over_rms", 0),
               100 * number_at(f, "audit.bound_over_rms", 1));
    say_account(lines, f);
    if (is(f, "class", "reordering") && is_hidden)
        DC_SAY(lines, "",
               "a library hides its order of summation, so the bound assumes the worst order");
    if (!is(f, "class", "unknown") && dc_json_at(f, "missing"))
        DC_SAY(lines, "", "%s", dc_json_string(f, "missing"));
    if (dc_json_at(f, "aten")) say_aten(lines, f);
    if (dc_json_at(f, "cause")) DC_SAY(lines, "cause", "%s", dc_json_string(f, "cause"));
}
