#include "engine/serve/kv_pool.h"

#include "base/mem.h"
#include "base/status.h"

#include <assert.h>
#include <stdbool.h>

struct dc_kv_pool {
    int n_pages;
    int first_free; /* no page below this one is free */
    bool *held;
};

dc_kv_pool *dc_kv_pool_new(int n_pages)
{
    dc_kv_pool *pool = dc_alloc(1, sizeof *pool);
    *pool = (dc_kv_pool){ .n_pages = n_pages, .held = dc_alloc(n_pages, sizeof(bool)) };
    return pool;
}

void dc_kv_pool_free(dc_kv_pool *pool)
{
    if (pool) free(pool->held);
    free(pool);
}

int dc_kv_pool_take(dc_kv_pool *pool)
{
    while (pool->first_free < pool->n_pages && pool->held[pool->first_free])
        pool->first_free++;
    if (pool->first_free == pool->n_pages) return -1;
    pool->held[pool->first_free] = true;
    return pool->first_free;
}

void dc_kv_pool_give_back(dc_kv_pool *pool, int page)
{
    assert(pool->held[page]);
    pool->held[page] = false;
    pool->first_free = DC_MIN(pool->first_free, page);
}
