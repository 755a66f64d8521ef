/* The table of op calls on each instruction set, and proof that its checks can fail. */
#include "kernels/check/check.h"
#include "kernels/cpu/cpu.h"
#include "kernels/oracle.h"
#include "tests/suites.h"

static void check_every_dtype(dc_isa isa, int n_threads, const dc_case *c)
{
    dc_device *device;
    OK(dc_cpu_open(&device, isa, n_threads, &err));
    if (c->flags & DC_CASE_VENDOR) OK(device->backend->open_vendor(device, &err));
    for (dc_dtype dtype = DC_FP32; dtype <= DC_BF16; dtype++)
        if (dc_case_applies(c, device, dtype)) OK(dc_check_case(device, c, dtype, &err));
    dc_device_close(device);
}

START_TEST(kernels_match_the_reference_and_fp64)
{
    dc_isa isa = DC_ISA_SCALAR + _i / dc_n_cases;
    check_every_dtype(isa, 1 + _i % 3, &dc_cases[_i % dc_n_cases]);
}
END_TEST

static const dc_ops *honest;

static void matmul_in_one_pass(dc_device *device, const dc_matmul_args *args)
{
    dc_matmul_args changed = *args;
    changed.segment = 1 << 20;
    honest->matmul(device, &changed);
}

START_TEST(another_order_of_summation_is_caught)
{
    dc_device *device;
    OK(dc_cpu_open(&device, DC_ISA_AUTO, 1, &err));
    honest = device->ops;
    dc_ops ops = *honest;
    ops.matmul = matmul_in_one_pass;
    device->ops = &ops;
    int n_caught = 0;
    dc_error err;
    for (int i = 0; i < dc_n_cases; i++) {
        if (dc_cases[i].flags & (DC_CASE_VENDOR | DC_CASE_MMA) ||
            dc_check_case(device, &dc_cases[i], DC_FP32, &err) == DC_OK)
            continue;
        ck_assert_str_eq(dc_cases[i].op, "matmul");
        CONTAINS(err.message, "the reference has");
        n_caught++;
    }
    ck_assert_int_ge(n_caught, 5);
    ck_assert_int_eq(dc_check_briefly(device, (dc_numerics){ 0, DC_FP32 }, false, &err), DC_ERROR);
    device->ops = honest;
    ck_assert_int_eq(dc_check_briefly(device, (dc_numerics){ 0, DC_FP32 }, false, &err), DC_OK);
    dc_device_close(device);
}
END_TEST

START_TEST(the_bound_of_a_dot_product_is_tight)
{
    float x[300], w[300];
    for (int i = 0; i < 300; i++) {
        x[i] = (float)(i % 7) - 3;
        w[i] = (float)(i % 5) + 1;
    }
    dc_plan plan = dc_plan_matmul((dc_numerics){ 0, DC_FP32 }, 1, 300);
    dc_exact exact = dc_oracle_dot(x, w, 0.5f, &plan);
    ck_assert(dc_exact_admits(exact, (float)exact.value));
    ck_assert(!dc_exact_admits(exact, (float)exact.value + 1e-3f));
    ck_assert(!dc_exact_admits(exact, NAN));
}
END_TEST

START_TEST(local_collectives_move_and_add)
{
    dc_device *device;
    OK(dc_cpu_open(&device, DC_ISA_AUTO, 2, &err));
    dc_comm *comm = dc_comm_local(device, 1 + 9 * _i);
    OK(dc_check_collectives(comm, _i % 3, &err));
    comm->calls->close(comm);
    dc_device_close(device);
}
END_TEST

/* In bf16, 256 absorbs a 1 but not a 2, so the sum shows where the ring started. */
START_TEST(a_plan_names_the_rank_at_which_the_ring_starts)
{
    const float large[] = { 256, 256, 256 }, small[] = { 1, 1, 1 };
    float sums[3] = { 0 };
    dc_device *cpu;
    OK(dc_cpu_open(&cpu, DC_ISA_SCALAR, 1, &err));
    DC_RUN(cpu, ring_sum, .out = sums, .parts = { large, small, small }, .n = 3, .n_ranks = 3,
           .dtype = DC_BF16);
    dc_plan plan = { .ranks = 3, .rows = 1, .width = 3 };
    for (int column = 0; column < 3; column++)
        ck_assert_int_eq(sums[column] == 258, dc_plan_ring_start(&plan, column) == 1);
    dc_device_close(cpu);
}
END_TEST

START_TEST(plans_that_differ_in_one_way_of_summing_are_not_the_same)
{
    const dc_plan plan = { 0 },
                  others[] = { { .dtype = 1 },  { .terms = 1 },   { .segment = 16 },
                               { .lanes = 32 }, { .partial = 1 }, { .tensor_cores = 1 },
                               { .order = 1 },  { .ranks = 2 },   { .vendor.splits = 2 } };
    for (int i = 0; i < DC_COUNT(others); i++)
        ck_assert_msg(!dc_plan_same(&plan, &others[i]), "plan %d", i);
    ck_assert(dc_plan_same(&plan, &(dc_plan){ .rows = 9, .row = 3 }));
}
END_TEST

START_TEST(a_fingerprint_counts_infinities_and_nans)
{
    const float row[] = { INFINITY, 3e38f, -INFINITY, NAN };
    dc_row_sums sums = { 0 };
    dc_device *cpu;
    OK(dc_cpu_open(&cpu, DC_ISA_AUTO, 1, &err));
    DC_RUN(cpu, fingerprint, .sums = &sums, .x = row, .keys = (uint64_t[4]){ 0 }, .rows = 1,
           .width = 4);
    ck_assert_int_eq(sums.n_not_finite, 3);
    dc_device_close(cpu);
}
END_TEST

void ops_suite(TCase *tests)
{
    ADD(a_plan_names_the_rank_at_which_the_ring_starts);
    ADD(plans_that_differ_in_one_way_of_summing_are_not_the_same);
    ADD(a_fingerprint_counts_infinities_and_nans);
    ADD_LOOP(local_collectives_move_and_add, 8);
    for (dc_isa isa = DC_ISA_SCALAR; dc_isa_names[isa]; isa++) {
        int first = (int)(isa - DC_ISA_SCALAR) * dc_n_cases;
        const char *why_not =
            dc_cpu_supports(isa) ? NULL : "this processor lacks some instruction sets";
        ADD_UNLESS(why_not, kernels_match_the_reference_and_fp64, first, first + dc_n_cases);
    }
    ADD(another_order_of_summation_is_caught);
    ADD(the_bound_of_a_dot_product_is_tight);
}
