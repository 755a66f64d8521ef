#include "graph/graph.h"

#include "base/random.h"

/* The bucket that holds `name`, or the empty one where it belongs. At least half are empty. */
static int *bucket_of(const dc_graph *graph, const char *name)
{
    uint64_t hash = 0;
    for (const char *c = name; *c; c++)
        hash = dc_random_at(hash, (unsigned char)*c);
    for (;; hash++) {
        int *bucket = &graph->by_name[hash % graph->n_buckets];
        if (!*bucket || dc_streq(graph->taps.at[*bucket - 1].name, name)) return bucket;
    }
}

int dc_graph_add(dc_graph *graph, dc_tap tap)
{
    int index = graph->taps.n, first_unlisted = index;
    tap.name = dc_strdup(tap.name);
    DC_PUSH(graph->taps, tap);
    if (2 * graph->taps.n > graph->n_buckets) {
        free(graph->by_name);
        graph->n_buckets = 4 * graph->taps.n;
        graph->by_name = dc_alloc(graph->n_buckets, sizeof *graph->by_name);
        first_unlisted = 0;
    }
    for (int i = first_unlisted; i <= index; i++) {
        int *bucket = bucket_of(graph, graph->taps.at[i].name);
        if (!*bucket) *bucket = i + 1;
    }
    return index;
}

void dc_graph_release(dc_graph *graph)
{
    for (int i = 0; i < graph->taps.n; i++)
        free(graph->taps.at[i].name);
    free(graph->taps.at);
    free(graph->by_name);
    *graph = (dc_graph){ 0 };
}

int dc_graph_find(const dc_graph *graph, const char *name)
{
    return graph->n_buckets ? *bucket_of(graph, name) - 1 : -1;
}

int dc_graph_find_role(const dc_graph *graph, unsigned role)
{
    for (int i = 0; i < graph->taps.n; i++)
        if (graph->taps.at[i].roles & role) return i;
    return -1;
}

unsigned dc_graph_ops(const dc_graph *graph)
{
    unsigned ops = 0;
    for (int i = 0; i < graph->taps.n; i++)
        ops |= 1U << graph->taps.at[i].op;
    return ops;
}

void dc_tap_renumber(dc_tap *tap, const int *places)
{
    for (int i = 0; i < DC_MAX_INPUTS && tap->inputs[i] >= 0; i++)
        tap->inputs[i] = places[tap->inputs[i]];
    if (tap->past >= 0) tap->past = places[tap->past];
    if (tap->op == DC_OP_MOE && tap->moe.routing >= 0) tap->moe.routing = places[tap->moe.routing];
}

float *dc_tap_latent_weights(const dc_tap *tap, int head, dc_dtype dtype)
{
    dc_latent_shape s = tap->attention.latent;
    int n = s.own_dim + s.value_dim;
    float *weights = dc_alloc((size_t)n * s.rank, sizeof *weights);
    for (int d = 0; d < n; d++)
        dc_weights_column(weights + (size_t)d * s.rank, DC_FP32, &tap->weight, head * n + d);
    for (size_t i = 0; i < (size_t)n * s.rank; i++)
        weights[i] = dc_round(weights[i], dtype);
    return weights;
}
