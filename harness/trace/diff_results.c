/* Two results of one scenario, run by run: last night's against tonight's, say. */
#include "base/clock.h"
#include "harness/check/finding.h"
#include "harness/check/result.h"
#include "harness/trace/diff.h"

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

static void compare_runs(json_t *result, const json_t *a, const json_t *b, int *weakest)
{
    const char *first = add_run(result, a, 'A', NULL, "baseline"),
               *second = add_run(result, b, 'B', first, "identical");
    json_t *found = json_array(), *runs = dc_json_at(result, "runs");
    size_t i;
    const json_t *x;
    json_array_foreach (dc_json_at(a, "requests"), i, x) {
        const json_t *y = json_array_get(dc_json_at(b, "requests"), i);
        dc_compare compare = { DC_MAX(dc_request_offers(x), dc_request_offers(y)) };
        *weakest = DC_MAX(*weakest, compare.on);
        if (!dc_outputs_differ(compare, x, y)) continue;
        json_t *finding = dc_finding_blank("difference", second, first, "result", (int)i);
        dc_outputs_describe(finding, x, y, 0);
        json_object_set_new(finding, "missing", json_string("a result holds no tensors"));
        json_array_append_new(found, finding);
    }
    dc_result_count(result, (long long)i);
    json_t *worst = dc_worst_finding(found, (int)i, false);
    if (worst) {
        json_object_set_new(worst, "changes", json_array());
        dc_list_changes(dc_json_at(worst, "changes"), "", dc_json_at(a, "settings"),
                        dc_json_at(b, "settings"));
        json_array_append(dc_json_at(result, "findings"), worst);
        json_object_set_new(json_array_get(runs, json_array_size(runs) - 1), "status",
                            json_string("diverged"));
    }
    json_decref(found);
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
                             "%s is of a check that could not be made in full",
                             options->paths[side]);
    int weakest = DC_ON_LOGITS;
    size_t i, n_shared = 0;
    json_t *run, *finding;
    json_array_foreach (dc_json_at(a, "runs"), i, run) {
        const json_t *other = run_named(b, dc_json_string(run, "id"));
        if (!other || !json_array_size(dc_json_at(run, "requests"))) continue;
        compare_runs(result, run, other, &weakest);
        n_shared++;
    }
    if (!n_shared)
        return dc_fail(err, "%s and %s have no finished run in common", options->paths[0],
                       options->paths[1]);
    size_t n_alone = i + json_array_size(dc_json_at(b, "runs")) - 2 * n_shared;
    if (n_alone)
        json_array_append_new(
            dc_json_at(result, "notes"),
            json_sprintf("%zu runs are in one result only, and went uncompared", n_alone));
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
