#include "base/capacity.h"

#include "base/file.h"

#include <math.h>
#include <sched.h>
#include <stdint.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>

typedef struct {
    dc_machine machine;
    double memory_and_swap_bytes; /* v1 limits the sum, and v2 each part */
} limits;

/* The caller frees it. Empty if there is no such file. */
static char *text_of(const char *folder, const char *name)
{
    char *path = dc_format("%s/%s", folder, name);
    dc_text text = { 0 };
    dc_file_read(&text, path, 1 << 26, &(dc_error){ "" });
    free(path);
    return dc_text_take(&text);
}

/* Number `index` of a file, from 0. A NaN, which fmin ignores, for no file, "max" or -1. */
static double number_in(const char *folder, const char *name, int index)
{
    char *text = text_of(folder, name), *start = text, *end = text;
    double value = NAN;
    for (int i = 0; i <= index; i++) {
        start = end;
        value = strtod(start, &end);
    }
    if (end == start || value < 0) value = NAN;
    free(text);
    return value;
}

static void tighten(double *limit, double value)
{
    *limit = fmin(*limit, value);
}

static void apply_cgroup(limits *l, const char *folder)
{
    tighten(&l->machine.memory_bytes, number_in(folder, "memory.max", 0));
    tighten(&l->machine.swap_bytes, number_in(folder, "memory.swap.max", 0));
    tighten(&l->machine.n_cpus, number_in(folder, "cpu.max", 0) / number_in(folder, "cpu.max", 1));
    tighten(&l->machine.memory_bytes, number_in(folder, "memory.limit_in_bytes", 0));
    tighten(&l->memory_and_swap_bytes, number_in(folder, "memory.memsw.limit_in_bytes", 0));
    tighten(&l->machine.n_cpus,
            number_in(folder, "cpu.cfs_quota_us", 0) / number_in(folder, "cpu.cfs_period_us", 0));
}

/* Field `index` of a line of mountinfo, from 0, without its octal escapes. The caller frees it. */
static char *field_of(const char *line, int index)
{
    for (; index > 0 && *line; line++)
        index -= *line == ' ';
    dc_text field = { 0 };
    for (; *line && *line != ' '; line++) {
        char c = *line;
        if (c == '\\' && strspn(line + 1, "01234567") >= 3) {
            c = (char)((line[1] - '0') * 64 + (line[2] - '0') * 8 + line[3] - '0');
            line += 3;
        }
        dc_text_add(&field, &c, 1);
    }
    return dc_text_take(&field);
}

/* A mount may show only a subtree, as in a container: `top` is the cgroup at its mount point. */
static void apply_with_ancestors(limits *l, const char *root, const char *mount, const char *cgroup)
{
    char *top = field_of(mount, 3), *point = field_of(mount, 4);
    size_t n = dc_streq(top, "/") ? 0 : strlen(top);
    if (!strncmp(cgroup, top, n) && (!cgroup[n] || cgroup[n] == '/') &&
        !dc_starts_with(cgroup + n, "/..")) {
        char *folder = dc_format("%s%s%s/", root, point, cgroup + n),
             *below = folder + strlen(root) + strlen(point);
        for (char *slash; (slash = strrchr(below, '/'));) {
            *slash = '\0';
            apply_cgroup(l, folder);
        }
        free(folder);
    }
    free(point);
    free(top);
}

/* A v1 mount lists its controllers among its options, and v2's cgroup names none. */
static bool is_mount_of(const char *mount, const char *controllers)
{
    const char *type = strstr(mount, " - cgroup");
    if (!type || !*controllers) return type && dc_starts_with(type, " - cgroup2 ");
    char *options = dc_format(",%s,", strrchr(type, ' ') + 1),
         *wanted = dc_format(",%s,", controllers);
    bool has_them = strstr(options, wanted);
    free(wanted);
    free(options);
    return has_them;
}

dc_capacity dc_capacity_within_cgroups(dc_machine machine, const char *root)
{
    limits l = { machine, INFINITY };
    char *cgroups = text_of(root, "proc/self/cgroup"),
         *mounts = text_of(root, "proc/self/mountinfo");
    dc_strings cgroup_mounts = { 0 };
    for (char *rest = mounts, *line; (line = strsep(&rest, "\n"));)
        if (strstr(line, " - cgroup")) DC_PUSH(cgroup_mounts, dc_strdup(line));
    for (char *rest = cgroups, *line; (line = strsep(&rest, "\n"));) { /* ID:CONTROLLERS:PATH */
        strsep(&line, ":");
        const char *controllers = strsep(&line, ":");
        if (!line ||
            (*controllers && !strstr(controllers, "cpu") && !strstr(controllers, "memory")))
            continue;
        for (int i = 0; i < cgroup_mounts.n; i++)
            if (is_mount_of(cgroup_mounts.at[i], controllers))
                apply_with_ancestors(&l, root, cgroup_mounts.at[i], line);
    }
    dc_strings_free(&cgroup_mounts);
    free(mounts);
    free(cgroups);
    return (dc_capacity){ .memory_bytes = fmin(l.machine.memory_bytes + l.machine.swap_bytes,
                                               l.memory_and_swap_bytes),
                          .n_cpus = (int)fmax(ceil(l.machine.n_cpus), 1) };
}

size_t dc_memory_capacity(void)
{
    struct sysinfo info;
    struct rlimit address_space;
    if (sysinfo(&info) != 0 || getrlimit(RLIMIT_AS, &address_space) != 0) return SIZE_MAX;
    dc_machine machine = { .memory_bytes = (double)info.totalram * info.mem_unit,
                           .swap_bytes = (double)info.totalswap * info.mem_unit };
    size_t memory = (size_t)dc_capacity_within_cgroups(machine, "").memory_bytes;
    return DC_MIN(memory, address_space.rlim_cur);
}

int dc_cpu_capacity(void)
{
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return 1;
    return dc_capacity_within_cgroups((dc_machine){ .n_cpus = CPU_COUNT(&allowed) }, "").n_cpus;
}
