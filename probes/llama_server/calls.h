/* calls.h: what is known of a kernel's call, and what two calls say of why their bits differ. */
#ifndef DC_LLAMA_CALLS_H
#define DC_LLAMA_CALLS_H

#include "probes/llama_server/recorder.h"

typedef struct {
    int32_t step, kernel;
    int32_t n_rows; /* of activations; for attention, in each stream */
    char backend[32];
    char dtype[16];   /* of the weights, or of the cached keys */
    char shapes[256]; /* JSON: each operand's, outermost first */
} dc_call;

dc_call dc_call_of(const dc_recorder *r, const dc_node *node);

/* In a file beside the recording, since that and the server may be gone when a call is explained.
 */
void dc_call_keep(dc_recorder *r, const dc_call *call);

typedef struct {
    const char *recording, *label;
    int step;
} dc_side;

/* Appends the fields of the reply to `explain`. */
void dc_calls_explain(FILE *reply, const dc_side sides[2]);

#endif
