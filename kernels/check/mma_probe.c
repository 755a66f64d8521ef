#include "kernels/check/mma_probe.h"

#include "base/random.h"
#include "kernels/cuda/cuda.h"

#include <math.h>
#include <string.h>

const char *const dc_mma_instruction_names[] = { "mma.sync", "wgmma" };

enum { N_TILES = 4, N_RESULTS = N_TILES * DC_PROBE_ROWS * DC_PROBE_COLUMNS };

/* Random values of either sign, with exponents from `low` to `high`. */
typedef struct {
    int low, high;
    int percent_zero;
} range;

/* Each brings out other rules of tensor_cores.h. */
static const struct {
    const char *name;
    dc_dtype dtype;
    range a, b, c;
} probes[] = {
    { "like-sizes", DC_FP16, { -1, 1 }, { -1, 1 }, { -2, 2 } },
    { "like-sizes", DC_BF16, { -1, 1 }, { -1, 1 }, { -4, 2 } },
    { "all-sizes", DC_FP16, { -12, 0 }, { -12, 0 }, { -24, 2 } },
    { "all-sizes", DC_BF16, { -12, 0 }, { -12, 0 }, { -24, 2 } },
    { "zeros", DC_FP16, { -14, -8, 70 }, { -14, 14, 20 }, { -30, 0, 50 } },
    { "zeros", DC_BF16, { -126, -110, 70 }, { -10, 40, 20 }, { -120, -90, 50 } },
    { "subnormal-factors", DC_FP16, { -24, -13 }, { -6, 4 }, { -30, -14, 50 } },
    { "subnormal-factors", DC_BF16, { -133, -125 }, { 30, 50 }, { -100, -80, 50 } },
    { "subnormal-sums", DC_BF16, { -76, -60 }, { -76, -60 }, { -149, -125, 30 } },
    { "least-sums", DC_BF16, { -78, -70 }, { -78, -70 }, { 0, 0, 100 } },
    { "overflow", DC_BF16, { 60, 63 }, { 60, 63 }, { 124, 127 } },
    { "infinities", DC_FP16, { -14, 16, 10 }, { -14, 16, 10 }, { 0, 30 } },
};

const int dc_n_mma_probes = DC_COUNT(probes);

static float draw(dc_random *random, range r)
{
    if (dc_random_int(random, 0, 99) < r.percent_zero) return 0;
    float significand = (float)dc_random_int(random, 1 << 23, (1 << 24) - 1);
    float size = ldexpf(significand, dc_random_int(random, r.low, r.high) - 23);
    return dc_random_int(random, 0, 1) ? -size : size;
}

static void fill(dc_mma_tile *tile, dc_random *random, int index)
{
    for (int row = 0; row < DC_PROBE_ROWS; row++) {
        for (int k = 0; k < DC_PROBE_K; k++)
            dc_store(tile->a[row], k, draw(random, probes[index].a), probes[index].dtype);
        for (int column = 0; column < DC_PROBE_COLUMNS; column++)
            tile->c[row][column] = draw(random, probes[index].c);
    }
    for (int column = 0; column < DC_PROBE_COLUMNS; column++)
        for (int k = 0; k < DC_PROBE_K; k++)
            dc_store(tile->b[column], k, draw(random, probes[index].b), probes[index].dtype);
}

static void keep(dc_mma_results *results, const char *prefix, const dc_mma_tile *tiles,
                 dc_dtype dtype)
{
    const struct {
        size_t offset;
        int rows, width;
        dc_dtype dtype;
    } operands[] = { { offsetof(dc_mma_tile, a), DC_PROBE_ROWS, DC_PROBE_K, dtype },
                     { offsetof(dc_mma_tile, b), DC_PROBE_COLUMNS, DC_PROBE_K, dtype },
                     { offsetof(dc_mma_tile, c), DC_PROBE_ROWS, DC_PROBE_COLUMNS, DC_FP32 },
                     { offsetof(dc_mma_tile, d), DC_PROBE_ROWS, DC_PROBE_COLUMNS, DC_FP32 } };
    for (int i = 0; i < DC_COUNT(operands); i++) {
        const dc_number_format *format = &dc_formats[operands[i].dtype];
        size_t size = format->size * operands[i].rows * operands[i].width;
        char *bytes = dc_alloc(N_TILES, size);
        for (int t = 0; t < N_TILES; t++)
            memcpy(bytes + t * size, (const char *)&tiles[t] + operands[i].offset, size);
        DC_PUSH(*results, (dc_stored_tensor){ dc_format("%s/%c", prefix, 'a' + i),
                                              format->stored_name,
                                              3,
                                              { N_TILES, operands[i].rows, operands[i].width },
                                              bytes,
                                              N_TILES * size });
    }
}

void dc_mma_results_release(dc_mma_results *results)
{
    for (int i = 0; i < results->n; i++) {
        free(results->at[i].name);
        free((void *)results->at[i].bytes);
    }
    free(results->at);
}

/* The bits of a NaN are no part of the model. */
static bool same_bits(float a, float b)
{
    return dc_bits(dc_round(a, DC_FP32)) == dc_bits(dc_round(b, DC_FP32));
}

static dc_status compare(const dc_mma_tile *tiles, dc_dtype dtype, dc_tensor_cores family,
                         dc_error *err)
{
    int n_wrong = 0;
    for (int i = 0; i < N_RESULTS; i++) {
        int column = i % DC_PROBE_COLUMNS, row = i / DC_PROBE_COLUMNS % DC_PROBE_ROWS,
            t = i / DC_PROBE_COLUMNS / DC_PROBE_ROWS;
        float a[DC_PROBE_K], b[DC_PROBE_K], got = tiles[t].d[row][column];
        for (int k = 0; k < DC_PROBE_K; k++) {
            a[k] = dc_load(tiles[t].a[row], k, dtype);
            b[k] = dc_load(tiles[t].b[column], k, dtype);
        }
        float want = dc_mma(tiles[t].c[row][column], a, b, DC_PROBE_K, dtype, family);
        if (!same_bits(got, want) && n_wrong++ == 0)
            dc_error_set(err, "d[%d][%d][%d] is %a (0x%08x), and the model has %a (0x%08x)", t, row,
                         column, got, dc_bits(got), want, dc_bits(want));
    }
    return n_wrong ? dc_fail(err, "%d of %d results differ from %s's; %s", n_wrong, N_RESULTS,
                             dc_tensor_cores_names[family], err->message)
                   : DC_OK;
}

dc_status dc_mma_probe(dc_mma_results *results, dc_device *gpu, int ordinal,
                       dc_mma_instruction instruction, int index, dc_tensor_cores family,
                       dc_error *err)
{
    dc_dtype dtype = probes[index].dtype;
    dc_mma_tile *tiles = dc_alloc(N_TILES, sizeof *tiles);
    dc_random random = { (uint64_t)index };
    for (int t = 0; t < N_TILES; t++)
        fill(&tiles[t], &random, index);
    char *name = dc_format("%d/%s/%s/%s", ordinal, dc_mma_instruction_names[instruction],
                           dc_dtype_names[dtype], probes[index].name);
    dc_cuda_probe(gpu, instruction, dtype, tiles, N_TILES);
    dc_status st = dc_device_wait(gpu, err);
    if (st == DC_OK) keep(results, name, tiles, dtype);
    if (st == DC_OK && family) st = compare(tiles, dtype, family, err);
    if (st != DC_OK) dc_error_set(err, "%s: %s", name, err->message);
    free(name);
    free(tiles);
    return st;
}

/* A large product comes first and goes last, and leaves its truncations in the result's 8 bits. */
dc_vendor_match dc_mma_probe_vendor(dc_device *gpu)
{
    const size_t side = 64, k = 256, n_outputs = side * side;
    float *x = dc_alloc(2 * side * k + n_outputs, sizeof *x), *w = x + side * k,
          *out = w + side * k;
    dc_random random = { 1 };
    for (size_t i = 0; i < 2 * side * k; i++)
        x[i] = i % k == 0      ? 512
               : i % k < k - 1 ? dc_round(draw(&random, (range){ -4, -1 }), DC_BF16)
               : i < side * k  ? 512
                               : -512;
    float *on_gpu = dc_device_clone(gpu, x, side * k * sizeof *x);
    dc_matmul_args args = { dc_device_alloc(gpu, n_outputs * sizeof *out), on_gpu,
                            .rows = (int)side, .n = (int)side };
    args.w = dc_matrix_load(gpu, &(dc_weights){ w, DC_FP32, (int)side, (int)k, k, 1 }, DC_BF16);
    dc_plan plan = dc_plan_matmul((dc_numerics){ .dtype = DC_BF16 }, (int)side, (int)k);
    dc_device_matmul(gpu, args, &plan, true);
    dc_device_download(gpu, out, args.out, n_outputs * sizeof *out);

    dc_vendor_match match = { (int)n_outputs, 0, DC_MAX(plan.vendor.splits, 1) };
    for (size_t i = 0; i < n_outputs; i++) {
        float sum =
            dc_mma(0, x + i / side * k, w + i % side * k, (int)k, DC_BF16, dc_device_family(gpu));
        match.n_equal += same_bits(out[i], dc_round(sum, DC_BF16));
    }
    dc_matrix_release(gpu, &args.w);
    dc_device_release(gpu, args.out);
    dc_device_release(gpu, on_gpu);
    free(x);
    return match;
}
