#include "harness/check/reference.h"

#include "harness/check/finding.h"
#include "harness/check/result.h"
#include "harness/check/temperature.h"
#include "harness/target/answer.h"
#include "harness/trace/diff.h"
#include "harness/trace/pair.h"
#include "harness/trace/trace.h"
#include "harness/trace/write.h"

dc_status dc_reference_load(json_t **out, const char *path, dc_error *err)
{
    if (dc_path_is_folder(path) || dc_ends_with(path, ".safetensors"))
        return dc_traces_load_answers(out, path, err);
    json_t *line, *answer;
    size_t i;
    DC_TRY(dc_jsonl_load(out, path, err));
    json_array_foreach (*out, i, line) {
        if (dc_answer_read(&answer, line, err) != DC_OK)
            return dc_fail(err, "%s: answer %zu: %s", path, i, err->message);
        json_array_set_new(*out, i, answer);
    }
    return DC_OK;
}

/* The same answer with its prompt ending after `prompt`; NULL if it does not start with that. */
static json_t *fitted(const json_t *answer, const json_t *prompt)
{
    const json_t *own = dc_json_at(answer, "prompt_ids");
    size_t n = json_array_size(prompt), n_own = json_array_size(own);
    for (size_t i = 0; i < n; i++)
        if (!json_equal(json_array_get(own, i), json_array_get(prompt, i))) return NULL;
    if (n == n_own) return json_incref((json_t *)answer);
    if (!dc_json_at(answer, "trace")) return NULL;
    dc_trace trace;
    json_t *longer = NULL;
    if (dc_trace_open(&trace, dc_json_string(answer, "trace"), &(dc_error){ "" }) == DC_OK) {
        trace.n_prompt = (int)n;
        longer = dc_trace_answer(&trace);
    }
    dc_trace_close(&trace);
    return longer;
}

/* By their tokens where both sides have those, starting at the prompt's own place; else by place.
 */
static json_t *answer_for(const json_t *reference, const json_t *request, size_t place)
{
    const json_t *prompt = dc_json_at(request, "prompt_ids");
    size_t n = json_array_size(reference);
    if (!prompt || !dc_json_at(json_array_get(reference, 0), "prompt_ids"))
        return json_incref(json_array_get(reference, place));
    json_t *found = NULL;
    for (size_t i = 0; i < n && !found; i++)
        found = fitted(json_array_get(reference, (place + i) % n), prompt);
    return found;
}

static dc_status force_tokens(dc_job *job, const dc_config *config, const json_t *answers,
                              dc_error *err)
{
    for (int i = 0; i < job->requests.n; i++) {
        const json_t *answer = json_array_get(answers, i);
        dc_request *r = &job->requests.at[i];
        r->forced = dc_json_to_ints(dc_json_at(answer, "output_ids"));
        if (dc_json_at(answer, "trace") &&
            r->ids.n + r->forced.n == dc_json_int(answer, "positions"))
            DC_PUSH(r->forced, 0); /* so that the last row is computed */
        for (int j = 0; j < r->forced.n; j++)
            if (r->forced.at[j] >= config->vocab || r->ids.n + j > config->context)
                return dc_fail(
                    err,
                    "the reference of prompt %d does not fit the model's vocabulary or context", i);
    }
    return DC_OK;
}

typedef struct {
    dc_session *s;
    const dc_run *baseline;
    json_t *answers;     /* of the reference, by prompt */
    dc_outcome followed; /* our engine's run on their tokens, if it was made */
    char *scratch;       /* with that run's traces */
} comparison;

static dc_status follow(comparison *c, dc_error *err)
{
    const dc_subject *subject = c->s->subject;
    const json_t *first = json_array_get(c->answers, 0);
    bool wants_traces = dc_json_at(first, "trace") && c->s->compare.on == DC_ON_LOGITS;
    if (!subject->model ||
        !(wants_traces || (dc_json_at(first, "logprobs") && dc_json_at(first, "output_ids") &&
                           c->s->compare.on <= DC_ON_LOGPROBS)))
        return DC_OK;
    dc_job job = dc_session_job(c->s, c->baseline, 1);
    job.capture.scope = wants_traces ? DC_CAPTURE_ALL : DC_CAPTURE_LOGITS;
    if (force_tokens(&job, &subject->model->config, c->answers, err) != DC_OK) {
        dc_job_release(&job);
        return DC_ERROR;
    }
    DC_TRY(dc_session_run(&c->followed, c->s, &job, "following the reference in", c->baseline->id,
                          err));
    if (wants_traces) DC_TRY(dc_path_make_scratch(&c->scratch, err));
    return wants_traces ? dc_traces_write(c->scratch, subject, &c->followed,
                                          c->baseline->settings->engine.dtype, err)
                        : DC_OK;
}

static dc_status compare_outputs(bool *differs, json_t *finding, const comparison *c,
                                 const json_t *theirs, const json_t *ours, int prompt,
                                 dc_error *err)
{
    dc_compare compare = c->s->compare;
    int offered =
        DC_MAX(DC_MAX(dc_request_offers(theirs), dc_request_offers(ours)), DC_ON_LOGPROBS);
    if ((compare.is_given && compare.on > DC_ON_LOGITS && offered > compare.on) ||
        (!dc_request_tokens(theirs) && !dc_json_at(ours, "text")))
        return dc_fail(err, "the reference of prompt %d lacks the %s to compare", prompt,
                       dc_compare_names[compare.on]);
    compare.on = DC_MAX(compare.on, offered);
    if (compare.on == DC_ON_LOGPROBS && dc_request_n_missing(theirs))
        return dc_fail(err,
                       "the reference of prompt %d lacks some logprobs, and what is missing is "
                       "never taken to be equal",
                       prompt);
    if (dc_json_long(c->s->result, "comparisons") == prompt)
        json_object_set_new(c->s->result, "compared", json_string(dc_compare_names[compare.on]));
    if (compare.on > DC_ON_LOGPROBS && !compare.is_given)
        dc_session_note(c->s, "the reference is compared on its %s only",
                        dc_compare_names[compare.on]);
    *differs = dc_outputs_differ(compare, theirs, ours);
    dc_outputs_describe(finding, theirs, ours, compare.tolerance);
    json_object_set_new(finding, "missing", json_string("the reference shows no tensors"));
    json_t *fit = *differs && c->followed.json && compare.on == DC_ON_LOGPROBS
                      ? dc_fit_temperature(&c->followed.parcels, prompt,
                                           dc_json_int(ours, "prompt_tokens"), theirs)
                      : NULL;
    if (fit)
        dc_json_extend(finding,
                       json_pack("{ss sn so}", "class", "sampling", "missing", "temperature", fit));
    return DC_OK;
}

static dc_status compare_prompt(json_t **out, const comparison *c, int prompt, dc_error *err)
{
    const json_t *theirs = json_array_get(c->answers, prompt),
                 *own = dc_output_json(c->s, (dc_output){ c->baseline, 0, prompt });
    /* Forced tokens are the reference's own, so they serve only where more than tokens is compared.
     */
    bool is_followed = c->followed.json && dc_request_offers(theirs) <= DC_ON_LOGPROBS;
    const json_t *ours = json_array_get(
        dc_json_at(is_followed ? c->followed.json : c->baseline->json, "requests"), prompt);
    char *path = c->scratch ? dc_trace_path(c->scratch, prompt)
                            : dc_strdup(c->s->compare.on == DC_ON_LOGITS || !c->s->compare.is_given
                                            ? dc_json_string(own, "trace")
                                            : "");
    dc_trace_pair pair = { { dc_json_string(theirs, "trace"), path },
                           { "reference", c->baseline->id },
                           c->s->subject->model,
                           c->s->scenario->diagnose.coverage,
                           c->s->result };
    json_t *finding =
        dc_finding_blank("difference", c->baseline->id, "reference", "reference", prompt);
    bool differs = false;
    bool has_tensors = *path && *pair.paths[0];
    dc_status st = has_tensors ? dc_trace_pair_compare(&differs, finding, &pair, err)
                               : compare_outputs(&differs, finding, c, theirs, ours, prompt, err);
    if (has_tensors && dc_json_long(c->s->result, "comparisons") == prompt)
        json_object_set_new(c->s->result, "compared", json_string("tensors"));
    *out = differs ? json_incref(finding) : NULL;
    json_decref(finding);
    free(path);
    return st;
}

static dc_status compare_all(json_t *found, comparison *c, const json_t *reference, dc_error *err)
{
    int n = c->s->subject->prompts.n;
    for (int i = 0; i < n; i++)
        if (json_array_append_new(
                c->answers,
                answer_for(reference, json_array_get(dc_json_at(c->baseline->json, "requests"), i),
                           i)) != 0)
            return dc_fail(err, "the reference has nothing that starts with prompt %d", i);
    DC_TRY(follow(c, err));
    for (int i = 0; i < n; i++) {
        json_t *finding;
        DC_TRY(compare_prompt(&finding, c, i, err));
        json_array_append_new(found, finding);
        dc_result_count(c->s->result, 1);
        dc_result_count(c->baseline->json, 1);
    }
    return DC_OK;
}

void dc_reference_compare(json_t *findings, dc_session *s, const json_t *reference,
                          const dc_run *baseline)
{
    comparison c = { s, baseline, json_array() };
    json_t *found = json_array();
    dc_error err;
    if (compare_all(found, &c, reference, &err) != DC_OK)
        dc_session_error(s, "%s: %s", baseline->id, err.message);
    json_t *worst =
        dc_worst_finding(found, s->subject->prompts.n, s->scenario->reference_may_round);
    if (worst) json_array_append(findings, worst);
    dc_path_remove_scratch(c.scratch);
    dc_outcome_release(&c.followed);
    json_decref(c.answers);
    json_decref(found);
}
