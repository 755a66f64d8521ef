/* family.h: all that sets one architecture apart from another, as a row of data. */
#ifndef DC_FAMILY_H
#define DC_FAMILY_H

#include <stdbool.h>

typedef struct dc_builder dc_builder;

/* The module that holds the weight and bias of the taps of one name; %d is the layer. A list of
 * these ends with a NULL. */
typedef struct {
    const char *tap, *module;
} dc_module;

const char *dc_module_of(const dc_module *modules, const char *tap); /* or NULL */

/* The builders. Each makes a family's whole graph, in the words of builder.h. */
void dc_build_decoder(dc_builder *b);

typedef enum {
    DC_QKV_APART,
    DC_QKV_STACKED, /* one matrix: all of Q, then K, then V */
    DC_QKV_BY_HEAD, /* one matrix: Q, K and V of the first head, then of the next */
} dc_qkv_layout;

/* Which layers have a sliding window, where config.json turns one on and has no `layer_types`. */
typedef enum { DC_WINDOW_ALL, DC_WINDOW_LATE, DC_WINDOW_EARLY_EVEN } dc_window_rule;

/* Where a layer's experts are. Each is a module BLOCK.experts.N.PART, or all are in the two tensors
 * BLOCK.experts.gate_up_proj and BLOCK.experts.down_proj. */
typedef struct {
    const char *blocks[2]; /* spellings; %d is the layer */
    const char *parts[3];  /* gate, up and down */
    bool among_chosen;     /* their weights add up to 1, unless config.json has a key for it */
} dc_expert_names;

typedef struct {
    const char *model_type;
    const char *architecture; /* the class in transformers that we compute */

    /* A JSON object: each key of config.json that the family has, with transformers' default. */
    const char *defaults;

    void (*build)(dc_builder *b);

    const char *prefix; /* of modules; a checkpoint may leave it out, and the head never has it */
    const dc_module *modules;
    const char *position_table; /* learned positions, in place of RoPE */

    const dc_expert_names *experts; /* or NULL */

    dc_window_rule windows;
    dc_qkv_layout qkv;
    bool transposed; /* linear layers are stored [in, out] */
    bool layer_norm; /* not RMS norm */
    bool qk_norm;
    bool post_norms; /* a block's result is normalised before it joins the stream */
    bool qkv_bias, out_bias, mlp_bias; /* unless config.json has a key for it */
} dc_family;

extern const dc_family dc_families[];
extern const int dc_n_families;

#endif
