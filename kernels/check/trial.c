#include "kernels/check/trial.h"

#include "kernels/cpu/cpu.h"

#include <assert.h>

enum { GUARD_WORDS = 64 }; /* after the output, to catch a kernel that writes past its end */

void *dc_trial_host(dc_trial *trial, size_t count, size_t size)
{
    void *memory = dc_alloc(count, size);
    DC_PUSH(trial->host_memory, memory);
    return memory;
}

float *dc_trial_values(dc_trial *trial, size_t count, float amplitude)
{
    static const float extremes[] = { 0.0f,   -0.0f,   INFINITY, -INFINITY, -NAN,   1e-40f,
                                      -3e-8f, 65504.f, -3e38f,   88.5f,     -87.5f, 6.1e-5f };
    if (trial->flags & DC_CASE_TINY) amplitude *= 0x1p-66f;
    float *values = dc_trial_host(trial, count, sizeof *values);
    for (size_t i = 0; i < count; i++) {
        float x = (float)dc_random_int(&trial->random, -(1 << 23), 1 << 23) * 0x1p-23f * amplitude;
        if (trial->flags & DC_CASE_SPREAD) x = ldexpf(x, -dc_random_int(&trial->random, 0, 24));
        if (trial->flags & DC_CASE_EXTREME && dc_random_int(&trial->random, 0, 199) == 0)
            x = extremes[dc_random_int(&trial->random, 0, DC_COUNT(extremes) - 1)];
        values[i] = dc_round(x, trial->dtype);
    }
    return values;
}

void *dc_trial_upload(dc_trial *trial, const void *host, size_t count, size_t size)
{
    if (!host) return NULL;
    void *memory = dc_device_clone(trial->device, host, count * size);
    DC_PUSH(trial->device_memory, memory);
    return memory;
}

void *dc_trial_dirty(dc_trial *trial, size_t size)
{
    void *memory = dc_device_alloc(trial->device, size);
    dc_device_fill(trial->device, memory, 0xff, size);
    DC_PUSH(trial->device_memory, memory);
    return memory;
}

dc_matrix dc_trial_matrix(dc_trial *trial, const float *columns, int n, int k)
{
    dc_weights weights = { columns, DC_FP32, n, k, .n_stride = k, .k_stride = 1 };
    dc_matrix matrix = dc_matrix_load(trial->device, &weights, trial->dtype);
    DC_PUSH(trial->device_memory, matrix.data);
    DC_PUSH(trial->host_memory, matrix.host);
    return matrix;
}

float *dc_trial_output(dc_trial *trial, size_t n_words)
{
    trial->n_out = n_words + GUARD_WORDS;
    trial->out = dc_trial_dirty(trial, trial->n_out * sizeof(float));
    trial->exact = dc_trial_host(trial, trial->n_out, sizeof(dc_exact));
    for (size_t i = 0; i < trial->n_out; i++)
        trial->exact[i].bound = INFINITY;
    return trial->out;
}

/* Returns the output, on the host. */
static const float *run(dc_trial *trial, const dc_case *c)
{
    c->run(trial, c->shape);
    float *out = dc_trial_host(trial, trial->n_out, sizeof *out);
    dc_device_download(trial->device, out, trial->out, trial->n_out * sizeof *out);
    return out;
}

static void release(dc_trial *trial)
{
    for (int i = 0; i < trial->device_memory.n; i++)
        dc_device_release(trial->device, trial->device_memory.at[i]);
    for (int i = 0; i < trial->host_memory.n; i++)
        free(trial->host_memory.at[i]);
    free(trial->device_memory.at);
    free(trial->host_memory.at);
}

static dc_status judge(const dc_trial *trial, const float *got, const float *want, dc_error *err)
{
    for (size_t i = 0; i < trial->n_out; i++) {
        dc_exact exact = trial->exact[i];
        bool bounded = !(trial->flags & DC_CASE_EXTREME) && !isinf(exact.bound);
        if (dc_bits(got[i]) != dc_bits(want[i]))
            return dc_fail(err, "element %zu is %.9g (0x%08x), and the reference has %.9g (0x%08x)",
                           i, got[i], dc_bits(got[i]), want[i], dc_bits(want[i]));
        if (bounded && !dc_exact_admits(exact, got[i]))
            return dc_fail(err, "element %zu is %.9g, and fp64 gives %.12g within %.3g", i, got[i],
                           exact.value, exact.bound);
    }
    return DC_OK;
}

static dc_status try_case(dc_device *device, const dc_case *c, dc_dtype dtype,
                          dc_tensor_cores family, dc_error *err)
{
    dc_trial tested = { device, dtype, family, c->flags, .random = { 1 } };
    dc_trial reference = tested;
    DC_TRY(dc_cpu_open(&reference.device, DC_ISA_SCALAR, 1, err));
    const float *got = run(&tested, c),
                *want = c->flags & DC_CASE_VENDOR ? got : run(&reference, c);
    dc_status st = dc_device_wait(device, err);
    if (st == DC_OK) st = dc_device_wait(reference.device, err);
    if (st == DC_OK) st = judge(&tested, got, want, err);
    if (st != DC_OK)
        dc_error_set(err, "%s (%s, %s%s%s): %s", c->op, c->name, dc_dtype_names[dtype],
                     family ? ", " : "", family ? dc_tensor_cores_names[family] : "", err->message);
    release(&tested);
    release(&reference);
    dc_device_close(reference.device);
    return st;
}

bool dc_case_applies(const dc_case *c, const dc_device *device, dc_dtype dtype)
{
    return !(c->flags & DC_CASE_MMA) || (dtype != DC_FP32 && device->families);
}

dc_status dc_check_case(dc_device *device, const dc_case *c, dc_dtype dtype, dc_error *err)
{
    assert(dc_case_applies(c, device, dtype));
    if (!(c->flags & DC_CASE_MMA)) return try_case(device, c, dtype, DC_NO_TENSOR_CORES, err);
    for (dc_tensor_cores family = DC_AMPERE; family < DC_N_FAMILIES; family++)
        if (dc_device_has(device, family)) DC_TRY(try_case(device, c, dtype, family, err));
    return DC_OK;
}

dc_status dc_check_briefly(dc_device *device, dc_numerics numerics, bool with_vendor, dc_error *err)
{
    for (const dc_case *c = dc_cases; c < dc_cases + dc_n_cases; c++) {
        dc_tensor_cores family =
            c->flags & DC_CASE_MMA ? numerics.tensor_cores : DC_NO_TENSOR_CORES;
        bool is_used =
            c->flags & DC_CASE_MMA ? family : with_vendor || !(c->flags & DC_CASE_VENDOR);
        if (c->flags & DC_CASE_QUICK && is_used)
            DC_TRY(try_case(device, c, numerics.dtype, family, err));
    }
    return DC_OK;
}
