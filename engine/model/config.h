/* config.h: config.json, in one spelling for all families. */
#ifndef DC_CONFIG_H
#define DC_CONFIG_H

#include "engine/load/checkpoint.h"
#include "engine/model/config_quantization.h"
#include "engine/model/family.h"
#include "graph/graph.h"

typedef struct {
    int window;        /* or 0 */
    bool slides;       /* even without a window, which matters to its RoPE */
    bool is_recurrent; /* a gated delta net, in place of attention */
    bool is_sparse;
} dc_layer;

/* Latent attention. A head's query and key have the rotary part first, which all keys share. */
typedef struct {
    int q_rank, kv_rank; /* 0 where there is no such projection */
    int rope_dim, value_dim;
    bool is_interleaved; /* in the checkpoint, neighbours turn together */
} dc_latent;

typedef struct {
    const dc_family *family;
    bool is_multimodal; /* and all else here is about its text model */
    dc_dtype dtype;     /* the checkpoint's own */
    int vocab, context, n_layers, hidden, mlp_width;
    int n_prediction_layers; /* of extra heads, which are numbered on from the last layer */
    int n_heads, n_kv_heads, head_dim;
    float norm_epsilon;
    dc_activation activation;
    float swiglu_limit, swiglu_alpha;
    float scale_base;               /* of attention, or 0 for the size of a head */
    float attention_cap, logit_cap; /* or 0 */
    dc_rope rope, sliding_rope; /* the second has no pairs unless sliding layers have their own */
    bool tied, qkv_bias, out_bias, mlp_bias;
    bool parallel_residual; /* the MLP reads the layer's input, not attention's result */
    int n_experts, n_slots, expert_width, shared_width;
    bool among_chosen;
    int n_groups, n_kept_groups; /* of experts */
    float routed_scale;          /* of logistic weights; 0 for a softmax */
    dc_latent latent;
    dc_scan_shape delta;
    dc_quantization quantization;
    dc_layer *layers;
    dc_ints eos;
} dc_config;

/* An option that would change the arithmetic, and that we lack, is DC_UNSUPPORTED. Keys that mean
 * nothing to transformers' own model either are listed in a note. Release `out` even after a
 * failure. */
dc_status dc_config_read(dc_config *out, dc_strings *notes, const dc_checkpoint *checkpoint,
                         dc_error *err);
void dc_config_release(dc_config *config);

#endif
