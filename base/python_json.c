#include "base/python_json.h"

#include <errno.h>
#include <string.h>

/* A string that is not closed ends with its line, so one bad line does not hide the next. */
static const char *end_of_string(const char *at)
{
    for (at++; *(at += strcspn(at, "\"\\\n")) == '\\'; at += 1 + (at[1] != '\0'))
        continue;
    return at + (*at != '\0');
}

static bool is_in_word(char c)
{
    return (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '-' ||
           c == '+' || c == '.';
}

static bool is_too_large(const char *word, size_t size)
{
    if (size < strlen("9223372036854775808") || word[2] == '.') return false;
    char *end;
    errno = 0;
    (void)strtoll(word, &end, 10);
    return errno == ERANGE && end == word + size;
}

/* NULL for a word that stays. */
static char *replacement(const char *word, size_t size, dc_not_finite spelling)
{
    static const char *const names[][2] = { { "NaN", "\"nan\"" },
                                            { "Infinity", "\"inf\"" },
                                            { "-Infinity", "\"-inf\"" } };
    for (int i = 0; word[size - 1] > '9' && i < DC_COUNT(names); i++)
        if (size == strlen(names[i][0]) && memcmp(word, names[i][0], size) == 0)
            return dc_strdup(spelling == DC_NOT_FINITE_AS_NULL ? "null" : names[i][1]);
    return is_too_large(word, size) ? dc_format("\"%.*s\"", (int)size, word) : NULL;
}

void dc_python_json_mend(dc_text *text, dc_not_finite spelling)
{
    dc_text mended = { 0 };
    const char *copied = text->bytes;
    for (const char *at = text->bytes, *end; *at; at = end) {
        end = *at == '"' ? end_of_string(at) : at + 1;
        if (!is_in_word(*at)) continue;
        while (is_in_word(*end))
            end++;
        char *other = replacement(at, end - at, spelling);
        if (!other) continue;
        dc_text_add(&mended, copied, at - copied);
        dc_text_puts(&mended, other);
        copied = end;
        free(other);
    }
    if (!mended.bytes) return;
    dc_text_add(&mended, copied, text->bytes + text->size - copied);
    free(text->bytes);
    *text = mended;
}
