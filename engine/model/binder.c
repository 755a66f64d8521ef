#include "engine/model/binder.h"

#include <string.h>

const dc_stored_tensor *dc_binder_find(const dc_binder *b, const char *module, const char *part)
{
    const char *prefixes[] = { b->family->prefix, "", "model.language_model.",
                               "language_model.model.", "language_model." };
    int n_prefixes =
        b->model->config.is_multimodal || b->family->has_mrope ? DC_COUNT(prefixes) : 2;
    const dc_stored_tensor *tensor = NULL;
    for (int i = 0; i < n_prefixes && !tensor; i++) {
        char *name = dc_format("%s%s.%s", prefixes[i], module, part);
        tensor = dc_checkpoint_find(b->checkpoint, name);
        free(name);
    }
    return tensor;
}

static void fail_on_shape(dc_binder *b, const dc_stored_tensor *t, const int64_t *shape, int n_dims)
{
    dc_text text = { 0 };
    for (int d = 0; d < t->n_dims; d++)
        dc_text_printf(&text, "%s%lld", d ? ", " : "", (long long)t->shape[d]);
    dc_text_printf(&text, "], but %s implies [", b->checkpoint->config_name);
    for (int d = 0; d < n_dims; d++)
        dc_text_printf(&text, "%s%lld", d ? ", " : "", (long long)shape[d]);
    b->status = dc_fail(b->err, "%s: tensor '%s' has the shape [%s]", t->file, t->name, text.bytes);
    free(text.bytes);
}

void dc_binder_use(dc_binder *b, const dc_stored_tensor *tensor)
{
    b->used[tensor - b->checkpoint->tensors.at] = true;
}

const dc_stored_tensor *dc_binder_take(dc_binder *b, const char *module, const char *part,
                                       const char *type, const int64_t *shape, int n_dims)
{
    const dc_stored_tensor *t = dc_binder_find(b, module, part);
    if (b->status != DC_OK) return NULL;
    if (!t)
        b->status = dc_fail(b->err, "%s: the checkpoint lacks the tensor '%s.%s'",
                            b->checkpoint->source, module, part);
    else if (type ? !dc_streq(t->type, type) : dc_dtype_by_stored_name(t->type) < 0)
        b->status = dc_fail(b->err, "%s: tensor '%s' is %s, but only %s is supported there",
                            t->file, t->name, t->type, type ? type : "F32, F16 or BF16");
    else if (t->n_dims != n_dims || memcmp(t->shape, shape, n_dims * sizeof *shape) != 0)
        fail_on_shape(b, t, shape, n_dims);
    if (b->status != DC_OK) return NULL;
    dc_binder_use(b, t);
    return t;
}

dc_weights dc_bind_shape(dc_binder *b, const char *module, const char *part, const int64_t *shape,
                         int n_dims)
{
    const dc_stored_tensor *t = dc_binder_take(b, module, part, NULL, shape, n_dims);
    if (!t) return (dc_weights){ 0 };
    int k = n_dims > 1 ? (int)shape[n_dims - 1] : 1,
        n = (int)(n_dims > 2 ? shape[0] * shape[1] : shape[0]);
    dc_dtype dtype = dc_dtype_by_stored_name(t->type);
    return (dc_weights){ t->bytes, dtype, n, k, k, 1, .order = t->row_order };
}

/* A GGUF file's quantised matrix is one tensor, of blocks. */
static dc_weights bind_blocks(dc_binder *b, const char *module, const char *part, int format, int n,
                              int k)
{
    const dc_stored_tensor *t =
        dc_binder_take(b, module, part, dc_formats[format].stored_name, (int64_t[]){ n, k }, 2);
    if (!t) return (dc_weights){ 0 };
    dc_quantised *q = dc_binder_keep(b, 1, sizeof *q);
    *q = (dc_quantised){ format, k, dc_formats[format].group, { t->bytes } };
    dc_weights w = dc_weights_quantised(q, n);
    w.order = t->row_order;
    return w;
}

dc_weights dc_bind(dc_binder *b, const char *module, const char *part, int n, int k,
                   bool transposed)
{
    const dc_stored_tensor *t = dc_binder_find(b, module, part);
    int format = t ? dc_format_by_stored_name(t->type) : -1;
    if (k && !transposed && format >= DC_N_FORMATS)
        return bind_blocks(b, module, part, format, n, k);
    const dc_weights *quantised =
        k ? dc_bind_quantised(b, module, part, 0, n, k, transposed) : NULL;
    if (quantised) return *quantised;
    dc_weights w = dc_bind_shape(b, module, part,
                                 (int64_t[]){ transposed ? k : n, transposed ? n : k }, k ? 2 : 1);
    return transposed ? dc_weights_transpose(w) : w;
}

void *dc_binder_keep(dc_binder *b, int n, size_t size)
{
    DC_PUSH(b->model->parts, dc_alloc(n, size));
    return b->model->parts.at[b->model->parts.n - 1];
}

dc_weights *dc_binder_parts(dc_binder *b, int n)
{
    return dc_binder_keep(b, n, sizeof(dc_weights));
}
