/* Usage: bench-limits THREADS
 *
 * Prints the bytes a second that so many threads can read from memory, and the fp32 FMAs a second
 * that they can make. It is compiled for this processor, and each figure is the best of some tries.
 */
#include "base/clock.h"
#include "base/status.h"
#include "kernels/cpu/pool.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* One register: a wider type would be kept in memory. */
#if defined(__AVX512F__)
typedef float vector __attribute__((vector_size(64)));
#elif defined(__AVX__)
typedef float vector __attribute__((vector_size(32)));
#else
typedef float vector __attribute__((vector_size(16)));
#endif

enum {
    LANES = sizeof(vector) / sizeof(float),
    CHAINS = 12,
    STREAMS = 4,
    BYTES = 1 << 29,
    STEPS = 1 << 22,
    TRIES = 7
};

static volatile float sink;

/* Several streams keep more reads in flight than one does. */
static void read_memory(const void *memory, size_t begin, size_t end)
{
    const vector *at = (const vector *)memory + begin;
    vector sums[STREAMS] = { 0 };
    size_t n = (end - begin) / STREAMS;
    for (size_t i = 0; i < n; i++)
        for (int s = 0; s < STREAMS; s++)
            sums[s] += at[s * n + i];
    for (int s = 0; s < STREAMS; s++)
        sink = sums[s][0] + sums[s][LANES - 1];
}

static void multiply_and_add(const void *unused, size_t begin, size_t end)
{
    vector chains[CHAINS], factor = (vector){ 0 } + 0.5f + sink * 0;
    for (int c = 0; c < CHAINS; c++)
        chains[c] = factor * (float)c;
    for (size_t i = begin; i < end; i++)
        for (int c = 0; c < CHAINS; c++)
            chains[c] = chains[c] * factor + factor;
    for (int c = 0; c < CHAINS; c++)
        sink = chains[c][0] + chains[c][LANES - 1];
}

static double best_rate(dc_pool *pool, dc_range_fn *work, const void *context, size_t n,
                        int n_threads)
{
    double best = 0;
    for (int i = 0; i < TRIES; i++) {
        double start = dc_seconds();
        dc_pool_run(pool, work, context, n, DC_CEIL_DIV(n, n_threads));
        double rate = (double)n / (dc_seconds() - start);
        best = DC_MAX(best, rate);
    }
    return best;
}

int main(int argc, char **argv)
{
    int n_threads = argc > 1 ? (int)strtol(argv[1], NULL, 10) : 0;
    void *memory = aligned_alloc(2 << 20, BYTES);
    dc_pool *pool = NULL;
    dc_error err = { "usage: bench-limits THREADS" };
    if (memory && n_threads > 0 && dc_pool_new(&pool, n_threads, &err) == DC_OK) {
        madvise(memory, BYTES, MADV_HUGEPAGE);
        memset(memory, 0, BYTES);
        printf("%.4g %.4g\n",
               best_rate(pool, read_memory, memory, BYTES / sizeof(vector), n_threads) *
                   sizeof(vector),
               best_rate(pool, multiply_and_add, NULL, (size_t)STEPS * n_threads, n_threads) *
                   CHAINS * LANES);
    } else {
        fprintf(stderr, "%s\n", err.message);
    }
    dc_pool_free(pool);
    free(memory);
    return pool ? 0 : 2;
}
