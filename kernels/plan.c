#include "kernels/plan.h"

#include "base/random.h"

#include <string.h>

const char *const dc_op_names[] = { "matmul", "attention", "norm",     "allreduce",  "moe",
                                    "embed",  "rope",      "kv_write", "activation", "add",
                                    "router", "scores",    "sample",   "logprob",    "append",
                                    "stop",   "opaque",    "concat",   "scan",       "quantize",
                                    NULL };

enum { INVARIANT_SEGMENT = 256 };

dc_plan dc_plan_fixed(dc_op op, dc_numerics numerics, int rows)
{
    return (dc_plan){ .op = op, .dtype = numerics.dtype, .rows = rows };
}

/* With few rows, each gets more threads. */
dc_plan dc_plan_norm(dc_numerics numerics, int rows, int width)
{
    dc_plan plan = dc_plan_fixed(DC_OP_NORM, numerics, rows);
    plan.terms = width;
    plan.lanes =
        dc_is_tuned(numerics, DC_OP_NORM) && rows < 512 ? DC_MAX_NORM_LANES : DC_WARP_LANES;
    return plan;
}

const char *const dc_tactic_names[] = { "one-pass", "split-2-in-place", "split-4",
                                        "split-8",  "vendor",           NULL };
const char *const dc_row_class_names[] = { "1-3", "4-63", "64+", NULL };

int dc_row_class(int rows)
{
    return rows < 4 ? 0 : rows < 64 ? 1 : 2;
}

/* Splitting in place saves a workspace by accumulating in the output, as cuBLAS can. The vendor's
 * plan is filled in when it has run. */
dc_plan dc_plan_matmul_by(dc_tactic tactic, dc_numerics numerics, int rows, int k)
{
    int splits = tactic == DC_BY_VENDOR ? 1 : 1 << tactic,
        share = DC_CEIL_DIV(DC_MAX(k, 1), splits);
    dc_plan plan = { .op = DC_OP_MATMUL,
                     .dtype = numerics.dtype,
                     .terms = k,
                     .segment = DC_ROUND_UP(share, 16),
                     .tensor_cores = numerics.tensor_cores,
                     .rows = rows };
    plan.partial = tactic == DC_SPLIT_2_IN_PLACE && plan.segment < k ? plan.dtype : DC_FP32;
    return plan;
}

/* Few rows cannot fill a GPU, so K is split to make more work. */
dc_plan dc_plan_matmul(dc_numerics numerics, int rows, int k)
{
    static const dc_tactic usual[DC_N_ROW_CLASSES] = { DC_SPLIT_4, DC_SPLIT_2_IN_PLACE,
                                                       DC_ONE_PASS };
    if (dc_is_tuned(numerics, DC_OP_MATMUL))
        return dc_plan_matmul_by(usual[dc_row_class(rows)], numerics, rows, k);
    dc_plan plan = dc_plan_matmul_by(DC_ONE_PASS, numerics, rows, k);
    plan.segment = INVARIANT_SEGMENT;
    return plan;
}

/* A prefill kernel walks the keys in tiles. A decode kernel splits them so that the batch has about
 * eight pieces of work a head, and sizes the pieces by its longest sequence. */
dc_plan dc_plan_attention(dc_numerics numerics, int rows, int n_sequences, int max_keys)
{
    dc_plan plan = dc_plan_fixed(DC_OP_ATTENTION, numerics, rows);
    if (numerics.tensor_core_attention) plan.tensor_cores = numerics.tensor_cores;
    plan.segment = plan.tensor_cores ? DC_MAX_MMA_KEY_SEGMENT : INVARIANT_SEGMENT;
    if (!dc_is_tuned(numerics, DC_OP_ATTENTION)) return plan;

    int splits = DC_CEIL_DIV(8, n_sequences);
    int share = rows > n_sequences ? plan.segment / 2 : DC_CEIL_DIV(max_keys, splits);
    plan.segment = DC_MIN(DC_ROUND_UP(share, DC_PAGE), plan.segment);
    return plan;
}

/* One form must serve an invariant prefill and decode, and only the absorbed one can decode at a
 * bearable cost. */
dc_plan dc_plan_latent_attention(dc_numerics numerics, int rows, int n_sequences, int max_keys,
                                 bool has_prefill)
{
    dc_plan plan = dc_plan_attention(numerics, rows, n_sequences, max_keys);
    bool is_tuned = dc_is_tuned(numerics, DC_OP_ATTENTION);
    plan.form = is_tuned && has_prefill ? DC_EXPANDED : DC_ABSORBED;
    plan.partial = is_tuned ? plan.dtype : DC_FP32;
    return plan;
}

dc_plan dc_plan_scan(dc_numerics numerics, int rows)
{
    dc_plan plan = dc_plan_fixed(DC_OP_SCAN, numerics, rows);
    plan.form = dc_is_tuned(numerics, DC_OP_SCAN) ? DC_CHUNKED : DC_PLAIN_FORM;
    return plan;
}

int dc_scan_chunks_until(dc_scan_history h, int end)
{
    for (long begin = h.start; h.is_prefill && begin < end; begin += DC_SCAN_CHUNK) {
        uint64_t digest =
            dc_random_at(dc_random_at(h.chunks, begin), DC_MIN(begin + DC_SCAN_CHUNK, end));
        h.chunks = (int)(digest >> 33) | 1;
    }
    return h.chunks;
}

dc_plan dc_plan_for_scan_row(dc_plan plan, dc_scan_history history, int position)
{
    if (plan.form != DC_CHUNKED) return plan;
    int n_before = (position - history.start) % DC_SCAN_CHUNK;
    plan.order = dc_scan_chunks_until(history, position - n_before);
    if (history.is_prefill)
        plan.terms = n_before + 1;
    else
        plan.form = DC_PLAIN_FORM;
    return plan;
}

dc_plan dc_plan_for_row(dc_plan plan, int row, int position)
{
    plan.row = row;
    if (plan.op == DC_OP_ATTENTION) plan.terms = position + 1;
    plan.segment = DC_MIN(plan.segment, plan.terms);
    return plan;
}

int dc_plan_ring_start(const dc_plan *plan, int column)
{
    long long chunk = DC_CEIL_DIV((long long)plan->rows * plan->width, plan->ranks);
    return (int)(((long long)plan->row * plan->width + column) / chunk + 1) % plan->ranks;
}

static bool same_place(const dc_plan *a, const dc_plan *b)
{
    return a->rows == b->rows && a->row == b->row && a->width == b->width;
}

bool dc_plan_same_op(const dc_plan *a, const dc_plan *b)
{
    return a->op == b->op && a->dtype == b->dtype && a->form == b->form && a->terms == b->terms &&
           a->segment == b->segment && a->lanes == b->lanes && a->partial == b->partial &&
           a->tensor_cores == b->tensor_cores && a->order == b->order &&
           memcmp(&a->vendor, &b->vendor, sizeof a->vendor) == 0 &&
           (a->vendor.library == DC_OWN || same_place(a, b));
}

bool dc_plan_same_reduction(const dc_plan *a, const dc_plan *b)
{
    if (a->ranks != b->ranks) return false;
    if (a->ranks <= 2) return true; /* one addition has no order */
    if (a->reduction != b->reduction) return false;
    if (a->reduction != DC_REDUCE_RING) return same_place(a, b);
    for (int column = 0; column < a->width; column++)
        if (dc_plan_ring_start(a, column) != dc_plan_ring_start(b, column)) return false;
    return true;
}

bool dc_plan_same(const dc_plan *a, const dc_plan *b)
{
    return dc_plan_same_op(a, b) && dc_plan_same_reduction(a, b);
}

bool dc_plan_is_hidden(const dc_plan *plan)
{
    return plan->vendor.library != DC_OWN || (plan->ranks > 2 && plan->reduction != DC_REDUCE_RING);
}

int dc_plan_splits(const dc_plan *plan)
{
    if (plan->vendor.library) return DC_MAX(plan->vendor.splits, 1);
    return plan->segment ? DC_CEIL_DIV(plan->terms, plan->segment) : 1;
}
