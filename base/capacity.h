/* capacity.h: how much memory this process can hope for. */
#ifndef DC_CAPACITY_H
#define DC_CAPACITY_H

#include <stddef.h>

/* In bytes: the machine's memory and swap, or less under a container's limit or a ulimit. */
size_t dc_memory_capacity(void);

#endif
