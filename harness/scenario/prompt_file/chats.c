/* Chats: OpenAI's requests, to /v1/chat/completions and to /v1/responses, and ShareGPT's records.
 */
#include "harness/scenario/prompt_file/internal.h"

#include <strings.h>

static const char *const role_keys[] = { "role", "from", NULL },
                         *const content_keys[] = { "content", "value", "text", NULL },
                         *const roles[] = {
                             "system", "developer", "user", "assistant", "tool", NULL
                         };

bool dc_is_turn(const json_t *value)
{
    return dc_field(value, "role") ||
           (dc_field(value, "from") && dc_field_among(NULL, value, content_keys));
}

static const char *role_of(const json_t *turn, dc_chat_form form)
{
    static const char *const users[] = { "human", NULL }, *const models[] = { "gpt",   "chatgpt",
                                                                              "bard",  "bing",
                                                                              "model", NULL };
    const char *name = json_string_value(dc_field_among(NULL, turn, role_keys));
    if (!name) return NULL;
    for (const char *const *role = roles; *role; role++)
        if (!strcasecmp(*role, name)) return *role;
    if (form != DC_CHAT_CONVERSATION) return name;
    return dc_is_among(users, name) ? "user" : dc_is_among(models, name) ? "assistant" : name;
}

/* Chat completions call a part `text`, where /v1/responses has `input_text` and `output_text`. */
static json_t *content_of(const json_t *turn)
{
    json_t *content = json_deep_copy(dc_field_among(NULL, turn, content_keys)), *part;
    size_t i;
    json_array_foreach (content, i, part)
        if (dc_ends_with(dc_json_string(part, "type"), "put_text"))
            json_array_set_new(
                content, i,
                json_pack("{ss sO?}", "type", "text", "text", dc_json_at(part, "text")));
    return content;
}

/* A request's other fields go on to the template or the server. A record's are mostly its metadata.
 */
static json_t *message_of(const json_t *turn, dc_chat_form form)
{
    static const char *const of_tools[] = { "tool_calls", "tool_call_id", NULL };
    json_t *message = json_pack("{ss*}", "role", role_of(turn, form)), *content = content_of(turn);
    if (content || json_object_get(turn, "content"))
        json_object_set_new(message, "content", content ? content : json_null());
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)turn, key, value)
        if (form == DC_CHAT_REQUEST
                ? !dc_is_among(role_keys, key) && !dc_is_among(content_keys, key)
                : dc_is_among(of_tools, key) && !json_is_null(value))
            json_object_set(message, key, value);
    return message;
}

/* Of a conversation, the turns up to the user's last. */
static dc_status count_turns(size_t *n, dc_row_reader *r, const json_t *turns, dc_error *err)
{
    for (*n = json_array_size(turns); *n > 0; --*n) {
        const char *role = role_of(json_array_get(turns, *n - 1), DC_CHAT_CONVERSATION);
        if (dc_streq(role, "user")) break;
        bool is_known = role && (dc_is_among(roles, role) || dc_streq(role, "function_call") ||
                                 dc_streq(role, "observation"));
        if (!is_known)
            return dc_row_fail(err, r, "prompt %d has a turn %s%.40s%s, which may be the user's",
                               r->n_prompts, role ? "from '" : "without a role", role ? role : "",
                               role ? "'" : "");
    }
    if (*n == 0) dc_row_remark(r, "conversations without a turn of the user are skipped");
    if (*n > 0 && *n < json_array_size(turns))
        dc_row_remark(r, "each conversation is cut after the user's last turn");
    return DC_OK;
}

/* Tables and Parquet exports hold these as JSON text. An empty one is none. */
static dc_status add_option(json_t *entry, dc_row_reader *r, const json_t *row, const char *key,
                            json_type type, dc_error *err)
{
    json_t *given = dc_field(row, key);
    dc_row_use(r, row, given);
    if (!given || dc_streq(json_string_value(given), "")) return DC_OK;
    json_t *value = json_is_string(given) ? json_loads(json_string_value(given), 0, NULL)
                                          : json_deep_copy(given);
    bool fits = value && json_typeof(value) == type;
    if (fits && json_array_size(value) + json_object_size(value))
        json_object_set(entry, key, value);
    json_decref(value);
    return fits ? DC_OK
                : dc_row_fail(err, r, "the %s of prompt %d must be a JSON %s", key, r->n_prompts,
                              type == JSON_ARRAY ? "list" : "object");
}

/* A template takes a function's definition under `function`, and /v1/responses has it flat. */
static dc_status nest_tools(json_t *tools, dc_row_reader *r, dc_error *err)
{
    size_t i;
    json_t *tool;
    json_array_foreach (tools, i, tool) {
        if (!dc_streq(dc_json_string(tool, "type"), "function"))
            return dc_row_fail(err, r, "prompt %d has a tool that only its own server can run",
                               r->n_prompts);
        if (dc_json_at(tool, "function")) continue;
        json_object_del(tool, "type");
        json_array_set_new(tools, i, json_pack("{ss sO}", "type", "function", "function", tool));
    }
    return DC_OK;
}

static dc_status fill(json_t *entry, dc_row_reader *r, const json_t *turns, size_t n,
                      dc_chat_form form, const json_t *row, dc_error *err)
{
    json_t *messages = dc_json_at(entry, "messages"),
           *system = dc_field(row, form == DC_CHAT_RESPONSES ? "instructions" : "system");
    if (json_is_string(turns))
        json_array_append_new(messages, json_pack("{ss sO}", "role", "user", "content", turns));
    for (size_t i = 0; i < n; i++)
        json_array_append_new(messages, message_of(json_array_get(turns, i), form));
    bool has_own = dc_streq(dc_json_string(json_array_get(messages, 0), "role"), "system");
    if (json_array_size(messages) && json_string_length(system) + json_array_size(system) &&
        (!has_own || form == DC_CHAT_RESPONSES)) {
        json_array_insert_new(messages, 0,
                              json_pack("{ss sO}", "role", "system", "content", system));
        dc_row_use(r, row, system);
    }
    DC_TRY(add_option(entry, r, row, "tools", JSON_ARRAY, err));
    DC_TRY(add_option(entry, r, row, "chat_template_kwargs", JSON_OBJECT, err));
    return form == DC_CHAT_RESPONSES ? nest_tools(dc_json_at(entry, "tools"), r, err) : DC_OK;
}

dc_status dc_chat_entry(json_t **out, dc_row_reader *r, const json_t *turns, dc_chat_form form,
                        const json_t *row, dc_error *err)
{
    static const char *const stored[] = { "previous_response_id", "conversation", "prompt", NULL };
    const char *name;
    size_t n = json_array_size(turns);
    *out = NULL;
    if (form == DC_CHAT_RESPONSES && dc_field_among(&name, row, stored))
        return dc_row_fail(err, r, "prompt %d has a '%s', whose text is on a server and not here",
                           r->n_prompts, name);
    if (form == DC_CHAT_CONVERSATION) DC_TRY(count_turns(&n, r, turns, err));
    if (form == DC_CHAT_CONVERSATION && n == 0) return DC_OK;
    json_t *entry = json_pack("{s[]}", "messages");
    dc_status st = fill(entry, r, turns, n, form, row, err);
    if (st == DC_OK) *out = json_incref(entry);
    json_decref(entry);
    return st;
}
