#include "harness/report/template.h"

#include "harness/report/words.h"

#include <assert.h>
#include <string.h>

typedef struct {
    dc_text *out;
    dc_escape *escape;
    size_t max_value;
} writer;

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

static void add_value(const writer *w, const json_t *value, bool is_block)
{
    if (!value) return;
    char *dumped = json_is_string(value) ? NULL : dc_words_value(value);
    const char *bytes = dumped ? dumped : json_string_value(value);
    size_t size = dumped ? strlen(dumped) : json_string_length(value),
           kept = dc_utf8_valid_prefix(bytes, DC_MIN(size, w->max_value));
    w->escape(w->out, bytes, kept, is_block);
    if (kept < size) dc_text_printf(w->out, "… (%zu more bytes are cut)", size - kept);
    free(dumped);
}

static size_t count_of(const json_t *value)
{
    if (json_is_array(value)) return json_array_size(value);
    if (json_is_string(value)) return json_string_length(value) > 0;
    return value && !json_is_false(value);
}

static void fill(const writer *w, const char *at, const char *end, const scope *in);

/* Returns where the template goes on. */
static const char *fill_section(const writer *w, const char *body, const char *path,
                                bool is_inverted, const scope *in)
{
    char *closing = dc_format("{{/%s}}", path);
    const char *end = strstr(body, closing);
    assert(end);
    const json_t *value = look_up(in, path);
    size_t n = count_of(value);
    if (is_inverted && n == 0) fill(w, body, end, in);
    for (size_t i = 0; !is_inverted && i < n; i++)
        fill(w, body, end, &(scope){ json_is_array(value) ? json_array_get(value, i) : value, in });
    end += strlen(closing);
    free(closing);
    return end;
}

static void fill_all(const writer *w, const char *source, const scope *in)
{
    fill(w, source, source + strlen(source), in);
}

static void fill(const writer *w, const char *at, const char *end, const scope *in)
{
    for (const char *open; (open = memmem(at, end - at, "{{", 2));) {
        dc_text_add(w->out, at, open - at);
        char sign = open[2];
        const char *name = open + 2 + (strchr("#^>|", sign) != NULL);
        char *path = dc_strndup(name, strcspn(name, "}"));
        at = name + strlen(path) + 2;
        if (sign == '#' || sign == '^')
            at = fill_section(w, at, path, sign == '^', in);
        else if (sign == '>')
            fill_all(w, dc_asset(path), in);
        else if (dc_streq(path, "policy"))
            dc_asset_add_policy(w->out);
        else
            add_value(w, look_up(in, path), sign == '|');
        free(path);
    }
    assert(at <= end);
    dc_text_add(w->out, at, end - at);
}

void dc_template_fill(dc_text *out, const char *source, const json_t *data, dc_escape *escape,
                      size_t max_value)
{
    fill_all(&(writer){ out, escape, max_value }, source, &(scope){ data, NULL });
}
