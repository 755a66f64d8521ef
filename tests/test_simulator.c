/* The simulator itself: it catches planted mistakes, its instructions give the values that the PTX
 * manual defines, and its libraries refuse what the real ones forbid. */
#include "tests/platform.h"
#include "tests/sandbox.h"

#ifndef DC_HAVE_CUDA
void simulator_suite(TCase *tests)
{
    skip(1, why_no_simulator());
}
#else

#include "base/embed.h"
#include "kernels/cuda/internal.h"
#include "tools/gpusim/gpusim.h"

#include <dlfcn.h>
#include <signal.h>

DC_EMBED(planted_ptx, DC_IMAGES "/planted.ptx");

/* A function of the simulator or of one of its libraries. */
#define SIM(name) ((__typeof__(name) *)dlsym(RTLD_DEFAULT, DC_STRING(name)))
#define CU(call) ck_assert_msg(dc_cu.call == CUDA_SUCCESS, "%s", SIM(gpusim_fault)())

enum { N = 128 };

static dc_gpu *gpu;
static float x[N], out[N];
static struct {
    float *out;
    const float *x;
} on_gpu;

static void open_gpu(void)
{
    OK(dc_cuda_open((dc_device **)&gpu, 0, &err));
    for (int i = 0; i < N; i++)
        x[i] = 1.0f / (float)(3 + i * i % 101);
    on_gpu.x = dc_device_clone(&gpu->device, x, sizeof x);
    on_gpu.out = dc_device_clone(&gpu->device, (float[N]){ 0 }, sizeof out);
}

static CUmodule module; /* never unloaded */

/* Returns the fault, or "". */
static const char *launch(const char *ptx, const char *name, int n_blocks, int n_threads)
{
    CUfunction function;
    if (!module) CU(cuModuleLoadData(&module, ptx));
    CU(cuModuleGetFunction(&function, module, name));
    dc_cu.cuLaunchKernel(function, n_blocks, 1, 1, n_threads, 1, 1, 0, gpu->stream,
                         (void *[]){ &on_gpu }, NULL);
    dc_device_download(&gpu->device, out, on_gpu.out, sizeof out);
    return SIM(gpusim_fault)();
}

/* The driver reads pinned memory late, so only the back end's upload may be followed by a write. */
START_TEST(the_source_of_an_upload_can_be_reused_even_if_it_is_pinned)
{
    open_gpu();
    ck_assert_int_eq(SIM(cuMemHostRegister)(x, sizeof x, 0), CUDA_SUCCESS);
    x[0] = 1;
    dc_device_upload(&gpu->device, on_gpu.out, x, sizeof *x);
    CU(cuMemcpyHtoDAsync((CUdeviceptr)(on_gpu.out + 1), x, sizeof *x, gpu->stream));
    x[0] = 2;
    dc_device_download(&gpu->device, out, on_gpu.out, sizeof out);
    ck_assert(out[0] == 1 && out[1] == 2);
}
END_TEST

static const struct {
    const char *kernel, *fault;
} planted[] = {
    { "no_barrier_before_a_read", "a race" },
    { "no_barrier_before_a_write", "a race: no barrier since another thread read" },
    { "no_warp_barrier", "a race" },
    { "a_warp_barrier_between_warps", "a race" },
    { "too_short_a_wait_for_a_copy", "has not waited for its copy" },
    { "a_barrier_before_the_wait", "a race" },
    { "a_bank_conflict", "a bank conflict" },
    { "mma_by_half_a_warp", "it needs the whole warp" },
    { "past_the_end", "block (1, 0, 0), thread 63: 0x" },
    { "past_the_end", "is out of bounds" },
    { "before_the_start", "is out of bounds" },
    { "past_shared_memory", "the shared address is out of bounds" },
    { "misaligned", "is misaligned for 16 bytes" },
    { "uninitialised_shared", "block (1, 0, 0), thread 63: it reads uninitialised shared memory" },
    { "divergent_barrier", "a divergent barrier" },
    { "barrier_after_a_return", "a divergent barrier: 32 of 64 threads" },
    { "fusable", "the opcode 'mul.f32' is not in the simulator's table" },
    { "approximate", "the opcode 'rsqrt.approx.f32' is not" },
    { "local_array", "it uses local memory" },
};

START_TEST(a_planted_mistake_is_caught_under_every_schedule)
{
    setenv("GPUSIM_SEED", FORMAT("%d", _i % 4), 1);
    open_gpu();
    const char *fault = launch(planted_ptx, planted[_i / 4].kernel, 2, 64);
    CONTAINS(fault, planted[_i / 4].fault);
}
END_TEST

START_TEST(correct_kernels_raise_no_alarm)
{
    open_gpu();
    ck_assert_str_eq(launch(planted_ptx, "correct_reversal", 2, 64), "");
    for (int i = 0; i < N; i++)
        ck_assert(out[i] == x[i ^ 63]);
    ck_assert_str_eq(launch(planted_ptx, "correct_within_a_warp", 2, 64), "");
    for (int i = 0; i < N; i++)
        ck_assert(out[i] == x[i ^ 3]);
    ck_assert_str_eq(launch(planted_ptx, "correct_copy", 2, 64), "");
    for (int i = 0; i < N; i++)
        ck_assert(out[i] == (i % 64 < 32 ? 0 : x[i % 32 * 4 + 1]));
}
END_TEST

START_TEST(contraction_shows_in_the_bits)
{
    open_gpu();
    ck_assert_str_eq(launch(planted_ptx, "contracted", 2, 64), "");
    int n_other = 0;
    for (int i = 0; i < N; i++) {
        ck_assert(out[i] == fmaf(x[i], x[i], x[0]));
        n_other += out[i] != x[i] * x[i] + x[0];
    }
    ck_assert_int_gt(n_other, 0);
}
END_TEST

START_TEST(float_atomics_vary_and_fail_the_build_check)
{
    open_gpu();
    float low = INFINITY, high = 0;
    for (int i = 0; i < 8; i++) {
        dc_device_fill(&gpu->device, on_gpu.out, 0, sizeof out);
        ck_assert_str_eq(launch(planted_ptx, "float_atomics", 2, 64), "");
        low = fminf(low, out[0]);
        high = fmaxf(high, out[0]);
    }
    ck_assert(low < high && high < low * 1.00001f);
    ck_assert_int_eq(SIM(gpusim_check_ptx)(strstr(planted_ptx, ".visible .entry float_atomics")),
                     -1);
    CONTAINS(SIM(gpusim_fault)(), "has float atomics");
}
END_TEST

START_TEST(a_count_that_would_overflow_is_refused)
{
    static const char *const kernels[] = {
        ".visible .entry k(.param .b8 a[16]) .maxntid 64, 587435576 { }",
        ".visible .entry k(.param .b8 a[16]) { .reg .b32 %r<2147483647>; }",
        ".visible .entry k(.param .b8 a[16]) { .shared .f32 s[1073741824]; }",
    };
    open_gpu();
    ck_assert_int_eq(SIM(gpusim_check_ptx)(kernels[_i]), -1);
    CONTAINS(SIM(gpusim_fault)(), "is not from 1 to");
}
END_TEST

START_TEST(a_bad_launch_is_caught)
{
    static const char *const faults[] = { "a host pointer", "freed memory",
                                          "another device's memory", "too many threads" };
    open_gpu();
    static dc_device *other;
    OK(dc_cuda_open(&other, 1, &err));
    if (_i == 0) on_gpu.x = x;
    if (_i == 1) dc_device_release(&gpu->device, (void *)on_gpu.x);
    if (_i == 2) on_gpu.x = dc_device_alloc(other, sizeof x);
    ck_assert(dc_gpu_enter(gpu));
    const char *fault = launch(planted_ptx, "correct_reversal", 2, _i == 3 ? 65 : 64);
    CONTAINS(fault, faults[_i]);
}
END_TEST

static const struct {
    int asked, given;
    const char *fault;
} dynamic_sizes[] = {
    { 0, 8, "" },
    { 0, 4, "the shared address is out of bounds" },
    { 0, 49 << 10, "too much shared memory" },
    { 49 << 10, 49 << 10, "" },
    { 100 << 10, 100 << 10, "too much shared memory" },
};

START_TEST(dynamic_shared_memory_has_the_size_of_its_launch)
{
    open_gpu();
    CUfunction function;
    CU(cuModuleLoadData(&module, ".extern .shared .align 16 .b8 s[];\n.visible .entry k(.param .b8 "
                                 "a[16])\n{\nst.shared.u32 [s+4], 1;\n}\n"));
    CU(cuModuleGetFunction(&function, module, "k"));
    if (dynamic_sizes[_i].asked)
        CU(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                              dynamic_sizes[_i].asked));
    dc_cu.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, dynamic_sizes[_i].given, gpu->stream,
                         (void *[]){ &on_gpu }, NULL);
    ck_assert_int_eq(dc_cu.cuStreamSynchronize(gpu->stream) == CUDA_SUCCESS,
                     !*dynamic_sizes[_i].fault);
    if (*dynamic_sizes[_i].fault) CONTAINS(SIM(gpusim_fault)(), dynamic_sizes[_i].fault);
}
END_TEST

__attribute__((no_sanitize_address)) static float peek(const volatile float *at)
{
    return *at;
}

START_TEST(the_host_cannot_follow_a_device_pointer)
{
    open_gpu();
    signal(SIGSEGV, SIG_DFL); /* not a sanitizer's handler */
    out[0] = peek(on_gpu.x);
}
END_TEST

START_TEST(nothing_runs_until_something_waits)
{
    open_gpu();
    dc_device_duplicate(&gpu->device, on_gpu.out, on_gpu.x, sizeof out);
    CU(cuMemcpyDtoHAsync(out, (CUdeviceptr)on_gpu.out, sizeof out, gpu->stream));
    ck_assert(out[5] == 0);
    CU(cuStreamSynchronize(gpu->stream));
    ck_assert(out[5] == x[5]);
}
END_TEST

/* Rows of eight halves; the first two of row r are 2r and 2r + 1, and so on with 0x100 more. */
#define MATRICES                                                                                \
    ".shared .align 16 .b8 s[512]; .reg .b32 %a, %v<4>; mov.u32 %a, s; mad.lo.s32 %a, %tid.x, " \
    "16, %a;"                                                                                   \
    "mad.lo.s32 %v0, %tid.x, 0x20002, 0x10000; add.s32 %v1, %v0, 0x1000100;"                    \
    "st.shared.v4.u32 [%a], {%v0, %v1, 0, 0}; bar.sync 0;"
/* Lane `a` has A's register 3 as (0, 2), and lane `b` has B's register 1 as (0, 3). */
#define PRODUCT(a, b, d)                                                                \
    ".reg .b32 %x, %y; setp.eq.s32 %q, %tid.x, " #a "; selp.b32 %x, 0x40000000, 0, %q;" \
    "setp.eq.s32 %q, %tid.x, " #b "; selp.b32 %y, 0x42000000, 0, %q;"                   \
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 " d                              \
    ", {0, 0, 0, %x}, {0, %y}, {0, 0, 0, 0f3F800000};"

/* Each leaves its result in %d (64 bits), %r (32), %h (16) or %p. Thread 5's is checked. The values
 * are worked out from the manual's definitions. */
static const struct {
    const char *ptx;
    uint64_t want;
} instructions[] = {
    { "add.s32 %r, 0x7fffffff, 1;", 0x80000000 },
    { "sub.s32 %r, %tid.x, 7;", 0xfffffffe },
    { "mad.lo.s32 %r, 0x10000, 0x10001, -1;", 0xffff },
    { "mul.lo.s32 %r, -3, %tid.x;", 0xfffffff1 },
    { "mul.hi.u32 %r, 0xffffffff, 3;", 2 },
    { "mul.hi.s32 %r, -1, 3;", 0xffffffff },
    { "mul.wide.s32 %d, -2, 0x40000001;", 0xffffffff7ffffffe },
    { "mul.wide.u32 %d, 0xffffffff, 2;", 0x1fffffffe },
    { "mad.wide.s32 %d, -1, 4, 0x100000000;", 0xfffffffc },
    { "div.s32 %r, -7, 2;", 0xfffffffd },
    { "rem.s32 %r, -7, 2;", 0xffffffff },
    { "div.u32 %r, 0xfffffffe, 0xffffffff;", 0 },
    { "rem.u32 %r, 0xffffffff, 10;", 5 },
    { "div.u64 %d, 0x300000000, 3;", 0x100000000 },
    { "rem.u64 %d, 0x100000000, 7;", 4 },
    { "add.s64 %d, 0xffffffff, 1;", 0x100000000 },
    { "sub.s64 %d, 0x100000000, 1;", 0xffffffff },
    { "mul.lo.s64 %d, 0x100000001, 0x100000001;", 0x200000001 },
    { "neg.s32 %r, 1;", 0xffffffff },
    { "abs.s32 %r, -9;", 9 },
    { "min.s32 %r, -1, 1;", 0xffffffff },
    { "min.u32 %r, -1, 1;", 1 },
    { "max.s32 %r, -1, 1;", 1 },
    { "xor.b32 %r, 12, 10; or.b32 %r, %r, 16; and.b32 %r, %r, 19; not.b32 %r, %r;", 0xffffffed },
    { "shl.b32 %r, 1, 32;", 0 }, /* amounts are clamped, not wrapped */
    { "shr.u32 %r, 0x80000000, 31;", 1 },
    { "shr.s32 %r, 0x80000000, 40;", 0xffffffff },
    { "shl.b64 %d, 3, 31;", 0x180000000 },
    { "shr.s64 %d, 0x8000000000000000, 32;", 0xffffffff80000000 },
    { "shr.u16 %h, 0xffff8000, 15;", 1 },
    { "bfe.u32 %r, 0xabcd1234, 12, 8;", 0xd1 },
    { "bfe.u32 %r, 0xabcd1234, 28, 8;", 0xa },
    { "bfi.b32 %r, 0xff, 0x12340000, 4, 4;", 0x123400f0 },
    { "prmt.b32 %r, 0x33221100, 0xf7665544, 0xf504;", 0xff550044 },
    { "cvt.s64.s32 %d, -2;", 0xfffffffffffffffe },
    { "cvt.u64.u32 %d, -2;", 0xfffffffe },
    { "cvt.u32.u16 %r, 0x18001;", 0x8001 },
    { "cvt.s32.s16 %r, 0x8001;", 0xffff8001 },
    { "mov.b64 %d, {1, 2};", 0x200000001 },
    { "mov.b32 {_, %h}, 0x12345678;", 0x1234 },
    { "add.rn.f32 %r, 0f3F800000, 0f33800000;", 0x3f800000 }, /* 1 + 2^-24: a tie, to even */
    { "add.rn.f32 %r, 0f3F800001, 0f33800000;", 0x3f800002 },
    { "sub.rn.f32 %r, 0f7F800000, 0f7F800000;", 0x7fffffff },
    { "mul.rn.f32 %r, 0f00800000, 0f3F000000;", 0x00400000 },             /* subnormals are kept */
    { "fma.rn.f32 %r, 0f3F800001, 0f3F800001, 0fBF800002;", 0x28800000 }, /* 2^-46: one rounding */
    { "div.rn.f32 %r, 0f3F800000, 0f40400000;", 0x3eaaaaab },
    { "rcp.rn.f32 %r, 0f80000000;", 0xff800000 },
    { "sqrt.rn.f32 %r, 0f40000000;", 0x3fb504f3 },
    { "neg.f32 %r, 0f00000000;", 0x80000000 },
    { "cvt.rn.f32.s32 %r, -16777217;", 0xcb800000 },
    { "cvt.rzi.s32.f32 %r, 0fBFF00000;", 0xffffffff }, /* -1.875 */
    { "cvt.rzi.s32.f32 %r, 0f7F800000;", 0x7fffffff },
    { "cvt.rn.f32.u32 %r, 0xffffffff;", 0x4f800000 },
    { "cvt.rn.f16.f32 %h, 0f3F801000;", 0x3c00 }, /* 1 + 2^-11 */
    { "cvt.rn.f16.f32 %h, 0f3F803000;", 0x3c02 },
    { "cvt.rn.f16.f32 %h, 0f477FF000;", 0x7c00 }, /* 65520 */
    { "cvt.rn.f16.f32 %h, 0fB3C00000;", 0x8002 }, /* -1.5 * 2^-24 */
    { "cvt.rn.f16.f32 %h, 0fFFC00001;", 0x7fff },
    { "cvt.f32.f16 %r, 0x0001;", 0x33800000 },
    { "cvt.f32.f16 %r, 0xfbff;", 0xc77fe000 },
    { "setp.lt.s32 %p, -1, 0;", 1 },
    { "setp.lt.u32 %p, -1, 0;", 0 },
    { "setp.gt.u64 %p, 0x100000000, 5;", 1 },
    { "setp.eq.s16 %p, 0x10005, %tid.x;", 1 },
    { "setp.eq.f32 %p, 0f80000000, 0f00000000;", 1 },
    { "setp.ne.f32 %p, 0f7FC00000, 0f00000000;", 0 },
    { "setp.neu.f32 %p, 0f7FC00000, 0f00000000;", 1 },
    { "setp.geu.f32 %p, 0f3F800000, 0f40000000;", 0 },
    { "mov.pred %q, -1; not.pred %p, %q; xor.pred %p, %p, %q;", 1 },
    { "setp.eq.s32 %q, %tid.x, 4; mov.u32 %r, 1; @%q mov.u32 %r, 2; @!%q add.s32 %r, %r, 8;", 9 },
    { "shfl.sync.bfly.b32 %r, %tid.x, 3, 31, -1;", 6 },
    { "shfl.sync.down.b32 %r, %tid.x, 26, 31, -1;", 31 },
    { "shfl.sync.down.b32 %r|%q, %tid.x, 27, 31, -1; @%q mov.u32 %r, 0;", 5 },
    { "shfl.sync.up.b32 %r, %tid.x, 2, 0, -1;", 3 },
    { "shfl.sync.idx.b32 %r, %tid.x, 2, 0x1c1f, -1;", 6 }, /* in segments of 4 */
    { "ld.param.u64 %d, [a]; st.global.u32 [%d+400], 0x1234f678; ld.global.s16 %d, [%d+400];",
      0xfffffffffffff678 },
    { "ld.param.u64 %d, [a]; atom.global.add.u32 %r, [%d+400], 3; ld.global.u32 %r, [%d+400]; "
      "mov.u64 %d, 0;",
      96 },
    { ".shared .align 16 .b8 s[512]; .reg .b32 %a; mov.u32 %a, s; mad.lo.s32 %a, %tid.x, 16, %a;"
      "ld.param.u64 %e, [a+8]; setp.ne.s32 %q, %tid.x, 5;"
      "cp.async.cg.shared.global [%a], [%e], 16, %q; cp.async.commit_group; cp.async.wait_group 0;"
      "bar.sync 0; ld.shared.u32 %r, [%a+4]; ld.shared.u32 %a, [s+4]; add.s32 %r, %r, %a;",
      0x3e800000 }, /* its own x[1], and the zero of thread 0 */
    /* Thread 5 has row 1, columns 2 and 3; of the transpose, column 1 of rows 2 and 3. */
    { MATRICES "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {_, _, %r, _}, [%a];", 0x01230122 },
    { MATRICES "ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {_, %r}, [%a];", 0x00170015 },
    /* Its D[3] is row 9, column 3. Lane 6 has A[9][13], and lane 14 has B[13][3]. */
    { PRODUCT(6, 14, "{_, _, _, %r}"), 0x40e00000 },
    { PRODUCT(6, 13, "{_, _, _, %r}"), 0x3f800000 },
    { PRODUCT(6, 10, "{_, _, %r, _}"), 0x40c00000 },
    { "mov.u32 %r, 0; L: add.s32 %r, %r, 2; setp.lt.u32 %q, %r, %tid.x; @%q bra L;", 6 },
};

START_TEST(an_instruction_gives_the_manuals_value)
{
    open_gpu();
    const char *ptx = FORMAT(
        ".version 7.8\n.visible .entry k(.param .align 8 .b8 a[16])\n{\n"
        ".reg .b64 %%d, %%e; .reg .b32 %%r; .reg .b16 %%h; .reg .pred %%p, %%q;\n"
        "mov.u64 %%d, 0; mov.u32 %%r, 0; mov.u16 %%h, 0; mov.pred %%p, 0;\n%s\n"
        "cvt.u64.u32 %%e, %%r; or.b64 %%d, %%d, %%e; cvt.u64.u16 %%e, %%h; or.b64 %%d, %%d, %%e;\n"
        "selp.b64 %%e, 1, 0, %%p; or.b64 %%d, %%d, %%e;\n"
        "ld.param.u64 %%e, [a]; setp.eq.s32 %%p, %%tid.x, 5; @%%p st.global.u64 [%%e], %%d;\n}\n",
        instructions[_i].ptx);
    ck_assert_str_eq(launch(ptx, "k", 1, 32), "");
    uint64_t got;
    memcpy(&got, out, sizeof got);
    ck_assert_msg(got == instructions[_i].want, "%s gave 0x%llx", instructions[_i].ptx,
                  (unsigned long long)got);
}
END_TEST

#ifdef DC_HAVE_CUBLAS
#include <cublasLt.h>

static const struct {
    int ld, k_of_b, a_offset, workspace_offset;
    const char *fault;
} products[] = {
    { 8, 8, 0, 0, "" },
    { 7, 8, 0, 0, "the leading dimension is less" },
    { 8, 7, 0, 0, "the shapes or types do not fit" },
    { 8, 8, 4, 0, "less aligned than the preference promised" },
    { 8, 8, 0, 4, "the workspace is not aligned" },
    { 20, 8, 0, 0, "not within the device's memory" },
};

START_TEST(the_stand_in_for_cublas_is_strict)
{
    open_gpu();
    static cublasLtHandle_t handle;
    static cublasLtMatmulDesc_t desc;
    static cublasLtMatrixLayout_t a, b, c;
    static cublasLtMatmulPreference_t preference;
    cublasLtMatmulHeuristicResult_t best;
    bool is_queued =
        !SIM(cublasLtCreate)(&handle) &&
        !SIM(cublasLtMatmulDescCreate)(&desc, CUBLAS_COMPUTE_32F, CUDA_R_32F) &&
        !SIM(cublasLtMatrixLayoutCreate)(&a, CUDA_R_32F, 8, 8, products[_i].ld) &&
        !SIM(cublasLtMatrixLayoutCreate)(&b, CUDA_R_32F, products[_i].k_of_b, 2, 8) &&
        !SIM(cublasLtMatrixLayoutCreate)(&c, CUDA_R_32F, 8, 2, 8) &&
        !SIM(cublasLtMatmulPreferenceCreate)(&preference) &&
        !SIM(cublasLtMatmulAlgoGetHeuristic)(handle, desc, a, b, c, c, preference, 1, &best,
                                             &(int){ 0 }) &&
        !SIM(cublasLtMatmul)(handle, desc, &(float){ 1 }, on_gpu.x + products[_i].a_offset, a,
                             on_gpu.x, b, &(float){ 0 }, on_gpu.out, c, on_gpu.out, c, &best.algo,
                             on_gpu.out + products[_i].workspace_offset, 0, gpu->stream);
    if (is_queued) dc_device_download(&gpu->device, out, on_gpu.out, sizeof out);
    if (*products[_i].fault)
        CONTAINS(SIM(gpusim_fault)(), products[_i].fault);
    else
        ck_assert_str_eq(SIM(gpusim_fault)(), "");
    float want = 0; /* row 1, column 1, in column-major order */
    for (int k = 0; k < 8; k++)
        want = fmaf(x[8 * k + 1], x[8 + k], want);
    ck_assert_int_eq(out[9] == want, _i == 0);
}
END_TEST
#endif

#ifdef DC_HAVE_NCCL
#include <nccl.h>

static const char *const misuses[] = { "two ranks share a number or a GPU", "needs a group",
                                       "one call from every rank", "still in progress",
                                       "the id is not from ncclGetUniqueId" };

START_TEST(the_stand_in_for_nccl_is_strict)
{
    open_gpu();
    static dc_device *other;
    OK(dc_cuda_open(&other, _i == 0 ? 0 : 1, &err));
    ncclComm_t comms[2] = { 0 };
    ncclUniqueId id = { { 0 } };
    if (_i != 1) SIM(ncclGroupStart)();
    for (int rank = 0; rank < (_i == 4 ? 1 : 2); rank++) {
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        config.blocking = 0;
        dc_gpu_enter(rank ? (dc_gpu *)other : gpu);
        SIM(ncclCommInitRankConfig)(&comms[rank], _i == 2 ? 3 : 2, id, rank, &config);
    }
    ck_assert_int_eq(SIM(ncclGroupEnd)(), _i == 3 ? ncclInProgress : ncclInvalidUsage);
    SIM(ncclAllReduce)(on_gpu.x, on_gpu.out, N, ncclFloat32, ncclSum, comms[0], gpu->stream);
    CONTAINS(SIM(gpusim_fault)(), misuses[_i]);
}
END_TEST
#endif

void simulator_suite(TCase *tests)
{
    const char *why_not = why_no_simulator();
    tcase_add_checked_fixture(tests, use_simulator, NULL);
    ADD_UNLESS(why_not, a_planted_mistake_is_caught_under_every_schedule, 0, 4 * DC_COUNT(planted));
    ADD_UNLESS(why_not, correct_kernels_raise_no_alarm, 0, 1);
    ADD_UNLESS(why_not, contraction_shows_in_the_bits, 0, 1);
    ADD_UNLESS(why_not, float_atomics_vary_and_fail_the_build_check, 0, 1);
    ADD_UNLESS(why_not, a_count_that_would_overflow_is_refused, 0, 3);
    ADD_UNLESS(why_not, a_bad_launch_is_caught, 0, 4);
    ADD_UNLESS(why_not, the_source_of_an_upload_can_be_reused_even_if_it_is_pinned, 0, 1);
    ADD_UNLESS(why_not, dynamic_shared_memory_has_the_size_of_its_launch, 0,
               DC_COUNT(dynamic_sizes));
    ADD_UNLESS(why_not, nothing_runs_until_something_waits, 0, 1);
    ADD_UNLESS(why_not, an_instruction_gives_the_manuals_value, 0, DC_COUNT(instructions));
    if (!why_not && is_dealt_here())
        tcase_add_test_raise_signal(tests, the_host_cannot_follow_a_device_pointer, SIGSEGV);
#ifdef DC_HAVE_CUBLAS
    ADD_UNLESS(why_not, the_stand_in_for_cublas_is_strict, 0, DC_COUNT(products));
#endif
#ifdef DC_HAVE_NCCL
    ADD_UNLESS(why_not, the_stand_in_for_nccl_is_strict, 0, DC_COUNT(misuses));
#endif
}
#endif
