#include "base/text_file.h"
#include "harness/scenario/prompt_file/internal.h"

#include <string.h>
#include <strings.h>

typedef dc_status row_fn(dc_row_reader *r, char *row, dc_error *err);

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

dc_status dc_row_deliver(dc_row_reader *r, const dc_node *prompt, dc_error *err)
{
    dc_status st = r->sink->take(r->sink->context, prompt, err);
    if (st != DC_OK && !r->at.line)
        dc_error_set(err, "%s (prompt %d of the file)", err->message, r->n_prompts);
    r->n_prompts++;
    dc_node *ids = dc_node_find(prompt, "ids");
    if (ids) {
        free(ids->items.at);
        memset(&ids->items, 0, sizeof ids->items);
    }
    return st;
}

static dc_status read_text_row(dc_row_reader *r, char *row, dc_error *err)
{
    const char *gap = strpbrk(row, ",; \t");
    if (r->n_prompts == 0 && gap && strpbrk(gap, "0123456789") &&
        !row[strspn(row, "0123456789,; \t[]")])
        dc_row_remark(r, "its rows are read as texts; if they are token ids, end its name in .csv");
    return dc_row_deliver(r, dc_row_scalar(r, row), err);
}

/* A lone CR ends a row only in a file without LFs. In another, it is a part of the prompt. */
static dc_status read_rows(dc_row_reader *r, char *text, row_fn *read_row, dc_error *err)
{
    char line_end = strchr(text, '\n') ? '\n' : '\r';
    for (r->at.line = 1; *text; r->at.line++) {
        char *row = text, *end = strchrnul(row, line_end);
        text = end + (*end != '\0');
        end -= end > row && end[-1] == '\r';
        *end = '\0';
        dc_status st = row[strspn(row, " \t\r")] ? read_row(r, row, err) : DC_OK;
        dc_document_release(&r->ids);
        DC_TRY(st);
    }
    return DC_OK;
}

static dc_status read_by_extension(dc_row_reader *r, char *text, dc_error *err)
{
    static const struct {
        const char *extension;
        row_fn *read_row;
    } kinds[] = { { ".txt", read_text_row },
                  { ".csv", dc_read_id_row },
                  { ".tsv", dc_read_id_row },
                  { ".jsonl", dc_read_json_rows },
                  { ".ndjson", dc_read_json_rows } };
    const char *dot = strrchr(r->at.file, '.');
    const char *start = text + strspn(text, " \t\r\n");
    bool is_one_array = *start == '[' && strchr("\r\n", start[1]); /* whatever it is called */
    if (dot && (!strcasecmp(dot, ".json") || (!strcasecmp(dot, ".jsonl") && is_one_array)))
        return dc_read_json_rows(r, text, err);
    for (int i = 0; dot && i < DC_COUNT(kinds); i++)
        if (!strcasecmp(dot, kinds[i].extension)) return read_rows(r, text, kinds[i].read_row, err);
    return dc_node_fail(err, &r->at, "a prompt file must end in .txt, .jsonl, .json, .csv or .tsv");
}

static void add_notes(dc_row_reader *r)
{
    dc_text unused = { 0 };
    const char *key;
    const json_t *value;
    json_object_foreach (r->unused_keys, key, value)
        dc_text_printf(&unused, "%s%s", unused.size ? ", " : "", key);
    if (unused.size) dc_row_remark(r, "these keys were not used: %.300s", unused.bytes);
    free(unused.bytes);
    size_t i;
    json_array_foreach (r->remarks, i, value)
        DC_PUSH(*r->sink->notes, dc_format("%s: %s", r->at.file, json_string_value(value)));
}

dc_status dc_prompt_file_read(const dc_prompt_sink *sink, const char *path, dc_error *err)
{
    dc_row_reader r = { sink,
                        { .file = dc_document_name(sink->document, path) },
                        .unused_keys = json_object(),
                        .remarks = json_array() };
    dc_text text = { 0 };
    dc_status st = dc_text_file_read(&text, path, DC_MAX_TEXT_FILE, err);
    if (st == DC_OK) st = read_by_extension(&r, text.bytes, err);
    if (st == DC_OK && r.n_prompts == 0)
        st = dc_fail(err, "%s: the file holds no prompt%s", path,
                     strcasestr(path, ".csv")
                         ? "; a .csv has token ids, and texts go in a .txt or .jsonl"
                         : "");
    add_notes(&r);
    dc_document_release(&r.ids);
    json_decref(r.remarks);
    json_decref(r.unused_keys);
    free(text.bytes);
    return st;
}
