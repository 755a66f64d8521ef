/* Rows of token ids. Spreadsheets and Python put all sorts of things around and between them. */
#include "harness/scenario/prompt_file/internal.h"

#include <string.h>
#include <strings.h>

enum { MAX_HEADINGS_SHOWN = 10 };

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

static bool is_among(const char *const *names, const dc_node *cell)
{
    for (; *names; names++)
        if (!strcasecmp(*names, cell->text)) return true;
    return false;
}

/* The name of a column that the heading shows to hold no tokens, or NULL. pandas gives its index
 * none. */
static const char *foreign_column(const dc_node *cells, const char *row)
{
    static const char *const numberings[] = { "id", "index",     "idx",        "row",
                                              "no", "prompt_id", "request_id", NULL };
    static const char *const lists[] = { "ids",       "input_ids", "prompt_ids",
                                         "token_ids", "tokens",    NULL };
    const char *separator = strpbrk(row, ",;\t|");
    if (separator == row) return "";
    if (cells->items.n < 2 || !separator || separator > row + cells->items.at[0]->size + 2)
        return NULL;
    const dc_node *first = cells->items.at[0], *second = cells->items.at[1];
    if (!strcasecmp(first->text, second->text)) return NULL;
    if (is_among(numberings, first) || is_among(lists, second)) return first->text;
    return is_among(lists, first) ? second->text : NULL;
}

static dc_status skip_heading(dc_row_reader *r, const dc_node *cells, const char *row,
                              dc_error *err)
{
    const char *foreign = foreign_column(cells, row);
    if (foreign)
        return dc_node_fail(
            err, cells,
            "the column '%s' would be read as a token; save the ids alone, or remove the heading",
            foreign);
    if (json_array_size(r->remarks) < MAX_HEADINGS_SHOWN)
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

static dc_status read_cells(dc_row_reader *r, const dc_node *cells, const char *row, dc_error *err)
{
    if (cells->items.n == 0) return DC_OK;
    if (r->n_prompts == 0 && is_heading(cells)) return skip_heading(r, cells, row, err);
    if (strchr(row, ',') && strpbrk(row, ";\t"))
        return dc_node_fail(
            err, cells,
            "commas are mixed with another separator, so they may be part of the numbers");
    if (has_empty_cell(row))
        return dc_node_fail(err, cells, "a cell before the row's last id is empty");
    if (r->n_prompts == 0 && counts_from_zero(cells))
        dc_row_remark(
            r, "line %d counts from 0, and is read as a prompt; if it is a heading, remove it",
            r->at.line);
    dc_node *ids = dc_node_new(r->sink->document, DC_NODE_LIST, r->at.file, r->at.line);
    for (int i = 0; i < cells->items.n; i++)
        DC_PUSH(ids->items, cells->items.at[i]);
    return dc_row_deliver(r, dc_row_prompt(r, "ids", ids), err);
}

dc_status dc_read_id_row(dc_row_reader *r, char *row, dc_error *err)
{
    static const char separators[] = ",;|\t\r \"'[]";
    dc_node *cells = dc_node_new(&r->ids, DC_NODE_LIST, r->at.file, r->at.line);
    for (const char *at = row + strspn(row, separators); *at; at += strspn(at, separators)) {
        size_t size = strcspn(at, separators);
        if (cells->items.n == DC_MAX_VALUES)
            return dc_node_fail(err, cells, "more than %d values", DC_MAX_VALUES);
        DC_PUSH(cells->items, dc_node_scalar(&r->ids, at, size, r->at.file, r->at.line));
        at += size;
    }
    return read_cells(r, cells, row, err);
}
