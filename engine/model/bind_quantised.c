/* Quantised matrices in safetensors files, where each is several tensors. Their names and types
 * tell the format. */
#include "engine/model/binder.h"

#include <string.h>

#define SHAPE(...) (int64_t[]){ __VA_ARGS__ }, DC_COUNT(((int64_t[]){ __VA_ARGS__ }))

/* One matrix, or a stack of the experts' matrices. */
typedef struct {
    dc_binder *b;
    const char *module;
    char *stem;       /* of its tensors' names: "" or "in_proj." for "weight" or "in_proj.weight" */
    const char *last; /* "weight", or "gate_up_proj" */
    int n_stacked;    /* or 0 */
    int n, k;
    bool is_transposed;
    size_t codes_size, scales_size; /* of each in a stack */
} matrix;

/* A name that starts with "_" follows the matrix's own; another replaces its last word. */
static char *name_of(const matrix *m, const char *name)
{
    return dc_format("%s%s%s", m->stem, *name == '_' || !*name ? m->last : "", name);
}

static const dc_stored_tensor *find(const matrix *m, const char *name)
{
    char *part = name_of(m, name);
    const dc_stored_tensor *t = dc_binder_find(m->b, m->module, part);
    free(part);
    return t;
}

/* In a stack, its shape has one more dimension in front. After a failure it has no bytes. */
static dc_stored_tensor take(const matrix *m, const char *name, const char *type,
                             const int64_t *shape, int n_dims)
{
    int64_t stacked[DC_MAX_DIMS + 1] = { m->n_stacked };
    memcpy(stacked + 1, shape, n_dims * sizeof *shape);
    char *part = name_of(m, name);
    const dc_stored_tensor *t = dc_binder_take(m->b, m->module, part, type, stacked + !m->n_stacked,
                                               n_dims + (m->n_stacked > 0));
    free(part);
    return t ? *t : (dc_stored_tensor){ .type = "F32" };
}

static size_t size_of_each(const matrix *m, dc_stored_tensor t)
{
    return t.size / DC_MAX(m->n_stacked, 1);
}

static bool is_scalar(const matrix *m, const dc_stored_tensor *t)
{
    int64_t n = 1;
    for (int d = m->n_stacked > 0; d < t->n_dims; d++)
        n *= t->shape[d];
    return n == 1;
}

/* It may have the shape [] or [1]. */
static dc_stored_tensor take_scalar(const matrix *m, const char *name)
{
    const dc_stored_tensor *t = find(m, name);
    int n_dims = t && is_scalar(m, t) ? DC_MAX(t->n_dims - (m->n_stacked > 0), 0) : 0;
    return take(m, name, NULL, (int64_t[DC_MAX_DIMS]){ 1, 1, 1, 1, 1, 1, 1, 1 }, n_dims);
}

/* A scale that stands alone, of the `index`th matrix in a stack; or 0 after a failure. */
static float read_scale(const matrix *m, const char *name, int index)
{
    dc_stored_tensor t = take_scalar(m, name);
    if (!t.bytes) return 0;
    const dc_number_format *format = &dc_formats[dc_dtype_by_stored_name(t.type)];
    float scale = format->decode((const char *)t.bytes + index * format->size);
    if (scale > 0 && dc_is_finite(scale)) return scale;
    m->b->status = dc_fail(m->b->err, "%s: tensor '%s' is %g, but a scale must be positive", t.file,
                           t.name, scale);
    return 0;
}

/* The size of which `n_parts` cover `n`. If none fits, that which config.json names first, so that
 * the error shows the shape which that implies. */
static int size_of_parts(int n, int64_t n_parts, const dc_ints *sizes)
{
    if (n_parts == 1) return n;
    for (int i = 0; i < sizes->n; i++)
        if (DC_CEIL_DIV(n, sizes->at[i]) == n_parts) return sizes->at[i];
    return sizes->n ? sizes->at[0] : n;
}

static int64_t side_of(const matrix *m, const char *name, int dim)
{
    const dc_stored_tensor *t = find(m, name);
    dim += m->n_stacked > 0;
    return t && dim < t->n_dims ? t->shape[dim] : 1;
}

static void set_group(dc_quantised *q, const matrix *m, const char *scales, int dim)
{
    q->group =
        size_of_parts(m->k, side_of(m, scales, dim), &m->b->model->config.quantization.groups);
}

static void set_scales(dc_quantised *q, matrix *m, dc_stored_tensor t, size_t n_stride,
                       size_t k_stride)
{
    q->scales = (dc_array){ t.bytes, n_stride, k_stride };
    q->scale_format = dc_format_by_stored_name(t.type);
    m->scales_size = size_of_each(m, t);
}

static void set_codes(dc_quantised *q, matrix *m, dc_stored_tensor t, size_t n_stride,
                      size_t k_stride)
{
    q->codes = (dc_array){ t.bytes, n_stride, k_stride };
    m->codes_size = size_of_each(m, t);
}

/* A scale for the tensor, for each column, or for each block. ModelOpt gives blocks four
 * dimensions. */
static void bind_fp8(dc_quantised *q, matrix *m)
{
    bool turns = m->is_transposed;
    q->format = DC_SCALED_FP8;
    set_codes(q, m, take(m, "", "F8_E4M3", SHAPE(turns ? m->k : m->n, turns ? m->n : m->k)),
              turns ? 1 : m->k, turns ? m->n : 1);
    const char *name = find(m, "_scale_inv") ? "_scale_inv" : "_scale";
    const dc_stored_tensor *t = find(m, name);
    int n_dims = t ? t->n_dims - (m->n_stacked > 0) : 0;
    turns &= n_dims == 2;
    int64_t n_rows = side_of(m, name, turns);
    set_group(q, m, name, n_dims == 4 ? 2 : !turns);
    q->columns_a_scale =
        n_rows == m->n
            ? 1
            : size_of_parts(m->n, n_rows, &m->b->model->config.quantization.block_columns);
    int n = DC_CEIL_DIV(m->n, q->columns_a_scale), k = dc_quantised_n_groups(q);
    set_scales(q, m,
               !t || is_scalar(m, t) ? take_scalar(m, name)
               : n_dims == 1         ? take(m, name, NULL, SHAPE(n))
               : n_dims == 4         ? take(m, name, NULL, SHAPE(n, 1, k, 1))
                                     : take(m, name, NULL, SHAPE(turns ? k : n, turns ? n : k)),
               turns ? 1 : k, turns ? n : 1);
}

/* Most checkpoints have the tensor even where groups are runs. */
static void bind_group_order(dc_quantised *q, const matrix *m, const char *name)
{
    const dc_quantization *stated = &m->b->model->config.quantization;
    bool is_needed = stated->is_stated && !stated->has_groups_in_runs && q->group < m->k;
    if (!is_needed && !find(m, name)) return;
    dc_stored_tensor t = take(m, name, "I32", SHAPE(m->k));
    q->group_of = t.bytes;
    bool is_scattered = false;
    for (int k = 0; k < m->k && m->b->status == DC_OK; k++) {
        int group = dc_quantised_group_of(q, k);
        is_scattered |= group != k / q->group;
        if (group < 0 || group >= dc_quantised_n_groups(q))
            m->b->status =
                dc_fail(m->b->err, "%s: tensor '%s' names the group %d, but there are %d", t.file,
                        t.name, group, dc_quantised_n_groups(q));
    }
    if (!is_scattered) q->group_of = NULL;
}

/* AutoGPTQ gave every layer a bias. One that is all zeros needs no place in the model. */
static void accept_empty_bias(const matrix *m)
{
    const dc_stored_tensor *t = find(m, "bias");
    size_t n_zeros = 0;
    while (t && n_zeros < t->size && !((const char *)t->bytes)[n_zeros])
        n_zeros++;
    if (t && n_zeros == t->size) dc_binder_use(m->b, t);
}

/* AWQ and GPTQ. */
static void bind_qweight(dc_quantised *q, matrix *m)
{
    int n_words = DC_CEIL_DIV(m->n, 8);
    q->format = m->b->model->config.quantization.qweight_format;
    if (q->format == DC_AWQ)
        set_codes(q, m, take(m, "qweight", "I32", SHAPE(m->k, n_words)), 1, 8 * (size_t)n_words);
    else
        set_codes(q, m, take(m, "qweight", "I32", SHAPE(DC_CEIL_DIV(m->k, 8), m->n)), 1, m->n);
    set_group(q, m, "scales", 0);
    int n_groups = dc_quantised_n_groups(q);
    set_scales(q, m, take(m, "scales", NULL, SHAPE(n_groups, m->n)), 1, m->n);
    q->zeros = (dc_array){ take(m, "qzeros", "I32", SHAPE(n_groups, n_words)).bytes, 1,
                           8 * (size_t)n_words };
    bind_group_order(q, m, "g_idx");
    accept_empty_bias(m);
}

static void bind_packed_int4(dc_quantised *q, matrix *m)
{
    int n_words = DC_CEIL_DIV(m->k, 8);
    q->format = DC_PACKED_INT4;
    set_codes(q, m, take(m, "_packed", "I32", SHAPE(m->n, n_words)), 8 * (size_t)n_words, 1);
    set_group(q, m, "_scale", 1);
    int n_groups = dc_quantised_n_groups(q);
    set_scales(q, m, take(m, "_scale", NULL, SHAPE(m->n, n_groups)), n_groups, 1);
    if (find(m, "_zero_point") || !m->b->model->config.quantization.has_symmetric_ints)
        q->zeros =
            (dc_array){ take(m, "_zero_point", "I32", SHAPE(DC_CEIL_DIV(m->n, 8), n_groups)).bytes,
                        n_groups, 1 };
    if (find(m, "_shape")) dc_binder_use(m->b, find(m, "_shape"));
    bind_group_order(q, m, "_g_idx");
}

static void bind_fp4(dc_quantised *q, matrix *m, int format, const char *codes, const char *scales)
{
    q->format = format;
    q->group = dc_formats[format].group;
    int n_groups = dc_quantised_n_groups(q), n_bytes = DC_CEIL_DIV(m->k, 2);
    if (dc_streq(codes, "_blocks")) n_bytes = n_groups * 16;
    set_codes(q, m,
              dc_streq(codes, "_blocks") ? take(m, codes, "U8", SHAPE(m->n, n_groups, 16))
                                         : take(m, codes, "U8", SHAPE(m->n, n_bytes)),
              2 * (size_t)n_bytes, 1);
    set_scales(q, m, take(m, scales, format == DC_MXFP4 ? "U8" : "F8_E4M3", SHAPE(m->n, n_groups)),
               n_groups, 1);
    if (format != DC_MXFP4)
        q->tensor_scale = read_scale(m, format == DC_NVFP4 ? "_global_scale" : "_scale_2", 0);
}

static bool is_of_type(const dc_stored_tensor *t, const char *type)
{
    return t && dc_streq(t->type, type);
}

/* Only fp8 and gpt-oss's MXFP4 come in stacks. */
static void bind_by_format(dc_quantised *q, matrix *m)
{
    const dc_quantization *stated = &m->b->model->config.quantization;
    if (is_of_type(find(m, ""), "F8_E4M3"))
        bind_fp8(q, m);
    else if (find(m, "_blocks"))
        bind_fp4(q, m, DC_MXFP4, "_blocks", "_scales");
    else if (m->n_stacked)
        return;
    else if (is_of_type(find(m, ""), "U8"))
        bind_fp4(q, m, DC_MODELOPT_NVFP4, "", "_scale");
    else if (is_of_type(find(m, "_packed"), "U8"))
        bind_fp4(q, m, is_of_type(find(m, "_scale"), "U8") ? DC_MXFP4 : DC_NVFP4, "_packed",
                 "_scale");
    else if (find(m, "_packed"))
        bind_packed_int4(q, m);
    else if (find(m, "qweight") && stated->qweight_format)
        bind_qweight(q, m);
    else if (find(m, "qweight"))
        m->b->status = dc_fail(m->b->err,
                               "%s: tensor '%s' is quantised, but config.json has no "
                               "quantization_config that says whether by AWQ or by GPTQ",
                               find(m, "qweight")->file, find(m, "qweight")->name);
}

/* Stacks share their module, so each has its own name in front. */
static const char *name_of_input_scale(const matrix *m)
{
    if (m->n_stacked) return find(m, "_input_scale") ? "_input_scale" : "_activation_scale";
    return find(m, "activation_scale") ? "activation_scale" : "input_scale";
}

/* ModelOpt keeps the reciprocal of what dc_rounding has for fp4. */
static void bind_input_scale(dc_quantised *q, const matrix *m, int index)
{
    const dc_input_rule *rule =
        &m->b->model->config.quantization.inputs[dc_formats[q->format].coding.levels];
    bool is_fp4 = rule->rounding.levels == DC_FP4_LEVELS;
    const char *name =
        is_fp4 && q->format == DC_NVFP4 ? "input_global_scale" : name_of_input_scale(m);
    if (!is_fp4 && rule->scale != DC_INPUT_FIXED && !find(m, name)) return;
    q->input_scale = read_scale(m, name, index);
    if (q->format == DC_MODELOPT_NVFP4 && q->input_scale > 0) q->input_scale = 1 / q->input_scale;
}

/* One for each matrix in a stack, like the `first`. */
static dc_weights *unstack(const matrix *m, dc_quantised first)
{
    int n = DC_MAX(m->n_stacked, 1);
    dc_quantised *all = dc_binder_keep(m->b, n, sizeof *all);
    dc_weights *weights = dc_binder_parts(m->b, n);
    for (int i = 0; i < n; i++) {
        all[i] = first;
        all[i].codes.bytes += i * m->codes_size;
        all[i].scales.bytes += i * m->scales_size;
        bind_input_scale(&all[i], m, i);
        weights[i] = dc_weights_quantised(&all[i], m->n);
    }
    return weights;
}

dc_weights *dc_bind_quantised(dc_binder *b, const char *module, const char *part, int n_stacked,
                              int n, int k, bool is_transposed)
{
    if (b->status != DC_OK) return NULL;
    const char *dot = strrchr(part, '.'), *last = dot ? dot + 1 : part;
    matrix m = { b, module, dc_strndup(part, last - part), last, n_stacked, n, k, is_transposed };
    dc_quantised first = { .k = k, .columns_a_scale = 1 };
    bind_by_format(&first, &m);
    dc_weights *weights = first.format && b->status == DC_OK ? unstack(&m, first) : NULL;
    free(m.stem);
    return b->status == DC_OK ? weights : NULL;
}

float dc_bind_cache_scale(dc_binder *b, int layer, char which)
{
    static const char *const places[] = { "%c_scale", "%c_proj.%c_scale", "attn.%c_scale",
                                          "%c_proj.output_scale", "kv_scale" };
    char *module = dc_format("layers.%d.self_attn", layer), no_stem[] = "";
    matrix m = { b, module, no_stem };
    float scale = 0;
    for (int i = 0; i < DC_COUNT(places) && scale == 0; i++) {
        char *name = dc_format(places[i], which, which);
        if (find(&m, name)) scale = read_scale(&m, name, 0);
        free(name);
    }
    free(module);
    return scale;
}
