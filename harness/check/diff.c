#include "harness/check/diff.h"

#include "base/clock.h"
#include "harness/compare/comparison.h"
#include "harness/recording/trace.h"
#include "harness/result/verdict.h"
#include "harness/target/answer.h"
#include "harness/target/python.h"

void dc_diff_report(json_t *result, dc_finding *f)
{
    if (!f) return;
    json_t *runs = dc_json_at(result, "runs");
    json_array_append_new(dc_json_at(result, "findings"), dc_finding_to_json(f));
    json_object_set_new(json_array_get(runs, json_array_size(runs) - 1), "status",
                        json_string("diverged"));
    dc_finding_free(f);
}

void dc_diff_settle(json_t *result, double start)
{
    json_t *expect = json_pack("{ss}", "verdict", "identical");
    dc_verdict_settle(result, expect);
    json_object_del(result, "detection");
    json_object_set_new(result, "seconds", dc_json_rounded(dc_seconds() - start, 4));
    json_decref(expect);
}

/* What tells which request a trace is of. */
typedef struct {
    dc_ints tokens;
    int n_prompt;
    bool says_prompt; /* or else it may be all output */
} outline;

static outline *outlines_of(const json_t *answers)
{
    outline *all = dc_alloc(json_array_size(answers), sizeof *all);
    size_t i, j;
    const json_t *answer, *id;
    json_array_foreach (answers, i, answer) {
        int n_prompt = dc_json_int(answer, "prompt_tokens");
        all[i] = (outline){ dc_json_to_ints(dc_json_at(answer, "prompt_ids")), n_prompt,
                            n_prompt < dc_json_int(answer, "positions") };
        const json_t *output = dc_json_at(answer, "output_ids");
        json_array_foreach (output, j, id)
            DC_PUSH(all[i].tokens, (int)json_integer_value(id));
    }
    return all;
}

/* How many tokens two traces share; 0 if they part inside both prompts, as other requests do. */
static int kinship(const outline *a, const outline *b)
{
    int n = 0;
    while (n < DC_MIN(a->tokens.n, b->tokens.n) && a->tokens.at[n] == b->tokens.at[n])
        n++;
    return (a->says_prompt || b->says_prompt) && n < DC_MIN(a->n_prompt, b->n_prompt) ? 0 : n;
}

/* The closest of the n `others` to own[place], or -1. Among equals, that of its own place wins. */
static int closest(const outline *own, size_t place, const outline *others, size_t n)
{
    int best = -1, most = 0;
    for (size_t i = 0; i < n && most < own[place].tokens.n; i++) {
        int other = (int)((place + i) % n), shared = kinship(&own[place], &others[other]);
        if (shared > most) best = other;
        most = DC_MAX(most, shared);
    }
    return best;
}

typedef struct {
    const dc_diff_options *options;
    const dc_inputs *inputs;
    json_t *result, *answers[2];
    dc_comparison comparison;
    dc_python python;
    dc_error refusal; /* of the model, by our engine */
} differ;

/* Has transformers judge a trace, if the model is one that our engine refused. Borrowed. */
static dc_status replay(const json_t **out, differ *d, const char *path, dc_error *err)
{
    if (!d->inputs->refused_model) return DC_OK;
    if (dc_python_judge_trace(out, &d->python, d->inputs->refused_model, path,
                              &(dc_watch){ d->options->progress, "replaying a trace" },
                              err) != DC_OK)
        return dc_fail(err, "%s\nNor could transformers check %s: %s", d->refusal.message, path,
                       err->message);
    json_object_set_new(d->result, "model",
                        json_pack("{so sO ss}", "name", dc_json_from_string(d->options->model),
                                  "family", dc_json_at(*out, "family"), "replayed_by",
                                  "transformers"));
    return DC_OK;
}

static json_t *as_request(const differ *d, const json_t *answer, int prompt)
{
    json_t *request = json_pack("{si}", "prompt", prompt), *pieces = json_array();
    dc_ints ids = dc_json_to_ints(dc_json_at(answer, "output_ids"));
    for (int i = 0; i < ids.n; i++)
        json_array_append_new(pieces, dc_inputs_text(d->inputs, &ids.at[i], 1));
    json_object_update(request, (json_t *)answer);
    dc_json_extend(request, json_pack("{so sO*}", "text", dc_inputs_text(d->inputs, ids.at, ids.n),
                                      "pieces", d->inputs->tokenizer ? pieces : NULL));
    dc_answer_seal(request);
    json_decref(pieces);
    free(ids.at);
    return request;
}

static dc_status compare_pair(differ *d, const json_t *first, const json_t *second, dc_error *err)
{
    json_t *prompts = dc_json_at(d->result, "prompts");
    int prompt = (int)json_array_size(prompts);
    dc_output outputs[2];
    dc_side sides[2];
    for (int side = 0; side < 2; side++) {
        json_t *run = json_array_get(dc_json_at(d->result, "runs"), side),
               *request = as_request(d, side ? second : first, prompt);
        json_array_append_new(dc_json_at(run, "requests"), request);
        outputs[side] = dc_output_read(request);
        sides[side] = (dc_side){ { dc_json_string(run, "id"), .prompt = prompt }, &outputs[side] };
    }
    const dc_ints *ids = &outputs[0].prompt_ids;
    json_array_append_new(
        prompts,
        json_pack("{so si}", "text", dc_inputs_text(d->inputs, ids->at, ids->n), "tokens", ids->n));
    if (dc_path_is_same(outputs[0].trace, outputs[1].trace))
        dc_result_note(d->result,
                       "both paths lead to the same file, so a trace was compared with itself");
    dc_status st = DC_OK;
    for (int side = 0; side < 2 && st == DC_OK; side++)
        st = replay(&sides[side].replay, d, outputs[side].trace, err);
    if (st == DC_OK) st = dc_comparison_add(&d->comparison, sides[0], sides[1], err);
    dc_output_release(&outputs[0]);
    dc_output_release(&outputs[1]);
    return st;
}

static dc_status compare_with(differ *d, int side, size_t own, int partner, dc_error *err)
{
    return compare_pair(d, json_array_get(d->answers[0], side ? (size_t)partner : own),
                        json_array_get(d->answers[1], side ? own : (size_t)partner), err);
}

/* Each trace of the larger set is compared with its closest, so several may share one. Then come
 * those of the other set that none chose: one that has diverged is the closest of none. */
static dc_status compare_sets(differ *d, dc_error *err)
{
    size_t sizes[] = { json_array_size(d->answers[0]), json_array_size(d->answers[1]) };
    outline *outlines[] = { outlines_of(d->answers[0]), outlines_of(d->answers[1]) };
    int large = sizes[1] >= sizes[0], small = !large, n_alone = 0;
    bool *is_met = dc_alloc(sizes[small], sizeof *is_met);
    dc_status st = DC_OK;
    for (size_t i = 0; i < sizes[large] && st == DC_OK; i++) {
        dc_progress_show(d->options->progress, "comparing traces",
                         (double)i / (double)sizes[large]);
        int partner = closest(outlines[large], i, outlines[small], sizes[small]);
        n_alone += partner < 0;
        if (partner >= 0) is_met[partner] = true;
        if (partner >= 0) st = compare_with(d, large, i, partner, err);
    }
    for (size_t i = 0; i < sizes[small] && st == DC_OK; i++) {
        if (is_met[i]) continue;
        int partner = closest(outlines[small], i, outlines[large], sizes[large]);
        st = partner >= 0
                 ? compare_with(d, small, i, partner, err)
                 : dc_fail(err, "no trace of %s has the prompt of %s", d->options->paths[large],
                           dc_json_string(json_array_get(d->answers[small], i), "trace"));
    }
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < sizes[side]; i++)
            free(outlines[side][i].tokens.at);
        free(outlines[side]);
    }
    free(is_met);
    json_object_set_new(dc_json_at(d->result, "coverage"), "traces",
                        json_pack("[ii]", (int)sizes[large] - n_alone, (int)sizes[large]));
    if (n_alone)
        json_array_append_new(
            dc_json_at(d->result, "notes"),
            json_sprintf(
                "%d trace%s had no partner with the same prompt, and could not be compared",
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
        dc_dtype_names[trace.track.dtype], "engine", dc_json_at(trace.file.metadata, "engine"),
        "observed", "traces", (int)json_array_size(d->answers[side]), "taps", trace.graph.taps.n,
        "requests");
    json_array_append_new(dc_json_at(d->result, "runs"), run);
    dc_trace_close(&trace);
    return st;
}

static bool are_both_ours(const json_t *result)
{
    bool are_ours = true;
    size_t side;
    const json_t *run;
    json_array_foreach (dc_json_at(result, "runs"), side, run)
        are_ours &= dc_starts_with(dc_json_string(run, "settings.engine"), "detcheck ");
    return are_ours;
}

dc_status dc_diff_traces(json_t **result, const dc_diff_options *options, dc_error *err)
{
    double start = dc_seconds();
    dc_inputs inputs = { 0 };
    differ d = { options, &inputs, dc_result_blank("diff", options->command, (dc_compare){ 0 }),
                 .python = { .secrets = &(dc_strings){ 0 },
                             { dc_path_resolve(options->folder, "torch.log") },
                             -1 } };
    json_object_set_new(d.result, "compared", json_string("tensors"));
    dc_status st = add_side(&d, 0, err);
    if (st == DC_OK) st = add_side(&d, 1, err);
    if (st == DC_OK && options->model)
        st = dc_inputs_load_model(&inputs, options->model, options->progress, err);
    if (inputs.model && !are_both_ours(d.result)) st = dc_inputs_take_foreign_traces(&inputs, err);
    if (st == DC_OK && options->model) dc_result_set_model(d.result, options->model, &inputs);
    if (inputs.refused_model) {
        d.refusal = *err;
        st = DC_OK;
        dc_result_note(
            d.result,
            "the built-in engine does not support this model, so transformers replayed the traces");
    }
    d.comparison.terms = (dc_terms){ .axis = "trace",
                                     .only_tensors = true,
                                     .model = inputs.model,
                                     .coverage = options->coverage,
                                     .audits_all = options->model,
                                     .result = d.result };
    if (st == DC_OK) st = compare_sets(&d, err);
    dc_finding *f = dc_comparison_finish(&d.comparison, NULL);
    if (f) dc_finding_excuse(f, options->allows_rounding);
    dc_diff_report(d.result, f);
    dc_diff_settle(d.result, start);
    *result = st == DC_OK ? json_incref(d.result) : NULL;
    dc_progress_show(options->progress, NULL, 1);
    json_decref(d.result);
    json_decref(d.answers[0]);
    json_decref(d.answers[1]);
    dc_python_release(&d.python);
    dc_inputs_release(&inputs);
    return st;
}
