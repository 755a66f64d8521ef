#include "engine/serve/kv_pool.h"

#include "base/mem.h"
#include "base/status.h"
#include "kernels/ops.h"

#include <assert.h>
#include <string.h>

typedef struct {
    int n_holders;
    long serial;          /* names its content while it is cached; otherwise 0 */
    long previous_serial; /* 0 at the start of a sequence */
    long freed_at;
    int tokens[DC_PAGE];
} page_state;

struct dc_kv_pool {
    int n_pages, n_free, n_evicted;
    int first_empty; /* no page below this one is both free and uncached */
    long clock;
    page_state *pages;
};

dc_kv_pool *dc_kv_pool_new(int n_pages)
{
    dc_kv_pool *pool = dc_alloc(1, sizeof *pool);
    *pool = (dc_kv_pool){ .n_pages = n_pages,
                          .n_free = n_pages,
                          .pages = dc_alloc(n_pages, sizeof(page_state)) };
    return pool;
}

void dc_kv_pool_free(dc_kv_pool *pool)
{
    if (pool) free(pool->pages);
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

static int hold(dc_kv_pool *pool, int page)
{
    pool->n_free -= pool->pages[page].n_holders++ == 0;
    return page;
}

int dc_kv_pool_take(dc_kv_pool *pool)
{
    page_state *pages = pool->pages;
    for (; pool->first_empty < pool->n_pages; pool->first_empty++)
        if (!pages[pool->first_empty].n_holders && !pages[pool->first_empty].serial)
            return hold(pool, pool->first_empty);
    int oldest = -1;
    for (int page = 0; page < pool->n_pages; page++)
        if (!pages[page].n_holders && (oldest < 0 || pages[page].freed_at < pages[oldest].freed_at))
            oldest = page;
    assert(oldest >= 0);
    pages[oldest].serial = 0;
    pool->n_evicted++;
    return hold(pool, oldest);
}

void dc_kv_pool_give_back(dc_kv_pool *pool, int page)
{
    page_state *p = &pool->pages[page];
    assert(p->n_holders > 0);
    if (--p->n_holders > 0) return;
    pool->n_free++;
    p->freed_at = ++pool->clock;
    if (!p->serial) pool->first_empty = DC_MIN(pool->first_empty, page);
}

void dc_kv_pool_publish(dc_kv_pool *pool, int page, int previous, const int *tokens)
{
    page_state *p = &pool->pages[page];
    p->serial = ++pool->clock;
    p->previous_serial = previous < 0 ? 0 : pool->pages[previous].serial;
    memcpy(p->tokens, tokens, sizeof p->tokens);
}

int dc_kv_pool_take_cached(dc_kv_pool *pool, int previous, const int *tokens)
{
    long previous_serial = previous < 0 ? 0 : pool->pages[previous].serial;
    for (int page = 0; page < pool->n_pages; page++) {
        const page_state *p = &pool->pages[page];
        if (p->serial && p->previous_serial == previous_serial &&
            memcmp(p->tokens, tokens, sizeof p->tokens) == 0)
            return hold(pool, page);
    }
    return -1;
}
