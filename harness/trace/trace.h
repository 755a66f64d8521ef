/* trace.h: one request's tensors, in a safetensors file that any engine can write. It is mapped,
 * and read a row at a time. docs/formats.md has the format. */
#ifndef DC_TRACE_H
#define DC_TRACE_H

#include "base/safetensors.h"
#include "graph/names.h"

enum { DC_TRACE_FORMAT = 1 };

typedef struct {
    const char *name;
    bool is_known; /* or else `tap` has only its width */
    dc_tap tap;
    const dc_stored_tensor *rows, *positions; /* the second is NULL if it has all rows */
    int type;                                 /* a dc_dtype, or -1 for integers */
} dc_trace_tap;

typedef struct {
    dc_safetensors file;
    dc_ints tokens;
    DC_LIST(dc_trace_tap) taps; /* in order of execution; those that we do not know come last */
    dc_dtype dtype;             /* that the engine computed in */
    int kv_dtype;               /* or -1 */
    int n_prompt;               /* or 0 if the trace does not say */
} dc_trace;

/* A trace that opens has been checked whole. Close `out` whether or not this succeeds. */
dc_status dc_trace_open(dc_trace *out, const char *path, dc_error *err);
void dc_trace_close(dc_trace *trace);

const dc_trace_tap *dc_trace_find(const dc_trace *trace, const char *name); /* or NULL */

/* False if the tap, which may be NULL, lacks that row. */
bool dc_trace_row(float *out, const dc_trace_tap *tap, int position);

/* Above 2^24, integers can differ where their floats do not. Both taps must have that row. */
bool dc_trace_integers_differ(const dc_trace_tap *a, const dc_trace_tap *b, int position);

/* What it shows of the request's output, as in answer.h, with its path as "trace" and its number of
 * "positions"; and that of each trace at a path. The caller releases *out even after a failure. */
json_t *dc_trace_answer(const dc_trace *trace);
dc_status dc_traces_load_answers(json_t **out, const char *path, dc_error *err);

double dc_logprob(const float *logits, int vocab, int token, double temperature);

#endif
