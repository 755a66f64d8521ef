#include "harness/target/asks.h"

#include "base/random.h"
#include "engine/serve/sampler.h"
#include "harness/result/output.h"
#include "harness/target/answer.h"
#include "harness/target/worker/arrivals.h"

#include <string.h>

/* Servers have defaults of their own, so the temperature is always said, and so is a draw's seed.
 */
json_t *dc_ask_of(const dc_request *r)
{
    const char *kind = !r->given ? "ids" : json_is_string(r->given) ? "prompt" : "messages";
    json_t *ask = json_pack(
        "{so}", kind, r->given ? json_incref(r->given) : dc_json_from_ints(r->ids.at, r->ids.n));
    json_object_update(ask, r->given); /* a chat with tools is an object of such keys */
    dc_settings settings = { .generate = r->generate };
    bool draws = dc_sampler_draws(&r->generate);
    if (r->generate.temperature < 0) settings.generate.temperature = draws;
    dc_json_extend(ask, dc_settings_to_json(&settings, "generate"));
    if (draws) json_object_set_new(ask, "seed", json_integer(r->generate.seed));
    return ask;
}

/* With so many words, or a random number of them for 0. */
static json_t *ask_for_story(const dc_job *job, int number, int n_words, int n_tokens)
{
    static const char *const words[] = { "river",  "market", "winter",  "engine",
                                         "garden", "letter", "bridge",  "music",
                                         "island", "school", "harbour", "doctor" };
    const dc_request *model = job->requests.at;
    dc_random random = { dc_random_at(number, 3) };
    dc_request filler = { .generate.max_tokens = n_tokens };
    dc_text text = { 0 };
    dc_text_printf(&text, "%d. Write a long story about the", number + 1);
    for (int n = n_words ? n_words : dc_random_int(&random, 4, 24); n > 0; n--) {
        dc_text_printf(&text, " %s%s", words[dc_random_int(&random, 0, DC_COUNT(words) - 1)],
                       n > 1 ? "," : ". Once upon a time");
        if (!model->given)
            DC_PUSH(filler.ids, model->ids.at[dc_random_int(&random, 0, model->ids.n - 1)]);
    }
    if (model->given)
        filler.given = json_is_string(model->given)
                           ? json_string(text.bytes)
                           : json_pack("[{ss ss}]", "role", "user", "content", text.bytes);
    json_t *ask = dc_ask_of(&filler);
    json_decref(filler.given);
    free(filler.ids.at);
    free(text.bytes);
    return ask;
}

/* Of mixed lengths. They end with the prompts, so that the batch stays whole, or later. */
json_t *dc_ask_filler(const dc_job *job, int number)
{
    enum { LEAST_OUTPUT = 16 };
    return ask_for_story(job, number, 0,
                         DC_MAX(job->requests.at->generate.max_tokens, LEAST_OUTPUT));
}

json_t *dc_ask_timed(const dc_job *job, int number, int n_tokens)
{
    return ask_for_story(job, number, 4, n_tokens);
}

json_t *dc_ask_traffic(const dc_job *job, int number)
{
    return job->background.n ? dc_ask_of(&job->background.at[number % job->background.n])
                             : dc_ask_filler(job, 1000 + number);
}

static void add(dc_asks *a, json_t *ask, int prompt)
{
    json_array_append_new(a->asks, ask);
    DC_PUSH(a->prompts, prompt);
}

static int length_of(const json_t *answer)
{
    dc_output output = dc_output_read(answer);
    int n = DC_MAX(dc_output_length(&output), 0);
    dc_output_release(&output);
    return n;
}

static const json_t *scored_by(const dc_job *job, int prompt)
{
    return json_array_get(job->scored, prompt);
}

/* Whether one request can score a whole output. */
static bool is_scored_at_once(const dc_job *job, int prompt)
{
    const json_t *scored = scored_by(job, prompt);
    return (job->offers_scores || (job->scores_prompts && dc_json_at(scored, "prompt_logprobs"))) &&
           dc_json_at(scored, "prompt_ids") && dc_json_at(scored, "output_ids");
}

/* The prompt and the first `n` tokens of its output, for one more token. NULL if they cannot be
 * joined. */
static json_t *continued(dc_asks *a, const dc_request *r, const json_t *scored, size_t n)
{
    const json_t *ids = dc_json_at(scored, "output_ids"), *pieces = dc_json_at(scored, "pieces");
    dc_request longer = { .generate = { .max_tokens = 1, .ignore_eos = r->generate.ignore_eos } };
    if (ids && dc_json_at(scored, "prompt_ids")) {
        longer.ids = dc_json_to_ints(dc_json_at(scored, "prompt_ids"));
        for (size_t i = 0; i < n; i++)
            DC_PUSH(longer.ids, (int)json_integer_value(json_array_get(ids, i)));
    } else if (pieces && json_is_string(r->given)) {
        dc_text text = { 0 };
        dc_text_add(&text, json_string_value(r->given), json_string_length(r->given));
        for (size_t i = 0; i < n; i++)
            dc_text_add(&text, json_string_value(json_array_get(pieces, i)),
                        json_string_length(json_array_get(pieces, i)));
        longer.given = json_stringn(text.bytes, text.size);
        a->joins_texts = true;
        free(text.bytes);
    }
    json_t *ask = longer.ids.n || longer.given ? dc_ask_of(&longer) : NULL;
    json_decref(longer.given);
    free(longer.ids.at);
    return ask;
}

static dc_status add_scoring(dc_asks *a, const dc_job *job, int prompt, dc_error *err)
{
    const dc_request *r = &job->requests.at[prompt];
    const json_t *scored = scored_by(job, prompt);
    size_t n = length_of(scored);
    if (is_scored_at_once(job, prompt)) {
        json_t *ask = continued(a, r, scored, n);
        json_object_set_new(ask, "prompt_logprobs", json_true());
        add(a, ask, prompt);
        return DC_OK;
    }
    if (!dc_sampler_is_plain(&r->generate))
        return dc_fail(
            err,
            "without prompt logprobs, decode_vs_prefill needs greedy decoding and no penalties");
    /* The longest goes first. In the other order, a prefix cache would leave each request one new
     * token to compute, and that is decoding again. */
    for (size_t i = DC_MAX(n, 1); i-- > 0;) {
        json_t *ask = continued(a, r, scored, i);
        if (!ask)
            return dc_fail(err,
                           "prompt %d cannot be sent again with its output, since the answer does "
                           "not give their tokens",
                           prompt);
        add(a, ask, prompt);
    }
    return DC_OK;
}

dc_status dc_asks_plan(dc_asks *out, const dc_job *job, dc_error *err)
{
    *out = (dc_asks){ json_array(), json_array() };
    for (int i = 0; i < job->earlier.n; i++)
        json_array_append_new(out->earlier, dc_ask_of(&job->earlier.at[i]));
    int *order = dc_arrivals_order(job);
    dc_status st = DC_OK;
    for (int i = 0; i < job->requests.n && st == DC_OK; i++) {
        if (job->scored) {
            st = add_scoring(out, job, order[i], err);
            continue;
        }
        json_t *ask = dc_ask_of(&job->requests.at[order[i]]);
        if (job->scores_prompts) json_object_set_new(ask, "prompt_logprobs", json_true());
        add(out, ask, order[i]);
    }
    for (int i = 0; out->prompts.n % job->settings.engine.batch; i++)
        add(out, dc_ask_filler(job, i), -1);
    free(order);
    return st;
}

void dc_asks_release(dc_asks *a)
{
    json_decref(a->earlier);
    json_decref(a->asks);
    free(a->prompts.at);
}

/* The given tokens, with the logprobs that they have as the end of a prompt. */
static dc_status take_scores(json_t *request, const json_t *scored, const json_t *answer,
                             dc_error *err)
{
    const json_t *all = dc_json_at(answer, "prompt_logprobs");
    size_t first = json_array_size(dc_json_at(scored, "prompt_ids")),
           n = json_array_size(dc_json_at(scored, "output_ids"));
    if (json_array_size(all) != first + n)
        return dc_fail(err, "a prompt of %zu tokens got %zu logprobs", first + n,
                       json_array_size(all));
    json_t *logprobs = json_array();
    for (size_t i = first; i < first + n; i++)
        json_array_append(logprobs, json_array_get(all, i));
    dc_json_extend(request,
                   json_pack("{sO sO* sO* so}", "output_ids", dc_json_at(scored, "output_ids"),
                             "text", dc_json_at(scored, "text"), "pieces",
                             dc_json_at(scored, "pieces"), "logprobs", logprobs));
    return DC_OK;
}

/* The position before the others, of an output that is asked for token by token. */
static void take_token(json_t *request, const json_t *answer)
{
    static const char *const lists[] = { "output_ids", "pieces", "logprobs", "margins" };
    if (!json_object_size(request))
        json_object_set(request, "cached_tokens", dc_json_at(answer, "cached_tokens"));
    for (int i = 0; i < DC_COUNT(lists); i++) {
        json_t *first = json_array_get(dc_json_at(answer, lists[i]), 0);
        if (first && !dc_json_at(request, lists[i]))
            json_object_set_new(request, lists[i], json_array());
        json_array_insert(dc_json_at(request, lists[i]), 0, first ? first : json_null());
    }
    if (dc_json_at(answer, "text"))
        json_object_set_new(
            request, "text",
            json_sprintf("%s%s", dc_json_string(answer, "text"), dc_json_string(request, "text")));
}

dc_status dc_asks_collect(json_t *requests, const dc_asks *a, const dc_job *job,
                          const json_t *answers, dc_error *err)
{
    static const char *const passing[] = { "id", "milliseconds", "prompt_milliseconds", "version",
                                           "output_tokens" };
    size_t first = json_array_size(requests);
    for (int i = 0; i < job->requests.n; i++)
        json_array_append_new(requests, json_object());
    for (int i = 0; i < a->prompts.n; i++) {
        int prompt = a->prompts.at[i];
        json_t *request = prompt < 0 ? NULL : json_array_get(requests, first + prompt),
               *answer = json_array_get(answers, i);
        if (request && !job->scored) json_object_update(request, answer);
        if (request && job->scored && is_scored_at_once(job, prompt))
            DC_TRY(take_scores(request, scored_by(job, prompt), answer, err));
        if (request && job->scored && !is_scored_at_once(job, prompt)) take_token(request, answer);
    }
    for (int i = 0; i < job->requests.n; i++) {
        json_t *request = json_array_get(requests, first + i),
               *length = dc_json_at(scored_by(job, i), "prompt_tokens");
        const dc_ints *ids = &job->requests.at[i].ids;
        if (length) json_object_set(request, "prompt_tokens", length);
        if (ids->n)
            dc_json_extend(request, json_pack("{si so}", "prompt_tokens", ids->n, "prompt_ids",
                                              dc_json_from_ints(ids->at, ids->n)));
        for (int k = 0; k < DC_COUNT(passing); k++)
            json_object_del(request, passing[k]);
        dc_answer_seal(request);
    }
    return DC_OK;
}

json_t *dc_asks_outcome(json_t *requests, const dc_asks *a, const dc_job *job, const json_t *launch,
                        const char *backend)
{
    json_int_t longest = 0, n_cached = 0, n_rescored = 0;
    size_t i;
    const json_t *request;
    json_array_foreach (requests, i, request) {
        longest = DC_MAX(longest, dc_json_long(request, "prompt_tokens"));
        n_cached += dc_json_long(request, "cached_tokens");
        if (job->scored) n_rescored += length_of(request);
    }
    json_t *environment =
        json_pack("{ss ss sb}", "backend", backend, "device",
                  dc_json_string(launch, dc_json_at(launch, "url") ? "url" : "arguments"),
                  "simulated", false);
    json_object_update(environment, (json_t *)launch);
    json_t *notes = json_array(), *vars = dc_vars_to_json(&job->settings.vars);
    if (a->joins_texts)
        json_array_append_new(notes, json_string("outputs were appended to their prompts as text, "
                                                 "which the engine may cut into other tokens"));
    json_t *json =
        json_pack("{sO so so s{si sI sI sI so so s{si so}}}", "requests", requests, "environment",
                  environment, "notes", notes, "observed", "requests",
                  (int)(job->n_passes * json_array_size(a->asks)), "max_prompt", longest,
                  "cache_hits", n_cached, "rescored_rows", n_rescored, "steps_digest",
                  dc_json_digest(a->asks), "launch", dc_json_digest(vars), "history", "requests",
                  (int)json_array_size(a->earlier), "digest", dc_json_digest(a->earlier));
    json_decref(vars);
    return json;
}
