#include "harness/report/words.h"

#include "base/digest.h"
#include "harness/report/gap_words.h"
#include "harness/result/verdict.h"

#include <string.h>

char *dc_words_visible(char *text)
{
    dc_text out = { 0 };
    dc_text_add_visible(&out, text, strlen(text));
    free(text);
    return dc_text_take(&out);
}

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
    return dc_words_visible(dumped ? dumped : dc_strdup(""));
}

const char *dc_words_item(const json_t *list, size_t i)
{
    const char *item = json_string_value(json_array_get(list, i));
    return item ? item : "";
}

const char *dc_words_grade(int exit_status)
{
    return exit_status == DC_EXIT_PASSED   ? "passed"
           : exit_status == DC_EXIT_FAILED ? "failed"
                                           : "error";
}

bool dc_words_is_diff(const char *axis)
{
    return dc_streq(axis, "trace") || dc_streq(axis, "result") || dc_streq(axis, "mismatch");
}

int dc_words_count_finished(const json_t *result)
{
    int n = 0;
    size_t i;
    const json_t *run;
    json_array_foreach (dc_json_at(result, "runs"), i, run)
        n += dc_json_at(run, "observed") != NULL;
    return n;
}

/* What a pass speaks for. Traces and taps are counted where some were left out. */
static void add_coverage(dc_text *text, const json_t *coverage)
{
    static const char *const parts[] = { "traces", "taps" };
    long long n_tokens = dc_json_long(coverage, "tokens");
    size_t start = text->size;
    if (n_tokens) dc_text_printf(text, " (%lld token%s", n_tokens, dc_plural(n_tokens));
    for (int i = 0; i < DC_COUNT(parts); i++) {
        const json_t *share = dc_json_at(coverage, parts[i]);
        long long n = json_integer_value(json_array_get(share, 0)),
                  of = json_integer_value(json_array_get(share, 1));
        if (n < of)
            dc_text_printf(text, "%sonly %lld of %lld %s", text->size > start ? ", " : " (", n, of,
                           parts[i]);
    }
    if (text->size > start) dc_text_puts(text, ")");
    const json_t *off = dc_json_at(coverage, "switched_off");
    for (size_t i = 0; i < json_array_size(off); i++)
        dc_text_printf(text, "%s%s", i ? "; " : "; not tested: ", dc_words_item(off, i));
}

/* Or of a gap, or a server's golden; NULL if it has none of those. */
static char *headline_of_findings(const json_t *result)
{
    const json_t *first = json_array_get(dc_json_at(result, "findings"), 0);
    if (dc_json_at(result, "mismatch.files"))
        return dc_words_gap_headline(dc_json_at(result, "mismatch"));
    char *plain = dc_words_server_headline(result);
    if (plain) return plain;
    return first ? dc_words_finding_headline(first, dc_json_string(result, "compared")) : NULL;
}

static char *headline_of_error(const json_t *result)
{
    if (!json_array_size(dc_json_at(result, "findings")))
        return dc_strdup("the check could not be made");
    char *found = headline_of_findings(result),
         *line = dc_format("the check is incomplete; so far, %s", found);
    free(found);
    return line;
}

char *dc_words_headline(const json_t *result)
{
    const char *compared = dc_json_string(result, "compared");
    int n_runs = dc_words_count_finished(result);
    if (dc_streq(dc_json_string(result, "verdict"), "error")) return headline_of_error(result);
    char *found = headline_of_findings(result);
    if (found) return found;
    if (dc_streq(dc_json_string(result, "golden.status"), "mismatch"))
        return dc_strdup(
            "the runs agree with each other, but the output no longer matches the golden");
    long long n = dc_json_long(result, "comparisons");
    if (n == 0) return dc_strdup("every op that was checked is within its rounding bound");
    double tolerance = dc_json_number(result, "tolerance");
    char how[32] = "exactly";
    if (tolerance > 0) snprintf(how, sizeof how, "within %g", tolerance);
    dc_text text = { 0 };
    dc_text_printf(&text, "the %s agree%s %s, in %lld comparison%s over %d run%s", compared,
                   dc_streq(compared, "text") ? "s" : "",
                   dc_streq(compared, "logits") || dc_streq(compared, "tensors") ? "bit for bit"
                                                                                 : how,
                   n, dc_plural(n), n_runs, dc_plural(n_runs));
    if (dc_json_at(result, "shard"))
        dc_text_printf(&text, " of shard %d/%d", dc_json_int(result, "shard.index"),
                       dc_json_int(result, "shard.of"));
    add_coverage(&text, dc_json_at(result, "coverage"));
    return dc_words_visible(dc_text_take(&text));
}

static void add_server(dc_text *text, const json_t *environment)
{
    const char *model = dc_json_string(
        environment, dc_json_at(environment, "served.name") ? "served.name" : "model");
    dc_text_printf(
        text, ": %s%s%s%s%s at %s", model, *model ? " on " : "",
        dc_json_string(environment, dc_json_at(environment, "server") ? "server" : "api"),
        dc_json_at(environment, "version") ? " " : "", dc_json_string(environment, "version"),
        dc_json_string(environment, "url"));
}

char *dc_words_subject(const json_t *result)
{
    const json_t *settings = dc_json_at(json_array_get(dc_json_at(result, "runs"), 0), "settings");
    const json_t *environment = dc_json_at(result, "environment");
    dc_text text = { 0 };
    dc_text_puts(&text, dc_json_string(result, "scenario"));
    if (dc_json_at(result, "model"))
        dc_text_printf(&text, ": %s", dc_json_string(result, "model.name"));
    else if (dc_json_at(settings, "torch.model"))
        dc_text_printf(&text, ": %s in PyTorch", dc_json_string(settings, "torch.model"));
    if (dc_json_at(settings, "numerics"))
        dc_text_printf(&text, ", %s, %s numerics", dc_json_string(settings, "dtype"),
                       dc_json_string(settings, "numerics"));
    if (dc_json_at(environment, "kernels"))
        dc_text_printf(&text, ", on %s (%s, %s)", dc_json_string(environment, "backend"),
                       dc_json_string(environment, "device"),
                       dc_json_string(environment, "kernels"));
    else if (dc_json_at(environment, "api"))
        add_server(&text, environment);
    else if (dc_json_at(environment, "arguments"))
        dc_text_printf(&text, ": %s", dc_json_string(environment, "arguments"));
    if (dc_json_bool(environment, "simulated")) dc_text_puts(&text, "; the GPU is SIMULATED");
    return dc_words_visible(dc_text_take(&text));
}

static char *evidence_of_another_engine(const json_t *run)
{
    const json_t *observed = dc_json_at(run, "observed");
    int n = dc_json_int(observed, "requests"), n_traces = dc_json_int(observed, "traces");
    if (n_traces)
        return dc_words_visible(dc_format("%d trace%s of %d taps in %s%s%s", n_traces,
                                          dc_plural(n_traces), dc_json_int(observed, "taps"),
                                          dc_json_string(run, "settings.dtype"),
                                          dc_json_at(run, "settings.engine") ? ", by " : "",
                                          dc_json_string(run, "settings.engine")));
    dc_text text = { 0 };
    dc_text_printf(&text, "%d request%s", n, dc_plural(n));
    if (dc_json_int(observed, "max_batch") > 1)
        dc_text_printf(&text, ", up to %d at once", dc_json_int(observed, "max_batch"));
    if (dc_json_int(observed, "cache_hits"))
        dc_text_printf(&text, ", %d tokens from the cache", dc_json_int(observed, "cache_hits"));
    if (dc_streq(dc_json_string(run, "axis"), "restarts"))
        dc_text_printf(&text, ", process %d", dc_json_int(observed, "pid"));
    if (dc_json_int(observed, "retries"))
        dc_text_printf(&text, "; MARKED: %d retries", dc_json_int(observed, "retries"));
    return dc_text_take(&text);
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
        { "hosts", "hosts", "ranks on ", "" },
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
    if (!observed) return dc_words_visible(dc_strdup(dc_json_string(run, "error")));
    if (!dc_json_at(observed, "steps")) return evidence_of_another_engine(run);
    if (dc_streq(dc_json_string(run, "axis"), "speculate"))
        return dc_format("%lld of %lld drafted tokens accepted",
                         dc_json_long(observed, "drafts.accepted"),
                         dc_json_long(observed, "drafts.tokens"));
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

const char *dc_words_finest(const json_t *result)
{
    const json_t *first =
        json_array_get(dc_json_at(json_array_get(dc_json_at(result, "runs"), 0), "requests"), 0);
    return (first ? !dc_json_at(first, "logits_sha256") : dc_json_at(result, "load") != NULL)
               ? "logprobs"
               : "logits";
}

void dc_words_run_hash(char out[9], const json_t *run, const char *what)
{
    const json_t *requests = dc_json_at(run, "requests");
    char key[32];
    snprintf(key, sizeof key, "%s_sha256", what);
    dc_digest *digest = dc_digest_sha256();
    for (size_t i = 0; i < json_array_size(requests); i++) {
        const char *hash = dc_json_string(json_array_get(requests, i), key);
        dc_digest_add(digest, hash, strlen(hash));
    }
    dc_hash all = dc_digest_finish(digest);
    const char *first = dc_json_string(json_array_get(requests, 0), key);
    snprintf(out, 9, "%.*s", (int)DC_MAX(strspn(first, "0123456789abcdef"), !*first),
             !*first                          ? "-"
             : json_array_size(requests) == 1 ? first
                                              : all.hex);
}

void dc_words_changes(dc_lines *lines, const char *label, const json_t *changes)
{
    size_t i;
    const json_t *change;
    json_array_foreach (changes, i, change) {
        char *was = dc_words_value(dc_json_at(change, "was")),
             *is = dc_words_value(dc_json_at(change, "is"));
        DC_SAY(lines, i ? "" : label, "%s was %s and is now %s", dc_json_string(change, "key"), was,
               is);
        free(was);
        free(is);
    }
}

/* Around the place where it parts from the other, if it does. */
static void say_text(dc_lines *lines, const char *label, const json_t *text, const json_t *golden)
{
    enum { BEFORE = 30, AFTER = 50 };
    const char *shared = dc_json_string(text, "shared"), *rest = dc_json_string(text, "rest");
    size_t start = strlen(shared) - DC_MIN(strlen(shared), BEFORE);
    while ((shared[start] & 0xc0) == 0x80)
        start++;
    if (text && dc_json_int(golden, "difference.outputs.reworded"))
        DC_SAY(lines, label, "prompt %d: \"%s%s%.*s%s\"",
               dc_json_int(golden, "difference.outputs.shown"), start ? "..." : "", shared + start,
               (int)dc_utf8_valid_prefix(rest, strnlen(rest, AFTER)), rest,
               strlen(rest) > AFTER ? "..." : "");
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
    DC_SAY(lines, "golden", "%s", text.bytes);
    free(text.bytes);
    for (int side = 0; side < 2; side++)
        say_text(lines, side ? "now" : "was",
                 json_array_get(dc_json_at(golden, "difference.texts"), side), golden);
    dc_words_changes(lines, "changed", dc_json_at(golden, "changes"));
}

static void say_schedules(dc_lines *lines, const json_t *result)
{
    static const char *const fields[] = { "observed.mixed_steps", "observed.cache_hits",
                                          "observed.preemptions", "observed.evictions",
                                          "observed.cancellations" };
    long long n_runs = 0;
    double totals[DC_COUNT(fields)] = { 0 };
    size_t i;
    const json_t *run;
    json_array_foreach (dc_json_at(result, "runs"), i, run) {
        if (!dc_json_at(run, "settings.schedules")) continue;
        n_runs++;
        for (int f = 0; f < DC_COUNT(fields); f++)
            totals[f] += dc_json_number(run, fields[f]);
    }
    if (n_runs)
        DC_SAY(lines, "schedules",
               "%lld, with %.0f mixed steps, %.0f tokens from the cache, %.0f preemptions, %.0f "
               "evictions and %.0f cancellations",
               n_runs, totals[0], totals[1], totals[2], totals[3], totals[4]);
}

static void say_audit(dc_lines *lines, const json_t *audit)
{
    dc_text shares = { 0 };
    double n_judged = 0, n_computed = 0;
    const char *work;
    const json_t *counts;
    json_object_foreach (dc_json_at(audit, "elements"), work, counts) {
        n_judged += dc_json_number(counts, "judged");
        n_computed += dc_json_number(counts, "computed");
        dc_text_printf(&shares, "%s%.3g%% of %s", shares.size ? ", " : "",
                       100 * dc_json_number(counts, "judged") /
                           DC_MAX(dc_json_number(counts, "computed"), 1),
                       work);
    }
    int n_runs = dc_json_int(audit, "runs");
    DC_SAY(lines, "audit", "%.0f elements of %d run%s checked against fp64 (%s)%s", n_judged,
           n_runs, dc_plural(n_runs), n_judged == n_computed ? "all of them" : shares.bytes,
           dc_json_int(audit, "violations") ? "" : "; none is outside its bound");
    free(shares.bytes);
}

/* How often the top score is shared, in each baseline. */
static void say_ties(dc_lines *lines, const json_t *result)
{
    size_t i, j;
    const json_t *item, *request;
    bool is_relevant = false;
    json_array_foreach (dc_json_at(result, "findings"), i, item)
        is_relevant |= dc_json_at(item, "tied") != NULL;
    dc_text text = { 0 };
    json_array_foreach (dc_json_at(result, "runs"), i, item) {
        if (!is_relevant || dc_json_at(item, "against")) continue;
        int n_tied = 0, n = 0;
        json_array_foreach (dc_json_at(item, "requests"), j, request) {
            dc_ints ties = dc_json_to_ints(dc_json_at(request, "ties"));
            for (int k = 0; k < ties.n; k++)
                n_tied += ties.at[k] > 1;
            n += ties.n;
            free(ties.at);
        }
        dc_text_printf(&text, "%s%d of %d in %s", text.size ? ", " : "", n_tied, n,
                       dc_json_string(item, "settings.dtype"));
    }
    if (text.size) DC_SAY(lines, "ties", "choices with a tie for the top score: %s", text.bytes);
    free(text.bytes);
}

static void say_support(dc_lines *lines, const json_t *result)
{
    size_t i;
    const json_t *item;
    if (dc_json_at(result, "environment.backend_reason") &&
        !dc_streq(dc_json_string(result, "environment.backend_reason"), "the scenario asks for it"))
        DC_SAY(lines, "backend", "%s, since %s", dc_json_string(result, "environment.backend"),
               dc_json_string(result, "environment.backend_reason"));
    json_array_foreach (dc_json_at(result, "controls"), i, item)
        DC_SAY(lines, "control", "%s, run again%s, %s", dc_json_string(item, "run"),
               dc_json_at(item, "pid") ? " in a fresh process" : "",
               dc_streq(dc_json_string(item, "status"), "identical") ? "gave the same output"
                                                                     : "gave a different output");
    if (dc_json_long(result, "load.requests"))
        DC_SAY(lines, "load", "%lld requests for %lld output tokens, at most %d at once",
               dc_json_long(result, "load.requests"), dc_json_long(result, "load.output_tokens"),
               dc_json_int(result, "load.most_at_once"));
    say_schedules(lines, result);
    say_ties(lines, result);
    if (dc_json_at(result, "audit")) say_audit(lines, dc_json_at(result, "audit"));
    if (dc_json_at(result, "detection"))
        DC_SAY(lines, "limit",
               "a random fault that affects under %.2g%% of outputs could have been missed (95%% "
               "confidence)",
               100 * dc_json_number(result, "detection.rate"));
    json_array_foreach (dc_json_at(result, "notes"), i, item)
        if (json_is_string(item)) DC_SAY(lines, "note", "%s", json_string_value(item));
}

/* Allowing rounding also lets pass what was never shown to be that. */
static const char *why_it_passes(const json_t *result)
{
    const json_t *first = json_array_get(dc_json_at(result, "findings"), 0);
    if (!dc_json_bool(first, "excused")) return "the scenario expects this divergence";
    if (dc_json_bool(first, "mismatch.passes")) return "every limit holds";
    if (!dc_streq(dc_json_string(first, "class"), "unknown")) return "rounding is allowed";
    return dc_json_at(result, "audit") || dc_json_at(result, "model.replayed_by")
               ? "rounding is allowed, but not every op was checked: a small bug would pass too"
               : "rounding is allowed, but no op was checked: a small bug would pass too. To find "
                 "out, run diff with --model";
}

static void say_judgement(dc_lines *lines, const json_t *result)
{
    const json_t *golden = dc_json_at(result, "golden");
    const char *status = dc_json_string(golden, "status");
    if (dc_streq(status, "mismatch")) say_mismatch(lines, golden);
    if (dc_streq(status, "match"))
        DC_SAY(lines, "golden", "matches %s", dc_json_string(golden, "path"));
    if (dc_streq(status, "updated"))
        DC_SAY(lines, "golden", "written to %s", dc_json_string(golden, "path"));
    if (dc_streq(dc_json_string(result, "verdict"), "error")) return;
    bool goes_without_saying =
        dc_json_at(result, "environment.server") &&
        dc_streq(dc_json_string(result, "expect.wanted.verdict"), "identical");
    if (goes_without_saying && !dc_json_bool(result, "expect.met")) return;
    if (!dc_json_bool(result, "expect.met"))
        DC_SAY(lines, "expect", "NOT MET: %s", dc_json_string(result, "expect.reason"));
    else if (json_array_size(dc_json_at(result, "findings")))
        DC_SAY(lines, "expect", "met: %s", why_it_passes(result));
}

dc_lines dc_words_outcome(const json_t *result, unsigned parts)
{
    dc_lines lines = { 0 };
    if (parts & DC_OUTCOME_GAP) dc_words_gap(&lines, result);
    if (parts & DC_OUTCOME_SUPPORT) say_support(&lines, result);
    if (parts & DC_OUTCOME_JUDGEMENT) say_judgement(&lines, result);
    return lines;
}

dc_lines dc_words_errors(const json_t *result)
{
    dc_lines lines = { 0 };
    const json_t *errors = dc_json_at(result, "errors");
    for (size_t i = 0; i < json_array_size(errors); i++)
        DC_SAY(&lines, "error", "%s", dc_words_item(errors, i));
    return lines;
}
