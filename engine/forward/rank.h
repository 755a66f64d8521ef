/* rank.h: all that one tensor-parallel rank keeps on its device: its shard of the weights and of
 * the KV cache, and its own activations. Failures are kept by the device. */
#ifndef DC_RANK_H
#define DC_RANK_H

#include "engine/forward/shard.h"
#include "engine/model/model.h"

/* What never changes and is not sharded. Ranks on one device share one copy. */
typedef struct {
    dc_matrix embeddings, positions;
    float *angles;
    uint64_t *fingerprint_keys;
} dc_tables;

typedef struct {
    dc_shard shard;
    int source; /* the rank that computes it: this one, or a neighbour with the same columns */
    dc_matrix matrix; /* of a linear layer */
    int first;        /* the column of `matrix` at which the shard starts */
    float *scale;     /* of a norm */
    float *bias;
    bool has_tactics; /* that were timed or imported */
    dc_tactic tactics[DC_N_ROW_CLASSES];
} dc_rank_tap;

typedef struct {
    int index;
    dc_device *device; /* NULL if another process has the rank */
    dc_tables tables;
    bool owns_tables;
    dc_rank_tap *taps; /* by the model's taps */
    dc_kv *kv;         /* by layer */
    bool borrows_kv;   /* from a neighbour with the same heads */

    /* The latest tap of each kind: this rank's columns, and all of them after a gather. */
    dc_buffer shards[DC_N_TAP_KINDS], wholes[DC_N_TAP_KINDS];
    float *tensors[DC_N_TAP_KINDS]; /* the memory of those shards, or of their sources' */
    dc_buffer picked, turns, inputs, fingerprints, tops;
} dc_rank;

typedef struct {
    const dc_model *model;
    dc_sharding sharding;
    dc_dtype dtype;
    int n_pages, n_positions;
} dc_rank_options;

/* `neighbours` are ranks 0 to index - 1, if they are on the same device, or NULL. It borrows from
 * them. */
void dc_rank_load(dc_rank *rank, int index, dc_device *device, const dc_rank *neighbours,
                  const dc_rank_options *options);
/* All that is known of another process's rank: its shards, and the shape of its cache. */
void dc_rank_outline(dc_rank *rank, int index, const dc_rank_options *options);
void dc_rank_release(dc_rank *rank, const dc_model *model); /* accepts a zeroed one */

#endif
