/* plan.h: how one op call sums. Plans are chosen here, by pure functions that all back ends share,
 * and recorded with every tensor. `invariant` plans ignore the step. `tuned` plans follow its shape
 * the way production engines do, and that is the only source of their differences. */
#ifndef DC_PLAN_H
#define DC_PLAN_H

#include "base/text.h"
#include "kernels/ops.h"

/* Recordings hold these numbers, so a new op goes last. */
typedef enum {
    DC_OP_MATMUL,
    DC_OP_ATTENTION,
    DC_OP_NORM,
    DC_OP_ALLREDUCE,
    DC_OP_MOE,
    DC_OP_EMBED,
    DC_OP_ROPE,
    DC_OP_KV_WRITE,
    DC_OP_ACTIVATION,
    DC_OP_ADD,
    DC_OP_ROUTER,
    DC_OP_SCORES,
    DC_OP_SAMPLE,
    DC_OP_LOGPROB,
    DC_OP_APPEND,
    DC_OP_STOP,
    DC_OP_OPAQUE, /* of another engine, and not one that we can recompute */
    DC_OP_CONCAT,
    DC_OP_SCAN,
    DC_OP_QUANTIZE,
    DC_N_OPS,
} dc_op;

extern const char *const dc_op_names[]; /* by dc_op; NULL ends it */

/* The ops that have tuned plans, as bits 1 << op. A result lists the common ones as pinned whatever
 * the model, and the others only if the model has them. */
enum {
    DC_COMMON_PINS = 1 << DC_OP_MATMUL | 1 << DC_OP_ATTENTION | 1 << DC_OP_NORM |
                     1 << DC_OP_ALLREDUCE | 1 << DC_OP_MOE,
    DC_PINNABLE_OPS = DC_COMMON_PINS | 1 << DC_OP_SCAN | 1 << DC_OP_QUANTIZE,
};

static inline bool dc_op_is_pinnable(int op)
{
    return op >= 0 && DC_PINNABLE_OPS >> op & 1;
}

typedef struct {
    unsigned tuned_ops; /* bit 1 << op for each op that is tuned; 0 is `invariant` */
    dc_dtype dtype;
    dc_tensor_cores tensor_cores; /* of our own matmuls, tuned or not */
    bool tensor_core_attention;   /* attention takes them too */
    bool has_fp8_cache;
    bool keeps_activations; /* as they are, where the checkpoint would have them quantised */
    bool expert_parallel;   /* under a tuned `moe`, each rank sums its own experts */
} dc_numerics;

static inline bool dc_is_tuned(dc_numerics numerics, dc_op op)
{
    return numerics.tuned_ops >> op & 1;
}

typedef enum { DC_OWN, DC_CUBLAS, DC_OPENBLAS } dc_library;
typedef enum { DC_REDUCE_RING, DC_REDUCE_NCCL, DC_REDUCE_MPI } dc_reduction;

/* Algorithms that are equal in exact arithmetic: two of latent attention (latent.h), and one for a
 * scan beside its recurrence. */
typedef enum { DC_PLAIN_FORM, DC_ABSORBED, DC_EXPANDED, DC_CHUNKED } dc_form;

/* What a library tells of its matmul. Its order of summation stays hidden. */
typedef struct {
    int library; /* a dc_library */
    int threads; /* OpenBLAS */
    /* cuBLASLt's configuration attributes; `tile` is an id, whose sides are 0 if we lack them. */
    int algorithm, tile, tile_m, tile_n, splits, scheme, stages, swizzle, option, inner_shape,
        cluster_shape;
} dc_vendor_plan;

/* Only ints, so that there is no padding and plans can be hashed and stored as bytes. */
typedef struct {
    int op;      /* a dc_op */
    int dtype;   /* of the result */
    int form;    /* a dc_form */
    int terms;   /* of each sum: K, a norm's width, or (for one row) its keys or its chunk's */
    int segment; /* terms in a chain; 0 for an op that sums in lanes or not at all */
    int lanes;
    /* The dtype in which a matmul adds its segments, or of the tensors within DC_ABSORBED; or see
     * dc_plan_levels. */
    int partial;
    int tensor_cores; /* a dc_tensor_cores: what sums each segment */
    /* 0, or a digest: of what the step imposes, an order of experts or a scale; or of the chunks
     * that a row's scan state has taken in. */
    int order;

    /* Where ranks share out K or the experts, and an all-reduce adds their results; or 0. */
    int ranks;
    int reduction; /* a dc_reduction */

    dc_vendor_plan vendor;

    /* Circumstances. They explain a plan, and matter only to an all-reduce or a vendor. */
    int width; /* of a matmul's result */
    int rows;  /* in the call */
    int row;   /* which of those; see dc_plan_for_row */
} dc_plan;

dc_plan dc_plan_fixed(dc_op op, dc_numerics numerics, int rows); /* for an op that has no choice */
dc_plan dc_plan_norm(dc_numerics numerics, int rows, int width);
dc_plan dc_plan_matmul(dc_numerics numerics, int rows, int k);

/* The ways in which a tuned matmul can sum. Steps fall into classes by their rows, and each class
 * has a usual tactic, which timing may replace. */
typedef enum {
    DC_ONE_PASS,
    DC_SPLIT_2_IN_PLACE,
    DC_SPLIT_4,
    DC_SPLIT_8,
    DC_BY_VENDOR,
    DC_N_TACTICS
} dc_tactic;
enum { DC_N_ROW_CLASSES = 3 };
extern const char *const dc_tactic_names[]; /* NULL ends both */
extern const char *const dc_row_class_names[];
int dc_row_class(int rows);
dc_plan dc_plan_matmul_by(dc_tactic tactic, dc_numerics numerics, int rows, int k);

dc_plan dc_plan_attention(dc_numerics numerics, int rows, int n_sequences, int max_keys);
dc_plan dc_plan_latent_attention(dc_numerics numerics, int rows, int n_sequences, int max_keys,
                                 bool has_prefill);

/* DC_CHUNKED here means only that a prefill is; dc_plan_for_scan_row says what a row had. */
dc_plan dc_plan_scan(dc_numerics numerics, int rows);

/* What a call's plan means for one of its rows. */
dc_plan dc_plan_for_row(dc_plan plan, int row, int position);

/* A scan's state is no tap, so a row's plan must also say how earlier steps built the state. This
 * is one sequence in one step, as a tuned scan would take it. */
typedef struct {
    int start, is_prefill; /* as in dc_scan_sequence */
    int chunks;            /* a digest of those before `start`, or 0 if there were none */
} dc_scan_history;

int dc_scan_chunks_until(dc_scan_history history,
                         int end); /* the digest, once the state is there */
dc_plan dc_plan_for_scan_row(dc_plan plan, dc_scan_history history, int position);

/* Whether two rows' plans do the same arithmetic: in the op itself, in its all-reduce, and in both.
 * Where a library hides its order, that is taken to be so only if it was asked the same thing. */
bool dc_plan_same_op(const dc_plan *a, const dc_plan *b);
bool dc_plan_same_reduction(const dc_plan *a, const dc_plan *b);
bool dc_plan_same(const dc_plan *a, const dc_plan *b);

/* To which the op rounded its result: DC_INTEGERS, which is 0, for none. */
static inline dc_levels dc_plan_levels(const dc_plan *plan)
{
    return (dc_levels)(plan->op == DC_OP_QUANTIZE || plan->op == DC_OP_KV_WRITE ? plan->partial
                                                                                : 0);
}

bool dc_plan_is_hidden(const dc_plan *plan); /* some library chooses an order */

int dc_plan_splits(const dc_plan *plan);                 /* the number of segments */
int dc_plan_ring_start(const dc_plan *plan, int column); /* the rank that starts to sum it */

#endif
