/* pass.h: one forward pass over a step's rows, on all ranks, and the record that it leaves.
 *
 * Where ranks have a process each, all run the same passes and choose the same tokens. The record,
 * and what an observer or an inspector reads, is whole only in the one that leads. */
#ifndef DC_PASS_H
#define DC_PASS_H

#include "engine/exec/rank.h"

/* What a step computes. Rows of one sequence are neighbours, in order of position. */
typedef struct {
    dc_ints tokens, positions; /* by row */
    dc_ints slots;             /* by row: where its key and value go */
    dc_ints first_page;        /* by row: where its sequence starts in `pages` */
    dc_ints pages;
    dc_ints outputs; /* the rows that predict a token */
    dc_ints angles;  /* by row: where in RoPE's tables it is; empty if there is only one table */
    DC_LIST(dc_scan_sequence) scans; /* by real sequence; empty unless the model has a scan */
    int n_sequences, max_keys;
    bool has_prefill; /* some sequence has several rows that are no drafts */
    /* The last so many rows and sequences repeat the one before them, to fill a CUDA graph. They
     * are computed, but write no key or value, and nobody sees them. */
    int n_padding;
} dc_batch;

/* Sees whole tensors on the host, at the price of a wait and a copy for each one that it wants. */
typedef struct {
    bool (*wants)(void *context, int tap);
    /* `n_rows` from `first` on, which count outputs for an output tap. */
    void (*see)(void *context, int tap, const float *rows, int first, int n_rows);
    void *context;
} dc_observer;

/* Is called while the current tap lies on the ranks' devices, and may read all of the pass. */
typedef struct {
    void (*parts)(void *context); /* each rank has its own term of an all-reduce */
    void (*tap)(void *context);
    void (*host_row)(void *context, int output, const float *row); /* of a sampler's tap */
    void *context;
} dc_inspector;

/* What is wrong with a row whatever any other run says. */
typedef enum { DC_NOT_FINITE, DC_RANKS_DISAGREE } dc_anomaly_kind;

typedef struct {
    dc_anomaly_kind kind;
    int tap, rank;
    int row; /* of the step, even for an output tap */
} dc_anomaly;

typedef struct {
    const dc_graph *graph;
    dc_sharding sharding;
    dc_numerics numerics;
    bool vendor_matmul;
    bool fuses; /* the devices do, so siblings are queued together */
    dc_rank *ranks;
    dc_comm *comm;
    bool recording; /* off only to measure its cost */
    dc_observer observer;
    dc_inspector inspector;

    /* The record of the latest step. An output tap's fingerprints go by output, not by row. */
    uint64_t *fingerprints; /* [tap][row] */
    dc_plan *plans;         /* [tap][rank] */
    dc_top *tops;           /* by output */

    DC_LIST(dc_anomaly) anomalies; /* each row's first of each kind */

    /* The recorder's: tap t has the lines of sums from lines[t] to lines[t + 1]. */
    int *lines;

    /* Within a step: */
    const dc_batch *batch;
    int tap;             /* the one being computed */
    const float *logits; /* on rank 0's device */
    int vocab;
} dc_pass;

/* Computes every tap but the sampler's, and waits for the ranks. */
dc_status dc_pass_run(dc_pass *pass, const dc_batch *batch, dc_error *err);
void dc_pass_release(dc_pass *pass); /* with its ranks */

void dc_pass_read_logits(float *out, const dc_pass *pass, int output);

static inline const dc_tap *dc_pass_tap(const dc_pass *pass)
{
    return &pass->graph->taps.at[pass->tap];
}

static inline int dc_pass_rows(const dc_pass *pass, const dc_tap *tap)
{
    return dc_tap_is_output(tap) ? pass->batch->outputs.n : pass->batch->tokens.n;
}

static inline int dc_batch_real_rows(const dc_batch *batch)
{
    return batch->tokens.n - batch->n_padding;
}

static inline dc_plan *dc_pass_plan(const dc_pass *pass, int tap, int rank)
{
    return &pass->plans[tap * pass->sharding.n_ranks + rank];
}

#endif
