/* graph.h: a model as static data: a list of nodes in order of execution.
 *
 * A node is one op and the tensor that it makes, which has a row for each position. "Tap" is our
 * word for both. A node reads earlier nodes only: their rows of the same position (`inputs`), and
 * perhaps one node's rows of all positions so far (`past`). It carries all that is needed to run
 * it, to shard it and to recompute it, so the code that walks a graph knows no model family and
 * relies on no order but that of the edges. Code that needs a certain kind of tensor, such as the
 * logits, asks for its role. Two graphs are matched by name.
 *
 * A builder in engine/model makes the graph of a checkpoint. The graph of a recording or of a trace
 * has no weights and no attributes, and a node that we cannot recompute is an opaque one. */
#ifndef DC_GRAPH_H
#define DC_GRAPH_H

#include "kernels/plan.h"
#include "kernels/weights.h"

enum { DC_MAX_INPUTS = 2 };

enum {
    DC_ROLE_STREAM = 1 << 0,        /* the residual stream at the end of a layer */
    DC_ROLE_ROUTER_SCORES = 1 << 1, /* what experts are chosen by */
    DC_ROLE_ROUTING = 1 << 2,       /* the ids of the chosen experts */
    DC_ROLE_BY_SLOT = 1 << 3,       /* its columns go in the order of those */
    DC_ROLE_CACHE = 1 << 4,         /* later positions read it */
    DC_ROLE_OUTPUT = 1 << 5,        /* has rows only where a token is predicted */
    DC_ROLE_LOGITS = 1 << 6,
    DC_ROLE_SAMPLER = 1 << 7, /* comes after the logits */
    DC_ROLE_CHOICE = 1 << 8,  /* the token that the model chose */
    DC_ROLE_ENDING = 1 << 9,  /* a dc_finish */
    DC_ROLE_INTEGER = 1 << 10,
};

/* Which columns each tensor-parallel rank has; shard.h works them out. */
typedef enum {
    DC_SHARD_REPLICATED,
    DC_SHARD_COLUMNS,  /* an even share */
    DC_SHARD_HEADS,    /* its query heads */
    DC_SHARD_KV_HEADS, /* the KV heads that those read */
    DC_SHARD_SUMMED,   /* an even share, or under a tuned `allreduce` all, from an all-reduce */
    DC_SHARD_AS_SUMMED /* what it has of a summed tap, with no all-reduce of its own */
} dc_shard_rule;

typedef struct {
    int n_query, n_kv, dim;
} dc_heads;

typedef enum {
    DC_ROPE_PLAIN,
    DC_ROPE_LINEAR,
    DC_ROPE_LLAMA3,
    DC_ROPE_YARN,
    DC_ROPE_LONG
} dc_rope_scaling;

typedef struct {
    int n_pairs; /* in a head; 0 without RoPE */
    double theta;
    dc_rope_scaling scaling;
    double factor;
    double magnitude; /* of each cosine and sine */
    double original_context;

    /* llama3 and YaRN slow a pair down by `factor` if it turns fewer than `low_factor` times in the
     * original context, leave it alone above `high_factor`, and blend in between. */
    double low_factor, high_factor;
    bool has_whole_ramp; /* YaRN's blend starts and ends at a pair */

    float *divisors; /* [table][pair]: LongRoPE's, or in place of a linear `factor`; borrowed */
} dc_rope;

/* LongRoPE has a short table, 0, and a long one, 1. Keys of both cannot share a cache, so a request
 * keeps to one: that for the most tokens that it may come to have. */
static inline int dc_rope_n_tables(const dc_rope *rope)
{
    return rope->scaling == DC_ROPE_LONG ? 2 : 1;
}

static inline int dc_rope_table_for(const dc_rope *rope, int length)
{
    return rope->scaling == DC_ROPE_LONG && length > rope->original_context;
}

typedef enum {
    DC_SCORE_EXPERTS,
    DC_SCORE_GROUPS,
    DC_CHOOSE_EXPERTS,
    DC_WEIGH_EXPERTS
} dc_router_step;

/* Each op's inputs, where [] marks an optional one:
 *   matmul      x, [routing: each part is then x, or x's own part, times one chosen expert]
 *   kv_write    keys, values
 *   attention   queries; `past` is the cache
 *   activation  up, [gate]
 *   add         a, [b; or routing: each part then gets its expert's bias]
 *   router      scores, [the groups' scores, to choose; or routing, to weigh]
 *   scan        none; `past` is the cache of all its inputs
 *   quantize    x, [its scales]; or x alone, to find those
 *   concat      a, b
 *   moe         the experts' results, their weights
 *   others      x, but `embed` has none */
typedef struct {
    char *name; /* "layers.3.q" */
    int layer;  /* or -1 */
    dc_op op;
    int width;
    int n_parts; /* of equal width: K and V in a cache, or one for each chosen expert; else 1 */
    int dtype;   /* in which its values are exact, or -1 for that of the run; fp8 only in a trace */
    unsigned roles;
    int inputs[DC_MAX_INPUTS], past; /* taps, or -1 */

    dc_shard_rule shard;
    dc_heads heads; /* if it is sharded by those */

    /* Borrowed from the checkpoint. What is absent has no bytes. A norm's weight, and any bias, has
     * k = 1. Experts are the parts of one weight. */
    dc_weights weight, bias;

    /* By op. */
    union {
        struct {
            int n_positions;      /* of a learned table, or 0 */
            dc_weights positions; /* that table */
            float scale;          /* or 0. It is rounded to the weights' type first */
        } embed;
        struct {
            int width; /* each run of so many columns is normalised by itself */
            bool subtract_mean;
            float epsilon;
            bool adds_one; /* to each weight, in fp32 */
        } norm;
        struct {
            bool has_bias;
            bool is_tied; /* its weight is that of the first tap */
            int n_experts;
        } matmul;
        dc_rope rope;
        struct {
            dc_scan_shape shape; /* its weight is the convolution's, as one vector */
            dc_weights log_rates, step_biases;
        } scan;
        struct {
            int window;       /* the number of keys that a row sees, or 0 for all */
            float scale_base; /* scores are divided by its square root */
            float softcap;    /* or 0 */
            bool has_sinks;   /* its weight, with one for each head */
            /* If that has a rank, its weight has the columns of each head's key and value. */
            dc_latent_shape latent;
        } attention;
        struct {
            dc_activation kind;
            float limit, alpha; /* see dc_activate_args */
        } activation;
        struct {
            int n_experts; /* if it adds their biases */
        } add;
        struct {
            dc_router_step step;
            int n_experts;
            int n_kept_groups;
            bool norm_topk_prob; /* the weights are shares among the chosen experts only */
            float scale;         /* of logistic weights; 0 for a softmax */
        } router;
        struct {
            int routing;   /* the tap by which a tuned `moe` orders the sum, or -1 */
            bool logistic; /* of each weight, in its place */
        } moe;
        struct {
            dc_rounding rounding;
            bool finds_scales; /* and leaves the rounding to a later tap */
            bool is_of_batch;  /* under a tuned `quantize`, one scale serves the whole step */
        } quantize;
        struct {
            float scales[2]; /* of keys and of values in fp8; 0 if it is never in fp8 */
        } cache;
        dc_ints eos; /* of `stop`; borrowed */
    };
} dc_tap;

/* Zeroed is empty. */
typedef struct {
    DC_LIST(dc_tap) taps;
    int *by_name, n_buckets; /* a hash table of 1 + each tap's index */
} dc_graph;

int dc_graph_add(dc_graph *graph, dc_tap tap); /* copies the name; returns the index */
void dc_graph_release(dc_graph *graph);

/* The first such tap, or -1. */
int dc_graph_find(const dc_graph *graph, const char *name); /* in constant time */
int dc_graph_find_role(const dc_graph *graph, unsigned role);

unsigned dc_graph_ops(const dc_graph *graph); /* bit 1 << op for each op that it has */

void dc_tap_renumber(dc_tap *tap, const int *places); /* of the taps that it names */

static inline int dc_tap_part_width(const dc_tap *tap)
{
    return tap->width / tap->n_parts;
}

static inline bool dc_tap_is_output(const dc_tap *tap)
{
    return tap->roles & DC_ROLE_OUTPUT;
}

/* It gives all rows of a step one scale. */
static inline bool dc_tap_shares_scale(const dc_tap *tap, dc_numerics numerics)
{
    return tap->op == DC_OP_QUANTIZE && tap->quantize.is_of_batch &&
           dc_is_tuned(numerics, DC_OP_QUANTIZE) && !numerics.keeps_activations;
}

static inline bool dc_tap_is_latent(const dc_tap *tap)
{
    return tap->op == DC_OP_ATTENTION && tap->attention.latent.rank;
}

/* One head's weights, [own_dim + value_dim][rank], rounded to `dtype`. The caller frees them. */
float *dc_tap_latent_weights(const dc_tap *tap, int head, dc_dtype dtype);

/* A matmul by the chosen experts. */
static inline bool dc_tap_is_routed(const dc_tap *tap)
{
    return tap->op == DC_OP_MATMUL && tap->inputs[1] >= 0;
}

#endif
