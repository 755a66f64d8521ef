#include "base/capacity.h"

#include "base/file.h"

#include <stdint.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>

/* SIZE_MAX if the file is absent, or says "max". */
static size_t limit_in(const char *path)
{
    dc_text text = { 0 };
    size_t limit = dc_file_read(&text, path, 1 << 20, &(dc_error){ "" }) == DC_OK
                       ? strtoull(text.bytes, NULL, 10)
                       : 0;
    free(text.bytes);
    return limit ? limit : SIZE_MAX;
}

size_t dc_memory_capacity(void)
{
    static const char *const cgroups[] = { "/sys/fs/cgroup/memory.max",
                                           "/sys/fs/cgroup/memory/memory.limit_in_bytes" };
    struct sysinfo machine;
    struct rlimit address_space;
    if (sysinfo(&machine) != 0 || getrlimit(RLIMIT_AS, &address_space) != 0) return SIZE_MAX;
    size_t memory = (size_t)machine.totalram * machine.mem_unit;
    for (int i = 0; i < DC_COUNT(cgroups); i++) {
        size_t limit = limit_in(cgroups[i]);
        memory = DC_MIN(memory, limit);
    }
    return DC_MIN(memory + (size_t)machine.totalswap * machine.mem_unit, address_space.rlim_cur);
}
