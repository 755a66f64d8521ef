/* engine.h: a model, loaded and serving. Submit sequences and call dc_engine_step until they have
 * finished; after each step, dc_engine_last_step tells what it computed. */
#ifndef DC_ENGINE_H
#define DC_ENGINE_H

#include "engine/debug/auditor.h"
#include "engine/exec/tuning.h"
#include "engine/model/model.h"
#include "engine/resident.h"
#include "engine/serve/scheduler.h"

typedef struct {
    dc_engine_settings settings;
    int n_pages;     /* of the KV cache */
    int n_positions; /* in the longest sequence */
    bool unrecorded; /* only to measure what recording costs */
    dc_observer observer;
    const dc_audit_options *audit; /* or NULL */
    dc_tuning_source tuning;
    const dc_tokenizer *tokenizer; /* for stop strings; borrowed */
    bool fills;                    /* all device memory with `fill_byte` before its first use */
    int fill_byte;
    dc_resident *resident; /* has the weights, or keeps them for the next engine; may be NULL */
} dc_engine_options;

typedef struct {
    const dc_slice *slices; /* in the order of their rows */
    int n_slices, n_rows;
    const dc_batch *batch;
    const uint64_t *fingerprints; /* see dc_pass */
    const dc_plan *plans;
    const dc_anomaly *anomalies;
    int n_anomalies;
} dc_step;

typedef struct dc_engine dc_engine;

/* `model` must outlive the engine. */
dc_status dc_engine_new(dc_engine **out, const dc_model *model, const dc_engine_options *options,
                        dc_error *err);
void dc_engine_free(dc_engine *engine); /* accepts NULL */

void dc_engine_submit(dc_engine *engine, dc_sequence *sequence);
void dc_engine_cancel(dc_engine *engine, dc_sequence *sequence);
int dc_engine_n_unfinished(const dc_engine *engine);

dc_status dc_engine_step(dc_engine *engine, dc_error *err);

/* Valid until the next step, or until one of its sequences is freed. An observer may read the
 * slices and the batch of the step that is under way. */
dc_step dc_engine_last_step(const dc_engine *engine);

const dc_placement *dc_engine_placement(const dc_engine *engine);

const dc_scheduler *dc_engine_scheduler(const dc_engine *engine);
const dc_auditor *dc_engine_auditor(const dc_engine *engine); /* or NULL */
json_t *dc_engine_tuning(const dc_engine *engine); /* the tuning file in use, or NULL; borrowed */
json_t *dc_engine_export_tuning(const dc_engine *engine); /* as it would save that; or NULL */

#endif
