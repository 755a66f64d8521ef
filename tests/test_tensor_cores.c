/* The model of tensor cores against measured results and worked examples, its bound, and what
 * engine.tensor_cores does to a run. The table of op calls holds the kernels to the model. */
#include "base/file.h"
#include "kernels/oracle.h"
#include "tests/live.h"

static const char VECTORS[] = "DETCHECK_TENSOR_CORE_VECTORS";

static const char *read_operand(const char *gpu, dc_dtype dtype, char operand)
{
    const char *name = dc_dtype_names[dtype];
    return read_file(FORMAT("%s/%s/%s/%c_%s_%s.txt", getenv(VECTORS), gpu, name, operand, gpu,
                            operand < 'c' ? name : "fp32"));
}

/* `n` fp32 values, each written as one word: in hex for a and b, and in binary for c and d. */
static float *read_values(const char *gpu, dc_dtype dtype, char operand, size_t n)
{
    char *at = (char *)read_operand(gpu, dtype, operand);
    int base = operand < 'c' ? 16 : 2;
    float *values = dc_alloc(n, sizeof *values);
    size_t n_read = 0;
    for (char *end; n_read < n; n_read++, at = end) {
        values[n_read] = dc_from_bits((uint32_t)strtoul(at, &end, base));
        if (end == at) break;
    }
    ck_assert_uint_eq(n_read, n);
    ck_assert_uint_eq(strspn(at, " \r\n"), strlen(at));
    return (float *)kept((char *)values);
}

static const struct {
    const char *gpu;
    dc_tensor_cores family;
    size_t n_results; /* the fewest that a folder may have */
} measured[] = { { "A100", DC_AMPERE, 5000 },
                 { "Ada", DC_AMPERE, 2000 },
                 { "H100", DC_HOPPER, 5000 },
                 { "H200", DC_HOPPER, 2000 },
                 { "B200", DC_HOPPER, 2000 } };

START_TEST(the_model_gives_what_real_gpus_gave)
{
    const char *gpu = measured[_i / 2].gpu;
    dc_tensor_cores family = measured[_i / 2].family;
    dc_dtype dtype = _i % 2 ? DC_BF16 : DC_FP16;
    size_t n = family == DC_HOPPER ? 16 : 8, n_results = 0;
    for (const char *at = read_operand(gpu, dtype, 'd'); *at; at++)
        n_results += at[0] > ' ' && at[1] <= ' ';
    ck_assert_uint_ge(n_results, measured[_i / 2].n_results);
    const float *a = read_values(gpu, dtype, 'a', n_results * n),
                *b = read_values(gpu, dtype, 'b', n_results * n),
                *c = read_values(gpu, dtype, 'c', n_results),
                *d = read_values(gpu, dtype, 'd', n_results);
    int n_wrong = 0, n_by_the_other = 0;
    for (size_t i = 0; i < n_results; i++) {
        float own = dc_mma(c[i], a + i * n, b + i * n, (int)n, dtype, family),
              other = dc_mma(c[i], a + i * n, b + i * n, (int)n, dtype,
                             family == DC_HOPPER ? DC_AMPERE : DC_HOPPER);
        n_wrong += dc_bits(own) != dc_bits(d[i]);
        n_by_the_other += dc_bits(other) == dc_bits(d[i]);
    }
    ck_assert_int_eq(n_wrong, 0);
    ck_assert_int_lt(n_by_the_other, n_results); /* so the vectors do tell the families apart */
}
END_TEST

/* Worked out from the rules in tensor_cores.h. */
static const struct {
    const char *name;
    dc_dtype dtype;
    float c, a[9], b[9];
    float on_ampere, on_hopper;
} examples[] = {
    { "the sum is truncated", DC_BF16, 1, { 0x3p-24f }, { 1 }, 1 + 0x1p-23f, 1 + 0x1p-23f },
    { "toward zero", DC_BF16, -1, { 0x3p-24f }, { -1 }, -1 - 0x1p-23f, -1 - 0x1p-23f },
    { "Hopper keeps one more bit", DC_BF16, 1, { -1, 0x1p-25f }, { 1, 1 }, 0, 0x1p-25f },
    { "a product is not normalised",
      DC_BF16,
      0,
      { 1.5f, -1.5f, 0x1p-24f },
      { 1.5f, 1.5f, 1 },
      0x1p-24f,
      0x1p-24f },
    { "Ampere starts again after 8",
      DC_BF16,
      1,
      { -1, [8] = 0x1p-30f },
      { 1, [8] = 1 },
      0x1p-30f,
      0 },
    { "a zero has no exponent",
      DC_BF16,
      0,
      { 0, 0x1p-100f },
      { 0x1p127f, 1 },
      0x1p-100f,
      0x1p-100f },
    { "a subnormal has the lowest",
      DC_FP16,
      0x1p-39f,
      { 0x1p-24f },
      { 1 },
      0x1p-24f,
      0x1p-24f + 0x1p-39f },
    { "a subnormal sum", DC_BF16, 0, { 0x3p-75f }, { 0x1p-75f }, 0x1p-149f, 0x1p-149f },
    { "overflow", DC_BF16, 0x1p127f, { 0x1p127f }, { 1 }, INFINITY, INFINITY },
    { "infinities cancel", DC_FP16, INFINITY, { -INFINITY }, { 1 }, NAN, NAN },
};

START_TEST(the_model_follows_its_rules)
{
    for (dc_tensor_cores family = DC_AMPERE; family < DC_N_FAMILIES; family++) {
        float got = dc_mma(examples[_i].c, examples[_i].a, examples[_i].b, 9, examples[_i].dtype,
                           family),
              want = family == DC_AMPERE ? examples[_i].on_ampere : examples[_i].on_hopper;
        ck_assert_msg(dc_bits(dc_round(got, DC_FP32)) == dc_bits(dc_round(want, DC_FP32)),
                      "%s, %s: got %a", examples[_i].name, dc_tensor_cores_names[family], got);
    }
}
END_TEST

/* Each small product is just short of a unit, and is lost whole. Rounding to the dtype would hide
 * that, so a last block takes the large term away again. */
START_TEST(the_bound_holds_in_the_worst_case_and_is_not_much_wider)
{
    enum { K = 256 };
    dc_tensor_cores family = DC_AMPERE + _i;
    float x[K] = { 1, [K - 1] = -1 }, w[K];
    for (int k = 0; k < K; k++) {
        if (x[k] == 0) x[k] = ldexpf(1 - 0x1p-8f, -dc_mma_rules_of(family).fraction_bits);
        w[k] = 1;
    }
    dc_plan plan = dc_plan_matmul((dc_numerics){ 0, DC_BF16, family }, 1, K);
    dc_exact exact = dc_oracle_dot(x, w, 0, &plan);
    float result = dc_mma(0, x, w, K, DC_BF16, family);
    ck_assert(result == 0);
    ck_assert(dc_exact_admits(exact, result));
    ck_assert(exact.bound < 1.5 * exact.value);
}
END_TEST

static const char *const models[] = { "tiny-llama", "tiny-moe", "tiny-neox" };

START_TEST(the_audit_stays_clean)
{
    command c =
        run_scenario(SHORT "audit: true\nengine: {tp: 3, batch: 2}\nvary: {restarts: 2}\n"
                           "each: {numerics: [invariant, tuned], tensor_cores: [ampere, hopper]}\n",
                     FORMAT("--set model=builtin:%s --set engine.dtype=%s", models[_i],
                            _i == 1 ? "fp16" : "bf16"));
    EXITS(c, 0);
    CONTAINS(c.out, "none is outside its bound");
}
END_TEST

START_TEST(moving_to_tensor_cores_is_a_reordering)
{
    command c = run_scenario(SHORT "engine: {dtype: fp16}\nvary: {tensor_cores: [none, hopper]}\n"
                                   "expect: {axis: tensor_cores, op: matmul, class: reordering}\n",
                             "");
    EXITS(c, 0);
    CONTAINS(c.out, "added by hopper tensor cores instead of chains of FMAs");
    const json_t *finding = item(c.result, "findings", 0);
    ck_assert(!has_field(item(finding, "plans", 0), "tensor_cores"));
    ck_assert_str_eq(string_at(item(finding, "plans", 1), "tensor_cores"), "hopper");
    ck_assert_str_eq(string_at(item(c.result, "runs", 1), "observed.tensor_cores"), "hopper");
}
END_TEST

START_TEST(attention_on_them_passes_the_audit)
{
    command c = run_scenario(
        TINY "prompts: [{random: {length: 150}}]\ngenerate: {max_tokens: 3}\naudit: true\n"
             "engine: {tp: 3, batch: 2, tensor_core_attention: true}\nvary: {restarts: 2}\n"
             "each: {numerics: [invariant, tuned]}\n",
        FORMAT("--set model=builtin:%s --set engine.dtype=%s --set engine.tensor_cores=%s",
               models[_i], _i == 1 ? "bf16" : "fp16", _i ? "ampere" : "hopper"));
    EXITS(c, 0);
    CONTAINS(c.out, "none is outside its bound");
}
END_TEST

START_TEST(moving_attention_to_them_is_a_reordering)
{
    command c = run_scenario(SHORT "engine: {tensor_cores: hopper}\n"
                                   "vary: {tensor_core_attention: [false, true]}\n"
                                   "expect: {op: attention, class: reordering}\n",
                             "");
    EXITS(c, 0);
    CONTAINS(c.out, "attention's products were added by hopper tensor cores");
}
END_TEST

/* The rounding of p widens the bound, and must not hide what the narrower one finds. */
START_TEST(a_fault_in_their_attention_is_still_a_bug)
{
    command c = run_scenario(
        TINY
        "prompts: [{random: {length: 40, count: 2}}]\ngenerate: {max_tokens: 2, ignore_eos: true}\n"
        "engine: {numerics: tuned, tensor_cores: hopper, tensor_core_attention: true, faults: "
        "[lse-layout]}\n"
        "vary: {batch: [1, 2]}\n",
        "");
    EXITS(c, 1);
    ck_assert_str_eq(string_at(item(c.result, "findings", 0), "class"), "bug");
    ck_assert_str_eq(string_at(item(c.result, "findings", 0), "op"), "attention");
}
END_TEST

START_TEST(their_attention_needs_a_family)
{
    command c = run_scenario(SHORT "engine: {tensor_core_attention: true}\n" AGAIN, "");
    EXITS(c, 2);
    CONTAINS(c.err, "set engine.tensor_cores to ampere or hopper");
}
END_TEST

START_TEST(their_attention_needs_heads_of_whole_chunks)
{
    dc_model *model = open_builtin("tiny-llama");
    for (int i = 0; i < model->graph.taps.n; i++)
        if (model->graph.taps.at[i].op == DC_OP_ATTENTION) model->graph.taps.at[i].heads.dim = 12;
    dc_engine_settings settings = { DC_BACKEND_CPU,   .tensor_cores = DC_HOPPER,
                                    .dtype = DC_BF16, .batch = 1,
                                    .tp = 1,          .tensor_core_attention = true };
    dc_engine *engine;
    dc_error why;
    ck_assert_int_eq(
        dc_engine_new(&engine, model,
                      &(dc_engine_options){ settings, .n_pages = 1, .n_positions = DC_PAGE }, &why),
        DC_ERROR);
    CONTAINS(why.message, "a multiple of 8, and this model's are 12 wide");
    dc_model_free(model);
}
END_TEST

START_TEST(fp32_is_an_error)
{
    command c = run_scenario(
        SHORT "engine: {dtype: fp32, tensor_cores: ampere}\nvary: {restarts: 2}\n", "");
    EXITS(c, 2);
    CONTAINS(c.err, "tensor cores take no fp32");
}
END_TEST

START_TEST(under_the_vendors_matmul_the_variation_does_not_take_place)
{
    command c = run_scenario(
        SHORT "engine: {numerics: tuned, matmul: vendor}\nvary: {tensor_cores: [none, hopper]}\n",
        "");
    EXITS(c, 2);
    CONTAINS(c.err, "the varied setting had no effect");
}
END_TEST

START_TEST(a_tuning_file_is_for_one_family)
{
    const char *yaml = SHORT
        "engine: {numerics: tuned, autotune: true, tensor_cores: hopper}\nvary: {repeats: 2}\n";
    EXITS(run_scenario(yaml, "--set 'engine.tuning={clock: 1, export: t.json}'"), 0);
    EXITS(run_scenario(yaml, "--set engine.tuning.import=t.json"), 0);
    command c =
        run_scenario(yaml, "--set engine.tuning.import=t.json --set engine.tensor_cores=none");
    EXITS(c, 2);
    CONTAINS(c.err, "with hopper tensor cores', and this run has");
}
END_TEST

void tensor_cores_suite(TCase *tests)
{
    const char *why_not =
        getenv(VECTORS) ? NULL : "DETCHECK_TENSOR_CORE_VECTORS names no folder of measured results";
    for (int i = 0; i < DC_COUNT(measured); i++) {
        char *folder = why_not ? NULL : dc_format("%s/%s", getenv(VECTORS), measured[i].gpu);
        ADD_UNLESS(!folder                  ? why_not
                   : dc_path_exists(folder) ? NULL
                                            : "DETCHECK_TENSOR_CORE_VECTORS lacks some GPUs",
                   the_model_gives_what_real_gpus_gave, 2 * i, 2 * i + 2);
        free(folder);
    }
    ADD_TABLE(the_model_follows_its_rules, examples);
    ADD_LOOP(the_bound_holds_in_the_worst_case_and_is_not_much_wider, 2);
    ADD_TABLE(the_audit_stays_clean, models);
    ADD(moving_to_tensor_cores_is_a_reordering);
    ADD_TABLE(attention_on_them_passes_the_audit, models);
    ADD(moving_attention_to_them_is_a_reordering);
    ADD(a_fault_in_their_attention_is_still_a_bug);
    ADD(their_attention_needs_a_family);
    ADD(their_attention_needs_heads_of_whole_chunks);
    ADD(fp32_is_an_error);
    ADD(under_the_vendors_matmul_the_variation_does_not_take_place);
    ADD(a_tuning_file_is_for_one_family);
}
