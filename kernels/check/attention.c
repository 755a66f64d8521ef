/* The cases of the KV cache, and of the ops that read it. */
#include "kernels/check/trial.h"
#include "kernels/latent.h"
#include "kernels/latent_oracle.h"
#include "kernels/scan_oracle.h"

/* A cache that holds one sequence, in scattered pages, with NaNs wherever nothing was written.
 * Its `rows` are spread over the sequence, the last position first. */
typedef struct {
    dc_kv kv;
    dc_paging paging;
    const float *keys, *values;
    const int *positions;
} filled_cache;

/* A latent cache has its keys for values too. */
static filled_cache fill_cache(dc_trial *t, int rows, int length, int n_heads, int head_dim,
                               bool is_latent)
{
    int n_pages = DC_CEIL_DIV(length, DC_PAGE);
    size_t n = (size_t)length * n_heads * head_dim;
    int *pages = dc_trial_host(t, n_pages + 1, sizeof(int)),
        *slots = dc_trial_host(t, length, sizeof(int));
    int *positions = dc_trial_host(t, rows, sizeof(int)),
        *first_page = dc_trial_host(t, rows, sizeof(int));
    for (int i = 0; i < n_pages; i++)
        pages[1 + i] = 2 * (n_pages - i) - 1;
    for (int p = 0; p < length; p++)
        slots[p] = pages[1 + p / DC_PAGE] * DC_PAGE + p % DC_PAGE;
    for (int r = 0; r < rows; r++) {
        positions[r] = length - 1 - r * length / rows;
        first_page[r] = 1;
    }
    filled_cache cache = { .kv = { .n_heads = n_heads, .head_dim = head_dim, .dtype = t->dtype },
                           .positions = positions };
    cache.keys = dc_trial_values(t, n, 2);
    cache.values = is_latent ? cache.keys : dc_trial_values(t, n, 2);
    cache.kv.keys = dc_trial_dirty(t, dc_kv_bytes(&cache.kv, 2 * n_pages));
    cache.kv.values = dc_trial_dirty(t, dc_kv_bytes(&cache.kv, 2 * n_pages));
    cache.paging = (dc_paging){ UPLOAD(positions, rows), UPLOAD(first_page, rows),
                                UPLOAD(pages, n_pages + 1) };
    DC_RUN(t->device, kv_write, .kv = cache.kv, .k = UPLOAD(cache.keys, n),
           .v = UPLOAD(cache.values, n), .slots = UPLOAD(slots, length), .rows = length);
    return cache;
}

/* rows, length, heads, head_dim */
void dc_try_kv(dc_trial *t, const int *shape)
{
    size_t rows = shape[0], width = (size_t)shape[2] * shape[3];
    filled_cache cache = fill_cache(t, shape[0], shape[1], shape[2], shape[3], false);
    float *out = dc_trial_output(t, 2 * rows * width);
    DC_RUN(t->device, kv_read, .out = out, .kv = cache.kv, .paging = cache.paging,
           .rows = shape[0]);
    for (size_t i = 0; i < 2 * rows * width; i++) {
        const float *source = i / width % 2 ? cache.values : cache.keys;
        t->exact[i] = (dc_exact){ source[cache.positions[i / width / 2] * width + i % width], 0 };
    }
}

/* rows, length, query heads, head_dim, group, skew, segment, window, with a cap and sinks */
void dc_try_attention(dc_trial *t, const int *shape)
{
    int n_heads = shape[2], group = shape[4], skew = shape[5], window = shape[7];
    int n_kv_heads = (n_heads - 1 + skew) / group + 1;
    size_t head_dim = shape[3], n_queries = (size_t)shape[0] * n_heads;
    filled_cache cache = fill_cache(t, shape[0], shape[1], n_kv_heads, shape[3], false);
    const float *q = dc_trial_values(t, n_queries * head_dim, 2);
    float scale = 1.0f / sqrtf((float)head_dim), *out = dc_trial_output(t, n_queries * head_dim);
    const float *sinks = shape[8] ? dc_trial_values(t, n_heads, 4) : NULL;
    float softcap = shape[8] ? 1.5f : 0;
    DC_RUN(t->device, attention, .out = out, .q = UPLOAD(q, n_queries * head_dim), .kv = cache.kv,
           .paging = cache.paging, .rows = shape[0], .n_heads = n_heads, .group = group,
           .skew = skew, .window = window, .scale = scale, .softcap = softcap,
           .sinks = UPLOAD(sinks, n_heads), .segment = shape[6], .tensor_cores = t->tensor_cores,
           .max_keys = shape[1]);
    for (size_t i = 0; i < n_queries; i++) {
        int n_keys = cache.positions[i / n_heads] + 1,
            hidden = window ? DC_MAX(n_keys - window, 0) : 0;
        size_t at = ((size_t)hidden * n_kv_heads + (i % n_heads + skew) / group) * head_dim;
        dc_head head = { q + i * head_dim,
                         cache.keys + at,
                         cache.values + at,
                         n_kv_heads * head_dim,
                         n_keys - hidden,
                         shape[3],
                         scale,
                         t->dtype,
                         t->tensor_cores,
                         softcap,
                         sinks ? sinks + i % n_heads : NULL };
        dc_oracle_attention(t->exact + i * head_dim, &head);
    }
}

/* rows, length, heads, rope_dim, rank, own_dim, value_dim, tuned, with a prefill */
void dc_try_latent_attention(dc_trial *t, const int *shape)
{
    dc_latent_shape s = { shape[3], shape[4], shape[5], shape[6] };
    size_t rows = shape[0], n_heads = shape[2], dim = s.rope_dim + s.own_dim,
           n_keys = (size_t)s.own_dim * s.rank, n_values = (size_t)s.value_dim * s.rank;
    filled_cache cache = fill_cache(t, shape[0], shape[1], 1, s.rope_dim + s.rank, true);
    const float *q = dc_trial_values(t, rows * n_heads * dim, 2),
                *columns =
                    dc_trial_values(t, n_heads * (n_keys + n_values), 1 / sqrtf((float)s.rank));
    float *keys = dc_trial_host(t, n_heads * n_keys, sizeof *keys),
          *values = dc_trial_host(t, n_heads * n_values, sizeof *values);
    for (size_t h = 0; h < n_heads; h++)
        dc_latent_lay_out(keys + h * n_keys, values + h * n_values,
                          columns + h * (n_keys + n_values), s);
    dc_plan plan = dc_plan_latent_attention((dc_numerics){ shape[7] ? ~0U : 0, t->dtype }, shape[0],
                                            shape[8] ? 1 : shape[0], shape[1], shape[8]);
    dc_latent_args args = { .out = dc_trial_output(t, rows * n_heads * s.value_dim),
                            .latents = cache.kv,
                            .paging = cache.paging,
                            .n_pages = 1 + DC_CEIL_DIV(shape[1], DC_PAGE),
                            .rows = shape[0],
                            .n_heads = shape[2],
                            .shape = s,
                            .scale = 1.0f / sqrtf((float)dim),
                            .max_keys = shape[1] };
    args.q = UPLOAD(q, rows * n_heads * dim);
    args.key_weights = UPLOAD(keys, n_heads * n_keys);
    args.value_weights = UPLOAD(values, n_heads * n_values);
    dc_buffer scratch = { 0 };
    dc_latent_attention(t->device, &args, &plan, &scratch);
    DC_PUSH(t->device_memory, scratch.memory);
    for (size_t h = 0; h < n_heads; h++) {
        dc_expansion *head =
            dc_expansion_new(cache.keys, shape[1], columns + h * (n_keys + n_values), s);
        for (size_t i = h; i < rows * n_heads; i += n_heads)
            dc_oracle_latent_attention(t->exact + i * s.value_dim, head, q + i * dim,
                                       cache.positions[i / n_heads] + 1, args.scale, &plan);
        dc_expansion_free(head);
    }
}

/* length, heads, group, key_dim, value_dim, taps, in chunks. The first call has rows 1 and 2 of a
 * sequence, and keeps no state of the second. The next has all rows from 3 on, and one copy as
 * padding. With `in chunks` of 1 that is a prefill; with 2, one that starts again from a blank
 * state. */
void dc_try_scan(dc_trial *t, const int *shape)
{
    int length = shape[0];
    dc_scan_shape s = { shape[1] + 1, shape[2], shape[3], shape[4], shape[5] };
    size_t width = (size_t)s.group * s.value_dim, dim = s.key_dim + s.group + width / 2,
           all = shape[1] * width,
           n_weights = s.n_heads * (2 * (size_t)s.key_dim + width) * s.n_taps,
           n_rates = (size_t)s.n_heads * s.group;
    filled_cache cache = fill_cache(t, length, length, shape[1], (int)dim, false);
    dc_scan_head head = {
        .stride = shape[1] * dim, .shape = s, .dtype = t->dtype, .may_be_chunked = shape[6]
    };
    head.convolution = dc_trial_values(t, n_weights, 1);
    head.log_rates = dc_trial_values(t, n_rates, 3);
    head.step_biases = dc_trial_values(t, n_rates, 3);
    int *positions = dc_trial_host(t, length, sizeof *positions);
    for (int row = 0; row < length; row++)
        positions[row] = row + 1;
    const dc_scan_sequence calls[] = { { 0, 2, 0, 1, 0, true, 2, 0 },
                                       { 2, length - 3, 1, 1, shape[6] == 2 ? 0 : 2, shape[6] == 2,
                                         length, 0, true } };
    dc_scan_args args = { dc_trial_output(t, length * all),
                          cache.kv,
                          cache.paging,
                          .n_sequences = 1,
                          .rows = length,
                          .shape = s,
                          .first_head = 1,
                          .in_chunks = shape[6] };
    args.paging.positions = UPLOAD(positions, length);
    args.sequences = UPLOAD(calls, 2);
    args.states = dc_trial_dirty(t, 2 * all * s.key_dim * sizeof(float));
    args.convolution = UPLOAD(head.convolution, n_weights);
    args.log_rates = UPLOAD(head.log_rates, n_rates);
    args.step_biases = UPLOAD(head.step_biases, n_rates);
    for (int call = 0; call < 2 && !t->device->failed; call++, args.sequences++)
        t->device->ops->scan(t->device, &args);
    dc_exact *exact = dc_trial_host(t, length * width, sizeof *exact);
    for (size_t h = 0; h < (size_t)shape[1]; h++) {
        head.left = cache.keys + h * dim;
        head.right = cache.values + h * dim;
        head.head = (int)h + 1;
        dc_oracle_scan(exact, &head, 1, length);
        for (size_t i = 0; i < length * width; i++)
            t->exact[i / width * all + h * width + i % width] =
                exact[i / width + 1 < (size_t)length ? i : i - width];
    }
}
