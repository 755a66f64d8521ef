#include "probes/llama_server/guard.h"

#include <setjmp.h>
#include <stdalign.h>
#include <stdarg.h>
#include <stdlib.h>

typedef struct header {
    alignas(max_align_t) struct header *previous;
    struct header *next;
    size_t size;
} header;

static header blocks = { &blocks, &blocks };
static jmp_buf escape;
static char reason[512];

const char *dc_guarded(void (*work)(void *), void *argument)
{
    if (setjmp(escape)) return reason;
    work(argument);
    return NULL;
}

void dc_give_up(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    longjmp(escape, 1);
}

void *dc_grow(void *block, size_t size)
{
    size_t had = block ? ((header *)block - 1)->size : 0;
    if (block && size <= had) return block;
    if (size < had + had / 2) size = had + had / 2;
    header *h = calloc(1, sizeof *h + size);
    if (!h) dc_give_up("the probe could not allocate %zu bytes", size);
    *h = (header){ &blocks, blocks.next, size };
    h->previous->next = h->next->previous = h;
    if (block) memcpy(h + 1, block, had);
    dc_release(block);
    return h + 1;
}

void dc_release(void *block)
{
    if (!block) return;
    header *h = (header *)block - 1;
    h->previous->next = h->next;
    h->next->previous = h->previous;
    free(h);
}

void dc_release_all(void)
{
    for (header *h = blocks.next, *next; h != &blocks; h = next) {
        next = h->next;
        free(h);
    }
    blocks = (header){ &blocks, &blocks };
}

bool dc_is_among(const char *word, const char *words)
{
    size_t n = strlen(word);
    for (const char *at = words; n && (at = strstr(at, word)); at += n)
        if ((at == words || at[-1] == ' ') && (!at[n] || at[n] == ' ')) return true;
    return false;
}

void dc_put_string(FILE *out, const char *before, const char *text)
{
    fprintf(out, "%s\"", before);
    for (const unsigned char *c = (const unsigned char *)text; *c; c++)
        fprintf(out, *c < ' ' || *c == '"' || *c == '\\' ? "\\u%04x" : "%c", *c);
    fputc('"', out);
}
