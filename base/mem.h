/* mem.h: host memory for bookkeeping. These calls never return NULL: without memory they end the
 * process with status 2. Tensors, whose size users choose, come from a device and can fail. */
#ifndef DC_MEM_H
#define DC_MEM_H

#include <stddef.h>
#include <stdlib.h>

#define DC_NONNULL __attribute__((returns_nonnull))

DC_NONNULL void *dc_alloc(size_t count, size_t size); /* zeroed */
DC_NONNULL void *dc_alloc_lines(size_t size);         /* of the cache; not zeroed */
DC_NONNULL void *dc_resize(void *old, size_t count, size_t size);
DC_NONNULL void *dc_memdup(const void *bytes, size_t count, size_t size);
DC_NONNULL char *dc_strndup(const char *bytes, size_t n_bytes); /* keeps inner NULs, adds one */
DC_NONNULL char *dc_strdup(const char *string);

/* A growable array. Zeroed is empty; release it with free(list.at). */
#define DC_LIST(type)    \
    struct {             \
        type *at;        \
        int n, capacity; \
    }

/* Appends a value. Pointers into the list do not survive it. */
#define DC_PUSH(list, ...)                                                        \
    do {                                                                          \
        if ((list).n == (list).capacity) {                                        \
            (list).capacity = 2 * (list).capacity + 8;                            \
            (list).at = dc_resize((list).at, (list).capacity, sizeof *(list).at); \
        }                                                                         \
        (list).at[(list).n] = (__VA_ARGS__);                                      \
        (list).n++;                                                               \
    } while (0)

typedef DC_LIST(int) dc_ints;
typedef DC_LIST(char *) dc_strings; /* owns its strings */

dc_ints dc_ints_copy(const dc_ints *ints);
void dc_strings_free(dc_strings *strings);

#endif
