#include "engine/load/hash.h"

#include "base/capacity.h"
#include "engine/load/hash_cache.h"
#include "kernels/cpu/pool.h"

#include <string.h>

/* Less than a group is hashed too quickly to be worth threads, or an entry in the cache. */
enum { GROUP_SIZE = 16 << 20, PAGE = 4096, MAX_THREADS = 16 };

static void add_string(dc_digest *digest, const char *string)
{
    dc_digest_add(digest, string, strlen(string) + 1);
}

static int by_string(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* Goldens hold this hash, so it rests on values and not on how some jansson prints them. */
static void add_json(dc_digest *digest, json_t *value)
{
    static const char *const about_the_file[] = { "transformers_version", "_name_or_path", NULL };
    DC_LIST(const char *) keys = { 0 };
    const char *key;
    json_t *member;
    json_object_foreach (value, key, member)
        if (dc_name_index(about_the_file, key) < 0) DC_PUSH(keys, key);
    if (keys.n) qsort(keys.at, keys.n, sizeof *keys.at, by_string);

    double number = json_is_true(value) ? 1 : json_number_value(value);
    add_string(digest, json_is_string(value) ? json_string_value(value)
                       : json_is_null(value) ? "null"
                                             : "");
    dc_digest_add(digest, &number, sizeof number);
    for (int i = 0; i < keys.n; i++) {
        add_string(digest, keys.at[i]);
        add_json(digest, json_object_get(value, keys.at[i]));
    }
    for (size_t i = 0; i < json_array_size(value); i++)
        add_json(digest, json_array_get(value, i));
    add_string(digest, "end");
    free(keys.at);
}

/* Tensors [first, middle) are hashed, while those of [middle, end) are read into memory. */
typedef struct {
    dc_digest *digest;
    const dc_stored_tensor *first, *middle, *end;
    size_t n_readers;
} stage;

static void hash_group(const stage *s)
{
    dc_digest *digest = s->digest;
    for (const dc_stored_tensor *t = s->first; t < s->middle; t++) {
        if (t->name) {
            add_string(digest, t->name);
            add_string(digest, t->type);
            dc_digest_add(digest, t->shape, t->n_dims * sizeof *t->shape);
        }
        dc_digest_add(digest, t->bytes, t->size);
        if (!t->name) dc_file_drop_pages(&(dc_mapping){ t->bytes, t->size });
    }
}

static void read_ahead(const stage *s, size_t reader)
{
    for (const dc_stored_tensor *t = s->middle; t < s->end; t++) {
        size_t share = t->size / s->n_readers;
        for (size_t at = reader * share; at < (reader + 1) * share; at += PAGE)
            (void)((const volatile char *)t->bytes)[at];
    }
}

static void do_piece(const void *context, size_t begin, size_t end)
{
    if (begin == 0)
        hash_group(context);
    else
        read_ahead(context, begin - 1);
}

static size_t size_of(const dc_stored_tensor *first, const dc_stored_tensor *end)
{
    size_t size = 0;
    for (; first < end; first++)
        size += first->size;
    return size;
}

/* SHA-256 is one chain, which no second core can shorten. The others do the reading. */
static void add_tensors(dc_digest *digest, const dc_stored_tensor *first, int n,
                        const dc_progress *progress)
{
    const dc_stored_tensor *end = first + n;
    size_t total = size_of(first, end), n_done = 0;
    int n_threads = total < GROUP_SIZE ? 1 : DC_MIN(dc_cpu_capacity(), MAX_THREADS);
    dc_pool *pool;
    while (dc_pool_new(&pool, n_threads, &(dc_error){ "" }) != DC_OK)
        n_threads /= 2; /* a pool of one starts no thread */
    for (stage s = { digest, first, first, first, n_threads - 1 }; s.first < end;
         s.first = s.middle, s.middle = s.end) {
        for (size_t size = 0; s.end < end && size < GROUP_SIZE; s.end++)
            size += s.end->size;
        dc_pool_run(pool, do_piece, &s, n_threads, 1);
        n_done += size_of(s.first, s.middle);
        if (total >= GROUP_SIZE)
            dc_progress_show(progress, "hashing the model", (double)n_done / (double)total);
    }
    if (total >= GROUP_SIZE) dc_progress_show(progress, NULL, 1);
    dc_pool_free(pool);
}

/* In stretches, which pass for tensors without a name. */
static void add_files(dc_digest *digest, const dc_checkpoint *c, const dc_progress *progress)
{
    DC_LIST(dc_stored_tensor) stretches = { 0 };
    for (int i = 0; i < c->files.n; i++) {
        const dc_mapping *file = &c->files.at[i].mapping;
        for (size_t at = 0; at < file->size; at += GROUP_SIZE)
            DC_PUSH(stretches, (dc_stored_tensor){ .bytes = file->bytes + at,
                                                   .size = DC_MIN(file->size - at, GROUP_SIZE) });
    }
    add_tensors(digest, stretches.at, stretches.n, progress);
    free(stretches.at);
}

static dc_digest *begin(const dc_checkpoint *c)
{
    dc_digest *digest = dc_digest_sha256();
    add_json(digest, c->config);
    return digest;
}

dc_hash dc_checkpoint_hash(const dc_checkpoint *c, const dc_progress *progress)
{
    bool is_large = size_of(c->tensors.at, c->tensors.at + c->tensors.n) >= GROUP_SIZE;
    char *entry = is_large ? dc_hash_cache_entry(c, dc_digest_finish(begin(c))) : NULL;
    dc_hash hash;
    if (!entry || !dc_hash_cache_read(&hash, entry)) {
        dc_digest *digest = c->is_gguf ? dc_digest_sha256() : begin(c);
        if (c->is_gguf)
            add_files(digest, c, progress);
        else
            add_tensors(digest, c->tensors.at, c->tensors.n, progress);
        dc_checkpoint_drop_pages(c);
        hash = dc_digest_finish(digest);
        dc_error err;
        if (entry && dc_hash_cache_write(entry, hash, &err) != DC_OK) {
            dc_error_set(&err, "the model will be hashed again next time: %s", err.message);
            dc_progress_say(progress, err.message);
        }
    }
    free(entry);
    return hash;
}
