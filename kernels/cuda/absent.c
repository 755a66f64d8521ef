/* What stands in for the parts that the build found no toolkit or header for. */
#include "kernels/cuda/cuda.h"

#ifndef DC_HAVE_CUDA
dc_status dc_cuda_count(int *n_devices, dc_error *err)
{
    *n_devices = 0;
    dc_error_set(err, "detcheck was built without nvcc");
    return DC_NOT_FOUND;
}

dc_status dc_cuda_open(dc_device **out, int ordinal, dc_error *err)
{
    *out = NULL;
    return dc_cuda_count(&ordinal, err);
}

bool dc_cuda_has_wgmma(const dc_device *device)
{
    return false;
}

void dc_cuda_probe(dc_device *device, dc_mma_instruction instruction, dc_dtype dtype,
                   dc_mma_tile *tiles, int n_tiles)
{
    dc_device_fail(device, "detcheck was built without nvcc");
}
#endif

#if defined(DC_HAVE_CUDA) && !defined(DC_HAVE_CUBLAS)
#include "kernels/cuda/internal.h"

dc_status dc_cublas_open(dc_device *device, dc_error *err)
{
    return dc_fail(err, "detcheck was built without cublasLt.h");
}

void dc_cublas_matmul(dc_device *device, const dc_matmul_args *args, dc_vendor_plan *plan)
{
    dc_device_fail(device, "detcheck was built without cublasLt.h");
}

void dc_cublas_forget(dc_gpu *gpu, const void *memory)
{
}

void dc_cublas_close(dc_gpu *gpu)
{
}
#endif

#ifndef DC_HAVE_NCCL
dc_status dc_nccl_version(char out[32], dc_error *err)
{
    return dc_fail(err, "detcheck was built without nccl.h");
}

dc_status dc_comm_nccl(dc_comm **out, dc_device *const *devices, int n_ranks, double deadline_s,
                       dc_error *err)
{
    *out = NULL;
    return dc_nccl_version(NULL, err);
}

dc_status dc_comm_nccl_over(dc_comm **out, dc_device *device, const dc_world *world,
                            double deadline_s, dc_error *err)
{
    return dc_comm_nccl(out, &device, 1, deadline_s, err);
}
#endif
