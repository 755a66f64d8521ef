/* family.h: all that sets one architecture apart from another, as a row of data. */
#ifndef DC_FAMILY_H
#define DC_FAMILY_H

#include <stdbool.h>

typedef struct dc_builder dc_builder;

/* The module that holds the weight and bias of the taps of one name; %d is the layer. Taps that
 * share a module have its columns in their own order. A list of these ends with a NULL tap. */
typedef struct dc_module {
    const char *tap, *module;
    bool by_head;                   /* they take turns within each head */
    const struct dc_module *others; /* at the end: the list for the taps that this one lacks */
} dc_module;

const dc_module *dc_module_of(const dc_module *modules, const char *tap); /* or NULL */

/* The builders. Each makes a family's whole graph, in the words of builder.h. */
void dc_build_decoder(dc_builder *b);

/* Which layers have a sliding window, where config.json turns one on and has no `layer_types`. */
typedef enum {
    DC_WINDOW_ALL,
    DC_WINDOW_LATE,
    DC_WINDOW_EARLY_EVEN,
    DC_WINDOW_PERIODIC /* all but the last of each period */
} dc_window_rule;

/* Where a layer's experts are. Each is a module BLOCK.experts.N.PART, or all are in the two tensors
 * BLOCK.experts.gate_up_proj and BLOCK.experts.down_proj. */
typedef struct {
    const char *blocks[2];  /* spellings; %d is the layer */
    const char *parts[3];   /* gate, up and down */
    bool among_chosen;      /* their weights add up to 1, unless config.json has a key for it */
    bool may_be_transposed; /* the two tensors are [expert, in, out] unless their shape fits as it
                               is */
    bool is_interleaved;    /* they are [expert, in, out], and the gate has the even columns */
    bool has_biases;        /* as the router then has */
    const char *router;     /* after the block; NULL for ".gate" */
    bool is_shared_ungated; /* and it is BLOCK.shared_experts */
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
    bool counts_gate_and_up; /* in `intermediate_size` */
    bool has_mrope;          /* three positions a token, which are equal for text */
    bool transposed;         /* linear layers are stored [in, out] */
    bool layer_norm;         /* not RMS norm */
    bool norms_add_one;      /* to their weights */
    bool scales_embeddings;  /* by the root of their width */
    bool has_sinks;
    bool is_hybrid; /* some layers are delta nets, and attention's result has a gate */
    bool qk_norm;
    bool post_norms; /* a block's result is normalised before it joins the stream */

    /* The tracer for transformers has too few of its taps for our audit, so transformers itself
     * judges such traces. */
    bool is_traced_in_part;
    bool qkv_bias, out_bias, mlp_bias; /* unless config.json has a key for it */
} dc_family;

extern const dc_family dc_families[];
extern const int dc_n_families;

/* A multimodal checkpoint, whose `text_config` describes a model of one of the families. */
typedef struct {
    const char *model_type;
    const char *text_type; /* unless that has a `model_type` */
    bool tied;             /* unless config.json has a key for it */
} dc_wrapper;

extern const dc_wrapper dc_wrappers[];
extern const int dc_n_wrappers;

#endif
