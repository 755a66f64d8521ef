#include "kernels/latent.h"

#include <string.h>

enum { ALIGNMENT = 256 };

static dc_attention_args attention_of(const dc_latent_args *a, const dc_plan *plan)
{
    return (dc_attention_args){ .paging = a->paging,
                                .rows = a->rows,
                                .n_heads = a->n_heads,
                                .scale = a->scale,
                                .segment = plan->segment,
                                .n_sequences = a->n_sequences,
                                .max_keys = a->max_keys };
}

/* Between two joins, since it reads the op before it and the op after it reads it. */
static void attend(dc_device *device, const dc_attention_args *args)
{
    dc_device_join(device);
    if (!device->failed) device->ops->attention(device, args);
    dc_device_join(device);
}

static void absorb(dc_device *device, const dc_latent_args *a, const dc_plan *plan,
                   dc_buffer *scratch)
{
    dc_latent_shape s = a->shape;
    size_t size =
        DC_ROUND_UP(sizeof(float) * a->rows * a->n_heads * a->latents.head_dim, ALIGNMENT);
    char *memory = dc_buffer_reserve(device, scratch, 2 * size);
    if (!memory) return;
    float *queries = (float *)memory;
    dc_attention_args attention = attention_of(a, plan);
    attention.out = (float *)(memory + size);
    attention.q = queries;
    attention.kv = a->latents;
    attention.group = a->n_heads;
    attention.is_unrounded = plan->partial != plan->dtype;
    DC_RUN(device, project_heads, .out = queries, .x = a->q, .weights = a->key_weights,
           .rows = a->rows, .n_heads = a->n_heads, .k = s.own_dim, .n = s.rank,
           .n_rotary = s.rope_dim, .keeps_rotary = true, .dtype = plan->partial);
    attend(device, &attention);
    DC_RUN(device, project_heads, .out = a->out, .x = attention.out, .weights = a->value_weights,
           .rows = a->rows, .n_heads = a->n_heads, .k = s.rank, .n = s.value_dim,
           .n_rotary = s.rope_dim, .dtype = plan->dtype);
}

static void expand(dc_device *device, const dc_latent_args *a, const dc_plan *plan,
                   dc_buffer *scratch)
{
    dc_latent_shape s = a->shape;
    dc_kv kv = { .n_heads = a->n_heads, .head_dim = s.rope_dim + s.own_dim, .dtype = plan->dtype };
    size_t kv_size = DC_ROUND_UP(dc_kv_bytes(&kv, a->n_pages), ALIGNMENT),
           out_size = sizeof(float) * a->rows * a->n_heads * kv.head_dim;
    char *memory =
        dc_buffer_reserve(device, scratch, 2 * kv_size + out_size + a->n_pages * sizeof(int));
    if (!memory) return;
    kv.keys = memory;
    kv.values = memory + kv_size;
    int *pages = (int *)(memory + 2 * kv_size + out_size);
    dc_attention_args attention = attention_of(a, plan);
    attention.out = (float *)(memory + 2 * kv_size);
    attention.q = a->q;
    attention.kv = kv;
    attention.paging.pages = pages;
    attention.group = 1;
    DC_RUN(device, expand_latents, .out = kv, .out_pages = pages, .latents = a->latents,
           .pages = a->paging.pages, .n_pages = a->n_pages, .key_weights = a->key_weights,
           .value_weights = a->value_weights, .shape = s);
    attend(device, &attention);
    DC_RUN(device, copy, .out = a->out, .x = attention.out, .rows = a->rows * a->n_heads,
           .width = s.value_dim, .out_stride = s.value_dim, .x_stride = kv.head_dim);
}

void dc_latent_attention(dc_device *device, const dc_latent_args *args, const dc_plan *plan,
                         dc_buffer *scratch)
{
    if (args->n_heads) (plan->form == DC_EXPANDED ? expand : absorb)(device, args, plan, scratch);
}

void dc_latent_lay_out(float *key_weights, float *value_weights, const float *columns,
                       dc_latent_shape s)
{
    size_t n_key_weights = (size_t)s.own_dim * s.rank;
    memcpy(key_weights, columns, n_key_weights * sizeof *columns);
    for (size_t d = 0; d < (size_t)s.value_dim; d++)
        for (size_t r = 0; r < (size_t)s.rank; r++)
            value_weights[r * s.value_dim + d] = columns[n_key_weights + d * s.rank + r];
}
