/* json.h: what we add to jansson: errors with a line, terse reading, and diffable output. */
#ifndef DC_JSON_H
#define DC_JSON_H

#include "base/text.h"

#include <jansson.h>

enum { DC_JSON_OF_PYTHON = 1 << 20 }; /* see base/python_json.h */

/* Reads a file whose top level is an object. `flags` are jansson's, and the one above. */
dc_status dc_json_load(json_t **out, const char *path, size_t flags, dc_error *err);

json_t *dc_json_read_fd(int fd); /* a whole file, from its start; NULL if it holds no JSON */
bool dc_json_write_fd(int fd, const json_t *json); /* false with errno */

/* One member a line, but an array of scalars on one line. The caller frees the string. */
DC_NONNULL char *dc_json_format(const json_t *value);
dc_status dc_json_save(const char *path, const json_t *value, dc_error *err); /* atomically */

/* The value at a dotted path of keys; NULL where it is absent or null. `value` may be NULL. */
json_t *dc_json_at(const json_t *value, const char *path);

/* These give "", 0 or false where the value is absent or of another type. */
DC_NONNULL const char *dc_json_string(const json_t *value, const char *path);
long long dc_json_long(const json_t *value, const char *path);
int dc_json_int(const json_t *value, const char *path); /* the nearest that fits */
double dc_json_number(const json_t *value, const char *path);
bool dc_json_bool(const json_t *value, const char *path);

/* Moves the members of `more` into `object`, and releases `more`. */
void dc_json_extend(json_t *object, json_t *more);

void dc_json_add_line(json_t *list, const char *format, ...)
    DC_PRINTF(2, 3);                         /* unless it is there */
json_t *dc_json_digest(const json_t *value); /* 16 hex digits, whatever the order of its keys */

json_t *dc_json_from_ints(const int *values, int n);
dc_ints dc_json_to_ints(const json_t *array);

/* The shortest decimal that reads back as the same float, or "nan", "inf" or "-inf". */
json_t *dc_json_from_float(float value);
json_t *dc_json_rounded(double value, int digits); /* the same, to so many significant digits */
float dc_json_to_float(const json_t *value);
double dc_json_to_double(const json_t *value); /* both give a NaN for what is absent */

json_t *dc_json_from_bytes(const char *bytes, size_t size); /* U+FFFD for what is not UTF-8 */
json_t *dc_json_from_string(const char *string);            /* the same; null for NULL */

#endif
