/* embed.h: files that are built into the program. */
#ifndef DC_EMBED_H
#define DC_EMBED_H

#include <stddef.h>
#include <stdint.h>

/* Defines `symbol` as the content of a file, aligned and followed by a NUL. The path starts from
 * the project's root, and the Makefile must list it as a prerequisite. */
#define DC_EMBED(symbol, path)                                                               \
    __asm__(".pushsection .rodata\n.balign 64\n" #symbol ":\n.incbin \"" path "\"\n" #symbol \
            "_end:\n.byte 0\n.popsection");                                                  \
    extern const char symbol##_end[] __attribute__((visibility("hidden")));                  \
    extern const char symbol[] __attribute__((visibility("hidden")))

#define DC_SIZE_OF(symbol) ((size_t)((uintptr_t)symbol##_end - (uintptr_t)(symbol)))

#endif
