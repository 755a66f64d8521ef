/* Times our matmul beside the vendor's, on the linear layers of an 8B Llama in bf16.
 * Usage: bench-kernels [DIVISOR]   A divisor shrinks the shapes, to rehearse on the simulator. */
#include "base/clock.h"
#include "base/random.h"
#include "engine/placement.h"

#include <stdio.h>

/* Calls go round this many copies of the weights, so that no cache holds them. */
enum { N_COPIES = 4, N_ROUNDS = 5, MAX_ROWS = 2048 };

typedef struct {
    dc_device *device;
    dc_matrix weights[N_COPIES];
    float *x, *out;
    int rows;
} bench;

typedef enum { OWN, VENDOR, COPY } contestant;

static void queue(const bench *b, contestant who, int i)
{
    const dc_matrix *w = &b->weights[i % N_COPIES];
    dc_plan plan = dc_plan_matmul((dc_numerics){ 0, DC_BF16 }, b->rows, w->k);
    if (who == COPY) /* half of the weights, read and written */
        DC_RUN(b->device, copy, .out = b->out, .x = w->data, .rows = w->n / 2, .width = w->k / 2,
               .out_stride = w->k / 2, .x_stride = w->k / 2);
    else
        dc_device_matmul(b->device,
                         (dc_matmul_args){ b->out, b->x, .w = *w, .rows = b->rows, .n = w->n },
                         &plan, who == VENDOR);
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The median seconds of one call for each contestant. They take turns, after a round to warm up. */
static dc_status race(double *medians, const bench *b, dc_error *err)
{
    double seconds[COPY + 1][1 + N_ROUNDS];
    int n_calls = b->rows <= 32 ? 8 * N_COPIES : N_COPIES;
    for (int round = 0; round <= N_ROUNDS; round++) {
        for (contestant who = OWN; who <= COPY; who++) {
            double start = dc_seconds();
            for (int i = 0; i < n_calls; i++)
                queue(b, who, i);
            DC_TRY(dc_device_wait(b->device, err));
            seconds[who][round] = (dc_seconds() - start) / n_calls;
        }
    }
    for (contestant who = OWN; who <= COPY; who++) {
        qsort(seconds[who] + 1, N_ROUNDS, sizeof(double), ascending);
        medians[who] = seconds[who][1 + N_ROUNDS / 2];
    }
    return DC_OK;
}

static dc_status measure_layer(dc_device *device, const char *name, int n, int k, int max_rows,
                               dc_error *err)
{
    size_t count = (size_t)DC_MAX(n, max_rows) * k;
    float *values = dc_alloc(count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = dc_round((float)(dc_random_at(1, i) % 2001) / 1000 - 1, DC_BF16);
    bench b = { device, .x = dc_device_clone(device, values, sizeof *values * max_rows * k),
                .out = dc_device_alloc(device, sizeof *values * DC_MAX(max_rows, k) * n) };
    for (int i = 0; i < N_COPIES; i++)
        b.weights[i] =
            dc_matrix_load(device, &(dc_weights){ values, DC_FP32, n, k, k, 1 }, DC_BF16);
    free(values);

    dc_status st = DC_OK;
    for (b.rows = 1; b.rows <= max_rows && st == DC_OK; b.rows *= b.rows == 4 ? 8 : 4) {
        double s[COPY + 1], bytes = 2.0 * n * k;
        st = race(s, &b, err);
        if (st == DC_OK)
            printf("| %s %dx%d | %d | %.1f | %.1f | %.2f | %.2f | %.3g |\n", name, n, k, b.rows,
                   s[OWN] * 1e6, s[VENDOR] * 1e6, s[VENDOR] / s[OWN], s[COPY] / s[OWN],
                   bytes * b.rows / s[OWN] / 1e12);
    }
    for (int i = 0; i < N_COPIES; i++)
        dc_matrix_release(device, &b.weights[i]);
    dc_device_release(device, b.x);
    dc_device_release(device, b.out);
    return st;
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        int n, k;
    } layers[] = {
        { "q", 4096, 4096 }, { "k", 1024, 4096 }, { "up", 14336, 4096 }, { "down", 4096, 14336 }
    };
    int divisor = argc > 1 ? (int)strtol(argv[1], NULL, 10) : 1;
    dc_engine_settings settings = {
        .matmul = DC_MATMUL_VENDOR, .dtype = DC_BF16, .tuned = 1, .tp = 1
    };
    dc_placement placement = { 0 };
    dc_error err = { "the divisor must be from 1 to 512" };
    dc_status st =
        divisor >= 1 && divisor <= 512 ? dc_placement_open(&placement, &settings, &err) : DC_ERROR;
    if (st == DC_OK) {
        const dc_device *d = placement.devices.at[0];
        printf("%s%s; %s; %s\n\n", d->name,
               d->is_simulated ? " (SIMULATED: these times mean nothing)" : "", d->details,
               d->vendor);
        puts("| Layer | Rows | Invariant, us | Vendor, us | Speed against the vendor | Against a "
             "copy of as many bytes | TFLOP/s |\n|---|---|---|---|---|---|---|");
    }
    for (int i = 0; i < DC_COUNT(layers) && st == DC_OK; i++)
        st = measure_layer(placement.devices.at[0], layers[i].name, layers[i].n / divisor,
                           layers[i].k / divisor, MAX_ROWS / divisor, &err);
    if (st != DC_OK) fprintf(stderr, "bench-kernels: %s\n", err.message);
    dc_placement_release(&placement);
    return st == DC_OK ? 0 : 2;
}
