/* pool.h: threads that share a range of work. Which thread takes which piece is left to chance, so
 * pieces must not depend on each other. One thread calls it, and works too. */
#ifndef DC_POOL_H
#define DC_POOL_H

#include "base/status.h"

#include <stddef.h>

typedef struct dc_pool dc_pool;
typedef void dc_range_fn(const void *context, size_t begin, size_t end);

dc_status dc_pool_new(dc_pool **out, int n_threads, dc_error *err); /* the caller counts as one */
void dc_pool_free(dc_pool *pool);                                   /* accepts NULL */

/* Covers [0, n) in pieces of `grain`, and returns when all are done. */
void dc_pool_run(dc_pool *pool, dc_range_fn *work, const void *context, size_t n, size_t grain);

#endif
