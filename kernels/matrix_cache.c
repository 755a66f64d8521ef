#include "kernels/matrix_cache.h"

#include "base/text.h"
#include "kernels/fingerprint.h"

enum { ROW_WIDTH = 4096, ROW_SIZE = ROW_WIDTH * sizeof(float) };

typedef struct {
    char *source;
    dc_matrix matrix;
    size_t size;
    uint64_t fingerprint;
} entry;

struct dc_matrix_cache {
    dc_device *loader;
    uint64_t *keys;
    dc_buffer sums;
    DC_LIST(entry) entries;
    int n_lent;
    dc_matrix_counts *counts;
};

dc_matrix_cache *dc_matrix_cache_new(dc_device *loader)
{
    uint64_t keys[ROW_WIDTH];
    for (int i = 0; i < ROW_WIDTH; i++)
        keys[i] = dc_fingerprint_key(i);
    dc_matrix_cache cache = { loader, dc_device_clone(loader, keys, sizeof keys) };
    return dc_memdup(&cache, 1, sizeof cache);
}

static void drop_from(dc_matrix_cache *c, int first)
{
    while (c->entries.n > first) {
        entry *last = &c->entries.at[--c->entries.n];
        dc_matrix_release(c->loader, &last->matrix);
        free(last->source);
    }
}

void dc_matrix_cache_free(dc_matrix_cache *c)
{
    if (!c) return;
    drop_from(c, 0);
    dc_device_release(c->loader, c->keys);
    dc_device_release(c->loader, c->sums.memory);
    dc_device_close(c->loader);
    free(c->entries.at);
    free(c);
}

bool dc_matrix_cache_fits(const dc_matrix_cache *c, const dc_device *device)
{
    return device->ops == c->loader->ops;
}

void dc_matrix_cache_lend(dc_matrix_cache *c, dc_device *device, dc_matrix_counts *counts)
{
    c->n_lent = 0;
    c->counts = counts;
    device->matrix_cache = c;
}

static void describe(dc_text *out, const dc_weights *w)
{
    dc_text_printf(out, "(%p %d %d %d %zu %zu %d %d %d %p", w->bytes, w->dtype, w->n, w->k,
                   w->n_stride, w->k_stride, w->part_width, w->first, w->first_k,
                   (const void *)w->order);
    for (int i = 0; w->parts && i * w->part_width < w->first + w->n; i++)
        describe(out, &w->parts[i]);
    dc_text_puts(out, ")");
}

/* The device takes the bytes as rows of fp32, and the host takes what is left of a row. */
static uint64_t fingerprint_of(dc_matrix_cache *c, const entry *e)
{
    int rows = (int)(e->size / ROW_SIZE);
    size_t sums_size = rows * sizeof(dc_row_sums), n_left = e->size % ROW_SIZE;
    dc_row_sums *sums = dc_buffer_reserve(c->loader, &c->sums, sums_size);
    if (c->loader->failed) return 0;
    dc_device_fill(c->loader, sums, 0, sums_size);
    if (rows)
        DC_RUN(c->loader, fingerprint, .sums = sums, .x = e->matrix.data, .keys = c->keys,
               .rows = rows, .width = ROW_WIDTH, .stride = ROW_WIDTH);
    dc_row_sums *on_host = dc_alloc(rows, sizeof *on_host);
    float left[ROW_WIDTH] = { 0 };
    dc_device_download(c->loader, on_host, sums, sums_size);
    dc_device_download(c->loader, left, (char *)e->matrix.data + e->size - n_left, n_left);
    uint64_t fingerprint = dc_fingerprint(left, ROW_WIDTH);
    for (int row = 0; row < rows; row++)
        fingerprint = dc_random_at(fingerprint, on_host[row].fingerprint);
    free(on_host);
    return fingerprint;
}

static void load(dc_matrix_cache *c, entry *e, const dc_weights *weights, dc_dtype dtype)
{
    dc_matrix_release(c->loader, &e->matrix);
    e->matrix = (dc_matrix){ .n = weights->n, .k = weights->k, .dtype = dtype };
    if (!c->loader->failed) e->size = dc_matrix_fill(c->loader, &e->matrix, weights);
    e->fingerprint = fingerprint_of(c, e);
    c->counts->n_loaded++;
}

dc_matrix dc_matrix_cache_borrow(dc_device *device, const dc_weights *weights, dc_dtype dtype)
{
    dc_matrix_cache *c = device->matrix_cache;
    int index = c->n_lent++;
    dc_text source = { 0 };
    dc_text_printf(&source, "%d", dtype);
    describe(&source, weights);
    if (index >= c->entries.n || !dc_streq(c->entries.at[index].source, source.bytes)) {
        drop_from(c, index);
        DC_PUSH(c->entries, (entry){ dc_text_take(&source) });
        load(c, &c->entries.at[index], weights, dtype);
    } else if (fingerprint_of(c, &c->entries.at[index]) != c->entries.at[index].fingerprint) {
        c->counts->n_overwritten++;
        load(c, &c->entries.at[index], weights, dtype);
    }
    free(source.bytes);
    dc_error err;
    if (dc_device_wait(c->loader, &err) != DC_OK) dc_device_fail(device, "%s", err.message);
    return c->entries.at[index].matrix;
}
