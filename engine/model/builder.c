#include "engine/model/builder.h"

#include "graph/names.h"

static dc_tap *at(const dc_builder *b, int index)
{
    return &b->graph->taps.at[index];
}

static dc_shard_rule rule_after(const dc_tap *input)
{
    return input->shard == DC_SHARD_SUMMED ? DC_SHARD_AS_SUMMED : input->shard;
}

/* The new node is shaped and sharded as `x` is. The pointer lasts until the next one. */
static dc_tap *add(dc_builder *b, const char *name, dc_op op, int x, int y)
{
    char *full_name = b->layer < 0 ? dc_strdup(name) : dc_format("layers.%d.%s", b->layer, name);
    dc_tap tap;
    dc_tap_of_name(&tap, full_name);
    tap.op = op;
    tap.inputs[0] = x;
    tap.inputs[1] = y;
    if (x >= 0) {
        tap.width = at(b, x)->width;
        tap.n_parts = at(b, x)->n_parts;
        tap.heads = at(b, x)->heads;
        tap.shard = rule_after(at(b, x));
    }
    int index = dc_graph_add(b->graph, tap);
    free(full_name);
    return at(b, index);
}

static int latest(const dc_builder *b)
{
    return b->graph->taps.n - 1;
}

static dc_tap *reshape(dc_tap *tap, int n_parts, int part_width, dc_shard_rule shard)
{
    tap->n_parts = n_parts;
    tap->width = n_parts * part_width;
    tap->shard = shard;
    return tap;
}

int dc_build_embed(dc_builder *b)
{
    const dc_config *c = b->config;
    dc_tap *tap = reshape(add(b, "embed", DC_OP_EMBED, -1, -1), 1, c->hidden, DC_SHARD_REPLICATED);
    tap->embed.n_positions = c->family->position_table ? c->context : 0;
    tap->embed.scale = c->family->scales_embeddings ? sqrtf((float)c->hidden) : 0;
    return latest(b);
}

static int finish_norm(const dc_builder *b, dc_tap *tap, int width)
{
    tap->norm.width = width;
    tap->norm.subtract_mean = b->config->family->layer_norm;
    tap->norm.adds_one = b->config->family->norms_add_one;
    tap->norm.epsilon = b->config->norm_epsilon;
    return latest(b);
}

int dc_build_norm(dc_builder *b, const char *name, int x)
{
    dc_tap *tap = add(b, name, DC_OP_NORM, x, -1);
    tap->shard = DC_SHARD_REPLICATED;
    return finish_norm(b, tap, dc_tap_part_width(tap));
}

int dc_build_head_norm(dc_builder *b, const char *name, int x)
{
    dc_tap *tap = add(b, name, DC_OP_NORM, x, -1);
    return finish_norm(b, tap, tap->heads.dim);
}

int dc_build_linear(dc_builder *b, const char *name, int x, int width, dc_shard_rule shard,
                    bool has_bias)
{
    const dc_config *c = b->config;
    dc_tap *tap = reshape(add(b, name, DC_OP_MATMUL, x, -1), 1, width, shard);
    tap->matmul.has_bias = has_bias;
    if (shard == DC_SHARD_HEADS)
        tap->heads = (dc_heads){ c->n_heads, c->n_kv_heads, width / c->n_heads };
    if (shard == DC_SHARD_KV_HEADS)
        tap->heads = (dc_heads){ c->n_heads, c->n_kv_heads, width / c->n_kv_heads };
    return latest(b);
}

int dc_build_rope(dc_builder *b, const char *name, int x, dc_rope rope)
{
    dc_tap *tap = add(b, name, DC_OP_ROPE, x, -1);
    tap->rope = rope;
    if (tap->shard == DC_SHARD_REPLICATED) tap->heads = (dc_heads){ 1, 1, tap->width };
    return latest(b);
}

int dc_build_concat(dc_builder *b, const char *name, int x, int y)
{
    dc_tap *tap = add(b, name, DC_OP_CONCAT, x, y);
    reshape(tap, 1, tap->width + at(b, y)->width, DC_SHARD_REPLICATED);
    tap->heads = (dc_heads){ 1, 1, tap->width };
    return latest(b);
}

int dc_build_cache(dc_builder *b, const char *name, int k, int v)
{
    dc_tap *tap = add(b, name, DC_OP_KV_WRITE, k, v);
    reshape(tap, 2, tap->width, tap->shard);
    return latest(b);
}

int dc_build_attention(dc_builder *b, const char *name, int q, int cache, int window)
{
    dc_tap *tap = add(b, name, DC_OP_ATTENTION, q, -1);
    tap->past = cache;
    tap->attention.window = window;
    tap->attention.scale_base =
        b->config->scale_base != 0 ? b->config->scale_base : (float)tap->heads.dim;
    tap->attention.softcap = b->config->attention_cap;
    tap->attention.has_sinks = b->config->family->has_sinks;
    return latest(b);
}

int dc_build_latent_attention(dc_builder *b, const char *name, int q, int cache)
{
    const dc_latent *l = &b->config->latent;
    dc_tap *tap = at(b, dc_build_attention(b, name, q, cache, 0));
    tap->attention.latent =
        (dc_latent_shape){ l->rope_dim, l->kv_rank, tap->heads.dim - l->rope_dim, l->value_dim };
    tap->heads.dim = l->value_dim;
    tap->width = tap->heads.n_query * l->value_dim;
    return latest(b);
}

int dc_build_activation(dc_builder *b, const char *name, int up, int gate)
{
    dc_tap *tap = add(b, name, DC_OP_ACTIVATION, up, gate);
    tap->activation.kind = b->config->activation;
    tap->activation.limit = b->config->swiglu_limit;
    tap->activation.alpha = b->config->swiglu_alpha;
    return latest(b);
}

int dc_build_gate(dc_builder *b, const char *name, int x, int gate)
{
    int gated = dc_build_activation(b, name, x, gate);
    at(b, gated)->activation.kind = DC_LOGISTIC;
    return gated;
}

/* Ranks share it by key head, each with its whole group of values. */
static dc_tap *by_key_head(const dc_builder *b, dc_tap *tap, int dim, dc_shard_rule shard)
{
    int n = b->config->delta.n_heads;
    tap->heads = (dc_heads){ n, n, dim };
    return reshape(tap, 1, n * dim, shard);
}

int dc_build_delta_net(dc_builder *b, int x)
{
    dc_scan_shape shape = b->config->delta;
    int width = shape.group * shape.value_dim, place = shape.key_dim + shape.group + width / 2;
    int left = latest(b) + 1, right = left + 1, gate = right + 1;
    by_key_head(b, add(b, "delta_left", DC_OP_MATMUL, x, -1), place, DC_SHARD_KV_HEADS);
    by_key_head(b, add(b, "delta_right", DC_OP_MATMUL, x, -1), place, DC_SHARD_KV_HEADS);
    by_key_head(b, add(b, "delta_gate", DC_OP_MATMUL, x, -1), width, DC_SHARD_HEADS);
    int cache = dc_build_cache(b, "delta_cache", left, right);
    dc_tap *scan = by_key_head(b, add(b, "delta", DC_OP_SCAN, -1, -1), width, DC_SHARD_HEADS);
    scan->past = cache;
    scan->scan.shape = shape;
    int norm = finish_norm(b, add(b, "delta_norm", DC_OP_NORM, latest(b), -1), shape.value_dim);
    at(b, norm)->norm.adds_one = false;
    return dc_build_activation(b, "delta_gated", norm, gate);
}

int dc_build_add(dc_builder *b, const char *name, int x, int y)
{
    dc_tap *tap = add(b, name, DC_OP_ADD, x, y);
    if (y >= 0) tap->shard = rule_after(at(b, y));
    return latest(b);
}

static int add_router(dc_builder *b, const char *name, dc_router_step step, int scores, int other,
                      int width)
{
    const dc_config *c = b->config;
    dc_tap *tap = reshape(add(b, name, DC_OP_ROUTER, scores, other), 1, width, DC_SHARD_REPLICATED);
    if (step != DC_WEIGH_EXPERTS) tap->dtype = DC_FP32;
    tap->router.step = step;
    tap->router.n_experts = at(b, scores)->width;
    tap->router.n_kept_groups = c->n_kept_groups;
    tap->router.norm_topk_prob = c->among_chosen;
    tap->router.scale = c->routed_scale;
    return latest(b);
}

int dc_build_routing(dc_builder *b, const char *name, int logits)
{
    const dc_config *c = b->config;
    int scores = logits, groups = -1;
    if (c->routed_scale != 0)
        scores = add_router(b, "router_scores", DC_SCORE_EXPERTS, logits, -1, c->n_experts);
    if (c->n_kept_groups < c->n_groups)
        groups = add_router(b, "router_groups", DC_SCORE_GROUPS, scores, -1, c->n_groups);
    return add_router(b, name, DC_CHOOSE_EXPERTS, scores, groups, c->n_slots);
}

int dc_build_routing_weights(dc_builder *b, const char *name, int logits, int routing)
{
    return add_router(b, name, DC_WEIGH_EXPERTS, logits, routing, b->config->n_slots);
}

int dc_build_experts(dc_builder *b, const char *name, int x, int routing, int width,
                     dc_shard_rule shard)
{
    dc_tap *tap = add(b, name, DC_OP_MATMUL, x, routing);
    reshape(tap, at(b, routing)->width, width, shard);
    tap->matmul.n_experts = at(b, routing)->router.n_experts;
    return latest(b);
}

int dc_build_expert_bias(dc_builder *b, const char *name, int x)
{
    dc_tap *tap = add(b, name, DC_OP_ADD, x, at(b, x)->inputs[1]);
    tap->add.n_experts = at(b, x)->matmul.n_experts;
    return latest(b);
}

int dc_build_weighted_sum(dc_builder *b, const char *name, int y, int weights)
{
    dc_tap *tap = add(b, name, DC_OP_MOE, y, weights);
    reshape(tap, 1, dc_tap_part_width(tap), tap->shard)->moe.routing = at(b, weights)->inputs[1];
    return latest(b);
}

int dc_build_gated_sum(dc_builder *b, const char *name, int y, int gate)
{
    dc_tap *tap = add(b, name, DC_OP_MOE, y, gate);
    tap->moe.routing = -1;
    tap->moe.logistic = true;
    return latest(b);
}

static int add_sampler(dc_builder *b, const char *name, dc_op op, int x, int width)
{
    reshape(add(b, name, op, x, -1), 1, width, DC_SHARD_REPLICATED);
    return latest(b);
}

void dc_build_head(dc_builder *b, int x)
{
    const dc_config *c = b->config;
    int logits = dc_build_linear(b, c->logit_cap != 0 ? "uncapped_logits" : "logits", x, c->vocab,
                                 DC_SHARD_COLUMNS, false);
    at(b, logits)->matmul.is_tied = c->tied;
    if (c->logit_cap != 0) {
        logits = dc_build_activation(b, "logits", logits, -1);
        at(b, logits)->activation.kind = DC_SOFTCAP;
        at(b, logits)->activation.limit = c->logit_cap;
    }
    int scores = add_sampler(b, "scores", DC_OP_SCORES, logits, c->vocab);
    int token = add_sampler(b, "token", DC_OP_SAMPLE, scores, 1);
    add_sampler(b, "logprob", DC_OP_LOGPROB, logits, 1);
    int next_token = add_sampler(b, "next_token", DC_OP_APPEND, token, 1);
    int finish = add_sampler(b, "finish", DC_OP_STOP, next_token, 1);
    at(b, finish)->eos = c->eos;
}
