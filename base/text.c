#include "base/text.h"

#include <ctype.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

static void reserve(dc_text *text, size_t extra)
{
    if (text->bytes && text->size + extra < text->capacity) return;
    text->capacity = 2 * text->capacity + extra + 64;
    text->bytes = dc_resize(text->bytes, text->capacity, 1);
}

void dc_text_add(dc_text *text, const void *bytes, size_t size)
{
    reserve(text, size);
    if (size) memcpy(text->bytes + text->size, bytes, size);
    text->size += size;
    text->bytes[text->size] = '\0';
}

void dc_text_puts(dc_text *text, const char *string)
{
    dc_text_add(text, string, strlen(string));
}

DC_PRINTF(2, 0) static void add_formatted(dc_text *text, const char *format, va_list args)
{
    va_list again;
    va_copy(again, args);
    size_t size = (size_t)vsnprintf(NULL, 0, format, args);
    reserve(text, size);
    vsnprintf(text->bytes + text->size, size + 1, format, again);
    text->size += size;
    va_end(again);
}

void dc_text_printf(dc_text *text, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    add_formatted(text, format, args);
    va_end(args);
}

char *dc_format(const char *format, ...)
{
    dc_text text = { 0 };
    va_list args;
    va_start(args, format);
    add_formatted(&text, format, args);
    va_end(args);
    return dc_text_take(&text);
}

char *dc_text_take(dc_text *text)
{
    char *string = text->bytes ? text->bytes : dc_strdup("");
    *text = (dc_text){ 0 };
    return string;
}

void dc_text_add_code_point(dc_text *text, int code_point)
{
    utf8proc_uint8_t encoded[4];
    dc_text_add(text, encoded, (size_t)utf8proc_encode_char(code_point, encoded));
}

void dc_text_add_replaced(dc_text *out, const char *text, size_t size, const char *from,
                          const char *to)
{
    const char *end = text + size;
    for (const char *at; *from && (at = memmem(text, end - text, from, strlen(from)));) {
        dc_text_add(out, text, at - text);
        dc_text_puts(out, to);
        text = at + strlen(from);
    }
    dc_text_add(out, text, end - text);
}

/* The size of the character at `bytes`, or 0 if there is no valid one. */
static size_t decode(int *code_point, const char *bytes, size_t size)
{
    utf8proc_ssize_t n =
        utf8proc_iterate((const utf8proc_uint8_t *)bytes, (utf8proc_ssize_t)size, code_point);
    return n > 0 ? (size_t)n : 0;
}

size_t dc_utf8_valid_prefix(const char *bytes, size_t size)
{
    size_t at = 0;
    for (size_t n = 1; at < size && n; at += n) {
        int code_point;
        n = decode(&code_point, bytes + at, size - at);
    }
    return at;
}

/* How many bytes one U+FFFD stands for: the longest run that could have begun a character. */
static size_t broken_size(const char *bytes, size_t size)
{
    for (size_t n = DC_MIN(size, 3); n > 1; n--) {
        char completed[4] = { '\x80', '\x80', '\x80', '\x80' };
        int code_point;
        memcpy(completed, bytes, n);
        if (decode(&code_point, completed, 4) > n) return n;
    }
    return 1;
}

void dc_text_add_lossy(dc_text *text, const char *bytes, size_t size)
{
    for (size_t at = 0;;) {
        size_t n = dc_utf8_valid_prefix(bytes + at, size - at);
        dc_text_add(text, bytes + at, n);
        at += n;
        if (at == size) return;
        dc_text_add_code_point(text, 0xfffd);
        at += broken_size(bytes + at, size - at);
    }
}

static bool is_invisible(int c)
{
    bool reorders_text = (c >= 0x2028 && c <= 0x202e) || (c >= 0x2066 && c <= 0x2069);
    return c < 0x20 || (c >= 0x7f && c < 0xa0) || reorders_text;
}

void dc_text_add_visible(dc_text *text, const char *bytes, size_t size)
{
    for (size_t at = 0; at < size;) {
        int c;
        size_t n = decode(&c, bytes + at, size - at);
        if (n == 0)
            dc_text_printf(text, "\\x%02x", (unsigned char)bytes[at]);
        else if (c == '\n' || c == '\t' || c == '\r')
            dc_text_puts(text, c == '\n' ? "\\n" : c == '\t' ? "\\t" : "\\r");
        else if (is_invisible(c))
            dc_text_printf(text, c < 0x80 ? "\\x%02x" : "\\u%04x", (unsigned)c);
        else
            dc_text_add(text, bytes + at, n);
        at += n ? n : 1;
    }
}

bool dc_streq(const char *a, const char *b)
{
    return a && b && strcmp(a, b) == 0;
}

bool dc_starts_with(const char *string, const char *prefix)
{
    return strncmp(string, prefix, strlen(prefix)) == 0;
}

bool dc_ends_with(const char *string, const char *suffix)
{
    size_t n = strlen(string), m = strlen(suffix);
    return n >= m && strcmp(string + n - m, suffix) == 0;
}

const char *dc_plural(long long count)
{
    return count == 1 ? "" : "s";
}

int dc_name_index(const char *const *names, const char *name)
{
    for (int i = 0; names[i]; i++)
        if (dc_streq(names[i], name)) return i;
    return -1;
}

/* Levenshtein distance without regard to case, over the first 63 bytes of each word. */
static int edit_distance(const char *a, const char *b)
{
    int row[64] = { 0 };
    int n = (int)strnlen(a, 63), m = (int)strnlen(b, 63);
    for (int j = 0; j <= m; j++)
        row[j] = j;
    for (int i = 1; i <= n; i++) {
        int diagonal = row[0];
        row[0] = i;
        for (int j = 1; j <= m; j++) {
            bool same = tolower((unsigned char)a[i - 1]) == tolower((unsigned char)b[j - 1]);
            int replaced = diagonal + !same, inserted = DC_MIN(row[j], row[j - 1]) + 1;
            diagonal = row[j];
            row[j] = DC_MIN(replaced, inserted);
        }
    }
    return row[m];
}

const char *dc_name_nearest(const char *const *names, const char *name)
{
    const char *best = "";
    int least = INT_MAX;
    for (; *names; names++) {
        /* "batch_size" is nearer to "batch" than its five extra letters suggest. */
        bool nested = strlen(name) > 2 && strlen(*names) > 2 &&
                      (strstr(name, *names) || strstr(*names, name));
        int distance = edit_distance(*names, name) * (nested ? 1 : 4);
        if (distance >= least) continue;
        least = distance;
        best = *names;
    }
    return best;
}

char *dc_name_list(const char *const *names)
{
    dc_text text = { 0 };
    for (int i = 0; names[i]; i++)
        dc_text_printf(&text, "%s%s", i == 0 ? "" : names[i + 1] ? ", " : " or ", names[i]);
    return dc_text_take(&text);
}

void dc_text_add_shell_word(dc_text *line, const char *word)
{
    static const char harmless[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./=:@,+";
    const char *quote = *word && !word[strspn(word, harmless)] ? "" : "'";
    dc_text_printf(line, "%s%s", line->size ? " " : "", quote);
    for (; *word; word++)
        dc_text_printf(line, *word == '\'' ? "'\\'%c" : "%c", *word);
    dc_text_puts(line, quote);
}
