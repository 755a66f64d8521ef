/* envelope.h: the audit's bounds, widened for an engine whose plans we cannot know. It may round
 * weights and intermediates to its dtype, keep a narrow KV cache, and sum in any order. Where many
 * roundings add up, the bound is statistical. docs/engines.md lists the envelopes. */
#ifndef DC_ENVELOPE_H
#define DC_ENVELOPE_H

#include "engine/audit/recompute.h"

typedef struct {
    dc_call call;
    double unit;      /* of one rounding, in the narrowest type that the engine's ops use */
    double kv_unit;   /* the same inside attention */
    double floor;     /* the most that a rounding moves a subnormal */
    bool sums_narrow; /* attention in fp16 may keep its running sum in that type too */
} dc_envelope;

/* `kv_dtype` is -1 if the engine names none. */
dc_envelope dc_envelope_of(const dc_model *model, int tap, dc_dtype dtype, int kv_dtype);

/* As in recompute.h. Experts that nearly tie may come in any order, so that op needs its `result`.
 */
void dc_envelope_row(dc_exact *out, const dc_envelope *e, const dc_operands *row,
                     const float *result);
dc_exact dc_envelope_product(dc_columns *kept, const dc_envelope *e, const dc_operands *row,
                             int column);
void dc_envelope_attention(dc_exact *out, const dc_envelope *e, const dc_head *head);

double dc_rounding_unit(dc_dtype dtype);

#endif
