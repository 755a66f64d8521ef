#include "harness/report/view.h"

#include "harness/report/record.h"

#include <string.h>

enum { MAX_LINES = 60, N_TINTS = 8 };

json_t *dc_view_text(char *text)
{
    json_t *json = dc_json_from_string(text);
    free(text);
    return json;
}

json_t *dc_view_lines(dc_lines lines)
{
    json_t *view = json_array();
    for (int i = 0; i < DC_MIN(lines.n, MAX_LINES); i++)
        json_array_append_new(
            view, json_pack("{ss ss}", "label", lines.at[i].label, "text", lines.at[i].text));
    if (lines.n > MAX_LINES)
        json_array_append_new(
            view, json_pack("{ss so}", "label", "", "text",
                            json_sprintf("… and %d more in result.json", lines.n - MAX_LINES)));
    dc_lines_release(&lines);
    return view;
}

json_t *dc_view_cut(size_t n, size_t n_shown)
{
    return n > n_shown ? json_integer((json_int_t)(n - n_shown)) : NULL;
}

json_t *dc_view_tail(const json_t *string, size_t max_size)
{
    if (!json_is_string(string)) return NULL;
    const char *bytes = json_string_value(string);
    size_t size = json_string_length(string), start = size - DC_MIN(size, max_size);
    while ((bytes[start] & 0xc0) == 0x80)
        start++;
    return json_pack("{so* ss%}", "cut", dc_view_cut(start, 0), "text", bytes + start,
                     size - start);
}

json_t *dc_view_pieces(char *text)
{
    json_t *pieces = json_array();
    for (size_t at = 0, size; text[at]; at += size) {
        size = dc_utf8_valid_prefix(text + at, strnlen(text + at, DC_VIEW_PIECE));
        json_array_append_new(pieces, json_stringn(text + at, size));
    }
    free(text);
    return pieces;
}

static void flatten(json_t *flat, const char *prefix, const json_t *object)
{
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)object, key, value) {
        char *name = dc_format("%s%s%s", prefix, key, json_is_object(value) ? "." : "");
        if (json_is_object(value))
            flatten(flat, name, value);
        else if (!json_is_null(value))
            json_object_set(flat, name, value);
        free(name);
    }
}

json_t *dc_view_flat(const json_t *object)
{
    json_t *flat = json_object();
    flatten(flat, "", object);
    return flat;
}

/* A to Z, then AA, as a spreadsheet names its columns. */
static json_t *letters_for(size_t n)
{
    char letters[16] = "", *first = letters + sizeof letters - 1;
    for (size_t rest = n + 1; rest; rest = (rest - 1) / 26)
        *--first = (char)('A' + (rest - 1) % 26);
    return json_string(first);
}

json_t *dc_view_chip(json_t *chips, const char *column, const char *hash)
{
    if (!*hash || *hash == '-') return NULL;
    if (!json_object_size(chips)) dc_json_extend(chips, json_pack("{s{} s{}}", "known", "counts"));
    json_t *known = dc_json_at(chips, "known"), *counts = dc_json_at(chips, "counts");
    char *shown = dc_format("%.8s", hash);
    if (!json_object_get(known, shown)) {
        json_int_t n = json_integer_value(json_object_get(counts, column));
        json_object_set_new(counts, column, json_integer(n + 1));
        json_object_set_new_nocheck(known, shown,
                                    json_pack("{so so sI}", "hash", dc_json_from_string(shown),
                                              "letter", letters_for(json_object_size(known)),
                                              "tint", n ? 1 + (n - 1) % (N_TINTS - 1) : 0));
    }
    json_t *chip = json_copy(json_object_get(known, shown));
    free(shown);
    return chip;
}

json_t *dc_view_overview(const json_t *result)
{
    return json_pack(
        "{sO so so ss so so}", "result", result, "headline",
        dc_view_text(dc_words_headline(result)), "subject", dc_view_text(dc_words_subject(result)),
        "grade", dc_words_grade(dc_record_status(result)), "errors",
        dc_view_lines(dc_words_errors(result)), "digest", dc_view_lines(dc_words_digest(result)));
}
