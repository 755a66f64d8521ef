/* op_check.h: the one driver of the audit. It judges some rows of one op call against fp64.
 *
 * A feeder finds the rows, each with the op's own inputs and its result, and says by which bounds
 * they are judged: the exact ones of the call's plan, or an envelope. The driver chooses the
 * elements, recomputes them, counts them and records the violations. There are two feeders:
 * engine/debug/auditor.c for our engine as it runs, and stored.c for the rows of any engine.
 *
 * A share below 1 is a sample, evenly spread and chosen by place alone, never by value: columns of
 * a matmul, at least one in each call; heads of attention; and rows of other ops, with the last of
 * several. Embeddings, routing and all that follows the logits are always judged in full. */
#ifndef DC_OP_CHECK_H
#define DC_OP_CHECK_H

#include "audit/envelope.h"
#include "audit/stats.h"

typedef struct {
    dc_row_id id;
    dc_operands operands;
    const float *result;

    /* Of `token`, as they were reported. n_ties is 0 where they are not known. */
    float margin;
    int n_ties;

    const float *doubts; /* of a matmul's input, for an envelope: see input_quantiser.h; or NULL */
} dc_checked_row;

typedef struct {
    dc_call call;
    const dc_envelope *envelope; /* or NULL */
    dc_span columns;             /* that the call computed, in each part */
    const dc_checked_row *rows;  /* those of one request are neighbours, in order of position */
    int n_rows;
    double share;

    dc_columns *weights; /* for a matmul */
    /* For attention: one KV head of the row's request at positions [0, n), [position][head_dim].
     * False if they are not known. */
    bool (*read_past)(float *keys, float *values, void *context, const dc_checked_row *row,
                      int kv_head, int n);
    void *context;

    dc_audit_stats *stats;
    dc_exact *exact; /* if not NULL, receives what the one row should be */
} dc_op_check;

/* Returns the index of the row that has become the op's first violation, or -1. */
int dc_op_check_run(const dc_op_check *check);

/* The same for the all-reduce after the op. parts[rank] has that rank's terms for all rows of the
 * step. */
int dc_op_check_all_reduce(const dc_op_check *check, const float *const *parts, int n_ranks);

/* Shares that keep an audit of so many rows, and of so many keys seen by them, in proportion to
 * the run: everything while that is quick, and never less than 1 in 64 up to a ceiling. */
void dc_audit_shares(double *shares, const dc_graph *graph, double n_rows, double n_outputs,
                     double n_keys);

#endif
