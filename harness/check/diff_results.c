/* Two results of one scenario, run by run: last night's against tonight's, say. */
#include "base/clock.h"
#include "harness/check/diff.h"
#include "harness/compare/comparison.h"

static const json_t *run_named(const json_t *result, const char *id)
{
    size_t i;
    const json_t *run;
    json_array_foreach (dc_json_at(result, "runs"), i, run)
        if (dc_streq(dc_json_string(run, "id"), id) && json_array_size(dc_json_at(run, "requests")))
            return run;
    return NULL;
}

static const char *add_run(json_t *result, const json_t *run, char side, const char *against,
                           const char *status)
{
    json_t *copy = json_copy((json_t *)run);
    dc_json_extend(copy,
                   json_pack("{so ss? ss? ss}", "id",
                             json_sprintf("%c/%s", side, dc_json_string(run, "id")), "against",
                             against, "axis", against ? "result" : NULL, "status", status));
    json_array_append_new(dc_json_at(result, "runs"), copy);
    return dc_json_string(copy, "id");
}

/* Whether each output that some pass of `a` gave is among those of `b`. Of later passes, a result
 * keeps the hashes. */
static bool has_passes_within(const json_t *a, const json_t *b)
{
    json_t *known = json_object();
    bool is_within = true;
    for (int side = 1; side >= 0; side--) {
        const json_t *request = side ? b : a, *groups = dc_json_at(request, "repeats");
        for (size_t i = 0; i < DC_MAX(json_array_size(groups), 1); i++) {
            const json_t *group = groups ? json_array_get(groups, i) : request;
            char *key =
                dc_format("%s%s", dc_request_hash(group), dc_json_string(group, "tokens_sha256"));
            if (side) json_object_set_new(known, key, json_true());
            is_within &= json_object_get(known, key) != NULL;
            free(key);
        }
    }
    json_decref(known);
    return is_within;
}

static bool has_failed(const json_t *result, const json_t *run)
{
    bool failed = dc_streq(dc_json_string(run, "status"), "diverged");
    size_t i;
    const json_t *control;
    json_array_foreach (dc_json_at(result, "controls"), i, control)
        failed |= json_equal(dc_json_at(control, "run"), dc_json_at(run, "id")) &&
                  dc_streq(dc_json_string(control, "status"), "diverged");
    return failed;
}

/* For two runs whose first passes agree: what else the results hold against one of them; or NULL.
 */
static dc_finding *compare_the_rest(json_t *const results[2], const json_t *const runs[2],
                                    dc_output_id ids[2])
{
    const char *why =
        has_failed(results[0], runs[0]) != has_failed(results[1], runs[1])
            ? "their first passes agree, but only one of the two checks found the run to diverge"
            : NULL;
    for (int i = (int)json_array_size(dc_json_at(runs[0], "requests")) - 1; i >= 0; i--) {
        const json_t *a = json_array_get(dc_json_at(runs[0], "requests"), i),
                     *b = json_array_get(dc_json_at(runs[1], "requests"), i);
        if (!(dc_json_at(a, "repeats") || dc_json_at(b, "repeats")) ||
            (has_passes_within(a, b) && has_passes_within(b, a)))
            continue;
        ids[0].prompt = ids[1].prompt = i;
        why = "their first passes agree, but later ones do not";
    }
    dc_finding *f = why ? dc_finding_new(DC_FOUND_DIFFERENCE, "result", ids[0], ids[1]) : NULL;
    if (f) dc_finding_lacks(f, "%s", why);
    return f;
}

static void compare_runs(json_t *result, json_t *const results[2], const json_t *const runs[2],
                         int *weakest)
{
    dc_output_id ids[2] = { { add_run(result, runs[0], 'A', NULL, "baseline") } };
    ids[1].run = add_run(result, runs[1], 'B', ids[0].run, "identical");
    dc_comparison c = { { .axis = "result", .result = result } };
    for (int i = 0; i < (int)json_array_size(dc_json_at(runs[0], "requests")); i++) {
        dc_output a = dc_output_read(json_array_get(dc_json_at(runs[0], "requests"), i)),
                  b = dc_output_read(json_array_get(dc_json_at(runs[1], "requests"), i));
        a.trace = b.trace = NULL; /* a diff's result names files that may have changed since */
        c.terms.rule.compare.on = DC_MAX(dc_output_offers(&a), dc_output_offers(&b));
        c.terms.rule.skipped = dc_output_lacks(&a) | dc_output_lacks(&b);
        *weakest = DC_MAX(*weakest, c.terms.rule.compare.on);
        dc_comparison_add(&c, (dc_side){ { ids[0].run, .prompt = i }, &a },
                          (dc_side){ { ids[1].run, .prompt = i }, &b }, &(dc_error){ "" });
        dc_output_release(&a);
        dc_output_release(&b);
    }
    dc_finding *f = dc_comparison_finish(&c, NULL);
    if (f) dc_finding_lacks(f, "a result holds no tensors");
    if (!f) f = compare_the_rest(results, runs, ids);
    if (!f) return;
    json_t *changes = json_array();
    dc_list_changes(changes, "", dc_json_at(runs[0], "settings"), dc_json_at(runs[1], "settings"));
    dc_finding_add(f, "changes", changes);
    dc_finding_excuse(f, false);
    dc_diff_report(result, f);
}

static dc_status compare_results(json_t *result, json_t *a, json_t *b,
                                 const dc_diff_options *options, dc_error *err)
{
    if (!json_equal(dc_json_at(a, "prompts"), dc_json_at(b, "prompts")))
        return dc_fail(err, "%s and %s are about different prompts", options->paths[0],
                       options->paths[1]);
    for (int side = 0; side < 2; side++)
        if (dc_streq(dc_json_string(side ? b : a, "verdict"), "error"))
            dc_json_add_line(dc_json_at(result, "errors"),
                             "%s is the result of an incomplete check", options->paths[side]);
    int weakest = DC_ON_LOGITS;
    size_t i, n_shared = 0;
    json_t *run, *finding;
    json_array_foreach (dc_json_at(a, "runs"), i, run) {
        const json_t *other = run_named(b, dc_json_string(run, "id"));
        if (!other || !json_array_size(dc_json_at(run, "requests"))) continue;
        compare_runs(result, (json_t *[]){ a, b }, (const json_t *[]){ run, other }, &weakest);
        n_shared++;
    }
    if (!n_shared)
        return dc_fail(err, "%s and %s have no finished run in common", options->paths[0],
                       options->paths[1]);
    size_t n_alone = i + json_array_size(dc_json_at(b, "runs")) - 2 * n_shared;
    if (n_alone)
        json_array_append_new(
            dc_json_at(result, "notes"),
            json_sprintf("%zu runs are in one result only, and were not compared", n_alone));
    json_array_foreach (dc_json_at(result, "findings"), i, finding) {
        dc_list_changes(dc_json_at(finding, "changes"), "model.", dc_json_at(a, "model"),
                        dc_json_at(b, "model"));
        dc_list_changes(dc_json_at(finding, "changes"), "environment.",
                        dc_json_at(a, "environment"), dc_json_at(b, "environment"));
    }
    dc_json_extend(result,
                   json_pack("{ss sO sO?}", "compared", dc_compare_names[weakest], "prompts",
                             dc_json_at(a, "prompts"), "model", dc_json_at(b, "model")));
    return DC_OK;
}

dc_status dc_diff_results(json_t **out, const dc_diff_options *options, dc_error *err)
{
    double start = dc_seconds();
    json_t *a = NULL, *b = NULL,
           *result = dc_result_blank("diff", options->command, (dc_compare){ 0 });
    dc_status st =
        options->model || options->allows_rounding
            ? dc_fail(err, "--model and --allow-rounding need tensors, and results hold none")
            : DC_OK;
    if (st == DC_OK) st = dc_result_load(&a, options->paths[0], err);
    if (st == DC_OK) st = dc_result_load(&b, options->paths[1], err);
    if (st == DC_OK) st = compare_results(result, a, b, options, err);
    dc_diff_settle(result, start);
    *out = st == DC_OK ? json_incref(result) : NULL;
    json_decref(result);
    json_decref(a);
    json_decref(b);
    return st;
}
