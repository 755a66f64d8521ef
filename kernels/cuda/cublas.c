/* The `vendor` matmul on a GPU: cuBLASLt, used as an engine would use it. It takes the heuristic's
 * first choice for each shape, with 16-bit inputs and outputs, fp32 sums and any reduction scheme.
 * In its column-major terms, out (n by rows) = w (n by k) * x (k by rows). */
#include "kernels/cuda/internal.h"

#include <cublasLt.h>
#include <stdio.h>
#include <string.h>

/* clang-format off */
#define EACH_CALL(X) \
    X(cublasLtCreate) X(cublasLtDestroy) X(cublasLtGetVersion) X(cublasLtGetStatusString) \
    X(cublasLtMatmulDescCreate) X(cublasLtMatmulDescDestroy) \
    X(cublasLtMatrixLayoutCreate) X(cublasLtMatrixLayoutDestroy) \
    X(cublasLtMatmulPreferenceCreate) X(cublasLtMatmulPreferenceDestroy) \
    X(cublasLtMatmulPreferenceSetAttribute) X(cublasLtMatmulAlgoGetHeuristic) \
    X(cublasLtMatmulAlgoConfigGetAttribute) X(cublasLtMatmul)
/* clang-format on */

typedef struct {
    EACH_CALL(DC_FUNCTION)
} library;

static library lt;

enum { WORKSPACE_SIZE = 32 << 20, FULL_ALIGNMENT = 256 };

/* All that the heuristic sees. */
typedef struct {
    int rows, n, k, stride, dtype;
    uint32_t w_alignment;
} shape;

typedef struct {
    shape shape;
    cublasLtMatrixLayout_t w, x, out;
    cublasLtMatmulAlgo_t algorithm;
    dc_vendor_plan plan;
} choice;

struct dc_cublas {
    cublasLtHandle_t handle;
    cublasLtMatmulDesc_t operation;
    void *workspace; /* our own, which cuBLAS needs in order to repeat itself */
    DC_LIST(choice) choices;
};

static bool check(dc_gpu *gpu, cublasStatus_t status, const char *what)
{
    if (status != CUBLAS_STATUS_SUCCESS)
        dc_device_fail(&gpu->device, "%s: %s", what, lt.cublasLtGetStatusString(status));
    return status == CUBLAS_STATUS_SUCCESS;
}

#define LT(gpu, call, ...) \
    check(gpu, dc_gpu_enter(gpu) ? lt.call(__VA_ARGS__) : CUBLAS_STATUS_NOT_INITIALIZED, #call)

/* The newest release that the driver can run. */
static dc_status open_library(dc_error *err)
{
#define SYMBOL(name) DC_SYMBOL(library, name)
    static const dc_symbol symbols[] = { EACH_CALL(SYMBOL){ NULL } };
    for (int major = dc_cu.version / 1000; major >= 12; major--) {
        char file[32];
        snprintf(file, sizeof file, "libcublasLt.so.%d", major);
        if (dc_library_open(&lt, file, symbols, err)) return DC_OK;
    }
    return dc_fail(err, "cuBLASLt cannot be opened (%s)", err->message);
}

dc_status dc_cublas_open(dc_device *device, dc_error *err)
{
    dc_gpu *gpu = (dc_gpu *)device;
    if (gpu->cublas) return DC_OK;
    DC_TRY(open_library(err));
    size_t version = lt.cublasLtGetVersion();
    snprintf(device->vendor, sizeof device->vendor, "cuBLASLt %zu.%zu.%zu", version / 10000,
             version / 100 % 100, version % 100);
    dc_cublas *c = gpu->cublas = dc_alloc(1, sizeof *c);
    c->workspace = dc_device_alloc(device, WORKSPACE_SIZE);
    if (LT(gpu, cublasLtCreate, &c->handle))
        LT(gpu, cublasLtMatmulDescCreate, &c->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    return dc_device_wait(device, err);
}

static int setting_of(dc_gpu *gpu, const choice *c, cublasLtMatmulAlgoConfigAttributes_t which,
                      size_t size)
{
    int32_t value = 0;
    size_t n_written;
    LT(gpu, cublasLtMatmulAlgoConfigGetAttribute, &c->algorithm, which, &value, size, &n_written);
    return value;
}

static void read_back(dc_gpu *gpu, choice *c)
{
    /* The build lists the tiles that cublasLt.h has. */
#define TILE(m, n) { CUBLASLT_MATMUL_TILE_##m##x##n, m, n },
    static const struct {
        int id, m, n;
    } tiles[] = {
#include "cublas_tiles.inc"
    };
    c->plan = (dc_vendor_plan){
        .library = DC_CUBLAS,
        .algorithm = setting_of(gpu, c, CUBLASLT_ALGO_CONFIG_ID, 4),
        .tile = setting_of(gpu, c, CUBLASLT_ALGO_CONFIG_TILE_ID, 4),
        .splits = setting_of(gpu, c, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, 4),
        .scheme = setting_of(gpu, c, CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME, 4),
        .stages = setting_of(gpu, c, CUBLASLT_ALGO_CONFIG_STAGES_ID, 4),
        .swizzle = setting_of(gpu, c, CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING, 4),
        .option = setting_of(gpu, c, CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION, 4),
        .inner_shape = setting_of(gpu, c, CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID, 2),
        .cluster_shape = setting_of(gpu, c, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, 2),
    };
    for (int i = 0; i < DC_COUNT(tiles); i++) {
        if (tiles[i].id != c->plan.tile) continue;
        c->plan.tile_m = tiles[i].m;
        c->plan.tile_n = tiles[i].n;
    }
}

static void ask_heuristic(dc_gpu *gpu, choice *c)
{
    static const cudaDataType types[] = {
        [DC_FP32] = CUDA_R_32F, [DC_FP16] = CUDA_R_16F, [DC_BF16] = CUDA_R_16BF
    };
    shape s = c->shape;
    cublasLtMatmulPreference_t preference = NULL;
    cublasLtMatmulHeuristicResult_t best = { 0 };
    int n_found = 0;
    LT(gpu, cublasLtMatrixLayoutCreate, &c->w, types[s.dtype], s.n, s.k, s.stride);
    LT(gpu, cublasLtMatrixLayoutCreate, &c->x, types[s.dtype], s.k, s.rows, s.k);
    LT(gpu, cublasLtMatrixLayoutCreate, &c->out, types[s.dtype], s.n, s.rows, s.n);
    LT(gpu, cublasLtMatmulPreferenceCreate, &preference);
    LT(gpu, cublasLtMatmulPreferenceSetAttribute, preference,
       CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &(uint64_t){ WORKSPACE_SIZE }, sizeof(uint64_t));
    LT(gpu, cublasLtMatmulPreferenceSetAttribute, preference,
       CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, &s.w_alignment, sizeof s.w_alignment);
    LT(gpu, cublasLtMatmulAlgoGetHeuristic, gpu->cublas->handle, gpu->cublas->operation, c->w, c->x,
       c->out, c->out, preference, 1, &best, &n_found);
    if (preference) lt.cublasLtMatmulPreferenceDestroy(preference);
    if (!n_found)
        dc_device_fail(&gpu->device, "cuBLASLt has no algorithm for %d rows, n=%d and k=%d", s.rows,
                       s.n, s.k);
    c->algorithm = best.algo;
    read_back(gpu, c);
}

static const choice *choose(dc_gpu *gpu, shape s)
{
    dc_cublas *c = gpu->cublas;
    for (int i = c->choices.n - 1; i >= 0; i--)
        if (memcmp(&c->choices.at[i].shape, &s, sizeof s) == 0) return &c->choices.at[i];
    DC_PUSH(c->choices, (choice){ s });
    ask_heuristic(gpu, &c->choices.at[c->choices.n - 1]);
    return &c->choices.at[c->choices.n - 1];
}

void dc_cublas_matmul(dc_device *device, const dc_matmul_args *a, dc_vendor_plan *plan)
{
    dc_gpu *gpu = (dc_gpu *)device;
    size_t size = dc_dtype_size(a->w.dtype), n_in = (size_t)a->rows * a->w.k,
           n_out = (size_t)a->rows * a->n;
    size_t offset = a->first * size, x_size = DC_ROUND_UP(n_in * size, FULL_ALIGNMENT);
    uint32_t alignment = 1U << __builtin_ctzll(offset | FULL_ALIGNMENT);
    const choice *c =
        choose(gpu, (shape){ a->rows, a->n, a->w.k, (int)a->w.stride, a->w.dtype, alignment });
    char *x = dc_buffer_reserve(device, &gpu->scratch, x_size + n_out * size);
    if (device->failed) return;
    char *out = x + x_size;
    dc_gpu_narrow(gpu, x, a->x, n_in, a->w.dtype);
    LT(gpu, cublasLtMatmul, gpu->cublas->handle, gpu->cublas->operation, &(float){ 1 },
       (const char *)a->w.data + offset, c->w, x, c->x, &(float){ 0 }, out, c->out, out, c->out,
       &c->algorithm, gpu->cublas->workspace, WORKSPACE_SIZE, gpu->stream);
    dc_gpu_widen(gpu, (dc_cast_args){ a->out, out, a->bias, n_out, a->n, a->w.dtype });
    *plan = c->plan;
}

void dc_cublas_close(dc_gpu *gpu)
{
    dc_cublas *c = gpu->cublas;
    if (!c) return;
    dc_device_release(&gpu->device, c->workspace);
    for (int i = 0; i < c->choices.n; i++) {
        const cublasLtMatrixLayout_t layouts[] = { c->choices.at[i].w, c->choices.at[i].x,
                                                   c->choices.at[i].out };
        for (int j = 0; j < DC_COUNT(layouts) && layouts[j]; j++)
            lt.cublasLtMatrixLayoutDestroy(layouts[j]);
    }
    if (c->operation) lt.cublasLtMatmulDescDestroy(c->operation);
    if (c->handle) lt.cublasLtDestroy(c->handle);
    free(c->choices.at);
    free(c);
}
