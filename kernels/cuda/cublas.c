/* The `vendor` matmul on a GPU: cuBLASLt, called as PyTorch calls it for a linear layer, since the
 * kernels that it picks follow the layout and the epilogue. It takes the heuristic's first choice
 * for each shape, with inputs and outputs in the dtype, fp32 sums and any reduction scheme. In its
 * column-major terms, out (n by rows) = the transpose of w (k by n) * x (k by rows) + bias. */
#include "kernels/cuda/internal.h"

#include <cublasLt.h>
#include <stdio.h>
#include <string.h>

/* clang-format off */
#define EACH_CALL(X) \
    X(cublasLtCreate) X(cublasLtDestroy) X(cublasLtGetVersion) X(cublasLtGetStatusString) \
    X(cublasLtMatmulDescCreate) X(cublasLtMatmulDescDestroy) X(cublasLtMatmulDescSetAttribute) \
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

/* What copies of weights leave free, for activations that have yet to grow. */
static const size_t HEADROOM = (size_t)6 << 30;

/* All that the heuristic sees. */
typedef struct {
    int rows, n, k, dtype, has_bias;
    uint32_t w_alignment;
} shape;

typedef struct {
    shape shape;
    cublasLtMatrixLayout_t w, x, out;
    cublasLtMatmulAlgo_t algorithm;
    dc_vendor_plan plan;
} choice;

typedef struct {
    const void *of;
    void *columns;
} turned_copy;

struct dc_cublas {
    cublasLtHandle_t handle;
    cublasLtMatmulDesc_t operation;
    void *workspace; /* our own, which cuBLAS needs in order to repeat itself */
    DC_LIST(choice) choices;
    DC_LIST(turned_copy) copies;
    bool is_short_of_memory;
    dc_buffer passing_copy; /* of the weights that found no room */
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

#define SET(gpu, attribute, type, value)                              \
    LT(gpu, cublasLtMatmulDescSetAttribute, (gpu)->cublas->operation, \
       CUBLASLT_MATMUL_DESC_##attribute, &(type){ value }, sizeof(type))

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
    SET(gpu, TRANSA, int32_t, CUBLAS_OP_T);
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
    LT(gpu, cublasLtMatrixLayoutCreate, &c->w, types[s.dtype], s.k, s.n, s.k);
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

/* Our kernels keep a matrix as [k][stride]. This queues its copy as [stride][k]. */
static void turn(dc_gpu *gpu, void *columns, const dc_matrix *w)
{
    dc_transpose_args args = { .to = { columns, .stride = w->k, .k = (int)w->stride,
                                       .dtype = w->dtype },
                               .from = w->data,
                               .n = w->k,
                               .n_padded = w->k };
    DC_CU(gpu, cuLaunchKernel, gpu->kernels[DC_KERNEL_transpose],
          DC_CEIL_DIV(w->k, DC_TRANSPOSE_TILE), DC_CEIL_DIV(w->stride, DC_TRANSPOSE_TILE), 1,
          DC_FLAT_THREADS, 1, 1, 0, gpu->stream, (void *[]){ &args }, NULL);
}

/* Packed weights are copied at each call, so that they stay packed. */
static const char *unpacked_columns(dc_gpu *gpu, dc_matmul_args a)
{
    dc_gpu_unpack(gpu, &a);
    void *columns = dc_buffer_reserve(&gpu->device, &gpu->cublas->passing_copy,
                                      a.w.stride * a.w.k * dc_dtype_size(a.w.dtype));
    turn(gpu, columns, &a.w);
    return columns;
}

/* A copy is kept while there is room. Otherwise it is made at each call, which gives the same bits
 * more slowly, and the library's name in the result says so. */
static const char *columns_of(dc_gpu *gpu, const dc_matrix *w)
{
    dc_cublas *c = gpu->cublas;
    dc_device *device = &gpu->device;
    for (int i = 0; i < c->copies.n; i++)
        if (c->copies.at[i].of == w->data) return c->copies.at[i].columns;
    size_t size = w->stride * w->k * dc_dtype_size(w->dtype), unused = 0, total = 0,
           end = strlen(device->vendor);
    if (!c->is_short_of_memory && DC_CU(gpu, cuMemGetInfo, &unused, &total) &&
        unused < size + HEADROOM) {
        c->is_short_of_memory = true;
        snprintf(device->vendor + end, sizeof device->vendor - end,
                 ", slowed by too little memory to keep transposed weights");
    }
    void *columns = c->is_short_of_memory ? dc_buffer_reserve(device, &c->passing_copy, size)
                                          : dc_device_alloc(device, size);
    if (columns && !c->is_short_of_memory) DC_PUSH(c->copies, (turned_copy){ w->data, columns });
    turn(gpu, columns, w);
    return columns;
}

void dc_cublas_matmul(dc_device *device, const dc_matmul_args *a, dc_vendor_plan *plan)
{
    dc_gpu *gpu = (dc_gpu *)device;
    dc_dtype dtype = a->w.dtype;
    size_t size = dc_dtype_size(dtype), n_in = (size_t)a->rows * a->w.k,
           n_out = (size_t)a->rows * a->n,
           offset = a->w.is_packed ? 0 : (size_t)a->first * a->w.k * size;
    size_t x_size = DC_ROUND_UP(n_in * size, FULL_ALIGNMENT),
           bias_size = DC_ROUND_UP(a->n * size, FULL_ALIGNMENT);
    const char *w = a->w.is_packed ? unpacked_columns(gpu, *a) : columns_of(gpu, &a->w);
    char *x = dc_buffer_reserve(device, &gpu->scratch, x_size + bias_size + n_out * size);
    if (device->failed) return;
    char *bias = a->bias ? x + x_size : NULL, *out = x + x_size + bias_size;
    dc_gpu_narrow(gpu, x, a->x, n_in, dtype);
    if (bias) dc_gpu_narrow(gpu, bias, a->bias, a->n, dtype);
    SET(gpu, EPILOGUE, uint32_t, bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT);
    SET(gpu, BIAS_POINTER, const void *, bias);
    uint32_t alignment = 1U << __builtin_ctzll(offset | FULL_ALIGNMENT);
    const choice *c = choose(gpu, (shape){ a->rows, a->n, a->w.k, dtype, bias != NULL, alignment });
    LT(gpu, cublasLtMatmul, gpu->cublas->handle, gpu->cublas->operation, &(float){ 1 }, w + offset,
       c->w, x, c->x, &(float){ 0 }, out, c->out, out, c->out, &c->algorithm,
       gpu->cublas->workspace, WORKSPACE_SIZE, gpu->stream);
    dc_gpu_widen(gpu, (dc_cast_args){ .wide = a->out, .narrow = out, .n = n_out, .dtype = dtype });
    *plan = c->plan;
}

void dc_cublas_forget(dc_gpu *gpu, const void *memory)
{
    dc_cublas *c = gpu->cublas;
    for (int i = 0; c && i < c->copies.n; i++) {
        if (c->copies.at[i].of != memory) continue;
        DC_CU(gpu, cuMemFree, (CUdeviceptr)c->copies.at[i].columns);
        c->copies.at[i] = c->copies.at[--c->copies.n];
        return;
    }
}

void dc_cublas_close(dc_gpu *gpu)
{
    dc_cublas *c = gpu->cublas;
    if (!c) return;
    dc_device_release(&gpu->device, c->workspace);
    dc_device_release(&gpu->device, c->passing_copy.memory);
    for (int i = 0; i < c->choices.n; i++) {
        const cublasLtMatrixLayout_t layouts[] = { c->choices.at[i].w, c->choices.at[i].x,
                                                   c->choices.at[i].out };
        for (int j = 0; j < DC_COUNT(layouts) && layouts[j]; j++)
            lt.cublasLtMatrixLayoutDestroy(layouts[j]);
    }
    if (c->operation) lt.cublasLtMatmulDescDestroy(c->operation);
    if (c->handle) lt.cublasLtDestroy(c->handle);
    free(c->choices.at);
    free(c->copies.at);
    free(c);
    gpu->cublas = NULL;
}
