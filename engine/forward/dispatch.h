/* dispatch.h: the words that the forward pass is written in. Each computes the model's next tap on
 * every rank: it picks the plan, runs the op and records the result. Tensors go by their tap's
 * kind, and each call returns the kind that it made. */
#ifndef DC_DISPATCH_H
#define DC_DISPATCH_H

#include "engine/forward/ranks.h"

void dc_dispatch_inputs(dc_pass *p); /* uploads the batch */

dc_tap_kind dc_dispatch_embed(dc_pass *p);
dc_tap_kind dc_dispatch_norm(dc_pass *p, dc_tap_kind out, dc_tap_kind x);
dc_tap_kind dc_dispatch_linear(dc_pass *p, dc_tap_kind out, dc_tap_kind x);
dc_tap_kind dc_dispatch_rope(dc_pass *p, dc_tap_kind out, dc_tap_kind x);
dc_tap_kind dc_dispatch_cache(dc_pass *p, dc_tap_kind k, dc_tap_kind v);
dc_tap_kind dc_dispatch_attention(dc_pass *p, dc_tap_kind q);
dc_tap_kind dc_dispatch_activate(dc_pass *p,
                                 dc_tap_kind out); /* of the `up`, and `gate`, before it */
dc_tap_kind dc_dispatch_add(dc_pass *p, dc_tap_kind out, dc_tap_kind a, dc_tap_kind b);

dc_tap_kind dc_dispatch_copy(dc_pass *p, dc_tap_kind out, dc_tap_kind x);

/* From `router_logits`: `router_experts` and `router_weights`. */
void dc_dispatch_route(dc_pass *p);
dc_tap_kind dc_dispatch_combine(dc_pass *p, dc_tap_kind out, dc_tap_kind weights, dc_tap_kind y);

/* Logits for the batch's outputs, gathered on rank 0, and the top of each row. */
void dc_dispatch_head(dc_pass *p, dc_tap_kind x);

#endif
