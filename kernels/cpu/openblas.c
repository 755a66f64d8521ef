/* The `vendor` matmul on a CPU: OpenBLAS's sgemm, on an fp32 copy of the weights. It is a subject
 * of study, never a reference: it picks its kernels by processor, shape and thread count. */
#include "base/library.h"
#include "kernels/cpu/internal.h"

#include <stdio.h>
#include <string.h>

enum { ROW_MAJOR = 101, AS_IT_IS = 111, TRANSPOSED = 112 }; /* CBLAS's numbers */

typedef struct {
    void (*cblas_sgemm)(int order, int a_form, int b_form, int m, int n, int k, float alpha,
                        const float *a, int lda, const float *b, int ldb, float beta, float *c,
                        int ldc);
    void (*openblas_set_num_threads)(int n);
    const char *(*openblas_get_config)(void);
    const char *(*openblas_get_corename)(void);
} library;

static library blas;

dc_status dc_openblas_open(dc_device *device, dc_error *err)
{
    static const dc_symbol symbols[] = {
        /* clang-format off */
        DC_SYMBOL(library, cblas_sgemm) DC_SYMBOL(library, openblas_set_num_threads)
        DC_SYMBOL(library, openblas_get_config) DC_SYMBOL(library, openblas_get_corename) { NULL },
        /* clang-format on */
    };
    if (!dc_library_open(&blas, "libopenblas.so.0", symbols, err))
        return dc_fail(err, "OpenBLAS cannot be opened; its package is libopenblas0 (%s)",
                       err->message);
    blas.openblas_set_num_threads(device->n_threads);
    char version[32] = "";
    sscanf(blas.openblas_get_config(), "%*s %31s", version);
    snprintf(device->vendor, sizeof device->vendor, "OpenBLAS %s (%.20s)", version,
             blas.openblas_get_corename());
    return DC_OK;
}

/* [n][k]. Looking every column up as an embedding works whatever the kernels' layout is. */
static const float *plain_copy(dc_device *device, const dc_matrix *w)
{
    dc_cpu *cpu = (dc_cpu *)device;
    for (int i = 0; i < cpu->plain_copies.n; i++)
        if (cpu->plain_copies.at[i].of == w->data) return cpu->plain_copies.at[i].values;
    int *columns = dc_alloc(w->n, sizeof *columns);
    for (int j = 0; j < w->n; j++)
        columns[j] = j;
    float *values = dc_device_alloc(device, sizeof *values * w->n * w->k);
    DC_RUN(device, embed, .out = values, .tokens = columns, .table = *w, .rows = w->n);
    dc_device_join(device);
    free(columns);
    if (values) DC_PUSH(cpu->plain_copies, (dc_plain_copy){ w->data, values });
    return values;
}

void dc_openblas_forget(dc_cpu *cpu, const void *memory)
{
    for (int i = 0; i < cpu->plain_copies.n; i++) {
        if (cpu->plain_copies.at[i].of != memory) continue;
        free(cpu->plain_copies.at[i].values);
        cpu->plain_copies.at[i] = cpu->plain_copies.at[--cpu->plain_copies.n];
        return;
    }
}

void dc_openblas_matmul(dc_device *device, const dc_matmul_args *a, dc_vendor_plan *plan)
{
    const float *w = plain_copy(device, &a->w);
    if (!w) return;
    int k = a->w.k;
    blas.cblas_sgemm(ROW_MAJOR, AS_IT_IS, TRANSPOSED, a->rows, a->n, k, 1, a->x, k,
                     w + (size_t)a->first * k, k, 0, a->out, a->n);
    for (float *row = a->out; row < a->out + (size_t)a->rows * a->n; row += a->n)
        for (int j = 0; j < a->n; j++)
            row[j] = dc_round(a->bias ? row[j] + a->bias[j] : row[j], a->w.dtype);
    *plan = (dc_vendor_plan){ .library = DC_OPENBLAS, .threads = device->n_threads };
}
