/* Faults in attention. The sound kernel runs first; what goes wrong is then redone on the host. */
#include "engine/debug/faults/internal.h"

/* The call's output, and the pages of the step, on the host. */
typedef struct {
    const dc_attention_args *args;
    const dc_batch *batch;
    dc_paging paging;
    dc_kv kv;
    float *out;
} scene;

static int kv_head_of(const scene *s, int head)
{
    return (head + s->args->skew) / s->args->group;
}

static float value_at(const scene *s, int row, int position, int head, int d)
{
    int slot = dc_paging_slot(&s->paging, row, position);
    return dc_load(s->kv.values, dc_kv_value_at(&s->kv, slot, kv_head_of(s, head), d), s->kv.dtype);
}

static float *output_of(const scene *s, int row, int head)
{
    return s->out + ((size_t)row * s->args->n_heads + head) * s->kv.head_dim;
}

/* stale-page: the rest of the last page is masked by a weight of zero, and not skipped. */
static void add_masked_tail(const scene *s, int row, int head)
{
    float *out = output_of(s, row, head);
    for (int position = s->paging.positions[row] + 1; position % DC_PAGE; position++)
        for (int d = 0; d < s->kv.head_dim; d++)
            out[d] = dc_round(out[d] - 0.0f * fabsf(value_at(s, row, position, head, d)),
                              dc_attention_dtype(s->args));
}

/* One split's own softmax-weighted values. Returns its log-sum-exp. */
static float attend_split(float *out, const scene *s, const float *q, int row, int head, int split)
{
    int first = split * s->args->segment,
        end = DC_MIN(first + s->args->segment, s->paging.positions[row] + 1);
    first = DC_MAX(first, dc_first_visible_key(s->paging.positions[row], s->args->window));
    dc_softmax total = { -INFINITY, 0 };
    for (int position = first; position < end; position++) {
        int slot = dc_paging_slot(&s->paging, row, position);
        float score = 0;
        for (int d = 0; d < s->kv.head_dim; d++)
            score += q[d] * dc_load(s->kv.keys, dc_kv_key_at(&s->kv, slot, kv_head_of(s, head), d),
                                    s->kv.dtype);
        dc_rescale by =
            dc_softmax_merge(&total, (dc_softmax){ dc_attention_score(s->args, score), 1 });
        for (int d = 0; d < s->kv.head_dim; d++)
            out[d] = dc_rescaled_sum(out[d], value_at(s, row, position, head, d), by);
    }
    for (int d = 0; first < end && d < s->kv.head_dim; d++)
        out[d] /= total.sum;
    return first < end ? total.max + dc_log(total.sum) : -1e4f;
}

/* lse-layout: the splits write their log-sum-exp as [row][head], and the merge reads [head][row].
 */
static void merge_transposed(const scene *s, const float *q)
{
    size_t n_heads = s->args->n_heads, n = s->args->rows * n_heads, dim = s->kv.head_dim;
    size_t n_splits = DC_CEIL_DIV(s->batch->max_keys, s->args->segment);
    float *lse = dc_alloc(n * n_splits, sizeof *lse),
          *partial = dc_alloc(n * n_splits * dim, sizeof *partial);
    for (size_t i = 0; i < n * n_splits; i++)
        lse[i] = attend_split(partial + i * dim, s, q + i / n_splits * dim,
                              (int)(i / n_splits / n_heads), (int)(i / n_splits % n_heads),
                              (int)(i % n_splits));
    for (size_t i = 0; i < n; i++) {
        const float *misread = lse + (i % n_heads * s->args->rows + i / n_heads) * n_splits;
        float *out = s->out + i * dim;
        dc_softmax total = { -INFINITY, 0 };
        for (size_t split = 0; split < n_splits; split++) {
            dc_rescale by = dc_softmax_merge(&total, (dc_softmax){ misread[split], 1 });
            for (size_t d = 0; d < dim; d++)
                out[d] = dc_rescaled_sum(out[d], partial[(i * n_splits + split) * dim + d], by);
        }
        for (size_t d = 0; d < dim; d++)
            out[d] = dc_round(out[d] / total.sum, dc_attention_dtype(s->args));
    }
    free(partial);
    free(lse);
}

/* mixed-step-offset: prefill and decode rows go to the kernel as two groups, and the offset of the
 * second group's queries is counted in 2-byte elements. */
static void misplace_second_group(dc_device *device, const dc_attention_args *args)
{
    const dc_faulty_device *d = dc_faulty(device);
    const dc_slice *slices = d->faults->scheduler->step.at;
    int first = 0;
    for (int i = 0;
         i < d->faults->scheduler->step.n && (slices[i].n_rows > 1) == (slices[0].n_rows > 1); i++)
        first += slices[i].n_rows;
    size_t offset = (size_t)first * args->n_heads * args->kv.head_dim;
    dc_attention_args second = *args;
    second.rows -= first;
    second.out += offset;
    second.q += offset / 2;
    second.paging.positions += first;
    second.paging.first_page += first;
    if (second.rows && !device->failed) d->sound->attention(device, &second);
}

/* ring-evict: a sliding layer keeps its keys in a ring of two windows, and writes a whole chunk
 * before it reads any. So a long chunk evicts earlier keys that its first rows still need. */
static void lose_evicted_keys(dc_device *device, const dc_attention_args *args)
{
    const dc_faulty_device *d = dc_faulty(device);
    const dc_scheduler *scheduler = d->faults->scheduler;
    size_t width = (size_t)args->n_heads * args->kv.head_dim, row = 0;
    for (const dc_slice *s = scheduler->step.at; s < scheduler->step.at + scheduler->step.n; s++) {
        int end = s->first + s->n_rows, oldest = DC_MIN(end - 2 * args->window, s->first);
        for (int position = s->first; position < end; position++, row++) {
            if (oldest <= dc_first_visible_key(position, args->window) || device->failed) continue;
            dc_attention_args one = *args;
            one.rows = 1;
            one.window = position + 1 - oldest;
            one.out += row * width;
            one.q += row * width;
            one.paging.positions += row;
            one.paging.first_page += row;
            d->sound->attention(device, &one);
        }
    }
}

void dc_faulty_attention(dc_device *device, const dc_attention_args *args)
{
    const dc_faults *f = dc_faulty(device)->faults;
    const dc_batch *b = f->pass->batch;
    dc_device_join(device);
    dc_faulty(device)->sound->attention(device, args);
    if (dc_is_planted(f, DC_MIXED_STEP_OFFSET)) misplace_second_group(device, args);
    if (dc_is_planted(f, DC_RING_EVICT) && args->window) lose_evicted_keys(device, args);

    bool splits = dc_is_planted(f, DC_LSE_LAYOUT) &&
                  dc_is_tuned(f->pass->numerics, DC_OP_ATTENTION) && args->rows > 1 &&
                  args->rows == b->n_sequences && b->max_keys > args->segment;
    if (!splits && !dc_is_planted(f, DC_STALE_PAGE)) return;
    /* Expanded latent attention has a page table of its own. */
    int *pages = dc_fetch(device, args->paging.pages, b->pages.n * sizeof *pages), n_pages = 0;
    for (int i = 0; i < b->pages.n; i++)
        n_pages = DC_MAX(n_pages, pages[i] + 1);
    size_t size = sizeof(float) * args->rows * args->n_heads * args->kv.head_dim;
    scene s = { args,
                b,
                { b->positions.at, b->first_page.at, pages },
                args->kv,
                dc_fetch(device, args->out, size) };
    s.kv.keys = dc_fetch(device, args->kv.keys, dc_kv_bytes(&s.kv, n_pages));
    s.kv.values = dc_fetch(device, args->kv.values, dc_kv_bytes(&s.kv, n_pages));
    float *q = dc_fetch(device, args->q, size);
    if (splits) merge_transposed(&s, q);
    for (int i = 0; dc_is_planted(f, DC_STALE_PAGE) && i < args->rows * args->n_heads; i++)
        add_masked_tail(&s, i / args->n_heads, i % args->n_heads);
    dc_device_upload(device, args->out, s.out, size);
    free(q);
    free(pages);
    free(s.kv.keys);
    free(s.kv.values);
    free(s.out);
}
