/* A finding's headline and its place, and the order of all that is said of it. */
#include "harness/report/gap_words.h"
#include "harness/report/topics.h"

char *dc_words_finding_headline(const json_t *f, const char *compared)
{
    if (is(f, "kind", "mismatch")) return dc_words_gap_headline(dc_json_at(f, "mismatch"));
    if (is(f, "class", "bug") && is_after_logits(f)) compared = "output";
    if (dc_json_at(f, "logprobs") && !dc_json_int(f, "outputs.reworded") &&
        (dc_streq(compared, "tokens") || dc_streq(compared, "text")))
        compared = "logprobs";
    const char *run = dc_json_string(f, "run"), *tensor = dc_json_string(f, "tensor");
    dc_text text = { 0 };
    if (anomaly_of(f))
        dc_text_printf(&text, "%s has %s", run, anomaly_of(f));
    else if (is(f, "axis", "reference") || dc_words_is_diff(dc_json_string(f, "axis")))
        dc_text_printf(&text, "%s differs from %s", run,
                       is(f, "axis", "reference") ? "the reference" : dc_json_string(f, "against"));
    else if (dc_json_bool(f, "outputs_agree"))
        dc_text_printf(&text, "%s changes tensors inside the model, but not the %s", run, compared);
    else if (is(f, "class", "sampling"))
        dc_text_printf(&text, "%s changes the tokens, from equal %s", run,
                       *tensor ? "logits" : compared);
    else if (is(f, "against", "baseline") && is(f, "against", run))
        dc_text_printf(&text, "%s of the same prompt differ", dc_json_string(f, "axis"));
    else if (is(f, "against", run))
        dc_text_printf(&text, "with %s, %s of the same prompt differ", run,
                       dc_json_string(f, "axis"));
    else
        dc_text_printf(&text, "%s changes the %s", run, compared);
    if (*tensor && !anomaly_of(f) && is(f, "class", "bug"))
        dc_text_printf(&text, " because of a bug%s%s at %s", is(f, "side", "against") ? " in " : "",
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
    DC_SAY(lines, "", "element %d is %.9g (%s) against %.9g (%s), %lld ulp%s apart",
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
               "the order of summation first changes at %s (%s), but those sums rounded to the "
               "same values",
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
        DC_SAY(lines, "",
               "the traces do not say in which order their tensors were computed, so it is assumed "
               "from the names");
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

dc_lines dc_words_finding(const json_t *f, unsigned topics)
{
    dc_lines lines = { 0 };
    if (!dc_json_at(f, "tensor")) topics &= ~(DC_TOPIC_PLACE | DC_TOPIC_PLANS | DC_TOPIC_ELEMENTS);
    if (dc_json_at(f, "mismatch")) topics = dc_words_gap_finding(&lines, f, topics);
    if (topics & DC_TOPIC_CLASS) dc_say_class(&lines, f);
    if (topics & DC_TOPIC_PLACE) say_place(&lines, f);
    if (topics & DC_TOPIC_PLANS && dc_json_bool(f, "plans_differ")) say_plans(&lines, f);
    if (topics & DC_TOPIC_ELEMENTS) say_details(&lines, f);
    if (topics & DC_TOPIC_FLAKINESS && dc_json_at(f, "flaky")) dc_say_flakiness(&lines, f);
    if (topics & DC_TOPIC_GROWTH) dc_say_growth(&lines, f);
    if (topics & DC_TOPIC_OUTPUT) dc_say_output(&lines, f);
    if (topics & DC_TOPIC_CHANGES) dc_words_changes(&lines, "changed", dc_json_at(f, "changes"));
    if (topics & DC_TOPIC_FIX) dc_say_fix(&lines, f);
    if (topics & DC_TOPIC_THRESHOLD) dc_say_threshold(&lines, f);
    if (topics & DC_TOPIC_REPRO) dc_say_repro(&lines, f);
    return lines;
}
