#include "harness/report/gap_words.h"

#include "harness/scenario/limits.h"

#include <math.h>
#include <string.h>

static bool is(const json_t *object, const char *key, const char *value)
{
    return dc_streq(dc_json_string(object, key), value);
}

static double number(const json_t *object, const char *key)
{
    return dc_json_to_double(dc_json_at(object, key));
}

const char *dc_words_gap_side(const json_t *gap, int side)
{
    static const char *const names[][2] = { { "rollout", "trainer" }, { "reference", "baseline" } };
    return names[dc_json_at(gap, "run") != NULL][side];
}

/* The caller frees it. */
static char *name_of(const json_t *gap, const json_t *pattern)
{
    const char *side = dc_words_gap_side(gap, is(pattern, "side", "trainer")),
               *about = is(pattern, "from", "logits") ? "" : "about ";
    double value = dc_json_number(pattern, "value");
    if (is(pattern, "name", "temperature"))
        return value ? dc_format("a temperature of %s%g on the %s's side", about, value, side)
                     : dc_format("a temperature below 1 on the %s's side", side);
    if (is(pattern, "name", "top_k") || is(pattern, "name", "top_p")) {
        const char *cut = is(pattern, "name", "top_k") ? "top-k" : "top-p";
        return value ? dc_format("a %s of %s%g on the %s's side", cut, about, value, side)
                     : dc_format("%s on the %s's side", cut, side);
    }
    if (is(pattern, "name", "shift")) return dc_strdup("a shift by one token");
    if (is(pattern, "name", "padding")) return dc_strdup("a mistake with left padding");
    if (is(pattern, "name", "bias")) return dc_format("a constant bias of %+g", value);
    if (is(pattern, "name", "onset"))
        return dc_format("an onset at %s %.0f",
                         is(pattern, "counted_from", "prompt") ? "position" : "output token",
                         value);
    if (is(pattern, "name", "spikes") || is(pattern, "name", "bad_rollouts"))
        return dc_format("%.0f %s%s", value,
                         is(pattern, "name", "spikes") ? "spike" : "bad rollout",
                         value == 1 ? "" : "s");
    return dc_strdup(dc_json_string(pattern, "name"));
}

static char *evidence_of_sampler(const json_t *p)
{
    int n = dc_json_int(p, "tokens"), n_showing = dc_json_int(p, "showing");
    if (is(p, "from", "logits"))
        return dc_format("applied to the model's logits at %d tokens, the settings found explain "
                         "%.0f%% of the gap",
                         n, 100 * number(p, "explained"));
    if (is(p, "name", "temperature") && !dc_json_at(p, "value"))
        return dc_format("%d of %d likely tokens are likelier there, and some others less likely, "
                         "which no cut explains",
                         n_showing, n);
    if (is(p, "name", "temperature"))
        return dc_format(
            "%d of %d likely tokens are likelier there, and their log-odds are scaled; "
            "%.2g on the other side would look the same",
            n_showing, n, 1 / number(p, "value"));
    if (is(p, "name", "top_p"))
        return dc_format("%d of %d nearly certain tokens have a logprob of exactly 0 there",
                         n_showing, n);
    return dc_format("%d of %d uncertain tokens are likelier there, as if only %.3g%% of the "
                     "probability were kept; any cut of the tail would look the same",
                     n_showing, n, 100 * number(p, "kept"));
}

static char *evidence_of(const json_t *gap, const json_t *p)
{
    double odd = number(p, "mean_abs"), rest = number(p, "rest");
    if (dc_json_at(p, "side")) return evidence_of_sampler(p);
    if (is(p, "name", "shift"))
        return dc_format("the %s has each logprob one place too %s; moved back, the mean gap "
                         "falls from %g to %g",
                         dc_words_gap_side(gap, 1), number(p, "value") > 0 ? "late" : "early", odd,
                         rest);
    if (is(p, "name", "bias"))
        return dc_format("even the likeliest tokens, which noise hardly moves, are off by %+g",
                         number(p, "of_likeliest"));
    if (is(p, "name", "padding"))
        return dc_format(
            "the mean gap is %g in the %d rollouts that are padded on the left, and %g in the "
            "others. Check that position ids and the attention mask skip the padding",
            odd, dc_json_int(p, "sequences"), rest);
    if (is(p, "name", "onset"))
        return dc_format("the mean gap is %g before it and %g from there on; %d of the %d rollouts "
                         "that get there show it",
                         rest, odd, dc_json_int(p, "showing"), dc_json_int(p, "sequences"));
    dc_text text = { 0 };
    dc_text_printf(&text, "the mean gap is %g there and %g elsewhere", odd, rest);
    size_t n = DC_MIN(json_array_size(dc_json_at(p, "first")), 8);
    for (size_t i = 0; i < n; i++)
        dc_text_printf(&text, "%s%.40s", i ? ", " : ": ", dc_words_item(dc_json_at(p, "first"), i));
    if (n && (double)n < number(p, "value")) dc_text_puts(&text, ", ...");
    return dc_text_take(&text);
}

#define SHAPELESS \
    "Stale weights, dropout, a wrong attention mask, packing or another prompt can do that"

/* Any gap without a shape is as large as some dtype's noise, so it matters whose the dtype is. */
static bool rests_on_a_guess(const json_t *noise)
{
    return dc_json_bool(noise, "assumed") && dc_json_bool(noise, "expected") &&
           !is(noise, "dtype", "fp32");
}

static void say_noise(dc_lines *lines, const json_t *gap, const json_t *noise)
{
    const char *dtype = dc_json_string(noise, "dtype");
    if (!dc_json_bool(noise, "expected")) {
        DC_SAY(lines, "looks like",
               "noise of the size that %s gives, which is too much for this dtype. %s", dtype,
               SHAPELESS);
        return;
    }
    DC_SAY(lines, "looks like",
           "noise of the size that %s gives: %sits mean size of %.2g is within %g", dtype,
           is(noise, "dtype", "fp32") ? "" : "neither side is higher on the whole, and ",
           number(gap, "mean_abs"), number(noise, "bound"));
    if (rests_on_a_guess(noise))
        DC_SAY(lines, "",
               "that is a guess at your dtype. If both sides are more precise than %s, this is a "
               "fault",
               dtype);
}

static void say_patterns(dc_lines *lines, const json_t *gap)
{
    enum { MAX_PATTERNS = 8 };
    const json_t *patterns = dc_json_at(gap, "patterns"), *noise = dc_json_at(gap, "noise");
    long long n_not_finite = dc_json_long(gap, "not_finite");
    if (n_not_finite)
        DC_SAY(lines, "not finite",
               "a NaN or an infinity at %lld token%s, which fails whatever the limits, and is left "
               "out of the means",
               n_not_finite, dc_plural(n_not_finite));
    for (size_t i = 0; i < DC_MIN(json_array_size(patterns), MAX_PATTERNS); i++) {
        const json_t *pattern = json_array_get(patterns, i);
        char *name = name_of(gap, pattern), *evidence = evidence_of(gap, pattern);
        DC_SAY(lines, "looks like", "%s: %s", name, evidence);
        free(evidence);
        free(name);
    }
    if (noise)
        say_noise(lines, gap, noise);
    else if (!json_array_size(patterns) && dc_json_long(gap, "differing") > n_not_finite)
        DC_SAY(lines, "looks like", "no known pattern, and not the noise of rounding either. %s",
               SHAPELESS);
}

static void say_stray(dc_lines *lines, const json_t *stray)
{
    if (!stray) return;
    char at[48] = "";
    if (number(stray, "temperature") != 1)
        snprintf(at, sizeof at, " at a temperature of %g", number(stray, "temperature"));
    DC_SAY(lines, "look at", "the %s: its logprobs are %g from the model's%s, and the %s's only %g",
           dc_json_string(stray, "side"), number(stray, "mean_abs"), at,
           is(stray, "side", "trainer") ? "rollout" : "trainer", number(stray, "other"));
    DC_SAY(lines, "", "that holds if --model is the checkpoint that both sides should have");
}

/* A stock model shows its own rounding whatever the user's bug is, so it suits only noise. */
static void say_next(dc_lines *lines, const json_t *f)
{
    const json_t *repro = dc_json_at(f, "repro"), *noise = dc_json_at(f, "mismatch.noise"),
                 *stray = dc_json_at(f, "mismatch.stray");
    const char *file = dc_json_string(repro, "file");
    if (is(f, "class", "sampling"))
        DC_SAY(lines, "next",
               "make both sides report their logprobs before those settings, or both after them, "
               "and measure again");
    else if (stray)
        DC_SAY(lines, "next",
               "check the %s. If those are right and both sides use one PyTorch model, give their "
               "calls to detcheck.compare",
               is(stray, "side", "trainer")
                   ? "trainer's attention mask, position ids, packing, dropout and weights"
                   : "sampler's weights, which may be stale, and its prompts and cache");
    else if (dc_json_bool(repro, "needs_model") && !dc_json_bool(noise, "expected"))
        DC_SAY(lines, "next",
               "this is more than rounding. To see which side is off, add --model with the "
               "trainer's current checkpoint, and --dtype");
    else if (repro && !dc_json_bool(noise, "expected"))
        DC_SAY(lines, "next",
               "this is more than rounding, so test your own code: give its two calls to "
               "detcheck.compare, or run %s, beside the report, with --set "
               "torch.load=FILE.py:FUNCTION. A stock model shows only its own rounding",
               file);
    else if (rests_on_a_guess(noise))
        DC_SAY(lines, "next", "add --dtype with the less precise dtype of your two sides%s",
               dc_json_bool(repro, "needs_model")
                   ? ", and --model with the trainer's current checkpoint"
                   : "");
    else if (dc_json_bool(repro, "needs_model"))
        DC_SAY(lines, "next",
               "run %s, beside the report, with --set torch.model=NAME --set torch.dtype=%s, to "
               "find the first tensor in which decoding and prefill differ on that rollout",
               file, dc_json_string(noise, "dtype"));
    else if (repro)
        DC_SAY(
            lines, "next",
            "run %s, beside the report, to find the first tensor in which decoding and prefill "
            "differ on that rollout%s",
            file,
            dc_json_bool(repro, "builtin")
                ? ". It uses the built-in engine, so the cause is an example, and may not be yours"
                : "");
}

static void add_exceeded(dc_text *text, const json_t *gap)
{
    for (int stat = 0; stat < DC_N_STATS; stat++) {
        const dc_stat_spec *spec = &dc_stat_specs[stat];
        const json_t *limit = dc_json_at(dc_json_at(gap, "limits"), spec->name);
        if (limit && !dc_json_bool(limit, "met"))
            dc_text_printf(text, "; %s is %.4g, %s its limit of %g", spec->name,
                           number(gap, spec->name), spec->is_floor ? "below" : "beyond",
                           number(limit, "limit"));
    }
}

char *dc_words_gap_headline(const json_t *gap)
{
    long long n = dc_json_long(gap, "tokens"), n_rollouts = dc_json_long(gap, "sequences");
    const json_t *first = json_array_get(dc_json_at(gap, "patterns"), 0);
    dc_text text = { 0 };
    dc_text_printf(&text, "the %s's logprobs ", dc_words_gap_side(gap, 1));
    if (dc_json_long(gap, "differing"))
        dc_text_printf(&text, "differ from the %s's by %.2g on average", dc_words_gap_side(gap, 0),
                       number(gap, "mean_abs"));
    else
        dc_text_printf(&text, "equal the %s's", dc_words_gap_side(gap, 0));
    dc_text_printf(&text, " (%lld token%s of %lld rollout%s)", n, dc_plural(n), n_rollouts,
                   dc_plural(n_rollouts));
    if (dc_json_bool(gap, "passes")) dc_text_puts(&text, ", within the limits");
    add_exceeded(&text, gap);
    if (dc_json_long(gap, "not_finite")) dc_text_puts(&text, "; some are not finite");
    if (first) {
        char *name = name_of(gap, first);
        dc_text_printf(&text, "; it looks like %s", name);
        free(name);
    }
    return dc_words_visible(dc_text_take(&text));
}

char *dc_words_gap_title(const json_t *gap)
{
    return dc_words_visible(dc_format(
        "%s against %s: %lld of %lld logprobs differ",
        dc_json_at(gap, "run") ? dc_json_string(gap, "run") : "trainer", dc_words_gap_side(gap, 0),
        dc_json_long(gap, "differing"), dc_json_long(gap, "tokens")));
}

char *dc_words_gap_place(const json_t *gap, const json_t *token)
{
    dc_text text = { 0 };
    dc_text_printf(&text, "output token %d of ", dc_json_int(token, "index"));
    if (dc_json_at(gap, "run"))
        dc_text_printf(&text, "prompt %d", dc_json_int(token, "sequence"));
    else
        dc_text_printf(&text, "row %d", dc_json_int(token, "row"));
    if (dc_json_at(token, "id")) dc_text_printf(&text, " (id %.40s)", dc_json_string(token, "id"));
    return dc_words_visible(dc_text_take(&text));
}

static void say_worst(dc_lines *lines, const json_t *gap)
{
    const json_t *token = json_array_get(dc_json_at(gap, "worst"), 0),
                 *logprobs = dc_json_at(token, "logprobs");
    const char *own = dc_words_item(dc_json_at(token, "texts"), 1);
    if (!token) return;
    char *place = dc_words_gap_place(gap, token);
    double a = dc_json_to_double(json_array_get(logprobs, 0)),
           b = dc_json_to_double(json_array_get(logprobs, 1));
    int n_digits = fabs(a - b) < 0.01 * fabs(a) ? 9 : 4;
    DC_SAY(lines, "worst", "%s%s%.60s%s: %.*g in the %s and %.*g in the %s", place,
           *own ? ", \"" : "", own, *own ? "\"" : "", n_digits, a, dc_words_gap_side(gap, 0),
           n_digits, b, dc_words_gap_side(gap, 1));
    free(place);
}

void dc_words_reference_temperature(dc_lines *lines, const json_t *f)
{
    DC_SAY(lines, "class", "sampling: the reference's logprobs are these at a temperature of %g",
           dc_json_number(f, "temperature"));
}

unsigned dc_words_gap_finding(dc_lines *lines, const json_t *f, unsigned topics)
{
    const json_t *gap = dc_json_at(f, "mismatch");
    bool is_own = is(f, "kind", "mismatch");
    if (topics & DC_TOPIC_CLASS) {
        if (!is_own && dc_json_at(f, "temperature"))
            dc_words_reference_temperature(lines, f);
        else if (is(f, "class", "sampling"))
            DC_SAY(lines, "class",
                   "sampling: only one side reports its logprobs after the sampler's settings");
        else
            DC_SAY(lines, "class", "unknown: %s",
                   !is_own                    ? dc_json_string(f, "missing")
                   : dc_json_at(gap, "noise") ? "logprobs alone cannot tell rounding from a bug"
                                              : "logprobs alone cannot tell the cause for certain");
        say_patterns(lines, gap);
        say_stray(lines, dc_json_at(gap, "stray"));
        say_worst(lines, gap);
        if (is_own && dc_json_at(f, "missing"))
            DC_SAY(lines, "next", "%s", dc_json_string(f, "missing"));
    }
    if (is_own && topics & DC_TOPIC_REPRO) say_next(lines, f);
    return is_own ? 0 : topics & ~DC_TOPIC_CLASS;
}

static void say_statistic(dc_lines *lines, const json_t *gap, const dc_stat_spec *spec)
{
    const json_t *limit = dc_json_at(dc_json_at(gap, "limits"), spec->name);
    dc_text text = { 0 };
    dc_text_printf(&text, "%.*g", spec->ideal ? 7 : 4, number(gap, spec->name));
    if (limit)
        dc_text_printf(&text, ", %s its limit of %g",
                       dc_json_bool(limit, "met") ? "within" : "OUTSIDE", number(limit, "limit"));
    for (int i = 0; i < DC_COUNT(spec->logged) && spec->logged[i].name; i++)
        dc_text_printf(&text, "%s%s's %s", i ? ", " : " (", spec->logged[i].trainer,
                       spec->logged[i].name);
    DC_SAY(lines, spec->name, "%s%s", text.bytes, spec->logged[0].name ? ")" : "");
    free(text.bytes);
}

void dc_words_gap(dc_lines *lines, const json_t *result)
{
    const json_t *gap = dc_json_at(result, "mismatch"), *model = dc_json_at(result, "model");
    if (dc_json_at(model, "scored_by"))
        DC_SAY(lines, "model", "%s %s%s%s",
               is(model, "scored_by", "engine") ? "the built-in engine" : "transformers",
               dc_json_at(model, "side")
                   ? "computed the "
                   : "was used only for its logits, since the files have both sides",
               dc_json_string(model, "side"), dc_json_at(model, "side") ? "'s logprobs" : "");
    for (int side = 0; side < 2; side++) {
        const char *field = dc_words_item(dc_json_at(gap, "fields"), side),
                   *file = dc_words_item(dc_json_at(gap, "files"), side);
        if (*field)
            DC_SAY(lines, dc_words_gap_side(gap, side), "'%s' of %s", field,
                   *file ? file : dc_words_item(dc_json_at(gap, "files"), 0));
    }
    if (!dc_json_long(gap, "differing")) return;
    DC_SAY(lines, "gap", "the %s's logprob minus the %s's, over %lld tokens%s%s%s%s",
           dc_words_gap_side(gap, 1), dc_words_gap_side(gap, 0), dc_json_long(gap, "tokens"),
           dc_json_at(gap, "paired_by") ? ", paired by " : "", dc_json_string(gap, "paired_by"),
           dc_json_at(gap, "run") ? " of " : "", dc_json_string(gap, "run"));
    for (int stat = 0; stat < DC_N_STATS; stat++)
        say_statistic(lines, gap, &dc_stat_specs[stat]);
    size_t i;
    const json_t *finding;
    json_array_foreach (dc_json_at(result, "findings"), i, finding)
        if (dc_json_at(finding, "mismatch")) return;
    say_patterns(lines, gap);
}
