/* observed.h: what an engine really did, as opposed to what it was asked to do. It is the evidence
 * that a variation took place. Only steps that hold a compared prompt count. */
#ifndef DC_OBSERVED_H
#define DC_OBSERVED_H

#include "engine/engine.h"

typedef struct {
    int n_steps;
    int n_mixed_steps; /* with both prefill and decode */
    int max_batch;     /* sequences in one step */
    int max_rows;
    int max_chunk; /* rows of one compared prompt in one step */
} dc_observed;

void dc_observed_add_step(dc_observed *observed, const dc_step *step);
json_t *dc_observed_to_json(const dc_observed *observed, const dc_engine *engine,
                            const dc_engine_settings *settings);

json_t *dc_environment_of(const dc_engine *engine);

#endif
