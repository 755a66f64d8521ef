/* engine.h: a model, loaded and serving. Submit sequences and call dc_engine_step until they have
 * finished; after each step, dc_engine_last_step tells what it computed. */
#ifndef DC_ENGINE_H
#define DC_ENGINE_H

#include "engine/forward/pass.h"
#include "engine/serve/scheduler.h"
#include "kernels/cpu/cpu.h"

typedef enum { DC_BACKEND_AUTO, DC_BACKEND_CPU, DC_BACKEND_CUDA } dc_backend_choice;
typedef enum { DC_COMM_AUTO, DC_COMM_LOCAL, DC_COMM_NCCL } dc_comm_choice;

/* The keys of a scenario's `engine`. Choices are ints, so that one table can read them all. */
typedef struct {
    int backend;     /* dc_backend_choice */
    int isa;         /* dc_isa */
    int collectives; /* dc_comm_choice */
    int dtype;       /* dc_dtype */
    int tuned;       /* `numerics` */
    unsigned pin;    /* bit 1 << op for each op that stays invariant */
    int batch, tp;
    int threads;       /* 0 chooses */
    int prefill_chunk; /* 0 for whole prompts */
} dc_engine_settings;

typedef struct {
    dc_engine_settings settings;
    int n_pages;     /* of the KV cache */
    int n_positions; /* in the longest sequence */
    bool unrecorded; /* only to measure what recording costs */
    dc_observer observer;
} dc_engine_options;

typedef struct {
    const dc_slice *slices; /* in the order of their rows */
    int n_slices, n_rows;
    const dc_batch *batch;
    const uint64_t *fingerprints; /* see dc_pass */
    const dc_plan *plans;
} dc_step;

typedef struct dc_engine dc_engine;

dc_numerics dc_engine_numerics(const dc_engine_settings *settings);

/* `model` must outlive the engine. */
dc_status dc_engine_new(dc_engine **out, const dc_model *model, const dc_engine_options *options,
                        dc_error *err);
void dc_engine_free(dc_engine *engine); /* accepts NULL */

void dc_engine_submit(dc_engine *engine, dc_sequence *sequence);
void dc_engine_cancel_all(dc_engine *engine);
int dc_engine_n_unfinished(const dc_engine *engine);

dc_status dc_engine_step(dc_engine *engine, dc_error *err);

/* Valid until the next step, or until one of its sequences is freed. An observer may read the
 * slices and the batch of the step that is under way. */
dc_step dc_engine_last_step(const dc_engine *engine);

const dc_comm *dc_engine_comm(const dc_engine *engine); /* its ranks and their devices */

#endif
