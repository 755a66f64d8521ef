#include "harness/result/verdict.h"

#include <math.h>
#include <string.h>
#include <strings.h>

static bool is_bug(const json_t *finding)
{
    return dc_streq(dc_json_string(finding, "class"), "bug");
}

static void put_bugs_first(json_t *result)
{
    json_t *sorted = json_array(), *finding;
    size_t i;
    for (int bugs = 1; bugs >= 0; bugs--)
        json_array_foreach (dc_json_at(result, "findings"), i, finding)
            if (is_bug(finding) == bugs) json_array_append(sorted, finding);
    json_object_set_new(result, "findings", sorted);
}

/* A list allows any of its values, a mapping may leave keys out, and a tensor may go by its name
 * within a layer. */
static bool fits(const char *key, const json_t *wanted, const json_t *found)
{
    size_t i;
    const json_t *option;
    json_array_foreach (wanted, i, option)
        if (fits(key, option, found)) return true;
    if (json_is_array(wanted) && json_equal(wanted, found)) return true;
    if (json_is_object(wanted)) {
        const char *inner;
        json_object_foreach ((json_t *)wanted, inner, option)
            if (!fits(inner, option, json_object_get(found, inner))) return false;
        return true;
    }
    const char *name = json_string_value(wanted), *text = json_string_value(found);
    if (!name || !text) return json_is_null(wanted) || json_equal(wanted, found);
    const char *dot = strrchr(text, '.');
    return !strcasecmp(name, text) || (dc_streq(key, "tensor") && dot && dc_streq(name, dot + 1));
}

char *dc_expect_objection(const json_t *finding, const json_t *expect)
{
    const char *key, *run = dc_json_string(finding, "run");
    const json_t *wanted;
    json_object_foreach ((json_t *)expect, key, wanted) {
        const json_t *found = json_object_get(finding, key);
        if (dc_streq(key, "verdict") || fits(key, wanted, found)) continue;
        char *is = json_dumps(found ? found : json_null(), JSON_ENCODE_ANY),
             *should = json_dumps(wanted, JSON_ENCODE_ANY);
        char *text = dc_format("the finding in %s has %s %s, not %s", run, key, is, should);
        free(should);
        free(is);
        return text;
    }
    if (!is_bug(finding) || dc_json_at(expect, "class")) return NULL;
    return dc_format("the finding in %s is a bug, which only 'class: bug' excuses", run);
}

/* Excused findings need not fit, but they do not stand in for the one that is expected. */
static char *why_none_fits(const json_t *findings, const json_t *expect)
{
    char *why = NULL;
    for (size_t i = 0; i < json_array_size(findings) && (i == 0 || why); i++) {
        free(why);
        why = dc_expect_objection(json_array_get(findings, i), expect);
    }
    return why;
}

void dc_verdict_settle(json_t *result, const json_t *expect)
{
    put_bugs_first(result);
    json_t *errors = dc_json_at(result, "errors"), *findings = dc_json_at(result, "findings");
    if (!json_array_size(errors) && dc_json_long(result, "comparisons") == 0 &&
        !dc_json_at(result, "audit"))
        json_array_append_new(errors, json_string("nothing was compared"));
    const char *verdict = json_array_size(errors)     ? "error"
                          : json_array_size(findings) ? "diverged"
                                                      : "identical";
    const char *wanted = dc_json_string(expect, "verdict");
    size_t n_excused = 0;
    for (size_t i = 0; i < json_array_size(findings); i++)
        n_excused += dc_json_bool(json_array_get(findings, i), "excused");
    bool is_as_good =
        n_excused && n_excused == json_array_size(findings) && !json_array_size(errors);
    is_as_good |=
        dc_json_at(result, "shard") && dc_streq(verdict, "identical"); /* another may diverge */
    char *reason = dc_streq(verdict, wanted) || is_as_good
                       ? NULL
                       : dc_format("the verdict is %s, not %s", verdict, wanted);
    for (size_t i = 0; !reason && i < json_array_size(findings); i++)
        if (!dc_json_bool(json_array_get(findings, i), "excused"))
            reason = dc_expect_objection(json_array_get(findings, i), expect);
    if (!reason && is_as_good && !dc_json_at(result, "shard"))
        reason = why_none_fits(findings, expect);

    /* A fault that strikes each output with this chance spares all of them one time in twenty. */
    long long n = dc_json_long(result, "comparisons");
    if (dc_streq(verdict, "identical") && n > 0)
        json_object_set_new(result, "detection",
                            json_pack("{so so}", "confidence", dc_json_rounded(0.95, 2), "rate",
                                      dc_json_rounded(-expm1(log(0.05) / (double)n), 3)));

    bool failed = reason || dc_streq(dc_json_string(result, "golden.status"), "mismatch");
    int status = json_array_size(errors) ? DC_EXIT_ERROR : failed ? DC_EXIT_FAILED : DC_EXIT_PASSED;
    dc_json_extend(result, json_pack("{ss si s{sO sb so}}", "verdict", verdict, "exit_status",
                                     status, "expect", "wanted", expect, "met", !reason, "reason",
                                     dc_json_from_string(reason)));
    free(reason);
}
