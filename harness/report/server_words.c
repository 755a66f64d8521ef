/* The first screen of a server's report, which is forwarded to people who have never used detcheck.
 */
#include "harness/report/words.h"

enum { MAX_SAID = 8 };

static bool is_of_a_server(const json_t *result)
{
    return dc_json_at(result, "environment.server");
}

static const json_t *run_of(const json_t *result, const json_t *finding)
{
    size_t i;
    const json_t *run;
    json_array_foreach (dc_json_at(result, "runs"), i, run)
        if (json_equal(dc_json_at(run, "id"), dc_json_at(finding, "run"))) return run;
    return NULL;
}

static void add_condition(dc_text *text, const json_t *result, const json_t *f)
{
    static const char *const phrases[][2] = {
        { "traffic", "beside other traffic" },
        { "restarts", "after a restart" },
        { "repeats", "when the same requests are sent again" },
        { "copies", "between copies of one prompt" },
        { "order", "when the prompts come in another order" },
        { "decode_vs_prefill", "when its own output is scored as a prompt" },
    };
    const char *axis = dc_json_string(f, "axis");
    const json_t *settings = dc_json_at(run_of(result, f), "settings");
    int batch = dc_json_int(settings, "batch");
    bool is_warm = dc_streq(axis, "history") && dc_json_bool(settings, "history.warm");
    const char *phrase = is_warm ? "when a prompt was seen before" : NULL;
    for (int i = 0; i < DC_COUNT(phrases); i++)
        if (dc_streq(axis, phrases[i][0])) phrase = phrases[i][1];
    if (phrase) dc_text_printf(text, "%s%s", phrase, batch > 1 ? ", " : "");
    if (batch > 1 && (phrase || dc_streq(axis, "batch")))
        dc_text_printf(text, "with %d requests at once", batch);
    else if (!phrase)
        dc_text_printf(text, "with %s", dc_json_string(f, "run"));
}

/* `f` is a finding, or a golden's difference. */
static void add_share(dc_text *text, const json_t *f)
{
    int n = dc_json_int(f, "outputs.compared"), n_differing = dc_json_int(f, "outputs.differing"),
        n_reworded = dc_json_int(f, "outputs.reworded");
    const char *rest = dc_json_at(f, "finishes") && !n_reworded ? "ending" : "logprobs";
    if (!n_reworded)
        dc_text_printf(text, "the %s of %d of %d answer%s changed, though not the text", rest,
                       n_differing, n, dc_plural(n));
    else
        dc_text_printf(text, "%d of %d answer%s changed", n_reworded, n, dc_plural(n));
    if (n_reworded && n_differing > n_reworded)
        dc_text_printf(text, ", and the %s of %d more", rest, n_differing - n_reworded);
}

static bool is_difference(const json_t *f)
{
    return dc_json_int(f, "outputs.differing") && !dc_streq(dc_json_string(f, "axis"), "reference");
}

static bool is_of_class(const json_t *f, const char *class)
{
    return dc_streq(dc_json_string(f, "class"), class);
}

static long gravity(const json_t *f)
{
    return (long)is_of_class(f, "bug") << 32 | dc_json_int(f, "outputs.reworded");
}

/* A bug, or else the one whose words changed most often; or NULL. */
static const json_t *worst_finding(const json_t *result)
{
    const json_t *worst = NULL, *f;
    size_t i;
    json_array_foreach (dc_json_at(result, "findings"), i, f) {
        if (!is_difference(f) && !worst) return NULL;
        if (!worst || gravity(f) > gravity(worst)) worst = f;
    }
    return worst;
}

char *dc_words_server_headline(const json_t *result)
{
    const json_t *f = worst_finding(result), *golden = dc_json_at(result, "golden.difference");
    bool has_findings = json_array_size(dc_json_at(result, "findings"));
    if (!is_of_a_server(result) || !(has_findings ? f : golden)) return NULL;
    dc_text text = { 0 };
    if (f && dc_json_at(result, "environment.deterministic"))
        dc_text_printf(&text, "although %s is on, ",
                       dc_json_string(result, "environment.deterministic"));
    if (f) add_condition(&text, result, f);
    dc_text_puts(&text,
                 f ? ", " : "the server is consistent today, but since the golden was written ");
    add_share(&text, f ? f : golden);
    if (dc_json_at(f, "tensor") && (is_of_class(f, "bug") || is_of_class(f, "reordering")))
        dc_text_printf(&text, ", by %s at %s",
                       is_of_class(f, "bug") ? "a bug" : "rounding that starts",
                       dc_json_string(f, "tensor"));
    return dc_words_visible(dc_text_take(&text));
}

/* `vars` are a remedy's: flags, and variables. */
static char *words_of_remedy(const json_t *vars)
{
    dc_text text = { 0 };
    const char *var, *name;
    json_t *given, *value;
    size_t i;
    json_object_foreach ((json_t *)vars, var, given) {
        json_t *named = json_is_object(given)  ? json_incref(given)
                        : json_is_array(given) ? NULL
                                               : json_pack("{sO}", var, given);
        json_array_foreach (given, i, value) {
            char *word = dc_words_value(value);
            dc_text_printf(&text, "%s%s", text.size ? " " : "", word);
            free(word);
        }
        json_object_foreach (named, name, value) {
            char *word = dc_words_value(value);
            dc_text_printf(&text, "%s%s=%s", text.size ? " " : "", name, word);
            free(word);
        }
        json_decref(named);
    }
    return dc_text_take(&text);
}

static void say_remedy(dc_lines *lines, const char *label, const json_t *row)
{
    const char *status = dc_json_string(row, "status");
    const json_t *runs = dc_json_at(row, "diverges_in");
    char *name = words_of_remedy(dc_json_at(row, "vars"));
    dc_text text = { 0 };
    dc_text_printf(&text, "%s: %s%s", name,
                   dc_streq(status, "confirmed")  ? "works"
                   : dc_streq(status, "diverged") ? "still diverges"
                   : dc_streq(status, "diverged_on_others")
                       ? "works on these prompts, but not on others"
                   : dc_streq(status, "error") ? "could not be checked: "
                                               : "not tried",
                   dc_json_string(row, "error"));
    for (size_t i = 0; i < DC_MIN(json_array_size(runs), MAX_SAID); i++)
        dc_text_printf(&text, "%s%s", i ? " and " : " in ", dc_words_item(runs, i));
    if (dc_json_at(row, "throughput"))
        dc_text_printf(&text, "; %.0f%% of the throughput (%g tokens/s against %g)",
                       100 * dc_json_number(row, "throughput"),
                       json_number_value(json_array_get(dc_json_at(row, "tokens_per_second"), 1)),
                       json_number_value(json_array_get(dc_json_at(row, "tokens_per_second"), 0)));
    DC_SAY(lines, label, "%s", text.bytes);
    free(text.bytes);
    free(name);
}

static void say_fix(dc_lines *lines, const json_t *fix)
{
    int n_before = dc_json_int(fix, "held_out.diverged_before");
    DC_SAY(lines, "fix", "start it as: %s", dc_json_string(fix, "start"));
    DC_SAY(lines, "",
           "with it, nothing differed in %d passes of %d other prompts, of which %d differ%s "
           "without it",
           dc_json_int(fix, "passes"), dc_json_int(fix, "held_out.prompts"), n_before,
           n_before == 1 ? "s" : "");
    for (size_t i = 0; i < DC_MIN(json_array_size(dc_json_at(fix, "prevents")), MAX_SAID); i++) {
        const char *axis = dc_words_item(dc_json_at(fix, "prevents"), i);
        if (dc_streq(axis, "history"))
            DC_SAY(lines, "", "with it, no prompt was seen to come from the cache");
        else if (dc_streq(axis, "batch") || dc_streq(axis, "traffic"))
            DC_SAY(lines, "", "with it, requests are served one at a time (%s)", axis);
        else
            DC_SAY(lines, "", "with it, %s has no effect", axis);
    }
}

static void say_next_step(dc_lines *lines, const json_t *result, const json_t *f)
{
    const json_t *known = dc_json_at(result, "known_remedies");
    if (dc_json_at(result, "remedies") || !json_array_size(known)) {
        DC_SAY(lines, "next", "%ssend this report%s%s to the server's maintainers",
               dc_json_at(result, "remedies") ? "no remedy worked, so " : "",
               dc_json_at(f, "script") ? " and " : "", dc_json_string(f, "script"));
        return;
    }
    DC_SAY(lines, "next",
           "let detcheck start the server and try the known remedies: detcheck run URL -- COMMAND");
    for (size_t i = 0; i < DC_MIN(json_array_size(known), MAX_SAID); i++) {
        char *name = words_of_remedy(json_array_get(known, i));
        DC_SAY(lines, i ? "" : "remedies", "%s", name);
        free(name);
    }
}

static void say_cause(dc_lines *lines, const json_t *f)
{
    const json_t *eager = dc_json_at(f, "not_in_eager_mode");
    const char *module = dc_json_string(f, "module"),
               *where = *module ? module : dc_json_string(f, "tensor");
    if (eager) {
        json_t *vars = json_pack("{sO}", "flags", dc_json_at(eager, "flags"));
        char *flags = words_of_remedy(vars);
        DC_SAY(lines, "cause", "%s: with %s it is gone", dc_json_string(eager, "cause"), flags);
        json_decref(vars);
        free(flags);
    } else if (is_of_class(f, "bug") && *where) {
        DC_SAY(lines, "cause", "a bug in %s, which no rounding explains", where);
    } else if (is_of_class(f, "reordering")) {
        DC_SAY(lines, "cause", "%s in %s rounds the same row differently; no bug was found",
               dc_json_at(f, "aten") ? dc_json_string(f, "aten.op") : "an op", where);
    }
}

void dc_words_inside(dc_lines *lines, const json_t *f)
{
    for (int side = 0; side < 2 && dc_json_at(f, "steps"); side++) {
        const json_t *step = json_array_get(dc_json_at(f, "steps"), side);
        int n_rows = dc_json_int(step, "rows"), n_requests = dc_json_int(step, "requests");
        char *label = dc_words_side(f, side);
        DC_SAY(lines, label, "%s a step of %d row%s, of %d request%s",
               dc_json_bool(step, "cached") ? "from the cache, and computed in" : "in", n_rows,
               dc_plural(n_rows), n_requests, dc_plural(n_requests));
        free(label);
    }
    if (dc_json_at(f, "inside") && dc_json_int(f, "inside.prompt") != dc_json_int(f, "prompt"))
        DC_SAY(lines, "", "the probe saw that in prompt %d", dc_json_int(f, "inside.prompt"));
    if (dc_json_at(f, "inside.added_flags"))
        DC_SAY(lines, "",
               "this comes from a rerun in eager mode, which differs too; compiled code or graphs "
               "may be a second cause");
}

dc_lines dc_words_digest(const json_t *result)
{
    dc_lines lines = { 0 };
    const json_t *worst = worst_finding(result), *findings = dc_json_at(result, "findings"),
                 *remedies = dc_json_at(result, "remedies");
    if (!is_of_a_server(result)) return lines;
    if (!json_array_size(findings) && dc_json_at(result, "golden.difference"))
        DC_SAY(&lines, "next", "if the change is intended, run this again with --update-golden");
    if (!worst) return lines;
    for (size_t i = 0; i < DC_MIN(json_array_size(findings), MAX_SAID); i++) {
        const json_t *f = json_array_get(findings, i);
        if (!is_difference(f) || f == worst) continue;
        dc_text text = { 0 };
        add_condition(&text, result, f);
        dc_text_puts(&text, ", ");
        add_share(&text, f);
        DC_SAY(&lines, lines.n ? "" : "also", "%s", text.bytes);
        free(text.bytes);
    }
    if (dc_streq(dc_json_string(worst, "axis"), "repeats") &&
        dc_streq(dc_json_string(run_of(result, worst), "observed.cache"), "unverified"))
        DC_SAY(&lines, "cause", "perhaps its prefix cache, which was not emptied in between");
    say_cause(&lines, worst);
    if (dc_json_at(worst, "fix.start"))
        say_fix(&lines, dc_json_at(worst, "fix"));
    else
        say_next_step(&lines, result, worst);
    for (size_t i = 0; i < DC_MIN(json_array_size(remedies), MAX_SAID); i++)
        say_remedy(&lines, i ? "" : "tried", json_array_get(remedies, i));
    return lines;
}
