#include "base/json.h"

#include "base/digest.h"
#include "base/file.h"
#include "base/python_json.h"
#include "base/text_file.h"

#include <assert.h>
#include <limits.h>
#include <math.h>
#include <string.h>

enum { MAX_FILE_SIZE = 1 << 30 };

dc_status dc_json_load(json_t **out, const char *path, size_t flags, dc_error *err)
{
    dc_text text = { 0 };
    json_error_t cause;
    *out = NULL;
    dc_status st = dc_text_file_read(&text, path, MAX_FILE_SIZE, err);
    if (st != DC_OK) goto done;
    if (flags & DC_JSON_OF_PYTHON) dc_python_json_mend(&text, DC_NOT_FINITE_AS_STRING);
    *out = json_loadb(text.bytes, text.size, (flags & ~DC_JSON_OF_PYTHON) | JSON_ALLOW_NUL, &cause);
    if (!*out) {
        st = dc_fail(err, "%s:%d: not valid JSON: %s", path, cause.line, cause.text);
    } else if (!json_is_object(*out)) {
        st = dc_fail(err, "%s:1: expected a JSON object", path);
        json_decref(*out);
        *out = NULL;
    }
done:
    free(text.bytes);
    return st;
}

/* The fewest digits that read back as `value`, in single or double precision. */
static void shortest_decimal(char out[32], double value, bool single)
{
    for (int digits = 6; digits <= 17; digits++) {
        snprintf(out, 32, "%.*g", digits, value);
        double back = strtod(out, NULL);
        if (single ? (float)back == (float)value : back == value) return;
    }
}

static void add_scalar(dc_text *text, const json_t *value)
{
    if (json_is_real(value)) {
        char digits[32];
        shortest_decimal(digits, json_real_value(value), false);
        dc_text_printf(text, "%s%s", digits, strpbrk(digits, ".e") ? "" : ".0");
        return;
    }
    char *dumped = json_dumps(value, JSON_ENCODE_ANY);
    dc_text_puts(text, dumped ? dumped : "null");
    free(dumped);
}

static void start_member(dc_text *text, bool first, bool on_one_line, int depth)
{
    if (!first) dc_text_puts(text, on_one_line ? ", " : ",");
    if (!on_one_line) dc_text_printf(text, "\n%*s", 2 * depth, "");
}

static void add_value(dc_text *text, const json_t *value, int depth)
{
    json_t *member;
    if (json_array_size(value)) {
        const json_t *first = json_array_get(value, 0);
        bool on_one_line = !json_is_object(first) && !json_is_array(first);
        size_t i;
        dc_text_puts(text, "[");
        json_array_foreach (value, i, member) {
            start_member(text, i == 0, on_one_line, depth + 1);
            add_value(text, member, depth + 1);
        }
        start_member(text, true, on_one_line, depth);
        dc_text_puts(text, "]");
    } else if (json_object_size(value)) {
        const char *key;
        int n = 0;
        dc_text_puts(text, "{");
        json_object_foreach ((json_t *)value, key, member) {
            json_t *name = json_string(key);
            start_member(text, n++ == 0, false, depth + 1);
            add_scalar(text, name);
            dc_text_puts(text, ": ");
            add_value(text, member, depth + 1);
            json_decref(name);
        }
        start_member(text, true, false, depth);
        dc_text_puts(text, "}");
    } else {
        add_scalar(text, value);
    }
}

char *dc_json_format(const json_t *value)
{
    dc_text text = { 0 };
    add_value(&text, value, 0);
    dc_text_puts(&text, "\n");
    return dc_text_take(&text);
}

dc_status dc_json_save(const char *path, const json_t *value, dc_error *err)
{
    char *text = dc_json_format(value);
    dc_status st = dc_file_write(path, text, strlen(text), err);
    free(text);
    return st;
}

json_t *dc_json_read_fd(int fd)
{
    dc_mapping file;
    if (dc_file_map_fd(&file, fd, "", &(dc_error){ "" }) != DC_OK || !file.bytes) return NULL;
    json_t *json = json_loadb((const char *)file.bytes, file.size, JSON_ALLOW_NUL, NULL);
    dc_file_unmap(&file);
    return json;
}

bool dc_json_write_fd(int fd, const json_t *json)
{
    char *text = json_dumps(json, JSON_COMPACT);
    bool is_written = text && dc_fd_write(fd, text, strlen(text));
    free(text);
    return is_written;
}

json_t *dc_json_at(const json_t *value, const char *path)
{
    for (;;) {
        char key[128];
        size_t n = strcspn(path, ".");
        snprintf(key, sizeof key, "%.*s", (int)n, path);
        json_t *member = json_object_get(value, key);
        if (!member || json_is_null(member)) return NULL;
        if (!path[n]) return member;
        value = member;
        path += n + 1;
    }
}

const char *dc_json_string(const json_t *value, const char *path)
{
    const char *string = json_string_value(dc_json_at(value, path));
    return string ? string : "";
}

long long dc_json_long(const json_t *value, const char *path)
{
    return json_integer_value(dc_json_at(value, path));
}

int dc_json_int(const json_t *value, const char *path)
{
    long long number = dc_json_long(value, path);
    return (int)DC_MIN(DC_MAX(number, -INT_MAX), INT_MAX);
}

double dc_json_number(const json_t *value, const char *path)
{
    return json_number_value(dc_json_at(value, path));
}

bool dc_json_bool(const json_t *value, const char *path)
{
    const json_t *member = dc_json_at(value, path);
    return json_is_true(member);
}

void dc_json_extend(json_t *object, json_t *more)
{
    assert(json_is_object(more)); /* json_pack gives NULL for a format that does not fit */
    json_object_update(object, more);
    json_decref(more);
}

json_t *dc_json_from_ints(const int *values, int n)
{
    json_t *array = json_array();
    for (int i = 0; i < n; i++)
        json_array_append_new(array, json_integer(values[i]));
    return array;
}

dc_ints dc_json_to_ints(const json_t *array)
{
    dc_ints ints = { 0 };
    for (size_t i = 0; i < json_array_size(array); i++)
        DC_PUSH(ints, (int)json_integer_value(json_array_get(array, i)));
    return ints;
}

json_t *dc_json_from_float(float value)
{
    if (isnan(value)) return json_string("nan");
    if (isinf(value)) return json_string(value > 0 ? "inf" : "-inf");
    char digits[32];
    shortest_decimal(digits, value, true);
    return json_real(strtod(digits, NULL));
}

double dc_json_to_double(const json_t *value)
{
    if (json_is_string(value)) return strtod(json_string_value(value), NULL);
    return json_is_number(value) ? json_number_value(value) : NAN;
}

float dc_json_to_float(const json_t *value)
{
    return (float)dc_json_to_double(value);
}

json_t *dc_json_from_bytes(const char *bytes, size_t size)
{
    dc_text text = { 0 };
    dc_text_add_lossy(&text, bytes, size);
    json_t *string = json_stringn(text.bytes, text.size);
    free(text.bytes);
    return string;
}

json_t *dc_json_from_string(const char *string)
{
    return string ? dc_json_from_bytes(string, strlen(string)) : json_null();
}

json_t *dc_json_rounded(double value, int digits)
{
    char text[32];
    snprintf(text, sizeof text, "%.*g", digits, value);
    return dc_json_from_float(strtof(text, NULL));
}

json_t *dc_json_digest(const json_t *value)
{
    char *text = json_dumps(value, JSON_COMPACT | JSON_SORT_KEYS);
    dc_hash hash = dc_sha256(text, text ? strlen(text) : 0);
    free(text);
    return json_stringn(hash.hex, 16);
}

void dc_json_add_line(json_t *list, const char *format, ...)
{
    char line[2048];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    for (size_t i = 0; i < json_array_size(list); i++)
        if (dc_streq(json_string_value(json_array_get(list, i)), line)) return;
    json_array_append_new(list, dc_json_from_string(line));
}
