/* gpusim.h: what the stand-in driver exports besides the CUDA driver API, for the stand-in
 * libraries and for tests. docs/gpu.md describes the simulator. One thread may use it. */
#ifndef GPUSIM_H
#define GPUSIM_H

#include <cuda.h>
#include <stdbool.h>
#include <stddef.h>

#pragma GCC visibility push(default)

/* The first fault, or "". detcheck marks its results as simulated when this symbol exists. */
const char *gpusim_fault(void);

/* Records a fault, which every later call of the driver returns. */
CUresult gpusim_fail(CUresult code, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* The ordinal of the current context's device and of a stream's device; -1 if there is none. */
int gpusim_current_device(void);
int gpusim_stream_device(CUstream stream);

/* Where `size` bytes of that device's memory really are; NULL unless one allocation has them all.
 */
void *gpusim_resolve(int device, const void *address, size_t size);

/* Work runs only when something waits for its stream. It returns false if it cannot finish yet,
 * and is then tried again at the next wait. The stream frees `context` when it is done. */
typedef bool gpusim_work(void *context);
void gpusim_enqueue(CUstream stream, gpusim_work *work, void *context);
void gpusim_advance(CUstream stream); /* runs its work as far as that can go now */

typedef struct {
    long kernels;                  /* launched one by one, or in graphs */
    long launches, graph_launches; /* calls of the driver */
    long graphs;                   /* that were instantiated */
    long waits;
} gpusim_counts;

gpusim_counts gpusim_count(void);

/* From now on, adds to *n_bytes all that kernels load from or store to that allocation. */
void gpusim_watch(const void *address, size_t *n_bytes);

/* From the first allocation of at least `size` bytes on, calls are checked and counted, but nothing
 * runs and memory takes no room. So a model of any size gets through the checks before a GPU's
 * first use, and then costs nothing. It lasts until the device's context is released. */
void gpusim_only_count_from(size_t size);

/* Parses every kernel of a PTX text and refuses float atomics too. Returns the number of kernels,
 * or -1 after a fault. */
int gpusim_check_ptx(const char *text);

#pragma GCC visibility pop

#endif
