#include "harness/check/outputs.h"

#include <string.h>

/* Some servers send an empty list where they have no tokens to show, beside a text. */
static const json_t *list_of(const json_t *request, const char *key)
{
    const json_t *list = dc_json_at(request, key);
    return json_array_size(list) || !json_string_length(dc_json_at(request, "text")) ? list : NULL;
}

const json_t *dc_request_tokens(const json_t *request)
{
    return list_of(request, list_of(request, "output_ids") ? "output_ids" : "pieces");
}

const char *dc_request_hash(const json_t *request)
{
    return dc_json_string(request, dc_json_at(request, "logits_sha256")     ? "logits_sha256"
                                   : dc_json_at(request, "logprobs_sha256") ? "logprobs_sha256"
                                                                            : "tokens_sha256");
}

json_t *dc_hash_group_new(const json_t *request, const char *list)
{
    return json_pack("{sO sO? sO* s[]}", "tokens_sha256", dc_json_at(request, "tokens_sha256"),
                     "logits_sha256", dc_json_at(request, "logits_sha256"), "logprobs_sha256",
                     dc_json_at(request, "logprobs_sha256"), list);
}

bool dc_request_is_empty(const json_t *request)
{
    return !json_array_size(dc_request_tokens(request)) &&
           !json_string_length(dc_json_at(request, "text")) &&
           !json_array_size(dc_json_at(request, "logprobs"));
}

int dc_request_n_missing(const json_t *request)
{
    int n = 0;
    size_t i;
    const json_t *logprob;
    json_array_foreach (dc_json_at(request, "logprobs"), i, logprob)
        n += json_is_null(logprob);
    return n;
}

dc_compare_on dc_request_offers(const json_t *request)
{
    if (dc_json_at(request, "logits_sha256")) return DC_ON_LOGITS;
    if (json_array_size(dc_json_at(request, "logprobs")) > (size_t)dc_request_n_missing(request))
        return DC_ON_LOGPROBS;
    return dc_request_tokens(request) ? DC_ON_TOKENS : DC_ON_TEXT;
}

static bool are_cut_differently(const json_t *a, const json_t *b)
{
    const json_t *x = dc_json_at(a, "prompt_tokens"), *y = dc_json_at(b, "prompt_tokens");
    return x && y && !json_equal(x, y);
}

/* What both have of their tokens: "output_ids", "pieces", or NULL. */
static const char *shared_list(const json_t *a, const json_t *b)
{
    if (list_of(a, "output_ids") && list_of(b, "output_ids")) return "output_ids";
    return list_of(a, "pieces") && list_of(b, "pieces") ? "pieces" : NULL;
}

int dc_first_other_token(const json_t *a, const json_t *b)
{
    const char *list = shared_list(a, b);
    if (!list || are_cut_differently(a, b)) return -1;
    const json_t *x = dc_json_at(a, list), *y = dc_json_at(b, list);
    for (size_t i = 0; i < DC_MIN(json_array_size(x), json_array_size(y)); i++)
        if (!json_equal(json_array_get(x, i), json_array_get(y, i))) return (int)i;
    return -1;
}

/* 0 where one is missing, and a NaN where just one is a NaN. */
static double gap_at(const json_t *a, const json_t *b, const char *list, size_t i)
{
    const json_t *x = json_array_get(dc_json_at(a, list), i),
                 *y = json_array_get(dc_json_at(b, list), i);
    return !x || !y || json_is_null(x) || json_is_null(y) || json_equal(x, y)
               ? 0
               : fabs(dc_json_to_double(x) - dc_json_to_double(y));
}

int dc_first_other_logprob(const json_t *a, const json_t *b, const char *list, size_t n,
                           double tolerance)
{
    for (size_t i = 0; i < DC_MIN(n, json_array_size(dc_json_at(a, list))); i++)
        if (!(gap_at(a, b, list, i) <= tolerance)) return (int)i;
    return -1;
}

/* A trace without logits is stored as one digest. Two that are at hand are compared row by row. */
static bool stored_tensors_differ(const json_t *a, const json_t *b)
{
    const json_t *x = dc_json_at(a, "tensors_sha256"), *y = dc_json_at(b, "tensors_sha256");
    if (dc_json_at(a, "trace") && dc_json_at(b, "trace")) return false;
    if (x && y) return !json_equal(x, y);
    return (x || y) && dc_request_is_empty(a) && dc_request_is_empty(b);
}

bool dc_outputs_differ(dc_compare compare, const json_t *a, const json_t *b)
{
    bool are_empty = dc_request_is_empty(a) && dc_request_is_empty(b);
    if ((are_empty || !compare.is_given) && stored_tensors_differ(a, b)) return true;
    const char *list = compare.on == DC_ON_TEXT ? NULL : shared_list(a, b);
    if (are_empty) return false;
    if ((int)DC_MAX(dc_request_offers(a), dc_request_offers(b)) > compare.on ||
        are_cut_differently(a, b))
        return true;
    const char *key = list ? list : dc_json_at(a, "text") ? "text" : "output_ids";
    if (!json_equal(dc_json_at(a, key), dc_json_at(b, key))) return true;
    if (compare.on == DC_ON_LOGITS) return !dc_streq(dc_request_hash(a), dc_request_hash(b));
    return compare.on == DC_ON_LOGPROBS &&
           (json_array_size(dc_json_at(a, "logprobs")) !=
                json_array_size(dc_json_at(b, "logprobs")) ||
            dc_first_other_logprob(a, b, "logprobs", SIZE_MAX, compare.tolerance) >= 0);
}

static json_t *pair_at(const json_t *a, const json_t *b, const char *list, int index)
{
    return json_pack("[O?O?]", json_array_get(dc_json_at(a, list), index),
                     json_array_get(dc_json_at(b, list), index));
}

static json_t *position_of(const json_t *request, int index)
{
    return dc_json_at(request, "prompt_tokens")
               ? json_integer(dc_json_int(request, "prompt_tokens") + index)
               : json_null();
}

/* Up to the token where they part, since after it they are of other tokens. */
static json_t *describe_logprobs(const json_t *a, const json_t *b, int parting, double tolerance)
{
    bool is_prompt = are_cut_differently(a, b);
    const char *list = is_prompt ? "prompt_logprobs" : "logprobs";
    size_t n = parting < 0 ? json_array_size(dc_json_at(a, list)) : (size_t)parting;
    int index = dc_first_other_logprob(a, b, list, n, tolerance);
    if (index < 0) return json_null();
    double largest = 0;
    for (size_t i = 0; i < n; i++)
        largest = fmax(largest, gap_at(a, b, list, i));
    return json_pack("{so so so so}", "index", is_prompt ? json_null() : json_integer(index),
                     "position", is_prompt ? json_integer(index) : position_of(b, index), "values",
                     pair_at(a, b, list, index), "max_gap", dc_json_rounded(largest, 6));
}

/* Each text, cut at the first character in which they differ. */
static json_t *describe_texts(const json_t *a, const json_t *b)
{
    const json_t *texts[] = { dc_json_at(a, "text"), dc_json_at(b, "text") };
    if (!json_is_string(texts[0]) || !json_is_string(texts[1]) || are_cut_differently(a, b))
        return json_null();
    const char *x = json_string_value(texts[0]), *y = json_string_value(texts[1]);
    size_t cut = 0;
    while (cut < DC_MIN(json_string_length(texts[0]), json_string_length(texts[1])) &&
           x[cut] == y[cut])
        cut++;
    cut = dc_utf8_valid_prefix(x, cut);
    return json_pack("[{ss% ss%} {ss% ss%}]", "shared", x, cut, "rest", x + cut,
                     json_string_length(texts[0]) - cut, "shared", y, cut, "rest", y + cut,
                     json_string_length(texts[1]) - cut);
}

void dc_outputs_describe(json_t *finding, const json_t *a, const json_t *b, double tolerance)
{
    int index = dc_first_other_token(a, b);
    json_t *token =
        index < 0
            ? json_null()
            : json_pack("{si so so so so so}", "index", index, "position", position_of(b, index),
                        "ids", pair_at(a, b, "output_ids", index), "texts",
                        pair_at(a, b, "pieces", index), "margins", pair_at(a, b, "margins", index),
                        "ties", pair_at(a, b, "ties", index));
    json_t *logprobs = describe_logprobs(a, b, index, tolerance),
           *position = dc_json_at(json_is_null(logprobs) ? token : logprobs, "position");
    if (position && !dc_json_at(finding, "position"))
        json_object_set(finding, "position", position);
    dc_json_extend(finding, json_pack("{so so so s[ii]}", "token", token, "logprobs", logprobs,
                                      "texts", describe_texts(a, b), "lengths",
                                      (int)json_array_size(dc_request_tokens(a)),
                                      (int)json_array_size(dc_request_tokens(b))));
}

/* A setting that is off is left out, so one that only one side has is a change too. */
void dc_list_changes(json_t *changes, const char *prefix, json_t *was, json_t *is)
{
    json_t *keys = json_object(), *value;
    json_object_update(keys, was);
    json_object_update(keys, is);
    const char *key;
    json_object_foreach (keys, key, value) {
        json_t *old = json_object_get(was, key), *new = json_object_get(is, key);
        if (json_equal(old, new) ||
            (!old && (json_is_false(new) || dc_streq(json_string_value(new), "auto"))))
            continue;
        char *name = dc_format("%s%s%s", prefix, key, json_is_object(value) ? "." : "");
        if (json_is_object(value))
            dc_list_changes(changes, name, old, new);
        else
            json_array_append_new(changes,
                                  json_pack("{ss sO? sO?}", "key", name, "was", old, "is", new));
        free(name);
    }
    json_decref(keys);
}
