/* settings.h: how an engine is to run: the keys of a scenario's `engine`. Choices are ints, so that
 * one table can read them all. */
#ifndef DC_ENGINE_SETTINGS_H
#define DC_ENGINE_SETTINGS_H

#include "engine/debug/faults/names.h"
#include "kernels/cpu/cpu.h"
#include "kernels/mpi/world.h"

typedef enum { DC_BACKEND_AUTO, DC_BACKEND_CPU, DC_BACKEND_CUDA } dc_backend_choice;
typedef enum { DC_COMM_AUTO, DC_COMM_LOCAL, DC_COMM_NCCL, DC_COMM_MPI } dc_comm_choice;
typedef enum { DC_MATMUL_AUTO, DC_MATMUL_OWN, DC_MATMUL_VENDOR } dc_matmul_choice;

typedef struct {
    int backend;      /* dc_backend_choice */
    int isa;          /* dc_isa */
    int collectives;  /* dc_comm_choice */
    int matmul;       /* dc_matmul_choice */
    int tensor_cores; /* dc_tensor_cores */
    int dtype;        /* dc_dtype */
    int tuned;        /* `numerics` */
    unsigned pin;     /* bit 1 << op for each op that stays invariant */
    int batch, tp;
    int threads;       /* 0 chooses */
    int prefill_chunk; /* 0 for whole prompts */
    int speculate;     /* the most tokens that a sequence drafts in a step */
    bool prefix_cache, autotune;
    bool cuda_graphs, tensor_core_attention, expert_parallel;
    bool has_fp8_cache;     /* `kv_dtype: fp8` */
    bool keeps_activations; /* `quantize_activations: false` */
    bool unfused;           /* `fusion: false` */
    int kv_blocks;          /* pages in the KV pool; 0 for as many as are needed */
    int timeout;            /* seconds that a step may take; a collective gets half */
    dc_fault_set faults;
    const dc_world *world; /* no key: under MPI, the processes that this one has joined */
} dc_engine_settings;

static inline dc_numerics dc_engine_numerics(const dc_engine_settings *settings)
{
    return (dc_numerics){ settings->tuned ? ~settings->pin : 0,
                          (dc_dtype)settings->dtype,
                          (dc_tensor_cores)settings->tensor_cores,
                          settings->tensor_core_attention,
                          settings->has_fp8_cache,
                          settings->keeps_activations,
                          settings->expert_parallel };
}

#endif
