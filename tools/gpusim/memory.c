#include "tools/gpusim/memory.h"

#include "base/mem.h"
#include "tools/gpusim/gpusim.h"

#include <string.h>

static const uint64_t TAG = 1ULL << 62; /* makes it non-canonical on x86-64 and AArch64 */

static DC_LIST(allocation) allocations;

static allocation *slot_of(uint64_t address)
{
    uint64_t number = (address - TAG) >> OFFSET_BITS;
    return number < (uint64_t)allocations.n ? &allocations.at[number] : NULL;
}

static uint64_t add(allocation a)
{
    DC_PUSH(allocations, a);
    return TAG + ((uint64_t)(allocations.n - 1) << OFFSET_BITS);
}

uint64_t memory_pretend(int device, size_t size)
{
    return add((allocation){ dc_alloc(1, 1), size, device });
}

uint64_t memory_alloc(int device, size_t size)
{
    unsigned char *bytes = size < 1ULL << (OFFSET_BITS - 1) ? malloc(size) : NULL;
    if (!bytes) return 0;
    memset(bytes, 0xff, size);
    return add((allocation){ bytes, size, device });
}

void memory_free(uint64_t address)
{
    allocation *a = slot_of(address);
    free(a->bytes);
    a->bytes = NULL;
}

const allocation *memory_find(int device, uint64_t address, size_t size)
{
    const allocation *a = slot_of(address);
    return a && a->bytes && a->device == device && size <= a->size &&
                   memory_offset(address) <= a->size - size
               ? a
               : NULL;
}

const char *memory_explain(int device, uint64_t address)
{
    const allocation *a = slot_of(address);
    if (address < TAG / 2) return address < 1 << 20 ? "a null pointer" : "a host pointer";
    if (!a || memory_offset(address) >= a->size) return "out of bounds";
    return !a->bytes             ? "freed memory"
           : a->device != device ? "another device's memory"
                                 : "out of bounds";
}

void gpusim_watch(const void *address, size_t *n_bytes)
{
    slot_of((uintptr_t)address)->n_touched = n_bytes;
}

void *gpusim_resolve(int device, const void *address, size_t size)
{
    const allocation *a = memory_find(device, (uintptr_t)address, size);
    return a ? a->bytes + memory_offset((uintptr_t)address) : NULL;
}
