/* internal.h: what the host files of the CUDA back end share. */
#ifndef DC_CUDA_INTERNAL_H
#define DC_CUDA_INTERNAL_H

#include "base/library.h"
#include "kernels/cuda/cuda.h"
#include "kernels/cuda/queue.h"

#include <cuda.h>

/* clang-format off */
#define DC_EACH_DRIVER_CALL(X) \
    X(cuInit) X(cuDriverGetVersion) X(cuGetErrorString) \
    X(cuDeviceGetCount) X(cuDeviceGet) X(cuDeviceGetName) X(cuDeviceGetAttribute) X(cuDeviceTotalMem) \
    X(cuMemGetInfo) X(cuPointerGetAttributes) \
    X(cuDevicePrimaryCtxRetain) X(cuDevicePrimaryCtxRelease) X(cuCtxSetCurrent) \
    X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamQuery) X(cuStreamSynchronize) \
    X(cuMemAlloc) X(cuMemFree) X(cuMemsetD8Async) \
    X(cuMemcpyHtoDAsync) X(cuMemcpyDtoHAsync) X(cuMemcpyDtoDAsync) \
    X(cuModuleLoadData) X(cuModuleUnload) X(cuModuleGetFunction) X(cuLaunchKernel) \
    X(cuFuncSetAttribute) X(cuGraphCreate) X(cuGraphAddKernelNode) X(cuGraphInstantiateWithFlags) \
    X(cuGraphExecKernelNodeSetParams) X(cuGraphLaunch) X(cuGraphExecDestroy) X(cuGraphDestroy)
/* clang-format on */

typedef struct {
    DC_EACH_DRIVER_CALL(DC_FUNCTION)
    int version;
    bool is_simulated;
} dc_driver;

extern dc_driver dc_cu; /* filled in by dc_cuda_count */

/* A typed kernel's entry is followed by one for each further dtype. */
#define DC_PLAIN_ID(name) DC_KERNEL_##name,
#define DC_TYPED_ID(name) DC_KERNEL_##name, DC_KERNEL_##name##_fp16, DC_KERNEL_##name##_bf16,
typedef enum {
    DC_EACH_PLAIN_KERNEL(DC_PLAIN_ID) DC_EACH_TYPED_KERNEL(DC_TYPED_ID) DC_N_KERNELS
} dc_kernel;

enum { DC_N_MODULES = 12 };

typedef struct dc_cublas dc_cublas;

/* All of a GPU's work goes through its one stream, in its primary context, which is the one that
 * cuBLAS and NCCL use. */
struct dc_gpu {
    dc_device device;
    CUdevice handle;
    CUcontext context;
    CUstream stream;
    CUmodule modules[DC_N_MODULES];
    CUfunction kernels[DC_N_KERNELS];
    dc_queue queue;
    bool is_idle;      /* nothing was asked of it since the last wait */
    dc_buffer scratch; /* for the length of one op */
    size_t
        scratch_used; /* by the earlier ops of this fork, which may share a launch with the next */
    dc_buffer unpacked; /* weights, for the length of one matmul */
    dc_buffer arrivals; /* see dc_split */
    dc_cublas *cublas;
    dc_comm *comm; /* if set, waits go through it, since a collective may never finish */
};

extern const dc_ops dc_ops_cuda;

/* Makes the GPU's context current, launches what is in its queue, and makes the driver call. False,
 * with the device failed, if that fails. */
#define DC_CU(gpu, call, ...) \
    dc_gpu_check(gpu, dc_gpu_enter(gpu) ? dc_cu.call(__VA_ARGS__) : CUDA_ERROR_UNKNOWN, #call)
bool dc_gpu_enter(dc_gpu *gpu); /* false if the device has failed */
bool dc_gpu_check(dc_gpu *gpu, CUresult result, const char *what);

/* Queue a conversion between activations and packed values of `dtype`. */
void dc_gpu_narrow(dc_gpu *gpu, void *narrow, const float *wide, size_t n, dc_dtype dtype);
void dc_gpu_narrow_result(dc_device *device, void *to, const float *x, size_t n, dc_dtype dtype);
void dc_gpu_widen(dc_gpu *gpu, dc_cast_args args);

void dc_gpu_pack(dc_device *device, void *to, const dc_packed *plan, const dc_weights *weights);

/* Queues a plain copy of the packed columns that a matmul reads, and points it to that. */
void dc_gpu_unpack(dc_gpu *gpu, dc_matmul_args *args);

dc_status dc_cublas_open(dc_device *device, dc_error *err);
void dc_cublas_matmul(dc_device *device, const dc_matmul_args *args, dc_vendor_plan *plan);
void dc_cublas_forget(dc_gpu *gpu, const void *memory); /* which is about to be freed */
void dc_cublas_close(dc_gpu *gpu);

#endif
