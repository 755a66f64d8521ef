/* envelope.h: the audit's bounds, widened for an engine whose plans we cannot know. It may round
 * weights and intermediates to its dtype, keep a narrow KV cache, and sum in any order. Where many
 * roundings add up, the bound is statistical. docs/audit.md lists the envelopes. */
#ifndef DC_ENVELOPE_H
#define DC_ENVELOPE_H

#include "audit/recompute.h"

/* A rounding to fp8 moves x by at most unit * |x| + floor * scale. Zeroed is none. */
typedef struct {
    double unit, floor, scale;
} dc_quantiser;

dc_quantiser dc_quantiser_of(int format, double scale); /* none unless the format is fp8 */

typedef struct {
    double unit;      /* of one rounding, in the narrowest type that the engine's ops use */
    double kv_unit;   /* the same inside attention */
    double floor;     /* the most that a rounding moves a subnormal */
    bool sums_narrow; /* attention in fp16 may keep its running sum in that type too */

    /* fp8 is too coarse for the margins that the above get, and is charged apart from them. */
    dc_quantiser cache;  /* of attention's operands */
    dc_quantiser result; /* of this op's own */
} dc_envelope;

/* `kv_dtype` is any format, or -1 if the engine names none. */
dc_envelope dc_envelope_of(dc_dtype dtype, int kv_dtype, double kv_scale);

/* How much of a key, which is part 0, or of a value an fp8 cache cuts off at the model's scale. */
double dc_envelope_clipped(const dc_envelope *e, const dc_tap *cache, int part, double x);

/* The call that an envelope widens: in fp32, so that weights are as the checkpoint has them, and in
 * one lane, the worst order. */
dc_call dc_envelope_call(const dc_graph *graph, int tap);

/* Widens what dc_recompute_row gave. Experts that nearly tie may come in any order, so that op
 * needs its `result`. */
void dc_envelope_widen(dc_exact *exact, const dc_envelope *e, const dc_call *call,
                       const dc_operands *row, const float *result);

/* `doubts` is NULL, or has how far each of the engine's inputs may be from that of `factors`. */
dc_exact dc_envelope_product(const dc_envelope *e, dc_factors factors, const float *doubts,
                             int n_terms);
void dc_envelope_attention(dc_exact *out, const dc_envelope *e, const dc_head *head);
dc_exact dc_envelope_stored(const dc_envelope *e, dc_exact result); /* the last step for each op */

double dc_rounding_unit(dc_dtype dtype);

#endif
