/* A divergence gets one place and one class, whether it is seen in a run or in traces. */
#include "engine/debug/faults/names.h"
#include "harness/recording/trace.h"
#include "tests/verdicts.h"

#define BLOCKS(mark)                                                                        \
    "blocks.0.mlp blocks.1.mlp blocks.2.mlp" mark " blocks.3.mlp" mark " blocks.9.mlp" mark \
    " blocks.4.mlp" mark " blocks.5.mlp" mark " blocks.6.mlp" mark " blocks.7.mlp" mark     \
    " blocks.8.mlp" mark " blocks.10.mlp" mark " blocks.11.mlp" mark

/* The names of the blocks from `first` on, as the metadata lists them. */
static const char *order_from(int first)
{
    const char *order = "";
    for (int i = 0; i < 12; i++)
        order = FORMAT("%s%s\"blocks.%d.mlp\"", order, i ? ", " : "", (first + i) % 12);
    return FORMAT("[%s]", order);
}

static const struct {
    const char *drift;
    int first_in_order; /* -1 for traces without an order */
    const char *tensor;
} orders[] = { { "1e-6", -1, "blocks.2.mlp" },
               { "1", -1, "blocks.2.mlp" },
               { "1", 0, "blocks.2.mlp" },
               { "1e-6", 7, "blocks.7.mlp" },
               { "1", 11, "blocks.11.mlp" } };

START_TEST(foreign_taps_go_in_their_stated_order_or_else_by_number)
{
    bool is_stated = orders[_i].first_in_order >= 0;
    const char *order = is_stated ? order_from(orders[_i].first_in_order) : "";
    write_taps("a.safetensors", "0", order, BLOCKS(""));
    write_taps("b.safetensors", orders[_i].drift, order, BLOCKS("+"));
    command c = diff("a.safetensors b.safetensors");
    EXITS(c, 1);
    const json_t *f = first_finding(c);
    ck_assert_str_eq(string_at(f, "tensor"), orders[_i].tensor);
    ck_assert_int_eq(has_field(f, "order_assumed") && bool_at(f, "order_assumed"), !is_stated);
}
END_TEST

/* A layer of Gemma's, in order of execution. */
static const char *const sandwich[] = { "attn_norm",      "attn",          "attn_out",
                                        "attn_post_norm", "attn_residual", "mlp_norm",
                                        "mlp_out",        "mlp_post_norm", "out" };

/* The taps of two such layers. From the first layer's `first_wrong` on, if any, they drift. */
static const char *sandwich_taps(const char *first_wrong)
{
    const char *names = "embed", *mark = "";
    for (int i = 0; i < 2 * DC_COUNT(sandwich); i++) {
        const char *tap = sandwich[i % DC_COUNT(sandwich)];
        if (dc_streq(tap, first_wrong)) mark = "+";
        names = FORMAT("%s layers.%d.%s%s", names, i / DC_COUNT(sandwich), tap, mark);
    }
    return names;
}

static const struct {
    const char *tap, *drift;
} post_norms[] = { { "attn_post_norm", "1" },
                   { "attn_post_norm", "1e-6" },
                   { "mlp_post_norm", "1" },
                   { "attn_residual", "1" } };

START_TEST(a_post_norm_comes_before_its_residual_add)
{
    write_taps("a.safetensors", "0", "", sandwich_taps(""));
    write_taps("b.safetensors", post_norms[_i].drift, "", sandwich_taps(post_norms[_i].tap));
    command c = diff("a.safetensors b.safetensors");
    EXITS(c, 1);
    ck_assert_str_eq(string_at(first_finding(c), "tensor"),
                     FORMAT("layers.0.%s", post_norms[_i].tap));
}
END_TEST

static const char *const noises[] = { "engine.numerics=tuned", "engine.dtype=fp16" };

/* The same traces with their model show that the word would be there. */
START_TEST(without_a_model_a_difference_is_not_called_rounding)
{
    trace("a", "--set generate.max_tokens=2");
    trace("b", FORMAT("--set generate.max_tokens=2 --set %s", noises[_i]));
    command judged = diff("a b --model builtin:tiny-llama");
    ck_assert_str_eq(string_at(first_finding(judged), "class"), "reordering");
    CONTAINS(headline(judged), "rounding");

    command c = diff("a b");
    EXITS(c, 1);
    const json_t *f = first_finding(c);
    ck_assert_str_eq(string_at(f, "class"), "unknown");
    CONTAINS(string_at(f, "missing"), "--model");
    const char *said = FORMAT("%s\n%s", headline(c), string_at(f, "missing"));
    ck_assert_msg(!strstr(said, "by rounding") && !strstr(said, "like rounding"), "%s", said);
}
END_TEST

/* All its rows, or all but the first. */
static void remove_rows(const char *path, const char *name, bool keeps_one)
{
    dc_safetensors file;
    OK(dc_safetensors_open(&file, path, &err));
    DC_LIST(dc_stored_tensor) others = { 0 };
    for (int i = 0; i < file.tensors.n; i++) {
        dc_stored_tensor t = file.tensors.at[i];
        if (dc_streq(t.name, name)) {
            t.size = keeps_one * t.size / t.shape[0];
            t.shape[0] = keeps_one;
        }
        DC_PUSH(others, t);
    }
    int first = 0;
    DC_PUSH(others, (dc_stored_tensor){ FORMAT("%s.positions", name),
                                        "I32",
                                        1,
                                        { keeps_one },
                                        &first,
                                        keeps_one * sizeof first });
    dc_text bytes = { 0 };
    dc_safetensors_encode(&bytes, others.at, others.n, file.metadata);
    OK(dc_file_write(path, kept(bytes.bytes), bytes.size, &err));
    free(others.at);
    dc_safetensors_close(&file);
}

/* The first difference, in layer 0, can be judged all the same. */
START_TEST(a_tensor_that_differs_and_cannot_be_judged_is_not_rounding)
{
    trace("a", "--set generate.max_tokens=2");
    trace("b", "--set generate.max_tokens=2 --set engine.numerics=tuned");
    remove_rows("b/0000.safetensors", "layers.2.act", _i);
    command c = diff("a b --model builtin:tiny-llama");
    ck_assert_str_eq(string_at(first_finding(c), "class"), "unknown");
    CONTAINS(string_at(first_finding(c), "missing"), "layers.2.mlp_out");
}
END_TEST

static const struct {
    const char *engine, *tensor;
    bool is_bug;
} traced_engines[] = {
    { "{numerics: tuned}", "layers.0.q" },
    { "{dtype: fp16}", "embed" },
    { "{faults: [{batch-rope: 4}]}", "layers.0.q_rope", true },
    { "{numerics: tuned, faults: [{batch-rope: 4}]}", "layers.0.q_rope", true },
};

START_TEST(a_command_that_writes_traces_is_audited_against_its_model)
{
    command c = run_scenario(
        FORMAT("command: {run: [%s, '%s', '${engine}'], model: 'builtin:tiny-llama'}\n"
               "prompts: [What is deep learning?]\ngenerate: {max_tokens: 2}\n"
               "vary: {vars.engine: ['{tp: 1}', '%s']}\n",
               mock("traced_engine.py"), in_build("detcheck"), traced_engines[_i].engine),
        "");
    EXITS(c, 1);
    const json_t *f = first_finding(c);
    bool is_bug = traced_engines[_i].is_bug;
    ck_assert_msg(count_findings(c, "bug") == is_bug, "%.3000s", c.out);
    ck_assert_str_eq(string_at(f, "tensor"), traced_engines[_i].tensor);
    ck_assert_str_eq(string_or_null_at(f, "side"), is_bug ? "run" : "null");
    ck_assert_int_gt(int_at(c.result, "audit.elements.matmul.judged"), 0);
}
END_TEST

/* A row for each planted fault. */
typedef struct {
    const char *fault, *model;
    const char *axis, *sound, *struck; /* the values under which the fault hides and shows */
    const char *tap;
    const char *traced_tap; /* if the trace lacks the tensor at fault: the first that reads it */
    const char *class;      /* NULL for "bug" */
    bool is_tuned_only;
    bool may_be_unknown;  /* in traces, which do not hold all that would show the op to be wrong */
    const char *scenario; /* NULL for the one in tests/snapshots/faults */
    const char *why_untraceable;
} planted;

static const planted faults[] = {
    { "gate-overread", "tiny-moe", "batch", "1", "4", "router_weights" },
    { "long-prefill", "tiny-neox", "length", "40", "100", "kv_cache" },
    { "tuning-rank0", "tiny-moe", "tuning", "{clock: 1, export: '\"$PWD\"'/t.json}",
      "{import: '\"$PWD\"'/t.json}", "layers.", .class = "reordering", .is_tuned_only = true },
    { "stale-page", "tiny-llama", "history", "zeros", "nan", "attn" },
    { "slot-overflow", "tiny-neox", "history", "zeros",
      "{memory: zeros, after: [{random: {length: 140, count: 4}}]}", "kv_cache" },
    { "padding-write", "tiny-llama", "batch", "1", "2", "kv_cache" },
    { "mixed-step-offset", "tiny-llama", "traffic", "none", "{concurrency: 3, arrivals: staggered}",
      "attn" },
    { "lse-layout", "tiny-llama", "batch", "1", "4", "attn", .is_tuned_only = true },
    { "prefix-key", "tiny-llama", "prefix_cache", "false", "true", "kv_cache",
      .may_be_unknown = true },
    { "batch-rope", "tiny-llama", "traffic", "none",
      "{prompts: [{random: {length: 100}}], concurrency: 4}", "q_rope" },
    /* A trace has rank 0's copy of the routing, which is right. */
    { "rank-ties", "tiny-moe", "tp", "1", "4", "router_experts", .traced_tap = "expert_gate" },
    { "penalty-order", "tiny-llama", "traffic", "none",
      "{prompts: [{text: Hello, generate: {temperature: 1, presence_penalty: 2}}]}", "scores" },
    { "rng-reset", "tiny-llama", "kv_blocks", "auto", "6", "token" },
    { "rare-flip", .why_untraceable = "no second run has the same flip" },
    { "argmax-tp", "tiny-llama", "tp", "1", "4", "token",
      .scenario = "prompts: [What is deep learning?]" },
    /* Every greedy run has it, and the least temperature takes the host's sampler instead. */
    { "argmax-tail", "tiny-qwen", "generate.temperature", "0.0001", "0", "token",
      .scenario = "prompts: [What is deep learning?]\nengine: {dtype: fp32}" },
    { "idle-row-token", "tiny-llama", "batch", "1", "2", "next_token",
      .scenario = "prompts: [What is deep learning?, {random: {length: 100}}]\nengine: "
                  "{prefill_chunk: 32}" },
    { "knorm-shard", "tiny-qwen", "tp", "1", "6", "k_norm",
      .scenario = "prompts: [What is deep learning?]" },
    { "ring-evict", "tiny-qwen", "prefill_chunk", "16", "74", "attn",
      .scenario = "prompts: [{random: {length: 148}}]" },
    { "stale-input-token", "tiny-llama", "batch", "1", "2", "embed",
      .scenario = "prompts: [{random: {length: 100}}, What is deep learning?]\nengine: "
                  "{prefill_chunk: 32}" },
    { "logprob-offset", "tiny-llama", "batch", "1", "4", "logprob",
      .scenario = "prompts: [What is deep learning?, Hello there]" },
    { "neighbour-stop", "tiny-llama", "batch", "1", "2", "finish",
      .scenario = "prompts: [{text: Hello, generate: {max_tokens: 3}}, What is deep learning?]" },
    { "long-neighbour", "tiny-phi", "batch", "1", "2", "q_rope",
      .scenario = "prompts: [What is deep learning?, {random: {length: 70}}]" },
    { "stale-state", "tiny-hybrid", "history", "cold", "{after: [Hello there]}", "delta",
      .scenario = "prompts: [What is deep learning?]" },
    { "draft-in-state", "tiny-hybrid", "speculate", "0", "3", "delta",
      .scenario = "prompts: [What is deep learning?]" },
    { "state-grid", "tiny-hybrid", "prefix_cache", "false", "true", "delta",
      .scenario = "prompts: [{random: {length: 90, count: 2, shared_prefix: 82}}]" },
    { "kept-draft", "tiny-llama", "speculate", "0", "3", "kv_cache",
      .scenario = "prompts: [What is deep learning?]" },
};

START_TEST(every_planted_fault_has_a_row)
{
    for (const char *const *name = dc_fault_names; *name; name++) {
        bool has_row = false;
        for (int row = 0; row < DC_COUNT(faults); row++)
            has_row |= dc_streq(*name, faults[row].fault);
        ck_assert_msg(has_row, "%s has no row in faults[]", *name);
    }
}
END_TEST

/* The arguments of `run` or `trace` for the row `i / 2`. An odd `i` has tuned numerics. */
static const char *scenario_of(int i, const char *first, const char *second)
{
    const planted *p = &faults[i / 2];
    const char *file =
        FORMAT("'%s'", in_project(FORMAT("tests/snapshots/faults/%s.yaml", p->fault)));
    if (p->scenario) {
        write_file("s.yaml", FORMAT("model: builtin:%s\ngenerate: {max_tokens: 8}\n%s\n"
                                    "diagnose: {fix: false, threshold: false, shrink: false}\n",
                                    p->model, p->scenario));
        file = FORMAT("s.yaml --set engine.matmul=own --set engine.faults=%s", p->fault);
    }
    return FORMAT("%s --set engine.numerics=%s --set 'vary={%s: [%s, %s]}'", file,
                  i % 2 ? "tuned" : "invariant", p->axis, first, second);
}

static command diff_both_values(int i, const char *arguments)
{
    const planted *p = &faults[i / 2];
    EXITS(detcheck(FORMAT("trace %s --out a %s", scenario_of(i, p->sound, p->struck), arguments)),
          0);
    EXITS(detcheck(FORMAT("trace %s --out b %s", scenario_of(i, p->struck, p->sound), arguments)),
          0);
    return diff(FORMAT("a b --model builtin:%s", p->model));
}

static const char *place_of(const json_t *finding, const char *other_tap)
{
    const char *tensor = other_tap ? FORMAT("layers.%lld.%s", int_at(finding, "layer"), other_tap)
                                   : string_at(finding, "tensor");
    return FORMAT("%s at position %lld of prompt %lld", tensor, int_at(finding, "position"),
                  int_at(finding, "prompt"));
}

START_TEST(a_run_and_its_traces_agree_on_a_fault)
{
    const planted *p = &faults[_i / 2];
    const char *class = p->class ? p->class : "bug";
    command live = detcheck(FORMAT("run %s --out out", scenario_of(_i, p->sound, p->struck)));
    EXITS(live, 1);
    ck_assert_str_eq(string_at(first_finding(live), "class"), class);
    CONTAINS(string_at(first_finding(live), "tensor"), p->tap);

    command traced = diff_both_values(_i, "");
    EXITS(traced, 1);
    const char *want = place_of(first_finding(live), p->traced_tap),
               *got = place_of(first_finding(traced), NULL),
               *traced_class = string_at(first_finding(traced), "class");
    ck_assert_msg(dc_streq(got, want), "%s: the traces say %s, and the run %s", p->fault, got,
                  want);
    ck_assert_msg(dc_streq(traced_class, class) ||
                      (p->may_be_unknown && dc_streq(traced_class, "unknown")),
                  "%s: the traces say %s, and the run %s", p->fault, traced_class, class);
}
END_TEST

/* Among them are rows that come from the prefix cache, and rows computed twice after a preemption.
 */
START_TEST(without_its_fault_a_scenarios_traces_show_no_bug)
{
    const planted *p = &faults[_i];
    const char *sound = "--set engine.faults=null";
    if (dc_streq(p->axis, "tuning")) /* only a run exports the file */
        detcheck(
            FORMAT("run %s --out out %s", scenario_of(2 * _i + 1, p->sound, p->struck), sound));
    command c = diff_both_values(2 * _i + 1, sound);
    ck_assert_msg(c.status < 2 && count_findings(c, "bug") == 0, "%s:\n%.3000s%s", p->fault, c.out,
                  c.err);
}
END_TEST

void trace_verdicts_suite(TCase *tests)
{
    ADD_TABLE(foreign_taps_go_in_their_stated_order_or_else_by_number, orders);
    ADD_TABLE(a_post_norm_comes_before_its_residual_add, post_norms);
    ADD_TABLE(without_a_model_a_difference_is_not_called_rounding, noises);
    ADD_TABLE(a_command_that_writes_traces_is_audited_against_its_model, traced_engines);
    ADD_LOOP(a_tensor_that_differs_and_cannot_be_judged_is_not_rounding, 2);
    ADD(every_planted_fault_has_a_row);
    for (int i = 0; i < DC_COUNT(faults); i++) {
        if (faults[i].why_untraceable) continue;
        add_sample(tests, a_run_and_its_traces_agree_on_a_fault, 2 * i + faults[i].is_tuned_only,
                   2 * i + 2, 2);
        add_tests(tests, without_its_fault_a_scenarios_traces_show_no_bug, i, i + 1);
    }
}
