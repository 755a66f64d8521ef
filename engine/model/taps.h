/* taps.h: a tap is a named tensor with one row for each position. A model's taps, in order of
 * execution, are the vocabulary of recordings, goldens and findings. */
#ifndef DC_TAPS_H
#define DC_TAPS_H

#include "base/mem.h"
#include "kernels/plan.h"

#include <stdbool.h>

typedef enum {
    DC_TAP_EMBED,
    /* In each layer: */
    DC_TAP_ATTN_NORM,
    DC_TAP_Q,
    DC_TAP_K,
    DC_TAP_V,
    DC_TAP_Q_NORM,
    DC_TAP_K_NORM,
    DC_TAP_Q_ROPE,
    DC_TAP_K_ROPE,
    DC_TAP_KV_CACHE,
    DC_TAP_ATTN,
    DC_TAP_ATTN_OUT,
    DC_TAP_ATTN_RESIDUAL,
    DC_TAP_MLP_NORM,
    DC_TAP_GATE,
    DC_TAP_UP,
    DC_TAP_ACT, /* in a layer with experts, these three are the shared expert's */
    DC_TAP_ROUTER_LOGITS,
    DC_TAP_ROUTER_EXPERTS,
    DC_TAP_ROUTER_WEIGHTS,
    DC_TAP_EXPERT_GATE,
    DC_TAP_EXPERT_UP,
    DC_TAP_EXPERT_ACT,
    DC_TAP_EXPERT_OUT,
    DC_TAP_EXPERTS,
    DC_TAP_SHARED_OUT,
    DC_TAP_SHARED_GATE,
    DC_TAP_SHARED_EXPERT,
    DC_TAP_MLP_OUT,
    DC_TAP_OUT,
    /* After the last: */
    DC_TAP_FINAL_NORM,
    /* Only for the rows that predict a token: */
    DC_TAP_LOGITS,
    DC_TAP_SCORES,
    DC_TAP_TOKEN,
    DC_N_TAP_KINDS,
} dc_tap_kind;

enum { DC_MAX_INPUTS = 2 };

typedef struct {
    char name[40]; /* "layers.3.q" */
    dc_tap_kind kind;
    int layer; /* or -1 */
    int width;
    int n_parts; /* of equal width: K and V in `kv_cache`, or one for each routed expert; else 1 */
    dc_op op;
    int inputs[DC_MAX_INPUTS]; /* the taps whose row of the same position it reads, or -1 */
} dc_tap;

typedef DC_LIST(dc_tap) dc_taps;

typedef struct dc_config dc_config;
dc_taps dc_taps_of(const dc_config *config); /* the caller frees .at */

/* The kind, layer and usual op of a tap by its name. False if no model has such a tap. */
bool dc_tap_parse(dc_tap *out, const char *name);

static inline bool dc_tap_is_output(dc_tap_kind kind)
{
    return kind >= DC_TAP_LOGITS;
}

static inline bool dc_tap_is_routed(dc_tap_kind kind)
{
    return kind >= DC_TAP_EXPERT_GATE && kind <= DC_TAP_EXPERT_OUT;
}

static inline int dc_tap_part_width(const dc_tap *tap)
{
    return tap->width / tap->n_parts;
}

#endif
