#include "engine/debug/kv_mirror.h"

#include "base/random.h"
#include "kernels/quantize.h"

#include <string.h>

struct dc_kv_mirror {
    const dc_pass *pass;
    dc_kv *caches;      /* [rank][tap]; zeroed where a tap is no cache */
    uint64_t *prefixes; /* by slot: a digest of the tokens up to the one that was written there */
};

dc_kv_mirror *dc_kv_mirror_new(const dc_pass *pass, int n_pages)
{
    int n_taps = pass->graph->taps.n, n = pass->sharding.n_ranks * n_taps;
    dc_kv_mirror *m = dc_alloc(1, sizeof *m);
    *m = (dc_kv_mirror){ pass, dc_alloc(n, sizeof(dc_kv)),
                         dc_alloc((size_t)n_pages * DC_PAGE, sizeof(uint64_t)) };
    for (int i = 0; i < n; i++) {
        if (pass->graph->taps.at[i % n_taps].op != DC_OP_KV_WRITE) continue;
        dc_kv *kv = &m->caches[i];
        *kv = pass->ranks[i / n_taps].taps[i % n_taps].kv;
        kv->keys = dc_alloc(dc_kv_bytes(kv, n_pages), 1);
        kv->values = dc_alloc(dc_kv_bytes(kv, n_pages), 1);
    }
    return m;
}

void dc_kv_mirror_free(dc_kv_mirror *m)
{
    if (!m) return;
    for (int i = 0; i < m->pass->sharding.n_ranks * m->pass->graph->taps.n; i++) {
        free(m->caches[i].keys);
        free(m->caches[i].values);
    }
    free(m->caches);
    free(m->prefixes);
    free(m);
}

static const dc_kv *cache_of(dc_past past)
{
    return &past.mirror->caches[past.rank->index * past.mirror->pass->graph->taps.n + past.tap];
}

static int first_head(dc_past past)
{
    return past.rank->taps[past.tap].shard.held.first / cache_of(past)->head_dim;
}

static int kv_width(dc_past past)
{
    return dc_tap_part_width(&past.mirror->pass->graph->taps.at[past.tap]);
}

static int slot_of(const dc_slice *slice, int position)
{
    return slice->sequence->pages.at[position / DC_PAGE] * DC_PAGE + position % DC_PAGE;
}

static int end_of(const dc_slice *slice)
{
    return slice->first + slice->n_rows;
}

void dc_kv_mirror_claim_slots(dc_kv_mirror *m, const dc_slice *slice)
{
    uint64_t prefix = slice->sequence->rope_table;
    for (int position = 0; position < end_of(slice); position++) {
        prefix = dc_random_at(prefix, slice->sequence->tokens.at[position]);
        if (position >= slice->first) m->prefixes[slot_of(slice, position)] = prefix;
    }
}

/* A key, which is part 0, or a value, as the cache should hold it. */
static float as_cached(dc_past past, float x, int part)
{
    const dc_pass *p = past.mirror->pass;
    float scale = p->graph->taps.at[past.tap].cache.scales[part];
    return p->numerics.has_fp8_cache && scale > 0 ? dc_quantized(x, scale, DC_FP8_LEVELS, DC_FP32)
                                                  : x;
}

void dc_kv_mirror_write(dc_past past, const float *k, const float *v)
{
    const dc_kv *kv = cache_of(past);
    for (int row = 0; row < past.slice->n_rows; row++) {
        int slot = slot_of(past.slice, past.slice->first + row);
        size_t at = (size_t)row * kv_width(past) + (size_t)first_head(past) * kv->head_dim;
        for (int head = 0; head < kv->n_heads; head++) {
            for (int d = 0; d < kv->head_dim; d++, at++) {
                dc_store(kv->keys, dc_kv_key_at(kv, slot, head, d), as_cached(past, k[at], 0),
                         kv->dtype);
                dc_store(kv->values, dc_kv_value_at(kv, slot, head, d), as_cached(past, v[at], 1),
                         kv->dtype);
            }
        }
    }
}

static void read_head(float *key, float *value, const dc_kv *kv, int slot, int head)
{
    for (int d = 0; d < kv->head_dim; d++) {
        key[d] = dc_load(kv->keys, dc_kv_key_at(kv, slot, head, d), kv->dtype);
        value[d] = dc_load(kv->values, dc_kv_value_at(kv, slot, head, d), kv->dtype);
    }
}

static void read_row(float *row, dc_past past, const dc_kv *kv, int slot)
{
    for (int head = 0; head < kv->n_heads; head++) {
        float *key = row + (size_t)(first_head(past) + head) * kv->head_dim;
        read_head(key, key + kv_width(past), kv, slot, head);
    }
}

/* One page of `kv`, as a cache of its own. */
static dc_kv page_of(const dc_kv *kv, int page)
{
    size_t offset = dc_kv_page_at(kv, page, 0) * dc_dtype_size(kv->dtype);
    dc_kv one = *kv;
    one.keys = (char *)kv->keys + offset;
    one.values = (char *)kv->values + offset;
    return one;
}

dc_mismatch dc_kv_mirror_check(float *found, float *wanted, dc_past past)
{
    const dc_sequence *sequence = past.slice->sequence;
    const dc_comm *comm = past.mirror->pass->comm;
    dc_kv actual = *cache_of(past);
    size_t page_size = dc_kv_page_at(&actual, 1, 0) * dc_dtype_size(actual.dtype),
           row_size = 2 * sizeof(float) * kv_width(past);
    char *memory = dc_alloc(2, page_size + row_size);
    float *is = (float *)memory, *was = (float *)(memory + row_size);
    actual.keys = memory + 2 * row_size;
    actual.values = memory + 2 * row_size + page_size;

    dc_mismatch first = { -1 };
    uint64_t prefix = sequence->rope_table;
    for (int start = 0; start < end_of(past.slice); start += DC_PAGE) {
        int page = sequence->pages.at[start / DC_PAGE];
        dc_kv stored = past.rank->taps[past.tap].kv, own = page_of(cache_of(past), page);
        dc_comm_fetch(comm, past.rank->index, actual.keys, stored.keys, page * page_size,
                      page_size);
        dc_comm_fetch(comm, past.rank->index, actual.values, stored.values, page * page_size,
                      page_size);
        bool is_same = !memcmp(actual.keys, own.keys, page_size) &&
                       !memcmp(actual.values, own.values, page_size);
        for (int i = 0; i < DC_MIN(DC_PAGE, end_of(past.slice) - start); i++) {
            prefix = dc_random_at(prefix, sequence->tokens.at[start + i]);
            bool is_foreign = past.mirror->prefixes[page * DC_PAGE + i] != prefix;
            if (is_same && !is_foreign) continue;
            read_row(is, past, &actual, i);
            read_row(was, past, &own, i);
            if ((!is_foreign && !memcmp(is, was, row_size)) || first.n_wrong++) continue;
            first.position = start + i;
            first.is_foreign = is_foreign;
            memcpy(found, is, row_size);
            memcpy(wanted, was, row_size);
        }
        memcpy(own.keys, actual.keys, page_size);
        memcpy(own.values, actual.values, page_size);
    }
    free(memory);
    return first;
}

void dc_kv_mirror_read(float *keys, float *values, dc_past past, int kv_head, int n)
{
    const dc_kv *kv = cache_of(past);
    for (int position = 0; position < n; position++) {
        size_t at = (size_t)position * kv->head_dim;
        read_head(keys + at, values + at, kv, slot_of(past.slice, position),
                  kv_head - first_head(past));
    }
}
