/* Rows of token ids. Spreadsheets and Python put all sorts of things around and between them. */
#include "harness/scenario/prompt_file/internal.h"

#include <math.h>
#include <string.h>
#include <strings.h>

enum { MAX_HEADINGS_SHOWN = 10 };

#define SEPARATORS ",;|\t\r\n \"'[]"

/* Most of its cells are words. A row of ids with one bad cell is not, and gets an error instead. */
static bool is_heading(const dc_node *cells)
{
    int n_words = 0;
    for (int i = 0; i < cells->items.n; i++) {
        const char *text = cells->items.at[i]->text;
        bool has_wide_digit = text[0] == '\xef' && text[1] == '\xbc'; /* U+FF10 and its like */
        n_words += !strchr("+-.0123456789", text[0]) && !has_wide_digit;
    }
    return 2 * n_words > cells->items.n;
}

/* The name of a column that the heading shows to hold no tokens, or NULL. pandas gives its index
 * none. */
static const char *foreign_column(const dc_node *cells, const char *row)
{
    static const char *const numberings[] = { "id", "index",     "idx",        "row",
                                              "no", "prompt_id", "request_id", NULL };
    const char *separator = strpbrk(row, ",;\t|");
    if (separator == row) return "";
    if (cells->items.n < 2 || !separator || separator > row + cells->items.at[0]->size + 2)
        return NULL;
    const dc_node *first = cells->items.at[0], *second = cells->items.at[1];
    if (!strcasecmp(first->text, second->text)) return NULL;
    return dc_is_among(numberings, first->text) ? first->text : NULL;
}

static dc_status skip_heading(dc_row_reader *r, const dc_node *cells, const char *row,
                              dc_error *err)
{
    const char *foreign = foreign_column(cells, row);
    if (foreign)
        return dc_row_fail(err, r,
                           "the column '%s' would be read as a token; name the column of the "
                           "prompts with 'key', or save the ids alone",
                           foreign);
    if (r->n_headings++ < MAX_HEADINGS_SHOWN)
        dc_row_remark(r, "line %d was skipped as a heading: %.60s", r->at.line, row);
    else
        dc_row_remark(r, "more lines were skipped as headings");
    return DC_OK;
}

/* As pandas heads the columns that have no names. */
static bool counts_from_zero(const dc_node *cells)
{
    for (int i = 0; i < cells->items.n; i++)
        if (strtol(cells->items.at[i]->text, NULL, 10) != i) return false;
    return cells->items.n > 1;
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

bool dc_looks_like_ids(const char *text)
{
    for (const char *at = text + strspn(text, SEPARATORS); *at; at += strspn(at, SEPARATORS)) {
        size_t size = strspn(at, "0123456789.eE+");
        if (*at < '0' || *at > '9' || size != strcspn(at, SEPARATORS)) return false;
        at += size;
    }
    return true;
}

/* NumPy saves 17 as 1.700000000000000000e+01. A spreadsheet's 1.2E+04 has lost digits, and stays
 * as it is, to be refused. */
static dc_node *id_of(dc_row_reader *r, const char *text, size_t size)
{
    char *end = NULL, plain[16];
    size_t mantissa = strspn(text, "0123456789.");
    double value = mantissa < size ? strtod(text, &end) : -1;
    bool is_whole = value >= 0 && value < 1e9 && end == text + size && value == floor(value) &&
                    (text[mantissa] | 32) == 'e';
    size_t n = is_whole ? snprintf(plain, sizeof plain, "%.0f", value) : 0;
    return n && n < mantissa ? dc_node_scalar(&r->ids, plain, n, r->at.file, r->at.line)
                             : dc_node_scalar(&r->ids, text, size, r->at.file, r->at.line);
}

static dc_status split(dc_node *cells, dc_row_reader *r, const char *text, dc_error *err)
{
    for (const char *at = text + strspn(text, SEPARATORS); *at; at += strspn(at, SEPARATORS)) {
        size_t size = strcspn(at, SEPARATORS);
        if (cells->items.n == DC_MAX_VALUES)
            return dc_row_fail(err, r, "more than %d values", DC_MAX_VALUES);
        DC_PUSH(cells->items, id_of(r, at, size));
        at += size;
    }
    return DC_OK;
}

static dc_status check_separators(dc_row_reader *r, const char *text, dc_error *err)
{
    if (strchr(text, ',') && strpbrk(text, ";\t"))
        return dc_row_fail(
            err, r, "commas are mixed with another separator, so they may be part of the numbers");
    if (has_empty_cell(text))
        return dc_row_fail(err, r, "a cell before the row's last id is empty");
    if (strchr(text, '[') && !strchr(strrchr(text, '['), ']'))
        return dc_row_fail(err, r, "this list of ids goes on in the next line; put it in quotes");
    return DC_OK;
}

dc_status dc_split_ids(dc_node **list, dc_row_reader *r, const char *text, dc_error *err)
{
    *list = dc_node_new(r->sink->document, DC_NODE_LIST, r->at.file, r->at.line);
    DC_TRY(check_separators(r, text, err));
    return split(*list, r, text, err);
}

dc_status dc_read_id_row(dc_row_reader *r, const char *row, dc_error *err)
{
    dc_document_release(&r->ids);
    dc_node *cells = dc_node_new(&r->ids, DC_NODE_LIST, r->at.file, r->at.line);
    DC_TRY(split(cells, r, row, err));
    if (cells->items.n == 0) return DC_OK;
    if (r->n_prompts == 0 && is_heading(cells)) return skip_heading(r, cells, row, err);
    DC_TRY(check_separators(r, row, err));
    if (r->n_prompts == 0 && counts_from_zero(cells))
        dc_row_remark(
            r, "line %d counts from 0, and is read as a prompt; if it is a heading, remove it",
            r->at.line);
    r->longest_row = DC_MAX(r->longest_row, cells->items.n);
    dc_node *ids = dc_node_new(r->sink->document, DC_NODE_LIST, r->at.file, r->at.line);
    for (int i = 0; i < cells->items.n; i++)
        DC_PUSH(ids->items, cells->items.at[i]);
    return dc_row_deliver(r, dc_row_prompt(r, "ids", ids), err);
}
