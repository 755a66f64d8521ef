#include "harness/check/compare.h"

#include "harness/trace/pair.h"

#include <limits.h>
#include <string.h>

static size_t n_tokens(const json_t *request)
{
    return json_array_size(dc_request_tokens(request));
}

static bool texts_differ(const dc_session *s, const json_t *a, const json_t *b)
{
    dc_text texts[2] = { { 0 }, { 0 } };
    for (int side = 0; side < 2; side++) {
        dc_ints ids = dc_json_to_ints(dc_json_at(side ? b : a, "output_ids"));
        dc_tokenizer_decode(&texts[side], s->subject->tokenizer, ids.at, ids.n);
        free(ids.at);
    }
    bool differ = texts[0].size != texts[1].size ||
                  memcmp(texts[0].bytes, texts[1].bytes, texts[0].size) != 0;
    free(texts[0].bytes);
    free(texts[1].bytes);
    return differ;
}

bool dc_requests_differ(const dc_session *s, const json_t *a, const json_t *b)
{
    return s->compare.on == DC_ON_TEXT && s->subject->tokenizer
               ? texts_differ(s, a, b)
               : dc_outputs_differ(s->compare, a, b);
}

/* Prompts of different lengths share no output, only positions. Ours are compared on all that their
 * logits would be made from, and another engine's on their prompt logprobs. */
static bool prompts_differ(const dc_session *s, dc_output a, dc_output b)
{
    if (!s->subject->model)
        return dc_first_other_logprob(dc_output_json(s, a), dc_output_json(s, b), "prompt_logprobs",
                                      SIZE_MAX, s->compare.tolerance) >= 0;
    return dc_tally_tap(dc_output_track(s, a), dc_output_track(s, b),
                        dc_graph_find(&s->subject->model->graph, "final_norm"))
        .n_differing;
}

static dc_generate generate_of(const dc_session *s, dc_output o)
{
    return dc_prompt_settings(&s->subject->prompts.at[o.prompt], o.run->settings).generate;
}

static bool are_told_to_end_apart(const dc_session *s, dc_output a, dc_output b)
{
    dc_generate x = generate_of(s, a), y = generate_of(s, b);
    return x.max_tokens != y.max_tokens || x.ignore_eos != y.ignore_eos ||
           memcmp(x.stop, y.stop, sizeof x.stop) != 0 ||
           memcmp(&x.stop_ids, &y.stop_ids, sizeof x.stop_ids) != 0;
}

static bool was_told_to_end_sooner(const dc_session *s, dc_output shorter, dc_output longer)
{
    static const char *const own_ends[] = { "eos", "eos_token", "stop", NULL };
    dc_generate x = generate_of(s, shorter), y = generate_of(s, longer);
    const json_t *request = dc_output_json(s, shorter);
    bool ended_early = dc_name_index(own_ends, dc_json_string(request, "finish")) >= 0 &&
                       n_tokens(request) < (size_t)x.max_tokens;
    return (x.max_tokens < y.max_tokens && !ended_early) || (!x.ignore_eos && y.ignore_eos) ||
           (x.stop[0] && memcmp(x.stop, y.stop, sizeof x.stop) != 0) ||
           (x.stop_ids.n && memcmp(&x.stop_ids, &y.stop_ids, sizeof x.stop_ids) != 0);
}

/* A command's traces are the strongest that it offers. Those that cannot be compared differ. */
static bool traces_differ(const json_t *a, const json_t *b)
{
    dc_trace_pair pair = { { dc_json_string(a, "trace"), dc_json_string(b, "trace") }, { "", "" } };
    json_t *finding = json_object();
    bool differ = false;
    if (*pair.paths[0] &&
        dc_trace_pair_compare(&differ, finding, &pair, &(dc_error){ "" }) != DC_OK)
        differ = true;
    json_decref(finding);
    return differ;
}

/* One may be a prefix of the other only because it was told to stop sooner, as when max_tokens is
 * an axis. Then what they share is compared. */
static bool outputs_differ(const dc_session *s, dc_output a, dc_output b)
{
    const json_t *x = dc_output_json(s, a), *y = dc_output_json(s, b);
    bool is_cut = a.run->settings->workload.length != b.run->settings->workload.length &&
                  dc_output_prompt_length(s, a) != dc_output_prompt_length(s, b);
    if ((is_cut || !s->compare.is_given) && !b.run->scored && traces_differ(x, y)) return true;
    if (is_cut) return prompts_differ(s, a, b);
    if (!s->subject->model && !are_told_to_end_apart(s, a, b)) return dc_requests_differ(s, x, y);
    if (dc_request_tokens(x) && (n_tokens(x) == n_tokens(y) || dc_first_other_token(x, y) >= 0))
        return dc_requests_differ(s, x, y);
    const char *first = dc_json_string(x, "text"), *second = dc_json_string(y, "text");
    if (!dc_request_tokens(x) && !dc_starts_with(first, second) && !dc_starts_with(second, first))
        return true;
    size_t m = dc_request_tokens(x) ? n_tokens(x) : strlen(first),
           n = dc_request_tokens(x) ? n_tokens(y) : strlen(second);
    if (m != n && !was_told_to_end_sooner(s, m < n ? a : b, m < n ? b : a)) return true;
    if (s->compare.on == DC_ON_LOGITS && s->subject->model)
        return dc_tally_tap(dc_output_track(s, a), dc_output_track(s, b),
                            dc_graph_find(&s->subject->model->graph, "logits"))
            .n_differing;
    return s->compare.on <= DC_ON_LOGPROBS &&
           dc_first_other_logprob(x, y, "logprobs", SIZE_MAX, s->compare.tolerance) >= 0;
}

/* Lowest for the earliest tap, and among equals for a pair whose tokens part. */
static long dullness(const dc_session *s, dc_output a, dc_output b, dc_site site)
{
    bool same_tokens = dc_first_other_token(dc_output_json(s, a), dc_output_json(s, b)) < 0;
    return 2L * (site.tap < 0 ? INT_MAX : site.tap) + same_tokens;
}

bool dc_settings_differ(const dc_session *s, dc_output a, dc_output b)
{
    dc_settings x = dc_prompt_settings(&s->subject->prompts.at[a.prompt], a.run->settings);
    dc_settings y = dc_prompt_settings(&s->subject->prompts.at[b.prompt], b.run->settings);
    json_t *left = dc_settings_to_json(&x, "generate"),
           *right = dc_settings_to_json(&y, "generate");
    bool differ = !json_equal(left, right);
    json_decref(left);
    json_decref(right);
    return differ;
}

void dc_contrast_add(dc_contrast *c, const dc_session *s, dc_output a, dc_output b)
{
    dc_site site = s->subject->model
                       ? dc_first_difference(dc_output_track(s, a), dc_output_track(s, b))
                       : (dc_site){ -1 };
    const json_t *x = dc_output_json(s, a), *y = dc_output_json(s, b);
    bool is_void = dc_request_is_empty(x) && dc_request_is_empty(y) && !dc_json_at(x, "trace");
    bool differ = outputs_differ(s, a, b);
    c->n_compared += differ || !is_void;
    if (!differ) {
        if (c->hidden.tap < 0) c->hidden = site;
        return;
    }
    if (!c->prompts.n || c->prompts.at[c->prompts.n - 1] != b.prompt) DC_PUSH(c->prompts, b.prompt);
    if (c->n_differing++ && dullness(s, a, b, site) >= dullness(s, c->a, c->b, c->site)) return;
    c->a = a;
    c->b = b;
    c->site = site;
}
