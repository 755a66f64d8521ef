#include "engine/audit/shadow.h"

#include "base/random.h"

#include <string.h>

struct dc_shadow {
    dc_sharding sharding;
    const dc_comm *comm;
    dc_kv *caches;      /* [rank][layer] */
    uint64_t *prefixes; /* by slot: a digest of the tokens up to the one that was written there */
};

dc_shadow *dc_shadow_new(const dc_pass *pass, int n_pages)
{
    int n_layers = pass->model->config.n_layers, n = pass->sharding.n_ranks * n_layers;
    dc_shadow *s = dc_alloc(1, sizeof *s);
    *s = (dc_shadow){ pass->sharding, pass->comm, dc_alloc(n, sizeof(dc_kv)),
                      dc_alloc((size_t)n_pages * DC_PAGE, sizeof(uint64_t)) };
    for (int i = 0; i < n; i++) {
        dc_kv *kv = &s->caches[i];
        *kv = pass->ranks[i / n_layers].kv[i % n_layers];
        kv->keys = dc_alloc(dc_kv_bytes(kv, n_pages), 1);
        kv->values = dc_alloc(dc_kv_bytes(kv, n_pages), 1);
    }
    return s;
}

void dc_shadow_free(dc_shadow *s)
{
    if (!s) return;
    for (int i = 0; i < s->sharding.n_ranks * s->sharding.config->n_layers; i++) {
        free(s->caches[i].keys);
        free(s->caches[i].values);
    }
    free(s->caches);
    free(s->prefixes);
    free(s);
}

static const dc_kv *cache_of(dc_past past)
{
    return &past.shadow
                ->caches[past.rank->index * past.shadow->sharding.config->n_layers + past.layer];
}

static int first_head(dc_past past)
{
    return dc_shard_kv_heads(&past.shadow->sharding, past.rank->index).first;
}

static int kv_width(dc_past past)
{
    return past.shadow->sharding.config->n_kv_heads * past.shadow->sharding.config->head_dim;
}

static int slot_of(const dc_slice *slice, int position)
{
    return slice->sequence->pages.at[position / DC_PAGE] * DC_PAGE + position % DC_PAGE;
}

static int end_of(const dc_slice *slice)
{
    return slice->first + slice->n_rows;
}

void dc_shadow_claim_slots(dc_shadow *s, const dc_slice *slice)
{
    uint64_t prefix = 0;
    for (int position = 0; position < end_of(slice); position++) {
        prefix = dc_random_at(prefix, slice->sequence->tokens.at[position]);
        if (position >= slice->first) s->prefixes[slot_of(slice, position)] = prefix;
    }
}

void dc_shadow_write(dc_past past, const float *k, const float *v)
{
    const dc_kv *kv = cache_of(past);
    for (int row = 0; row < past.slice->n_rows; row++) {
        int slot = slot_of(past.slice, past.slice->first + row);
        size_t at = (size_t)row * kv_width(past) + (size_t)first_head(past) * kv->head_dim;
        for (int head = 0; head < kv->n_heads; head++) {
            for (int d = 0; d < kv->head_dim; d++, at++) {
                dc_store(kv->keys, dc_kv_key_at(kv, slot, head, d), k[at], kv->dtype);
                dc_store(kv->values, dc_kv_value_at(kv, slot, head, d), v[at], kv->dtype);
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

dc_mismatch dc_shadow_check(float *found, float *wanted, dc_past past)
{
    const dc_sequence *sequence = past.slice->sequence;
    const dc_comm *comm = past.shadow->comm;
    dc_kv actual = *cache_of(past);
    size_t page_size = dc_kv_page_at(&actual, 1, 0) * dc_dtype_size(actual.dtype),
           row_size = 2 * sizeof(float) * kv_width(past);
    char *memory = dc_alloc(2, page_size + row_size);
    float *is = (float *)memory, *was = (float *)(memory + row_size);
    actual.keys = memory + 2 * row_size;
    actual.values = memory + 2 * row_size + page_size;

    dc_mismatch first = { -1 };
    uint64_t prefix = 0;
    for (int start = 0; start < end_of(past.slice); start += DC_PAGE) {
        int page = sequence->pages.at[start / DC_PAGE];
        dc_kv stored = past.rank->kv[past.layer], own = page_of(cache_of(past), page);
        dc_comm_fetch(comm, past.rank->index, actual.keys, stored.keys, page * page_size,
                      page_size);
        dc_comm_fetch(comm, past.rank->index, actual.values, stored.values, page * page_size,
                      page_size);
        bool is_same = !memcmp(actual.keys, own.keys, page_size) &&
                       !memcmp(actual.values, own.values, page_size);
        for (int i = 0; i < DC_MIN(DC_PAGE, end_of(past.slice) - start); i++) {
            prefix = dc_random_at(prefix, sequence->tokens.at[start + i]);
            bool is_foreign = past.shadow->prefixes[page * DC_PAGE + i] != prefix;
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

void dc_shadow_read(float *keys, float *values, dc_past past, int kv_head)
{
    const dc_kv *kv = cache_of(past);
    for (int position = 0; position < end_of(past.slice); position++) {
        size_t at = (size_t)position * kv->head_dim;
        read_head(keys + at, values + at, kv, slot_of(past.slice, position),
                  kv_head - first_head(past));
    }
}
