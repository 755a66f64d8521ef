#include "harness/report/words.h"

#include "base/digest.h"

#include <string.h>

/* Takes `text` over. */
static char *visible(char *text)
{
    dc_text out = { 0 };
    dc_text_add_visible(&out, text, strlen(text));
    free(text);
    return dc_text_take(&out);
}

#define SAY(lines, label, ...) \
    DC_PUSH(*(lines), (dc_line){ dc_strdup(label), visible(dc_format(__VA_ARGS__)) })

void dc_lines_release(dc_lines *lines)
{
    for (int i = 0; i < lines->n; i++) {
        free(lines->at[i].label);
        free(lines->at[i].text);
    }
    free(lines->at);
}

char *dc_words_value(const json_t *value)
{
    dc_text text = { 0 };
    if (json_is_string(value)) {
        dc_text_add_visible(&text, json_string_value(value), json_string_length(value));
        return dc_text_take(&text);
    }
    if (json_is_real(value)) return dc_format("%.9g", json_real_value(value));
    char *dumped = json_dumps(value ? value : json_null(), JSON_ENCODE_ANY);
    return visible(dumped ? dumped : dc_strdup(""));
}

static int count_runs(const json_t *result, const char *status)
{
    int n = 0;
    size_t i;
    const json_t *run;
    json_array_foreach (dc_json_at(result, "runs"), i, run)
        n += status ? dc_streq(dc_json_string(run, "status"), status)
                    : dc_json_at(run, "observed") != NULL;
    return n;
}

/* NULL for a difference between two outputs. */
static const char *anomaly_of(const json_t *finding)
{
    const char *kind = dc_json_string(finding, "kind");
    return dc_streq(kind, "not_finite")       ? "a NaN or an infinity"
           : dc_streq(kind, "ranks_disagree") ? "ranks that disagree"
                                              : NULL;
}

char *dc_words_headline(const json_t *result)
{
    const char *verdict = dc_json_string(result, "verdict"),
               *compared = dc_json_string(result, "compared");
    const json_t *first = json_array_get(dc_json_at(result, "findings"), 0);
    int n_runs = count_runs(result, NULL);
    if (dc_streq(verdict, "error")) return dc_strdup("the check could not be made");
    if (first && anomaly_of(first))
        return visible(dc_format("%s has %s, first at %s", dc_json_string(first, "run"),
                                 anomaly_of(first), dc_json_string(first, "tensor")));
    if (first && dc_streq(dc_json_string(first, "class"), "sampling"))
        return visible(
            dc_format("%s changes the tokens, from equal logits", dc_json_string(first, "run")));
    if (first && dc_json_at(first, "tensor") &&
        dc_streq(dc_json_string(first, "run"), dc_json_string(first, "against")))
        return visible(dc_format("the %s of one prompt differ within %s, first at %s",
                                 dc_json_string(first, "axis"), dc_json_string(first, "run"),
                                 dc_json_string(first, "tensor")));
    if (first && dc_json_at(first, "tensor"))
        return visible(dc_format("%s changes the %s, first at %s", dc_json_string(first, "run"),
                                 compared, dc_json_string(first, "tensor")));
    if (first)
        return visible(dc_format("%s changes the %s", dc_json_string(first, "run"), compared));
    if (dc_streq(dc_json_string(result, "golden.status"), "mismatch"))
        return dc_strdup("no run differs from another, but the baseline has left its golden");
    long long n = dc_json_long(result, "comparisons");
    double tolerance = dc_json_number(result, "tolerance");
    char how[32] = "exactly";
    if (tolerance > 0) snprintf(how, sizeof how, "within %g", tolerance);
    return dc_format("the %s agree%s %s, in %lld comparison%s over %d run%s", compared,
                     dc_streq(compared, "text") ? "s" : "",
                     dc_streq(compared, "logits") ? "bit for bit" : how, n, dc_plural(n), n_runs,
                     dc_plural(n_runs));
}

char *dc_words_subject(const json_t *result)
{
    const json_t *settings = dc_json_at(json_array_get(dc_json_at(result, "runs"), 0), "settings");
    const json_t *environment = dc_json_at(result, "environment");
    dc_text text = { 0 };
    dc_text_printf(&text, "%s: %s", dc_json_string(result, "scenario"),
                   dc_json_string(result, "model.name"));
    if (settings)
        dc_text_printf(&text, ", %s, %s numerics", dc_json_string(settings, "dtype"),
                       dc_json_string(settings, "numerics"));
    if (dc_json_at(environment, "backend"))
        dc_text_printf(&text, ", on %s (%s, %s)", dc_json_string(environment, "backend"),
                       dc_json_string(environment, "device"),
                       dc_json_string(environment, "kernels"));
    if (dc_json_bool(environment, "simulated")) dc_text_puts(&text, "; the GPU is SIMULATED");
    return visible(dc_text_take(&text));
}

static char *evidence_of_axis(const json_t *run)
{
    static const struct {
        const char *axis, *field, *before, *after;
    } phrases[] = {
        { "batch", "max_batch", "up to ", " sequences in a step" },
        { "tp", "ranks", "", " ranks" },
        { "threads", "threads", "", " threads at work" },
        { "prefill_chunk", "max_chunk", "up to ", " prompt tokens in a step" },
        { "restarts", "pid", "process ", "" },
        { "isa", "kernels", "", " kernels" },
        { "backend", "backend", "on ", "" },
        { "collectives", "collectives", "", " collectives" },
        { "matmul", "matmul", "", " matmul" },
        { "autotune", "tactics", "tactics: ", "" },
        { "tuning", "tactics", "tactics: ", "" },
        { "prefix_cache", "cache_hits", "", " tokens from the cache" },
        { "kv_blocks", "preemptions", "", " preemptions" },
        { "traffic", "max_batch", "up to ", " sequences in a step" },
        { "length", "max_prompt", "prompts of up to ", " tokens" },
        { "decode_vs_prefill", "rescored_rows", "", " generated tokens prefilled" },
    };
    const json_t *observed = dc_json_at(run, "observed");
    if (!observed) return visible(dc_strdup(dc_json_string(run, "error")));
    for (int i = 0; i < DC_COUNT(phrases); i++) {
        if (!dc_streq(phrases[i].axis, dc_json_string(run, "axis"))) continue;
        char *value = dc_words_value(dc_json_at(observed, phrases[i].field));
        char *text = dc_format("%s%s%s", phrases[i].before, value, phrases[i].after);
        free(value);
        return text;
    }
    int n_steps = dc_json_int(observed, "steps");
    return dc_format("%d step%s", n_steps, dc_plural(n_steps));
}

char *dc_words_evidence(const json_t *run)
{
    const json_t *copies = json_array_get(dc_json_at(run, "copies"), 0);
    char *evidence = evidence_of_axis(run);
    if (!copies) return evidence;
    int n = dc_json_int(copies, "distinct_tokens");
    char *text = dc_format("%s; %d distinct output%s of %d", evidence, n, dc_plural(n),
                           dc_json_int(copies, "outputs"));
    free(evidence);
    return text;
}

void dc_words_run_hash(char out[9], const json_t *run, const char *key)
{
    const json_t *requests = dc_json_at(run, "requests");
    dc_digest *digest = dc_digest_sha256();
    for (size_t i = 0; i < json_array_size(requests); i++) {
        const char *hash = dc_json_string(json_array_get(requests, i), key);
        dc_digest_add(digest, hash, strlen(hash));
    }
    dc_hash all = dc_digest_finish(digest);
    size_t n = json_array_size(requests);
    snprintf(out, 9, "%.8s",
             n == 0   ? "-"
             : n == 1 ? dc_json_string(json_array_get(requests, 0), key)
                      : all.hex);
}

char *dc_words_side(const json_t *finding, int side)
{
    const char *axis = dc_json_string(finding, "axis");
    if (dc_streq(axis, "repeats"))
        return dc_format("pass %d", side ? dc_json_int(finding, "pass") : 0);
    if (dc_streq(axis, "copies"))
        return dc_format("prompt %d", dc_json_int(finding, side ? "prompt" : "against_prompt"));
    return dc_words_value(dc_json_at(finding, side ? "run" : "against"));
}

char *dc_words_finding_title(const json_t *finding)
{
    const char *run = dc_json_string(finding, "run"), *axis = dc_json_string(finding, "axis");
    int n_differing = dc_json_int(finding, "outputs.differing"),
        n = dc_json_int(finding, "outputs.compared");
    int prompt = dc_json_int(finding, "prompt");
    if (anomaly_of(finding))
        return visible(dc_format("%s: %s; prompt %d", run, anomaly_of(finding), prompt));
    if (dc_streq(run, dc_json_string(finding, "against")))
        return visible(dc_format("%s: %d of %d %s differ from the first; prompt %d", run,
                                 n_differing, n, axis, prompt));
    if (n == 1) return visible(dc_format("%s against %s", run, dc_json_string(finding, "against")));
    return visible(dc_format("%s against %s: %d of %d prompts differ; prompt %d", run,
                             dc_json_string(finding, "against"), n_differing, n, prompt));
}

static void say_plans(dc_lines *lines, const json_t *finding, const json_t *site)
{
    for (int side = 0; side < 2; side++) {
        const json_t *plan = json_array_get(dc_json_at(site, "plans"), side);
        char *label = dc_words_side(finding, side);
        int rows = dc_json_int(plan, "rows");
        SAY(lines, label, "%s (%d row%s in the step)", dc_json_string(plan, "description"), rows,
            dc_plural(rows));
        free(label);
    }
}

static void say_elements(dc_lines *lines, const json_t *elements)
{
    const json_t *first = json_array_get(dc_json_at(elements, "first"), 0);
    const json_t *values = dc_json_at(first, "values"), *bits = dc_json_at(first, "bits");
    long long ulps = dc_json_long(first, "ulps");
    SAY(lines, "elements", "%d of %d differ, by at most %.3g in a row whose RMS is %.3g",
        dc_json_int(elements, "differing"), dc_json_int(elements, "width"),
        dc_json_to_float(dc_json_at(elements, "max_gap")),
        dc_json_to_float(dc_json_at(elements, "rms")));
    SAY(lines, "", "[%d] is %.9g (%s) against %.9g (%s), %lld ulp%s apart",
        dc_json_int(first, "index"), dc_json_to_float(json_array_get(values, 0)),
        json_string_value(json_array_get(bits, 0)), dc_json_to_float(json_array_get(values, 1)),
        json_string_value(json_array_get(bits, 1)), ulps, dc_plural(ulps));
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

static void say_tokens(dc_lines *lines, const json_t *finding)
{
    const json_t *token = dc_json_at(finding, "token"), *forced = dc_json_at(finding, "forced");
    if (!token) {
        SAY(lines, "tokens", "none has changed yet");
        return;
    }
    char *was = token_name(token, 0), *is = token_name(token, 1);
    SAY(lines, "tokens", "part at output token %d: %s becomes %s; its lead over the next was %.3g",
        dc_json_int(token, "index"), was, is,
        dc_json_to_float(json_array_get(dc_json_at(token, "margins"), 0)));
    long long n_tied = json_integer_value(json_array_get(dc_json_at(token, "ties"), 0));
    if (n_tied > 1) SAY(lines, "", "%lld tokens are tied for the top score there", n_tied);
    if (forced)
        SAY(lines, "", "when both follow the same text, %d of %d choices differ",
            dc_json_int(forced, "differing"), dc_json_int(forced, "tokens"));
    free(was);
    free(is);
}

static void say_place(dc_lines *lines, const json_t *finding)
{
    const json_t *plans = dc_json_at(finding, "first_plan_difference");
    char rank[32] = "";
    if (dc_json_at(finding, "rank"))
        snprintf(rank, sizeof rank, " on rank %d", dc_json_int(finding, "rank"));
    SAY(lines, "first at", "%s, position %d (%s): %s%s, from equal inputs",
        dc_json_string(finding, "tensor"), dc_json_int(finding, "position"),
        dc_json_bool(finding, "in_prompt") ? "in the prompt" : "generated",
        dc_json_string(finding, "op"), rank);
    say_plans(lines, finding, finding);
    if (dc_json_at(finding, "elements")) say_elements(lines, dc_json_at(finding, "elements"));
    if (plans && !json_equal(dc_json_at(plans, "tensor"), dc_json_at(finding, "tensor")) &&
        dc_json_bool(finding, "plans_differ"))
        SAY(lines, "earlier",
            "the plans differ from %s (%s) on, but those sums rounded to the same values",
            dc_json_string(plans, "tensor"), dc_json_string(plans, "op"));
}

dc_lines dc_words_finding(const json_t *finding)
{
    dc_lines lines = { 0 };
    if (anomaly_of(finding)) {
        SAY(&lines, "first at", "%s, position %d: %s on rank %d", dc_json_string(finding, "tensor"),
            dc_json_int(finding, "position"), dc_json_string(finding, "op"),
            dc_json_int(finding, "rank"));
        SAY(&lines, "class", "bug: %s",
            dc_streq(dc_json_string(finding, "kind"), "not_finite")
                ? "all earlier taps were finite; in fp16 this can be an overflow"
                : "every rank should have the bits of rank 0 here");
        return lines;
    }
    if (dc_json_at(finding, "tensor")) say_place(&lines, finding);
    if (dc_json_at(finding, "token") || !dc_streq(dc_json_string(finding, "axis"), "length"))
        say_tokens(&lines, finding);
    const char *class = dc_json_string(finding, "class");
    if (dc_streq(class, "bug"))
        SAY(&lines, "class", "bug: equal inputs and equal plans gave different results");
    else if (dc_streq(class, "sampling"))
        SAY(&lines, "class", "sampling: the logits are equal, and the sampler's settings are not");
    else if (dc_json_at(finding, "tensor") && !dc_json_bool(finding, "plans_differ"))
        SAY(&lines, "class",
            "%s: the plans are equal, but a library hides its order, or inputs were recomputed",
            class);
    else if (dc_json_at(finding, "tensor"))
        SAY(&lines, "class",
            "%s: the plans differ, so rounding may explain it; it was not judged against fp64",
            class);
    else
        SAY(&lines, "class", "%s: the outputs differ, but no recorded tensor does", class);
    return lines;
}

static void say_mismatch(dc_lines *lines, const json_t *golden)
{
    dc_text text = { 0 };
    dc_text_printf(&text, "MISMATCH with %s: %s differs on prompt %d",
                   dc_json_string(golden, "path"), dc_json_string(golden, "run"),
                   dc_json_int(golden, "prompt"));
    if (dc_json_at(golden, "token"))
        dc_text_printf(&text, " from output token %d", dc_json_int(golden, "token"));
    if (dc_json_at(golden, "tensor"))
        dc_text_printf(&text, "; first at %s", dc_json_string(golden, "tensor"));
    SAY(lines, "golden", "%s", text.bytes);
    free(text.bytes);
    size_t i;
    const json_t *change;
    json_array_foreach (dc_json_at(golden, "changes"), i, change) {
        char *was = dc_words_value(dc_json_at(change, "was")),
             *is = dc_words_value(dc_json_at(change, "is"));
        SAY(lines, "", "%s was %s and is now %s", dc_json_string(change, "key"), was, is);
        free(was);
        free(is);
    }
}

static void say_schedules(dc_lines *lines, const json_t *result)
{
    static const char *const fields[] = { "observed.mixed_steps", "observed.cache_hits",
                                          "observed.preemptions", "observed.evictions",
                                          "observed.cancellations" };
    long long n_runs = 0, totals[DC_COUNT(fields)] = { 0 };
    size_t i;
    const json_t *run;
    json_array_foreach (dc_json_at(result, "runs"), i, run) {
        if (!dc_json_at(run, "settings.schedules")) continue;
        n_runs++;
        for (int f = 0; f < DC_COUNT(fields); f++)
            totals[f] += dc_json_long(run, fields[f]);
    }
    if (n_runs)
        SAY(lines, "schedules",
            "%lld, with %lld mixed steps, %lld tokens from the cache, %lld preemptions, %lld "
            "evictions and %lld cancellations",
            n_runs, totals[0], totals[1], totals[2], totals[3], totals[4]);
}

dc_lines dc_words_outcome(const json_t *result)
{
    dc_lines lines = { 0 };
    size_t i;
    const json_t *item, *golden = dc_json_at(result, "golden");
    if (dc_json_at(result, "environment.backend") &&
        !dc_streq(dc_json_string(result, "environment.backend_reason"), "the scenario asks for it"))
        SAY(&lines, "backend", "%s, since %s", dc_json_string(result, "environment.backend"),
            dc_json_string(result, "environment.backend_reason"));
    json_array_foreach (dc_json_at(result, "controls"), i, item)
        SAY(&lines, "control", "%s, run again in a fresh process, %s", dc_json_string(item, "run"),
            dc_streq(dc_json_string(item, "status"), "identical") ? "repeats itself"
                                                                  : "differs from itself");
    say_schedules(&lines, result);
    const char *status = dc_json_string(golden, "status");
    if (dc_streq(status, "mismatch")) say_mismatch(&lines, golden);
    if (dc_streq(status, "match"))
        SAY(&lines, "golden", "matches %s", dc_json_string(golden, "path"));
    if (dc_streq(status, "updated"))
        SAY(&lines, "golden", "written to %s", dc_json_string(golden, "path"));
    json_array_foreach (dc_json_at(result, "notes"), i, item)
        SAY(&lines, "note", "%s", json_string_value(item));
    if (dc_streq(dc_json_string(result, "verdict"), "error")) return lines;
    if (!dc_json_bool(result, "expect.met"))
        SAY(&lines, "expect", "NOT MET: %s", dc_json_string(result, "expect.reason"));
    else if (count_runs(result, "diverged"))
        SAY(&lines, "expect", "met: the scenario expects this divergence");
    return lines;
}
