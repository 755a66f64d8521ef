/* text.h: building strings, and making untrusted bytes fit to show. */
#ifndef DC_TEXT_H
#define DC_TEXT_H

#include "base/mem.h"
#include "base/status.h"

#include <stdbool.h>

/* Growable bytes, NUL-terminated once anything was added. Zeroed is empty; free(text.bytes). */
typedef struct {
    char *bytes;
    size_t size, capacity;
} dc_text;

void dc_text_add(dc_text *text, const void *bytes, size_t size);
void dc_text_puts(dc_text *text, const char *string);
void dc_text_printf(dc_text *text, const char *format, ...) DC_PRINTF(2, 3);
void dc_text_add_code_point(dc_text *text, int code_point);
void dc_text_add_replaced(dc_text *out, const char *text, size_t size, const char *from,
                          const char *to);

/* Adds the bytes, with U+FFFD in place of each sequence that is not UTF-8. */
void dc_text_add_lossy(dc_text *text, const char *bytes, size_t size);

/* Adds the bytes on one line, with escapes such as \n and \x1b for all that could steer a
 * terminal or is not UTF-8. */
void dc_text_add_visible(dc_text *text, const char *bytes, size_t size);

void dc_text_add_shell_word(dc_text *line, const char *word); /* after a space, quoted if need be */

/* Hands the string to the caller and leaves `text` empty. */
DC_NONNULL char *dc_text_take(dc_text *text);

DC_NONNULL char *dc_format(const char *format, ...) DC_PRINTF(1, 2); /* the caller frees it */

size_t dc_utf8_valid_prefix(const char *bytes, size_t size);
bool dc_streq(const char *a, const char *b); /* false if either is NULL */
bool dc_starts_with(const char *string, const char *prefix);
bool dc_ends_with(const char *string, const char *suffix);
const char *dc_plural(long long count); /* "s" or "" */

/* `names` ends with NULL in these three. */
int dc_name_index(const char *const *names, const char *name);           /* -1 if absent */
const char *dc_name_nearest(const char *const *names, const char *name); /* by edit distance */
char *dc_name_list(const char *const *names); /* "a, b or c"; the caller frees it */

#endif
