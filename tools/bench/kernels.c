/* Times our matmuls, on CUDA cores and on tensor cores, beside the vendor's and beside a plain
 * copy, on the linear layers of an 8B Llama in bf16. Each time is that of the whole op as a step
 * runs it, with fp32 results. Our tensor cores get x in 16 bits, as the op before leaves it; the
 * vendor's time includes both conversions. Usage: bench-kernels [DIVISOR]   A divisor shrinks the
 * shapes, to rehearse on the simulator. */
#include "base/clock.h"
#include "base/random.h"
#include "engine/placement.h"

#include <stdio.h>

/* Calls go round copies of the weights that add up to UNCACHED bytes, so that no cache holds them.
 */
enum { UNCACHED = 256 << 20, MAX_COPIES = 32, N_ROUNDS = 5, MAX_ROWS = 2048, MAX_DECODE_ROWS = 32 };

typedef struct {
    const char *name;
    int n, k;
} layer;

typedef struct {
    dc_device *device;
    dc_matrix weights[MAX_COPIES];
    int n_copies, n_queued;
    float *x, *out;
    dc_buffer narrow_x;
    int rows;
} bench;

typedef enum { CUDA_CORES, MMA_SYNC, VENDOR, COPY, N_CONTESTANTS } contestant;

static bool takes_part(const bench *b, contestant who)
{
    if (who == VENDOR) return *b->device->vendor;
    return who != MMA_SYNC || dc_device_family(b->device);
}

/* The copy moves as many bytes as the weights have: it reads one half, and writes the other. */
static void queue(bench *b, contestant who)
{
    const dc_matrix *w = &b->weights[b->n_queued++ % b->n_copies];
    dc_numerics numerics = { .dtype = w->dtype };
    if (who == MMA_SYNC) numerics.tensor_cores = dc_device_family(b->device);
    dc_plan plan = dc_plan_matmul(numerics, b->rows, w->k);
    size_t half = (size_t)w->n * w->k * dc_dtype_size(w->dtype) / 2;
    if (who == COPY)
        dc_device_duplicate(b->device, (char *)w->data + half, w->data, half);
    else
        dc_device_matmul(b->device,
                         (dc_matmul_args){ b->out, b->x, .w = *w, .rows = b->rows, .n = w->n,
                                           .narrow_x = b->narrow_x.memory },
                         &plan, who == VENDOR);
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The median seconds of one call for each contestant. They take turns, after a round to warm up. */
static dc_status race(double *medians, bench *b, dc_error *err)
{
    double seconds[N_CONTESTANTS][1 + N_ROUNDS];
    int n_calls = b->device->is_simulated ? 1 : b->rows <= MAX_DECODE_ROWS ? 64 : 8;
    int n_rounds = b->device->is_simulated ? 1 : N_ROUNDS;
    for (int round = 0; round <= n_rounds; round++) {
        for (contestant who = 0; who < N_CONTESTANTS; who++) {
            double start = dc_seconds();
            for (int i = 0; i < n_calls && takes_part(b, who); i++)
                queue(b, who);
            DC_TRY(dc_device_wait(b->device, err));
            seconds[who][round] = (dc_seconds() - start) / n_calls;
        }
    }
    for (contestant who = 0; who < N_CONTESTANTS; who++) {
        qsort(seconds[who] + 1, n_rounds, sizeof(double), ascending);
        medians[who] = seconds[who][1 + n_rounds / 2];
    }
    return DC_OK;
}

/* Opens the vendor's library, if there is one. */
static void introduce(dc_device *d)
{
    dc_error err;
    if (d->backend->open_vendor(d, &err) != DC_OK)
        printf("Going on without the vendor: %s\n", err.message);
    printf("%s%s; %s; %s; tensor cores: %s\n\n", d->name,
           d->is_simulated ? " (SIMULATED: these times mean nothing)" : "", d->details,
           *d->vendor ? d->vendor : "no vendor", dc_tensor_cores_names[dc_device_family(d)]);
    puts("| Layer | Rows | Matmul | us | GB/s of weights | TFLOP/s | Speed against a copy | "
         "Against the vendor |\n"
         "|---|---|---|---|---|---|---|---|");
}

static void print_race(const bench *b, layer l, const double *seconds)
{
    static const char *const names[] = { "CUDA cores", "mma.sync", "vendor" };
    double bytes = 2.0 * l.n * l.k, flops = 2.0 * l.n * l.k * b->rows;
    for (contestant who = 0; who < COPY; who++) {
        double s = seconds[who];
        if (!takes_part(b, who)) continue;
        printf("| %s %dx%d | %d | %s | %.1f | %.4g | %.3g | %.2f |", l.name, l.n, l.k, b->rows,
               names[who], s * 1e6, bytes / s / 1e9, flops / s / 1e12, seconds[COPY] / s);
        if (takes_part(b, VENDOR)) printf(" %.2f", seconds[VENDOR] / s);
        puts(" |");
    }
    fflush(stdout);
}

static dc_status measure_layer(dc_device *device, layer l, int max_rows, dc_error *err)
{
    size_t count = (size_t)DC_MAX(l.n, max_rows) * l.k, size = sizeof(uint16_t) * l.n * l.k;
    float *values = dc_alloc(count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = dc_round((float)(dc_random_at(1, i) % 2001) / 1000 - 1, DC_BF16);
    bench b = { device,
                .n_copies =
                    device->is_simulated ? 1 : (int)DC_MIN(DC_CEIL_DIV(UNCACHED, size), MAX_COPIES),
                .x = dc_device_clone(device, values, sizeof *values * max_rows * l.k),
                .out = dc_device_alloc(device, sizeof *values * max_rows * l.n) };
    for (int i = 0; i < b.n_copies; i++)
        b.weights[i] =
            dc_matrix_load(device, &(dc_weights){ values, DC_FP32, l.n, l.k, l.k, 1 }, DC_BF16);
    free(values);
    dc_device_narrow(device, &b.narrow_x, b.x, (size_t)max_rows * l.k, DC_BF16);

    dc_status st = DC_OK;
    for (b.rows = 1; b.rows <= max_rows && st == DC_OK; b.rows *= b.rows == 4 ? 8 : 4) {
        double seconds[N_CONTESTANTS];
        st = race(seconds, &b, err);
        if (st == DC_OK) print_race(&b, l, seconds);
    }
    for (int i = 0; i < b.n_copies; i++)
        dc_matrix_release(device, &b.weights[i]);
    dc_device_release(device, b.x);
    dc_device_release(device, b.narrow_x.memory);
    dc_device_release(device, b.out);
    return st;
}

int main(int argc, char **argv)
{
    static const layer layers[] = {
        { "q", 4096, 4096 }, { "k", 1024, 4096 }, { "up", 14336, 4096 }, { "down", 4096, 14336 }
    };
    int divisor = argc > 1 ? (int)strtol(argv[1], NULL, 10) : 1;
    dc_engine_settings settings = { DC_BACKEND_CUDA, .dtype = DC_BF16, .tp = 1 };
    dc_placement placement = { 0 };
    dc_error err = { "the divisor must be from 1 to 512" };
    dc_status st =
        divisor >= 1 && divisor <= 512 ? dc_placement_open(&placement, &settings, &err) : DC_ERROR;
    if (st == DC_OK) introduce(placement.devices.at[0]);
    for (int i = 0; i < DC_COUNT(layers) && st == DC_OK; i++)
        st = measure_layer(placement.devices.at[0],
                           (layer){ layers[i].name, layers[i].n / divisor, layers[i].k / divisor },
                           MAX_ROWS / divisor, &err);
    if (st != DC_OK) fprintf(stderr, "bench-kernels: %s\n", err.message);
    dc_placement_release(&placement);
    return st == DC_OK ? 0 : 2;
}
