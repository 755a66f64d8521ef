/* Rows of JSON: our own, OpenAI's request bodies and batch lines, and ShareGPT's conversations. */
#include "harness/scenario/prompt_file/internal.h"

#include <ctype.h>
#include <string.h>

#define BLANKS " \t\r\n"

static bool is_message(const json_t *value)
{
    return dc_json_at(value, "role") || (dc_json_at(value, "from") && dc_json_at(value, "value"));
}

static const char *role_of(const json_t *turn)
{
    static const char *const users[] = { "human", "user", NULL }, *const models[] = {
        "gpt", "chatgpt", "bard", "bing", "model", NULL
    };
    const char *name = dc_json_string(turn, dc_json_at(turn, "role") ? "role" : "from");
    return dc_name_index(users, name) >= 0    ? "user"
           : dc_name_index(models, name) >= 0 ? "assistant"
                                              : name;
}

/* A record of a whole conversation becomes the request for its last reply. */
static json_t *messages_of(dc_row_reader *r, const json_t *turns)
{
    size_t n = json_array_size(turns);
    while (n > 0 && !dc_streq(role_of(json_array_get(turns, n - 1)), "user"))
        n--;
    if (n < json_array_size(turns))
        dc_row_remark(r, "each conversation is cut after the user's last turn");
    json_t *messages = json_array();
    for (size_t i = 0; i < n; i++) {
        const json_t *turn = json_array_get(turns, i);
        json_array_append_new(
            messages, json_pack("{ss sO?}", "role", role_of(turn), "content",
                                dc_json_at(turn, dc_json_at(turn, "role") ? "content" : "value")));
    }
    return messages;
}

static dc_node *node_of(dc_row_reader *r, dc_document *owner, const json_t *value)
{
    return dc_node_from_json(owner, value, r->at.file, r->at.line);
}

/* `row` has the prompt's options, if it is an object. */
static dc_status deliver(dc_row_reader *r, const char *kind, const json_t *content,
                         const json_t *row, dc_error *err)
{
    static const char *const options[] = { "generate", "copies" };
    bool has_ids = dc_streq(kind, "ids");
    dc_node *node = has_ids ? dc_node_new(r->sink->document, DC_NODE_LIST, r->at.file, r->at.line)
                            : node_of(r, r->sink->document, content);
    if (json_array_size(content) > DC_MAX_VALUES)
        return dc_node_fail(err, node, "more than %d values", DC_MAX_VALUES);
    for (size_t i = 0; has_ids && i < json_array_size(content); i++)
        DC_PUSH(node->items, node_of(r, &r->ids, json_array_get(content, i)));
    dc_node *prompt = dc_row_prompt(r, kind, node);
    for (int i = 0; i < DC_COUNT(options); i++) {
        json_object_del(r->unused_keys, options[i]);
        if (dc_json_at(row, options[i]))
            dc_node_put(prompt, dc_row_scalar(r, options[i]),
                        node_of(r, r->sink->document, dc_json_at(row, options[i])));
    }
    dc_status st = dc_row_deliver(r, prompt, err);
    dc_document_release(&r->ids);
    return st;
}

static dc_status read_conversation(dc_row_reader *r, const json_t *turns, const json_t *row,
                                   dc_error *err)
{
    json_t *messages = messages_of(r, turns);
    if (!json_array_size(messages))
        dc_row_remark(r, "conversations without a turn of the user are skipped");
    dc_status st = json_array_size(messages) ? deliver(r, "messages", messages, row, err) : DC_OK;
    json_decref(messages);
    return st;
}

/* `key` is the one that `content` has in the row, or "". */
static dc_status read_content(dc_row_reader *r, const char *key, const json_t *content,
                              const json_t *row, dc_error *err)
{
    const json_t *first = json_array_get(content, 0);
    if (json_is_string(content) && !dc_streq(key, "messages"))
        return deliver(r, "text", content, row, err);
    if (!json_is_array(content))
        return dc_node_fail(err, &r->at,
                            "prompt %d must be a text, a list of ids, or an object with 'prompt', "
                            "'text', 'messages', 'conversations' or 'ids'",
                            r->n_prompts);
    if (dc_starts_with(key, "conversation") || (is_message(first) && !dc_json_at(first, "role")))
        return read_conversation(r, content, row, err);
    if (dc_streq(key, "messages") || is_message(first))
        return deliver(r, "messages", content, row, err);
    if (!dc_streq(key, "prompt") || (!json_is_string(first) && !json_is_array(first)))
        return deliver(r, "ids", content, row, err);
    for (size_t i = 0; i < json_array_size(content); i++) /* one request for several */
        DC_TRY(read_content(r, "", json_array_get(content, i), row, err));
    return DC_OK;
}

static dc_status read_row(dc_row_reader *r, json_t *row, dc_error *err)
{
    static const char *const content_keys[] = {
        "text", "prompt",    "messages",   "conversations",    "conversation",
        "ids",  "input_ids", "prompt_ids", "prompt_token_ids", NULL
    };
    json_t *content = json_is_object(row) ? NULL : row, *value;
    const char *key, *content_key = "";
    json_object_foreach (row, key, value) {
        if (dc_name_index(content_keys, key) < 0 || json_is_null(value)) continue;
        if (content && !dc_starts_with(key, "conversation") &&
            !dc_starts_with(content_key, "conversation"))
            return dc_node_fail(err, &r->at,
                                "prompt %d has '%s' and another key that holds a prompt",
                                r->n_prompts, key);
        if (content && dc_starts_with(key, "conversation"))
            continue; /* which yields to any other */
        content = value;
        content_key = key;
    }
    if (!content && json_is_object(dc_json_at(row, "body")))
        return read_row(r, dc_json_at(row, "body"), err);
    json_object_foreach (row, key, value)
        if (!dc_streq(key, content_key)) json_object_set_new(r->unused_keys, key, json_true());
    return read_content(r, content_key, content, row, err);
}

/* Blanks each comma that follows a value and leads to no other. */
static void drop_trailing_commas(char *text)
{
    bool is_quoted = false;
    for (char *c = text, previous = ','; *c; c++) {
        if (is_quoted && *c == '\\' && c[1]) {
            c++;
            continue;
        }
        is_quoted ^= *c == '"';
        if (is_quoted || strchr(BLANKS, *c)) continue;
        bool is_trailing =
            *c == ',' && !strchr(",[{:", previous) && strchr("]}", c[1 + strspn(c + 1, BLANKS)]);
        previous = *c;
        if (is_trailing) *c = ' ';
    }
}

/* An array is a list of rows, unless it is itself one prompt. */
static dc_status read_value(dc_row_reader *r, json_t *value, dc_error *err)
{
    const json_t *first = json_array_get(value, 0);
    bool is_turn = is_message(first) &&
                   (dc_json_at(first, "content") || dc_json_at(first, "value")) &&
                   !dc_json_at(first, "text") && !dc_json_at(first, "prompt");
    bool has_ids = json_is_number(first) || (r->at.line && json_is_string(first) &&
                                             isdigit((unsigned char)*json_string_value(first)));
    if (!json_is_array(value) || has_ids || is_turn || (r->at.line && !first))
        return read_row(r, value, err);
    for (size_t i = 0; i < json_array_size(value); i++)
        DC_TRY(read_row(r, json_array_get(value, i), err));
    return DC_OK;
}

/* A file that is called .json often holds one value a line. */
dc_status dc_read_json_rows(dc_row_reader *r, char *text, dc_error *err)
{
    size_t flags = JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES |
                   (r->at.line ? 0 : JSON_DISABLE_EOF_CHECK);
    drop_trailing_commas(text);
    for (int n_lines = 0; text[strspn(text, BLANKS)];) {
        json_error_t cause;
        json_t *value = json_loads(text, flags, &cause);
        if (!value)
            return dc_fail(err, "%s:%d: not valid JSON: %s", r->at.file,
                           r->at.line ? r->at.line : n_lines + cause.line, cause.text);
        dc_status st = read_value(r, value, err);
        json_decref(value);
        DC_TRY(st);
        for (const char *end = text + cause.position; text < end; text++)
            n_lines += *text == '\n';
        text += *text == ',';
    }
    return DC_OK;
}
