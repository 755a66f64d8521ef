#include "base/version.h"
#include "harness/cli/cli.h"
#include "kernels/check/check.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cuda/cuda.h"

static const char usage[] =
    "Usage: detcheck doctor\n"
    "\n"
    "Lists the devices and libraries at hand, and checks every kernel on each: its bits against\n"
    "the scalar reference, and its error against fp64.\n"
    "\n"
    "Exit status: 0 all checks passed; 1 some failed; 2 a device could not be opened.\n";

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

static void check_vendor(tally *total, dc_device *device)
{
    dc_error err;
    bool is_open = device->backend->open_vendor(device, &err) == DC_OK;
    say(device->failed ? "ERROR" : "vendor", is_open ? device->vendor : err.message);
    total->has_errors |= device->failed;
    if (is_open) check_kernels(total, device, true);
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
    check_vendor(total, device);
    dc_device_close(device);
}

static void examine_nccl(tally *total, dc_device *const *gpus, int n_gpus)
{
    char version[32];
    dc_error err;
    dc_comm *comm;
    bool is_there = dc_nccl_version(version, &err) == DC_OK;
    printf("\n%s, for %d GPU%s\n", is_there ? version : err.message, n_gpus, dc_plural(n_gpus));
    if (is_there && opened(total, dc_comm_nccl(&comm, gpus, n_gpus, NCCL_DEADLINE_S, &err), &err))
        check_collectives(total, comm);
}

static void examine_gpus(tally *total)
{
    dc_device *gpus[DC_MAX_RANKS];
    int n_offered, n_gpus = 0;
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
        say("", gpu->details);
        say("tensor cores", dc_device_family(gpu) ? dc_tensor_cores_names[dc_device_family(gpu)]
                                                  : "of no family that detcheck knows");
        check_kernels(total, gpu, false);
        check_collectives(total, dc_comm_local(gpu, 5));
        check_vendor(total, gpu);
        n_gpus++;
    }
    if (n_gpus) examine_nccl(total, gpus, n_gpus);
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

int dc_command_doctor(int argc, char **argv)
{
    if (argc > 1 && !dc_streq(argv[1], "--help") && !dc_streq(argv[1], "-h"))
        return dc_cli_error("doctor takes no arguments");
    if (argc > 1) {
        fputs(usage, stdout);
        return DC_EXIT_PASSED;
    }
    tally total = { 0 };
    puts("detcheck " DC_VERSION);
    examine_cpu(&total);
    examine_gpus(&total);
    examine_mpi();
    printf("\n%d checks passed, %d failed\n", total.n_passed, total.n_failed);
    return total.has_errors ? DC_EXIT_ERROR : total.n_failed ? DC_EXIT_FAILED : DC_EXIT_PASSED;
}
