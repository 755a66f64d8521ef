/* Memory and processors under cgroups, on made-up trees. */
#include "base/capacity.h"
#include "tests/sandbox.h"

#include <sched.h>

#define V2 "30 1 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw\n"
#define V1                                                    \
    "31 1 0:27 / /cg/set rw - cgroup cgroup rw,cpuset\n"      \
    "32 1 0:28 / /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct\n" \
    "33 1 0:29 / /cg/memory rw - cgroup cgroup rw,memory\n"
#define IN_V1 "3:memory:/m/job\n2:cpu,cpuacct:/c/job\n1:cpuset:/other\n0::/other\n"

/* The machine has 1000 bytes of memory, 500 of swap, and 8 processors. Each file is PATH=TEXT. */
static const struct {
    const char *name, *cgroups, *mounts, *files[5];
    int memory, n_cpus;
} trees[] = {
    { "no cgroups", "", "", { 0 }, 1500, 8 },
    { "v2 without limits",
      "0::/a\n",
      V2,
      { "a/memory.max=max", "a/memory.swap.max=max", "a/cpu.max=max 100000" },
      1500,
      8 },
    { "v2 in its own cgroup",
      "0::/a/b\n",
      V2,
      { "a/b/memory.max=300", "a/b/cpu.max=250000 100000" },
      800,
      3 },
    { "v2 without swap", "0::/a\n", V2, { "a/memory.max=300", "a/memory.swap.max=0" }, 300, 8 },
    { "the tightest ancestor",
      "0::/a/b/c\n",
      V2,
      { "a/b/c/memory.max=900", "a/memory.max=200", "a/b/memory.swap.max=10",
        "a/b/c/cpu.max=400 100", "cpu.max=200 100" },
      210,
      2 },
    { "not a sibling or a child", "0::/a\n", V2, { "b/memory.max=1", "a/c/cpu.max=1 1" }, 1500, 8 },
    { "more than the machine",
      "0::/a\n",
      V2,
      { "a/memory.max=4000", "a/memory.swap.max=4000", "a/cpu.max=6400 100" },
      1500,
      8 },
    { "a namespace's root", "0::/\n", V2, { "memory.max=100", "cpu.max=10 100" }, 600, 1 },
    { "outside the namespace", "0::/../a\n", V2, { "memory.max=100" }, 1500, 8 },
    { "v1 without limits",
      IN_V1,
      V1,
      { "memory/m/job/memory.limit_in_bytes=9223372036854771712", "cpu/c/job/cpu.cfs_quota_us=-1",
        "cpu/c/job/cpu.cfs_period_us=100000" },
      1500,
      8 },
    { "v1",
      IN_V1,
      V1,
      { "memory/m/job/memory.limit_in_bytes=300", "cpu/c/cpu.cfs_quota_us=200000",
        "cpu/c/cpu.cfs_period_us=50000" },
      800,
      4 },
    { "v1 counts swap with memory",
      IN_V1,
      V1,
      { "memory/m/job/memory.limit_in_bytes=300", "memory/m/memory.memsw.limit_in_bytes=350" },
      350,
      8 },
    { "each controller has its own path",
      IN_V1,
      V1,
      { "memory/c/job/memory.limit_in_bytes=1", "cpu/other/cpu.cfs_quota_us=1",
        "cpu/other/cpu.cfs_period_us=1" },
      1500,
      8 },
    { "a mount of a subtree",
      "4:memory:/docker/a b/job\n",
      "9 1 0:9 /docker/a\\040b /cg/m\\040n ro - cgroup cgroup rw,memory\n",
      { "m n/job/memory.limit_in_bytes=200", "m n/memory.memsw.limit_in_bytes=600",
        "memory.limit_in_bytes=1" },
      600,
      8 },
    { "a mount of another subtree",
      "0::/ab\n",
      "9 1 0:9 /a /cg ro - cgroup2 none rw\n",
      { "memory.max=1" },
      1500,
      8 },
    { "nonsense",
      "x\n0:\n0::/a\n",
      " - cgroup2 \n" V2,
      { "a/memory.max=", "a/cpu.max=100" },
      1500,
      8 },
};

START_TEST(limits_are_those_of_its_own_cgroup_and_the_ancestors)
{
    write_file("root/proc/self/cgroup", trees[_i].cgroups);
    write_file("root/proc/self/mountinfo", trees[_i].mounts);
    for (int i = 0; i < DC_COUNT(trees[_i].files) && trees[_i].files[i]; i++) {
        const char *file = trees[_i].files[i];
        int n = (int)strcspn(file, "=");
        write_file(FORMAT("root/cg/%.*s", n, file), FORMAT("%s\n", file + n + 1));
    }
    dc_capacity got = dc_capacity_within_cgroups(
        (dc_machine){ .memory_bytes = 1000, .swap_bytes = 500, .n_cpus = 8 }, "root");
    ck_assert_msg(got.memory_bytes == trees[_i].memory && got.n_cpus == trees[_i].n_cpus,
                  "%s: %g bytes and %d processors", trees[_i].name, got.memory_bytes, got.n_cpus);
}
END_TEST

START_TEST(processors_follow_the_affinity)
{
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    ck_assert_int_eq(sched_setaffinity(0, sizeof one, &one), 0);
    ck_assert_int_eq(dc_cpu_capacity(), 1);
}
END_TEST

void capacity_suite(TCase *tests)
{
    ADD_TABLE(limits_are_those_of_its_own_cgroup_and_the_ancestors, trees);
    ADD(processors_follow_the_affinity);
}
