/* What a gap looks like: faults planted in simulated rollouts, with and without their logits. */
#include "base/random.h"
#include "harness/mismatch/patterns.h"
#include "harness/mismatch/sampler_fit.h"
#include "kernels/dtype.h"
#include "tests/sandbox.h"

enum { VOCAB = 200, N_ROLLOUTS = 12, LENGTH = 64, N_SEEDS = 2 };

typedef struct {
    const char *patterns; /* their names, each after a space */
    double value, error;  /* of the first */
    int side;             /* that has the next three */
    int top_k;
    double temperature, top_p;
    double trainers_noise; /* as from dropout */
    int n_padded;          /* of the last rollouts */
    int shift;
    double bias;
    int n_spikes, n_bad;
    int onset;
    bool onset_is_absolute;
    bool is_on_both_sides;  /* the temperature, top-k and top-p */
    bool subtracts_in_bf16; /* a logsumexp near 20 from a logit, on the sampler's side */
    bool reports_best;      /* the sampler, in place of the token that it drew */
    double scale, floor;    /* of the sampler's logprobs */
    double dropped;         /* the share of the sum that the sampler's softmax loses */
    double noise;           /* of a logit, if it is not that of bf16 */
} fault;

static const fault faults[] = {
    { "" },
    { "", .noise = 1e-5 },
    { "", .noise = 0.7 },
    { "", .subtracts_in_bf16 = true },
    { " temperature", 0.6, 0.04, .temperature = 0.6 },
    { " temperature", 0.9, 0.025, .temperature = 0.9 },
    { " temperature", 0.7, 0.04, DC_TRAINER, .temperature = 0.7 },
    { " top_p", 0.9, 0.03, .top_p = 0.9 },
    { " top_k", 5, 1, .top_k = 5 },
    { " temperature top_p", 0.6, 0.04, .temperature = 0.6, .top_p = 0.9 },
    { " shift", 1, .shift = 1 },
    { " shift", -1, .shift = -1 },
    { " bias", -0.35, 0.01, .bias = -0.35 },
    { " bias", 0.03, 0.005, .bias = 0.03 },
    { " spikes", 3, .n_spikes = 3 },
    { " bad_rollouts", 2, .n_bad = 2 },
    { " onset", 40, 2, .onset = 40 },
    { " onset", 64, 2, .onset = 64, .onset_is_absolute = true },
    { " bias spikes", -0.35, 0.01, .bias = -0.35, .n_spikes = 1 },
    { " temperature spikes", 0.6, 0.04, .temperature = 0.6, .n_spikes = 1 },
    { " bad_rollouts spikes", 1, .n_bad = 1, .n_spikes = 2 },
    { "", .reports_best = true },
    { "", .scale = 1 / 0.7 },
    { "", .scale = 0.7 },
    { "", .floor = -1 },
    { "", .temperature = 0.7, .is_on_both_sides = true },
    { "", .n_padded = 9 },
    { " padding", .n_bad = 9, .n_padded = 9 },
    { " padding", .n_bad = 9, .n_padded = 9, .temperature = 0.7, .is_on_both_sides = true },
    { "", .trainers_noise = 0.7, .n_spikes = 1 },
    { " bad_rollouts", 2, .n_bad = 2, .n_padded = 9 },
    { "", .noise = 1e-6, .dropped = 1e-4 },
};

static double uniform(dc_random *random)
{
    return ((double)(dc_random_next(random) >> 11) + 0.5) * 0x1p-53;
}

static double normal(dc_random *random)
{
    return sqrt(-2 * log(uniform(random))) * cos(2 * M_PI * uniform(random));
}

static int descending(const void *a, const void *b)
{
    return (*(const double *)a < *(const double *)b) - (*(const double *)a > *(const double *)b);
}

static void probabilities(double out[VOCAB], const float *logits, const fault *f)
{
    double sorted[VOCAB], total = 0, kept = 0;
    for (int id = 0; id < VOCAB; id++)
        total += sorted[id] = out[id] = exp(logits[id] / (f->temperature ? f->temperature : 1));
    qsort(sorted, VOCAB, sizeof *sorted, descending);
    int n = 0;
    while (n < (f->top_k ? f->top_k : VOCAB) && kept < (f->top_p ? f->top_p : 2) * total)
        kept += sorted[n++];
    for (int id = 0; id < VOCAB; id++)
        out[id] = out[id] >= sorted[n - 1] ? out[id] / kept : 0;
}

/* Logits fall by Zipf's law, and the first has a lead of any size, as a language model's do. */
static void add_token(dc_rollout *r, int i, dc_fit_rows *rows, const fault *f, bool is_wrong,
                      dc_random *random)
{
    float exact[VOCAB], logits[VOCAB];
    double slope = 1.3 + 1.5 * uniform(random), lead = 12 * pow(uniform(random), 3), p[2][VOCAB];
    for (int id = 0; id < VOCAB; id++)
        exact[id] = (float)(-slope * log(id + 1) + 0.5 * normal(random) + (id ? 0 : lead));
    for (int side = 0; side < 2; side++) {
        double noise = side && is_wrong ? 2 : f->noise ? f->noise : 0.05;
        if (side && f->trainers_noise) noise = f->trainers_noise;
        for (int id = 0; id < VOCAB; id++)
            logits[id] = (float)(exact[id] + noise * normal(random));
        probabilities(p[side], logits, side == f->side || f->is_on_both_sides ? f : &faults[0]);
    }
    int token = 0;
    for (double left = uniform(random); token < VOCAB - 1 && (left -= p[f->side][token]) > 0;)
        token++;
    r->logprobs[DC_SAMPLER][i] = (float)log(p[DC_SAMPLER][token]);
    r->logprobs[DC_TRAINER][i] = (float)(log(p[DC_TRAINER][token]) + f->bias);
    for (int id = 0; f->reports_best && id < VOCAB; id++)
        r->logprobs[DC_SAMPLER][i] = fmax(r->logprobs[DC_SAMPLER][i], log(p[DC_SAMPLER][id]));
    r->logprobs[DC_SAMPLER][i] -= log1p(-f->dropped * (1 - p[DC_SAMPLER][0]));
    if (f->scale) r->logprobs[DC_SAMPLER][i] *= f->scale;
    if (f->floor) r->logprobs[DC_SAMPLER][i] = fmax(r->logprobs[DC_SAMPLER][i], f->floor);
    if (f->subtracts_in_bf16)
        r->logprobs[DC_SAMPLER][i] = round(8 * r->logprobs[DC_SAMPLER][i]) / 8;
    if (rows && i < 16)
        dc_fit_rows_add(rows, exact, VOCAB, token,
                        (double[]){ r->logprobs[0][i], r->logprobs[1][i] });
}

static dc_rollouts simulate(dc_fit_rows *rows, const fault *f, uint64_t seed)
{
    dc_random random = { seed };
    dc_rollouts all = { 0 };
    for (int k = 0; k < N_ROLLOUTS; k++) {
        int n_prompt = dc_random_int(&random, 5, 40);
        dc_rollout r = {
            .line = k + 1,
            .n = LENGTH,
            .is_left_padded = k >= N_ROLLOUTS - f->n_padded,
            .logprobs = { dc_alloc(LENGTH, sizeof(double)), dc_alloc(LENGTH, sizeof(double)) },
            .tokens = { dc_alloc(n_prompt + LENGTH, sizeof(int)), n_prompt + LENGTH }
        };
        for (int i = 0; i < LENGTH; i++)
            add_token(&r, i, rows, f,
                      k >= N_ROLLOUTS - f->n_bad ||
                          (f->onset && i + (f->onset_is_absolute ? n_prompt : 0) >= f->onset),
                      &random);
        double *trainer = r.logprobs[DC_TRAINER];
        if (k < f->n_spikes) trainer[20 + 9 * k] -= 24.7;
        memmove(trainer + (f->shift > 0), trainer + (f->shift < 0), (LENGTH - 1) * sizeof *trainer);
        DC_PUSH(all, r);
    }
    return all;
}

static const char *names_of(const json_t *patterns)
{
    const char *names = "";
    for (size_t i = 0; i < json_array_size(patterns); i++)
        names = FORMAT("%s %s", names, string_at(json_array_get(patterns, i), "name"));
    return names;
}

START_TEST(a_planted_pattern_is_named_and_no_other)
{
    const fault *f = &faults[_i];
    for (int seed = 0; seed < N_SEEDS; seed++) {
        dc_fit_rows rows = { 0 };
        dc_rollouts rollouts = simulate(seed ? NULL : &rows, f, 100 * _i + seed);
        dc_fit fit = dc_fit_samplers(&rows, dc_noise_of(-1));
        json_decref(fit.stray);
        const json_t *patterns =
                         kept_json(dc_patterns_find(&rollouts, kept_json(fit.settings), -1)),
                     *first = json_array_get(patterns, 0);
        const char *shown = FORMAT("seed %d: %s", seed, kept(json_dumps(patterns, 0)));
        ck_assert_msg(dc_streq(names_of(patterns), f->patterns), "%s", shown);
        if (f->value && (rows.n || !(f->top_k || (f->top_p && f->temperature))))
            ck_assert_msg(fabs(number_at(first, "value") - f->value) <= f->error, "%s", shown);
        if ((f->temperature || f->top_k || f->top_p) && !f->is_on_both_sides) {
            ck_assert_str_eq(string_at(first, "side"), dc_side_names[f->side]);
            ck_assert_str_eq(string_at(first, "from"), rows.n ? "logits" : "logprobs");
        }
        if (f->onset)
            ck_assert_str_eq(string_at(first, "counted_from"),
                             f->onset_is_absolute ? "prompt" : "response");
        dc_fit_rows_release(&rows);
        dc_rollouts_release(&rollouts);
    }
}
END_TEST

START_TEST(a_temperature_on_both_sides_is_not_blamed_for_the_trainers_bug)
{
    dc_fit_rows rows = { 0 };
    dc_rollouts rollouts = simulate(
        &rows, &(fault){ .temperature = 0.7, .is_on_both_sides = true, .trainers_noise = _i }, _i);
    dc_fit fit = dc_fit_samplers(&rows, dc_noise_of(-1));
    const json_t *stray = kept_json(fit.stray);
    ck_assert_str_eq(names_of(kept_json(fit.settings)), "");
    ck_assert_pstr_eq(stray ? string_at(stray, "side") : NULL, _i ? "trainer" : NULL);
    if (stray) ck_assert_double_eq_tol(number_at(stray, "temperature"), 0.7, 0.03);
    dc_fit_rows_release(&rows);
    dc_rollouts_release(&rollouts);
}
END_TEST

static const struct {
    double noise, bias;
    const char *size; /* or NULL if it is no noise */
    int dtype;
    bool is_expected;
} noises[] = {
    { 0.05, 0, "bf16", -1, true },
    { 0.05, 0, "bf16", DC_FP32, false },
    { 0.005, 0, "fp16", DC_FP16, true },
    { 1e-5, 0, "fp32", DC_BF16, true },
    { 0.7, 0, NULL, DC_BF16 },
    { 0.05, 0.05, NULL, DC_BF16 },
    { 1e-6, -8e-5, "fp32", DC_FP32, true },
};

START_TEST(noise_is_named_by_its_size)
{
    dc_rollouts rollouts =
        simulate(NULL, &(fault){ .noise = noises[_i].noise, .bias = noises[_i].bias }, _i);
    dc_gap_stats stats = dc_gap_stats_of(&rollouts);
    const json_t *noise = kept_json(dc_noise_describe(&stats, noises[_i].dtype));
    ck_assert_pstr_eq(noise ? string_at(noise, "dtype") : NULL, noises[_i].size);
    ck_assert(!noise || bool_at(noise, "expected") == noises[_i].is_expected);
    dc_rollouts_release(&rollouts);
}
END_TEST

/* Healthy runs can agree to the bit until some sum first rounds the other way. */
START_TEST(rounding_in_only_some_places_is_a_pattern_only_in_a_finer_dtype)
{
    dc_rollouts rollouts = simulate(NULL, &faults[0], 7);
    for (int k = 0; k < N_ROLLOUTS; k++)
        memcpy(rollouts.at[k].logprobs[DC_TRAINER], rollouts.at[k].logprobs[DC_SAMPLER],
               (_i      ? 30
                : k < 2 ? 0
                        : LENGTH) *
                   sizeof(double));
    ck_assert_str_eq(names_of(kept_json(dc_patterns_find(&rollouts, NULL, DC_BF16))), "");
    ck_assert_str_eq(names_of(kept_json(dc_patterns_find(&rollouts, NULL, DC_FP32))),
                     _i ? " onset" : " bad_rollouts");
    dc_rollouts_release(&rollouts);
}
END_TEST

void patterns_suite(TCase *tests)
{
    ADD_TABLE(a_planted_pattern_is_named_and_no_other, faults);
    ADD_LOOP(a_temperature_on_both_sides_is_not_blamed_for_the_trainers_bug, 4);
    ADD_TABLE(noise_is_named_by_its_size, noises);
    ADD_LOOP(rounding_in_only_some_places_is_a_pattern_only_in_a_finer_dtype, 2);
}
