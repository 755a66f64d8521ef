#include "harness/trace/diff.h"

#include "base/clock.h"
#include "harness/check/finding.h"
#include "harness/check/result.h"
#include "harness/check/verdict.h"
#include "harness/target/answer.h"
#include "harness/trace/pair.h"
#include "harness/trace/trace.h"

static int gravity(const json_t *finding)
{
    return 4 * dc_streq(dc_json_string(finding, "class"), "bug") +
           2 * !dc_json_bool(finding, "only_rounding") + (dc_json_at(finding, "token") != NULL);
}

json_t *dc_worst_finding(json_t *findings, int n_compared, bool allows_rounding)
{
    json_t *worst = json_array_get(findings, 0), *finding, *prompts = json_array();
    size_t i;
    json_array_foreach (findings, i, finding) {
        if (gravity(finding) > gravity(worst)) worst = finding;
        json_array_append(prompts, dc_json_at(finding, "prompt"));
    }
    dc_json_extend(worst, json_pack("{s{si si} so sb}", "outputs", "compared", n_compared,
                                    "differing", (int)i, "prompts", prompts, "excused",
                                    allows_rounding && dc_json_bool(worst, "only_rounding")));
    return worst;
}

void dc_diff_settle(json_t *result, double start)
{
    json_t *expect = json_pack("{ss}", "verdict", "identical");
    dc_verdict_settle(result, expect);
    json_object_del(result, "detection");
    json_object_set_new(result, "seconds", dc_json_rounded(dc_seconds() - start, 4));
    json_decref(expect);
}

static const json_t *token_at(const json_t *answer, size_t i)
{
    size_t n_prompt = json_array_size(dc_json_at(answer, "prompt_ids"));
    return i < n_prompt ? json_array_get(dc_json_at(answer, "prompt_ids"), i)
                        : json_array_get(dc_json_at(answer, "output_ids"), i - n_prompt);
}

/* How many tokens two traces share; 0 if they part inside both prompts, as other requests do. A
 * trace that does not say where its prompt ends may be all output. */
static int kinship(const json_t *a, const json_t *b)
{
    int n = 0;
    while (token_at(a, n) && json_equal(token_at(a, n), token_at(b, n)))
        n++;
    bool says_prompt = dc_json_int(a, "prompt_tokens") < dc_json_int(a, "positions") ||
                       dc_json_int(b, "prompt_tokens") < dc_json_int(b, "positions");
    return says_prompt &&
                   n < DC_MIN(dc_json_int(a, "prompt_tokens"), dc_json_int(b, "prompt_tokens"))
               ? 0
               : n;
}

/* For each of `from`, the closest of `to`, or -1. Among equals, that of its own place wins. */
static int closest(const json_t *from, size_t place, const json_t *to)
{
    int best = -1, most = 0, n = (int)json_array_size(to);
    for (int i = 0; i < n; i++) {
        int other = (int)((place + i) % n),
            shared = kinship(json_array_get(from, place), json_array_get(to, other));
        if (shared > most) best = other;
        most = DC_MAX(most, shared);
    }
    return best;
}

typedef struct {
    const dc_diff_options *options;
    const dc_subject *subject;
    json_t *result, *answers[2], *found;
} differ;

static json_t *as_request(const differ *d, const json_t *answer, int prompt)
{
    json_t *request = json_pack("{si}", "prompt", prompt), *pieces = json_array();
    dc_ints ids = dc_json_to_ints(dc_json_at(answer, "output_ids"));
    for (int i = 0; i < ids.n; i++)
        json_array_append_new(pieces, dc_subject_text(d->subject, &ids.at[i], 1));
    json_object_update(request, (json_t *)answer);
    dc_json_extend(request,
                   json_pack("{so sO*}", "text", dc_subject_text(d->subject, ids.at, ids.n),
                             "pieces", d->subject->tokenizer ? pieces : NULL));
    dc_answer_seal(request);
    json_decref(pieces);
    free(ids.at);
    return request;
}

static dc_status compare_pair(differ *d, const json_t *first, const json_t *second, dc_error *err)
{
    json_t *runs = dc_json_at(d->result, "runs"), *requests[2];
    int prompt = (int)json_array_size(dc_json_at(d->result, "prompts"));
    for (int side = 0; side < 2; side++) {
        requests[side] = as_request(d, side ? second : first, prompt);
        json_array_append_new(dc_json_at(json_array_get(runs, side), "requests"), requests[side]);
    }
    dc_ints ids = dc_json_to_ints(dc_json_at(first, "prompt_ids"));
    json_array_append_new(
        dc_json_at(d->result, "prompts"),
        json_pack("{so si}", "text", dc_subject_text(d->subject, ids.at, ids.n), "tokens", ids.n));
    free(ids.at);
    dc_result_count(d->result, 1);

    const char *names[] = { dc_json_string(json_array_get(runs, 0), "id"),
                            dc_json_string(json_array_get(runs, 1), "id") };
    dc_trace_pair pair = { { dc_json_string(first, "trace"), dc_json_string(second, "trace") },
                           { names[0], names[1] },
                           d->subject->model,
                           d->options->coverage,
                           d->result };
    json_t *finding = dc_finding_blank("difference", names[1], names[0], "trace", prompt);
    bool is_found;
    dc_outputs_describe(finding, requests[0], requests[1], 0);
    dc_status st = dc_trace_pair_compare(&is_found, finding, &pair, err);
    if (is_found) json_array_append(d->found, finding);
    json_decref(finding);
    return st;
}

/* Every trace of the larger set is compared with its closest, so several may share one. */
static dc_status compare_sets(differ *d, dc_error *err)
{
    int side = json_array_size(d->answers[1]) >= json_array_size(d->answers[0]), n_alone = 0;
    size_t n = json_array_size(d->answers[side]);
    bool *is_met = dc_alloc(n, sizeof *is_met);
    dc_status st = DC_OK;
    for (size_t i = 0; i < n && st == DC_OK; i++) {
        dc_progress_show(d->options->progress, "comparing traces", (double)i / (double)n);
        int partner = closest(d->answers[side], i, d->answers[!side]);
        const json_t *own = json_array_get(d->answers[side], i),
                     *other = json_array_get(d->answers[!side], partner);
        n_alone += partner < 0;
        if (partner >= 0) is_met[partner] = true;
        if (partner >= 0) st = compare_pair(d, side ? other : own, side ? own : other, err);
    }
    for (size_t i = 0; i < json_array_size(d->answers[!side]) && st == DC_OK; i++)
        if (!is_met[i] && closest(d->answers[!side], i, d->answers[side]) < 0)
            st = dc_fail(err, "no trace of %s has the prompt of %s", d->options->paths[side],
                         dc_json_string(json_array_get(d->answers[!side], i), "trace"));
        else
            n_alone += !is_met[i];
    free(is_met);
    if (n_alone)
        json_array_append_new(
            dc_json_at(d->result, "notes"),
            json_sprintf("%d trace%s had no partner with the same prompt, and went uncompared",
                         n_alone, dc_plural(n_alone)));
    return st;
}

static dc_status add_side(differ *d, int side, dc_error *err)
{
    DC_TRY(dc_traces_load_answers(&d->answers[side], d->options->paths[side], err));
    dc_trace trace;
    dc_status st =
        dc_trace_open(&trace, dc_json_string(json_array_get(d->answers[side], 0), "trace"), err);
    json_t *run = json_pack(
        "{so so ss? ss s{ss sO*} s{si si} s[]}", "id", dc_json_from_string(d->options->paths[side]),
        "against", dc_json_from_string(side ? d->options->paths[0] : NULL), "axis",
        side ? "trace" : NULL, "status", side ? "identical" : "baseline", "settings", "dtype",
        dc_dtype_names[trace.dtype], "engine", dc_json_at(trace.file.metadata, "engine"),
        "observed", "traces", (int)json_array_size(d->answers[side]), "taps", trace.taps.n,
        "requests");
    json_array_append_new(dc_json_at(d->result, "runs"), run);
    dc_trace_close(&trace);
    return st;
}

dc_status dc_diff_traces(json_t **result, const dc_diff_options *options, dc_error *err)
{
    double start = dc_seconds();
    dc_subject subject = { 0 };
    differ d = { options, &subject, dc_result_blank("diff", options->command, (dc_compare){ 0 }),
                 .found = json_array() };
    json_object_set_new(d.result, "compared", json_string("tensors"));
    dc_status st = add_side(&d, 0, err);
    if (st == DC_OK) st = add_side(&d, 1, err);
    if (st == DC_OK && options->model)
        st = dc_subject_load_model(&subject, options->model, options->progress, err);
    if (st == DC_OK && options->model) dc_result_set_model(d.result, options->model, &subject);
    if (st == DC_OK) st = compare_sets(&d, err);
    json_t *worst =
        dc_worst_finding(d.found, dc_json_int(d.result, "comparisons"), options->allows_rounding);
    if (worst) json_array_append(dc_json_at(d.result, "findings"), worst);
    if (worst)
        json_object_set_new(json_array_get(dc_json_at(d.result, "runs"), 1), "status",
                            json_string("diverged"));
    dc_diff_settle(d.result, start);
    *result = st == DC_OK ? json_incref(d.result) : NULL;
    dc_progress_show(options->progress, NULL, 1);
    json_decref(d.result);
    json_decref(d.found);
    json_decref(d.answers[0]);
    json_decref(d.answers[1]);
    dc_subject_release(&subject);
    return st;
}
