/* device.h: a back end is one table of memory calls and ops, and a device is an instance of one.
 *
 * Work is queued in order and may run later. So calls return nothing: a device keeps its first
 * failure, does no more work after it, and reports it from dc_device_wait. One thread drives it. */
#ifndef DC_DEVICE_H
#define DC_DEVICE_H

#include "base/status.h"
#include "kernels/packer.h"
#include "kernels/plan.h"

typedef struct dc_device dc_device;
typedef struct dc_matrix_cache dc_matrix_cache;

typedef struct {
#define DC_OP_SLOT(name) void (*name)(dc_device * device, const dc_##name##_args *args);
    DC_EACH_OP(DC_OP_SLOT)
#undef DC_OP_SLOT
    /* Copies weights to the device. `out` has its shape and dtype already. Returns the size of its
     * data, all of which it has written. */
    size_t (*load_matrix)(dc_device *device, dc_matrix *out, const dc_weights *weights);
} dc_ops;

typedef struct {
    const char *name;
    void *(*alloc)(dc_device *device, size_t size); /* contents undefined; NULL if it fails */
    void (*release)(dc_device *device, void *memory);
    void (*fill)(dc_device *device, void *memory, int byte, size_t size);
    void (*upload)(dc_device *device, void *to, const void *from, size_t size);
    void (*download)(dc_device *device, void *to, const void *from, size_t size);  /* waits */
    void (*duplicate)(dc_device *device, void *to, const void *from, size_t size); /* within it */
    void (*wait)(dc_device *device);
    void (*join)(dc_device *device); /* NULL if it runs all ops in order anyway */
    void (*close)(dc_device *device);
    /* Fills its memory at `to` with the packed matrix of that plan. */
    void (*pack)(dc_device *device, void *to, const dc_packed *plan, const dc_weights *weights);

    /* Whether it makes one kernel of several ops. Only then does it have `narrow`. */
    bool fuses;
    void (*narrow)(dc_device *device, void *to, const float *x, size_t n, dc_dtype dtype);

    /* The vendor's library, once it is open, multiplies in an order of its own. */
    dc_status (*open_vendor)(dc_device *device, dc_error *err);
    void (*vendor_matmul)(dc_device *device, const dc_matmul_args *args, dc_vendor_plan *plan);
} dc_backend;

/* Device memory that keeps its size between uses. Zeroed is empty. */
typedef struct {
    void *memory;
    size_t size;
} dc_buffer;

struct dc_device {
    const dc_backend *backend;
    const dc_ops *ops;
    char name[128];    /* of the hardware */
    char details[128]; /* of it and its driver, or "" */
    char kernels[16];  /* which of the back end's kernels run: "avx2", "sm_90" */
    char vendor[80];   /* the library and its version, once it is open */
    unsigned families; /* bit 1 << family for the tensor cores that it has or can imitate */
    bool is_simulated;
    bool is_unproven; /* the tests run its kernels on an emulator only */
    bool fills;       /* fresh memory, with `fill_byte` */
    int fill_byte;
    bool clears;                   /* fresh memory that it does not fill */
    dc_matrix_cache *matrix_cache; /* that owns its matrices, or NULL */
    int n_threads;                 /* host threads that run kernels */
    long n_shared_calls;           /* ops whose work was divided among those */
    bool is_forked;                /* see dc_device_fork */
    bool is_unfused;               /* it gives each op its own kernel, even if it could fuse them */
    bool uses_graphs;              /* a GPU launches what is queued as one CUDA graph */
    long n_fused_ops;              /* that ran in the kernel of another */
    long n_graph_launches;
    bool failed;
    dc_error error;
};

static inline bool dc_device_has(const dc_device *device, dc_tensor_cores family)
{
    return device->families >> family & 1;
}

/* A GPU's own family; DC_NO_TENSOR_CORES if we know none. */
static inline dc_tensor_cores dc_device_family(const dc_device *gpu)
{
    return gpu->families ? (dc_tensor_cores)__builtin_ctz(gpu->families) : DC_NO_TENSOR_CORES;
}

/* Queues an op: DC_RUN(device, add, .out = c, .a = a, .b = b, .n = n). */
#define DC_RUN(device, op, ...)                                                                   \
    do {                                                                                          \
        if (!(device)->failed) (device)->ops->op(device, &(const dc_##op##_args){ __VA_ARGS__ }); \
    } while (0)

void dc_device_fail(dc_device *device, const char *format, ...) DC_PRINTF(2, 3);
dc_status dc_device_wait(dc_device *device, dc_error *err);
void dc_device_close(dc_device *device); /* accepts NULL; release its memory first */

/* Promises that no op touches what another writes, until the next join, so that they may run side
 * by side. Every call that waits, moves bytes or releases memory joins first. */
void dc_device_fork(dc_device *device);
void dc_device_join(dc_device *device);

void *dc_device_alloc(dc_device *device, size_t size);
void dc_device_release(dc_device *device, void *memory); /* accepts NULL */
void dc_device_fill(dc_device *device, void *memory, int byte, size_t size);
void dc_device_upload(dc_device *device, void *to, const void *from, size_t size);
void dc_device_download(dc_device *device, void *to, const void *from, size_t size);
void dc_device_duplicate(dc_device *device, void *to, const void *from, size_t size);
void *dc_device_clone(dc_device *device, const void *host, size_t size); /* alloc and upload */

/* Queues a copy of `x`, packed in `dtype`, for a matmul's `narrow_x`. Returns the copy, or NULL on
 * a back end that has no use for one. */
void *dc_device_narrow(dc_device *device, dc_buffer *copy, const float *x, size_t n,
                       dc_dtype dtype);

/* At least `size` bytes. Growing loses the contents. */
void *dc_buffer_reserve(dc_device *device, dc_buffer *buffer, size_t size);

/* Queues a matmul by `plan`, or by the vendor's library, which then rewrites the plan. Experts
 * always take our own kernels. */
void dc_device_matmul(dc_device *device, dc_matmul_args args, dc_plan *plan, bool by_vendor);

dc_matrix dc_matrix_load(dc_device *device, const dc_weights *weights, dc_dtype dtype);
size_t dc_matrix_fill(dc_device *device, dc_matrix *out,
                      const dc_weights *weights); /* as load_matrix */
void dc_matrix_release(dc_device *device, dc_matrix *matrix);

#endif
