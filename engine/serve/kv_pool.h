/* kv_pool.h: lends the pages of the KV cache, and remembers full ones as a prefix cache. It touches
 * no tensor, and a replay gets the same layout: the lowest empty page goes out first, and then the
 * cached one that has been free the longest.
 *
 * A cached page is known by its tokens and by the very page that came before it. So a chain of hits
 * holds exactly the keys and values that its last page was computed from. If several match, the
 * lowest is the hit.
 *
 * Finding a cached page, and choosing one to evict, take constant time. Keeping the lowest of the
 * empty pages, or of those that match, in front is logarithmic in their number. */
#ifndef DC_KV_POOL_H
#define DC_KV_POOL_H

typedef struct dc_kv_pool dc_kv_pool;

dc_kv_pool *dc_kv_pool_new(int n_pages);
void dc_kv_pool_free(dc_kv_pool *pool); /* accepts NULL */

int dc_kv_pool_n_free(const dc_kv_pool *pool); /* that nobody holds, cached or not */
int dc_kv_pool_n_evicted(const dc_kv_pool *pool);

int dc_kv_pool_take(dc_kv_pool *pool); /* one must be free */
void dc_kv_pool_give_back(dc_kv_pool *pool, int page);

/* `previous` is the held page before it, or a negative number that names a kind of chain; `tokens`
 * are the page's DC_PAGE. A page is published once, by who took it. */
void dc_kv_pool_publish(dc_kv_pool *pool, int page, int previous, const int *tokens);
int dc_kv_pool_take_cached(dc_kv_pool *pool, int previous, const int *tokens); /* -1 on a miss */

#endif
