#include "engine/serve/kv_pool.h"

#include "base/mem.h"
#include "base/random.h"
#include "engine/serve/heap.h"
#include "kernels/ops.h"

#include <assert.h>
#include <string.h>

typedef struct {
    long previous_serial; /* 0 or less at the start of a sequence */
    int tokens[DC_PAGE];
} page_key;

/* Sequences that run side by side can cache several pages under one key. Those are a heap, whose
 * root stands for them in the hash table. */
typedef struct page_state page_state;
struct page_state {
    dc_heap_node node; /* among the empty pages, or among those with its key */
    int n_holders;
    long serial; /* names its content while it is cached; otherwise 0 */
    page_key key;
    page_state *next_in_bucket;
    page_state *older, *newer; /* while it is cached and free */
};

struct dc_kv_pool {
    int n_pages, n_free, n_evicted;
    int n_ever_used;     /* the first so many */
    dc_heap_node *empty; /* those of them that are free and not cached */
    page_state idle;     /* no page: it closes the ring of those that are free and cached */
    long n_published;
    page_state *pages, **buckets; /* n_pages of each */
};

dc_kv_pool *dc_kv_pool_new(int n_pages)
{
    dc_kv_pool *pool = dc_alloc(1, sizeof *pool);
    *pool = (dc_kv_pool){ .n_pages = n_pages,
                          .n_free = n_pages,
                          .idle = { .older = &pool->idle, .newer = &pool->idle },
                          .pages = dc_alloc(n_pages, sizeof(page_state)),
                          .buckets = dc_alloc(n_pages, sizeof(page_state *)) };
    return pool;
}

void dc_kv_pool_free(dc_kv_pool *pool)
{
    if (!pool) return;
    free(pool->buckets);
    free(pool->pages);
    free(pool);
}

int dc_kv_pool_n_free(const dc_kv_pool *pool)
{
    return pool->n_free;
}

int dc_kv_pool_n_evicted(const dc_kv_pool *pool)
{
    return pool->n_evicted;
}

static page_key key_of(const dc_kv_pool *pool, int previous, const int *tokens)
{
    page_key key = { previous < 0 ? previous + 1 : pool->pages[previous].serial };
    memcpy(key.tokens, tokens, sizeof key.tokens);
    return key;
}

/* The link to the lowest page with this key, or the NULL at the end of its bucket. */
static page_state **find(const dc_kv_pool *pool, const page_key *key)
{
    uint64_t hash = (uint64_t)key->previous_serial;
    for (int i = 0; i < DC_PAGE; i++)
        hash = dc_random_at(hash, (uint64_t)key->tokens[i]);
    page_state **link = &pool->buckets[hash % pool->n_pages];
    while (*link && memcmp(&(*link)->key, key, sizeof *key) != 0)
        link = &(*link)->next_in_bucket;
    return link;
}

/* Adds a page to those with its key, or removes it. */
static void change_table(dc_kv_pool *pool, page_state *p,
                         dc_heap_node *(*change)(dc_heap_node *, dc_heap_node *))
{
    page_state **link = find(pool, &p->key), *rest = *link ? (*link)->next_in_bucket : NULL,
               *lowest = (page_state *)change((dc_heap_node *)*link, &p->node);
    if (lowest) lowest->next_in_bucket = rest;
    *link = lowest ? lowest : rest;
}

static int hold(dc_kv_pool *pool, page_state *p)
{
    if (!p->n_holders && p->serial) {
        p->older->newer = p->newer;
        p->newer->older = p->older;
    }
    pool->n_free -= p->n_holders++ == 0;
    return (int)(p - pool->pages);
}

static int evict(dc_kv_pool *pool)
{
    page_state *oldest = pool->idle.newer;
    int page = hold(pool, oldest);
    change_table(pool, oldest, dc_heap_remove);
    oldest->serial = 0;
    pool->n_evicted++;
    return page;
}

int dc_kv_pool_take(dc_kv_pool *pool)
{
    assert(pool->n_free > 0);
    page_state *lowest = (page_state *)pool->empty;
    if (lowest) {
        pool->empty = dc_heap_remove(pool->empty, pool->empty);
        return hold(pool, lowest);
    }
    return pool->n_ever_used < pool->n_pages ? hold(pool, &pool->pages[pool->n_ever_used++])
                                             : evict(pool);
}

void dc_kv_pool_give_back(dc_kv_pool *pool, int page)
{
    page_state *p = &pool->pages[page];
    assert(p->n_holders > 0);
    if (--p->n_holders > 0) return;
    pool->n_free++;
    if (!p->serial) {
        pool->empty = dc_heap_add(pool->empty, &p->node);
        return;
    }
    p->older = pool->idle.older;
    p->newer = &pool->idle;
    p->older->newer = p->newer->older = p;
}

void dc_kv_pool_publish(dc_kv_pool *pool, int page, int previous, const int *tokens)
{
    page_state *p = &pool->pages[page];
    assert(p->n_holders > 0 && !p->serial);
    p->key = key_of(pool, previous, tokens);
    p->serial = ++pool->n_published;
    change_table(pool, p, dc_heap_add);
}

int dc_kv_pool_take_cached(dc_kv_pool *pool, int previous, const int *tokens)
{
    page_key key = key_of(pool, previous, tokens);
    page_state *lowest = *find(pool, &key);
    return lowest ? hold(pool, lowest) : -1;
}
