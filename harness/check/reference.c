#include "harness/check/reference.h"

#include "engine/serve/sampler.h"
#include "harness/check/mismatch.h"
#include "harness/recording/trace.h"
#include "harness/target/answer.h"

#include <string.h>

dc_status dc_reference_load(dc_outputs *out, const char *path, dc_error *err)
{
    json_t *answers = NULL;
    bool is_traces = dc_path_is_folder(path) || dc_ends_with(path, ".safetensors");
    dc_status st = is_traces ? dc_traces_load_answers(&answers, path, err)
                             : dc_answers_load(&answers, path, path, err);
    if (st == DC_OK) *out = dc_outputs_read(answers);
    json_decref(answers);
    return st;
}

/* The same answer with its prompt ending after `prompt`; NULL if it does not start with that. */
static json_t *fitted(const dc_output *answer, const dc_ints *prompt)
{
    const dc_ints *own = &answer->prompt_ids;
    if (own->n < prompt->n || memcmp(own->at, prompt->at, prompt->n * sizeof(int)) != 0)
        return NULL;
    if (own->n == prompt->n) return json_incref(answer->json);
    dc_trace trace = { 0 };
    json_t *longer = NULL;
    if (answer->trace && dc_trace_open(&trace, answer->trace, &(dc_error){ "" }) == DC_OK) {
        trace.track.n_prompt = prompt->n;
        longer = dc_trace_answer(&trace);
    }
    dc_trace_close(&trace);
    return longer;
}

/* By their tokens where both sides have those, starting at the prompt's own place; else by place.
 */
static json_t *answer_for(const dc_outputs *reference, const dc_ints *prompt, int place)
{
    if (!prompt->n || !reference->n || !reference->at[0].prompt_ids.n)
        return place < reference->n ? json_incref(reference->at[place].json) : NULL;
    json_t *found = NULL;
    for (int i = 0; i < reference->n && !found; i++)
        found = fitted(&reference->at[(place + i) % reference->n], prompt);
    return found;
}

typedef struct {
    dc_runner *r;
    const dc_run *baseline;
    dc_compare compare;
    dc_outputs theirs; /* by prompt */
    dc_run *followed;  /* the target's run on their tokens, or NULL */
    bool has_tensors;  /* on both sides */
    dc_comparison values, tokens;
    dc_rollouts rollouts; /* by prompt: both logprobs, as far as both have the same tokens */
    long long n_scored;   /* tokens in those */
    bool tokens_differ;   /* so some logprobs could not be paired */
} holding;

static dc_status match_prompts(holding *h, const dc_outputs *reference, dc_error *err)
{
    for (int i = 0; i < h->r->inputs->prompts.n; i++) {
        const dc_output *own = dc_runner_output(h->r, h->baseline, 0, i);
        dc_ints prompt = own->prompt_ids.n ? own->prompt_ids : h->r->inputs->prompts.at[i].ids;
        if (prompt.n) prompt.n = DC_MIN(prompt.n, own->n_prompt);
        json_t *answer = answer_for(reference, &prompt, i);
        if (!answer) return dc_fail(err, "the reference has nothing that starts with prompt %d", i);
        DC_PUSH(h->theirs, dc_output_read(answer));
        json_decref(answer);
    }
    if (reference->n > h->theirs.n)
        dc_result_note(
            h->r->result,
            "only %d of the reference's %d answers have a prompt here, and were compared",
            h->theirs.n, reference->n);
    return h->theirs.n > 0 ? DC_OK
                           : dc_fail(err, "there is no prompt to compare with the reference");
}

static dc_status force_tokens(dc_job *job, const dc_config *config, const dc_outputs *theirs,
                              dc_error *err)
{
    for (int i = 0; i < job->requests.n; i++) {
        dc_request *r = &job->requests.at[i];
        r->forced = dc_ints_copy(&theirs->at[i].ids);
        if (theirs->at[i].trace &&
            theirs->at[i].n_prompt + r->forced.n == dc_json_int(theirs->at[i].json, "positions"))
            DC_PUSH(r->forced, 0); /* so that the last row is computed */
        for (int j = 0; config && j < r->forced.n; j++)
            if (r->forced.at[j] >= config->vocab || r->ids.n + j > config->context)
                return dc_fail(
                    err,
                    "the reference of prompt %d does not fit the model's vocabulary or context", i);
    }
    return DC_OK;
}

static dc_status follow(holding *h, dc_error *err)
{
    dc_runner *r = h->r;
    const dc_output *first = h->theirs.at;
    bool can_follow = r->target->can.force && (r->inputs->model || r->target->judge_trace),
         shows_tensors = can_follow || dc_runner_output(r, h->baseline, 0, 0)->trace;
    h->has_tensors =
        first->trace && shows_tensors && (h->compare.on == DC_ON_LOGITS || !h->compare.is_given);
    bool has_logprobs = first->logprobs.n && first->has_ids && h->compare.on <= DC_ON_LOGPROBS;
    if (!can_follow || !(h->has_tensors || (has_logprobs && r->inputs->model))) return DC_OK;
    dc_job job = dc_runner_job(r, h->baseline, 1);
    job.capture.scope = h->has_tensors ? DC_CAPTURE_ALL : DC_CAPTURE_LOGITS;
    if (force_tokens(&job, r->inputs->model ? &r->inputs->model->config : NULL, &h->theirs, err) !=
        DC_OK) {
        dc_job_release(&job);
        return DC_ERROR;
    }
    h->followed = dc_runner_add_like(r, h->baseline, DC_REPLAY);
    return dc_runner_launch(r, h->followed, &job, "following the reference in", err);
}

/* At the strongest level that both offer, short of logits, which no other engine shares with us. */
static dc_status settle_level(dc_compare *out, holding *h, const dc_output *theirs,
                              const dc_output *ours, int prompt, dc_error *err)
{
    dc_compare compare = h->compare;
    int offered = DC_MAX(DC_MAX(dc_output_offers(theirs), dc_output_offers(ours)), DC_ON_LOGPROBS);
    if ((compare.is_given && compare.on > DC_ON_LOGITS && offered > compare.on) ||
        (dc_output_length(theirs) < 0 && !ours->text && !h->r->inputs->tokenizer))
        return dc_fail(err, "the reference of prompt %d lacks the %s to compare", prompt,
                       dc_compare_names[compare.on]);
    compare.on = DC_MAX(compare.on, offered);
    if (compare.on == DC_ON_LOGPROBS && dc_output_n_missing(theirs))
        return dc_fail(err,
                       "the reference of prompt %d lacks some logprobs, so it cannot be compared",
                       prompt);
    if (compare.on > DC_ON_LOGPROBS && !compare.is_given)
        dc_result_note(h->r->result, "the reference is compared on its %s only",
                       dc_compare_names[compare.on]);
    *out = compare;
    return DC_OK;
}

/* Forced tokens are the reference's own, so they prove nothing about themselves. A baseline that
 * draws none must choose them too, unless `compare` asks for logprobs alone. */
static bool must_choose(const holding *h, int prompt)
{
    return !dc_sampler_draws(&h->baseline->generates[prompt]) && h->compare.on == DC_ON_LOGITS;
}

static dc_status compare_tensors(holding *h, dc_side theirs, dc_side ours, dc_error *err)
{
    int prompt = ours.id.prompt;
    if (h->followed && dc_runner_output(h->r, h->followed, 0, prompt)->trace) {
        ours = (dc_side){ ours.id, dc_runner_output(h->r, h->followed, 0, prompt) };
        h->values.terms.frees_choices = true;
    } else if (h->followed) {
        ours.track = dc_runner_side(h->r, h->followed, 0, prompt).track;
        ours.track.forced = dc_runner_output(h->r, h->followed, 0, prompt)->ids;
        dc_recording_make_whole(&ours.track);
        h->values.terms.frees_choices = !must_choose(h, prompt);
    }
    return dc_runner_add_pair(&h->values, h->r, theirs, ours, err);
}

static void add_rollout(holding *h, const dc_output *theirs, const dc_output *ours)
{
    const dc_output *sides[] = { [DC_SAMPLER] = theirs, [DC_TRAINER] = ours };
    int parting = dc_first_other_token(theirs, ours),
        n = DC_MIN(theirs->logprobs.n, ours->logprobs.n);
    bool shares_tokens = (theirs->has_ids && ours->has_ids) || (theirs->pieces && ours->pieces) ||
                         json_equal(theirs->text, ours->text);
    if (h->values.terms.rule.compare.on > DC_ON_LOGPROBS || !shares_tokens ||
        dc_are_cut_differently(theirs, ours))
        parting = 0;
    dc_rollout r = { .line = h->rollouts.n + 1, .n = parting < 0 ? n : DC_MIN(parting, n) };
    h->tokens_differ |= r.n != DC_MAX(theirs->logprobs.n, ours->logprobs.n);
    h->tokens_differ |= dc_output_length(theirs) != dc_output_length(ours);
    for (int side = 0; side < 2; side++) {
        r.logprobs[side] = dc_alloc(r.n, sizeof(double));
        for (int i = 0; i < r.n; i++)
            r.logprobs[side][i] =
                sides[side]->logprobs.at[i] == DC_MISSING ? NAN : sides[side]->logprobs.at[i];
    }
    if (theirs->ids.n >= r.n) {
        r.tokens = dc_ints_copy(&ours->prompt_ids);
        for (int i = 0; i < r.n; i++)
            DC_PUSH(r.tokens, theirs->ids.at[i]);
    }
    h->n_scored += r.n;
    DC_PUSH(h->rollouts, r);
}

static dc_status compare_outputs(holding *h, dc_side theirs, dc_side own, dc_error *err)
{
    int prompt = own.id.prompt;
    dc_output outputs[] = { *theirs.output, *own.output };
    outputs[0].trace = outputs[1].trace = NULL;
    theirs.output = &outputs[0];
    dc_side ours = own = (dc_side){ own.id, &outputs[1] };
    bool is_followed = h->followed && dc_output_offers(theirs.output) <= DC_ON_LOGPROBS;
    if (is_followed) ours.output = dc_runner_output(h->r, h->followed, 0, prompt);
    DC_TRY(settle_level(&h->values.terms.rule.compare, h, theirs.output, ours.output, prompt, err));
    DC_TRY(dc_comparison_add(&h->values, theirs, ours, err));
    add_rollout(h, theirs.output, ours.output);
    if (is_followed && must_choose(h, prompt))
        return dc_comparison_add(&h->tokens, theirs, own, err);
    if (is_followed) dc_result_switch_off(h->r->result, DC_FORCED_CHOICES);
    return DC_OK;
}

static dc_status compare_all(holding *h, const dc_outputs *reference, dc_error *err)
{
    dc_runner *r = h->r;
    DC_TRY(match_prompts(h, reference, err));
    DC_TRY(follow(h, err));
    dc_rule rule = { { DC_ON_TOKENS }, DC_ALL_FIELDS, r->inputs->tokenizer };
    h->tokens.terms = (dc_terms){ rule, "reference" };
    h->tokens.terms.rule.compare.is_given = true;
    h->values.terms = (dc_terms){ rule,
                                  "reference",
                                  .only_tensors = h->has_tensors,
                                  .is_forced = h->followed,
                                  .model = r->inputs->model,
                                  .coverage = r->scenario->diagnose.coverage,
                                  .audits_all = r->inputs->model,
                                  .result = r->result };
    for (int i = 0; i < h->theirs.n; i++)
        DC_TRY((h->has_tensors ? compare_tensors : compare_outputs)(
            h, (dc_side){ { "reference", .prompt = i }, &h->theirs.at[i] },
            dc_runner_side(r, h->baseline, 0, i), err));
    if (!dc_json_long(r->result, "comparisons"))
        json_object_set_new(r->result, "compared",
                            json_string(h->has_tensors
                                            ? "tensors"
                                            : dc_compare_names[h->values.terms.rule.compare.on]));
    return DC_OK;
}

/* Without tensors, only the sampler can be told apart: by settings that explain the logprobs, or by
 * other tokens where those agree. */
static void explain(const holding *h, dc_finding *f, const json_t *summary, bool is_of_tokens)
{
    f->facts.is_in_sampler = is_of_tokens;
    if (dc_json_long(summary, "differing")) dc_mismatch_explain(f, summary);
    dc_finding_add(f, "missing",
                   f->facts.is_in_sampler ? json_null()
                                          : json_string("the reference has no tensors"));
    if (is_of_tokens)
        dc_result_note(h->r->result,
                       "the reference has our logprobs, but is not what greedy decoding gives; "
                       "set 'compare: logprobs' to compare only those");
}

/* NULL if no logprobs were compared. The result keeps that of the baseline which is furthest off.
 */
static json_t *summarize(const holding *h)
{
    const dc_runner *r = h->r;
    if (!h->n_scored) return NULL;
    dc_fit_rows rows = { 0 };
    for (int i = 0; h->followed && i < h->rollouts.n; i++) {
        dc_side side = dc_runner_side(r, h->followed, 0, i);
        dc_fit_rows_add_track(&rows, &side.track, &h->rollouts.at[i],
                              DC_MAX(DC_MAX_FIT_ROWS / h->rollouts.n, 8));
    }
    json_t *summary = dc_gap_summarize(
        &(dc_gap){ &h->rollouts, &r->scenario->reference_limits, &rows, -1, r->inputs->tokenizer });
    dc_fit_rows_release(&rows);
    json_object_set_new(summary, "run", dc_json_from_string(h->baseline->id));
    dc_gap_keep_worse(r->result, summary);
    return summary;
}

/* Limits take the place of equality, but not of a tolerance, and not of equal tokens. */
static void hold_to_limits(dc_finding **f, const holding *h, const json_t *summary)
{
    bool takes_over =
        *f ? h->compare.tolerance == 0 && !h->tokens_differ : !dc_json_bool(summary, "passes");
    if (!summary) {
        dc_result_error(h->r->result, "%s: there are no logprobs to check against the limits",
                        h->baseline->id);
    } else if (takes_over) {
        dc_finding_free(*f);
        *f = dc_mismatch_finding(summary, "reference", "reference", h->baseline->id);
    }
}

json_t *dc_reference_compare(dc_runner *r, const dc_outputs *reference, const dc_run *baseline)
{
    holding h = { r, baseline, r->compare };
    bool has_limits = r->scenario->reference_limits.given;
    if (has_limits)
        h.compare = (dc_compare){ DC_ON_LOGPROBS, r->compare.tolerance, .is_given = true };
    dc_error err;
    bool is_whole = compare_all(&h, reference, &err) == DC_OK;
    if (!is_whole) dc_result_error(r->result, "%s: %s", baseline->id, err.message);
    json_t *summary = is_whole ? summarize(&h) : NULL;
    dc_finding *of_values = dc_comparison_finish(&h.values, baseline->entry),
               *of_tokens = dc_comparison_finish(&h.tokens, NULL),
               *f = of_values ? of_values : of_tokens;
    if (of_values) dc_finding_free(of_tokens);
    if (f && !h.has_tensors) explain(&h, f, of_values ? summary : NULL, !of_values);
    if (f) dc_finding_excuse(f, r->scenario->reference_may_round);
    if (has_limits && is_whole) hold_to_limits(&f, &h, summary);
    json_t *json = f ? dc_finding_to_json(f) : NULL;
    dc_finding_free(f);
    json_decref(summary);
    dc_rollouts_release(&h.rollouts);
    dc_outputs_release(&h.theirs);
    return json;
}
