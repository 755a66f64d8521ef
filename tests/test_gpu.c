/* The CUDA back end. Most tests run twice: on the simulator, and on the machine's GPUs if it has
 * any. CK_RUN_SUITE=hardware picks the second. */
#include "kernels/check/check.h"
#include "kernels/cuda/cuda.h"
#include "tests/live.h"
#include "tests/platform.h"

#include <dlfcn.h>

#define ON_GPU SHORT "engine: {backend: cuda}\n"
#define TUNED_ON_GPU                                                                              \
    TINY "prompts: [What is deep learning?]\ngenerate: {max_tokens: 3}\nengine: {backend: cuda, " \
         "numerics: tuned}\n"

#define THREE_PROMPTS                                                                         \
    TINY "prompts: [{random: {length: 5, count: 3}}]\ngenerate: {max_tokens: 3, ignore_eos: " \
         "true}\n"

/* The simulator shuffles blocks, warps and atomics anew for each dtype and each seed. */
START_TEST(kernels_match_the_reference_and_fp64)
{
    const dc_case *c = &dc_cases[_i];
    for (int seed = 1; seed <= (is_thorough() ? 3 : 1); seed++) {
        dc_device *gpu;
        setenv("GPUSIM_SEED", FORMAT("%d", seed), 1);
        OK(dc_cuda_open(&gpu, 0, &err));
        if (c->flags & DC_CASE_VENDOR) OK(gpu->backend->open_vendor(gpu, &err));
        for (dc_dtype dtype = DC_FP32; dtype <= DC_BF16; dtype++)
            if (dc_case_applies(c, gpu, dtype)) OK(dc_check_case(gpu, c, dtype, &err));
        dc_device_close(gpu);
    }
}
END_TEST

START_TEST(the_gpu_matches_the_golden_made_on_a_cpu)
{
    static const char *const names[] = { "invariance", "invariance-moe", "invariance-neox" };
    const char *vary = _i < 3 ? "{batch: [1, 5], tp: [1, 2, 4]}" : "{batch: [1, 2], tp: [1, 3]}";
    command c = detcheck(FORMAT(
        "run '%s' --out out --set engine.backend=cuda --set each.dtype=%s --set 'vary=%s'",
        in_project(FORMAT("scenarios/%s.yaml", names[_i / 3])), dc_dtype_names[_i % 3], vary));
    EXITS(c, 0);
    ck_assert_str_eq(string_at(c.result, "golden.status"), "match");
    const json_t *golden = read_json(in_project(FORMAT("golden/%s.json", names[_i / 3])));
    ck_assert_str_eq(string_at(item(golden, "baselines", _i % 3), "environment.backend"), "cpu");
    for (int run = 0; run < count(c.result, "runs"); run++)
        ck_assert_str_eq(string_at(item(c.result, "runs", run), "observed.backend"), "cuda");
}
END_TEST

/* The family is read from the GPU. The simulator is an Ampere unless it is told otherwise. The last
 * two have attention on them too. */
START_TEST(its_tensor_cores_match_the_golden_made_on_a_cpu)
{
    dc_device *gpu;
    setenv("GPUSIM_CAPABILITY", _i % 2 ? "90" : "89", 1);
    OK(dc_cuda_open(&gpu, 0, &err));
    const char *family = dc_tensor_cores_names[dc_device_family(gpu)];
    bool is_known = gpu->families;
    dc_device_close(gpu);
    if (!is_known) {
        CONTAINS(run_scenario(ON_GPU "vary: {tensor_cores: [none, hopper]}\n", "").err,
                 "of no family");
        return;
    }
    command c = detcheck(FORMAT(
        "run '%s' --out out --set engine.backend=cuda --set each.tensor_cores=%s "
        "--set each.dtype=%s --set vary=null --set engine.batch=2 --set engine.tp=%d",
        in_project(_i < 2 ? "scenarios/tensor-cores.yaml" : "scenarios/tensor-core-attention.yaml"),
        family, _i % 2 ? "bf16" : "fp16", 1 + _i % 2));
    EXITS(c, 0);
    ck_assert_str_eq(string_at(c.result, "golden.status"), "match");
    ck_assert_str_eq(string_at(item(c.result, "runs", 0), "observed.backend"), "cuda");
    ck_assert_str_eq(string_at(item(c.result, "runs", 0), "observed.tensor_cores"), family);
}
END_TEST

/* Short prompts fill one tile of attention together, in a pool that is full of NaNs. */
START_TEST(sequences_that_share_a_tile_do_not_mix)
{
    dc_device *gpu;
    OK(dc_cuda_open(&gpu, 0, &err));
    dc_tensor_cores family = _i ? dc_device_family(gpu) : DC_NO_TENSOR_CORES;
    dc_device_close(gpu);
    command c = run_scenario(
        THREE_PROMPTS "engine: {batch: 3}\nvary: {backend: [cpu, cuda]}\neach: {history: [nan]}\n",
        FORMAT("--set engine.tensor_cores=%s --set engine.tensor_core_attention=%s",
               dc_tensor_cores_names[family], family ? "true" : "false"));
    EXITS(c, 0);
    ck_assert_int_eq(int_at(item(c.result, "runs", 1), "observed.max_rows"), 15);
    ck_assert_int_eq(count(c.result, "notes"), 0); /* not even a tensor that healed */
}
END_TEST

START_TEST(the_kernels_match_the_reference_on_a_hopper_too)
{
    dc_device *gpu;
    setenv("GPUSIM_CAPABILITY", "90", 1);
    OK(dc_cuda_open(&gpu, 0, &err));
    ck_assert_int_eq(dc_device_family(gpu), DC_HOPPER);
    for (const dc_case *c = dc_cases; c < dc_cases + dc_n_cases; c++)
        if (c->flags & DC_CASE_MMA) OK(dc_check_case(gpu, c, _i, &err));
    dc_device_close(gpu);
}
END_TEST

START_TEST(serving_and_tuning_work_on_the_gpu)
{
    command c = run_scenario("model: builtin:tiny-moe\nprompts: [{random: {length: 20, count: 2, "
                             "shared_prefix: 17}}]\ngenerate: {max_tokens: 2, top_k: 9}\n"
                             "engine: {backend: cuda}\nvary: {prefix_cache: [false, true], "
                             "history: [cold, nan], decode_vs_prefill: true}\n",
                             "");
    EXITS(c, 0);
    c = run_scenario(TUNED_ON_GPU
                     "vary: {tuning: [{clock: 1, export: t.json}, {import: t.json}]}\n",
                     "--set engine.autotune=true --set engine.matmul=own");
    EXITS(c, 0);
}
END_TEST

START_TEST(the_back_ends_agree_given_the_same_plans)
{
    command c = run_scenario(
        SHORT "engine: {matmul: own, batch: 3, tp: 3, collectives: local, prefill_chunk: 7}\n"
              "each: {numerics: [invariant, tuned]}\nvary: {backend: [cpu, cuda]}\n",
        FORMAT("--set engine.dtype=%s --set model=builtin:tiny-%s", dc_dtype_names[_i],
               _i == DC_BF16 ? "moe" : "llama"));
    EXITS(c, 0);
    ck_assert_str_ne(logits_of(c, 0), logits_of(c, 2));
    ck_assert_int_eq(count(c.result, "notes"), 0); /* not even a tensor that healed */
}
END_TEST

static const struct {
    const char *model, *setting, *evidence;
} families[] = {
    { "phi", "cuda_graphs=true", "graphs.padded_rows" },
    { "gemma", "cuda_graphs=true", "graphs.padded_rows" },
    { "oss", "cuda_graphs=true", "graphs.padded_rows" },
    { "deepseek", "cuda_graphs=true", "graphs.padded_rows" },
    { "oss", "expert_parallel=true", "steps" },
    { "hybrid", "cuda_graphs=true", "graphs.padded_rows" },
    { "hybrid", "speculate=2 --set prompts=[abcdefghijklmnopqrstuvwxyz]", "drafts.tokens" },
};

/* The second prompt is a long one for tiny-phi. */
START_TEST(the_back_ends_agree_on_each_family)
{
    command c = run_scenario(
        "prompts: [Hi, {text: Hello, generate: {max_tokens: 64, stop: [a, e, i, o, u]}}, You]\n"
        "generate: {max_tokens: 4}\n"
        "engine: {matmul: own, batch: 3, tp: 3, collectives: local}\n"
        "each: {numerics: [invariant, tuned]}\nvary: {backend: [cpu, cuda]}\n",
        FORMAT("--set model=builtin:tiny-%s --set engine.%s", families[_i].model,
               families[_i].setting));
    EXITS(c, 0);
    ck_assert_int_gt(
        int_at(item(c.result, "runs", 3), FORMAT("observed.%s", families[_i].evidence)), 0);
    ck_assert_int_eq(count(c.result, "notes"), 0);
}
END_TEST

START_TEST(fusion_and_graphs_change_no_bit)
{
    command c =
        run_scenario(THREE_PROMPTS "engine: {backend: cuda, batch: 3}\n"
                                   "vary: {fusion: [true, false], cuda_graphs: [false, true]}\n",
                     "");
    EXITS(c, 0);
    ck_assert_int_eq(count(c.result, "notes"), 0); /* not even a tensor that healed */
    const json_t *plain = item(c.result, "runs", 0), *unfused = item(c.result, "runs", 1),
                 *graphed = item(c.result, "runs", 2);
    ck_assert_int_gt(int_at(plain, "observed.fused_ops"), 0);
    ck_assert_int_eq(int_at(plain, "observed.graphs.launches"), 0);
    ck_assert_int_eq(int_at(unfused, "observed.fused_ops"), 0);
    ck_assert_int_eq(int_at(graphed, "observed.graphs.launches"), 2);
    ck_assert_int_eq(int_at(graphed, "observed.graphs.padded_rows"), 0);
}
END_TEST

START_TEST(the_cpu_replays_a_padded_graph)
{
    command c = run_scenario(THREE_PROMPTS
                             "engine: {numerics: tuned, matmul: own, batch: 3, cuda_graphs: true}\n"
                             "vary: {backend: [cpu, cuda]}\n",
                             "");
    EXITS(c, 0);
    ck_assert_int_eq(count(c.result, "notes"), 0);
    ck_assert_int_eq(int_at(item(c.result, "runs", 1), "observed.graphs.launches"), 2);
    ck_assert_int_eq(int_at(item(c.result, "runs", 1), "observed.graphs.padded_rows"), 2);
}
END_TEST

/* This fault replaces attention's result after the kernel that would have fingerprinted it. */
START_TEST(a_planted_fault_leaves_the_same_record_as_on_the_cpu)
{
    command c =
        run_scenario(TINY "prompts: [{random: {length: 17, count: 2}}]\n"
                          "generate: {max_tokens: 2, ignore_eos: true}\n"
                          "engine: {numerics: tuned, matmul: own, batch: 2, cuda_graphs: true}\n"
                          "each: {faults: [[], [lse-layout]]}\nvary: {backend: [cpu, cuda]}\n",
                     "");
    EXITS(c, 0);
    ck_assert_str_ne(logits_of(c, 0), logits_of(c, 2));
    ck_assert_int_eq(count(c.result, "notes"), 0); /* not even a tensor that healed */
}
END_TEST

START_TEST(auto_takes_the_gpu_and_says_why)
{
    command c = run_scenario(SHORT "vary: {restarts: 2}\n", "");
    EXITS(c, 0);
    CONTAINS(c.out, "cuda, since the driver offers");
    c = run_scenario(SHORT "vary: {threads: [1, 2]}\n", "");
    EXITS(c, 0);
    CONTAINS(c.out, "cpu, since the scenario sets threads or isa");
}
END_TEST

START_TEST(cublas_reports_its_plan)
{
    command c = run_scenario(
        TUNED_ON_GPU "vary: {matmul: [own, vendor]}\nexpect: {op: matmul, class: reordering}\n",
        "");
    EXITS(c, 0);
    const json_t *plan = item(item(c.result, "findings", 0), "plans", 1);
    ck_assert_str_eq(string_at(plan, "vendor.library"), "cublaslt");
    CONTAINS(string_at(c.result, "environment.matmul_library"), "cuBLASLt 1");
    if (bool_at(c.result, "environment.simulated"))
        CONTAINS(c.out, "algorithm 6, tile 64x64, 3 splits added in the output's type");
    double own = json_number_value(item(item(c.result, "findings", 0), "audit.bound_over_rms", 0)),
           vendors =
               json_number_value(item(item(c.result, "findings", 0), "audit.bound_over_rms", 1));
    ck_assert(own > 0x1p-8 && vendors > 0x1p-8); /* the last rounding alone is that wide */
    CONTAINS(c.out, FORMAT("that limit is %.3g%% and %.3g%% of", 100 * own, 100 * vendors));

    /* A wrong layout would differ too, so the answer must also be close. */
    c = run_scenario(TUNED_ON_GPU "vary: {matmul: [own, vendor]}\ncompare: {tolerance: 0.0001}\n",
                     "--set engine.dtype=fp32 --set engine.tp=3");
    EXITS(c, 0);
}
END_TEST

START_TEST(nccl_gathers_exactly_and_reduces_closely)
{
    command c = run_scenario(ON_GPU "vary: {collectives: [local, nccl]}\n",
                             FORMAT("--set engine.tp=%d", _i));
    EXITS(c, 0);
    ck_assert_int_eq(int_at(item(c.result, "runs", 1), "observed.devices"), _i);
    c = run_scenario(TUNED_ON_GPU "compare: {tolerance: 0.0001}\n",
                     FORMAT("--set engine.dtype=fp32 --set vary.tp=[1,%d]", _i));
    EXITS(c, 0);
    c = run_scenario(TUNED_ON_GPU "expect: {op: allreduce}\n",
                     FORMAT("--set engine.matmul=own --set vary.tp=[1,%d]", _i));
    EXITS(c, 0);
    CONTAINS(c.out, "then NCCL's all-reduce in bf16");
}
END_TEST

START_TEST(doctor_passes)
{
    setenv("GPUSIM_DEVICES", is_thorough() ? "2" : "1", 1);
    command c = detcheck("doctor");
    EXITS(c, 0);
    CONTAINS(c.out, "GPU 0: ");
    CONTAINS(c.out, " passed, 0 failed");
}
END_TEST

START_TEST(every_simulated_result_says_so)
{
    command c = run_scenario(SHORT "vary: {backend: [cpu, cuda]}\n", "");
    EXITS(c, 0);
    ck_assert(bool_at(c.result, "environment.simulated"));
    ck_assert(!bool_at(item(c.result, "runs", 0), "observed.simulated"));
    ck_assert(bool_at(item(c.result, "runs", 1), "observed.simulated"));
    CONTAINS(c.out, "SIMULATED");
    CONTAINS(read_file("out/report.html"), "SIMULATED");
    EXITS(run_scenario(ON_GPU "golden: g.json\n", "--update-golden"), 0);
    ck_assert(bool_at(item(read_json("g.json"), "baselines", 0), "environment.simulated"));
}
END_TEST

START_TEST(more_ranks_than_gpus_share_one_and_say_so)
{
    setenv("GPUSIM_DEVICES", "2", 1);
    command c = run_scenario(ON_GPU "vary: {tp: [1, 8]}\n", "");
    EXITS(c, 0);
    CONTAINS(c.out, "8 ranks share one GPU, on local collectives");
    ck_assert_str_eq(string_at(item(c.result, "runs", 1), "observed.collectives"), "local");
}
END_TEST

static const struct {
    const char *variable, *value, *arguments, *message;
} troubles[] = {
    { "GPUSIM_DEVICES", "0", "", "backend is cuda, but the driver offers no GPU" },
    { "GPUSIM_FAULT", "broken-driver", "--set engine.backend=auto",
      "the NVIDIA driver is installed but does not start" },
    { "GPUSIM_CAPABILITY", "75", "", "is sm_75, and detcheck's kernels need sm_80" },
    { "GPUSIM_FAULT", "unfused-fma", "--set engine.backend=auto --set engine.dtype=fp32",
      "failed the check before its first use" },
    { "GPUSIM_MEMORY_MB", "1", "--set engine.batch=999", "cannot allocate 6 MiB: out of memory" },
    { "GPUSIM_DEVICES", "2", "--set engine.tp=3 --set engine.collectives=nccl",
      "NCCL needs a GPU for each of the 3 ranks, and this run has 2" },
    { "GPUSIM_CAPABILITY", "89", "--set engine.tensor_cores=hopper",
      "tensor_cores is hopper, but those of gpusim (sm_89) are ampere" },
    { "GPUSIM_CAPABILITY", "120", "--set engine.tensor_cores=hopper",
      "are of no family that detcheck knows" },
    { "GPUSIM_FAULT", "other-tensor-cores", "--set engine.tensor_cores=ampere",
      "failed the check before its first use" },
    /* These two need NCCL. */
    { "GPUSIM_FAULT", "nccl-hang:9", "--set engine.tp=2 --set engine.timeout=16",
      "still waiting for a collective after 8 s" },
    { "GPUSIM_FAULT", "nccl-error:9", "--set engine.tp=4",
      "a collective failed: a simulated link failed" },
};

START_TEST(trouble_with_a_gpu_is_an_error_and_never_a_finding)
{
    setenv(troubles[_i].variable, troubles[_i].value, 1);
    command c = run_scenario(ON_GPU "vary: {restarts: 2}\n", troubles[_i].arguments);
    EXITS(c, 2);
    CONTAINS(c.err, troubles[_i].message);
    ck_assert_int_eq(count(c.result, "findings"), 0);
}
END_TEST

/* As in gpusim.h, which needs the CUDA toolkit. */
typedef struct {
    long kernels, launches, graph_launches, graphs, waits;
} driver_calls;

/* What the third decode step asks of the driver. */
static driver_calls count_step(const dc_model *model, dc_engine_settings settings,
                               dc_observer observer)
{
    driver_calls (*so_far)(void), at[2];
    void *symbol = dlsym(RTLD_DEFAULT, "gpusim_count");
    memcpy(&so_far, &symbol, sizeof symbol);
    dc_engine *engine;
    OK(dc_engine_new(&engine, model,
                     &(dc_engine_options){ settings, .n_pages = 1, .n_positions = DC_PAGE,
                                           .observer = observer },
                     &err));
    dc_sequence *s = dc_sequence_new(0, &(dc_ints){ (int[]){ 1, 2 }, 2 },
                                     &(dc_generate){ .max_tokens = 4, .ignore_eos = true });
    dc_engine_submit(engine, s);
    for (int step = 0; step < 4; step++) {
        at[0] = so_far();
        OK(dc_engine_step(engine, &err));
        at[1] = so_far();
    }
    dc_sequence_free(s);
    dc_engine_free(engine);
    return (driver_calls){ at[1].kernels - at[0].kernels, at[1].launches - at[0].launches,
                           at[1].graph_launches - at[0].graph_launches, at[1].graphs - at[0].graphs,
                           at[1].waits - at[0].waits };
}

/* 13 kernels a layer are 421 for the 32 layers of Llama 3 8B. */
START_TEST(a_decode_step_is_one_graph_and_one_wait)
{
    dc_model *model = open_builtin("tiny-llama");
    dc_engine_settings settings = { DC_BACKEND_CUDA,  .tensor_cores = _i,
                                    .dtype = DC_BF16, .batch = 1,
                                    .tp = 1,          .cuda_graphs = true };
    driver_calls used = count_step(model, settings, (dc_observer){ 0 });
    ck_assert_int_eq(used.kernels, 13 * model->config.n_layers + (_i ? 6 : 5));
    ck_assert_int_eq(used.launches, 0);
    ck_assert_int_eq(used.graph_launches, 1);
    ck_assert_int_eq(used.graphs, 0);
    ck_assert_int_eq(used.waits, 1);
    dc_model_free(model);
}
END_TEST

static bool wants_all(void *context, int tap)
{
    return true;
}

static void ignore_rows(void *context, int tap, const float *rows, int first, int n_rows)
{
}

START_TEST(an_observer_sees_the_kernels_of_a_plain_run)
{
    dc_model *model = open_builtin("tiny-llama");
    dc_engine_settings settings = { DC_BACKEND_CUDA, .tensor_cores = DC_AMPERE, .dtype = DC_BF16,
                                    .batch = 1, .tp = 1 };
    driver_calls used = count_step(model, settings, (dc_observer){ wants_all, ignore_rows });
    ck_assert_int_eq(used.kernels, 13 * model->config.n_layers + 6);
    ck_assert_int_gt(used.waits, 16L * model->config.n_layers);
    dc_model_free(model);
}
END_TEST

/* One graph serves three steps with other addresses. In the last, the sum is replaced before its
 * fingerprint is asked for, as a planted fault does it. */
START_TEST(a_queued_launch_never_works_on_stale_data)
{
    dc_device *gpu;
    OK(dc_cuda_open(&gpu, 0, &err));
    gpu->uses_graphs = true;
    float *x = dc_device_clone(gpu, (float[]){ 1, 2, 3, 0 }, 4 * sizeof *x);
    uint64_t *key = dc_device_clone(gpu, &(uint64_t){ 1 }, sizeof *key);
    dc_row_sums got[3] = { 0 }, *sums = dc_device_clone(gpu, got, sizeof got);
    for (int i = 0; i < 3; i++) {
        DC_RUN(gpu, add, .out = x + 3, .a = x + i, .b = x + i, .n = 1);
        if (i == 2) dc_device_upload(gpu, x + 3, &(float){ 9 }, sizeof *x);
        DC_RUN(gpu, fingerprint, sums + i, x + 3, key, 1, 1, 1);
        dc_device_download(gpu, got, sums, sizeof got);
    }
    OK(dc_device_wait(gpu, &err));
    const float want[] = { 2, 4, 9 };
    for (int i = 0; i < 3; i++)
        ck_assert_uint_eq(got[i].fingerprint, dc_bits(want[i]));
    ck_assert_int_eq(gpu->n_fused_ops, 2);
    dc_device_release(gpu, x);
    dc_device_release(gpu, key);
    dc_device_release(gpu, sums);
    dc_device_close(gpu);
}
END_TEST

START_TEST(without_a_gpu_auto_says_why_and_cuda_is_an_error)
{
    command c = run_scenario(SHORT "vary: {restarts: 2}\n", "");
    EXITS(c, 0);
    CONTAINS(c.out, "backend  cpu, since ");
    c = run_scenario(ON_GPU "vary: {restarts: 2}\n", "");
    EXITS(c, 2);
    CONTAINS(c.err, "backend is cuda, but ");
    CONTAINS(detcheck("doctor").out, "GPU: none, since ");
    c = detcheck("doctor --only gpu");
    EXITS(c, 2);
    CONTAINS(c.err, "nothing to check");
    c = detcheck("doctor --only gpus");
    EXITS(c, 2);
    CONTAINS(c.err, "--only takes cpu, gpu or tensor-cores");
}
END_TEST

/* Three rows take 4 K-splits, and the four that they are padded to take 2. */
START_TEST(padding_a_tuned_step_changes_its_plans)
{
    command c = run_scenario(
        THREE_PROMPTS "engine: {numerics: tuned, batch: 3}\nvary: {cuda_graphs: [false, true]}\n"
                      "expect: {op: matmul, class: reordering}\n",
        "");
    EXITS(c, 0);
    ck_assert_int_eq(int_at(item(c.result, "runs", 1), "observed.graphs.padded_rows"), 2);
}
END_TEST

START_TEST(varying_what_only_a_gpu_does_is_no_pass_on_the_cpu)
{
    command c =
        run_scenario(SHORT, FORMAT("--set vary.%s=[false,true]", _i ? "fusion" : "cuda_graphs"));
    EXITS(c, 2);
    CONTAINS(c.err, _i ? "fused_ops" : "graphs");
}
END_TEST

static void add_unless(const char *why_not, TCase *tests, const TTest *test, int first, int end,
                       int stride)
{
    if (why_not)
        skip(end - first, why_not);
    else
        add_sample(tests, test, first, end, stride);
}

/* The simulator is slow, so it takes every `stride`th of the long cases. */
static void add_common(TCase *tests, const char *why_not, int n_gpus, int stride)
{
    const char *no_cublas = why_not ? why_not : HAS_CUBLAS ? NULL : "the build has no cuBLAS";
    const char *no_nccl = why_not      ? why_not
                          : !HAS_NCCL  ? "the build has no NCCL"
                          : n_gpus < 2 ? "there is one GPU"
                                       : NULL;
    add_unless(why_not, tests, the_gpu_matches_the_golden_made_on_a_cpu, 0, 9, stride);
    ADD_UNLESS(why_not, its_tensor_cores_match_the_golden_made_on_a_cpu, 0, 4);
    ADD_UNLESS(why_not, sequences_that_share_a_tile_do_not_mix, 0, 2);
    ADD_UNLESS(why_not, serving_and_tuning_work_on_the_gpu, 0, 1);
    add_unless(why_not, tests, the_back_ends_agree_given_the_same_plans, 0, 3, stride);
    ADD_UNLESS(why_not, the_back_ends_agree_on_each_family, 0, DC_COUNT(families));
    ADD_UNLESS(why_not, a_queued_launch_never_works_on_stale_data, 0, 1);
    ADD_UNLESS(why_not, fusion_and_graphs_change_no_bit, 0, 1);
    ADD_UNLESS(why_not, the_cpu_replays_a_padded_graph, 0, 1);
    ADD_UNLESS(why_not, a_planted_fault_leaves_the_same_record_as_on_the_cpu, 0, 1);
    ADD_UNLESS(why_not, auto_takes_the_gpu_and_says_why, 0, 1);
    ADD_UNLESS(why_not, doctor_passes, 0, 1);
    ADD_UNLESS(no_cublas, cublas_reports_its_plan, 0, 1);
    add_unless(no_nccl, tests, nccl_gathers_exactly_and_reduces_closely, 2,
               no_nccl ? 5 : DC_MIN(n_gpus, 4) + 1, stride);
}

void gpu_suite(TCase *tests)
{
    const char *why_not = why_no_simulator();
    tcase_add_checked_fixture(tests, use_simulator, NULL);
    add_common(tests, why_not, 4, 4);
    ADD_UNLESS(why_not, the_kernels_match_the_reference_on_a_hopper_too, DC_FP16, DC_BF16 + 1);
    const char *no_cublas = why_not ? why_not : HAS_CUBLAS ? NULL : "the build has no cuBLAS";
    /* On hardware a process for each case is too slow, and doctor_passes runs them all in one. */
    for (int i = 0; i < dc_n_cases; i++)
        ADD_UNLESS(dc_cases[i].flags & DC_CASE_VENDOR ? no_cublas : why_not,
                   kernels_match_the_reference_and_fp64, i, i + 1);
    ADD_UNLESS(why_not, every_simulated_result_says_so, 0, 1);
    ADD_UNLESS(why_not, more_ranks_than_gpus_share_one_and_say_so, 0, 1);
    ADD_UNLESS(why_not, trouble_with_a_gpu_is_an_error_and_never_a_finding, 0,
               DC_COUNT(troubles) - (HAS_NCCL ? 0 : 2));
    ADD_UNLESS(why_not, a_decode_step_is_one_graph_and_one_wait, DC_NO_TENSOR_CORES, DC_AMPERE + 1);
    ADD_UNLESS(why_not, an_observer_sees_the_kernels_of_a_plain_run, 0, 1);
}

void hardware_suite(TCase *tests)
{
    int n_gpus;
    const char *why_not = why_no_hardware(&n_gpus);
    tcase_add_checked_fixture(tests, use_hardware, NULL);
    add_common(tests, why_not, n_gpus, 1);
}

void no_gpu_suite(TCase *tests)
{
    ADD(without_a_gpu_auto_says_why_and_cuda_is_an_error);
    ADD(padding_a_tuned_step_changes_its_plans);
    ADD_LOOP(varying_what_only_a_gpu_does_is_no_pass_on_the_cpu, 2);
}
