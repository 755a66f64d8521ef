/* memory.h: device memory. An address is a tag, an allocation's number and an offset. No host can
 * follow one, numbers are never used twice, and no offset reaches another allocation. */
#ifndef GPUSIM_MEMORY_H
#define GPUSIM_MEMORY_H

#include <stddef.h>
#include <stdint.h>

enum { OFFSET_BITS = 36 };

typedef struct {
    unsigned char *bytes; /* NULL once it is freed */
    size_t size;
    int device;
    size_t *n_touched; /* see gpusim_watch; or NULL */
} allocation;

uint64_t memory_alloc(int device, size_t size);   /* full of NaNs; 0 if there is no room */
uint64_t memory_pretend(int device, size_t size); /* whose bytes nobody may touch */
void memory_free(uint64_t address);               /* the start of a live allocation */

/* The live allocation of `device` that has these bytes, or NULL. */
const allocation *memory_find(int device, uint64_t address, size_t size);
const char *memory_explain(int device, uint64_t address); /* why there is none */

static inline size_t memory_offset(uint64_t address)
{
    return address & ((1ULL << OFFSET_BITS) - 1);
}

#endif
