#include "base/version.h"
#include "harness/cli/cli.h"
#include "kernels/check/check.h"
#include "kernels/check/mma_probe.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cuda/cuda.h"

#include <getopt.h>

static const char usage[] =
    "Usage: detcheck doctor [--only PART] [--save FILE]\n"
    "\n"
    "Lists the devices and libraries at hand, and checks every kernel on each: its bits against\n"
    "the scalar reference, and its error against fp64.\n"
    "\n"
    "  --only PART  check only 'cpu', 'gpu', or 'tensor-cores', which is the GPUs' bare\n"
    "               instructions against detcheck's model of them\n"
    "  --save FILE  write those instructions' operands and raw results, as safetensors\n"
    "\n"
    "Exit status: 0 all checks passed; 1 some failed; 2 a device could not be opened.\n";

typedef enum { CPU, GPU, TENSOR_CORES, EVERYTHING } part;
static const char *const part_names[] = { "cpu", "gpu", "tensor-cores", NULL };

typedef struct {
    part only;
    const char *save;
} request;

enum { MAX_FAILURES_SHOWN = 5, NCCL_DEADLINE_S = 120 };

typedef struct {
    int n_passed, n_failed;
    bool has_errors;
} tally;

static void say(const char *label, const char *text)
{
    dc_progress_show(dc_cli_progress(), NULL, 1);
    printf("  %-12s %s\n", label, text);
    fflush(stdout);
}

static void conclude(tally *total, const char *label, tally own)
{
    char text[64];
    snprintf(text, sizeof text, own.n_failed ? "%d checks passed, %d FAILED" : "%d checks passed",
             own.n_passed, own.n_failed);
    say(label, text);
    total->n_passed += own.n_passed;
    total->n_failed += own.n_failed;
}

static void count(tally *t, dc_status st, const dc_error *err)
{
    t->n_passed += st == DC_OK;
    if (st != DC_OK && t->n_failed++ < MAX_FAILURES_SHOWN) say("FAILED", err->message);
}

static void check_kernels(tally *total, dc_device *device, bool of_vendor)
{
    const char *label = of_vendor ? "vendor" : device->kernels;
    tally own = { 0 };
    for (int i = 0; i < dc_n_cases && !device->failed; i++) {
        if (of_vendor != (bool)(dc_cases[i].flags & DC_CASE_VENDOR)) continue;
        dc_progress_show(dc_cli_progress(), label, (double)i / dc_n_cases);
        dc_error err;
        for (dc_dtype dtype = DC_FP32; dtype <= DC_BF16 && !device->failed; dtype++)
            if (dc_case_applies(&dc_cases[i], device, dtype))
                count(&own, dc_check_case(device, &dc_cases[i], dtype, &err), &err);
    }
    conclude(total, label, own);
}

static bool open_vendor(tally *total, dc_device *device)
{
    dc_error err;
    bool is_open = device->backend->open_vendor(device, &err) == DC_OK;
    say(device->failed ? "ERROR" : "vendor", is_open ? device->vendor : err.message);
    total->has_errors |= device->failed;
    return is_open;
}

/* Closes `comm`. */
static void check_collectives(tally *total, dc_comm *comm)
{
    tally own = { 0 };
    dc_error err;
    for (dc_dtype dtype = DC_FP32; dtype <= DC_BF16; dtype++)
        count(&own, dc_check_collectives(comm, dtype, &err), &err);
    conclude(total, comm->calls->name, own);
    comm->calls->close(comm);
}

/* False, with a message, if opening failed. What is merely too old is no error. */
static bool opened(tally *total, dc_status st, const dc_error *err)
{
    if (st != DC_OK) say(st == DC_ERROR ? "ERROR" : "not used", err->message);
    total->has_errors |= st == DC_ERROR;
    return st == DC_OK;
}

static void examine_cpu(tally *total)
{
    dc_device *device;
    dc_error err;
    if (!opened(total, dc_cpu_open(&device, DC_ISA_AUTO, 0, &err), &err)) return;
    printf("\nCPU: %s, %d threads\n", device->name, device->n_threads);
    for (dc_isa isa = DC_ISA_SCALAR; dc_isa_names[isa]; isa++) {
        dc_device *variant;
        if (!dc_cpu_supports(isa) || !opened(total, dc_cpu_open(&variant, isa, 0, &err), &err))
            continue;
        check_kernels(total, variant, false);
        dc_device_close(variant);
    }
    check_collectives(total, dc_comm_local(device, 5));
    if (open_vendor(total, device)) check_kernels(total, device, true);
    dc_device_close(device);
}

static void check_tensor_cores(tally *total, dc_mma_results *results, dc_device *gpu, int ordinal)
{
    dc_tensor_cores family = dc_device_family(gpu);
    say("tensor cores",
        family ? dc_tensor_cores_names[family] : "of no family that detcheck knows");
    tally own = { 0 };
    dc_error err;
    for (int i = 0; i < dc_n_mma_probes && !gpu->failed; i++) {
        dc_status st = dc_mma_probe(results, gpu, ordinal, DC_MMA_SYNC, i, family, &err);
        if (family || st != DC_OK) count(&own, st, &err);
    }
    if (family || own.n_failed) conclude(total, dc_mma_instruction_names[DC_MMA_SYNC], own);
}

/* No kernel of ours uses wgmma, so other bits are news and no failure. */
static void compare_wgmma(dc_mma_results *results, dc_device *gpu, int ordinal)
{
    const char *label = dc_mma_instruction_names[DC_WGMMA];
    bool is_equal = true;
    dc_error err;
    for (int i = 0; i < dc_n_mma_probes && !gpu->failed; i++) {
        if (dc_mma_probe(results, gpu, ordinal, DC_WGMMA, i, DC_HOPPER, &err) == DC_OK) continue;
        say(label, err.message);
        is_equal = false;
    }
    say(label,
        is_equal ? "has the bits of the model" : "differs from the model; no kernel uses it");
}

static void compare_vendor(tally *total, dc_device *gpu)
{
    dc_vendor_match match = dc_mma_probe_vendor(gpu);
    char *text =
        dc_format("%d of %d outputs of a bf16 matmul in %d split%s have the bits of one pass "
                  "on %s tensor cores",
                  match.n_equal, match.n_outputs, match.n_splits, dc_plural(match.n_splits),
                  dc_tensor_cores_names[dc_device_family(gpu)]);
    say(gpu->failed ? "ERROR" : "vendor", gpu->failed ? gpu->error.message : text);
    total->has_errors |= gpu->failed;
    free(text);
}

static void examine_nccl(tally *total, dc_device *const *gpus, int n_gpus)
{
    char version[32];
    dc_error err;
    dc_comm *comm;
    bool is_there = dc_nccl_version(version, &err) == DC_OK;
    printf("\n%s, for %d GPU%s\n", is_there ? version : err.message, n_gpus, dc_plural(n_gpus));
    if (is_there && n_gpus == 1) say("", "with one GPU it only copies, so no collective is tested");
    if (is_there && opened(total, dc_comm_nccl(&comm, gpus, n_gpus, NCCL_DEADLINE_S, &err), &err))
        check_collectives(total, comm);
}

static void examine_gpu(tally *total, dc_mma_results *results, dc_device *gpu, int ordinal,
                        part only)
{
    say("", gpu->details);
    check_tensor_cores(total, results, gpu, ordinal);
    if (only != TENSOR_CORES) {
        check_kernels(total, gpu, false);
        check_collectives(total, dc_comm_local(gpu, 5));
    }
    if (!open_vendor(total, gpu)) return;
    if (only != TENSOR_CORES) check_kernels(total, gpu, true);
    if (gpu->families && !gpu->failed) compare_vendor(total, gpu);
}

static void examine_gpus(tally *total, dc_mma_results *results, part only)
{
    dc_device *gpus[DC_MAX_RANKS];
    int first = 0, n_offered, n_gpus = 0;
    dc_error err;
    dc_status counted = dc_cuda_count(&n_offered, &err);
    if (counted != DC_OK) {
        printf("\nGPU: %s %s\n", counted == DC_ERROR ? "ERROR:" : "none, since", err.message);
        total->has_errors |= counted == DC_ERROR;
        return;
    }
    for (int i = 0; i < DC_MIN(n_offered, DC_MAX_RANKS); i++) {
        dc_status st = dc_cuda_open(&gpus[n_gpus], i, &err);
        dc_device *gpu = gpus[n_gpus];
        printf("\nGPU %d: %s%s\n", i, gpu ? gpu->name : "",
               gpu && gpu->is_simulated ? " (SIMULATED)" : "");
        if (!opened(total, st, &err) || !gpu) continue;
        examine_gpu(total, results, gpu, i, only);
        if (n_gpus++ == 0) first = i;
    }
    if (n_gpus && only != TENSOR_CORES) examine_nccl(total, gpus, n_gpus);

    /* Last, since a fault in it would fail whatever the GPU did next. */
    if (n_gpus && dc_cuda_has_wgmma(gpus[0]) && !gpus[0]->failed) {
        printf("\nThe other instruction of GPU %d\n", first);
        compare_wgmma(results, gpus[0], first);
    }
    while (n_gpus)
        dc_device_close(gpus[--n_gpus]);
}

/* Nothing is started: under a cluster's scheduler, mpirun would take an allocation. */
static void examine_mpi(void)
{
    dc_error err;
    bool is_built = dc_world_check_build(&err) == DC_OK;
    printf("\nMPI: %s\n", is_built
                              ? "built in; a run with 'collectives: mpi' needs Open MPI's mpirun"
                              : err.message);
}

static dc_status read_arguments(request *out, int argc, char **argv, dc_error *err)
{
    static const struct option options[] = { { "only", required_argument, NULL, 'o' },
                                             { "save", required_argument, NULL, 's' },
                                             { 0 } };
    for (int option; (option = getopt_long(argc, argv, ":", options, NULL)) != -1;) {
        if (option == 's')
            out->save = optarg;
        else if (option != 'o')
            return dc_cli_bad_option(option, argv, "doctor", err);
        else if (dc_name_index(part_names, optarg) < 0)
            return dc_fail(err, "--only takes cpu, gpu or tensor-cores, not '%s'", optarg);
        else
            out->only = dc_name_index(part_names, optarg);
    }
    if (optind < argc)
        return dc_fail(err, "doctor takes only options; see 'detcheck doctor --help'");
    return DC_OK;
}

static dc_status save(const char *path, const dc_mma_results *results, dc_error *err)
{
    if (!results->n) return dc_fail(err, "no GPU was probed, so %s is not written", path);
    return dc_safetensors_save(path, results->at, results->n, err);
}

int dc_command_doctor(int argc, char **argv)
{
    if (dc_cli_help(argc, argv, usage)) return DC_EXIT_PASSED;
    request r = { EVERYTHING };
    dc_error err;
    if (read_arguments(&r, argc, argv, &err) != DC_OK) return dc_cli_error("%s", err.message);
    tally total = { 0 };
    dc_mma_results results = { 0 };
    puts("detcheck " DC_VERSION);
    if (r.only == EVERYTHING || r.only == CPU) examine_cpu(&total);
    if (r.only != CPU) examine_gpus(&total, &results, r.only);
    if (r.only == EVERYTHING) examine_mpi();
    printf("\n%d checks passed, %d failed\n", total.n_passed, total.n_failed);
    dc_status st = r.save ? save(r.save, &results, &err) : DC_OK;
    dc_mma_results_release(&results);
    if (st != DC_OK) return dc_cli_error("%s", err.message);
    if (!total.n_passed && !total.n_failed) return dc_cli_error("there was nothing to check");
    return total.has_errors ? DC_EXIT_ERROR : total.n_failed ? DC_EXIT_FAILED : DC_EXIT_PASSED;
}
