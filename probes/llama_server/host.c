#include "probes/llama_server/host.h"

#include "kernels/dtype.h"
#include "probes/llama_server/sources.h"
#include "probes/llama_server/vectors.h"

#include <dlfcn.h>

enum { TYPE_F32, TYPE_F16 }; /* fixed by the GGUF format */

dc_host_functions dc_host;

/* Has ggml build a small graph, and finds each value where dc_tensor says that it is. */
static bool has_our_tensors(void)
{
    void *arena = dc_host.ggml_init((dc_arena_params){ .size = 1 << 14 });
    if (!arena) return false;
    dc_tensor *x = dc_host.ggml_new_tensor_2d(arena, TYPE_F32, 3, 5);
    dc_tensor *y = dc_host.ggml_soft_max_ext(arena, x, NULL, 0.75f, 0);
    dc_tensor *view = dc_host.ggml_transpose(arena, y);
    bool matches = x->type == TYPE_F32 && !x->buffer && x->ne[0] == 3 && x->ne[1] == 5 &&
                   x->nb[1] == 3 * sizeof(float) && y->op_params[0] == 0.75f && y->src[0] == x &&
                   view->view_src == y && dc_host.ggml_get_data(x) == x->data &&
                   dc_host.ggml_get_name(x) == x->name && dc_is_op(y, "SOFT_MAX");
    dc_host.ggml_free(arena);
    const dc_type_traits *f32 = dc_host.ggml_get_type_traits(TYPE_F32);
    return matches && f32->name == dc_host.ggml_type_name(TYPE_F32) && f32->block == 1 &&
           f32->block_bytes == sizeof(float) && !f32->is_quantized;
}

static bool has_our_batches(void)
{
    dc_batch b = dc_host.llama_batch_init(2, 0, 1);
    bool matches = !b.n_tokens && b.tokens && !b.embeddings && b.positions && b.n_sequences &&
                   b.sequences && b.is_output;
    dc_host.llama_batch_free(b);
    return matches;
}

/* Builds for processors with fp16 arithmetic use it, and then lose the last bit of these squares.
 * Of the plugins, which cannot be asked, those for x86 do not. */
static bool sums_in_fp16(void)
{
#ifdef __x86_64__
    if (!dc_host.ggml_get_type_traits_cpu) return false;
#endif
    if (!dc_host.ggml_get_type_traits_cpu) return true;
    uint16_t halves[256] = { dc_to_fp16(1 + 0x1p-10f) };
    float square;
    dc_host.ggml_get_type_traits_cpu(TYPE_F16)->dot(DC_COUNT(halves), &square, 0, halves, 0, halves,
                                                    0, 1);
    return square != 1 + 0x1p-9f + 0x1p-20f;
}

const char *dc_host_bind(void)
{
#define DC_BIND(result, name, ...)                 \
    if (!(dc_host.name = dlsym(RTLD_NEXT, #name))) \
        return "this server does not take " #name " from a shared library; " DC_TESTED;
    DC_HOST_FUNCTIONS(DC_BIND)
#undef DC_BIND
    dc_host.ggml_get_type_traits_cpu = dlsym(RTLD_NEXT, "ggml_get_type_traits_cpu");
    dc_host.shows_sampler = dlsym(RTLD_NEXT, DC_SAMPLE_SYMBOL);
    if (!has_our_tensors()) return "this server's ggml_tensor has another layout; " DC_TESTED;
    if (!has_our_batches()) return "this server's llama_batch has another layout; " DC_TESTED;
    dc_host.sums_in_fp16 = sums_in_fp16();
    return NULL;
}

const dc_tensor *dc_origin(const dc_tensor *t)
{
    if (dc_is_op(t, "CPY") || dc_is_op(t, "CONT")) return dc_origin(t->src[0]);
    return t->view_src ? dc_origin(t->view_src) : t;
}

/* Other repacking back ends may round the weights again, and have other bounds. */
static bool is_repacked(const dc_tensor *t)
{
    return !t->view_src && dc_streq(dc_host.ggml_backend_buffer_name(t->buffer), "CPU_REPACK");
}

bool dc_is_readable(const dc_tensor *t)
{
    void *buffer = (t->view_src ? t->view_src : t)->buffer;
    if (!buffer || (t->type != TYPE_F32 && !dc_host.ggml_get_type_traits(t->type)->to_float))
        return false;
    if (dc_host.ggml_backend_buffer_is_host(buffer)) return true;
    if (is_repacked(t)) return dc_source_is_known(t, dc_host.ggml_nbytes(t));

    /* Other kinds of buffer reorder their weights, or abort when a part is read. */
    const char *name = dc_host.ggml_backend_buffer_name(buffer);
    return (dc_starts_with(name, "CUDA") || dc_starts_with(name, "ROCm") ||
            dc_starts_with(name, "Vulkan")) &&
           !strstr(name, "Split");
}

const void *dc_fetch(void **scratch, const dc_tensor *t, size_t offset, size_t size)
{
    /* Weights and the KV cache are too large to copy without need. */
    const dc_tensor *owner = t->view_src ? t->view_src : t;
    if (dc_is_op(owner, "NONE") && dc_host.ggml_backend_buffer_is_host(owner->buffer))
        return (const char *)t->data + offset;
    *scratch = dc_grow(*scratch, size);
    if (is_repacked(t))
        dc_source_read(*scratch, t, offset, size);
    else
        dc_host.ggml_backend_tensor_get(t, *scratch, offset, size);
    return *scratch;
}

void dc_decode(float *out, const void *elements, int64_t n, int type)
{
    if (type == TYPE_F32)
        memcpy(out, elements, n * sizeof *out);
    else if (dc_is_type(type, "f16"))
        dc_widen_fp16(out, elements, n); /* ggml's is not vectorised */
    else
        dc_host.ggml_get_type_traits(type)->to_float(elements, out, n);
}

float *dc_read(float **out, void **scratch, const dc_tensor *t)
{
    const dc_type_traits *traits = dc_host.ggml_get_type_traits(t->type);
    if (t->nb[0] != traits->block_bytes || (t->type != TYPE_F32 && !traits->to_float))
        dc_give_up("the node %s has an unknown layout; " DC_TESTED, t->name);
    float *row = *out = dc_grow(*out, dc_n_elements(t) * sizeof **out);
    if (t->type == TYPE_F32 && dc_host.ggml_is_contiguous(t)) {
        dc_host.ggml_backend_tensor_get(t, *out, 0, dc_host.ggml_nbytes(t));
        return *out;
    }
    const char *bytes = dc_fetch(scratch, t, 0, dc_host.ggml_nbytes(t));
    for (int64_t k = 0; k < t->ne[3]; k++)
        for (int64_t j = 0; j < t->ne[2]; j++)
            for (int64_t i = 0; i < t->ne[1]; i++, row += t->ne[0])
                dc_decode(row, bytes + i * t->nb[1] + j * t->nb[2] + k * t->nb[3], t->ne[0],
                          t->type);
    return *out;
}
