#include "kernels/cpu/pool.h"

#include "base/mem.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>

/* Ops follow each other within microseconds, so an idle thread polls for a while before it sleeps.
 * It yields as it polls, in case there are more threads than cores. */
enum { POLLS_PER_YIELD = 256, POLLS_BEFORE_SLEEP = 1 << 15 };

struct dc_pool {
    /* The job. It changes only while `unfinished` is 0, and is read only by who holds a piece. */
    dc_range_fn *work;
    const void *context;
    size_t n, grain;
    long n_pieces;

    atomic_long unclaimed, unfinished;
    atomic_int n_sleeping;
    atomic_bool stopping;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    DC_LIST(pthread_t) threads;
};

static void relax(int n_polls)
{
    if (n_polls % POLLS_PER_YIELD == 0) sched_yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

static bool run_a_piece(dc_pool *pool)
{
    long left = atomic_load(&pool->unclaimed);
    do {
        if (left == 0) return false;
    } while (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1));
    size_t begin = (size_t)(pool->n_pieces - left) * pool->grain;
    pool->work(pool->context, begin, DC_MIN(begin + pool->grain, pool->n));
    atomic_fetch_sub(&pool->unfinished, 1);
    return true;
}

static void sleep_until_needed(dc_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    atomic_fetch_add(&pool->n_sleeping, 1);
    while (!atomic_load(&pool->unclaimed) && !atomic_load(&pool->stopping))
        pthread_cond_wait(&pool->wake, &pool->lock);
    atomic_fetch_sub(&pool->n_sleeping, 1);
    pthread_mutex_unlock(&pool->lock);
}

static void wake_sleepers(dc_pool *pool)
{
    if (!atomic_load(&pool->n_sleeping)) return;
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
}

static void *serve(void *argument)
{
    dc_pool *pool = argument;
    int n_polls = 0;
    while (!atomic_load(&pool->stopping)) {
        if (run_a_piece(pool)) {
            n_polls = 0;
        } else if (++n_polls < POLLS_BEFORE_SLEEP) {
            relax(n_polls);
        } else {
            sleep_until_needed(pool);
            n_polls = 0;
        }
    }
    return NULL;
}

dc_status dc_pool_new(dc_pool **out, int n_threads, dc_error *err)
{
    dc_pool *pool = dc_alloc(1, sizeof *pool);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    *out = NULL;
    for (int i = 1; i < n_threads; i++) {
        pthread_t thread;
        int cause = pthread_create(&thread, NULL, serve, pool);
        if (cause) {
            dc_pool_free(pool);
            return dc_fail(err, "cannot start %d threads: %s", n_threads, strerror(cause));
        }
        DC_PUSH(pool->threads, thread);
    }
    *out = pool;
    return DC_OK;
}

void dc_pool_free(dc_pool *pool)
{
    if (!pool) return;
    atomic_store(&pool->stopping, true);
    wake_sleepers(pool);
    for (int i = 0; i < pool->threads.n; i++)
        pthread_join(pool->threads.at[i], NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
    free(pool->threads.at);
    free(pool);
}

void dc_pool_run(dc_pool *pool, dc_range_fn *work, const void *context, size_t n, size_t grain)
{
    pool->work = work;
    pool->context = context;
    pool->n = n;
    pool->grain = grain;
    pool->n_pieces = (long)DC_CEIL_DIV(n, grain);
    atomic_store(&pool->unfinished, pool->n_pieces);
    atomic_store(&pool->unclaimed, pool->n_pieces);
    wake_sleepers(pool);
    while (run_a_piece(pool))
        continue;
    for (int n_polls = 1; atomic_load(&pool->unfinished); n_polls = n_polls % POLLS_PER_YIELD + 1)
        relax(n_polls);
}
