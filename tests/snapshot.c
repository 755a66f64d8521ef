#include "tests/snapshot.h"

#include "tests/sandbox.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <math.h>
#include <unistd.h>

#define ANY "(any)"
#define ABSENT "(absent)"
enum { LONGEST_LIST = 130, LINE_WIDTH = 120 }; /* in characters */

/* Patterns of paths such as ".runs.observed.pid", which have no indices. */
static const char *const varying[] = { ".command",
                                       ".started",
                                       "*seconds",
                                       "*.pid",
                                       "*.cost.ratio",
                                       ".diagnosis.budget",
                                       "*.kernels",
                                       "*.observed.threads",
                                       ".runs.settings.engine",
                                       ".environment.device",
                                       ".environment.detcheck",
                                       ".environment.compiler",
                                       ".environment.system",
                                       ".environment.unicode",
                                       ".environment.backend_reason",
                                       NULL };
static const char *const optional[] = { ".environment.commit", NULL };
static const char *const growing[] = { ".model.taps", ".runs.observed.taps",
                                       "*audit.elements.other.*", NULL };
static const char *const from_libm[] = { "*.violation.exact", "*.violation.bound", NULL };

static bool is_among(const char *const *patterns, const char *path)
{
    for (; *patterns; patterns++)
        if (fnmatch(*patterns, path, 0) == 0) return true;
    return false;
}

static bool is_word(const json_t *value, const char *word)
{
    return json_is_string(value) && strcmp(json_string_value(value), word) == 0;
}

/* On one line, and each real in the fewest digits that read back as the same. */
static const char *in_a_line(const json_t *value)
{
    if (json_is_real(value)) {
        for (int digits = 1;; digits++) {
            const char *text =
                kept(json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(digits)));
            if (digits == 17 || strtod(text, NULL) == json_real_value(value)) return text;
        }
    }
    if (!json_is_array(value) && !json_is_object(value))
        return kept(json_dumps(value, JSON_ENCODE_ANY));
    const char *line = "", *key;
    json_t *member;
    for (size_t i = 0; i < json_array_size(value); i++)
        line = FORMAT("%s%s%s", line, i ? "," : "", in_a_line(json_array_get(value, i)));
    json_object_foreach ((json_t *)value, key, member)
        line = FORMAT("%s%s\"%s\": %s", line, *line ? ", " : "", key, in_a_line(member));
    return FORMAT(json_is_array(value) ? "[%s]" : "{%s}", line);
}

static bool holds_object(const json_t *list)
{
    for (size_t i = 0; i < json_array_size(list); i++)
        if (json_is_object(json_array_get(list, i))) return true;
    return false;
}

static bool holds_list_of_objects(const json_t *list)
{
    for (size_t i = 0; i < json_array_size(list); i++)
        if (holds_object(json_array_get(list, i))) return true;
    return false;
}

static const char *without(const char *text, const char *part)
{
    for (const char *at; (at = strstr(text, part));)
        text = FORMAT("%.*s%s", (int)(at - text), text, at + strlen(part));
    return text;
}

/* A copy whose paths are relative to the sandbox or the project. */
static json_t *portable(const json_t *value)
{
    if (json_is_array(value)) {
        json_t *list = json_array();
        for (size_t i = 0; i < json_array_size(value); i++)
            json_array_append_new(list, portable(json_array_get(value, i)));
        return list;
    }
    const char *text = json_string_value(value);
    if (!text || !strchr(text, '/')) return json_deep_copy(value);
    return json_string(
        without(without(text, FORMAT("%s/", kept(getcwd(NULL, 0)))), in_project("")));
}

static json_t *digested_if_long(const json_t *value, const char *path)
{
    const json_t *copy = kept_json(portable(value));
    if (!json_is_array(copy) || is_among(growing, path) || is_among(from_libm, path))
        return json_deep_copy(copy);
    const char *text = kept(json_dumps(copy, JSON_COMPACT | JSON_REAL_PRECISION(9)));
    const bool is_prose = strcmp(path, ".notes") == 0 || strcmp(path, ".errors") == 0 ||
                          strcmp(path, ".findings.hints") == 0;
    if (strlen(text) <= LONGEST_LIST || is_prose) return json_deep_copy(copy);
    uint64_t hash = 0xcbf29ce484222325; /* FNV-1a */
    for (; *text; text++)
        hash = (hash ^ (unsigned char)*text) * 0x100000001b3;
    return json_sprintf("(%zu: %012" PRIx64 ")", json_array_size(copy), hash >> 16);
}

static json_t *column_of_values(const json_t *column, const char *path)
{
    json_t *first = json_array_get(column, 0);
    for (size_t i = 1; i < json_array_size(column); i++)
        if (!json_equal(first, json_array_get(column, i))) return digested_if_long(column, path);
    /* A shared list keeps the column's brackets, or it would read as a column itself. */
    return digested_if_long(json_is_array(first) ? kept_json(json_pack("[O]", first)) : first,
                            path);
}

static json_t *shrink_column(const json_t *column, const char *path);

static void add_columns(json_t *table, const json_t *items, const char *path)
{
    for (size_t i = 0; i < json_array_size(items); i++) {
        const char *key;
        json_t *member;
        json_object_foreach (json_array_get(items, i), key, member) {
            if (json_object_get(table, key)) continue;
            json_t *column = kept_json(json_array());
            for (size_t j = 0; j < json_array_size(items); j++) {
                json_t *cell = json_object_get(json_array_get(items, j), key);
                json_array_append_new(column, cell ? json_incref(cell) : json_string(ABSENT));
            }
            json_object_set_new(table, key, shrink_column(column, FORMAT("%s.%s", path, key)));
        }
    }
}

/* `column` has one field's value in each item of a list. */
static json_t *shrink_column(const json_t *column, const char *path)
{
    if (is_among(varying, path)) return json_string(ANY);
    if (!holds_object(column) && !holds_list_of_objects(column))
        return column_of_values(column, path);
    json_t *table = json_object();
    if (holds_list_of_objects(column)) {
        json_t *items = kept_json(json_array()), *lengths = kept_json(json_array());
        for (size_t i = 0; i < json_array_size(column); i++) {
            json_t *list = json_array_get(column, i);
            json_array_extend(items, list);
            json_array_append_new(lengths, json_integer((json_int_t)json_array_size(list)));
        }
        json_object_set_new(table, "#", column_of_values(lengths, path));
        column = items;
    }
    add_columns(table, column, path);
    return table;
}

static json_t *shrink(const json_t *value, const char *path)
{
    if (is_among(varying, path) && !json_is_null(value)) return json_string(ANY);
    if (json_is_array(value) && strcmp(path, ".findings") == 0) {
        json_t *list = json_array();
        for (size_t i = 0; i < json_array_size(value); i++)
            json_array_append_new(list, shrink(json_array_get(value, i), path));
        return list;
    }
    if (holds_object(value)) return shrink_column(kept_json(json_pack("[O]", value)), path);
    if (!json_is_object(value)) return digested_if_long(value, path);
    json_t *object = json_object(), *member;
    const char *key;
    json_object_foreach ((json_t *)value, key, member) {
        const char *below = FORMAT("%s.%s", path, key);
        if (!is_among(optional, below)) json_object_set_new(object, key, shrink(member, below));
    }
    return object;
}

json_t *snapshot_of(const json_t *result)
{
    return kept_json(shrink(result, ""));
}

/* What does not fit a line gets lines of its own, and the short members between share theirs. */
static const char *laid_out(const json_t *value, int indent)
{
    const char *whole = in_a_line(value), *text = "", *key;
    if (holds_object(value)) {
        for (size_t i = 0; i < json_array_size(value); i++)
            text =
                FORMAT("%s%s%s", text, i ? ", " : "", laid_out(json_array_get(value, i), indent));
        return FORMAT("[%s]", text);
    }
    if (!json_is_object(value) || (int)strlen(whole) + indent + 16 <= LINE_WIDTH) return whole;
    int used = LINE_WIDTH;
    json_t *member;
    json_object_foreach ((json_t *)value, key, member) {
        const char *piece = FORMAT("\"%s\": %s", key, laid_out(member, indent + 1));
        int size = strchr(piece, '\n') ? LINE_WIDTH : (int)strlen(piece) + 2;
        bool fits = used + size <= LINE_WIDTH;
        text = FORMAT("%s%s%s%*s%s", text, *text ? "," : "", fits ? "" : "\n",
                      fits ? 1 : indent + 1, "", piece);
        used = (fits ? used : indent) + size;
    }
    return FORMAT("{%s\n%*s}", text, indent, "");
}

const char *snapshot_text(const json_t *snapshot)
{
    return FORMAT("%s\n", laid_out(snapshot, 0));
}

static bool value_fits(const json_t *expected, const json_t *actual, const char *path)
{
    if (is_word(expected, ABSENT) || is_word(expected, ANY)) return true;
    if (json_is_array(expected) && json_is_array(actual) &&
        json_array_size(expected) != json_array_size(actual))
        return false;
    /* Where items may gain a field or grow, a column may have become one value, or the reverse. */
    bool may_change = is_among(growing, path) || strstr(in_a_line(expected), ABSENT);
    if ((json_is_array(expected) && json_is_array(actual)) ||
        (may_change && (json_is_array(expected) || json_is_array(actual)))) {
        for (size_t i = 0; i < DC_MAX(json_array_size(expected), json_array_size(actual)); i++)
            if (!value_fits(json_is_array(expected) ? json_array_get(expected, i) : expected,
                            json_is_array(actual) ? json_array_get(actual, i) : actual, path))
                return false;
        return true;
    }
    if (json_is_number(expected) && json_is_number(actual)) {
        double want = json_number_value(expected), got = json_number_value(actual);
        if (is_among(growing, path)) return got >= want;
        if (is_among(from_libm, path)) return fabs(got - want) <= 1e-9 * fabs(want);
    }
    return json_equal(expected, actual);
}

/* `place` is `path` with the index of a finding. */
static const char *differences(const json_t *expected, const json_t *actual, const char *path,
                               const char *place)
{
    const char *lines = "", *key;
    if (!actual) return FORMAT("  %s is missing\n", place + 1);
    if (json_is_object(expected) && json_is_object(actual)) {
        json_t *member;
        json_object_foreach ((json_t *)expected, key, member)
            lines = FORMAT("%s%s", lines,
                           differences(member, json_object_get(actual, key),
                                       FORMAT("%s.%s", path, key), FORMAT("%s.%s", place, key)));
        return lines;
    }
    if (holds_object(expected) || holds_object(actual)) {
        size_t n_expected = json_array_size(expected), n_actual = json_array_size(actual);
        if (n_expected != n_actual)
            lines = FORMAT("  %s has %zu items, not %zu\n", place + 1, n_actual, n_expected);
        for (size_t i = 0; i < DC_MIN(n_expected, n_actual); i++)
            lines = FORMAT("%s%s", lines,
                           differences(json_array_get(expected, i), json_array_get(actual, i), path,
                                       FORMAT("%s[%zu]", place, i)));
        return lines;
    }
    if (value_fits(expected, actual, path)) return "";
    return FORMAT("  %s is %.200s, not %.200s\n", place + 1, in_a_line(actual),
                  in_a_line(expected));
}

const char *snapshot_differences(const json_t *expected, const json_t *actual)
{
    return differences(expected, actual, "", "");
}
