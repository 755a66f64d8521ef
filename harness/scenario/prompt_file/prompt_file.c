#include "base/python_json.h"
#include "base/text_file.h"
#include "harness/scenario/prompt_file/internal.h"

#include <string.h>

typedef dc_status row_fn(dc_row_reader *r, char *row, dc_error *err);

static const char *const kinds[] = { "txt", "jsonl", "ndjson", "json", "csv", "tsv", NULL };

dc_node *dc_row_scalar(dc_row_reader *r, const char *text)
{
    return dc_node_scalar(r->sink->document, text, strlen(text), r->at.file, r->at.line);
}

dc_node *dc_row_prompt(dc_row_reader *r, const char *key, dc_node *content)
{
    dc_node *prompt = dc_node_new(r->sink->document, DC_NODE_MAP, r->at.file, r->at.line);
    dc_node_put(prompt, dc_row_scalar(r, key), content);
    return prompt;
}

dc_node *dc_row_node(dc_row_reader *r, const json_t *value)
{
    return dc_node_from_json(r->sink->document, value, r->at.file, r->at.line);
}

dc_status dc_row_deliver(dc_row_reader *r, const dc_node *prompt, dc_error *err)
{
    r->is_full = r->options.limit && r->n_prompts == r->options.limit;
    dc_status st = r->is_full ? DC_OK : r->sink->take(r->sink->context, prompt, err);
    if (st != DC_OK && !r->at.line)
        dc_error_set(err, "%s (prompt %d of the file)", err->message, r->n_prompts);
    r->n_prompts += !r->is_full;
    dc_node *ids = dc_node_find(prompt, "ids");
    if (ids) {
        free(ids->items.at);
        memset(&ids->items, 0, sizeof ids->items);
    }
    dc_document_release(&r->ids);
    return st;
}

static dc_status read_text_row(dc_row_reader *r, char *row, dc_error *err)
{
    const char *gap = strpbrk(row, ",; \t");
    if (r->n_prompts == 0 && gap && strpbrk(gap, "0123456789") &&
        !row[strspn(row, "0123456789,; \t[]")])
        dc_row_remark(r, "its rows are read as texts; if they are token ids, end its name in .csv");
    if (r->n_prompts == 0 && dc_starts_with(row, "{\"") && dc_ends_with(row, "}"))
        dc_row_remark(r, "its rows are read as texts; if they are JSON, end its name in .jsonl");
    return dc_row_deliver(r, dc_row_prompt(r, "text", dc_row_scalar(r, row)), err);
}

/* A lone CR ends a row only in a file without LFs. In another, it is a part of the prompt. */
static dc_status read_lines(dc_row_reader *r, char *text, row_fn *read_row, dc_error *err)
{
    char line_end = strchr(text, '\n') ? '\n' : '\r';
    for (r->at.line = 1; *text && !r->is_full; r->at.line++) {
        char *row = text, *end = strchrnul(row, line_end);
        text = end + (*end != '\0');
        end -= end > row && end[-1] == '\r';
        *end = '\0';
        if (row[strspn(row, " \t\r")]) DC_TRY(read_row(r, row, err));
    }
    return DC_OK;
}

static dc_status read_kind(dc_row_reader *r, dc_text *text, const char *kind, dc_error *err)
{
    if (dc_streq(kind, "txt") && r->options.key)
        return dc_row_fail(err, r, "a .txt file has no fields, so 'key' names nothing");
    if (dc_streq(kind, "txt")) return read_lines(r, text->bytes, read_text_row, err);
    if (dc_ends_with(kind, "sv"))
        return dc_read_table(r, text->bytes, dc_streq(kind, "tsv") ? '\t' : ',', err);
    dc_python_json_mend(text, DC_NOT_FINITE_AS_NULL);
    const char *start = text->bytes + strspn(text->bytes, " \t\r\n");
    bool spans_lines = (*start == '[' || *start == '{') && strchr("\r\n", start[1]);
    return dc_streq(kind, "json") || spans_lines ? dc_read_json(r, text->bytes, err)
                                                 : read_lines(r, text->bytes, dc_read_json, err);
}

static void add_notes(dc_row_reader *r)
{
    dc_text unused = { 0 };
    const char *key;
    const json_t *value;
    json_object_foreach (r->unused_keys, key, value)
        if (*key) dc_text_printf(&unused, "%s%s", unused.size ? ", " : "", key);
    if (unused.size)
        dc_row_remark(r, "these %s were not used: %.300s", r->is_table ? "columns" : "keys",
                      unused.bytes);
    if (r->is_full) dc_row_remark(r, "only its first %d were read; see 'limit'", r->n_prompts);
    free(unused.bytes);
    size_t i;
    json_array_foreach (r->remarks, i, value)
        DC_PUSH(*r->sink->notes, dc_format("%s: %s", r->at.file, json_string_value(value)));
}

bool dc_is_prompt_file_name(const char *name)
{
    char *kind = dc_text_file_kind(name);
    bool is_known = dc_name_index(kinds, kind) >= 0;
    free(kind);
    return is_known;
}

dc_status dc_prompt_file_read(const dc_prompt_sink *sink, const char *path,
                              dc_prompt_file_options options, dc_error *err)
{
    if (!dc_is_prompt_file_name(path))
        return dc_fail(err,
                       "%s: a prompt file must end in .txt, .jsonl, .json, .csv or .tsv, which .gz "
                       "may follow",
                       path);
    dc_row_reader r = { sink,
                        options,
                        { .file = dc_document_name(sink->document, path) },
                        .unused_keys = json_object(),
                        .remarks = json_array() };
    dc_text text = { 0 };
    char *kind = dc_text_file_kind(path);
    dc_status st = dc_text_file_read(&text, path, DC_MAX_TEXT_FILE, err);
    if (st == DC_OK) st = read_kind(&r, &text, kind, err);
    if (st == DC_OK && r.n_prompts == 0) st = dc_fail(err, "%s: the file holds no prompt", path);
    add_notes(&r);
    dc_document_release(&r.ids);
    json_decref(r.remarks);
    json_decref(r.unused_keys);
    free(text.bytes);
    free(kind);
    return st;
}
