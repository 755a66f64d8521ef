/* JSON text, as rows: one value a line, several that follow each other, or one array of them. */
#include "harness/scenario/prompt_file/internal.h"

#include <ctype.h>
#include <string.h>

#define BLANKS " \t\r\n"

typedef struct {
    dc_row_reader *reader;
    const char *start, *at;
} cursor;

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

/* jansson builds a value whole, and an object costs it as much as eight numbers. */
static bool is_too_large(const char *at)
{
    long weight = 0;
    int depth = 0;
    for (bool is_quoted = false; *at && weight <= 2L * DC_MAX_VALUES; at++) {
        if (is_quoted && *at == '\\' && at[1])
            at++;
        else if (*at == '"')
            is_quoted = !is_quoted;
        if (is_quoted) continue;
        weight += *at == '{' ? 8 : *at == '[' ? 4 : *at == ',';
        depth += (*at == '{' || *at == '[') - (*at == '}' || *at == ']');
        if (depth <= 0) break;
    }
    return weight > 2L * DC_MAX_VALUES;
}

static dc_status fail_at(const cursor *c, int n_lines_on, const char *cause, dc_error *err)
{
    int line = DC_MAX(c->reader->at.line, 1) + n_lines_on;
    for (const char *at = c->start; at < c->at; at++)
        line += *at == '\n';
    return dc_fail(err, "%s:%d: %s", c->reader->at.file, line, cause);
}

static void skip_blanks(cursor *c)
{
    c->at += strspn(c->at, BLANKS);
}

/* Leaves the cursor at the next thing that is not blank. */
static dc_status parse(json_t **out, cursor *c, dc_error *err)
{
    *out = NULL;
    if (is_too_large(c->at))
        return fail_at(c, 0, "this value is too large; save the prompts one a line", err);
    json_error_t cause;
    *out = json_loads(
        c->at, JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES | JSON_DISABLE_EOF_CHECK,
        &cause);
    if (!*out) {
        dc_error_set(err, "not valid JSON: %s", cause.text);
        return fail_at(c, DC_MAX(cause.line - 1, 0), err->message, err);
    }
    c->at += cause.position;
    skip_blanks(c);
    return DC_OK;
}

static dc_status read_row(cursor *c, dc_error *err)
{
    json_t *row;
    DC_TRY(parse(&row, c, err));
    dc_status st = dc_read_row(c->reader, row, err);
    json_decref(row);
    return st;
}

/* An array is a list of rows, unless it is itself one prompt: of ids, or of messages. */
static bool is_list_of_rows(cursor c)
{
    bool is_line = c.reader->at.line;
    json_t *first = NULL;
    if (*c.at++ != '[') return false;
    skip_blanks(&c);
    if (*c.at == ']') return !is_line;
    parse(&first, &c, &(dc_error){ "" }); /* an error is met again */
    bool is_turn = dc_is_turn(first) && (dc_field(first, "content") || dc_field(first, "value")) &&
                   !dc_json_at(first, "text") && !dc_json_at(first, "prompt"),
         has_ids = json_is_number(first) || (is_line && json_is_string(first) &&
                                             isdigit((unsigned char)*json_string_value(first)));
    json_decref(first);
    return !is_turn && !has_ids;
}

/* Row by row, since the array can be the whole of a large file. */
static dc_status read_list(cursor *c, dc_error *err)
{
    do {
        c->at++;
        skip_blanks(c);
        if (*c->at == ']') break;
        DC_TRY(read_row(c, err));
    } while (*c->at == ',' && !c->reader->is_full);
    if (c->reader->is_full) return DC_OK;
    if (*c->at != ']') return fail_at(c, 0, "not valid JSON: ',' or ']' expected", err);
    c->at++;
    skip_blanks(c);
    return DC_OK;
}

dc_status dc_read_json(dc_row_reader *r, char *text, dc_error *err)
{
    drop_trailing_commas(text);
    cursor c = { r, text, text };
    for (skip_blanks(&c); *c.at && !r->is_full; skip_blanks(&c)) {
        DC_TRY(is_list_of_rows(c) ? read_list(&c, err) : read_row(&c, err));
        if (*c.at && r->at.line && !r->is_full)
            return fail_at(&c, 0, "not valid JSON: the line goes on after its value", err);
        c.at += *c.at == ',';
    }
    return DC_OK;
}
