/* The builder of the classic decoder: attention and an MLP, or experts, in every layer. Its
 * families differ only in which of these steps they have. */
#include "engine/model/builder.h"

static int attention(dc_builder *b, int x)
{
    const dc_config *c = b->config;
    int width = c->n_heads * c->head_dim, kv_width = c->n_kv_heads * c->head_dim;
    bool is_gated = c->family->is_hybrid;
    int q = dc_build_linear(b, is_gated ? "query" : "q", x, width, DC_SHARD_HEADS, c->qkv_bias);
    int gate =
        is_gated ? dc_build_linear(b, "attn_gate", x, width, DC_SHARD_HEADS, c->qkv_bias) : -1;
    int k = dc_build_linear(b, "k", x, kv_width, DC_SHARD_KV_HEADS, c->qkv_bias);
    int v = dc_build_linear(b, "v", x, kv_width, DC_SHARD_KV_HEADS, c->qkv_bias);
    if (c->family->qk_norm) {
        q = dc_build_head_norm(b, "q_norm", q);
        k = dc_build_head_norm(b, "k_norm", k);
    }
    dc_rope rope =
        c->layers[b->layer].slides && c->sliding_rope.n_pairs ? c->sliding_rope : c->rope;
    if (rope.n_pairs) {
        q = dc_build_rope(b, "q_rope", q, rope);
        k = dc_build_rope(b, "k_rope", k, rope);
    }
    int cache = dc_build_cache(b, "kv_cache", k, v);
    int attn = dc_build_attention(b, is_gated ? "attn_ungated" : "attn", q, cache,
                                  c->layers[b->layer].window);
    return is_gated ? dc_build_gate(b, "attn", attn, gate) : attn;
}

/* The models' own code gives these norms their default epsilon, whatever config.json says. */
static int latent_norm(dc_builder *b, const char *name, int x)
{
    int norm = dc_build_norm(b, name, x);
    b->graph->taps.at[norm].norm.epsilon = 1e-6f;
    return norm;
}

/* The cache has the shared rotary key and the latent, and attention has the weights that expand it.
 */
static int latent_attention(dc_builder *b, int x)
{
    const dc_config *c = b->config;
    const dc_latent *l = &c->latent;
    int q = l->q_rank ? dc_build_linear(b, "q_latent", x, l->q_rank, DC_SHARD_COLUMNS, false) : x;
    int kv = dc_build_linear(b, "kv_latent", x, l->kv_rank, DC_SHARD_COLUMNS, false);
    int shared = dc_build_linear(b, "k_shared", x, l->rope_dim, DC_SHARD_REPLICATED, false);
    if (l->q_rank) q = latent_norm(b, "q_latent_norm", q);
    kv = latent_norm(b, "kv_latent_norm", kv);
    q = dc_build_linear(b, "query", q, c->n_heads * c->head_dim, DC_SHARD_HEADS, false);
    q = dc_build_rope(b, "query_rope", q, c->rope);
    shared = dc_build_rope(b, "k_shared_rope", shared, c->rope);
    int latent = dc_build_concat(b, "latent", shared, kv);
    return dc_build_latent_attention(b, "attn", q,
                                     dc_build_cache(b, "latent_cache", latent, latent));
}

static int attention_block(dc_builder *b, int input)
{
    const dc_config *c = b->config;
    int x = dc_build_norm(b, "attn_norm", input);
    int attn = c->layers[b->layer].is_recurrent ? dc_build_delta_net(b, x)
               : c->latent.kv_rank              ? latent_attention(b, x)
                                                : attention(b, x);
    return dc_build_linear(b, "attn_out", attn, c->hidden, DC_SHARD_SUMMED,
                           c->out_bias && !c->layers[b->layer].is_recurrent);
}

static int expand(dc_builder *b, int x, int width)
{
    const dc_config *c = b->config;
    int gate = dc_module_of(c->family->modules, "gate")
                   ? dc_build_linear(b, "gate", x, width, DC_SHARD_COLUMNS, c->mlp_bias)
                   : -1;
    int up = dc_build_linear(b, "up", x, width, DC_SHARD_COLUMNS, c->mlp_bias);
    return dc_build_activation(b, "act", up, gate);
}

static int routed_experts(dc_builder *b, int x)
{
    const dc_config *c = b->config;
    bool has_biases = c->family->experts->has_biases;
    int scores =
        dc_build_linear(b, "router_logits", x, c->n_experts, DC_SHARD_REPLICATED, has_biases);
    int routing = dc_build_routing(b, "router_experts", scores);
    int weights = dc_build_routing_weights(b, "router_weights", scores, routing);
    int gate = dc_build_experts(b, "expert_gate", x, routing, c->expert_width, DC_SHARD_COLUMNS);
    int up = dc_build_experts(b, "expert_up", x, routing, c->expert_width, DC_SHARD_COLUMNS);
    if (has_biases) {
        gate = dc_build_expert_bias(b, "expert_gate_biased", gate);
        up = dc_build_expert_bias(b, "expert_up_biased", up);
    }
    int act = dc_build_activation(b, "expert_act", up, gate);
    int y = dc_build_experts(b, "expert_out", act, routing, c->hidden, DC_SHARD_SUMMED);
    if (has_biases) y = dc_build_expert_bias(b, "expert_out_biased", y);
    return dc_build_weighted_sum(b, "experts", y, weights);
}

static int mlp_block(dc_builder *b, int input)
{
    const dc_config *c = b->config;
    int x = dc_build_norm(b, "mlp_norm", input);
    if (!c->layers[b->layer].is_sparse)
        return dc_build_linear(b, "mlp_out", expand(b, x, c->mlp_width), c->hidden, DC_SHARD_SUMMED,
                               c->mlp_bias);
    if (!c->shared_width) return dc_build_add(b, "mlp_out", routed_experts(b, x), -1);

    int act = expand(b, x, c->shared_width);
    int routed = routed_experts(b, x);
    int y = dc_build_linear(b, "shared_out", act, c->hidden, DC_SHARD_SUMMED, false);
    if (c->family->experts->is_shared_ungated) return dc_build_add(b, "mlp_out", routed, y);
    int gate = dc_build_linear(b, "shared_gate", x, 1, DC_SHARD_REPLICATED, false);
    return dc_build_add(b, "mlp_out", routed, dc_build_gated_sum(b, "shared_expert", y, gate));
}

void dc_build_decoder(dc_builder *b)
{
    const dc_config *c = b->config;
    int x = dc_build_embed(b);
    for (b->layer = 0; b->layer < c->n_layers; b->layer++) {
        int y = attention_block(b, x);
        if (c->family->post_norms) y = dc_build_norm(b, "attn_post_norm", y);
        int attended = dc_build_add(b, "attn_residual", x, y);
        y = mlp_block(b, c->parallel_residual ? x : attended);
        if (c->family->post_norms) y = dc_build_norm(b, "mlp_post_norm", y);
        x = dc_build_add(b, "out", attended, y);
    }
    b->layer = -1;
    dc_build_head(b, dc_build_norm(b, "final_norm", x));
}
