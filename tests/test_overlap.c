/* Whether requests shared a step, judged from the clocks of simulated servers. */
#include "base/random.h"
#include "harness/target/overlap.h"
#include "tests/suites.h"

#include <math.h>

typedef struct {
    bool batches;
    double latency, jitter, per_request, per_token;
    int n_slow; /* requests that are yet to take five times as long */
    double now;
    dc_random random;
} server;

static double uniform(server *s, double most)
{
    return most * dc_random_int(&s->random, 0, 1000) / 1000;
}

static server draw_server(int seed, bool batches)
{
    server s = { batches, .random = { dc_random_at(seed, 0) } };
    s.latency = seed % 3 ? uniform(&s, 0.4) : 0;
    s.jitter = uniform(&s, seed % 2 ? 0.05 : 0.005);
    s.per_request = 0.03 + uniform(&s, 0.1);
    s.per_token = seed % 4 ? 0.002 + uniform(&s, 0.02) : 0;
    s.n_slow = seed % 5;
    return s;
}

/* Sends `n` equal requests at once. A batch's steps are slower than those of one request. */
static void send_together(dc_timings *out, server *s, int n, int n_tokens)
{
    double sent = s->now, free_at = 0;
    for (int i = 0; i < n; i++) {
        double arrival = sent + s->latency / 2 + uniform(s, s->jitter),
               work = (s->per_request + n_tokens * s->per_token) * (s->n_slow-- > 0 ? 5 : 1);
        free_at = s->batches ? arrival + work + 0.05 * (n - 1) * n_tokens * s->per_token
                             : fmax(free_at, arrival) + work;
        double received = free_at + s->latency / 2 + uniform(s, s->jitter);
        DC_PUSH(*out, (dc_timing){ sent, received - 0.0002, received, 0, n_tokens, i });
        s->now = fmax(s->now, received);
    }
}

static int overlap_on(server s)
{
    dc_pace pace;
    dc_timings timings = { 0 };
    for (dc_pace_begin(&pace); !pace.is_settled; timings.n = 0) {
        send_together(&timings, &s, pace.burst, pace.n_tokens);
        for (int i = 0; i < DC_N_SHORT_ALONE + DC_N_LONG_ALONE; i++)
            send_together(&timings, &s, 1, i < DC_N_SHORT_ALONE ? 1 : pace.n_tokens);
        dc_pace_add_round(&pace, &timings);
    }
    send_together(&timings, &s, 4, 24);
    int overlap = dc_overlap(&pace, &timings, timings.at);
    free(timings.at);
    return overlap;
}

enum { N_MIXES = 2000 };

START_TEST(a_serial_server_is_never_seen_to_batch)
{
    for (int seed = 0; seed < N_MIXES; seed++)
        ck_assert_msg(overlap_on(draw_server(seed, false)) == 1, "seed %d", seed);
}
END_TEST

START_TEST(a_batching_server_is_always_seen_to)
{
    for (int seed = 0; seed < N_MIXES; seed++)
        ck_assert_msg(overlap_on(draw_server(seed, true)) > 1, "seed %d", seed);
}
END_TEST

START_TEST(a_request_that_was_served_after_the_others_shared_no_step)
{
    dc_pace pace = { .is_concurrent = true, .per_token = 0.01 };
    dc_timing wave[] = {
        { 0, 1, 1, 0, 50 }, { 0, 1, 1, 0, 50 }, { 0, 1.1, 1.1, 0, 50 }, { 2, 3, 3, 0, 50 }
    };
    ck_assert_int_eq(dc_overlap(&pace, &(dc_timings){ wave, 4 }, &wave[0]), 3);
    ck_assert_int_eq(dc_overlap(&pace, &(dc_timings){ wave, 4 }, &wave[3]), 1);
}
END_TEST

void overlap_suite(TCase *tests)
{
    ADD(a_serial_server_is_never_seen_to_batch);
    ADD(a_batching_server_is_always_seen_to);
    ADD(a_request_that_was_served_after_the_others_shared_no_step);
}
