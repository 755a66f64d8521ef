/* A GPU as a device: the driver, its context, modules and memory. */
#include "base/embed.h"
#include "kernels/cuda/internal.h"

#include <dlfcn.h>
#include <stdio.h>

DC_EMBED(dc_image_attention, DC_IMAGES "/attention.fatbin");
DC_EMBED(dc_image_attention_mma, DC_IMAGES "/attention_mma.fatbin");
DC_EMBED(dc_image_elements, DC_IMAGES "/elements.fatbin");
DC_EMBED(dc_image_experts, DC_IMAGES "/experts.fatbin");
DC_EMBED(dc_image_gemv, DC_IMAGES "/gemv.fatbin");
DC_EMBED(dc_image_matmul, DC_IMAGES "/matmul.fatbin");
DC_EMBED(dc_image_mma, DC_IMAGES "/mma.fatbin");
DC_EMBED(dc_image_packed, DC_IMAGES "/packed.fatbin");
DC_EMBED(dc_image_prefill, DC_IMAGES "/prefill.fatbin");
DC_EMBED(dc_image_rows, DC_IMAGES "/rows.fatbin");
DC_EMBED(dc_image_latent, DC_IMAGES "/latent.fatbin");
DC_EMBED(dc_image_scan, DC_IMAGES "/scan.fatbin");

enum { OLDEST_CAPABILITY = 8 };

dc_driver dc_cu;

static const char *explain(CUresult result)
{
    const char *text = NULL;
    return dc_cu.cuGetErrorString(result, &text) == CUDA_SUCCESS && text ? text
                                                                         : "an unknown error";
}

dc_status dc_cuda_count(int *n_devices, dc_error *err)
{
#define SYMBOL(name) DC_SYMBOL(dc_driver, name)
    static const dc_symbol symbols[] = { DC_EACH_DRIVER_CALL(SYMBOL){ NULL } };
    *n_devices = 0;
    void *library = dc_library_open(&dc_cu, "libcuda.so.1", symbols, err);
    if (!library) {
        dc_error_set(err, "there is no usable NVIDIA driver (%s)", err->message);
        return DC_NOT_FOUND;
    }
    dc_cu.is_simulated = dlsym(library, "gpusim_fault");
    CUresult result = dc_cu.cuInit(0);
    if (result == CUDA_SUCCESS) result = dc_cu.cuDriverGetVersion(&dc_cu.version);
    if (result == CUDA_SUCCESS) result = dc_cu.cuDeviceGetCount(n_devices);
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_NO_DEVICE &&
        result != CUDA_ERROR_STUB_LIBRARY)
        return dc_fail(err, "the NVIDIA driver is installed but does not start: %s (CUDA error %d)",
                       explain(result), result);
    if (result != CUDA_SUCCESS || !*n_devices)
        dc_error_set(err, "the driver offers no GPU (%s)",
                     explain(result ? result : CUDA_ERROR_NO_DEVICE));
    else if (dc_cu.version / 1000 < CUDA_VERSION / 1000)
        dc_error_set(err, "the driver is for CUDA %d, and detcheck was built with CUDA %d",
                     dc_cu.version / 1000, CUDA_VERSION / 1000);
    else
        return DC_OK;
    return DC_NOT_FOUND;
}

bool dc_gpu_check(dc_gpu *gpu, CUresult result, const char *what)
{
    if (result != CUDA_SUCCESS)
        dc_device_fail(&gpu->device, "GPU %d: %s: %s (CUDA error %d)", gpu->handle, what,
                       explain(result), result);
    return result == CUDA_SUCCESS;
}

bool dc_gpu_enter(dc_gpu *gpu)
{
    gpu->is_idle = false;
    if (!gpu->device.failed &&
        dc_gpu_check(gpu, dc_cu.cuCtxSetCurrent(gpu->context), "cuCtxSetCurrent"))
        dc_queue_flush(gpu);
    return !gpu->device.failed;
}

static void gpu_join(dc_device *device)
{
    dc_gpu *gpu = (dc_gpu *)device;
    gpu->queue.n_before_fork = gpu->queue.launches.n;
    gpu->scratch_used = 0;
}

static void gpu_wait(dc_device *device)
{
    dc_gpu *gpu = (dc_gpu *)device;
    dc_error kept_by_the_device;
    if (gpu->comm)
        gpu->comm->calls->wait(gpu->comm, &kept_by_the_device);
    else if (!gpu->is_idle)
        gpu->is_idle = DC_CU(gpu, cuStreamSynchronize, gpu->stream);
}

static void *gpu_alloc(dc_device *device, size_t size)
{
    dc_gpu *gpu = (dc_gpu *)device;
    CUdeviceptr address = 0;
    char what[64];
    snprintf(what, sizeof what, "cannot allocate %zu MiB", DC_CEIL_DIV(size, 1 << 20));
    if (!dc_gpu_enter(gpu) || !dc_gpu_check(gpu, dc_cu.cuMemAlloc(&address, size), what))
        return NULL;
    return (void *)address; /* NOLINT(performance-no-int-to-ptr): the host never follows it */
}

/* A failed device keeps its memory until its context goes, since freeing might wait for ever. */
static void gpu_release(dc_device *device, void *memory)
{
    if (!device->failed) gpu_wait(device);
    dc_cublas_forget((dc_gpu *)device, memory);
    DC_CU((dc_gpu *)device, cuMemFree, (CUdeviceptr)memory);
}

static void gpu_fill(dc_device *device, void *memory, int byte, size_t size)
{
    dc_gpu *gpu = (dc_gpu *)device;
    DC_CU(gpu, cuMemsetD8Async, (CUdeviceptr)memory, (unsigned char)byte, size, gpu->stream);
}

/* The caller may reuse `from` at once. The driver has read pageable memory by the time that it
 * returns, but reads pinned memory only when the stream gets there. */
static void gpu_upload(dc_device *device, void *to, const void *from, size_t size)
{
    dc_gpu *gpu = (dc_gpu *)device;
    unsigned kind = 0;
    DC_CU(gpu, cuPointerGetAttributes, 1,
          &(CUpointer_attribute){ CU_POINTER_ATTRIBUTE_MEMORY_TYPE }, (void *[]){ &kind },
          (CUdeviceptr)from);
    if (DC_CU(gpu, cuMemcpyHtoDAsync, (CUdeviceptr)to, from, size, gpu->stream) &&
        kind == CU_MEMORYTYPE_HOST)
        gpu_wait(device);
}

/* A copy to pageable memory blocks, so whatever might hang is waited for first. */
static void gpu_download(dc_device *device, void *to, const void *from, size_t size)
{
    dc_gpu *gpu = (dc_gpu *)device;
    if (gpu->comm) gpu_wait(device);
    if (DC_CU(gpu, cuMemcpyDtoHAsync, to, (CUdeviceptr)from, size, gpu->stream))
        gpu->is_idle = DC_CU(gpu, cuStreamSynchronize, gpu->stream);
}

static void gpu_duplicate(dc_device *device, void *to, const void *from, size_t size)
{
    dc_gpu *gpu = (dc_gpu *)device;
    DC_CU(gpu, cuMemcpyDtoDAsync, (CUdeviceptr)to, (CUdeviceptr)from, size, gpu->stream);
}

/* There is nobody left to tell of a failure here. */
static void gpu_close(dc_device *device)
{
    dc_gpu *gpu = (dc_gpu *)device;
    dc_device_release(device, gpu->scratch.memory);
    dc_device_release(device, gpu->unpacked.memory);
    dc_device_release(device, gpu->arrivals.memory);
    if (gpu->context) {
        dc_cu.cuCtxSetCurrent(gpu->context);
        dc_cublas_close(gpu);
        dc_queue_release(gpu);
        if (gpu->stream) dc_cu.cuStreamDestroy(gpu->stream);
        for (int i = 0; i < DC_N_MODULES && gpu->modules[i]; i++)
            dc_cu.cuModuleUnload(gpu->modules[i]);
        dc_cu.cuDevicePrimaryCtxRelease(gpu->handle);
    }
    free(gpu);
}

bool dc_cuda_has_wgmma(const dc_device *device)
{
    return dc_streq(device->kernels, "sm_90") && !device->is_simulated;
}

/* A block gets more than 48 KiB of shared memory only if its kernel has asked. */
static void allow_shared(dc_gpu *gpu, dc_kernel first, dc_kernel last, int size)
{
    for (dc_kernel k = first; k <= last; k++)
        DC_CU(gpu, cuFuncSetAttribute, gpu->kernels[k],
              CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, size);
}

static void load_kernels(dc_gpu *gpu)
{
#define PLAIN_NAME(name) #name "_kernel",
#define TYPED_NAMES(name) #name "_fp32_kernel", #name "_fp16_kernel", #name "_bf16_kernel",
    static const char *const names[] = { DC_EACH_PLAIN_KERNEL(PLAIN_NAME)
                                             DC_EACH_TYPED_KERNEL(TYPED_NAMES) };
    const char *const images[DC_N_MODULES] = {
        dc_image_attention, dc_image_attention_mma, dc_image_elements, dc_image_experts,
        dc_image_gemv,      dc_image_latent,        dc_image_matmul,   dc_image_mma,
        dc_image_packed,    dc_image_prefill,       dc_image_rows,     dc_image_scan
    };
    for (int i = 0; i < DC_N_MODULES; i++)
        if (!DC_CU(gpu, cuModuleLoadData, &gpu->modules[i], images[i])) return;
    for (int k = 0; k < DC_N_KERNELS; k++) {
        CUresult result = CUDA_ERROR_NOT_FOUND;
        for (int i = 0; i < DC_N_MODULES && result == CUDA_ERROR_NOT_FOUND; i++)
            result = dc_cu.cuModuleGetFunction(&gpu->kernels[k], gpu->modules[i], names[k]);
        dc_gpu_check(gpu, result, names[k]);
    }
    allow_shared(gpu, DC_KERNEL_gemv_1, DC_KERNEL_gemv_4_bf16,
                 DC_GEMV_WARPS * DC_GEMV_RING(DC_GEMV_ROWS));
    allow_shared(gpu, DC_KERNEL_mma_small_fp16, DC_KERNEL_mma_large_bf16, DC_MMA_LARGE_RING);
    allow_shared(gpu, DC_KERNEL_attention_mma_fp16, DC_KERNEL_attention_mma_bf16,
                 DC_MMA_ATTENTION_SIZE(DC_MAX_HEAD_DIM));
}

static int attribute(dc_gpu *gpu, CUdevice_attribute which)
{
    int value = 0;
    dc_gpu_check(gpu, dc_cu.cuDeviceGetAttribute(&value, which, gpu->handle),
                 "cuDeviceGetAttribute");
    return value;
}

/* Ada's tensor cores sum as Ampere's do, and the B200's as Hopper's. Later ones are not known. */
static unsigned families_of(int major)
{
    return major == 8 ? 1U << DC_AMPERE : major == 9 || major == 10 ? 1U << DC_HOPPER : 0;
}

static dc_status start(dc_gpu *gpu, int ordinal, dc_error *err)
{
    dc_device *device = &gpu->device;
    size_t memory = 0;
    dc_gpu_check(gpu, dc_cu.cuDeviceGet(&gpu->handle, ordinal), "cuDeviceGet");
    dc_gpu_check(gpu, dc_cu.cuDeviceGetName(device->name, sizeof device->name, gpu->handle),
                 "cuDeviceGetName");
    dc_gpu_check(gpu, dc_cu.cuDeviceTotalMem(&memory, gpu->handle), "cuDeviceTotalMem");
    int major = attribute(gpu, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    device->families = families_of(major);
    snprintf(device->kernels, sizeof device->kernels, "sm_%d%d", major,
             attribute(gpu, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
    snprintf(device->details, sizeof device->details,
             "%d SMs, %zu MiB, driver for CUDA %d.%d, kernels from CUDA %d.%d",
             attribute(gpu, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT), memory >> 20,
             dc_cu.version / 1000, dc_cu.version % 1000 / 10, CUDA_VERSION / 1000,
             CUDA_VERSION % 1000 / 10);
    if (!device->failed && major < OLDEST_CAPABILITY) {
        dc_error_set(err, "%s is %s, and detcheck's kernels need sm_%d0 or later", device->name,
                     device->kernels, OLDEST_CAPABILITY);
        return DC_NOT_FOUND;
    }
    if (!device->failed)
        dc_gpu_check(gpu, dc_cu.cuDevicePrimaryCtxRetain(&gpu->context, gpu->handle),
                     "cuDevicePrimaryCtxRetain");
    if (DC_CU(gpu, cuStreamCreate, &gpu->stream, CU_STREAM_NON_BLOCKING)) load_kernels(gpu);
    return dc_device_wait(device, err);
}

dc_status dc_cuda_open(dc_device **out, int ordinal, dc_error *err)
{
    static const dc_backend backend = { .name = "cuda",
                                        .alloc = gpu_alloc,
                                        .release = gpu_release,
                                        .fill = gpu_fill,
                                        .upload = gpu_upload,
                                        .download = gpu_download,
                                        .duplicate = gpu_duplicate,
                                        .wait = gpu_wait,
                                        .join = gpu_join,
                                        .pack = dc_gpu_pack,
                                        .narrow = dc_gpu_narrow_result,
                                        .fuses = true,
                                        .close = gpu_close,
                                        .open_vendor = dc_cublas_open,
                                        .vendor_matmul = dc_cublas_matmul };
    *out = NULL;
    DC_TRY(dc_cuda_count(&(int){ 0 }, err));
    dc_gpu *gpu = dc_alloc(1, sizeof *gpu);
    gpu->device = (dc_device){ .backend = &backend,
                               .ops = &dc_ops_cuda,
                               .n_threads = 1,
                               .is_unproven = true,
                               .is_simulated = dc_cu.is_simulated };
    dc_status st = start(gpu, ordinal, err);
    if (st == DC_OK)
        *out = &gpu->device;
    else
        gpu_close(&gpu->device);
    return st;
}
