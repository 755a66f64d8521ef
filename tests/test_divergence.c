/* The first divergence, from fingerprints, against a comparison of every element of every row. */
#include "base/random.h"
#include "harness/compare/locate.h"
#include "tests/capture.h"

static bool rows_differ(const capture *a, const capture *b, int position, int tap)
{
    const float *x = captured_row(a, position, tap), *y = captured_row(b, position, tap);
    for (int i = 0; x && y && i < a->model->graph.taps.at[tap].width; i++)
        if (dc_bits(x[i]) != dc_bits(y[i])) return true;
    return false;
}

static dc_site by_brute_force(const capture *a, const capture *b)
{
    for (int tap = 0; tap < a->model->graph.taps.n; tap++)
        for (int p = 0; p < a->tokens.n - 1 && a->tokens.at[p] == b->tokens.at[p]; p++)
            if (rows_differ(a, b, p, tap)) return (dc_site){ tap, p };
    return (dc_site){ -1, 0 };
}

/* The layer's output, which is computed from the differing row, is equal again. */
static bool heals(const capture *a, const capture *b, dc_site site)
{
    int layer = a->model->graph.taps.at[site.tap].layer;
    return layer >= 0 &&
           !rows_differ(a, b, site.position,
                        dc_graph_find(&a->model->graph, FORMAT("layers.%d.out", layer)));
}

/* An earlier position differs too, but only at a later tap. */
static bool is_preceded(const capture *a, const capture *b, dc_site site)
{
    for (int p = 0; p < site.position; p++)
        for (int tap = site.tap; tap < a->model->graph.taps.n; tap++)
            if (rows_differ(a, b, p, tap)) return true;
    return false;
}

START_TEST(the_first_divergence_is_that_of_brute_force)
{
    static const unsigned tuned_ops[] = { ~0U, 1U << DC_OP_NORM,
                                          1U << DC_OP_NORM | 1U << DC_OP_ATTENTION,
                                          1U << DC_OP_MATMUL };
    dc_model *model = open_model("builtin:tiny-llama");
    int n_equal = 0, n_in_prompt = 0, n_generated = 0, n_healed = 0, n_preceded = 0, n_parted = 0;
    for (int seed = 0; seed < 96; seed++) {
        dc_random random = { seed };
        workload w = { .seed = seed, .max_tokens = 20, .keeps_rows = true };
        w.settings = (dc_engine_settings){ DC_BACKEND_CPU, .dtype = seed % 3,
                                           .tuned = 1,     .pin = ~tuned_ops[seed % 4],
                                           .batch = 1,     .tp = 1 };
        w.lengths[0] = dc_random_int(&random, 2, 90);
        capture *a = run_workload(model, &w);
        w.settings.batch = dc_random_int(&random, 2, 6);
        w.settings.tp = dc_random_int(&random, 1, 3);
        for (int i = 1; i < w.settings.batch; i++)
            w.lengths[i] = i == 1 && seed % 4 % 3 ? 512 : dc_random_int(&random, 1, 30);
        capture *b = run_workload(model, &w);

        dc_site want = by_brute_force(a, b);
        dc_site got = dc_locate(&a->track, &b->track, (dc_search){ 0 }).first;
        ck_assert_msg(got.tap == want.tap && got.position == want.position,
                      "seed %d: tap %d at %d, not tap %d at %d", seed, got.tap, got.position,
                      want.tap, want.position);
        n_equal += want.tap < 0;
        n_in_prompt += want.tap >= 0 && want.position < w.lengths[0];
        n_generated += want.position >= w.lengths[0];
        n_healed += want.tap >= 0 && heals(a, b, want);
        n_preceded += want.tap >= 0 && is_preceded(a, b, want);
        n_parted += memcmp(a->tokens.at, b->tokens.at, a->tokens.n * sizeof(int)) != 0;
        free_capture(a);
        free_capture(b);
    }
    ck_assert_msg(n_equal && n_in_prompt && n_generated && n_healed && n_preceded && n_parted,
                  "a kind of case is missing: %d equal, %d in the prompt, %d generated, %d healed, "
                  "%d preceded, %d parted",
                  n_equal, n_in_prompt, n_generated, n_healed, n_preceded, n_parted);
    dc_model_free(model);
}
END_TEST

void divergence_suite(TCase *tests)
{
    ADD(the_first_divergence_is_that_of_brute_force);
}
