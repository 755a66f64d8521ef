/* CSV and TSV. A file with a heading that names the prompts is a table. Any other is rows of ids.
 */
#include "harness/scenario/prompt_file/internal.h"

#include <csv.h>
#include <string.h>
#include <strings.h>

enum { MAX_TITLE_ROWS = 12, MAX_COLUMNS = 10000 };

typedef struct {
    char separator;
    bool is_padded; /* spaces around a cell are not part of it */
    bool is_strict;
} dialect;

/* A place in the text, and the record that was read last, which can span lines. */
typedef struct {
    const char *at;
    int next_line;
    char line_end;
    dialect dialect;

    dc_strings cells; /* without the empty ones at its end */
    int n_given;      /* with those */
    dc_text source;   /* as it was written, without its line end */
    int line;
    bool is_complete, is_malformed;
} scanner;

static void on_cell(void *bytes, size_t size, void *context)
{
    scanner *s = context;
    if (s->n_given++ < MAX_COLUMNS) DC_PUSH(s->cells, dc_strndup(size ? bytes : "", size));
}

static void on_record(int terminator, void *context)
{
    ((scanner *)context)->is_complete = true;
}

static int is_never(unsigned char c)
{
    return 0;
}

static int is_line_feed(unsigned char c)
{
    return c == '\n';
}

static bool is_blank(const char *text)
{
    return !text[strspn(text, " \t")];
}

/* Where no cell starts with a quote, one inside a cell can only be part of the text. */
static bool opens_a_quote(const char *line, size_t size, char separator)
{
    bool is_start = true;
    for (size_t i = 0; i < size; i++) {
        if (is_start && line[i] == '"') return true;
        is_start = line[i] == separator || (is_start && line[i] == ' ');
    }
    return false;
}

/* False at the end of the text. */
static bool next_record(scanner *s)
{
    dc_strings_free(&s->cells);
    s->n_given = 0;
    s->is_complete = s->is_malformed = false;
    s->line = s->next_line;
    if (!*s->at) return false;
    const char *start = s->at, *end = start;
    bool is_strict =
        s->dialect.is_strict &&
        opens_a_quote(start, strchrnul(start, s->line_end) - start, s->dialect.separator);
    struct csv_parser parser;
    csv_init(&parser, CSV_REPALL_NL | (is_strict ? CSV_STRICT : 0));
    csv_set_delim(&parser, s->dialect.separator);
    csv_set_term_func(&parser, is_line_feed);
    csv_set_blk_size(&parser, 4096);
    if (!s->dialect.is_padded) csv_set_space_func(&parser, is_never);
    while (*s->at && !s->is_complete && !s->is_malformed) {
        const char *line = s->at;
        end = strchrnul(line, s->line_end);
        s->at = end + (*end != '\0');
        s->next_line++;
        end -= end > line && end[-1] == '\r';
        size_t size = end - line;
        s->is_malformed = csv_parse(&parser, line, size, on_cell, on_record, s) != size ||
                          csv_parse(&parser, "\n", 1, on_cell, on_record, s) != 1;
    }
    csv_free(&parser);
    s->is_malformed |= !s->is_complete;
    while (s->cells.n && is_blank(s->cells.at[s->cells.n - 1]))
        free(s->cells.at[--s->cells.n]);
    s->source.size = 0;
    dc_text_add(&s->source, start, end - start);
    return true;
}

static bool next_filled_record(scanner *s)
{
    while (next_record(s))
        if (s->cells.n || s->is_malformed) return true;
    return false;
}

static scanner scanner_at(const scanner *place, dialect d)
{
    return (scanner){ place->at, place->next_line, place->line_end, d };
}

static void release(scanner *s)
{
    dc_strings_free(&s->cells);
    free(s->source.bytes);
}

static void trim(char *name)
{
    size_t start = strspn(name, " \t"), size = strlen(name + start);
    while (size && strchr(" \t", name[start + size - 1]))
        size--;
    memmove(name, name + start, size);
    name[size] = '\0';
}

/* How many columns it names, if one of those holds the prompts; else 0. */
static int width_as_heading(scanner *s, const char *key)
{
    int n_named = 0;
    bool has_prompts = false, has_number = false;
    for (int i = 0; i < s->cells.n; i++) {
        char *name = s->cells.at[i];
        trim(name);
        n_named += *name != '\0';
        has_number |= *name && dc_looks_like_ids(name);
        has_prompts |=
            key ? !strcasecmp(name, key) : dc_names_a_prompt(name) || dc_names_a_length(name);
    }
    return has_prompts && (key || !has_number) && !s->is_malformed ? n_named : 0;
}

/* A title such as `Prompts` can look like a heading. */
static bool may_be_title(const scanner *s)
{
    return s->cells.n == 1 && (s->n_given > 1 || dc_ends_with(s->cells.at[0], "s"));
}

/* The first record that names the prompts, by whichever separator makes it do so; or the next, if
 * that does too and the first may be a title. `out` has no cells if there is none. */
static void find_heading(scanner *out, const scanner *start, const char *key)
{
    const char separators[] = { start->dialect.separator, ',', ';', '\t', '|' };
    scanner tries[DC_COUNT(separators)];
    for (int i = 0; i < DC_COUNT(separators); i++)
        tries[i] = scanner_at(start, (dialect){ separators[i], true });
    *out = scanner_at(start, start->dialect);
    for (int row = 0, last = MAX_TITLE_ROWS; row <= last; row++) {
        int widest = 0;
        for (scanner *s = tries; s < tries + DC_COUNT(tries); s++) {
            int width = next_filled_record(s) ? width_as_heading(s, key) : 0;
            if (width <= widest) continue;
            widest = width;
            release(out);
            *out = *s;
            *s = scanner_at(s, s->dialect);
            last = row + may_be_title(out);
        }
    }
    for (int i = 0; i < DC_COUNT(tries); i++)
        release(&tries[i]);
    out->dialect.is_padded =
        out->cells.n > 1 && strstr(out->source.bytes, (char[]){ out->dialect.separator, ' ', 0 });
    out->dialect.is_strict = true;
}

/* A heading such as `input_ids` or `prompt` may also stand above rows that are nothing but ids. */
static bool heads_rows_of_ids(const scanner *heading)
{
    bool has_one_name = true, names_ids = false, names_lengths = false;
    for (int i = 0; i < heading->cells.n; i++) {
        has_one_name &= !strcasecmp(heading->cells.at[i], heading->cells.at[0]);
        names_ids |= dc_names_ids(heading->cells.at[i]);
        names_lengths |= dc_names_a_length(heading->cells.at[i]);
    }
    if (names_lengths || !has_one_name) return false;
    const char *second = strchrnul(heading->at, heading->line_end);
    bool is_title = may_be_title(heading) && strpbrk(second, ",;\t") && dc_looks_like_ids(second);
    return names_ids || is_title || dc_looks_like_ids(heading->at);
}

static dc_status read_id_rows(dc_row_reader *r, scanner *s, dc_error *err)
{
    while (!r->is_full && next_record(s)) {
        r->at.line = s->line;
        if (s->is_malformed) return dc_row_fail(err, r, "a quote opens here, and is not closed");
        DC_TRY(dc_read_id_row(r, s->source.bytes, err));
    }
    r->at.line = 0;
    if (r->n_headings && (!r->n_prompts || (r->n_headings > 1 && r->longest_row == 1)))
        return dc_row_fail(
            err, r,
            "the file holds no prompt of ids, and no heading such as 'prompt' names a "
            "column of texts; add one, or name the column with 'key'");
    return DC_OK;
}

static dc_status read_record(dc_row_reader *r, const scanner *heading, const scanner *s,
                             dc_error *err)
{
    if (s->is_malformed)
        return dc_row_fail(err, r,
                           "a quote is not closed, or stands inside a cell; put the whole cell in "
                           "quotes, and double those within it");
    if (s->cells.n > heading->cells.n || s->n_given < heading->cells.n)
        return dc_row_fail(err, r,
                           "this row has %d cell%s and the heading has %d; a text that holds a "
                           "separator or a line end needs quotes",
                           s->n_given, dc_plural(s->n_given), heading->cells.n);
    if (dc_streq(s->source.bytes, heading->source.bytes))
        return dc_row_fail(err, r, "this row repeats the heading; remove it");
    json_t *row = json_object();
    for (int i = 0; i < heading->cells.n; i++)
        json_object_set_new(row, heading->cells.at[i],
                            i < s->cells.n && *s->cells.at[i] ? json_string(s->cells.at[i])
                                                              : json_null());
    dc_status st = dc_read_row(r, row, err);
    json_decref(row);
    return st;
}

static dc_status check_heading(dc_row_reader *r, const scanner *heading, scanner *above,
                               dc_error *err)
{
    char *const *names = heading->cells.at;
    r->at.line = heading->line;
    for (int i = 0; i < heading->cells.n; i++)
        for (int j = 0;
             j < i && (dc_names_a_prompt(names[i]) || dc_streq(names[i], r->options.key)); j++)
            if (dc_streq(names[i], names[j]))
                return dc_row_fail(err, r, "two columns are called '%s'", names[i]);
    while (next_filled_record(above) && above->line < heading->line)
        dc_row_remark(r, "line %d was skipped as a title: %.60s", above->line, above->source.bytes);
    return DC_OK;
}

static dc_status read_records(dc_row_reader *r, const scanner *heading, dc_error *err)
{
    scanner s = scanner_at(heading, heading->dialect);
    dc_status st = DC_OK;
    r->is_table = true;
    while (st == DC_OK && !r->is_full && next_filled_record(&s)) {
        r->at.line = s.line;
        st = read_record(r, heading, &s, err);
    }
    release(&s);
    return st;
}

dc_status dc_read_table(dc_row_reader *r, const char *text, char separator, dc_error *err)
{
    const char *key = r->options.key;
    scanner start = { text, 1, strchr(text, '\n') ? '\n' : '\r', { separator, true } }, heading;
    find_heading(&heading, &start, key);
    dc_status st;
    if (key && !heading.cells.n) {
        st = dc_row_fail(err, r, "no column is called '%s'; the file starts with: %.*s", key,
                         (int)DC_MIN(strcspn(text, "\r\n"), 200), text);
    } else if (!heading.cells.n || (!key && heads_rows_of_ids(&heading))) {
        if (heading.cells.n && !dc_names_ids(heading.cells.at[0]))
            dc_row_remark(r, "its rows are read as token ids; if they are texts, add 'key: %s'",
                          heading.cells.at[0]);
        st = read_id_rows(r, &start, err);
    } else {
        st = check_heading(r, &heading, &start, err);
        if (st == DC_OK) st = read_records(r, &heading, err);
    }
    release(&heading);
    release(&start);
    return st;
}
