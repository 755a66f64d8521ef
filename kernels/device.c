#include "kernels/device.h"

#include "kernels/matrix_cache.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void dc_device_fail(dc_device *device, const char *format, ...)
{
    if (device->failed) return;
    device->failed = true;
    va_list args;
    va_start(args, format);
    vsnprintf(device->error.message, sizeof device->error.message, format, args);
    va_end(args);
}

void dc_device_fork(dc_device *device)
{
    device->is_forked = device->backend->join != NULL;
}

void dc_device_join(dc_device *device)
{
    if (device->is_forked) device->backend->join(device);
    device->is_forked = false;
}

static bool is_ready(dc_device *device)
{
    dc_device_join(device);
    return !device->failed;
}

dc_status dc_device_wait(dc_device *device, dc_error *err)
{
    if (is_ready(device)) device->backend->wait(device);
    return device->failed ? dc_fail(err, "%s", device->error.message) : DC_OK;
}

void dc_device_close(dc_device *device)
{
    if (device) device->backend->close(device);
}

void *dc_device_alloc(dc_device *device, size_t size)
{
    void *memory = device->failed ? NULL : device->backend->alloc(device, size ? size : 1);
    if (device->fills || device->clears)
        dc_device_fill(device, memory, device->fills ? device->fill_byte : 0, size);
    return memory;
}

void dc_device_release(dc_device *device, void *memory)
{
    if (!memory) return;
    dc_device_join(device);
    device->backend->release(device, memory);
}

void dc_device_fill(dc_device *device, void *memory, int byte, size_t size)
{
    if (size && is_ready(device)) device->backend->fill(device, memory, byte, size);
}

void dc_device_upload(dc_device *device, void *to, const void *from, size_t size)
{
    if (size && is_ready(device)) device->backend->upload(device, to, from, size);
}

void dc_device_download(dc_device *device, void *to, const void *from, size_t size)
{
    if (size && is_ready(device)) device->backend->download(device, to, from, size);
}

void dc_device_duplicate(dc_device *device, void *to, const void *from, size_t size)
{
    if (size && is_ready(device)) device->backend->duplicate(device, to, from, size);
}

void *dc_device_clone(dc_device *device, const void *host, size_t size)
{
    void *memory = dc_device_alloc(device, size);
    dc_device_upload(device, memory, host, size);
    return memory;
}

void *dc_buffer_reserve(dc_device *device, dc_buffer *buffer, size_t size)
{
    if (buffer->memory && size <= buffer->size) return buffer->memory;
    dc_device_release(device, buffer->memory);
    buffer->size = DC_MAX(size, buffer->size + buffer->size / 2);
    buffer->memory = dc_device_alloc(device, buffer->size);
    return buffer->memory;
}

void *dc_device_narrow(dc_device *device, dc_buffer *copy, const float *x, size_t n, dc_dtype dtype)
{
    if (!device->backend->fuses) return NULL;
    void *memory = dc_buffer_reserve(device, copy, n * dc_dtype_size(dtype));
    if (is_ready(device)) device->backend->narrow(device, memory, x, n, dtype);
    return memory;
}

void dc_device_matmul(dc_device *device, dc_matmul_args args, dc_plan *plan, bool by_vendor)
{
    args.segment = plan->segment;
    args.partial = plan->partial;
    args.tensor_cores = plan->tensor_cores;
    plan->width = args.n;
    if (device->failed) return;
    if (by_vendor && !args.experts && args.rows && args.n &&
        args.w.k) { /* libraries refuse empty matrices */
        plan->segment = 0;
        plan->partial = DC_FP32;
        plan->tensor_cores = DC_NO_TENSOR_CORES;
        device->backend->vendor_matmul(device, &args, &plan->vendor);
    } else {
        device->ops->matmul(device, &args);
    }
}

size_t dc_matrix_fill(dc_device *device, dc_matrix *out, const dc_weights *weights)
{
    dc_packed plan;
    out->is_packed = dc_packer_plan(&plan, weights);
    if (!out->is_packed) return device->ops->load_matrix(device, out, weights);
    out->data = dc_device_alloc(device, plan.size);
    if (is_ready(device)) device->backend->pack(device, out->data, &plan, weights);
    return plan.size;
}

dc_matrix dc_matrix_load(dc_device *device, const dc_weights *weights, dc_dtype dtype)
{
    dc_matrix matrix = { .n = weights->n, .k = weights->k, .dtype = dtype };
    if (device->failed) return matrix;
    if (device->matrix_cache) return dc_matrix_cache_borrow(device, weights, dtype);
    dc_matrix_fill(device, &matrix, weights);
    return matrix;
}

void dc_matrix_release(dc_device *device, dc_matrix *matrix)
{
    if (device && !device->matrix_cache) { /* another process's rank has no device */
        dc_device_release(device, matrix->data);
        free(matrix->host);
    }
    *matrix = (dc_matrix){ 0 };
}
