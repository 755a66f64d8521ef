/* kv_pool.h: lends the pages of the KV cache. The lowest free id goes out first, so a replay gets
 * the same layout. It touches no tensor. */
#ifndef DC_KV_POOL_H
#define DC_KV_POOL_H

typedef struct dc_kv_pool dc_kv_pool;

dc_kv_pool *dc_kv_pool_new(int n_pages);
void dc_kv_pool_free(dc_kv_pool *pool); /* accepts NULL */

int dc_kv_pool_take(dc_kv_pool *pool); /* -1 if none is free */
void dc_kv_pool_give_back(dc_kv_pool *pool, int page);

#endif
