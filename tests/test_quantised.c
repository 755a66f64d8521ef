/* Quantised models: what must not change a bit, what a difference is called, and what is a bug. */
#include "kernels/packer.h"
#include "tests/platform.h"
#include "tests/verdicts.h"

static const char *const builtins[] = { "builtin:tiny-fp8", "builtin:tiny-fp4" };

#define TWO_PROMPTS \
    "prompts: [What is deep learning?, {random: {length: 66}}]\ngenerate: {max_tokens: 6}\n"

static command run_builtin(int i, const char *scenario)
{
    return run_scenario(FORMAT("model: %s\n" TWO_PROMPTS "%s", builtins[i], scenario), "");
}

START_TEST(schedules_and_ranks_change_no_bit)
{
    command c = run_builtin(_i, FORMAT("engine: {kv_dtype: fp8, speculate: 3}\naudit: true\n"
                                       "vary: {tp: [1, 2, 3, 5, 8], schedules: %d}\n",
                                       is_thorough() ? 40 : 8));
    EXITS(c, 0);
    ck_assert_int_eq(count(c.result, "findings"), 0);
    ck_assert_int_eq(strstr(c.out, "over the whole batch, which cannot be invariant") != NULL,
                     _i == 0);
}
END_TEST

START_TEST(rounding_is_never_called_a_bug)
{
    command c = run_builtin(
        _i / 3,
        FORMAT("engine: {numerics: tuned, matmul: own, kv_dtype: fp8, dtype: %s}\naudit: true\n"
               "vary: {batch: [1, 4], tp: [1, 3], prefill_chunk: [whole, 7]}\n",
               dc_dtype_names[_i % 3]));
    ck_assert_msg(c.status <= 1, "%s", c.err);
    ck_assert_msg(count_findings(c, "reordering") == count(c.result, "findings"), "%s", c.out);
}
END_TEST

START_TEST(a_scale_from_the_neighbours_is_named_and_pinned)
{
    command c = detcheck(FORMAT("run '%s' --out out", in_project("scenarios/shared-scale.yaml")));
    const json_t *f = first_finding(c);
    ck_assert_str_eq(string_at(f, "class"), "reordering");
    ck_assert_str_eq(string_at(f, "op"), "quantize");
    CONTAINS(string_at(f, "tensor"), "_input_scale");
    CONTAINS(c.out, "the other rows' values changed this row's scale");
    CONTAINS(json_text_at(f, "fix"), "quantize");
}
END_TEST

static const struct {
    const char *axis, *tensor, *words;
} switches[] = {
    { "kv_dtype: [auto, fp8]", "layers.0.kv_cache",
      "keys and values were rounded to fp8 in the second" },
    { "quantize_activations: [true, false]", "layers.0.q_input",
      "activations were rounded to fp4 in the first" },
};

START_TEST(each_rounding_is_an_axis)
{
    command c = run_builtin(1, FORMAT("vary: {%s}\n", switches[_i].axis));
    EXITS(c, 1);
    ck_assert_str_eq(string_at(first_finding(c), "class"), "reordering");
    ck_assert_str_eq(string_at(first_finding(c), "tensor"), switches[_i].tensor);
    CONTAINS(c.out, switches[_i].words);
}
END_TEST

START_TEST(a_plain_model_has_no_activations_to_vary)
{
    command c = run_scenario(SHORT "vary: {quantize_activations: [true, false]}\n", "");
    EXITS(c, 2);
    CONTAINS(FORMAT("%s%s", c.out, c.err), "quantize_activations");
}
END_TEST

/* The first has one, and is told to leave its activations alone. */
START_TEST(without_a_shared_scale_its_pin_varies_nothing)
{
    command c = run_builtin(_i, FORMAT("engine: {numerics: tuned, quantize_activations: %s}\n"
                                       "vary: {pin: [[], [quantize]]}\n",
                                       _i ? "true" : "false"));
    EXITS(c, 2);
    CONTAINS(FORMAT("%s%s", c.out, c.err), "the varied setting had no effect");
}
END_TEST

/* Quantisation makes much of small differences, and must not hide a fault behind them. */
START_TEST(a_fault_behind_rounding_is_a_bug)
{
    command c = run_builtin(
        _i % 2, FORMAT("engine: {numerics: tuned, matmul: own, kv_dtype: fp8, faults: [%s]}\n"
                       "vary: {batch: [1, 4], prefill_chunk: [whole, 7]}\n",
                       (const char *[]){ "{long-prefill: 32}", "batch-rope" }[_i / 2]));
    EXITS(c, 1);
    ck_assert_msg(count_findings(c, "bug") > 0, "%s", c.out);
}
END_TEST

START_TEST(traces_with_and_without_roundings_hold_no_bug)
{
    write_file("s.yaml", FORMAT("model: %s\n" TWO_PROMPTS AGAIN, builtins[_i]));
    EXITS(detcheck("trace s.yaml --out a --set engine.quantize_activations=false"), 0);
    EXITS(detcheck("trace s.yaml --out b --set engine.numerics=tuned --set engine.batch=2 "
                   "--set engine.kv_dtype=fp8"),
          0);
    command c = detcheck(FORMAT("diff a b --model %s --out out", builtins[_i]));
    EXITS(c, 1);
    ck_assert_msg(count_findings(c, "bug") == 0, "%s", c.out);
}
END_TEST

START_TEST(a_gpu_gives_the_bits_of_a_cpu)
{
    use_simulator();
    EXITS(
        run_scenario(
            FORMAT("model: %s\nprompts: [Hello there, Why is the sky so blue?]\n"
                   "generate: {max_tokens: 2}\nengine: {kv_dtype: fp8, tp: %d, tensor_cores: %s}\n"
                   "vary: {backend: [cpu, cuda]}\n",
                   builtins[_i % 2], 1 + _i / 2, _i / 2 ? "ampere" : "none"),
            ""),
        0);
}
END_TEST

START_TEST(packed_weights_take_little_more_than_their_file)
{
    enum { N = 256, K = 4096 };
    const dc_number_format *format = &dc_formats[_i];
    dc_quantised q = { _i, K, format->group };
    dc_weights weights = dc_weights_quantised(&q, N);
    dc_packed plan;
    ck_assert(dc_packer_plan(&plan, &weights));
    ck_assert_double_le((double)plan.size, 1.2 * N * K / format->block * (double)format->size);
}
END_TEST

void quantised_suite(TCase *tests)
{
    ADD_TABLE(schedules_and_ranks_change_no_bit, builtins);
    ADD_SAMPLE(rounding_is_never_called_a_bug, 3 * DC_COUNT(builtins), 5);
    ADD(a_scale_from_the_neighbours_is_named_and_pinned);
    ADD_TABLE(each_rounding_is_an_axis, switches);
    ADD(a_plain_model_has_no_activations_to_vary);
    ADD_TABLE(without_a_shared_scale_its_pin_varies_nothing, builtins);
    ADD_LOOP(a_fault_behind_rounding_is_a_bug, 4);
    ADD_TABLE(traces_with_and_without_roundings_hold_no_bug, builtins);
    ADD_UNLESS(why_no_simulator(), a_gpu_gives_the_bits_of_a_cpu, 0, 4);
    ADD_UNLESS(NULL, packed_weights_take_little_more_than_their_file, DC_Q8_0, DC_GGUF_MXFP4 + 1);
}
