/* `detcheck trace`, `detcheck diff` and `reference:`, on traces of our own engine. */
#include "harness/recording/trace.h"
#include "tests/sandbox.h"

#include <math.h>

#define TWO "prompts: [What is deep learning?, Hi]\ngenerate: {max_tokens: 5}\n"

static void trace(const char *folder, const char *model, const char *arguments)
{
    write_file("t.yaml", FORMAT("model: builtin:%s\n" TWO, model));
    EXITS(detcheck(FORMAT("trace t.yaml --out %s %s", folder, arguments)), 0);
}

static command diff(const char *arguments)
{
    return detcheck(FORMAT("diff %s --out out", arguments));
}

START_TEST(equal_traces_are_identical_and_carry_the_runs_hashes)
{
    trace("a", "tiny-moe", "");
    trace("b", "tiny-moe", "--set engine.tp=3 --set engine.batch=2");
    command c = diff("a b --model builtin:tiny-moe");
    EXITS(c, 0);
    CONTAINS(c.out, "the tensors agree bit for bit, in 2 comparisons");
    const json_t *traced = item(item(c.result, "runs", 0), "requests", 1);
    const json_t *run =
        item(item(run_scenario("model: builtin:tiny-moe\n" TWO "vary: {repeats: 2}\n", "").result,
                  "runs", 0),
             "requests", 1);
    ck_assert_str_eq(string_at(traced, "logits_sha256"), string_at(run, "logits_sha256"));
    ck_assert_str_eq(string_at(traced, "tokens_sha256"), string_at(run, "tokens_sha256"));
}
END_TEST

static const char *const builtins[] = { "tiny-llama", "tiny-moe", "tiny-neox" };

START_TEST(another_dtype_is_rounding)
{
    trace("a", builtins[_i], "--set engine.dtype=fp32");
    trace("b", builtins[_i], "--set 'engine={dtype: bf16, numerics: tuned, tp: 4}'");
    command c = diff(FORMAT("a b --model builtin:%s", builtins[_i]));
    EXITS(c, 1);
    ck_assert_str_eq(string_at(item(c.result, "findings", 0), "class"), "reordering");
    ck_assert_str_eq(string_at(item(c.result, "findings", 0), "tensor"), "embed");
    c = diff("a b --allow-rounding");
    EXITS(c, 0);
    ck_assert_str_eq(string_at(c.result, "verdict"), "diverged");
}
END_TEST

START_TEST(a_bug_behind_rounding_is_a_jump_and_with_the_model_a_bug)
{
    trace("a", "tiny-llama", "--set engine.dtype=fp32");
    trace("b", "tiny-llama", "--set 'engine={dtype: fp16, faults: [{batch-rope: 23}]}'");
    for (int has_model = 0; has_model < 2; has_model++) {
        command c =
            diff(FORMAT("a b --allow-rounding %s", has_model ? "--model builtin:tiny-llama" : ""));
        EXITS(c, 1);
        const json_t *f = item(c.result, "findings", 0);
        ck_assert_str_eq(string_at(f, "class"), has_model ? "bug" : "unknown");
        ck_assert_str_eq(string_or_null_at(f, "side"), has_model ? "run" : "null");
        ck_assert_str_eq(string_at(f, "tensor"), "layers.0.q_rope");
        ck_assert_int_eq(int_at(f, "position"), 23);
        ck_assert_str_eq(string_at(f, "first_difference.tensor"), "embed");
    }
}
END_TEST

enum { ROWS = 6, WIDTH = 32 };

static void save(const char *path, float (*element)(int row, int column), const char *metadata)
{
    int tokens[ROWS] = { 1, 2, 3, 4, 5, 6 };
    float values[ROWS * WIDTH];
    for (int i = 0; i < ROWS * WIDTH; i++)
        values[i] = element(i / WIDTH, i % WIDTH);
    dc_stored_tensor tensors[] = {
        { "tokens", "I32", 1, { ROWS }, tokens, sizeof tokens },
        { "layers.0.attn", "F32", 2, { ROWS, WIDTH }, values, sizeof values }
    };
    dc_text file = { 0 };
    dc_safetensors_encode(&file, tensors, 2, kept_json(json_loads(metadata, 0, NULL)));
    OK(dc_file_write(path, kept(file.bytes), file.size, &err));
}

static float plain(int row, int column)
{
    return sinf((float)((row * 11 + column) * (row * 7 + column * 31 + 3)));
}

static float scaled(int row, int column)
{
    return plain(row, column) * 0.125f;
}

static float permuted(int row, int column)
{
    return plain(row, column ^ 16);
}

static float shifted(int row, int column)
{
    return plain(row + 1, column);
}

static float offset(int row, int column)
{
    return plain(row, column) + plain(99, column);
}

static const struct {
    float (*element)(int, int);
    const char *hint;
} distortions[] = { { scaled, "the first times 0.125" },
                    { permuted, "another order of columns" },
                    { shifted, "shifted by 1" },
                    { offset, "missing bias" } };

#define V1 "{\"detcheck_trace\": \"1\"}"

START_TEST(the_usual_causes_get_a_hint)
{
    save("a.safetensors", plain, V1);
    save("b.safetensors", distortions[_i].element, V1);
    command c = diff("a.safetensors b.safetensors");
    EXITS(c, 1);
    CONTAINS(c.out, distortions[_i].hint);
    ck_assert_int_eq(count(item(c.result, "findings", 0), "hints"), 1);
}
END_TEST

static const struct {
    const char *metadata, *arguments, *message;
} refusals[] = {
    { "{}", "b.safetensors", "this is not a trace" },
    { "{\"detcheck_trace\": \"2\"}", "b.safetensors", "newer format" },
    { "{\"detcheck_trace\": \"1\", \"dtype\": \"int4\"}", "b.safetensors",
      "must be fp32, fp16 or bf16" },
    { V1, "b.safetensors --model builtin:tiny-llama",
      "is not a trace of this model: its layers.0.attn is 32 wide" },
    { V1, "missing", "missing: cannot read" },
    { V1, "traced", "has the prompt of a.safetensors" },
    { V1, "x.json", "only with another result" },
};

START_TEST(what_cannot_be_compared_is_an_error)
{
    save("a.safetensors", plain, V1);
    save("b.safetensors", plain, refusals[_i].metadata);
    trace("traced", "tiny-llama", "");
    command c = diff(FORMAT("a.safetensors %s", refusals[_i].arguments));
    EXITS(c, 2);
    CONTAINS(c.err, refusals[_i].message);
}
END_TEST

static float not_a_number(int row, int column)
{
    return row == 4 ? NAN : plain(row, column);
}

START_TEST(a_nan_or_another_choice_is_not_rounding)
{
    save("a.safetensors", not_a_number, V1);
    command c = diff("a.safetensors a.safetensors --allow-rounding");
    EXITS(c, 1);
    ck_assert_int_eq(int_at(item(c.result, "findings", 0), "position"), 4);
    trace("greedy", "tiny-llama", "");
    trace("sampled", "tiny-llama", "--set generate.temperature=3");
    EXITS(diff("greedy sampled --allow-rounding"), 1);
    trace("shorter", "tiny-llama", "--set generate.max_tokens=2");
    CONTAINS(diff("greedy shorter").out, "goes on past the end of its partner");
    write_file("greedy/0001.safetensors", "my notes");
    EXITS(detcheck("trace t.yaml --out greedy"), 2);
    ck_assert_str_eq(read_file("greedy/0001.safetensors"), "my notes");
}
END_TEST

/* The other side keeps its tokens and its first tap. */
START_TEST(a_bug_is_found_at_a_tap_that_only_one_side_has)
{
    trace("a", "tiny-llama", "--set 'engine.faults=[{batch-rope: 4}]'");
    dc_trace t;
    OK(dc_trace_open(&t, "a/0000.safetensors", &err));
    dc_stored_tensor tensors[] = { { "tokens",
                                     "I32",
                                     1,
                                     { t.track.tokens.n },
                                     t.track.tokens.at,
                                     t.track.tokens.n * sizeof(int) },
                                   *t.taps[0].rows };
    dc_text file = { 0 };
    dc_safetensors_encode(&file, tensors, 2, t.file.metadata);
    dc_trace_close(&t);
    OK(dc_file_write("b.safetensors", kept(file.bytes), file.size, &err));
    command c = diff("a/0000.safetensors b.safetensors --model builtin:tiny-llama");
    EXITS(c, 1);
    ck_assert_str_eq(string_at(item(c.result, "findings", 0), "tensor"), "layers.0.q_rope");
}
END_TEST

START_TEST(a_reference_with_gaps_is_no_pass)
{
    write_file("r.jsonl", "{\"output_ids\": [1, 2, 3], \"logprobs\": [null, -9999, -1]}\n");
    command c =
        run_scenario(TINY "prompts: [Hi]\nreference: r.jsonl\ncompare: {tolerance: 999}\n", "");
    EXITS(c, 2);
    CONTAINS(c.err, "lacks some logprobs");
}
END_TEST

START_TEST(two_results_are_compared_run_by_run)
{
    write_file("s.yaml", SHORT "vary: {batch: [1, 2]}\n");
    EXITS(detcheck("run s.yaml --out monday"), 0);
    EXITS(detcheck("run s.yaml --out tuesday --set engine.tp=2"), 0);
    EXITS(detcheck("run s.yaml --out friday --set engine.dtype=fp16"), 0);
    EXITS(diff("monday tuesday/result.json"), 0);
    command c = diff("monday friday");
    EXITS(c, 1);
    ck_assert_int_eq(count(c.result, "findings"), 2);
    CONTAINS(c.out, "dtype was bf16 and is now fp16");
    EXITS(detcheck("run s.yaml --out broken --set 'vary.prefill_chunk=[whole, 99]'"), 2);
    EXITS(diff("monday broken"), 2);
}
END_TEST

START_TEST(a_scenario_is_held_to_reference_traces_on_their_own_tokens)
{
    trace("theirs", "tiny-llama", "--set generate.temperature=2");
    command c = run_scenario(TINY TWO "reference: theirs\n", "--set generate.temperature=2");
    EXITS(c, 0);
    ck_assert_int_eq(int_at(c.result, "comparisons"), 2);
    c = run_scenario(TINY TWO "reference: theirs\nengine: {dtype: fp32}\n",
                     "--set generate.temperature=2");
    EXITS(c, 1);
    ck_assert_str_eq(string_at(item(c.result, "findings", 0), "class"), "reordering");
    ck_assert_int_eq(count(item(c.result, "findings", 0), "growth.positions"), 22 + 4);
    static const char lenient[] =
        TINY TWO "reference: {path: theirs, allow_rounding: true}\nengine: {dtype: fp32}\n";
    EXITS(run_scenario(lenient, "--set generate.temperature=2"), 0);
    c = run_scenario(lenient, "");
    EXITS(c, 1);
    ck_assert_str_eq(string_at(item(c.result, "findings", 0), "class"), "sampling");
    EXITS(run_scenario(lenient,
                       "--set generate.temperature=2 --set 'engine.faults=[{batch-rope: 4}]'"),
          1);
    EXITS(run_scenario(lenient, "--set prompts=Other"), 2);
}
END_TEST

/* As a sampler would report them, from the scores and not from the logits. */
static void save_rollout(const char *tap)
{
    dc_trace t;
    OK(dc_trace_open(&t, "theirs/0000.safetensors", &err));
    json_t *answer = kept_json(dc_trace_answer(&t));
    const float *row;
    for (int i = 0;
         (row = dc_track_row(&t.track, (dc_site){ dc_graph_find(&t.graph, tap), 21 + i }).values);
         i++)
        json_array_set_new(
            field_at(answer, "logprobs"), i,
            json_real(
                dc_logprob(row, 256, (int)json_integer_value(item(answer, "output_ids", i)), 1)));
    write_file("r.jsonl", kept(json_dumps(answer, 0)));
    dc_trace_close(&t);
}

START_TEST(a_temperature_that_explains_a_reference_is_named)
{
    static const char scenario[] =
        TINY "prompts: [What is deep learning?]\nreference: r.jsonl\ncompare: {tolerance: 1e-4}\n";
    trace("theirs", "tiny-llama", "--set generate.temperature=1.7");
    save_rollout("logits");
    EXITS(run_scenario(scenario, ""), 0);
    save_rollout("scores");
    command c = run_scenario(scenario, "");
    EXITS(c, 1);
    CONTAINS(c.out, "the reference's logprobs are these at a temperature of 1.7\n");
    save_rollout("logits");
    c = run_scenario(scenario, "--set engine.dtype=fp32");
    EXITS(c, 1);
    ck_assert_str_eq(string_at(item(c.result, "findings", 0), "axis"), "reference");
    ck_assert(!dc_json_at(item(c.result, "findings", 0), "temperature"));
}
END_TEST

void trace_suite(TCase *tests)
{
    ADD(equal_traces_are_identical_and_carry_the_runs_hashes);
    ADD_TABLE(another_dtype_is_rounding, builtins);
    ADD(a_bug_behind_rounding_is_a_jump_and_with_the_model_a_bug);
    ADD_TABLE(the_usual_causes_get_a_hint, distortions);
    ADD_TABLE(what_cannot_be_compared_is_an_error, refusals);
    ADD(a_nan_or_another_choice_is_not_rounding);
    ADD(a_bug_is_found_at_a_tap_that_only_one_side_has);
    ADD(a_reference_with_gaps_is_no_pass);
    ADD(two_results_are_compared_run_by_run);
    ADD(a_scenario_is_held_to_reference_traces_on_their_own_tokens);
    ADD(a_temperature_that_explains_a_reference_is_named);
}
