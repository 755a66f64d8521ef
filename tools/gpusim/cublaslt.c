/* The part of cuBLASLt that detcheck calls: column-major, with a transposed A and a fused bias on
 * request. It enforces the documented rules, and sums 16-bit factors as the GPU's tensor cores do.
 * Its heuristic is invented, and only shares the real one's habit of splitting K when there are few
 * columns: a long K in fp32, and a short one in the output's type. */
#pragma GCC visibility push(default)
#include <cublasLt.h>
#pragma GCC visibility pop

#include "base/mem.h"
#include "base/status.h"
#include "base/text.h"
#include "kernels/tensor_cores.h"
#include "tools/gpusim/gpusim.h"

#include <math.h>
#include <string.h>

struct cublasLtContext {
    int device;
};

typedef struct {
    cudaDataType type;
    uint64_t rows, columns, ld;
} layout;

enum { LONG_K = 256 };

typedef struct {
    int32_t a_form;
    uint32_t epilogue;
    const void *bias;
} operation;

typedef struct {
    uint64_t workspace;
    uint32_t alignments[4]; /* of A, B, C and D */
} preference;

/* What a cublasLtMatmulAlgo_t holds. */
typedef struct {
    uint32_t id, tile, splits, scheme;
    uint32_t alignments[4];
    uint64_t workspace;
} algorithm;

_Static_assert(sizeof(algorithm) <= sizeof(cublasLtMatmulAlgo_t), "it must fit the opaque type");

#define REQUIRE(condition, why)                                         \
    do {                                                                \
        if (condition) break;                                           \
        gpusim_fail(CUDA_ERROR_INVALID_VALUE, "%s: %s", __func__, why); \
        return CUBLAS_STATUS_INVALID_VALUE;                             \
    } while (0)

size_t cublasLtGetVersion(void)
{
    return CUBLAS_VERSION;
}

const char *cublasLtGetStatusString(cublasStatus_t status)
{
    return gpusim_fault();
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle)
{
    REQUIRE(gpusim_current_device() >= 0, "no context is current");
    *handle = dc_memdup(&(struct cublasLtContext){ gpusim_current_device() }, 1, sizeof **handle);
    return CUBLAS_STATUS_SUCCESS;
}

#define DESTROY(name, type)           \
    cublasStatus_t name(type object)  \
    {                                 \
        free(object);                 \
        return CUBLAS_STATUS_SUCCESS; \
    }
DESTROY(cublasLtDestroy, cublasLtHandle_t)
DESTROY(cublasLtMatmulDescDestroy, cublasLtMatmulDesc_t)
DESTROY(cublasLtMatrixLayoutDestroy, cublasLtMatrixLayout_t)
DESTROY(cublasLtMatmulPreferenceDestroy, cublasLtMatmulPreference_t)

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *desc, cublasComputeType_t compute,
                                        cudaDataType_t scale)
{
    REQUIRE(compute == CUBLAS_COMPUTE_32F && scale == CUDA_R_32F,
            "only fp32 arithmetic and scales are simulated");
    *desc = dc_memdup(&(operation){ CUBLAS_OP_N, CUBLASLT_EPILOGUE_DEFAULT }, 1, sizeof(operation));
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t desc,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void *value, size_t size)
{
    operation *o = (operation *)desc;
    void *field = NULL;
    if (attribute == CUBLASLT_MATMUL_DESC_TRANSA) field = &o->a_form;
    if (attribute == CUBLASLT_MATMUL_DESC_EPILOGUE) field = &o->epilogue;
    if (attribute == CUBLASLT_MATMUL_DESC_BIAS_POINTER) field = &o->bias;
    REQUIRE(field, "that attribute is not simulated");
    REQUIRE(size == (field == &o->bias ? sizeof o->bias : 4), "the attribute has another size");
    memcpy(field, value, size);
    REQUIRE(o->epilogue == CUBLASLT_EPILOGUE_DEFAULT || o->epilogue == CUBLASLT_EPILOGUE_BIAS,
            "that epilogue is not simulated");
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *out, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t ld)
{
    REQUIRE(type == CUDA_R_32F || type == CUDA_R_16F || type == CUDA_R_16BF,
            "that type is not simulated");
    REQUIRE(rows > 0 && columns > 0, "the matrix is empty");
    REQUIRE(ld >= (int64_t)rows,
            "the leading dimension is less than the rows of a column-major matrix");
    *out = dc_memdup(&(layout){ type, rows, columns, (uint64_t)ld }, 1, sizeof(layout));
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *out)
{
    *out = dc_memdup(&(preference){ 0, { 256, 256, 256, 256 } }, 1, sizeof(preference));
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t opaque,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void *value, size_t size)
{
    preference *p = (preference *)opaque;
    unsigned matrix = attribute - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
    bool is_workspace = attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
    REQUIRE(is_workspace || matrix < 4, "that attribute is not simulated");
    REQUIRE(size == (is_workspace ? sizeof p->workspace : sizeof *p->alignments),
            "the attribute has another size");
    memcpy(is_workspace ? (void *)&p->workspace : &p->alignments[matrix], value, size);
    return CUBLAS_STATUS_SUCCESS;
}

static bool shapes_fit(const operation *o, const layout *a, const layout *b, const layout *c,
                       const layout *d)
{
    uint64_t m = o->a_form == CUBLAS_OP_N ? a->rows : a->columns,
             k = o->a_form == CUBLAS_OP_N ? a->columns : a->rows;
    return k == b->rows && m == d->rows && b->columns == d->columns && c->rows == d->rows &&
           c->columns == d->columns && a->type == b->type && a->type == c->type &&
           a->type == d->type;
}

static dc_dtype dtype_of(const layout *m)
{
    return m->type == CUDA_R_32F ? DC_FP32 : m->type == CUDA_R_16F ? DC_FP16 : DC_BF16;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t desc,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t opaque, int n_wanted,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int *n_found)
{
    const preference *p = (preference *)opaque;
    const layout *out = (layout *)d;
    REQUIRE(handle->device == gpusim_current_device(), "the handle belongs to another device");
    REQUIRE(shapes_fit((operation *)desc, (layout *)a, (layout *)b, (layout *)c, out) &&
                n_wanted > 0,
            "the shapes or types do not fit");
    algorithm chosen = { 21, CUBLASLT_MATMUL_TILE_128x128, 1, CUBLASLT_REDUCTION_SCHEME_NONE };
    uint64_t k = ((layout *)b)->rows, n_outputs = out->rows * out->columns;
    algorithm split = { 6, CUBLASLT_MATMUL_TILE_64x64, 3, CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE,
                        .workspace = 3 * n_outputs * dc_dtype_size(dtype_of(out)) };
    if (k >= LONG_K)
        split =
            (algorithm){ 6, CUBLASLT_MATMUL_TILE_64x64, 4, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
                         .workspace = 4 * n_outputs * sizeof(float) };
    if (out->columns <= 32 && k >= 48 && split.workspace <= p->workspace) chosen = split;
    memcpy(chosen.alignments, p->alignments, sizeof chosen.alignments);
    results[0] = (cublasLtMatmulHeuristicResult_t){ .workspaceSize = chosen.workspace,
                                                    .state = CUBLAS_STATUS_SUCCESS };
    memcpy(&results[0].algo, &chosen, sizeof chosen);
    *n_found = 1;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t *algo,
                                                    cublasLtMatmulAlgoConfigAttributes_t attribute,
                                                    void *value, size_t size, size_t *n_written)
{
    algorithm a;
    memcpy(&a, algo, sizeof a);
    bool is_short = attribute == CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID ||
                    attribute == CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID;
    REQUIRE(size == (is_short ? 2 : 4), "the attribute has another size");
    uint32_t number = 0;
    if (attribute == CUBLASLT_ALGO_CONFIG_ID) number = a.id;
    if (attribute == CUBLASLT_ALGO_CONFIG_TILE_ID) number = a.tile;
    if (attribute == CUBLASLT_ALGO_CONFIG_SPLITK_NUM) number = a.splits;
    if (attribute == CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME) number = a.scheme;
    memcpy(value, &number, size);
    if (n_written) *n_written = size;
    return CUBLAS_STATUS_SUCCESS;
}

typedef struct {
    int device;
    algorithm algorithm;
    layout layouts[3]; /* of A, B and D */
    const void *addresses[3];
    operation operation;
    dc_tensor_cores family;
    bool drops_a_split;
} product;

static void *bytes_of(const product *p, int i)
{
    const layout *m = &p->layouts[i];
    return gpusim_resolve(p->device, p->addresses[i],
                          ((m->columns - 1) * m->ld + m->rows) * dc_dtype_size(dtype_of(m)));
}

static float dot(const product *p, const float *a, const float *b, int k)
{
    dc_dtype dtype = dtype_of(&p->layouts[0]),
             partial =
                 p->algorithm.scheme == CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE ? dtype : DC_FP32;
    int share = DC_CEIL_DIV(k, (int)p->algorithm.splits);
    float total = 0;
    for (int start = p->drops_a_split ? share : 0; start < k; start += share) {
        int n = DC_MIN(share, k - start);
        float sum = dtype == DC_FP32 ? 0 : dc_mma(0, a + start, b + start, n, dtype, p->family);
        for (int i = start; dtype == DC_FP32 && i < start + n; i++)
            sum = fmaf(a[i], b[i], sum);
        total += dc_round(sum, partial);
    }
    return total;
}

static bool multiply(void *context)
{
    const product *p = context;
    const layout *la = &p->layouts[0], *lb = &p->layouts[1], *ld = &p->layouts[2];
    dc_dtype dtype = dtype_of(ld);
    bool has_bias = p->operation.epilogue == CUBLASLT_EPILOGUE_BIAS,
         is_plain = p->operation.a_form == CUBLAS_OP_N;
    void *a = bytes_of(p, 0), *b = bytes_of(p, 1), *d = bytes_of(p, 2),
         *bias = has_bias
                     ? gpusim_resolve(p->device, p->operation.bias, ld->rows * dc_dtype_size(dtype))
                     : NULL;
    if (!a || !b || !d || (has_bias && !bias))
        return gpusim_fail(CUDA_ERROR_ILLEGAL_ADDRESS,
                           "cublasLtMatmul: a matrix is not within the device's memory");
    uint64_t k = lb->rows;
    float *a_row = dc_alloc((1 + ld->columns) * k, sizeof(float)), *b_columns = a_row + k;
    for (uint64_t i = 0; i < ld->columns * k; i++)
        b_columns[i] = dc_load(b, i / k * lb->ld + i % k, dtype);
    for (uint64_t row = 0; row < ld->rows; row++) {
        for (uint64_t i = 0; i < k; i++)
            a_row[i] = dc_load(a, is_plain ? i * la->ld + row : row * la->ld + i, dtype);
        for (uint64_t column = 0; column < ld->columns; column++) {
            float sum = dot(p, a_row, b_columns + column * k, (int)k);
            dc_store(d, column * ld->ld + row, bias ? sum + dc_load(bias, row, dtype) : sum, dtype);
        }
    }
    free(a_row);
    return true;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t desc, const void *alpha,
                              const void *a, cublasLtMatrixLayout_t a_layout, const void *b,
                              cublasLtMatrixLayout_t b_layout, const void *beta, const void *c,
                              cublasLtMatrixLayout_t c_layout, void *d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t *algo,
                              void *workspace, size_t workspace_size, cudaStream_t stream)
{
    product p = { handle->device,
                  { 0 },
                  { *(layout *)a_layout, *(layout *)b_layout, *(layout *)d_layout },
                  { a, b, d },
                  *(operation *)desc };
    REQUIRE(p.device == gpusim_current_device() && p.device == gpusim_stream_device(stream),
            "the handle, context and stream are not of one device");
    REQUIRE(
        shapes_fit(&p.operation, &p.layouts[0], &p.layouts[1], (layout *)c_layout, &p.layouts[2]),
        "the shapes or types do not fit");
    REQUIRE(algo && *(const float *)alpha == 1 && *(const float *)beta == 0,
            "only a chosen algorithm, alpha 1 and beta 0 are simulated");
    memcpy(&p.algorithm, algo, sizeof p.algorithm);
    const void *pointers[] = { a, b, c, d };
    for (int i = 0; i < 4; i++)
        REQUIRE(((uintptr_t)pointers[i] & (p.algorithm.alignments[i] - 1)) == 0,
                "a matrix is less aligned than the preference promised");
    REQUIRE((uintptr_t)workspace % 256 == 0, "the workspace is not aligned to 256 bytes");
    REQUIRE(workspace_size >= p.algorithm.workspace &&
                (!workspace_size || gpusim_resolve(p.device, workspace, workspace_size)),
            "the workspace is too small");
    int major = 0;
    cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, p.device);
    const char *fault = getenv("GPUSIM_FAULT");
    p.family = (major >= 9) != dc_streq(fault, "other-tensor-cores") ? DC_HOPPER : DC_AMPERE;
    p.drops_a_split = dc_streq(fault, "dropped-split") &&
                      p.algorithm.scheme == CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    gpusim_enqueue(stream, multiply, dc_memdup(&p, 1, sizeof p));
    return CUBLAS_STATUS_SUCCESS;
}
