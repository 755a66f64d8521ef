/* recorder.h: writes our engine's steps as a stream. A sequence's tag is its request, unless that
 * is negative. */
#ifndef DC_RECORDER_H
#define DC_RECORDER_H

#include "engine/engine.h"
#include "harness/recording/stream.h"

typedef struct {
    FILE *file;
    const dc_graph *graph;
    int n_ranks;
    bool keeps_all; /* rows of any sequence may be inherited later */
    int n_steps;
    dc_anomaly_record anomalies[2]; /* of each kind, the one at the earliest tap; -1 for none */
} dc_recorder;

dc_recorder dc_recorder_begin(FILE *file, const dc_graph *graph,
                              const dc_engine_settings *settings);
dc_status dc_recorder_add(dc_recorder *recorder, const dc_step *step, dc_error *err);
void dc_recorder_end(const dc_recorder *recorder,
                     const dc_auditor *auditor); /* which may be NULL */

#endif
