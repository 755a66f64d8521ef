/* The thread pool, and the engine on it. `make test-threads` runs these under ThreadSanitizer. */
#include "kernels/cpu/pool.h"
#include "tests/live.h"

#include <sched.h>
#include <unistd.h>

static void count_visits(const void *context, size_t begin, size_t end)
{
    for (size_t i = begin; i < end; i++)
        ((int *)context)[i]++;
}

/* The pauses let the threads fall asleep. */
START_TEST(a_pool_covers_each_item_once)
{
    enum { N_ITEMS = 100, N_ROUNDS = 3000 };
    int visits[N_ITEMS] = { 0 };
    dc_pool *pool;
    OK(dc_pool_new(&pool, 1 + 2 * _i, &err));
    for (int round = 0; round < N_ROUNDS; round++) {
        dc_pool_run(pool, count_visits, visits, 1 + round % N_ITEMS, 1 + round % 7);
        if (round % 1000 == 0) usleep(50000);
    }
    dc_pool_free(pool);
    for (int i = 0; i < N_ITEMS; i++)
        ck_assert_int_eq(visits[i], N_ROUNDS / N_ITEMS * (long)(N_ITEMS - i));
}
END_TEST

static const char *const models[] = { "tiny-llama", "tiny-moe", "tiny-neox" };

START_TEST(ranks_side_by_side_give_the_bits_of_one_thread)
{
    dc_model *model = open_builtin(models[_i / 2]);
    live_setup w = { { .dtype = DC_BF16, .tuned = _i % 2, .batch = 2, .tp = 5 },
                     { { 150, { 3 } }, { 20, { 3 } } } };
    live_run *alone = serve(model, &w);
    w.settings.threads = 3;
    live_run *shared = serve(model, &w);
    ck_assert_str_eq(shared->logits.hex, alone->logits.hex);
    ck_assert_int_gt(shared->n_shared_calls, 0);
    free_live_run(alone);
    free_live_run(shared);
    dc_model_free(model);
}
END_TEST

START_TEST(loading_on_several_threads_is_no_evidence_about_a_run)
{
    dc_model *model = open_builtin(models[0]);
    dc_engine *engine;
    OK(dc_engine_new(
        &engine, model,
        &(dc_engine_options){ { DC_BACKEND_CPU, .batch = 1, .tp = 1, .threads = 3 }, 1, 8 }, &err));
    ck_assert_int_eq(dc_engine_placement(engine)->devices.at[0]->n_shared_calls, 0);
    dc_engine_free(engine);
    dc_model_free(model);
}
END_TEST

/* The runner keeps each test to one core, and these need their threads to meet. */
static void use_all_cores(void)
{
    cpu_set_t all;
    memset(&all, 0xff, sizeof all);
    ck_assert_int_eq(sched_setaffinity(0, sizeof all, &all), 0);
}

void threads_suite(TCase *tests)
{
    tcase_add_checked_fixture(tests, use_all_cores, NULL);
    ADD_LOOP(a_pool_covers_each_item_once, 3);
    ADD_LOOP(ranks_side_by_side_give_the_bits_of_one_thread, 2 * DC_COUNT(models));
    ADD(loading_on_several_threads_is_no_evidence_about_a_run);
}
