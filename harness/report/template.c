#include "harness/report/template.h"

#include "harness/report/words.h"

#include <assert.h>
#include <string.h>

typedef struct scope {
    const json_t *value;
    const struct scope *outer;
} scope;

static const json_t *look_up(const scope *in, const char *path)
{
    if (dc_streq(path, ".")) return in->value;
    for (; in; in = in->outer)
        if (dc_json_at(in->value, path)) return dc_json_at(in->value, path);
    return NULL;
}

static void add_escaped(dc_text *out, const json_t *value)
{
    char *text = value ? dc_words_value(value) : dc_strdup("");
    for (const char *c = text; *c; c++) {
        if (strchr("<>&\"'", *c))
            dc_text_printf(out, "&#%d;", *c);
        else
            dc_text_add(out, c, 1);
    }
    free(text);
}

static void fill(dc_text *out, const char *at, const char *end, const scope *in)
{
    for (const char *open; (open = memmem(at, end - at, "{{", 2));) {
        dc_text_add(out, at, open - at);
        bool is_section = open[2] == '#';
        const char *name = open + 2 + is_section;
        char *path = dc_strndup(name, strcspn(name, "}")), *closing = dc_format("{{/%s}}", path);
        const json_t *value = look_up(in, path);
        at = name + strlen(path) + 2;
        if (is_section) {
            const char *stop = strstr(at, closing);
            assert(stop && stop < end);
            size_t n =
                json_is_array(value) ? json_array_size(value) : value && !json_is_false(value);
            for (size_t i = 0; i < n; i++)
                fill(out, at, stop,
                     &(scope){ json_is_array(value) ? json_array_get(value, i) : value, in });
            at = stop + strlen(closing);
        } else {
            add_escaped(out, value);
        }
        free(closing);
        free(path);
    }
    dc_text_add(out, at, end - at);
}

void dc_template_fill(dc_text *out, const char *source, const json_t *data)
{
    fill(out, source, source + strlen(source), &(scope){ data, NULL });
}
