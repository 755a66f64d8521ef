/* builder.h: the words in which a family's graph is written. Each adds one node to the current
 * layer and returns its index. A node that works column by column is sharded as its input is,
 * and a sum as its second term is. Its name gives a node its roles, as in graph/names.h, and
 * afterwards its weights; see bind.h. */
#ifndef DC_BUILDER_H
#define DC_BUILDER_H

#include "engine/model/config.h"

struct dc_builder {
    dc_graph *graph;
    const dc_config *config;
    int layer; /* or -1 */
};

int dc_build_embed(dc_builder *b);
int dc_build_norm(dc_builder *b, const char *name, int x);
int dc_build_head_norm(dc_builder *b, const char *name, int x); /* of each head by itself */
int dc_build_linear(dc_builder *b, const char *name, int x, int width, dc_shard_rule shard,
                    bool has_bias);
int dc_build_rope(dc_builder *b, const char *name, int x, dc_rope rope);
int dc_build_concat(dc_builder *b, const char *name, int x, int y); /* as one head, on every rank */
int dc_build_cache(dc_builder *b, const char *name, int k, int v);
int dc_build_attention(dc_builder *b, const char *name, int q, int cache, int window);
int dc_build_latent_attention(dc_builder *b, const char *name, int q, int cache);
int dc_build_activation(dc_builder *b, const char *name, int up, int gate); /* `gate` may be -1 */
int dc_build_gate(dc_builder *b, const char *name, int x, int gate);        /* x * logistic(gate) */

/* A gated delta net, up to its output projection. This one adds several nodes. */
int dc_build_delta_net(dc_builder *b, int x);

int dc_build_add(dc_builder *b, const char *name, int x, int y); /* and so may `y` */

/* A mixture of experts: the choice, its weights, a linear layer of each chosen expert, and the
 * weighted sum. A gated sum has one term, whose weight is the logistic function of `gate`. */
int dc_build_routing(dc_builder *b, const char *name, int logits);
int dc_build_routing_weights(dc_builder *b, const char *name, int logits, int routing);
int dc_build_experts(dc_builder *b, const char *name, int x, int routing, int width,
                     dc_shard_rule shard);
int dc_build_expert_bias(dc_builder *b, const char *name, int x); /* after dc_build_experts */
int dc_build_weighted_sum(dc_builder *b, const char *name, int y, int weights);
int dc_build_gated_sum(dc_builder *b, const char *name, int y, int gate);

/* The logits, and the step from those to the next input. */
void dc_build_head(dc_builder *b, int x);

#endif
