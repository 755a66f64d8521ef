/* The audit's bounds are neither too narrow nor too wide.
 *
 * Inputs that are made for it bring a real kernel close to its bound, so such a bound is as tight
 * as it can be. For the rest, the tables hold how close a sound engine comes, and the least change
 * that an envelope refuses. Each test fails if its bound moves by a fifth, either way. */
#include "audit/stored.h"
#include "base/random.h"
#include "kernels/cpu/cpu.h"
#include "tests/live.h"

static void expect_near(double got, double want, const char *what)
{
    ck_assert_msg(got > want / 1.1 && got < want * 1.1, "%s: %.3g, not %.3g", what, got, want);
}

static double share_of_bound(dc_exact exact, float result)
{
    ck_assert(dc_exact_admits(exact, result));
    return fabs(result - exact.value) / exact.bound;
}

static const float U = 0x1p-24f;
enum { K = 256 };

static double multiply(dc_device *cpu, const float *x, const float *w, dc_plan plan)
{
    float out;
    dc_matmul_args args = { &out, x, .rows = 1, .n = 1 };
    args.w = dc_matrix_load(cpu, &(dc_weights){ w, DC_FP32, 1, K, K, 1 }, plan.dtype);
    dc_device_matmul(cpu, args, &plan, false);
    dc_matrix_release(cpu, &args.w);
    return share_of_bound(dc_oracle_dot(x, w, 0, &plan), out);
}

static float *fill(float *row, int n, float first, float rest)
{
    for (int i = 0; i < n; i++)
        row[i] = i ? rest : first;
    return row;
}

/* Each FMA loses half an ulp. */
static double chain(dc_device *cpu)
{
    float x[K], w[K];
    return multiply(cpu, fill(x, K, 1, U), fill(w, K, 1, 1),
                    dc_plan_matmul((dc_numerics){ 0, DC_FP32 }, 1, K));
}

/* So does each addition of a segment in bf16. */
static double segments(dc_device *cpu)
{
    float x[K] = { 0 }, w[K];
    dc_plan plan = dc_plan_matmul((dc_numerics){ 0, DC_BF16 }, 1, K);
    plan.segment = 16;
    plan.partial = DC_BF16;
    for (int i = 0; i < K; i += plan.segment)
        x[i] = i ? 0x1p-8f : 1;
    return multiply(cpu, x, fill(w, K, 1, 1), plan);
}

/* Every small product is truncated away. The large one cancels, so the last rounding is small. */
static double truncation(dc_device *cpu, dc_tensor_cores family)
{
    float x[K], w[K], unit = ldexpf(1, -dc_mma_rules_of(family).fraction_bits);
    fill(x, K, 1, unit * (1 - 0x1p-8f))[K - 1] = -1;
    return multiply(cpu, x, fill(w, K, 1, 1),
                    dc_plan_matmul((dc_numerics){ 0, DC_BF16, family }, 1, K));
}

static double ampere(dc_device *cpu)
{
    return truncation(cpu, DC_AMPERE);
}

static double hopper(dc_device *cpu)
{
    return truncation(cpu, DC_HOPPER);
}

/* The first element of one head, over one sequence's first n positions, in fp32. */
static double attend(dc_device *cpu, const float *q, const float *keys, const float *values, int n,
                     int dim)
{
    int in_order[K], last = n - 1, zero = 0;
    for (int i = 0; i < K; i++)
        in_order[i] = i;
    dc_kv kv = { .n_heads = 1, .head_dim = dim, .dtype = DC_FP32 };
    kv.keys = dc_alloc(dc_kv_bytes(&kv, K / DC_PAGE), 1);
    kv.values = dc_alloc(dc_kv_bytes(&kv, K / DC_PAGE), 1);
    float out[DC_MAX_HEAD_DIM] = { 0 };
    DC_RUN(cpu, kv_write, kv, keys, values, in_order, n);
    DC_RUN(cpu, attention, out, q, kv, { &last, &zero, in_order }, .rows = 1, .n_heads = 1,
           .group = 1, .scale = 1, .segment = K);
    free(kv.keys);
    free(kv.values);
    dc_exact exact[DC_MAX_HEAD_DIM];
    dc_oracle_attention(exact, &(dc_head){ q, keys, values, dim, n, dim, 1, DC_FP32 });
    return share_of_bound(exact[0], out[0]);
}

/* One key's score is rounded down at every term and the other's up, and their values are opposed.
 */
static double scores(dc_device *cpu)
{
    float q[K], keys[2 * K], values[2 * K];
    fill(keys, K, 1, U);
    fill(keys + K, K, 1, U * (1 + 0x1p-10f));
    fill(values, K, 1, 1);
    fill(values + K, K, -1, -1);
    return attend(cpu, fill(q, K, 16, 16), keys, values, 2, K);
}

/* Equal weights, and a running sum that loses every value but the first. The bound also allows for
 * the sum of the weights, which is exact here. */
static double weighted_values(dc_device *cpu)
{
    enum { DIM = 16 };
    float q[DIM] = { 0 }, keys[K * DIM] = { 0 }, values[K * DIM];
    return attend(cpu, q, keys, fill(values, K * DIM, 1, U), K, DIM);
}

/* Each hop in bf16 loses half an ulp. */
static double ring(dc_device *cpu)
{
    enum { N = 8 };
    float parts[N], out = 0;
    dc_plan plan = { .ranks = N, .rows = 1, .width = 1 };
    dc_ring_sum_args args = { &out, .n = 1, .n_ranks = N, .dtype = DC_BF16 };
    for (int rank = 0; rank < N; rank++) {
        parts[rank] = rank == dc_plan_ring_start(&plan, 0) ? 1 : 0x1p-8f;
        args.parts[rank] = &parts[rank];
    }
    cpu->ops->ring_sum(cpu, &args);
    return share_of_bound(dc_oracle_reduce(parts, N, DC_BF16), out);
}

static const struct {
    const char *name;
    double (*run)(dc_device *cpu);
    double share;
} worst_cases[] = {
    { "a chain of FMAs", chain, 0.98 },
    { "segments in bf16", segments, 0.78 },
    { "Ampere", ampere, 0.72 },
    { "Hopper", hopper, 0.76 },
    { "attention's scores", scores, 0.98 },
    { "attention's values", weighted_values, 0.38 },
    { "an all-reduce", ring, 0.96 },
};

START_TEST(the_worst_inputs_bring_a_kernel_close_to_its_bound)
{
    dc_device *cpu;
    OK(dc_cpu_open(&cpu, DC_ISA_AUTO, 1, &err));
    expect_near(worst_cases[_i].run(cpu), worst_cases[_i].share, worst_cases[_i].name);
    dc_device_close(cpu);
}
END_TEST

enum { LONG_K = 14336, IN_FP32 = 2, IN_THE_DTYPE = 4 };

static dc_plan by_vendor(int k, int splits, int scheme)
{
    return (dc_plan){ .dtype = DC_BF16,
                      .terms = k,
                      .vendor = { DC_CUBLAS, .splits = splits, .scheme = scheme } };
}

/* Each split starts with 1 or -1, after which Ampere's tensor cores lose every term whole. */
START_TEST(the_worst_order_brings_a_vendor_close_to_its_bound)
{
    static float x[LONG_K], w[LONG_K];
    int splits = _i ? 4 : 1, share = LONG_K / splits;
    fill(x, LONG_K, 1, (1 - 0x1p-8f) * U);
    fill(w, LONG_K, 1, 1);
    float result = 0;
    for (int start = 0; start < LONG_K; start += share) {
        x[start] = start / share % 2 ? -1 : 1;
        if (splits == 1) x[LONG_K - 1] = -1;
        result += dc_mma(0, x + start, w + start, share, DC_BF16, DC_AMPERE);
    }
    dc_plan plan = by_vendor(LONG_K, splits, IN_FP32);
    expect_near(share_of_bound(dc_oracle_dot(x, w, 0, &plan), result), 0.8, "tensor cores");
}
END_TEST

/* Two splits round away half an ulp of 256 each, in the same direction, and then cancel. */
START_TEST(splits_in_the_dtype_are_charged_for_it_and_no_others)
{
    float x[K] = { 256, 1, [K / 2] = -256, -3, 4 }, w[K];
    float result = dc_round(257, DC_BF16) + dc_round(-259, DC_BF16) + 4;
    dc_plan narrow = by_vendor(K, 3, IN_THE_DTYPE), wide = by_vendor(K, 3, IN_FP32);
    fill(w, K, 1, 1);
    expect_near(share_of_bound(dc_oracle_dot(x, w, 0, &narrow), result), 0.65, "splits in bf16");
    ck_assert(!dc_exact_admits(dc_oracle_dot(x, w, 0, &wide), result));
}
END_TEST

/* The bound's RMS as a share of the output's, for factors that are uniform around 0. */
static const struct {
    int k, splits, scheme;
    double share;
} vendor_widths[] = {
    { LONG_K, 4, IN_FP32, 0.027 }, { LONG_K, 1, 0, 0.052 }, { LONG_K, 4, IN_THE_DTYPE, 0.73 },
    { 4096, 4, IN_FP32, 0.0072 },  { 4096, 1, 0, 0.011 },   { 4096, 4, IN_THE_DTYPE, 0.39 },
};

START_TEST(a_vendors_bound_is_a_known_share_of_the_output)
{
    static float factors[2 * LONG_K];
    int k = vendor_widths[_i].k;
    dc_plan plan = by_vendor(k, vendor_widths[_i].splits, vendor_widths[_i].scheme);
    dc_random random = { 1 };
    enum { N_OUTPUTS = 64 };
    double squares = 0;
    for (int output = 0; output < N_OUTPUTS; output++) {
        for (int i = 0; i < 2 * k; i++)
            factors[i] = dc_round((float)dc_random_int(&random, -4096, 4096) / 4096, DC_BF16);
        squares += pow(dc_oracle_dot(factors, factors + k, 0, &plan).bound, 2);
    }
    double share = sqrt(squares / N_OUTPUTS) / (sqrt(k) / 3);
    expect_near(share, vendor_widths[_i].share, "the bound");
    if (plan.vendor.scheme == IN_FP32) ck_assert_double_lt(share, 0.03);
}
END_TEST

/* The largest error as a share of its bound. In fp32, no last rounding hides the rest of a bound.
 */
static const struct {
    const char *model;
    dc_op op;
    dc_dtype dtype;
    double share;
    bool is_tuned;
} closest[] = {
    { "tiny-llama", DC_OP_MATMUL, DC_FP32, 0.2 },
    { "tiny-llama", DC_OP_MATMUL, DC_FP16, 0.99 },
    { "tiny-llama", DC_OP_MATMUL, DC_BF16, 0.99 },
    { "tiny-llama", DC_OP_ATTENTION, DC_FP32, 0.097 },
    { "tiny-llama", DC_OP_ATTENTION, DC_BF16, 0.98 },
    { "tiny-deepseek", DC_OP_ATTENTION, DC_FP32, 0.024 },
    { "tiny-deepseek", DC_OP_ATTENTION, DC_BF16, 0.96 },
    { "tiny-deepseek", DC_OP_ATTENTION, DC_BF16, 0.3, true },
    { "tiny-hybrid", DC_OP_SCAN, DC_FP32, 0.034 },
    { "tiny-hybrid", DC_OP_SCAN, DC_FP32, 0.047, true },
    { "tiny-llama", DC_OP_NORM, DC_FP32, 0.24 },
    { "tiny-neox", DC_OP_NORM, DC_FP32, 0.18 },
    { "tiny-llama", DC_OP_ROPE, DC_FP32, 0.63 },
    { "tiny-llama", DC_OP_ACTIVATION, DC_FP32, 0.17 },
    { "tiny-neox", DC_OP_ACTIVATION, DC_FP32, 0.35 },
    { "tiny-llama", DC_OP_ADD, DC_FP32, 1 },
    { "tiny-moe", DC_OP_ROUTER, DC_FP32, 0.21 },
    { "tiny-moe", DC_OP_MOE, DC_FP32, 0.5 },
    { "tiny-llama", DC_OP_SCORES, DC_FP32, 0.57 },
    { "tiny-llama", DC_OP_LOGPROB, DC_FP32, 0.07 },
};

static const live_request request = { 20, { 8, .temperature = 0.7, .repetition_penalty = 1.3 } };

START_TEST(a_sound_engine_comes_so_close_to_each_bound)
{
    dc_model *model = open_builtin(closest[_i].model);
    live_run *run =
        serve(model, &(live_setup){ { .dtype = closest[_i].dtype, .tuned = closest[_i].is_tuned },
                                    { request },
                                    .audits = true,
                                    .spared_ops = ~(1U << closest[_i].op) });
    ck_assert_ptr_null(first_violation(&run->audit));
    expect_near(run->audit.worst, closest[_i].share, dc_op_names[closest[_i].op]);
    free_live_run(run);
    dc_model_free(model);
}
END_TEST

/* A run's rows as another engine's trace would hold them, with the first element of one moved. */
typedef struct {
    const live_run *run;
    int tap, position, n_later; /* rows after it that are moved too */
    float change;
} altered_rows;

static bool read_altered(float *out, void *context, int tap, int position)
{
    const altered_rows *a = context;
    const dc_tap *t = &a->run->graph->taps.at[tap];
    const float *row = live_row(a->run, t->name, position);
    if (row) memcpy(out, row, t->width * sizeof *out);
    if (row && tap == a->tap && position >= a->position && position <= a->position + a->n_later)
        *out += a->change;
    return row;
}

static dc_stored_rows stored_rows_of(altered_rows *rows)
{
    const dc_sequence *s = rows->run->sequences[0];
    return (dc_stored_rows){ rows->run->graph,     s->tokens,
                             s->n_prompt,          DC_BF16,
                             .kv_dtype = -1,       .generate = &s->generate,
                             .read = read_altered, .context = rows };
}

/* The least change to an element that a bf16 envelope refuses. */
static const struct {
    const char *tap;
    double change;
} envelopes[] = {
    { "embed", 0.0065 },
    { "layers.0.attn_norm", 0.008 },
    { "layers.0.q", 0.12 },
    { "layers.0.q_rope", 0.059 },
    { "layers.0.kv_cache", 0.043 },
    { "layers.0.attn", 0.042 },
    { "layers.0.attn_residual", 0.021 },
    { "layers.0.act", 0.0029 },
    { "layers.0.router_weights", 0.0087 },
    { "layers.0.experts", 0.021 },
    { "scores", 0.0001 },
    { "logprob", 0.012 },
};

START_TEST(an_envelope_refuses_so_small_a_change)
{
    dc_model *model = open_builtin("tiny-moe");
    live_run *run =
        serve(model, &(live_setup){ { .dtype = DC_BF16 }, { request }, .captures = true });
    altered_rows rows = { run, dc_graph_find(&model->graph, envelopes[_i].tap), 22,
                          .change = 1e-6f };
    dc_stored_rows stored = stored_rows_of(&rows);
    dc_audit_stats stats = { 0 };
    while (dc_audit_stored_row(&stats, &stored, rows.tap, rows.position) && rows.change < 100)
        rows.change *= 1.02f;
    expect_near(rows.change, envelopes[_i].change, envelopes[_i].tap);
    free_live_run(run);
    dc_model_free(model);
}
END_TEST

START_TEST(stored_rows_are_judged_at_every_tap_and_convicted_at_the_wrong_one)
{
    dc_model *model = open_builtin(_i ? "tiny-moe" : "tiny-qwen");
    live_run *run = serve(model, &(live_setup){ { .dtype = DC_BF16, .tuned = 1, .tp = 3 },
                                                { { 3, request.generate } },
                                                .captures = true });
    int n_taps = model->graph.taps.n;
    altered_rows rows = { run, -1, .position = 4, .change = 4 };
    dc_stored_rows stored = stored_rows_of(&rows);
    dc_audit_stats stats = { 0 };
    bool *is_judged = (bool *)kept(dc_alloc(n_taps, sizeof(bool)));
    dc_audit_stored(&stats, is_judged, &stored, 1);
    ck_assert_ptr_null(first_violation(&stats));
    for (rows.tap = 0; rows.tap < n_taps; rows.tap++) {
        const dc_tap *tap = &model->graph.taps.at[rows.tap];
        ck_assert_msg(is_judged[rows.tap], "%s was not judged", tap->name);
        if (tap->layer > 0) continue;
        stats = (dc_audit_stats){ 0 };
        dc_audit_stored(&stats, NULL, &stored, 1);
        ck_assert(!dc_audit_stored_row(&stats, &stored, rows.tap, rows.position));
        const dc_violation *v = first_violation(&stats);
        ck_assert_msg(v && v->at.tap == rows.tap && v->at.position == 4 && v->n_elements == 1, "%s",
                      tap->name);
    }
    free_live_run(run);
    dc_model_free(model);
}
END_TEST

START_TEST(a_sample_of_stored_rows_names_the_first_wrong_one)
{
    dc_model *model = open_builtin("tiny-llama");
    live_run *run =
        serve(model, &(live_setup){ { .dtype = DC_BF16 }, { request }, .captures = true });
    altered_rows rows = { run, dc_graph_find(&model->graph, "layers.0.act"), 5, .n_later = 99,
                          .change = 4 };
    dc_stored_rows stored = stored_rows_of(&rows);
    dc_audit_stats stats = { 0 };
    dc_audit_stored(&stats, NULL, &stored, 0.01);
    const dc_violation *v = first_violation(&stats);
    ck_assert(v && v->at.tap == rows.tap);
    ck_assert_int_eq(v->at.position, 5);
    free_live_run(run);
    dc_model_free(model);
}
END_TEST

void bounds_suite(TCase *tests)
{
    ADD_TABLE(the_worst_inputs_bring_a_kernel_close_to_its_bound, worst_cases);
    ADD_LOOP(the_worst_order_brings_a_vendor_close_to_its_bound, 2);
    ADD(splits_in_the_dtype_are_charged_for_it_and_no_others);
    ADD_TABLE(a_vendors_bound_is_a_known_share_of_the_output, vendor_widths);
    ADD_TABLE(a_sound_engine_comes_so_close_to_each_bound, closest);
    ADD_TABLE(an_envelope_refuses_so_small_a_change, envelopes);
    ADD(a_sample_of_stored_rows_names_the_first_wrong_one);
    ADD_LOOP(stored_rows_are_judged_at_every_tap_and_convicted_at_the_wrong_one, 2);
}
