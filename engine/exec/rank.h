/* rank.h: all that one tensor-parallel rank keeps on its device: its shard of the weights and of
 * the KV cache, and its own activations. Failures are kept by the device.
 *
 * Ranks on one device share only the tables that are loaded without knowing the rank: embeddings
 * and RoPE's angles. Each loads and computes all else for itself, as on a device of its own. */
#ifndef DC_RANK_H
#define DC_RANK_H

#include "engine/load/checkpoint.h"
#include "graph/shard.h"

/* One rank's side of one tap. */
typedef struct {
    dc_shard shard;
    int buffer;       /* which of the rank's holds it, until the last tap that reads it is done */
    dc_matrix matrix; /* of a linear layer, or the embeddings */
    int first;        /* the column of `matrix` at which the shard starts */
    dc_matrix positions;       /* learned ones */
    float *scale;              /* a norm's weights, attention's sinks, or a scan's convolution */
    float *log_rates, *states; /* of a scan */
    float *key_weights, *value_weights; /* of latent attention */
    float *bias, *angles;
    bool borrows;     /* its matrices and angles, from another tap or rank */
    dc_kv kv;         /* of a cache */
    bool has_tactics; /* that were timed or imported */
    dc_tactic tactics[DC_N_ROW_CLASSES];
} dc_rank_tap;

typedef struct {
    int index;
    dc_device *device; /* NULL if another process has the rank */
    dc_rank_tap *taps; /* as in the graph */
    uint64_t *fingerprint_keys;

    DC_LIST(dc_buffer) buffers;
    dc_buffer inputs[DC_MAX_INPUTS]; /* the current tap's, where it needs other columns of them */
    dc_buffer picked;                /* the rows of its input that predict a token */
    dc_buffer narrow;       /* a tap again, packed in the dtype for the matmuls that read it */
    const dc_tap *narrowed; /* that tap, or NULL */
    dc_buffer imposed;      /* on a row by the whole step: an order of experts, or a scale */
    dc_buffer batch;
    dc_buffer latent;  /* what latent attention computes on its way */
    dc_buffer results; /* of a step: its tops, and then the recorder's sums */
} dc_rank;

typedef struct {
    const dc_graph *graph;
    const dc_checkpoint *checkpoint; /* whose pages are dropped as they are copied */
    dc_sharding sharding;
    dc_dtype dtype;
    int n_pages, n_positions;
    int n_states; /* of each scan */
} dc_rank_options;

/* Without a device, it is another process's rank: only its shards and the shape of its cache are
 * known. `neighbour` is a loaded rank on the same device, or NULL. */
void dc_rank_load(dc_rank *rank, int index, dc_device *device, const dc_rank *neighbour,
                  const dc_rank_options *options);
void dc_rank_release(dc_rank *rank, const dc_graph *graph); /* accepts a zeroed one */

/* Siblings are neighbouring taps that can be computed side by side: Q, K and V; gate and up; the
 * RoPE of Q and of K. Returns the tap after `first` and those of its siblings that follow it. */
int dc_siblings_end(const dc_graph *graph, int first);

/* The rank's columns of a tap that has been computed and is still needed. */
static inline float *dc_rank_tensor(const dc_rank *rank, int tap)
{
    return rank->buffers.at[rank->taps[tap].buffer].memory;
}

#endif
