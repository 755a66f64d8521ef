#include "harness/check/compare.h"

#include <string.h>

static size_t n_tokens(const json_t *request)
{
    return json_array_size(dc_json_at(request, "output_ids"));
}

int dc_first_other_token(const json_t *a, const json_t *b)
{
    if (dc_json_at(a, "prompt_tokens") &&
        !json_equal(dc_json_at(a, "prompt_tokens"), dc_json_at(b, "prompt_tokens")))
        return -1;
    const json_t *x = dc_json_at(a, "output_ids"), *y = dc_json_at(b, "output_ids");
    for (size_t i = 0; i < DC_MIN(json_array_size(x), json_array_size(y)); i++)
        if (!json_equal(json_array_get(x, i), json_array_get(y, i))) return (int)i;
    return -1;
}

static bool logprobs_differ(const json_t *a, const json_t *b, double tolerance)
{
    for (size_t i = 0; i < DC_MIN(n_tokens(a), n_tokens(b)); i++) {
        const json_t *left = json_array_get(dc_json_at(a, "logprobs"), i),
                     *right = json_array_get(dc_json_at(b, "logprobs"), i);
        if (!left || !right) return true;
        double gap = fabs((double)dc_json_to_float(left) - dc_json_to_float(right));
        if (!json_equal(left, right) && !(gap <= tolerance)) return true;
    }
    return false;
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
    dc_compare compare = s->scenario->compare;
    if (compare.on == DC_ON_TEXT) return texts_differ(s, a, b);
    if (n_tokens(a) != n_tokens(b) || dc_first_other_token(a, b) >= 0) return true;
    if (compare.on == DC_ON_LOGPROBS) return logprobs_differ(a, b, compare.tolerance);
    return compare.on == DC_ON_LOGITS &&
           !dc_streq(dc_json_string(a, "logits_sha256"), dc_json_string(b, "logits_sha256"));
}

/* One may be a prefix of the other only because it was told to stop sooner, as when max_tokens is
 * an axis. Then what they share is compared. Prompts of different lengths share no output at
 * all, only positions, and those are compared on all that their logits would be made from. */
static bool outputs_differ(const dc_session *s, dc_output a, dc_output b)
{
    const json_t *x = dc_output_json(s, a), *y = dc_output_json(s, b);
    if (dc_output_prompt_length(s, a) != dc_output_prompt_length(s, b))
        return dc_tally_tap(dc_output_track(s, a), dc_output_track(s, b),
                            dc_model_tap(s->subject->model, "final_norm"))
            .n_differing;
    if (n_tokens(x) == n_tokens(y) || dc_first_other_token(x, y) >= 0)
        return dc_requests_differ(s, x, y);
    dc_compare compare = s->scenario->compare;
    if (compare.on == DC_ON_LOGPROBS) return logprobs_differ(x, y, compare.tolerance);
    int logits = dc_model_tap(s->subject->model, "logits");
    return compare.on == DC_ON_LOGITS &&
           dc_tally_tap(dc_output_track(s, a), dc_output_track(s, b), logits).n_differing;
}

/* Lowest for the earliest tap, and among equals for a pair whose tokens part. */
static long dullness(const dc_session *s, dc_output a, dc_output b, dc_site site)
{
    bool same_tokens = dc_first_other_token(dc_output_json(s, a), dc_output_json(s, b)) < 0;
    return 2L * (site.tap < 0 ? s->subject->model->taps.n : site.tap) + same_tokens;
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
    dc_site site = dc_first_difference(dc_output_track(s, a), dc_output_track(s, b));
    c->n_compared++;
    if (!outputs_differ(s, a, b)) {
        if (c->hidden.tap < 0) c->hidden = site;
        return;
    }
    if (!c->prompts.n || c->prompts.at[c->prompts.n - 1] != b.prompt) DC_PUSH(c->prompts, b.prompt);
    if (c->n_differing++ && dullness(s, a, b, site) >= dullness(s, c->a, c->b, c->site)) return;
    c->a = a;
    c->b = b;
    c->site = site;
}
