/* How the audit judges cuBLASLt, against the simulator's stand-in. */
#include "kernels/check/check.h"
#include "kernels/cuda/cuda.h"
#include "tests/live.h"
#include "tests/platform.h"

/* tiny-neox has biases, and its MLP is wide enough for the stand-in to split it in fp32. */
#define AUDITED_CUBLAS                                                                  \
    "model: builtin:tiny-neox\nprompts: [Hi]\ngenerate: {max_tokens: 1}\naudit: true\n" \
    "engine: {backend: cuda, numerics: tuned, matmul: vendor, dtype: bf16}\n"

START_TEST(a_split_that_cublas_drops_is_a_bug)
{
    setenv("GPUSIM_FAULT", "dropped-split", 1);
    command c = run_scenario(AUDITED_CUBLAS AGAIN, "");
    EXITS(c, 1);
    const json_t *finding = item(c.result, "findings", 0);
    ck_assert_str_eq(string_at(finding, "class"), "bug");
    ck_assert_str_eq(string_at(finding, "op"), "matmul");
    CONTAINS(string_at(finding, "violation.plan.description"), "4 splits added in fp32");
}
END_TEST

START_TEST(the_bound_admits_a_long_split_k_unless_a_split_is_dropped)
{
    dc_case wide = dc_cases[0];
    for (int i = 0; !(wide.flags & DC_CASE_VENDOR); i++)
        wide = dc_cases[i];
    memcpy(wide.shape, (int[9]){ 2, 16, 14336, 1, 0, 1 }, sizeof wide.shape);
    dc_device *gpu;
    dc_error why;
    setenv("GPUSIM_CAPABILITY", _i ? "90" : "80", 1);
    OK(dc_cuda_open(&gpu, 0, &err));
    OK(gpu->backend->open_vendor(gpu, &err));
    OK(dc_check_case(gpu, &wide, DC_BF16, &err));
    setenv("GPUSIM_FAULT", "dropped-split", 1);
    ck_assert_int_eq(dc_check_case(gpu, &wide, DC_BF16, &why), DC_ERROR);
    CONTAINS(why.message, "and fp64 gives");
    dc_device_close(gpu);
}
END_TEST

START_TEST(cublas_passes_the_audit_with_or_without_room_for_copies)
{
    setenv("CUBLASLT_HEURISTICS_CACHE_CAPACITY", "7", 1);
    setenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "50", 1);
    command roomy = run_scenario(AUDITED_CUBLAS AGAIN, "");
    setenv("GPUSIM_MEMORY_MB", "4096", 1);
    command cramped = run_scenario(AUDITED_CUBLAS AGAIN, "");
    EXITS(roomy, 0);
    EXITS(cramped, 0);
    ck_assert_str_eq(logits_of(roomy, 0), logits_of(cramped, 0));
    ck_assert(!strchr(string_at(roomy.result, "environment.matmul_library"), ','));
    CONTAINS(string_at(cramped.result, "environment.matmul_library"), "too little memory");
    const json_t *variables = field_at(roomy.result, "environment.variables");
    ck_assert_str_eq(string_at(variables, "CUBLASLT_HEURISTICS_CACHE_CAPACITY"), "7");
    ck_assert_str_eq(string_at(variables, "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"), "50");
}
END_TEST

void cublas_suite(TCase *tests)
{
    const char *why_not = why_no_simulator();
    const char *no_cublas = why_not ? why_not : HAS_CUBLAS ? NULL : "the build has no cuBLAS";
    tcase_add_checked_fixture(tests, use_simulator, NULL);
    ADD_UNLESS(no_cublas, a_split_that_cublas_drops_is_a_bug, 0, 1);
    ADD_UNLESS(no_cublas, the_bound_admits_a_long_split_k_unless_a_split_is_dropped, 0, 2);
    ADD_UNLESS(no_cublas, cublas_passes_the_audit_with_or_without_room_for_copies, 0, 1);
}
