/* Which field of a row holds the prompt, and in what form. */
#include "harness/scenario/prompt_file/internal.h"

#include <string.h>
#include <strings.h>

/* The first group that a row has a field of decides, so `question` yields to `prompt`. */
static const char *const own_names[] = { "text",      "prompt",     "messages",         "ids",
                                         "input_ids", "prompt_ids", "prompt_token_ids", NULL },
                         *const conversations[] = { "conversations", "conversation", NULL },
                         *const usual_names[] = { "question", "instruction", "turns",
                                                  "problem",  "query",       NULL },
                         *const vague_names[] = { "input", "inputs", "prompts", "questions", NULL },
                         *const token_names[] = { "token_ids", "tokens", NULL };

static const struct {
    const char *const *names;
    bool ignores_case;
} groups[] = { { own_names },           { conversations },     { own_names, true },
               { conversations, true }, { usual_names, true }, { vague_names, true },
               { token_names, true } };

typedef struct {
    const char *name; /* "" for a row that is no object */
    const json_t *value;
} field;

static bool is_named(field f, const char *name)
{
    return !strcasecmp(f.name, name);
}

bool dc_names_ids(const char *name)
{
    size_t size = strlen(name);
    return !strcasecmp(name, "ids") || dc_is_among(token_names, name) ||
           (size > 4 && !strcasecmp(name + size - 4, "_ids"));
}

bool dc_names_a_prompt(const char *name)
{
    for (int i = 0; i < DC_COUNT(groups); i++)
        if (dc_is_among(groups[i].names, name)) return true;
    return false;
}

void dc_row_use(dc_row_reader *r, const json_t *row, const json_t *value)
{
    const char *key;
    const json_t *own;
    json_object_foreach ((json_t *)row, key, own)
        if (own == value) json_object_del(r->unused_keys, key);
}

/* A cell holds a list or a mapping as JSON text. NULL if it does not. */
static json_t *unpack(const json_t *value)
{
    const char *text = json_string_value(value);
    return text && (*text == '[' || *text == '{') ? json_loads(text, JSON_ALLOW_NUL, NULL) : NULL;
}

static dc_status deliver(dc_row_reader *r, dc_node *prompt, const json_t *row, dc_error *err)
{
    static const char *const options[] = { "generate", "copies" };
    for (int i = 0; i < DC_COUNT(options); i++) {
        const json_t *value = dc_json_at(row, options[i]);
        json_t *unpacked = r->is_table ? unpack(value) : NULL;
        json_object_del(r->unused_keys, options[i]);
        if (value)
            dc_node_put(prompt, dc_row_scalar(r, options[i]),
                        dc_row_node(r, unpacked ? unpacked : value));
        json_decref(unpacked);
    }
    return dc_row_deliver(r, prompt, err);
}

static dc_status list_ids(dc_node **list, dc_row_reader *r, const json_t *ids, dc_error *err)
{
    if (json_is_string(ids)) return dc_split_ids(list, r, json_string_value(ids), err);
    if (json_array_size(ids) > DC_MAX_VALUES)
        return dc_row_fail(err, r, "more than %d values", DC_MAX_VALUES);
    *list = dc_node_new(r->sink->document, DC_NODE_LIST, r->at.file, r->at.line);
    for (size_t i = 0; i < json_array_size(ids); i++)
        DC_PUSH((*list)->items,
                dc_node_from_json(&r->ids, json_array_get(ids, i), r->at.file, r->at.line));
    return DC_OK;
}

static dc_status drop_padding(dc_node *ids, dc_row_reader *r, const json_t *given, dc_error *err)
{
    dc_node *mask;
    DC_TRY(list_ids(&mask, r, given, err));
    dc_status st = mask->items.n == ids->items.n
                       ? DC_OK
                       : dc_row_fail(err, r, "prompt %d has %d ids, and %d in its attention_mask",
                                     r->n_prompts, ids->items.n, mask->items.n);
    int n_kept = 0;
    for (int i = 0; st == DC_OK && i < mask->items.n; i++) {
        const char *flag = mask->items.at[i]->text;
        if (flag[strspn(flag, "0.")] && strcasecmp(flag, "false") != 0)
            ids->items.at[n_kept++] = ids->items.at[i];
    }
    if (n_kept < ids->items.n) dc_row_remark(r, "the padding that attention_mask marks is dropped");
    ids->items.n = n_kept;
    free(mask->items.at);
    memset(&mask->items, 0, sizeof mask->items);
    return st;
}

static dc_status read_ids(dc_row_reader *r, const json_t *ids, const json_t *mask,
                          const json_t *row, dc_error *err)
{
    dc_node *list;
    DC_TRY(list_ids(&list, r, ids, err));
    if (mask) DC_TRY(drop_padding(list, r, mask, err));
    return deliver(r, dc_row_prompt(r, "ids", list), row, err);
}

static dc_status read_chat(dc_row_reader *r, const json_t *turns, dc_chat_form form,
                           const json_t *row, dc_error *err)
{
    json_t *entry;
    DC_TRY(dc_chat_entry(&entry, r, turns, form, row, err));
    dc_status st = entry ? deliver(r, dc_row_node(r, entry), row, err) : DC_OK;
    json_decref(entry);
    return st;
}

/* Alpaca's `input` and Dolly's `context` are what the instruction is about. */
static dc_status read_text(dc_row_reader *r, field f, const json_t *row, dc_error *err)
{
    static const char *const subjects[] = { "input", "context", NULL };
    const json_t *subject = is_named(f, "instruction") ? dc_field_among(NULL, row, subjects) : NULL;
    if (subject && !json_is_string(subject))
        return dc_row_fail(err, r, "prompt %d has an instruction whose input is not a text",
                           r->n_prompts);
    dc_row_use(r, row, subject);
    dc_text text = { 0 };
    dc_text_add(&text, json_string_value(f.value), json_string_length(f.value));
    if (json_string_length(subject)) {
        dc_text_puts(&text, "\n\n");
        dc_text_add(&text, json_string_value(subject), json_string_length(subject));
    }
    dc_node *node =
        dc_node_scalar(r->sink->document, text.bytes, text.size, r->at.file, r->at.line);
    free(text.bytes);
    return deliver(r, dc_row_prompt(r, "text", node), row, err);
}

static dc_status read_content(dc_row_reader *r, field f, const json_t *mask, const json_t *row,
                              dc_error *err);

static dc_status read_string(dc_row_reader *r, field f, const json_t *mask, const json_t *row,
                             dc_error *err)
{
    const char *text = json_string_value(f.value);
    bool is_list = is_named(f, "messages") || dc_starts_with(text, "[{'role':") ||
                   (r->is_table && (is_named(f, "turns") || dc_is_among(conversations, f.name) ||
                                    dc_starts_with(text, "[{\"role\":")));
    bool is_bracketed = r->is_table && *text == '[' && dc_looks_like_ids(text);
    if (dc_names_ids(f.name) || is_bracketed) return read_ids(r, f.value, mask, row, err);
    if (!is_list) return read_text(r, f, row, err);
    json_t *list = unpack(f.value);
    dc_status st = json_is_array(list)
                       ? read_content(r, (field){ f.name, list }, mask, row, err)
                       : dc_row_fail(err, r,
                                     "prompt %d has a text in '%s' where a JSON list should be; "
                                     "Python's own notation is not read",
                                     r->n_prompts, f.name);
    json_decref(list);
    return st;
}

static dc_status read_content(dc_row_reader *r, field f, const json_t *mask, const json_t *row,
                              dc_error *err)
{
    const json_t *first = json_array_get(f.value, 0);
    if (json_is_string(f.value)) return read_string(r, f, mask, row, err);
    if (!json_is_array(f.value))
        return dc_row_fail(err, r, "prompt %d must be a text, a list of ids or messages%s%s",
                           r->n_prompts, *f.name ? ", and is none of those in " : ", or an object",
                           f.name);
    if (dc_is_among(conversations, f.name) ||
        (dc_is_turn(first) && (!dc_field(first, "role") || is_named(f, "turns"))))
        return read_chat(r, f.value, DC_CHAT_CONVERSATION, row, err);
    if (is_named(f, "messages") || dc_is_turn(first))
        return read_chat(r, f.value, DC_CHAT_REQUEST, row, err);
    if (is_named(f, "turns")) {
        if (json_array_size(f.value) > 1)
            dc_row_remark(r, "only the first of the turns is used, since the rest need replies");
        const json_t *turn = json_is_object(first) ? dc_field(first, "content") : first;
        return read_content(r, (field){ "the first of its turns", turn }, NULL, row, err);
    }
    bool has_several = *f.name && (json_is_array(first) || json_is_object(first) ||
                                   (json_is_string(first) && !dc_names_ids(f.name)));
    if (!has_several) return read_ids(r, f.value, mask, row, err);
    if (!is_named(f, "prompt") && !is_named(f, "prompts"))
        dc_row_remark(r, "each element of '%.60s' is read as a prompt", f.name);
    for (size_t i = 0; i < json_array_size(f.value) && !r->is_full; i++) {
        const json_t *one = json_array_get(f.value, i);
        if (json_is_object(one)) r->options.key = NULL; /* it named the list */
        DC_TRY(json_is_object(one)
                   ? dc_read_row(r, one, err)
                   : read_content(r, (field){ "", one }, json_array_get(mask, i), row, err));
    }
    return DC_OK;
}

/* Data sets often hold one prompt twice: as a text and as its ids, or as a text and as the start of
 * a conversation. False if the two fields are not such a pair. */
static bool settle_twins(field *kept, field other)
{
    for (int swap = 0; swap < 2; swap++) {
        field text = swap ? other : *kept, twin = swap ? *kept : other;
        if (!json_is_string(text.value) || dc_names_ids(text.name)) continue;
        bool is_same = false;
        size_t i;
        const json_t *turn;
        json_array_foreach (twin.value, i, turn)
            is_same |= json_equal(dc_field(turn, "content"), text.value);
        if (!is_same && (!dc_names_ids(twin.name) || is_named(twin, "ids"))) continue;
        *kept = is_same ? text : twin;
        return true;
    }
    return false;
}

/* Its value is NULL if the row has none. */
static dc_status find_field(field *out, dc_row_reader *r, const json_t *row, dc_error *err)
{
    *out = (field){ r->options.key, r->options.key ? dc_field(row, r->options.key) : NULL };
    for (int i = 0; !r->options.key && !out->value && i < DC_COUNT(groups); i++) {
        const char *key;
        const json_t *value;
        json_object_foreach ((json_t *)row, key, value) {
            bool fits = groups[i].ignores_case ? dc_is_among(groups[i].names, key)
                                               : dc_name_index(groups[i].names, key) >= 0;
            if (!fits || (json_is_null(value) && !r->is_table) || json_is_object(value)) continue;
            if (!out->value)
                *out = (field){ key, value };
            else if (groups[i].names != conversations && !settle_twins(out, (field){ key, value }))
                return dc_row_fail(err, r,
                                   "prompt %d has '%s' and another key that holds a prompt, '%s'; "
                                   "choose with 'key'",
                                   r->n_prompts, key, out->name);
        }
    }
    return json_is_null(out->value)
               ? dc_row_fail(err, r, "prompt %d is empty in '%s'", r->n_prompts, out->name)
               : DC_OK;
}

/* The one list of rows in an object that wraps it, or NULL. pandas' `data` beside `columns` is a
 * list of cells. */
static const json_t *wrapped_rows(const json_t *row)
{
    static const char *const names[] = { "data",  "rows",    "examples", "instances", "requests",
                                         "items", "samples", "records",  NULL };
    const json_t *found = NULL, *value;
    const char *key;
    json_object_foreach ((json_t *)row, key, value) {
        const json_t *first = json_array_get(value, 0);
        bool is_named_so = dc_is_among(names, key) && first && !json_is_number(first);
        if (!is_named_so && (!json_is_object(first) || dc_is_turn(first))) continue;
        if (found) return NULL;
        found = value;
    }
    return dc_field(row, "columns") ? NULL : found;
}

static dc_status refuse(dc_row_reader *r, const json_t *row, dc_error *err)
{
    char *names = dc_field_names(row);
    if (r->options.key)
        dc_node_error(err, &r->at, "prompt %d has nothing in '%s'; it has %s", r->n_prompts,
                      r->options.key, names);
    else
        dc_node_error(err, &r->at,
                      "prompt %d must be a text, ids or messages in a field such as 'prompt', but "
                      "has %s; name the field with 'key'",
                      r->n_prompts, names);
    free(names);
    return DC_ERROR;
}

static dc_status read_object(dc_row_reader *r, const json_t *row, const char *route, dc_error *err)
{
    const json_t *body = dc_field(row, "body"), *input = dc_field(row, "input"), *rows;
    bool is_responses =
        input && (dc_ends_with(route, "/responses") || dc_field(row, "instructions"));
    field f = { "input", input };
    if (!is_responses || r->options.key) DC_TRY(find_field(&f, r, row, err));
    bool is_trace = !r->options.key && (!f.value || dc_is_among(token_names, f.name)) &&
                    dc_is_request_of_trace(row);
    if (!f.value && !is_trace && json_is_object(body))
        return read_object(r, body, dc_json_string(row, "url"), err);
    if (!f.value && !is_trace && (rows = wrapped_rows(row))) {
        for (size_t i = 0; i < json_array_size(rows) && !r->is_full; i++)
            DC_TRY(dc_read_row(r, json_array_get(rows, i), err));
        return DC_OK;
    }
    const char *key;
    const json_t *value;
    json_object_foreach ((json_t *)row, key, value)
        if (value != f.value) json_object_set_new(r->unused_keys, key, json_true());
    if (is_trace) return dc_read_request_of_trace(r, row, err);
    if (!f.value) return refuse(r, row, err);
    if (is_responses && f.value == input) return read_chat(r, input, DC_CHAT_RESPONSES, row, err);
    const json_t *mask = is_named(f, "input_ids") ? dc_field(row, "attention_mask") : NULL;
    dc_row_use(r, row, mask);
    return read_content(r, f, mask, row, err);
}

dc_status dc_read_row(dc_row_reader *r, const json_t *row, dc_error *err)
{
    if (json_is_object(row)) return read_object(r, row, "", err);
    if (r->options.key)
        return dc_row_fail(err, r, "prompt %d is not an object, so it has no '%s'", r->n_prompts,
                           r->options.key);
    return read_content(r, (field){ "", row }, NULL, NULL, err);
}
