/* trace.h: one request's tensors, in a safetensors file that any engine can write. It is mapped,
 * and read a row at a time, as a track. docs/formats.md has the format. */
#ifndef DC_TRACE_H
#define DC_TRACE_H

#include "base/safetensors.h"
#include "harness/recording/track.h"

enum { DC_TRACE_FORMAT = 1 };

typedef struct {
    const dc_stored_tensor *rows, *positions; /* the second is NULL if it has all rows */
} dc_trace_tap;

/* It must stay where it was opened. */
typedef struct {
    dc_track track;
    dc_safetensors file;
    dc_graph graph;     /* a tap's dtype is the one that it is stored in */
    dc_trace_tap *taps; /* as the graph has them */
    dc_generate generate;
    float *row;
    uint64_t *keys; /* of the fingerprint */
    size_t n_read;  /* elements, since the file's pages were last let go */
} dc_trace;

/* A trace that opens has been checked whole. Close `out` whether or not this succeeds. */
dc_status dc_trace_open(dc_trace *out, const char *path, dc_error *err);
void dc_trace_close(dc_trace *trace); /* accepts a zeroed one */

/* The output that it shows, as result/output.h reads it, with its path as "trace" and its number of
 * "positions"; and that of each trace at a path. The caller releases *out even after a failure. */
json_t *dc_trace_answer(const dc_trace *trace);
dc_status dc_traces_load_answers(json_t **out, const char *path, dc_error *err);

int dc_top_token(const float *logits, int vocab, float *margin);
double dc_logprob(const float *logits, int vocab, int token, double temperature);

/* Writes each row that has its values. `engine` goes into the metadata. */
dc_status dc_trace_write(const char *path, const dc_track *track, const char *engine,
                         dc_error *err);

#endif
