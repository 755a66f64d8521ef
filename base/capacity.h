/* capacity.h: how much memory and how many processors this process can hope for. */
#ifndef DC_CAPACITY_H
#define DC_CAPACITY_H

#include <stddef.h>

/* In bytes: the machine's memory and swap, or less under a cgroup's limits or a ulimit. */
size_t dc_memory_capacity(void);

/* The processors that its affinity allows, or its cgroup's CPU quota, rounded up, if that is less.
 */
int dc_cpu_capacity(void);

typedef struct {
    double memory_bytes, swap_bytes, n_cpus;
} dc_machine;

typedef struct {
    double memory_bytes; /* swap included */
    int n_cpus;
} dc_capacity;

/* What a machine offers under the tightest limits of this process's cgroups, v1 and v2, and their
 * ancestors. `root` goes before every path, /proc's included: it is "" but for a made-up tree. */
dc_capacity dc_capacity_within_cgroups(dc_machine machine, const char *root);

#endif
