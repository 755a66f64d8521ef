/* cpu.h: the CPU back end. Its kernels come in several instruction sets, all with the same bits. */
#ifndef DC_CPU_H
#define DC_CPU_H

#include "kernels/device.h"

typedef enum {
    DC_ISA_AUTO,
    DC_ISA_SCALAR,
    DC_ISA_AVX2,
    DC_ISA_AVX512,
    DC_ISA_AVX512BF16,
    DC_ISA_NEON
} dc_isa;

extern const char *const dc_isa_names[]; /* NULL ends it */

bool dc_cpu_supports(dc_isa isa);

/* DC_ISA_AUTO is the widest on offer, and 0 threads is one for each core that we may use, up to 16.
 * DC_ISA_SCALAR is the reference, which always runs on one thread. */
dc_status dc_cpu_open(dc_device **out, dc_isa isa, int n_threads, dc_error *err);
int dc_cpu_default_threads(int n_processes); /* for each of so many that share those cores */

#endif
