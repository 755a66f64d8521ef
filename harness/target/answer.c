#include "harness/target/answer.h"

#include "base/digest.h"
#include "base/text_file.h"

#include <limits.h>
#include <math.h>
#include <string.h>

typedef enum { TEXT, COUNT, NUMBER, LOGPROB } value_kind;

static const struct {
    const char *key;
    value_kind kind;
    bool is_list;
} fields[] = {
    { "text", TEXT },
    { "output_ids", COUNT, true },
    { "pieces", TEXT, true },
    { "logprobs", LOGPROB, true },
    { "margins", NUMBER, true },
    { "finish", TEXT },
    { "prompt_tokens", COUNT },
    { "prompt_ids", COUNT, true },
    { "prompt_logprobs", LOGPROB, true },
    { "cached_tokens", COUNT },
    { "batch", COUNT },
    { "output_tokens", COUNT },
    { "milliseconds", NUMBER },
    { "prompt_milliseconds", NUMBER },
    { "version", TEXT },
};

/* NULL if it is of another kind. */
static json_t *checked(json_t *value, value_kind kind)
{
    static const char *const not_finite[] = { "nan", "inf", "-inf", NULL };
    if (kind == COUNT)
        return json_is_integer(value) && json_integer_value(value) >= 0 &&
                       json_integer_value(value) <= INT_MAX / 2
                   ? json_incref(value)
                   : NULL;
    if (json_is_null(value) || (kind == LOGPROB && json_number_value(value) <= -9999))
        return json_null();
    if (json_is_string(value))
        return kind == TEXT || dc_name_index(not_finite, json_string_value(value)) >= 0
                   ? json_incref(value)
                   : NULL;
    return kind != TEXT && json_is_number(value) ? json_real(json_number_value(value)) : NULL;
}

/* A list of one may come as its element. */
static json_t *checked_list(json_t *value, value_kind kind)
{
    json_t *list = json_array();
    for (size_t i = 0; i < (json_is_array(value) ? json_array_size(value) : 1); i++) {
        if (json_array_append_new(
                list, checked(json_is_array(value) ? json_array_get(value, i) : value, kind)) == 0)
            continue;
        json_decref(list);
        return NULL;
    }
    return list;
}

static dc_status fill(json_t *answer, const json_t *given, dc_error *err)
{
    static const char *const kinds[] = { "a text", "a whole number", "a number", "a number" };
    for (int i = 0; i < DC_COUNT(fields); i++) {
        json_t *value = dc_json_at(given, fields[i].key);
        if (value && json_object_set_new(answer, fields[i].key,
                                         fields[i].is_list ? checked_list(value, fields[i].kind)
                                                           : checked(value, fields[i].kind)) != 0)
            return dc_fail(err, "%s%s is not %s", fields[i].is_list ? "an element of " : "",
                           fields[i].key, kinds[fields[i].kind]);
    }
    const json_t *ids = dc_json_at(answer, "output_ids"),
                 *logprobs = dc_json_at(answer, "logprobs");
    const char *finish = dc_json_string(answer, "finish");
    if (dc_streq(finish, "abort") || dc_streq(finish, "error"))
        return dc_fail(err, "the engine abandoned it: its finish reason is '%s'", finish);
    if (!ids && !dc_json_at(answer, "text"))
        return dc_fail(err, "it has neither a text nor token ids");
    if (ids && logprobs && json_array_size(ids) != json_array_size(logprobs))
        return dc_fail(err, "it has %zu token ids and %zu logprobs", json_array_size(ids),
                       json_array_size(logprobs));
    if (json_array_size(dc_json_at(answer, "prompt_ids")) <
        (size_t)dc_json_int(answer, "prompt_tokens")) {
        json_object_del(answer, "prompt_ids"); /* only the end of the prompt */
    } else if (dc_json_at(answer, "prompt_ids")) {
        json_object_set_new(
            answer, "prompt_tokens",
            json_integer((json_int_t)json_array_size(dc_json_at(answer, "prompt_ids"))));
    }
    return DC_OK;
}

dc_status dc_answer_read(json_t **out, const json_t *given, dc_error *err)
{
    json_t *answer = json_object();
    dc_status st = fill(answer, given, err);
    *out = st == DC_OK ? json_incref(answer) : NULL;
    json_decref(answer);
    return st;
}

static void seal_reply(json_t *answer)
{
    static const char *const keys[] = { "text", "output_ids", "pieces", "logprobs",
                                        "top",  "finish",     "parts" };
    json_t *seen = json_object();
    for (int i = 0; i < DC_COUNT(keys); i++)
        json_object_set(seen, keys[i], dc_json_at(answer, keys[i]));
    char *text = json_dumps(seen, JSON_COMPACT | JSON_SORT_KEYS);
    json_object_set_new(answer, "reply_sha256", json_string(dc_sha256(text, strlen(text)).hex));
    free(text);
    json_decref(seen);
}

void dc_answer_seal(json_t *answer)
{
    if (dc_json_at(answer, "parts")) seal_reply(answer);
    const json_t *text = dc_json_at(answer, "text"), *logprobs = dc_json_at(answer, "logprobs");
    dc_ints ids = dc_json_to_ints(dc_json_at(answer, "output_ids"));
    dc_hash hash = ids.n ? dc_sha256(ids.at, ids.n * sizeof(int))
                         : dc_sha256(json_string_value(text), json_string_length(text));
    json_object_set_new(answer, "tokens_sha256", json_string(hash.hex));
    free(ids.at);
    if (!logprobs) return;
    dc_digest *digest = dc_digest_sha256();
    for (size_t i = 0; i < json_array_size(logprobs); i++)
        dc_digest_add(digest, &(double){ dc_json_to_double(json_array_get(logprobs, i)) },
                      sizeof(double));
    hash = dc_digest_finish(digest);
    json_object_set_new(answer, "logprobs_sha256", json_string(hash.hex));
}

dc_status dc_jsonl_load(json_t **out, const char *path, dc_error *err)
{
    dc_text text = { 0 };
    json_t *lines = json_array();
    dc_status st = dc_text_file_read(&text, path, DC_MAX_TEXT_FILE, err);
    for (size_t at = 0, number = 1, size; st == DC_OK && at < text.size; at += size + 1, number++) {
        const char *line = text.bytes + at, *end = memchr(line, '\n', text.size - at);
        size = end ? (size_t)(end - line) : text.size - at;
        if (strspn(line, " \t\r") >= size) continue;
        json_error_t cause;
        json_t *value = json_loadb(line, size, JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, &cause);
        if (!json_is_object(value))
            st = dc_fail(err, "%s:%zu: each line must be a JSON object%s%s", path, number,
                         value ? "" : ": ", value ? "" : cause.text);
        json_array_append_new(lines, value);
    }
    *out = st == DC_OK ? json_incref(lines) : NULL;
    json_decref(lines);
    free(text.bytes);
    return st;
}

/* Ids that number the answers from 0, in any order, say which prompt each is of. */
static void order_by_id(json_t *lines)
{
    size_t n = json_array_size(lines), n_placed = 0, i;
    json_t **places = dc_alloc(n, sizeof(json_t *)), *line;
    json_array_foreach (lines, i, line) {
        const json_t *id = dc_json_at(line, "id");
        const char *text = dc_json_string(line, "id");
        long long place = json_is_integer(id)                          ? json_integer_value(id)
                          : *text && !text[strspn(text, "0123456789")] ? strtoll(text, NULL, 10)
                                                                       : -1;
        if (place < 0 || (size_t)place >= n || places[place]) break;
        places[place] = json_incref(line);
        n_placed++;
    }
    for (i = 0; i < n; i++) {
        if (n_placed == n) json_array_set(lines, i, places[i]);
        json_decref(places[i]);
    }
    free(places);
}

dc_status dc_answers_load(json_t **out, const char *path, const char *source, dc_error *err)
{
    json_t *line, *answer;
    size_t i;
    DC_TRY(dc_jsonl_load(out, path, err));
    order_by_id(*out);
    json_array_foreach (*out, i, line) {
        if (dc_answer_read(&answer, line, err) != DC_OK)
            return dc_fail(err, "answer %zu of %s: %s", i, source, err->message);
        json_object_set(answer, "id", dc_json_at(line, "id"));
        json_array_set_new(*out, i, answer);
    }
    return DC_OK;
}
