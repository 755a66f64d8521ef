#include "harness/result/output.h"

#include <string.h>

static dc_doubles read_numbers(const json_t *json, const char *key)
{
    dc_doubles numbers = { 0 };
    size_t i;
    const json_t *value;
    json_array_foreach (dc_json_at(json, key), i, value)
        DC_PUSH(numbers, json_is_null(value) ? DC_MISSING : dc_json_to_double(value));
    return numbers;
}

static int read_count(const json_t *json, const char *key)
{
    return dc_json_at(json, key) ? dc_json_int(json, key) : -1;
}

/* Some servers send an empty list where they have no tokens to show, beside a text. */
static const json_t *read_tokens(const json_t *json, const char *key)
{
    const json_t *list = dc_json_at(json, key);
    if (!json_is_array(list)) return NULL;
    return json_array_size(list) || !json_string_length(dc_json_at(json, "text")) ? list : NULL;
}

dc_output dc_output_read(const json_t *json)
{
    const json_t *text = dc_json_at(json, "text");
    return (dc_output){ .json = json_incref((json_t *)json),
                        .n_prompt = read_count(json, "prompt_tokens"),
                        .prompt_ids = dc_json_to_ints(dc_json_at(json, "prompt_ids")),
                        .ids = dc_json_to_ints(dc_json_at(json, "output_ids")),
                        .has_ids = read_tokens(json, "output_ids"),
                        .pieces = read_tokens(json, "pieces"),
                        .text = json_is_string(text) ? text : NULL,
                        .logprobs = read_numbers(json, "logprobs"),
                        .prompt_logprobs = read_numbers(json, "prompt_logprobs"),
                        .margins = read_numbers(json, "margins"),
                        .finish = json_string_value(dc_json_at(json, "finish")),
                        .parts = dc_json_at(json, "parts"),
                        .top = dc_json_at(json, "top"),
                        .tokens_hash = dc_json_string(json, "tokens_sha256"),
                        .logprobs_hash = json_string_value(dc_json_at(json, "logprobs_sha256")),
                        .logits_hash = json_string_value(dc_json_at(json, "logits_sha256")),
                        .tensors_hash = json_string_value(dc_json_at(json, "tensors_sha256")),
                        .trace = json_string_value(dc_json_at(json, "trace")),
                        .batch = read_count(json, "batch"),
                        .n_cached = read_count(json, "cached_tokens") };
}

void dc_output_release(dc_output *o)
{
    json_decref(o->json);
    free(o->prompt_ids.at);
    free(o->ids.at);
    free(o->logprobs.at);
    free(o->prompt_logprobs.at);
    free(o->margins.at);
}

dc_outputs dc_outputs_read(const json_t *array)
{
    dc_outputs outputs = { 0 };
    for (size_t i = 0; i < json_array_size(array); i++)
        DC_PUSH(outputs, dc_output_read(json_array_get(array, i)));
    return outputs;
}

void dc_outputs_release(dc_outputs *outputs)
{
    for (int i = 0; i < outputs->n; i++)
        dc_output_release(&outputs->at[i]);
    free(outputs->at);
    *outputs = (dc_outputs){ 0 };
}

int dc_output_length(const dc_output *o)
{
    return o->has_ids ? o->ids.n : o->pieces ? (int)json_array_size(o->pieces) : -1;
}

int dc_output_n_missing(const dc_output *o)
{
    int n = 0;
    for (int i = 0; i < o->logprobs.n; i++)
        n += o->logprobs.at[i] == DC_MISSING;
    return n;
}

dc_compare_on dc_output_offers(const dc_output *o)
{
    if (o->logits_hash) return DC_ON_LOGITS;
    if (o->logprobs.n > dc_output_n_missing(o)) return DC_ON_LOGPROBS;
    return dc_output_length(o) >= 0 ? DC_ON_TOKENS : DC_ON_TEXT;
}

static bool says_something(const dc_output *o)
{
    return json_string_length(o->text) ||
           json_object_size(o->parts) > (dc_json_at(o->parts, "stop_reason") != NULL);
}

bool dc_output_is_empty(const dc_output *o)
{
    return dc_output_length(o) <= 0 && !says_something(o) && !o->logprobs.n;
}

bool dc_output_ends_at_once(const dc_output *o)
{
    bool is_one_token = dc_output_length(o) <= 1 && o->logprobs.n <= 1;
    bool ended_by_itself = o->finish && !dc_streq(o->finish, "length");
    return dc_output_is_empty(o) || (is_one_token && ended_by_itself && !says_something(o));
}

bool dc_output_is_void(const dc_output *o)
{
    return !o->trace && !o->logits_hash && dc_output_ends_at_once(o);
}

const char *dc_request_hash(const json_t *request)
{
    static const char *const finer[] = { "logits_sha256", "reply_sha256", "logprobs_sha256" };
    for (int i = 0; i < DC_COUNT(finer); i++)
        if (dc_json_at(request, finer[i])) return dc_json_string(request, finer[i]);
    return dc_json_string(request, "tokens_sha256");
}

json_t *dc_output_digest(const dc_output *o)
{
    json_t *all = json_pack("[s? s? s? s? s O? O? O? O? O?]", o->logits_hash, o->logprobs_hash,
                            o->tensors_hash, o->finish, o->tokens_hash, o->text,
                            dc_json_at(o->json, "logprobs"), dc_json_at(o->json, "margins"),
                            o->parts, o->top),
           *digest = dc_json_digest(all);
    json_decref(all);
    return digest;
}

void dc_output_add_to_group(json_t *groups, const dc_output *o, const char *list, json_t *member)
{
    json_t *digest = dc_output_digest(o),
           *group = json_object_get(groups, json_string_value(digest));
    if (!group) {
        group = json_pack("{ss ss? ss* sO* s[]}", "tokens_sha256", o->tokens_hash, "logits_sha256",
                          o->logits_hash, "logprobs_sha256", o->logprobs_hash, "reply_sha256",
                          dc_json_at(o->json, "reply_sha256"), list);
        json_object_set_new(groups, json_string_value(digest), group);
    }
    json_array_append_new(json_object_get(group, list), member);
    json_decref(digest);
}
