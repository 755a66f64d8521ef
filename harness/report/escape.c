#include "harness/report/escape.h"

#include <ctype.h>
#include <string.h>

static char *visible(const char *bytes, size_t size)
{
    dc_text text = { 0 };
    dc_text_add_visible(&text, bytes, size);
    return dc_text_take(&text);
}

static void add_markup_line(dc_text *out, const char *bytes, size_t size)
{
    char *text = visible(bytes, size);
    for (const char *c = text; *c; c++) {
        if (strchr("<>&\"'", *c)) {
            dc_text_printf(out, "&#%d;", *c);
        } else if (dc_starts_with(c, "\xef\xbf\xbe") || dc_starts_with(c, "\xef\xbf\xbf")) {
            c += 2; /* good UTF-8, but XML has no such characters */
            dc_text_puts(out, *c == '\xbe' ? "\\ufffe" : "\\uffff");
        } else {
            dc_text_add(out, c, 1);
        }
    }
    free(text);
}

void dc_escape_markup(dc_text *out, const char *bytes, size_t size, bool is_block)
{
    const char *end = bytes + size;
    for (const char *stop; is_block && (stop = memchr(bytes, '\n', end - bytes));
         bytes = stop + 1) {
        add_markup_line(out, bytes, stop - bytes);
        dc_text_puts(out, "\n");
    }
    add_markup_line(out, bytes, end - bytes);
}

/* Spares what is harmless where it stands, so that the source stays readable. */
static bool is_markdown_syntax(const char *text, const char *c)
{
    bool follows_word = c > text && isalnum((unsigned char)c[-1]);
    switch (*c) {
    case '_': return !follows_word || !isalnum((unsigned char)c[1]);
    case ':': return c[1] && c[1] != ' ';                            /* a URL, or an emoji */
    case '.': return c - text >= 3 && !strncasecmp(c - 3, "www", 3); /* a URL too */
    default: return strchr("\\`*[]<>&|~#@$", *c);
    }
}

void dc_escape_markdown(dc_text *out, const char *bytes, size_t size, bool is_block)
{
    char *text = visible(bytes, size);
    for (const char *c = text; *c; c++) {
        if (!is_block && is_markdown_syntax(text, c)) dc_text_puts(out, "\\");
        dc_text_add(out, c, 1);
    }
    free(text);
}

char *dc_escape_url(const char *name)
{
    dc_text url = { 0 };
    for (const unsigned char *c = (const unsigned char *)name; *c; c++)
        dc_text_printf(&url, isalnum(*c) || strchr("-._", *c) ? "%c" : "%%%02X", *c);
    return dc_text_take(&url);
}
