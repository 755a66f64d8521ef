/* family.h: all that sets one architecture apart from another, as a row of data. */
#ifndef DC_FAMILY_H
#define DC_FAMILY_H

#include "engine/model/taps.h"

typedef enum {
    DC_QKV_APART,
    DC_QKV_STACKED, /* one matrix: all of Q, then K, then V */
    DC_QKV_BY_HEAD, /* one matrix: Q, K and V of the first head, then of the next */
} dc_qkv_layout;

typedef struct {
    const char *model_type;
    const char *architecture; /* the class in transformers that we compute */

    /* A JSON object: each key of config.json that the family has, with transformers' default. */
    const char *defaults;

    /* The module that holds the weight and bias behind each tap; %d is the layer. A checkpoint may
     * leave out `prefix`, and the head never has it. */
    const char *prefix;
    const char *const *names;   /* by dc_tap_kind */
    const char *position_table; /* learned positions, in place of RoPE */

    dc_qkv_layout qkv;
    bool transposed; /* linear layers are stored [in, out] */
    bool layer_norm; /* not RMS norm */
    bool qk_norm;
    bool qkv_bias, out_bias, mlp_bias; /* unless config.json has a key for it */
} dc_family;

extern const dc_family dc_families[];
extern const int dc_n_families;

#endif
