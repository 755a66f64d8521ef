/* driver.h: what the stand-in driver's graphs need of its launches. */
#ifndef GPUSIM_DRIVER_H
#define GPUSIM_DRIVER_H

#include "tools/gpusim/gpusim.h"

/* Both record a fault if the current context cannot make that launch. The second copies its
 * parameter. */
CUresult launch_check(const CUDA_KERNEL_NODE_PARAMS *params, size_t *param_size);
CUresult launch_enqueue(CUstream stream, const CUDA_KERNEL_NODE_PARAMS *params);

gpusim_counts *driver_counts(void);

#endif
