/* guard.h: how the probe fails without harming its host. Work runs under dc_guarded, and any
 * failure jumps straight back there. Nothing leaks, since all memory is on one list that is freed
 * with the recording. The caller holds the probe's lock. */
#ifndef DC_LLAMA_GUARD_H
#define DC_LLAMA_GUARD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>

#define DC_TESTED "the probe was tested with llama.cpp build 9222"
#define DC_COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

/* Returns NULL, or why the work gave up. That text lasts until the next failure. */
const char *dc_guarded(void (*work)(void *), void *argument);
__attribute__((noreturn, format(printf, 1, 2))) void dc_give_up(const char *format, ...);

/* Grows a block, or NULL, to at least `size` bytes. New bytes are zero. */
void *dc_grow(void *block, size_t size);
void dc_release(void *block); /* accepts NULL */
void dc_release_all(void);

#define DC_LIST(type) \
    struct {          \
        type *at;     \
        int n;        \
    }
#define DC_RESIZE(list, count) \
    ((list).at = dc_grow((list).at, (size_t)(count) * sizeof *(list).at), (list).n = (count))
#define DC_PUSH(list, ...) (DC_RESIZE(list, (list).n + 1), (list).at[(list).n - 1] = (__VA_ARGS__))

static inline bool dc_streq(const char *a, const char *b)
{
    return strcmp(a, b) == 0;
}

static inline bool dc_starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* Whether `word` is one of `words`, which are separated by spaces. */
bool dc_is_among(const char *word, const char *words);

/* Writes `before` as it is, and then `text` as a JSON string. */
void dc_put_string(FILE *out, const char *before, const char *text);

#endif
