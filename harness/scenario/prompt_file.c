#include "harness/scenario/prompt_file.h"

#include "harness/scenario/yaml.h"

#include <string.h>
#include <strings.h>

typedef struct {
    dc_document *document;
    dc_node *prompts;
    const char *file;
    int line;
    dc_strings *notes;
    json_t *unused_keys;
} reader;

typedef dc_status row_fn(reader *r, const char *row, dc_error *err);

static dc_node *scalar(reader *r, const char *text, size_t size)
{
    return dc_node_scalar(r->document, text, size, r->file, r->line);
}

static dc_node *add_prompt(reader *r, const char *key, dc_node *value)
{
    dc_node *prompt = dc_node_new(r->document, DC_NODE_MAP, r->file, r->line);
    dc_node_put(prompt, scalar(r, key, strlen(key)), value);
    DC_PUSH(r->prompts->items, prompt);
    return prompt;
}

static dc_status read_text_row(reader *r, const char *row, dc_error *err)
{
    DC_PUSH(r->prompts->items, scalar(r, row, strlen(row)));
    return DC_OK;
}

/* Most of its fields are words. A row of ids with one bad cell is not, and gets an error instead.
 */
static bool is_heading(const dc_node *fields)
{
    int n_words = 0;
    for (int i = 0; i < fields->items.n; i++) {
        const char *text = fields->items.at[i]->text;
        bool has_wide_digit = text[0] == '\xef' && text[1] == '\xbc'; /* U+FF10 and its like */
        n_words += !strchr("+-.0123456789", text[0]) && !has_wide_digit;
    }
    return 2 * n_words > fields->items.n;
}

/* Before the last id; rows are often padded with empty cells after it. */
static bool has_empty_cell(const char *row)
{
    bool is_empty = true, has_gap = false;
    for (; *row; row++) {
        bool ends_cell = strchr(",;\t", *row), is_filler = strchr(" \"'[]", *row);
        if (has_gap && !ends_cell && !is_filler) return true;
        has_gap |= ends_cell && is_empty;
        if (!is_filler) is_empty = ends_cell;
    }
    return false;
}

/* Spreadsheets and Python put all sorts of things around and between the ids. */
static dc_status read_id_row(reader *r, const char *row, dc_error *err)
{
    static const char separators[] = ",;|\t \"'[]";
    dc_node *ids = dc_node_new(r->document, DC_NODE_LIST, r->file, r->line);
    for (const char *at = row + strspn(row, separators); *at; at += strspn(at, separators)) {
        size_t size = strcspn(at, separators);
        DC_PUSH(ids->items, scalar(r, at, size));
        at += size;
    }
    if (ids->items.n == 0) return DC_OK;
    if (r->prompts->items.n == 0 && is_heading(ids)) {
        DC_PUSH(*r->notes,
                dc_format("%s:%d was skipped as a heading: %.60s", r->file, r->line, row));
        return DC_OK;
    }
    if (strchr(row, ',') && strpbrk(row, ";\t"))
        return dc_node_fail(
            err, ids,
            "commas are mixed with another separator, so they may be part of the numbers");
    if (has_empty_cell(row))
        return dc_node_fail(err, ids, "a cell before the row's last id is empty");
    add_prompt(r, "ids", ids);
    return DC_OK;
}

/* A row is a text, a list of ids, or an object that has one of those under a usual name. */
static dc_status add_json_row(reader *r, json_t *row, dc_error *err)
{
    static const char *const content_keys[] = {
        "text", "prompt", "messages", "ids", "input_ids", "prompt_ids", "prompt_token_ids", NULL
    };
    static const char *const own_keys[] = { "generate", "copies", NULL };
    json_t *content = json_is_object(row) ? NULL : row, *value;
    const char *key;
    dc_node at = { .file = r->file, .line = r->line };
    json_object_foreach (row, key, value) {
        if (dc_name_index(content_keys, key) < 0 || json_is_null(value)) continue;
        if (content)
            return dc_node_fail(err, &at, "prompt %d has '%s' and another key that holds a prompt",
                                r->prompts->items.n, key);
        content = value;
    }
    if (!json_is_string(content) && !json_is_array(content))
        return dc_node_fail(err, &at,
                            "prompt %d must be a text, a list of ids, or an object with 'prompt', "
                            "'text', 'messages' or 'ids'",
                            r->prompts->items.n);
    dc_node *prompt = add_prompt(r,
                                 content == json_object_get(row, "messages") ? "messages"
                                 : json_is_array(content)                    ? "ids"
                                                                             : "text",
                                 dc_node_from_json(r->document, content, r->file, r->line));
    json_object_foreach (row, key, value) {
        if (dc_name_index(own_keys, key) >= 0)
            dc_node_put(prompt, scalar(r, key, strlen(key)),
                        dc_node_from_json(r->document, value, r->file, r->line));
        else if (value != content)
            json_object_set_new(r->unused_keys, key, json_true());
    }
    return DC_OK;
}

static dc_status parse_json(json_t **out, const reader *r, const char *text, dc_error *err)
{
    json_error_t cause;
    *out = json_loads(text, JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, &cause);
    return *out ? DC_OK
                : dc_fail(err, "%s:%d: not valid JSON: %s", r->file, r->line ? r->line : cause.line,
                          cause.text);
}

static dc_status read_json_row(reader *r, const char *row, dc_error *err)
{
    json_t *json;
    DC_TRY(parse_json(&json, r, row, err));
    dc_status st = add_json_row(r, json, err);
    json_decref(json);
    return st;
}

static dc_status read_json_file(reader *r, const char *text, dc_error *err)
{
    json_t *json;
    DC_TRY(parse_json(&json, r, text, err));
    const json_t *first = json_array_get(json, 0);
    bool is_one = !json_is_array(json) || json_is_number(first);
    dc_status st = is_one ? add_json_row(r, json, err) : DC_OK;
    for (size_t i = 0; !is_one && i < json_array_size(json) && st == DC_OK; i++)
        st = add_json_row(r, json_array_get(json, i), err);
    json_decref(json);
    return st;
}

static dc_status read_rows(reader *r, char *text, row_fn *read_row, dc_error *err)
{
    for (r->line = 1; *text; r->line++) {
        char *row = text, *end = row + strcspn(row, "\r\n");
        text = end + (dc_starts_with(end, "\r\n") ? 2 : *end != '\0');
        *end = '\0';
        if (row[strspn(row, " \t")]) DC_TRY(read_row(r, row, err));
    }
    return DC_OK;
}

static dc_status read_by_extension(reader *r, char *text, dc_error *err)
{
    const char *dot = strrchr(r->file, '.'), *extension = dot ? dot + 1 : "";
    if (!strcasecmp(extension, "txt")) return read_rows(r, text, read_text_row, err);
    if (!strcasecmp(extension, "csv") || !strcasecmp(extension, "tsv"))
        return read_rows(r, text, read_id_row, err);
    if (!strcasecmp(extension, "jsonl")) return read_rows(r, text, read_json_row, err);
    if (!strcasecmp(extension, "json")) return read_json_file(r, text, err);
    return dc_fail(err, "%s: a prompt file must end in .txt, .jsonl, .json, .csv or .tsv", r->file);
}

dc_status dc_prompt_file_read(dc_node **out, dc_document *document, dc_strings *notes,
                              const char *path, dc_error *err)
{
    reader r = { document, .file = dc_document_name(document, path), .notes = notes,
                 .unused_keys = json_object() };
    *out = r.prompts = dc_node_new(document, DC_NODE_LIST, r.file, 0);
    dc_text text = { 0 }, unused = { 0 };
    dc_status st = dc_read_text_file(&text, path, err);
    if (st == DC_OK) st = read_by_extension(&r, text.bytes, err);
    if (st == DC_OK && r.prompts->items.n == 0)
        st = dc_fail(err, "%s: the file holds no prompt", path);
    const char *key;
    const json_t *value;
    json_object_foreach (r.unused_keys, key, value)
        dc_text_printf(&unused, "%s%s", unused.size ? ", " : "", key);
    if (unused.size)
        DC_PUSH(*notes, dc_format("%s: these keys were not used: %.300s", path, unused.bytes));
    json_decref(r.unused_keys);
    free(unused.bytes);
    free(text.bytes);
    return st;
}
