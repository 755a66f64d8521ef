/* The first divergence, from fingerprints, against a comparison of every element of every row. */
#include "base/random.h"
#include "harness/compare/locate.h"
#include "tests/live.h"

static bool rows_differ(const live_run *a, const live_run *b, int position, int tap)
{
    const dc_tap *t = &a->graph->taps.at[tap];
    const float *x = live_row(a, t->name, position), *y = live_row(b, t->name, position);
    for (int i = 0; x && y && i < t->width; i++)
        if (dc_bits(x[i]) != dc_bits(y[i])) return true;
    return false;
}

static bool have_same_token(const live_run *a, const live_run *b, int position)
{
    return a->sequences[0]->tokens.at[position] == b->sequences[0]->tokens.at[position];
}

static dc_site by_brute_force(const live_run *a, const live_run *b)
{
    for (int tap = 0; tap < a->graph->taps.n; tap++)
        for (int p = 0; p < a->n_positions - 1 && have_same_token(a, b, p); p++)
            if (rows_differ(a, b, p, tap)) return (dc_site){ tap, p };
    return (dc_site){ -1, 0 };
}

/* The layer's output, which is computed from the differing row, is equal again. */
static bool heals(const live_run *a, const live_run *b, dc_site site)
{
    int layer = a->graph->taps.at[site.tap].layer;
    return layer >= 0 && !rows_differ(a, b, site.position,
                                      dc_graph_find(a->graph, FORMAT("layers.%d.out", layer)));
}

/* An earlier position differs too, but only at a later tap. */
static bool is_preceded(const live_run *a, const live_run *b, dc_site site)
{
    for (int p = 0; p < site.position; p++)
        for (int tap = site.tap; tap < a->graph->taps.n; tap++)
            if (rows_differ(a, b, p, tap)) return true;
    return false;
}

START_TEST(the_first_divergence_is_that_of_brute_force)
{
    static const unsigned tuned_ops[] = { ~0U, 1U << DC_OP_NORM,
                                          1U << DC_OP_NORM | 1U << DC_OP_ATTENTION,
                                          1U << DC_OP_MATMUL };
    dc_model *model = open_builtin("tiny-llama");
    int n_equal = 0, n_in_prompt = 0, n_generated = 0, n_healed = 0, n_preceded = 0, n_parted = 0;
    for (int seed = 0; seed < 96; seed++) {
        dc_random random = { seed };
        live_setup w = { { .dtype = seed % 3, .tuned = 1, .pin = ~tuned_ops[seed % 4] },
                         { { dc_random_int(&random, 2, 90), { 20 } } },
                         seed,
                         .captures = true };
        live_run *a = serve(model, &w);
        w.settings.batch = dc_random_int(&random, 2, 6);
        w.settings.tp = dc_random_int(&random, 1, 3);
        for (int i = 1; i < w.settings.batch; i++)
            w.requests[i] =
                (live_request){ i == 1 && seed % 4 % 3 ? 512 : dc_random_int(&random, 1, 30),
                                { 20 } };
        live_run *b = serve(model, &w);

        dc_site want = by_brute_force(a, b);
        dc_site got = dc_locate(&a->track, &b->track, (dc_search){ 0 }).first;
        ck_assert_msg(got.tap == want.tap && got.position == want.position,
                      "seed %d: tap %d at %d, not tap %d at %d", seed, got.tap, got.position,
                      want.tap, want.position);
        n_equal += want.tap < 0;
        n_in_prompt += want.tap >= 0 && want.position < w.requests[0].length;
        n_generated += want.position >= w.requests[0].length;
        n_healed += want.tap >= 0 && heals(a, b, want);
        n_preceded += want.tap >= 0 && is_preceded(a, b, want);
        n_parted += memcmp(a->sequences[0]->tokens.at, b->sequences[0]->tokens.at,
                           a->n_positions * sizeof(int)) != 0;
        free_live_run(a);
        free_live_run(b);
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
