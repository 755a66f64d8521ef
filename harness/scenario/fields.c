#include "harness/scenario/fields.h"

#include <string.h>
#include <strings.h>

json_t *dc_field(const json_t *row, const char *name)
{
    json_t *value = json_object_get(row, name);
    if (value) return json_is_null(value) ? NULL : value;
    const char *key;
    json_object_foreach ((json_t *)row, key, value)
        if (!strcasecmp(key, name) && !json_is_null(value)) return value;
    const char *dot = strchr(name, '.');
    if (!dot) return NULL;
    char *first = dc_strndup(name, dot - name);
    value = dc_field(dc_field(row, first), dot + 1);
    free(first);
    return value;
}

json_t *dc_field_among(const char **name, const json_t *row, const char *const *names)
{
    for (; *names; names++) {
        json_t *value = dc_field(row, *names);
        if (value && name) *name = *names;
        if (value) return value;
    }
    return NULL;
}

bool dc_is_among(const char *const *names, const char *name)
{
    for (; *names; names++)
        if (!strcasecmp(*names, name)) return true;
    return false;
}

char *dc_field_names(const json_t *row)
{
    enum { MAX_BYTES = 300 };
    dc_text names = { 0 };
    const char *key;
    const json_t *value;
    json_object_foreach ((json_t *)row, key, value) {
        bool is_full = names.size > MAX_BYTES;
        dc_text_printf(&names, "%s%.60s%s", names.size ? ", " : "", is_full ? "..." : key,
                       json_is_null(value) && !is_full ? " (empty)" : "");
        if (is_full) break;
    }
    if (!names.size) dc_text_puts(&names, "no fields");
    return dc_text_take(&names);
}
