#include "kernels/cpu/cpu.h"

#include "base/capacity.h"
#include "base/text.h"
#include "kernels/cpu/internal.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

const char *const dc_isa_names[] = {
    "auto", "scalar", "avx2", "avx512", "avx512bf16", "neon", NULL
};

enum { CACHE_LINE = 64, PAGE = 4096, HUGE_PAGE = 2 << 20, MAX_DEFAULT_THREADS = 16 };

static void *cpu_alloc(dc_device *device, size_t size)
{
    void *memory = NULL;
    bool large = size >= HUGE_PAGE;
    if (posix_memalign(&memory, large ? HUGE_PAGE : CACHE_LINE, size) != 0) {
        dc_device_fail(device, "out of memory: cannot allocate %zu MiB", size >> 20);
        return NULL;
    }
    if (large) madvise(memory, size, MADV_HUGEPAGE); /* a hint, which may be refused */
    return memory;
}

static void cpu_release(dc_device *device, void *memory)
{
    dc_openblas_forget((dc_cpu *)device, memory);
    free(memory);
}

/* Pages that are zero are only read, so that clearing a large KV pool does not take its memory. */
static void cpu_fill(dc_device *device, void *memory, int byte, size_t size)
{
    static const char zeros[PAGE];
    for (size_t at = 0; at < size; at += PAGE) {
        size_t n = DC_MIN(size - at, PAGE);
        if (byte || size < HUGE_PAGE || memcmp((char *)memory + at, zeros, n) != 0)
            memset((char *)memory + at, byte, n);
    }
}

static void cpu_transfer(dc_device *device, void *to, const void *from, size_t size)
{
    memcpy(to, from, size);
}

static void cpu_pack(dc_device *device, void *to, const dc_packed *plan, const dc_weights *weights)
{
    dc_packer packer = { to, weights };
    dc_packer_begin(&packer, plan);
    dc_cpu_share(device, dc_packer_fill, &packer, DC_CEIL_DIV(weights->n, DC_PANEL),
                 (size_t)DC_PANEL * weights->k);
}

static void cpu_wait(dc_device *device)
{
    /* An op is done when it returns, or at the join. */
}

static void cpu_close(dc_device *device)
{
    dc_cpu *cpu = (dc_cpu *)device;
    dc_pool_free(cpu->pool);
    dc_device_release(device, cpu->scratch.memory);
    dc_device_release(device, cpu->gathered.memory);
    while (cpu->plain_copies.n) /* of borrowed matrices */
        dc_openblas_forget(cpu, cpu->plain_copies.at[0].of);
    free(cpu->plain_copies.at);
    free(cpu->deferred.at);
    free(cpu);
}

/* NULL if this processor cannot run them. */
static const dc_ops *kernels_for(dc_isa isa)
{
#ifdef __x86_64__
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (isa == DC_ISA_AVX2 && avx2) return &dc_ops_avx2;
    if (isa == DC_ISA_AVX512 && avx512) return &dc_ops_avx512;
    if (isa == DC_ISA_AVX512BF16 && avx512 && __builtin_cpu_supports("avx512bf16"))
        return &dc_ops_avx512bf16;
#elif defined(__aarch64__)
    if (isa == DC_ISA_NEON) return &dc_ops_neon;
#endif
    return isa == DC_ISA_SCALAR ? &dc_ops_scalar : NULL;
}

bool dc_cpu_supports(dc_isa isa)
{
    return isa == DC_ISA_AUTO || kernels_for(isa);
}

int dc_cpu_default_threads(int n_processes)
{
    int n_each = dc_cpu_capacity() / n_processes;
    return DC_MIN(DC_MAX(n_each, 1), MAX_DEFAULT_THREADS);
}

static void read_processor_name(char *out, size_t size)
{
    snprintf(out, size, "CPU");
    FILE *info = fopen("/proc/cpuinfo", "re");
    if (!info) return;
    char line[256];
    while (fgets(line, sizeof line, info)) {
        const char *value = strstr(line, ": ");
        if (!value || !dc_starts_with(line, "model name")) continue;
        snprintf(out, size, "%.*s", (int)strcspn(value + 2, "\n"), value + 2);
        break;
    }
    fclose(info);
}

dc_status dc_cpu_open(dc_device **out, dc_isa isa, int n_threads, dc_error *err)
{
    static const dc_backend backend = { .name = "cpu",
                                        .alloc = cpu_alloc,
                                        .release = cpu_release,
                                        .fill = cpu_fill,
                                        .upload = cpu_transfer,
                                        .download = cpu_transfer,
                                        .duplicate = cpu_transfer,
                                        .wait = cpu_wait,
                                        .join = dc_cpu_run_deferred,
                                        .pack = cpu_pack,
                                        .close = cpu_close,
                                        .open_vendor = dc_openblas_open,
                                        .vendor_matmul = dc_openblas_matmul };
    *out = NULL;
    if (isa == DC_ISA_AUTO)
        for (isa = DC_ISA_NEON; !kernels_for(isa);)
            isa--;
    if (!kernels_for(isa)) return dc_fail(err, "this processor lacks %s", dc_isa_names[isa]);
    if (n_threads == 0) n_threads = dc_cpu_default_threads(1);
    if (isa == DC_ISA_SCALAR) n_threads = 1;

    dc_pool *pool;
    DC_TRY(dc_pool_new(&pool, n_threads, err));
    dc_cpu *cpu = dc_alloc(1, sizeof *cpu);
    cpu->pool = pool;
    cpu->device = (dc_device){ .backend = &backend,
                               .ops = kernels_for(isa),
                               .families = 1U << DC_AMPERE | 1U << DC_HOPPER,
                               .is_unproven = isa == DC_ISA_NEON,
                               .n_threads = n_threads };
    snprintf(cpu->device.kernels, sizeof cpu->device.kernels, "%s", dc_isa_names[isa]);
    read_processor_name(cpu->device.name, sizeof cpu->device.name);
    *out = &cpu->device;
    return DC_OK;
}
