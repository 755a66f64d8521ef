/* What came of a finding: how often, how it grew, and what the caller saw. */
#include "harness/report/topics.h"
#include "harness/result/output.h"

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

void dc_say_flakiness(dc_lines *lines, const json_t *f)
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
           is(flaky, "unit", dc_json_string(f, "axis")) ? "differ from the most common output"
                                                        : "differ",
           json_array_size(groups), text.size ? text.bytes : "",
           json_array_size(groups) > MAX_GROUPS ? ", ..." : "");
    free(text.bytes);
}

void dc_say_growth(dc_lines *lines, const json_t *f)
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
        DC_SAY(lines, "growth", "the hidden state's relative error is %s after layer%s %s",
               sizes.bytes, dc_plural(n), layers.bytes);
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
        DC_SAY(lines, "experts", "both runs chose the same experts");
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
        DC_SAY(lines, "texts", "first differ at byte %zu: \"%.20s\" becomes \"%.20s\"",
               json_string_length(dc_json_at(first, "shared")), dc_json_string(first, "rest"),
               dc_json_string(second, "rest"));
    else if (!dc_json_at(f, "part") && n != 0)
        DC_SAY(lines, "tokens", "the same in both runs");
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
        snprintf(lead, sizeof lead, "; it had led the runner-up by %.3g",
                 number_at(token, "margins", 0));
    DC_SAY(lines, "tokens", "first differ at output token %d: %s becomes %s%s",
           dc_json_int(token, "index"), was, is, lead);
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
        DC_SAY(lines, "", "when both runs are fed the same text, %d of %d choices differ",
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

void dc_say_output(dc_lines *lines, const json_t *f)
{
    if (dc_json_at(f, "logprobs") && (!dc_json_at(f, "tensor") || is_probed(f)))
        say_logprobs(lines, f);
    if (dc_json_at(f, "outputs.position"))
        DC_SAY(lines, "position",
               "all %zu prompts that differ first do so at position %d, whatever their lengths",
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
