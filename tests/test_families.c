/* What must hold for the builtin of each family that has steps of its own. */
#include "kernels/formats.h"
#include "tests/sandbox.h"
#include "tests/verdicts.h"

static const char *const builtins[] = { "builtin:tiny-phi", "builtin:tiny-gemma",
                                        "builtin:tiny-oss", "builtin:tiny-deepseek",
                                        "builtin:tiny-hybrid" };

#define TWO_PROMPTS \
    "prompts: [What is deep learning?, {random: {length: 66}}]\ngenerate: {max_tokens: 6}\n"

static command run_family(int i, const char *scenario)
{
    return run_scenario(FORMAT("model: %s\n%s", builtins[i], scenario), "");
}

static command run_schedules(int i, int n, const char *arguments)
{
    return detcheck(FORMAT("run '%s' --out out --set model=%s --set vary.schedules=%d %s",
                           in_project("scenarios/schedules.yaml"), builtins[i], n, arguments));
}

static void expect_identical(command c)
{
    EXITS(c, 0);
    ck_assert_int_eq(count(c.result, "findings"), 0);
    ck_assert_msg(count(c.result, "notes") == 0, "%s", c.out); /* not even a tensor that healed */
}

START_TEST(random_schedules_change_no_bit)
{
    expect_identical(run_schedules(_i, is_thorough() ? 100 : 15, "--set engine.speculate=3"));
}
END_TEST

START_TEST(one_to_eight_ranks_change_no_bit)
{
    expect_identical(
        run_family(_i, TWO_PROMPTS "audit: true\nvary: {tp: [1, 2, 3, 4, 5, 6, 7, 8]}\n"));
}
END_TEST

START_TEST(rounding_is_never_called_a_bug)
{
    command c = run_scenario(
        FORMAT("model: %s\n" TWO_PROMPTS "engine: {numerics: tuned, matmul: own}\naudit: true\n"
               "vary: {batch: [1, 4], tp: [1, 3], prefill_chunk: [whole, 7], speculate: [0, 8]}\n",
               builtins[_i / 3]),
        FORMAT("--set engine.dtype=%s", dc_dtype_names[_i % 3]));
    EXITS(c, 1);
    for (int i = 0; i < count(c.result, "findings"); i++)
        ck_assert_str_eq(string_at(item(c.result, "findings", i), "class"), "reordering");
}
END_TEST

/* Each has all other causes pinned or out of play. */
static const struct {
    const char *model, *engine, *vary, *tensor, *op, *cause;
} causes[] = {
    { "hybrid", "pin: [matmul, attention]", "decode_vs_prefill: true", "layers.0.delta", "scan",
      "from a recurrence over single positions, as in decoding, to chunks of positions" },
    { "hybrid", "pin: [matmul, attention]", "prefill_chunk: [whole, 40]", "layers.0.delta", "scan",
      "chunks began at other positions, so row 41 of its chunk became row 1" },
    { "deepseek", "pin: [matmul, moe]", "decode_vs_prefill: true", "layers.0.attn", "attention",
      "from absorbing its weights into the queries, as in decoding, to expanding its keys" },
    { "deepseek", "pin: [matmul, attention, allreduce], expert_parallel: true", "tp: [1, 3]",
      "layers.1.experts", "moe", "went from 1 part to 3; each rank adds its own experts' results" },
    { "oss", "pin: [matmul, attention, allreduce], expert_parallel: true, tp: 8",
      "prefill_chunk: [whole, 7]", "layers.0.experts", "moe", "in another order" },
};

START_TEST(each_cause_is_named_and_fixed_by_its_pin)
{
    command c = run_scenario(FORMAT("model: builtin:tiny-%s\n" TWO_PROMPTS
                                    "engine: {numerics: tuned, matmul: own, %s}\nvary: {%s}\n",
                                    causes[_i].model, causes[_i].engine, causes[_i].vary),
                             "--set diagnose.fix=true");
    EXITS(c, 1);
    const json_t *finding = item(c.result, "findings", 0);
    ck_assert_str_eq(string_at(finding, "class"), "reordering");
    ck_assert_str_eq(string_at(finding, "tensor"), causes[_i].tensor);
    ck_assert_str_eq(string_at(finding, "op"), causes[_i].op);
    CONTAINS(string_at(finding, "cause"), causes[_i].cause);
    ck_assert_int_eq(count(finding, "accounted.pinned"), 1);
    ck_assert_str_eq(json_string_value(item(finding, "accounted.pinned", 0)), causes[_i].op);
    CONTAINS(json_text_at(finding, "fix.pin"), causes[_i].op);
}
END_TEST

START_TEST(attention_on_tensor_cores_refuses_latents)
{
    command c =
        run_scenario("model: builtin:tiny-deepseek\n" TWO_PROMPTS AGAIN
                     "engine: {backend: cpu, tensor_cores: hopper, tensor_core_attention: true}\n",
                     "");
    EXITS(c, 2);
    CONTAINS(json_text_at(c.result, "errors"), "no kernel for this model's latent attention");
}
END_TEST

START_TEST(traces_in_two_dtypes_differ_by_rounding)
{
    write_file("s.yaml", FORMAT("model: %s\n" TWO_PROMPTS AGAIN, builtins[_i]));
    EXITS(detcheck("trace s.yaml --out a --set engine.dtype=fp32"), 0);
    EXITS(detcheck("trace s.yaml --out b --set engine.numerics=tuned --set engine.tp=2"), 0);
    command c = detcheck(FORMAT("diff a b --model %s --out out", builtins[_i]));
    EXITS(c, 1);
    ck_assert_msg(dc_streq(string_at(item(c.result, "findings", 0), "class"), "reordering"), "%s",
                  c.out);
}
END_TEST

START_TEST(latents_in_fp8_are_judged_as_the_cache_holds_them)
{
    write_file("s.yaml", "model: builtin:tiny-deepseek\n" TWO_PROMPTS
                         "engine: {kv_dtype: fp8}\naudit: true\n" AGAIN);
    EXITS(detcheck("run s.yaml --out out"), 0);
    EXITS(detcheck("trace s.yaml --out a"), 0);
    EXITS(detcheck("trace s.yaml --out b --set engine.numerics=tuned"), 0);
    command c = detcheck("diff a b --model builtin:tiny-deepseek --out out");
    ck_assert_msg(dc_streq(string_at(item(c.result, "findings", 0), "class"), "reordering"), "%s",
                  c.out);
}
END_TEST

/* A bound that admits everything would pass the tests above. */
static const struct {
    const char *model, *key, *value, *tap;
} mistakes[] = {
    { "tiny-phi", "max_position_embeddings", "2100", "layers.0.q_rope" },
    { "tiny-gemma", "attn_logit_softcapping", "8.1", "layers.0.attn" },
    { "tiny-gemma", "final_logit_softcapping", "30.3", "logits" },
    { "tiny-oss", "swiglu_limit", "2.51", "layers.0.expert_act" },
    { "tiny-oss", "swiglu_alpha", "1.71", "layers.0.expert_act" },
    { "tiny-deepseek", "routed_scaling_factor", "2.51", "layers.1.router_weights" },
    { "tiny-deepseek", "topk_group", "3", "layers.1.router_experts" },
};

START_TEST(a_slightly_wrong_parameter_is_a_bug_at_its_op)
{
    const char *model = FORMAT("builtin:%s", mistakes[_i].model);
    save_builtin(model, "m", 1);
    edit_json("m/config.json", mistakes[_i].key, mistakes[_i].value);
    write_file("s.yaml", "model: m\nprompts: [{random: {length: 30}}]\ngenerate: {max_tokens: "
                         "2}\nengine: {dtype: fp32}\n" AGAIN);
    EXITS(detcheck(FORMAT("trace s.yaml --out a --set model=%s", model)), 0);
    EXITS(detcheck("trace s.yaml --out b"), 0);
    command c = detcheck(FORMAT("diff a b --model %s --out out", model));
    EXITS(c, 1);
    ck_assert_str_eq(string_at(item(c.result, "findings", 0), "class"), "bug");
    ck_assert_str_eq(string_at(item(c.result, "findings", 0), "tensor"), mistakes[_i].tap);
}
END_TEST

/* Makes the trace another engine's, whose settings are not known. */
static void disown(const char *path)
{
    const char *edit = FORMAT("LC_ALL=C sed -i 's/\"detcheck /\"stranger /' %s", path);
    ck_assert_int_eq(system(edit), 0); /* NOLINT */
}

/* Only a request that may come to have over 64 tokens takes the long table. */
START_TEST(traces_with_two_longrope_tables_do_not_differ_by_rounding)
{
    write_file("s.yaml", "model: builtin:tiny-phi\nprompts: [{random: {length: 20}}]\n" AGAIN);
    EXITS(detcheck("trace s.yaml --out short --set generate.max_tokens=3"), 0);
    EXITS(detcheck("trace s.yaml --out long --set generate.max_tokens=45"), 0);
    EXITS(detcheck("trace s.yaml --out wide --set generate.max_tokens=45 --set engine.dtype=fp32"),
          0);
    if (_i) {
        disown("short/0000.safetensors");
        disown("long/0000.safetensors");
    }
    command c = detcheck("diff short long --model builtin:tiny-phi --out out");
    const json_t *finding = item(c.result, "findings", 0);
    ck_assert_str_eq(string_at(finding, "class"), "unknown");
    ck_assert_str_eq(string_at(finding, "tensor"), "layers.0.q_rope");
    ck_assert(json_is_false(dc_json_at(finding, "only_rounding")));
    CONTAINS(c.out, "do not keep to one LongRoPE table");
    c = detcheck("diff wide long --model builtin:tiny-phi --out out");
    ck_assert_str_eq(string_at(item(c.result, "findings", 0), "class"), "reordering");
}
END_TEST

/* One rank breaks ties as it should. */
START_TEST(a_planted_fault_keeps_the_groups_of_experts)
{
    expect_identical(run_scenario("model: builtin:tiny-deepseek\n" TWO_PROMPTS
                                  "engine: {faults: [rank-ties]}\naudit: true\n" AGAIN,
                                  ""));
}
END_TEST

START_TEST(an_unknown_key_about_a_layers_output_is_noted)
{
    save_builtin("builtin:tiny-hybrid", "m", 1);
    edit_json("m/config.json", "output_gate_type", "\"sigmoid\"");
    edit_json("m/config.json", "output_attentions", "true");
    command c = run_scenario("model: m\nprompts: [{ids: [1]}]\n" AGAIN, "");
    CONTAINS(c.out, "does not use: output_gate_type\n");
}
END_TEST

START_TEST(without_a_prefill_the_scans_pin_varies_nothing)
{
    command c =
        run_scenario("model: builtin:tiny-hybrid\nprompts: [Hello]\ngenerate: {max_tokens: 2}\n"
                     "engine: {numerics: tuned, prefill_chunk: 1}\nvary: {pin: [[], [scan]]}\n",
                     "");
    EXITS(c, 2);
    CONTAINS(FORMAT("%s%s", c.out, c.err), "the varied setting had no effect");
}
END_TEST

void families_suite(TCase *tests)
{
    ADD_TABLE(random_schedules_change_no_bit, builtins);
    ADD_TABLE(one_to_eight_ranks_change_no_bit, builtins);
    ADD_TABLE(traces_in_two_dtypes_differ_by_rounding, builtins);
    ADD_TABLE(a_slightly_wrong_parameter_is_a_bug_at_its_op, mistakes);
    ADD_LOOP(traces_with_two_longrope_tables_do_not_differ_by_rounding, 2);
    ADD_TABLE(each_cause_is_named_and_fixed_by_its_pin, causes);
    ADD(without_a_prefill_the_scans_pin_varies_nothing);
    ADD(attention_on_tensor_cores_refuses_latents);
    ADD(latents_in_fp8_are_judged_as_the_cache_holds_them);
    ADD(a_planted_fault_keeps_the_groups_of_experts);
    ADD(an_unknown_key_about_a_layers_output_is_noted);
    ADD_SAMPLE(rounding_is_never_called_a_bug, 3 * DC_COUNT(builtins), 4);
}
