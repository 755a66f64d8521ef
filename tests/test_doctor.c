/* What doctor makes of GPUs that the simulator breaks. */
#include "base/safetensors.h"
#include "kernels/tensor_cores.h"
#include "tests/platform.h"
#include "tests/sandbox.h"

START_TEST(doctor_finds_a_broken_gpu)
{
    setenv("GPUSIM_DEVICES", "1", 1);
    setenv("GPUSIM_FAULT", "unfused-fma", 1);
    command c = detcheck("doctor");
    EXITS(c, 1);
    CONTAINS(c.out, "(SIMULATED)");
    CONTAINS(c.out, "FAILED       norm (");
}
END_TEST

static const char *const wrong_rules[] = {
    "one-bit-more",    "one-bit-fewer",      "half-blocks",      "no-lowest-exponent",
    "rounded-sum",     "floored-terms",      "late-accumulator", "zero-has-exponent",
    "flushed-factors", "normalised-factors", "flushed-sum",      "saturated-sum",
};

START_TEST(doctor_finds_each_wrong_rule_of_tensor_cores)
{
    setenv("GPUSIM_DEVICES", "1", 1);
    setenv("GPUSIM_CAPABILITY", _i % 2 ? "90" : "80", 1);
    setenv("GPUSIM_FAULT", FORMAT("mma:%s", wrong_rules[_i / 2]), 1);
    command c = detcheck("doctor --only tensor-cores");
    ck_assert_msg(c.status == 1, "%s:\n%s%s", wrong_rules[_i / 2], c.out, c.err);
    CONTAINS(c.out, "FAILED       0/mma.sync/");
    CONTAINS(c.out, _i % 2 ? "of 2048 results differ from hopper's"
                           : "of 2048 results differ from ampere's");
}
END_TEST

START_TEST(doctor_tells_when_cublas_does_not_have_the_models_bits)
{
    setenv("GPUSIM_DEVICES", "1", 1);
    setenv("GPUSIM_FAULT", "other-tensor-cores", 1);
    const char *out = detcheck("doctor --only tensor-cores").out;
    CONTAINS(out, " of 4096 outputs");
    const char *number = strstr(out, " of 4096 outputs");
    while (number[-1] != ' ')
        number--;
    ck_assert_int_lt(strtol(number, NULL, 10), 4096 / 2);
}
END_TEST

/* The last is of no known family, where there is nothing to compare and all the more to save. */
START_TEST(doctor_saves_what_the_tensor_cores_gave)
{
    static const char *const capabilities[] = { "80", "90", "120" };
    setenv("GPUSIM_DEVICES", "1", 1);
    setenv("GPUSIM_CAPABILITY", capabilities[_i], 1);
    command c = detcheck("doctor --only tensor-cores --save raw.safetensors");
    EXITS(c, _i < 2 ? 0 : 2);
    CONTAINS(c.out, _i < 2 ? "mma.sync     12 checks passed" : "of no family");
    if (_i < 2 && HAS_CUBLAS) CONTAINS(c.out, "4096 of 4096 outputs of a bf16 matmul in 1 split");

    dc_safetensors file;
    OK(dc_safetensors_open(&file, "raw.safetensors", &err));
    ck_assert_int_eq(file.tensors.n, 48);
    const dc_stored_tensor *t = file.tensors.at;
    ck_assert_str_eq(t[3].name, "0/mma.sync/fp16/like-sizes/d");
    for (size_t row = 0; row < 64; row++) {
        float a[16], b[16];
        for (size_t k = 0; k < 16; k++) {
            a[k] = dc_load(t[0].bytes, 16 * row + k, DC_FP16);
            b[k] = dc_load(t[1].bytes, k, DC_FP16);
        }
        float want = dc_mma(dc_load(t[2].bytes, 8 * row, DC_FP32), a, b, 16, DC_FP16,
                            _i ? DC_HOPPER : DC_AMPERE);
        ck_assert(dc_load(t[3].bytes, 8 * row, DC_FP32) == want);
    }
    dc_safetensors_close(&file);
}
END_TEST

void doctor_suite(TCase *tests)
{
    const char *why_not = why_no_simulator();
    const char *no_cublas = why_not ? why_not : HAS_CUBLAS ? NULL : "the build has no cuBLAS";
    tcase_add_checked_fixture(tests, use_simulator, NULL);
    ADD_UNLESS(why_not, doctor_finds_a_broken_gpu, 0, 1);
    ADD_UNLESS(why_not, doctor_finds_each_wrong_rule_of_tensor_cores, 0, 2 * DC_COUNT(wrong_rules));
    ADD_UNLESS(no_cublas, doctor_tells_when_cublas_does_not_have_the_models_bits, 0, 1);
    ADD_UNLESS(why_not, doctor_saves_what_the_tensor_cores_gave, 0, 3);
}
