#include "engine/placement.h"

#include "engine/spread.h"
#include "kernels/check/check.h"
#include "kernels/cuda/cuda.h"

static dc_status add_gpu(dc_placement *p, int ordinal, dc_error *err)
{
    dc_device *device;
    DC_TRY(dc_cuda_open(&device, ordinal, err));
    DC_PUSH(p->devices, device);
    return DC_OK;
}

/* Having no usable GPU is a reason for the CPU; having one that fails is an error. */
static dc_status choose_backend(dc_placement *p, int *n_gpus, const dc_engine_settings *s,
                                dc_error *err)
{
    dc_status st = s->backend == DC_BACKEND_CPU ? DC_NOT_FOUND : dc_cuda_count(n_gpus, err);
    if (st == DC_ERROR)
        return dc_fail(err, "%s; to run without it, set engine.backend to cpu", err->message);
    if (st == DC_OK) st = add_gpu(p, s->world ? s->world->local_rank % *n_gpus : 0, err);
    if (st == DC_ERROR) return st;
    if (st != DC_OK && s->backend == DC_BACKEND_CUDA)
        return dc_fail(err, "backend is cuda, but %s", err->message);
    if (s->backend != DC_BACKEND_AUTO)
        p->reason = dc_strdup("the scenario asks for it");
    else
        p->reason = st == DC_OK
                        ? dc_format("the driver offers %d GPU%s", *n_gpus, dc_plural(*n_gpus))
                        : dc_strdup(err->message);
    if (st == DC_OK) return DC_OK;

    dc_device *cpu;
    *n_gpus = 0;
    int threads =
        s->world && !s->threads ? dc_cpu_default_threads(s->world->local_size) : s->threads;
    DC_TRY(dc_cpu_open(&cpu, s->isa, threads, err));
    DC_PUSH(p->devices, cpu);
    return DC_OK;
}

static dc_status choose_collectives(dc_placement *p, int n_gpus, const dc_engine_settings *s,
                                    dc_error *err)
{
    if (s->collectives == DC_COMM_MPI) return dc_spread_connect(p, n_gpus, s, err);
    char version[32];
    bool wants_nccl =
        s->tp > 1 && (s->collectives == DC_COMM_NCCL || (s->collectives == DC_COMM_AUTO && n_gpus));
    if (wants_nccl && s->tp > n_gpus)
        dc_error_set(err, "NCCL needs a GPU for each of the %d ranks, and this run has %d", s->tp,
                     n_gpus);
    else if (wants_nccl && dc_nccl_version(version, err) == DC_OK) {
        while (p->devices.n < s->tp)
            DC_TRY(add_gpu(p, p->devices.n, err));
        return dc_comm_nccl(&p->comm, p->devices.at, s->tp, s->timeout / 2.0, err);
    }
    if (wants_nccl && s->collectives == DC_COMM_NCCL)
        return dc_fail(err, "collectives is nccl, but %s", err->message);
    if (wants_nccl)
        DC_PUSH(p->notes,
                dc_format("%d ranks share one GPU, on local collectives: %s", s->tp, err->message));
    p->comm = dc_comm_local(p->devices.at[0], s->tp);
    return DC_OK;
}

/* The simulator's stand-in for cuBLAS has nothing to teach, so it runs only when it is asked for.
 * To name a family of tensor cores is to ask for our own kernels. */
static dc_status choose_matmul(dc_placement *p, bool on_gpu, const dc_engine_settings *s,
                               dc_error *err)
{
    bool by_default = s->matmul == DC_MATMUL_AUTO && !s->tensor_cores && on_gpu &&
                      !p->devices.at[0]->is_simulated;
    p->vendor_matmul = dc_is_tuned(dc_engine_numerics(s), DC_OP_MATMUL) &&
                       (by_default || s->matmul == DC_MATMUL_VENDOR);
    for (int i = 0; p->vendor_matmul && i < p->devices.n; i++)
        if (p->devices.at[i]->backend->open_vendor(p->devices.at[i], err) != DC_OK)
            return dc_fail(err,
                           "the vendor's matmul cannot be used, so set engine.matmul to 'own': %s",
                           err->message);
    return DC_OK;
}

static dc_status check_tensor_cores(const dc_placement *p, const dc_engine_settings *s,
                                    dc_error *err)
{
    const char *wanted = dc_tensor_cores_names[s->tensor_cores];
    if (s->dtype == DC_FP32)
        return dc_fail(
            err,
            "tensor_cores is %s, but tensor cores take no fp32; set engine.dtype to fp16 or bf16",
            wanted);
    for (int i = 0; i < p->devices.n; i++) {
        const dc_device *d = p->devices.at[i];
        if (dc_device_has(d, s->tensor_cores)) continue;
        return dc_fail(err,
                       "tensor_cores is %s, but those of %s (%s) are %s; with "
                       "engine.backend set to cpu, the CPU gives the bits of either",
                       wanted, d->name, d->kernels,
                       d->families ? dc_tensor_cores_names[dc_device_family(d)]
                                   : "of no family that detcheck knows");
    }
    return DC_OK;
}

static dc_status check_briefly(const dc_placement *p, dc_numerics numerics, dc_error *err)
{
    for (int i = 0; i < p->devices.n; i++)
        DC_TRY(dc_check_briefly(p->devices.at[i], numerics, p->vendor_matmul, err));
    bool is_connected = p->devices.n > 1 || p->comm->own.count < p->comm->n_ranks;
    return is_connected ? dc_check_collectives(p->comm, numerics.dtype, err) : DC_OK;
}

dc_status dc_placement_open(dc_placement *out, const dc_engine_settings *settings, dc_error *err)
{
    int n_gpus = 0;
    *out = (dc_placement){ 0 };
    DC_TRY(choose_backend(out, &n_gpus, settings, err));
    DC_TRY(choose_collectives(out, n_gpus, settings, err));
    DC_TRY(choose_matmul(out, n_gpus > 0, settings, err));
    if (settings->tensor_core_attention && !settings->tensor_cores)
        return dc_fail(err, "tensor_core_attention needs a family of tensor cores; set "
                            "engine.tensor_cores to ampere or hopper");
    if (settings->tensor_cores) DC_TRY(check_tensor_cores(out, settings, err));
    if (out->devices.at[0]->is_unproven &&
        check_briefly(out, dc_engine_numerics(settings), err) != DC_OK)
        return dc_fail(err,
                       "%s failed the check before its first use, so its results would mean "
                       "nothing; see 'detcheck doctor'. %s",
                       out->devices.at[0]->name, err->message);
    return DC_OK;
}

void dc_placement_release(dc_placement *p)
{
    if (p->comm) p->comm->calls->close(p->comm);
    for (int i = 0; i < p->devices.n; i++)
        dc_device_close(p->devices.at[i]);
    free(p->devices.at);
    json_decref(p->processes);
    free(p->reason);
    dc_strings_free(&p->notes);
}
