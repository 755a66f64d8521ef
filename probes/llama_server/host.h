/* host.h: the little of llama.cpp and ggml that the probe needs, declared here so that it builds
 * without them. Functions are found by name, and dc_host_bind checks the layout of the structs.
 * Ops and types are known by their names, since their numbers change between builds. */
#ifndef DC_LLAMA_HOST_H
#define DC_LLAMA_HOST_H

#include "probes/llama_server/guard.h"

#include <stdint.h>

typedef struct dc_tensor {
    int type;
    void *buffer;
    int64_t ne[4]; /* the shape, innermost first */
    size_t nb[4];  /* strides in bytes */
    int op;
    float op_params[16];
    int32_t flags;
    struct dc_tensor *src[10], *view_src;
    size_t view_offset;
    void *data;
    char name[64];
} dc_tensor;

/* Passed by value. The spare words carry any fields that a later build appends. */
typedef struct {
    int32_t n_tokens, *tokens;
    float *embeddings;
    int32_t *positions, *n_sequences, **sequences;
    int8_t *is_output;
    void *spare[8];
} dc_batch;

typedef struct {
    const char *name;
    int64_t block, interleave;
    size_t block_bytes;
    bool is_quantized;
    void (*to_float)(const void *from, float *to, int64_t n);
} dc_type_traits;

typedef struct {
    void (*from_float)(const float *from, void *to, int64_t n);
    void (*dot)(int n, float *out, size_t, const void *x, size_t, const void *y, size_t,
                int n_rows);
} dc_cpu_traits;

typedef struct {
    size_t size;
    void *memory;
    bool has_no_data;
} dc_arena_params;

typedef bool dc_node_callback(dc_tensor *node, bool is_asking, void *context);

#define DC_HOST_FUNCTIONS(F)                                                          \
    F(const char *, ggml_version, void)                                               \
    F(void *, ggml_init, dc_arena_params)                                             \
    F(void, ggml_free, void *)                                                        \
    F(dc_tensor *, ggml_new_tensor_2d, void *, int, int64_t, int64_t)                 \
    F(dc_tensor *, ggml_soft_max_ext, void *, dc_tensor *, void *, float, float)      \
    F(dc_tensor *, ggml_transpose, void *, dc_tensor *)                               \
    F(const char *, ggml_get_name, const dc_tensor *)                                 \
    F(void *, ggml_get_data, const dc_tensor *)                                       \
    F(const char *, ggml_op_name, int)                                                \
    F(const char *, ggml_type_name, int)                                              \
    F(const dc_type_traits *, ggml_get_type_traits, int)                              \
    F(size_t, ggml_row_size, int, int64_t)                                            \
    F(size_t, ggml_nbytes, const dc_tensor *)                                         \
    F(bool, ggml_is_contiguous, const dc_tensor *)                                    \
    F(int, ggml_graph_n_nodes, void *)                                                \
    F(dc_tensor **, ggml_graph_nodes, void *)                                         \
    F(dc_tensor *, ggml_graph_get_tensor, void *, const char *)                       \
    F(void, ggml_backend_tensor_get, const dc_tensor *, void *, size_t, size_t)       \
    F(void, ggml_backend_tensor_set, dc_tensor *, const void *, size_t, size_t)       \
    F(bool, ggml_backend_buffer_is_host, void *)                                      \
    F(const char *, ggml_backend_buffer_name, void *)                                 \
    F(const char *, ggml_backend_name, void *)                                        \
    F(void *, ggml_backend_sched_get_tensor_backend, void *, const dc_tensor *)       \
    F(void, ggml_backend_sched_set_eval_callback, void *, dc_node_callback *, void *) \
    F(dc_batch, llama_batch_init, int32_t, int32_t, int32_t)                          \
    F(void, llama_batch_free, dc_batch)                                               \
    F(void *, llama_get_memory, void *)                                               \
    F(void *, llama_get_model, void *)                                                \
    F(int32_t, llama_model_n_swa, void *)                                             \
    F(bool, llama_model_is_hybrid, void *)                                            \
    F(int32_t, llama_model_meta_val_str, void *, const char *, char *, size_t)

#define DC_SAMPLE_SYMBOL "_Z21common_sampler_sampleP14common_samplerP13llama_contextib"

typedef struct {
#define DC_MEMBER(result, name, ...) result (*name)(__VA_ARGS__);
    DC_HOST_FUNCTIONS(DC_MEMBER)
#undef DC_MEMBER
    const dc_cpu_traits *(*ggml_get_type_traits_cpu)(
        int);           /* NULL if the CPU back end is a plugin */
    bool shows_sampler; /* DC_SAMPLE_SYMBOL is there */
    bool sums_in_fp16;  /* the CPU's dot products of fp16 may */
} dc_host_functions;

extern dc_host_functions dc_host;

/* Fills dc_host. Returns NULL, or what is not as expected. */
const char *dc_host_bind(void);

static inline bool dc_is_op(const dc_tensor *t, const char *op)
{
    return t && dc_streq(dc_host.ggml_op_name(t->op), op);
}

static inline bool dc_is_type(int type, const char *name)
{
    return dc_streq(dc_host.ggml_type_name(type), name);
}

static inline int64_t dc_n_rows(const dc_tensor *t)
{
    return t->ne[1] * t->ne[2] * t->ne[3];
}

static inline int64_t dc_n_elements(const dc_tensor *t)
{
    return t->ne[0] * dc_n_rows(t);
}

/* What `t` is a view or a plain copy of. */
const dc_tensor *dc_origin(const dc_tensor *t);

/* False for weights that are in neither memory nor a file as their type lays them out. */
bool dc_is_readable(const dc_tensor *t);

/* Some of a tensor's bytes. They are in `*scratch`, a block that grows as needed, or in place. */
const void *dc_fetch(void **scratch, const dc_tensor *t, size_t offset, size_t size);

/* All elements as floats, without gaps, in the order of the tensor's indices. `*out` grows. */
float *dc_read(float **out, void **scratch, const dc_tensor *t);

void dc_decode(float *out, const void *elements, int64_t n, int type);

#endif
