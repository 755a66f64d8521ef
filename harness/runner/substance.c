#include "harness/runner/substance.h"

#include "engine/serve/sampler.h"

#include <math.h>
#include <string.h>

static void settle_compare(dc_runner *r, const dc_run *run, int weakest)
{
    r->compare.on = weakest;
    json_object_set_new(r->result, "compared", json_string(dc_compare_names[weakest]));
    bool has_any = false;
    DC_EACH_OUTPUT (o, run)
        has_any |= dc_output_offers(o) <= DC_ON_LOGPROBS;
    if (weakest > DC_ON_LOGPROBS && !run->outcome.outputs.at[0].trace)
        dc_result_note(r->result,
                       "%s answers have no logprobs, so only their %s are compared, which "
                       "hide most differences",
                       has_any ? "some" : "the", weakest == DC_ON_TEXT ? "texts" : "tokens");
}

/* How many logprobs are not 0, if all are whole multiples of `step`; else -1. */
static int count_multiples(const dc_run *run, double step)
{
    int n = 0;
    DC_EACH_OUTPUT (o, run) {
        for (const double *x = o->logprobs.at; x && x < o->logprobs.at + o->logprobs.n; x++) {
            if (*x == DC_MISSING) continue;
            if ((float)(round(*x / step) * step) != (float)*x) return -1;
            n += *x != 0;
        }
    }
    return n;
}

/* Some servers fill in zeros, or normalise after a top-k of 1, and some gateways round. */
static void note_coarse_logprobs(dc_runner *r, const dc_run *run)
{
    enum { BEYOND_CHANCE = 8 };
    static const double steps[] = { 1, 0.1, 0.01, 0.001, 0.0001 };
    for (int i = 0; i < DC_COUNT(steps) && steps[i] > r->compare.tolerance; i++) {
        int n = count_multiples(run, steps[i]);
        if (n == 0) dc_result_switch_off(r->result, "rounding, since every logprob is 0");
        if (n >= BEYOND_CHANCE)
            dc_result_switch_off(r->result, "gaps below %g, since the logprobs are rounded",
                                 steps[i]);
        if (n >= 0) return;
    }
}

static bool has_unlikely_token(const dc_output *o)
{
    for (int i = 0; i < o->logprobs.n; i++) {
        const json_t *best = json_array_get(o->top, i);
        for (size_t j = 0; j < json_array_size(best); j++) {
            const json_t *logprob = json_array_get(json_array_get(best, j), 1);
            if (json_is_number(logprob) &&
                (float)json_number_value(logprob) > (float)o->logprobs.at[i])
                return true;
        }
    }
    return false;
}

/* A server that ignores the temperature agrees with itself under every seed. */
static void note_unseen_draws(dc_runner *r, const dc_run *run)
{
    bool should_draw = false;
    for (int i = 0; i < r->inputs->prompts.n; i++)
        should_draw |= dc_sampler_draws(&run->generates[i]);
    DC_EACH_OUTPUT (o, run)
        if (has_unlikely_token(o)) return;
    if (should_draw)
        dc_result_switch_off(r->result,
                             "sampling, since no token was seen to be other than the likeliest");
}

/* The number of different prompts, if all have one and the same answer; else 0. */
static int count_answered_alike(const dc_runner *r, const dc_run *run)
{
    json_t *first = dc_output_digest(run->outcome.outputs.at), *prompts = json_object();
    bool are_alike = true;
    for (int i = 0; i < r->inputs->prompts.n && are_alike; i++) {
        const dc_output *o = dc_runner_output(r, run, 0, i);
        json_t *answer = dc_output_digest(o),
               *asked = json_pack("[O?O?]", r->inputs->prompts.at[i].given,
                                  dc_json_at(o->json, "prompt_ids")),
               *prompt = dc_json_digest(asked);
        are_alike = json_equal(answer, first) && !o->trace;
        json_object_set_new(prompts, json_string_value(prompt), json_true());
        json_decref(prompt);
        json_decref(asked);
        json_decref(answer);
    }
    int n = are_alike ? (int)json_object_size(prompts) : 0;
    json_decref(prompts);
    json_decref(first);
    return n;
}

/* A gateway may put its error where the answer belongs. A model can say the same to different
 * prompts too, but not with the same doubt. Two prompts may differ only in what a template trims.
 */
static bool is_canned(dc_runner *r, const dc_run *run)
{
    const dc_output *o = run->outcome.outputs.at;
    int n = count_answered_alike(r, run);
    if (n < 2 || dc_output_is_void(o)) return false;
    for (int i = 0; n > 2 && i < o->logprobs.n; i++) {
        if (!(o->logprobs.at[i] < -0.01)) continue;
        dc_result_error(r->result,
                        "%s: all %d prompts got the same answer with the same logprobs, so they "
                        "did not reach a model",
                        run->id, n);
        return true;
    }
    const char *text = dc_json_string(o->json, "text");
    dc_result_switch_off(
        r->result, "whether a model ran, since all %d prompts got one answer%s%.*s", n,
        *text ? ": " : "", (int)dc_utf8_valid_prefix(text, strnlen(text, 60)), text);
    return false;
}

static void note_void_outputs(const dc_runner *r, const dc_run *run, int n_void)
{
    int first = 0;
    while (!dc_output_is_void(&run->outcome.outputs.at[first]))
        first++;
    dc_result_note(
        r->result,
        "%s: %d of the %d outputs are empty or a lone end token, the first for prompt %d. Where "
        "those agree, they are not counted. A chat model may need its prompt as 'messages'",
        run->id, n_void, run->outcome.outputs.n, first % r->inputs->prompts.n);
}

bool dc_demand_outputs(dc_runner *r, const dc_run *run)
{
    int weakest = DC_ON_LOGITS, n_missing = 0, n_empty = 0, n_void = 0, n = run->outcome.outputs.n;
    bool has_texts = true;
    DC_EACH_OUTPUT (o, run) {
        bool is_empty = dc_output_is_empty(o) && !o->trace;
        n_empty += is_empty;
        n_void += dc_output_is_void(o);
        if (is_empty) continue;
        weakest = DC_MAX(weakest, (int)dc_output_offers(o));
        n_missing += dc_output_n_missing(o);
        has_texts &= o->text || r->inputs->tokenizer;
    }
    if (!r->compare.is_given && !r->is_compare_settled) settle_compare(r, run, weakest);
    r->is_compare_settled = true;
    bool needs_all = r->compare.on == DC_ON_LOGPROBS && n_missing;
    bool may_lack = run->against && !r->compare.is_given && r->target->can.schedules_itself;
    if (may_lack && (n_empty == n || weakest > r->compare.on))
        return true; /* what its neighbour has, and that is a difference */
    if (n_empty == n) {
        dc_result_error(r->result, "%s: every output is empty, so there is nothing to compare",
                        run->id);
        return false;
    }
    if (weakest > r->compare.on || (r->compare.on == DC_ON_TEXT && !has_texts) ||
        (needs_all && r->compare.is_given)) {
        dc_result_error(r->result, "%s: some answers lack their %s, so they cannot be compared",
                        run->id, dc_compare_names[r->compare.on]);
        return false;
    }
    if (!run->against && !r->target->can.record) {
        if (is_canned(r, run)) return false;
        if (r->compare.on == DC_ON_LOGPROBS) note_coarse_logprobs(r, run);
    }
    if (r->target->can.schedules_itself) note_unseen_draws(r, run);
    if (n_void && !run->against) note_void_outputs(r, run, n_void);
    if (needs_all)
        dc_result_note(r->result,
                       "%s: %d logprobs are missing, so only the tokens are compared there",
                       run->id, n_missing);
    return true;
}
