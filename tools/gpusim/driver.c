/* The part of libcuda.so.1 that detcheck calls. It is stricter than the real one: work needs a
 * stream of the current context, nothing runs until something waits for it, and every misuse is a
 * fault that stays. */
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include "base/text.h"
#include "tools/gpusim/driver.h"
#include "tools/gpusim/memory.h"
#include "tools/gpusim/warp.h"

#include <stdarg.h>
#include <stdio.h>

enum {
    MAX_DEVICES = 16,
    USUAL_SHARED_BYTES = 48 << 10,
    MAX_SHARED_BYTES = 99 << 10 /* sm_86 and sm_89 have least */
};

typedef struct {
    gpusim_work *work;
    void *context;
} queued;

struct CUstream_st {
    int device;
    DC_LIST(queued) queue;
    int n_done;
    bool is_advancing;
};

struct CUctx_st {
    int n_retained;
    DC_LIST(CUstream) streams;
};

struct CUfunc_st {
    kernel *kernel;
    int device;
    int max_dynamic_shared; /* 0 until it is set */
};

struct CUmod_st {
    char *text;
    kernels kernels;
    struct CUfunc_st *functions;
};

static struct {
    int n_devices; /* 0 before cuInit */
    struct CUctx_st contexts[MAX_DEVICES];
    CUcontext current;
    uint64_t seed;
    gpusim_counts counts;
    size_t counts_from; /* 0 for never */
    bool only_counts;
    CUresult fault;
    char message[1024];
} sim;

const char *gpusim_fault(void)
{
    return sim.message;
}

CUresult gpusim_fail(CUresult code, const char *format, ...)
{
    if (sim.fault) return sim.fault;
    va_list args;
    va_start(args, format);
    vsnprintf(sim.message, sizeof sim.message, format, args);
    va_end(args);
    return sim.fault = code;
}

gpusim_counts gpusim_count(void)
{
    return sim.counts;
}

void gpusim_only_count_from(size_t size)
{
    sim.counts_from = size;
}

#define REQUIRE(condition, code, ...)                            \
    do {                                                         \
        if (sim.fault) return sim.fault;                         \
        if (!(condition)) return gpusim_fail(code, __VA_ARGS__); \
    } while (0)
#define REQUIRE_DEVICE(device)                                                    \
    REQUIRE((device) >= 0 && (device) < sim.n_devices, CUDA_ERROR_INVALID_DEVICE, \
            "%s: no such device", __func__)
#define REQUIRE_CONTEXT()                                                      \
    REQUIRE(sim.current &&sim.current->n_retained, CUDA_ERROR_INVALID_CONTEXT, \
            "%s: no context is current", __func__)
#define REQUIRE_STREAM(stream)                                                            \
    REQUIRE(sim.current &&gpusim_stream_device(stream) == gpusim_current_device(),        \
            CUDA_ERROR_INVALID_HANDLE, "%s: that is not a stream of the current context", \
            __func__)
#define REQUIRE_MEMORY(address, size)                                                      \
    REQUIRE(memory_find(gpusim_current_device(), address, size), CUDA_ERROR_INVALID_VALUE, \
            "%s: the device address is %s", __func__,                                      \
            memory_explain(gpusim_current_device(), address))

static long from_environment(const char *name, long fallback)
{
    const char *value = getenv(name);
    return value && *value ? strtol(value, NULL, 10) : fallback;
}

static int capability(void)
{
    return (int)from_environment("GPUSIM_CAPABILITY", 80);
}

CUresult cuInit(unsigned flags)
{
    sim.n_devices = (int)DC_MIN(from_environment("GPUSIM_DEVICES", 4), MAX_DEVICES);
    sim.seed = (uint64_t)from_environment("GPUSIM_SEED", 1) << 40;
    if (dc_streq(getenv("CUDA_VISIBLE_DEVICES"), "")) sim.n_devices = 0;
    if (sim.n_devices && dc_streq(getenv("GPUSIM_FAULT"), "broken-driver"))
        return gpusim_fail(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,
                           "its kernel module is of another version");
    return sim.n_devices > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int *version)
{
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text)
{
    *text = error == CUDA_ERROR_NO_DEVICE       ? "the simulator has no device"
            : error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory"
                                                : sim.message;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count)
{
    REQUIRE_DEVICE(0);
    *count = sim.n_devices;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    REQUIRE_DEVICE(ordinal);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device)
{
    REQUIRE_DEVICE(device);
    snprintf(name, size, "gpusim");
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *size, CUdevice device)
{
    REQUIRE_DEVICE(device);
    *size = (size_t)from_environment("GPUSIM_MEMORY_MB", 16384) << 20;
    return CUDA_SUCCESS;
}

/* Allocations do not count against each other. */
CUresult cuMemGetInfo(size_t *unused, size_t *total)
{
    REQUIRE_CONTEXT();
    cuDeviceTotalMem(total, gpusim_current_device());
    *unused = *total;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    REQUIRE_DEVICE(device);
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = capability() / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = capability() % 10; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 1; break;
    default:
        return gpusim_fail(CUDA_ERROR_NOT_SUPPORTED, "attribute %d is not simulated", attribute);
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    REQUIRE_DEVICE(device);
    *context = &sim.contexts[device];
    (*context)->n_retained++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device)
{
    REQUIRE_DEVICE(device);
    REQUIRE(sim.contexts[device].n_retained > 0, CUDA_ERROR_INVALID_CONTEXT,
            "the context was released too often");
    sim.contexts[device].n_retained--;
    sim.only_counts = false;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context)
{
    sim.current = context;
    return CUDA_SUCCESS;
}

int gpusim_current_device(void)
{
    return sim.current ? (int)(sim.current - sim.contexts) : -1;
}

int gpusim_stream_device(CUstream stream)
{
    return stream ? stream->device : -1;
}

void gpusim_enqueue(CUstream stream, gpusim_work *work, void *context)
{
    DC_PUSH(stream->queue, (queued){ work, context });
}

/* After a fault, work is dropped. */
void gpusim_advance(CUstream stream)
{
    if (stream->is_advancing) return;
    stream->is_advancing = true;
    for (; stream->n_done < stream->queue.n; stream->n_done++) {
        queued next = stream->queue.at[stream->n_done];
        if (!sim.fault && !sim.only_counts && !next.work(next.context)) break;
        free(next.context);
    }
    if (stream->n_done == stream->queue.n) stream->n_done = stream->queue.n = 0;
    stream->is_advancing = false;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
    REQUIRE_CONTEXT();
    *stream = dc_alloc(1, sizeof **stream);
    (*stream)->device = gpusim_current_device();
    DC_PUSH(sim.current->streams, *stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream)
{
    REQUIRE_STREAM(stream);
    sim.counts.waits++;
    gpusim_advance(stream);
    return sim.fault ? sim.fault : stream->queue.n ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream)
{
    CUresult result = cuStreamQuery(stream);
    return result == CUDA_ERROR_NOT_READY
               ? gpusim_fail(CUDA_ERROR_LAUNCH_TIMEOUT, "this wait would never end")
               : result;
}

/* The handle stays known, so that a later use is a fault and not a crash. */
CUresult cuStreamDestroy(CUstream stream)
{
    REQUIRE_STREAM(stream);
    gpusim_advance(stream);
    stream->device = -1;
    return sim.fault;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size)
{
    REQUIRE_CONTEXT();
    REQUIRE(size > 0, CUDA_ERROR_INVALID_VALUE, "cuMemAlloc of 0 bytes");
    bool fits = size <= (size_t)from_environment("GPUSIM_MEMORY_MB", 16384) << 20;
    sim.only_counts |= sim.counts_from && size >= sim.counts_from;
    *address =
        fits ? (sim.only_counts ? memory_pretend : memory_alloc)(gpusim_current_device(), size) : 0;
    return *address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

/* The real one may wait for queued work, but does not promise to. */
CUresult cuMemFree(CUdeviceptr address)
{
    REQUIRE_CONTEXT();
    REQUIRE_MEMORY(address, 1);
    REQUIRE(memory_offset(address) == 0, CUDA_ERROR_INVALID_VALUE,
            "cuMemFree of the middle of an allocation");
    memory_free(address);
    return CUDA_SUCCESS;
}

typedef struct {
    int device;
    CUdeviceptr address;
    size_t size;
    void *host;         /* of a download */
    int fill;           /* a byte, or -1 */
    CUdeviceptr source; /* of a copy within the device */
    const void *pinned; /* the source of an upload that is read only when it runs */
} transfer;             /* any other upload's bytes follow it */

static bool run_transfer(void *context)
{
    const transfer *t = context;
    const allocation *a = memory_find(t->device, t->address, t->size);
    const allocation *source = t->source ? memory_find(t->device, t->source, t->size) : a;
    if (!a || !source)
        return gpusim_fail(CUDA_ERROR_ILLEGAL_ADDRESS,
                           "memory was freed before a queued transfer ran");
    unsigned char *bytes = a->bytes + memory_offset(t->address);
    if (t->fill >= 0)
        memset(bytes, t->fill, t->size);
    else if (t->pinned)
        memcpy(bytes, t->pinned, t->size);
    else if (t->source)
        memcpy(bytes, source->bytes + memory_offset(t->source), t->size);
    else
        memcpy(t->host ? t->host : bytes, t->host ? bytes : (const void *)(t + 1), t->size);
    return true;
}

/* `staged` is pageable memory, which the driver reads before the call returns. */
static CUresult enqueue_transfer(CUstream stream, transfer t, const void *staged)
{
    REQUIRE_STREAM(stream);
    REQUIRE_MEMORY(t.address, t.size);
    if (sim.only_counts) return CUDA_SUCCESS;
    transfer *copy = dc_alloc(1, sizeof t + (staged ? t.size : 0));
    *copy = t;
    copy->device = stream->device;
    if (staged) memcpy(copy + 1, staged, t.size);
    gpusim_enqueue(stream, run_transfer, copy);
    return CUDA_SUCCESS;
}

static struct {
    uintptr_t start;
    size_t size;
} pinned;

CUresult cuMemHostRegister(void *memory, size_t size, unsigned flags)
{
    REQUIRE(!pinned.size, CUDA_ERROR_NOT_SUPPORTED, "only one pinned range is simulated");
    pinned.start = (uintptr_t)memory;
    pinned.size = size;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned n, CUpointer_attribute *attributes, void **values,
                                CUdeviceptr address)
{
    REQUIRE(n == 1 && *attributes == CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CUDA_ERROR_NOT_SUPPORTED,
            "only the type of host memory is simulated");
    *(unsigned *)*values = address - pinned.start < pinned.size ? CU_MEMORYTYPE_HOST : 0;
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream)
{
    if ((uintptr_t)from - pinned.start < pinned.size)
        return enqueue_transfer(stream, (transfer){ 0, to, size, NULL, -1, .pinned = from }, NULL);
    return enqueue_transfer(stream, (transfer){ 0, to, size, NULL, -1 }, from);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream)
{
    return enqueue_transfer(stream, (transfer){ 0, from, size, to, -1 }, NULL);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
    REQUIRE_MEMORY(from, size);
    return enqueue_transfer(stream, (transfer){ 0, to, size, NULL, -1, from }, NULL);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t size, CUstream stream)
{
    return enqueue_transfer(stream, (transfer){ 0, to, size, NULL, byte }, NULL);
}

/* An image is PTX, or a fat binary that holds it uncompressed. */
static const char *ptx_of(const void *image)
{
    struct {
        uint32_t magic;
        uint16_t version, header_size;
        uint64_t size;
    } header;
    if (memcmp(image, "\x50\xed\x55\xba", 4) != 0) return image;
    memcpy(&header, image, sizeof header);
    return memmem(image, header.header_size + header.size, "\n.version ", strlen("\n.version "));
}

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    REQUIRE_CONTEXT();
    const char *text = ptx_of(image);
    REQUIRE(text, CUDA_ERROR_NO_BINARY_FOR_GPU, "the image holds no uncompressed PTX");
    CUmodule m = *module = dc_alloc(1, sizeof **module);
    m->text = dc_strdup(text);
    dc_error err;
    REQUIRE(ptx_find_kernels(&m->kernels, m->text, &err) == DC_OK, CUDA_ERROR_INVALID_PTX, "%s",
            err.message);
    m->functions = dc_alloc(m->kernels.n, sizeof *m->functions);
    for (int i = 0; i < m->kernels.n; i++)
        m->functions[i] = (struct CUfunc_st){ &m->kernels.at[i], gpusim_current_device() };
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module)
{
    for (int i = 0; sim.current && i < sim.current->streams.n; i++)
        gpusim_advance(sim.current->streams.at[i]);
    ptx_release(&module->kernels);
    free(module->functions);
    free(module->text);
    free(module);
    return sim.fault;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
{
    REQUIRE_CONTEXT();
    for (int i = 0; i < module->kernels.n; i++) {
        *function = &module->functions[i];
        if (dc_streq(module->kernels.at[i].name, name)) return CUDA_SUCCESS;
    }
    return CUDA_ERROR_NOT_FOUND;
}

typedef struct {
    launch launch;
    unsigned char params[];
} queued_launch;

static bool run_launch(void *context)
{
    launch_run(context, sim.seed += 1 << 20);
    return true;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value)
{
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CUDA_ERROR_NOT_SUPPORTED,
            "attribute %d is not simulated", attribute);
    function->max_dynamic_shared = value;
    return CUDA_SUCCESS;
}

CUresult launch_check(const CUDA_KERNEL_NODE_PARAMS *p, size_t *param_size)
{
    kernel *k = p->func->kernel;
    dc_error err;
    uint64_t n_threads = (uint64_t)p->blockDimX * p->blockDimY * p->blockDimZ;
    REQUIRE(p->func->device == gpusim_current_device(), CUDA_ERROR_INVALID_HANDLE,
            "%s was loaded in another context", k->name);
    REQUIRE(ptx_parse(k, &err) == DC_OK, CUDA_ERROR_INVALID_PTX, "%s", err.message);
    REQUIRE(n_threads > 0 && n_threads <= (uint64_t)k->max_threads && p->blockDimZ <= 64,
            CUDA_ERROR_INVALID_VALUE, "%s: too many threads, or none: %llu, and its limit is %d",
            k->name, (unsigned long long)n_threads, k->max_threads);
    REQUIRE(p->gridDimX && p->gridDimY && p->gridDimZ && p->gridDimX <= INT32_MAX &&
                p->gridDimY <= 65535 && p->gridDimZ <= 65535,
            CUDA_ERROR_INVALID_VALUE, "%s: (%u, %u, %u) is not a valid grid", k->name, p->gridDimX,
            p->gridDimY, p->gridDimZ);
    long fixed = 4L * k->n_shared_words, asked = p->func->max_dynamic_shared;
    REQUIRE(fixed <= USUAL_SHARED_BYTES && fixed + asked <= MAX_SHARED_BYTES &&
                p->sharedMemBytes <= (asked ? asked : USUAL_SHARED_BYTES - fixed),
            CUDA_ERROR_INVALID_VALUE, "%s has too much shared memory", k->name);
    REQUIRE(p->kernelParams && !p->extra, CUDA_ERROR_NOT_SUPPORTED,
            "%s: that kind of launch is not simulated", k->name);
    *param_size = k->param_size;
    return CUDA_SUCCESS;
}

CUresult launch_enqueue(CUstream stream, const CUDA_KERNEL_NODE_PARAMS *p)
{
    REQUIRE_STREAM(stream);
    size_t param_size = 0;
    if (launch_check(p, &param_size)) return sim.fault;
    bool is_hopper = (capability() >= 90) != dc_streq(getenv("GPUSIM_FAULT"), "other-tensor-cores");
    queued_launch *q = dc_alloc(1, sizeof *q + param_size);
    q->launch = (launch){ p->func->kernel,
                          stream->device,
                          { p->gridDimX, p->gridDimY, p->gridDimZ },
                          { p->blockDimX, p->blockDimY, p->blockDimZ },
                          q->params,
                          is_hopper,
                          .dynamic_shared = p->sharedMemBytes };
    memcpy(q->params, p->kernelParams[0], param_size);
    gpusim_enqueue(stream, run_launch, q);
    sim.counts.kernels++;
    return CUDA_SUCCESS;
}

gpusim_counts *driver_counts(void)
{
    return &sim.counts;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned x, unsigned y, unsigned z, unsigned dynamic_shared,
                        CUstream stream, void **params, void **extra)
{
    sim.counts.launches++;
    return launch_enqueue(stream,
                          &(CUDA_KERNEL_NODE_PARAMS){ function, grid_x, grid_y, grid_z, x, y, z,
                                                      dynamic_shared, params, extra });
}

int gpusim_check_ptx(const char *text)
{
    kernels list = { 0 };
    dc_error err;
    dc_status st = ptx_find_kernels(&list, text, &err);
    for (int i = 0; i < list.n && st == DC_OK; i++) {
        st = ptx_parse(&list.at[i], &err);
        if (st == DC_OK && list.at[i].has_float_atomics)
            st = dc_fail(&err, "%s has float atomics, whose order varies", list.at[i].name);
    }
    int n = list.n;
    ptx_release(&list);
    if (st != DC_OK) gpusim_fail(CUDA_ERROR_INVALID_PTX, "%s", err.message);
    return st == DC_OK ? n : -1;
}
