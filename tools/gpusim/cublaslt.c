/* The part of cuBLASLt that detcheck calls: column-major, no transposes, no epilogue. It enforces
 * the documented rules. Its heuristic is invented, and only shares the real one's habit of
 * splitting K when there are few columns. */
#pragma GCC visibility push(default)
#include <cublasLt.h>
#pragma GCC visibility pop

#include "base/mem.h"
#include "base/status.h"
#include "kernels/dtype.h"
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
    *desc = dc_alloc(1, sizeof **desc);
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

static bool shapes_fit(const layout *a, const layout *b, const layout *c, const layout *d)
{
    return a->columns == b->rows && a->rows == d->rows && b->columns == d->columns &&
           c->rows == d->rows && c->columns == d->columns && a->type == b->type &&
           a->type == c->type && a->type == d->type;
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
    REQUIRE(shapes_fit((layout *)a, (layout *)b, (layout *)c, out) && n_wanted > 0,
            "the shapes or types do not fit");
    algorithm chosen = { 21, CUBLASLT_MATMUL_TILE_128x128, 1, CUBLASLT_REDUCTION_SCHEME_NONE };
    uint64_t workspace = 3 * out->rows * out->columns * dc_dtype_size(dtype_of(out));
    if (out->columns <= 32 && ((layout *)a)->columns >= 48 && workspace <= p->workspace)
        chosen = (algorithm){ 6, CUBLASLT_MATMUL_TILE_64x64, 3,
                              CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE, .workspace = workspace };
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
} product;

static void *bytes_of(const product *p, int i)
{
    const layout *m = &p->layouts[i];
    return gpusim_resolve(p->device, p->addresses[i],
                          ((m->columns - 1) * m->ld + m->rows) * dc_dtype_size(dtype_of(m)));
}

static bool multiply(void *context)
{
    const product *p = context;
    const layout *la = &p->layouts[0], *lb = &p->layouts[1], *ld = &p->layouts[2];
    void *a = bytes_of(p, 0), *b = bytes_of(p, 1), *d = bytes_of(p, 2);
    if (!a || !b || !d)
        return gpusim_fail(CUDA_ERROR_ILLEGAL_ADDRESS,
                           "cublasLtMatmul: a matrix is not within the device's memory");
    dc_dtype dtype = dtype_of(ld), partial = p->algorithm.splits > 1 ? dtype : DC_FP32;
    uint64_t share = DC_CEIL_DIV(la->columns, p->algorithm.splits);
    for (uint64_t column = 0; column < ld->columns; column++) {
        for (uint64_t row = 0; row < ld->rows; row++) {
            float total = 0;
            for (uint64_t start = 0; start < la->columns; start += share) {
                float sum = 0;
                for (uint64_t k = start; k < DC_MIN(start + share, la->columns); k++)
                    sum = fmaf(dc_load(a, k * la->ld + row, dtype),
                               dc_load(b, column * lb->ld + k, dtype), sum);
                total += dc_round(sum, partial);
            }
            dc_store(d, column * ld->ld + row, total, dtype);
        }
    }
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
                  { a, b, d } };
    REQUIRE(p.device == gpusim_current_device() && p.device == gpusim_stream_device(stream),
            "the handle, context and stream are not of one device");
    REQUIRE(shapes_fit(&p.layouts[0], &p.layouts[1], (layout *)c_layout, &p.layouts[2]),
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
    gpusim_enqueue(stream, multiply, dc_memdup(&p, 1, sizeof p));
    return CUBLAS_STATUS_SUCCESS;
}
