#include "base/mem.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

static void *or_exit(void *memory)
{
    if (memory) return memory;
    fputs("detcheck: out of memory\n", stderr);
    _exit(2);
}

void *dc_alloc(size_t count, size_t size)
{
    return or_exit(calloc(count ? count : 1, size));
}

void *dc_alloc_lines(size_t size)
{
    return or_exit(aligned_alloc(64, size / 64 * 64 + 64));
}

void *dc_resize(void *old, size_t count, size_t size)
{
    return or_exit(reallocarray(old, count ? count : 1, size));
}

void *dc_memdup(const void *bytes, size_t count, size_t size)
{
    void *copy = dc_alloc(count, size);
    if (count) memcpy(copy, bytes, count * size);
    return copy;
}

char *dc_strndup(const char *bytes, size_t n_bytes)
{
    char *copy = dc_alloc(n_bytes + 1, 1);
    if (n_bytes) memcpy(copy, bytes, n_bytes);
    return copy;
}

char *dc_strdup(const char *string)
{
    return dc_strndup(string, strlen(string));
}

dc_ints dc_ints_copy(const dc_ints *ints)
{
    return (dc_ints){ dc_memdup(ints->at, ints->n, sizeof(int)), ints->n, ints->n };
}

void dc_strings_free(dc_strings *strings)
{
    for (int i = 0; i < strings->n; i++)
        free(strings->at[i]);
    free(strings->at);
    *strings = (dc_strings){ 0 };
}
