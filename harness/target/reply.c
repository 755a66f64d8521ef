#include "harness/target/reply.h"

#include "base/python_json.h"
#include "harness/target/answer.h"
#include "harness/target/api.h"

#include <math.h>
#include <string.h>

/* Of the escape \uXXXX at `at`, or -1. */
static long unit_at(const char *at)
{
    if (!dc_starts_with(at, "\\u") || strspn(at + 2, "0123456789abcdefABCDEF") < 4) return -1;
    return strtol((char[]){ at[2], at[3], at[4], at[5], '\0' }, NULL, 16);
}

/* Rewrites the string that starts at `at`, and returns its end. jansson takes no NUL in a key, so
 * that becomes its symbol, U+2400; and no lone surrogate, which becomes U+FFFD. */
static char *mend_string(char *at)
{
    char *end = at + 1;
    while (*end && *end != '"')
        end += 1 + (*end == '\\' && end[1]);
    bool is_key = *end && end[1 + strspn(end + 1, " \t\r\n")] == ':';
    for (; at < end; at += 1 + (*at == '\\')) {
        long unit = unit_at(at);
        if (unit >> 10 == 0xd800 >> 10 && unit_at(at + 6) >> 10 == 0xdc00 >> 10)
            at += 6;
        else if (unit >> 11 == 0xd800 >> 11 || (unit == 0 && is_key))
            for (int i = 0; i < 4; i++)
                at[2 + i] = (unit ? "fffd" : "2400")[i];
    }
    return end + (*end != '\0');
}

json_t *dc_reply_parse(const char *bytes, size_t size, json_error_t *cause)
{
    dc_text text = { 0 };
    dc_text_add(&text, "", 0);
    dc_text_add_lossy(&text, bytes, size);
    dc_python_json_mend(&text, DC_NOT_FINITE_AS_STRING);
    for (char *at = text.bytes; (at = strchr(at, '"'));)
        at = mend_string(at);
    json_t *json = json_loadb(text.bytes, text.size, JSON_ALLOW_NUL, cause);
    free(text.bytes);
    return json;
}

/* The best tokens at one position come as {text: logprob}, [{token, logprob}] or [[logprob, id]].
 * They become [[token, logprob]]. */
static json_t *pairs_of(json_t *top)
{
    json_t *pairs = json_array(), *entry;
    const char *text;
    size_t i;
    json_object_foreach (top, text, entry)
        json_array_append_new(pairs, json_pack("[sO]", text, entry));
    json_array_foreach (top, i, entry) {
        bool is_list = json_is_array(entry);
        json_t *id = is_list ? json_array_get(entry, 1) : dc_json_at(entry, "id");
        json_array_append_new(
            pairs, json_pack("[O?O?]", id ? id : dc_json_at(entry, "token"),
                             is_list ? json_array_get(entry, 0) : dc_json_at(entry, "logprob")));
    }
    return pairs;
}

static json_t *margin_of(const json_t *pairs)
{
    double best = -INFINITY, second = -INFINITY;
    for (size_t i = 0; i < json_array_size(pairs); i++) {
        const json_t *value = json_array_get(json_array_get(pairs, i), 1);
        double logprob = json_is_number(value) ? json_number_value(value) : -INFINITY;
        second = fmax(second, fmin(best, logprob));
        best = fmax(best, logprob);
    }
    return isfinite(second) ? dc_json_from_float((float)(best - second)) : json_null();
}

static void read_top(json_t *picked)
{
    json_t *all = dc_json_at(picked, "top"), *lists = json_array(), *margins = json_array(), *top;
    size_t i;
    json_array_foreach (all, i, top) {
        json_array_append_new(lists, pairs_of(top));
        json_array_append_new(margins, margin_of(json_array_get(lists, i)));
    }
    json_object_del(picked, "top");
    if (i > 0) dc_json_extend(picked, json_pack("{sO sO}", "top", lists, "margins", margins));
    json_decref(margins);
    json_decref(lists);
}

/* llama.cpp gives a token that ends inside a character no entry, so the lists get a gap there. */
static void align(json_t *answer)
{
    static const char *const lists[] = { "logprob_ids", "logprobs", "margins", "pieces", "top" };
    const json_t *ids = dc_json_at(answer, "output_ids"),
                 *named = dc_json_at(answer, "logprob_ids");
    for (size_t i = 0;
         named && json_array_size(named) < json_array_size(ids) && i < json_array_size(ids); i++) {
        if (json_equal(json_array_get(ids, i), json_array_get(named, i))) continue;
        for (int l = 0; l < DC_COUNT(lists); l++)
            json_array_insert_new(dc_json_at(answer, lists[l]), i, json_null());
    }
}

/* A copy without what is empty, and without the ids of tool calls; or NULL if nothing is left. The
 * arguments of a call stay whole. */
static json_t *lasting(const json_t *value)
{
    if (!json_is_object(value) && !json_is_array(value))
        return json_is_null(value) || dc_streq(json_string_value(value), "")
                   ? NULL
                   : json_incref((json_t *)value);
    json_t *copy = json_is_object(value) ? json_object() : json_array(), *member;
    const char *key;
    size_t i;
    json_object_foreach ((json_t *)value, key, member)
        if (!dc_streq(key, "id"))
            json_object_set_new(copy, key,
                                dc_streq(key, "arguments") ? json_incref(member) : lasting(member));
    json_array_foreach (value, i, member)
        json_array_append_new(copy, lasting(member));
    if (json_object_size(copy) + json_array_size(copy)) return copy;
    json_decref(copy);
    return NULL;
}

/* What it says beside its text: reasoning, tool calls, a refusal, the stop string, more choices. */
static json_t *parts_of(const json_t *picked)
{
    json_t *all = json_object(), *others = json_copy(dc_json_at(picked, "choices"));
    json_object_update(all, dc_json_at(picked, "message"));
    json_object_del(all, "role");
    json_object_del(all, "content");
    json_array_remove(others, 0);
    dc_json_extend(all, json_pack("{sO* sO* so*}", "thinking", dc_json_at(picked, "thinking"),
                                  "stop_reason", dc_json_at(picked, "stop_reason"), "other_choices",
                                  others));
    json_t *parts = lasting(all);
    json_decref(all);
    return parts ? parts : json_object();
}

/* It may show fewer tokens than it counts, since an end token or a reasoning is often left out. */
static dc_status check_counts(const json_t *picked, dc_error *err)
{
    const json_t *counted = dc_json_at(picked, "output_tokens"),
                 *ids = dc_json_at(picked, "output_ids");
    size_t n = json_array_size(dc_json_at(picked, "logprobs")), n_tokens = json_array_size(ids);
    bool is_listed = json_array_size(dc_json_at(picked, "logprobs")) && json_is_array(ids);
    if (json_integer_value(counted) > 0 && n > (size_t)json_integer_value(counted))
        n_tokens = json_integer_value(counted);
    else if (!is_listed || n == n_tokens)
        return DC_OK;
    return dc_fail(err, "contradicts itself: it has %zu logprobs for %zu tokens", n, n_tokens);
}

static void convert_time(json_t *picked, const char *from, const char *to)
{
    if (dc_json_at(picked, from))
        json_object_set_new(picked, to, json_real(dc_json_number(picked, from) / 1e6));
}

dc_status dc_reply_read(json_t **answer, const json_t *route, const json_t *reply, dc_error *err)
{
    json_t *picked = json_object(), *paths;
    const char *key;
    json_object_foreach (dc_json_at(route, "reply"), key, paths)
        json_object_set_new(picked, key, dc_api_pick(reply, paths));
    read_top(picked);
    align(picked);
    convert_time(picked, "nanoseconds", "milliseconds");
    convert_time(picked, "prompt_nanoseconds", "prompt_milliseconds");
    if (json_is_object(dc_json_at(picked, "message")) && !dc_json_at(picked, "text"))
        json_object_set_new(picked, "text", json_string(""));
    *answer = NULL;
    dc_status st = check_counts(picked, err);
    if (st == DC_OK && dc_answer_read(answer, picked, err) != DC_OK)
        st = dc_fail(err, "does not fit the api: %s", err->message);
    if (st == DC_OK)
        dc_json_extend(*answer,
                       json_pack("{so sO* sO*}", "parts", parts_of(picked), "top",
                                 dc_json_at(picked, "top"), "id", dc_json_at(picked, "id")));
    json_decref(picked);
    return st;
}
