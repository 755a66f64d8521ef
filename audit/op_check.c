#include "audit/op_check.h"

#include "audit/choice.h"
#include "base/random.h"

#define EACH_ROW(row, c) \
    for (const dc_checked_row *row = (c)->rows; row < (c)->rows + (c)->n_rows; row++)

typedef struct {
    const dc_op_check *check;
    dc_op op;
    bool *is_sound; /* by row */
    int first_violation;
} progress;

/* Steps of the golden ratio round a circle leave no long gap, and fall into no period that a bug
 * could hide in. Index 0 is always in the sample. */
static bool is_sampled(uint64_t index, double share)
{
    return (double)(index * 0x9e3779b97f4a7c15U >> 11) * 0x1p-53 < share;
}

/* Where the sample of a request's rows starts. */
static uint64_t offset_of(const dc_row_id *id)
{
    return dc_random_at(id->tap, id->request);
}

static bool is_row_sampled(const dc_op_check *c, const dc_checked_row *row)
{
    return is_sampled(offset_of(&row->id) + row->id.position, c->share) ||
           (c->n_rows > 1 && row == &c->rows[c->n_rows - 1]);
}

static void record(progress *p, const dc_checked_row *row, dc_violation violation)
{
    violation.n_elements = 1;
    violation.at = row->id;
    violation.plan = p->check->call.plan;
    if (dc_audit_record_violation(p->check->stats, p->op, &violation))
        p->first_violation = (int)(row - p->check->rows);
}

static void judge(progress *p, const dc_checked_row *row, int column, dc_exact exact)
{
    float value = row->result[column];
    if (p->check->envelope) exact = dc_envelope_stored(p->check->envelope, exact);
    if (p->check->exact) p->check->exact[column] = exact;
    if (!dc_audit_admits(p->check->stats, p->op, exact, value))
        record(p, row, (dc_violation){ .column = column, .value = value, .exact = exact });
}

/* Column by column, so that each column of weights is read once for all rows. */
static void judge_products(progress *p)
{
    const dc_op_check *c = p->check;
    const dc_row_id *id = &c->rows->id;
    int n = c->call.tap->n_parts * c->columns.count;
    int start = (int)(dc_random_at(offset_of(id) + id->step, id->position) % n);
    for (int i = 0; i < n; i++) {
        if (!is_sampled((i + start) % n, c->share)) continue;
        int column = i / c->columns.count * dc_tap_part_width(c->call.tap) + c->columns.first +
                     i % c->columns.count;
        EACH_ROW (row, c) {
            if (!p->is_sound[row - c->rows]) continue;
            dc_factors f = dc_factors_of(c->weights, &c->call, &row->operands, column);
            const float *doubts = row->doubts ? row->doubts + (f.x - *row->operands.inputs) : NULL;
            judge(p, row, column,
                  c->envelope ? dc_envelope_product(c->envelope, f, doubts, c->call.terms.count)
                              : dc_oracle_dot(f.x, f.weights, f.bias, &c->call.plan));
        }
    }
}

static bool is_head_judged(const progress *p, const dc_checked_row *row, int head)
{
    const dc_op_check *c = p->check;
    uint64_t index =
        offset_of(&row->id) + (uint64_t)row->id.position * c->call.tap->heads.n_query + head;
    return p->is_sound[row - c->rows] && is_sampled(index, c->share);
}

/* Rows [first, end) are one request's. */
static void judge_heads(progress *p, const dc_checked_row *first, const dc_checked_row *end)
{
    const dc_op_check *c = p->check;
    dc_heads heads = c->call.tap->heads;
    int n_keys = end[-1].id.position + 1, loaded = -1;
    size_t size = (size_t)n_keys * heads.dim;
    float *keys = dc_alloc(2 * size, sizeof *keys), *values = keys + size;
    bool is_known = true;
    for (int at = c->columns.first; at < c->columns.first + c->columns.count; at += heads.dim) {
        int head = at / heads.dim, kv_head = head / (heads.n_query / heads.n_kv);
        for (const dc_checked_row *row = first; is_known && row < end; row++) {
            if (!is_head_judged(p, row, head)) continue;
            if (loaded != kv_head)
                is_known = c->read_past(keys, values, c->context, row, kv_head, n_keys);
            if (!is_known) break;
            loaded = kv_head;
            dc_exact exact[DC_MAX_HEAD_DIM];
            float sink;
            dc_head inputs = dc_head_of(&c->call, &row->operands, head, keys, values, &sink);
            if (c->envelope)
                dc_envelope_attention(exact, c->envelope, &inputs);
            else
                dc_oracle_attention(exact, &inputs);
            for (int i = 0; i < heads.dim; i++)
                judge(p, row, at + i, exact[i]);
        }
    }
    free(keys);
}

/* For the ops that only our engine records. A trace does not say by which plan, so it may be any.
 */
static dc_call call_with_any_plan(const dc_op_check *c)
{
    dc_call call = c->call;
    if (!c->envelope) return call;
    call.plan.dtype = call.plan.partial = call.weights;
    call.plan.form = call.tap->op == DC_OP_SCAN ? DC_CHUNKED : DC_PLAIN_FORM;
    return call;
}

static bool are_finite(const float *x, size_t n)
{
    while (n > 0 && dc_is_finite(x[n - 1]))
        n--;
    return n == 0;
}

static void judge_latent_head(progress *p, const dc_checked_row *first, const dc_checked_row *end,
                              const float *latents, int head)
{
    dc_call call = call_with_any_plan(p->check);
    dc_latent_shape s = call.tap->attention.latent;
    float *weights = NULL;
    dc_expansion *expansion = NULL;
    for (const dc_checked_row *row = first; row < end; row++) {
        if (!is_head_judged(p, row, head)) continue;
        if (!expansion) {
            weights = dc_tap_latent_weights(call.tap, head, call.weights);
            expansion = dc_expansion_new(latents, end[-1].id.position + 1, weights, s);
        }
        dc_exact exact[DC_MAX_HEAD_DIM];
        dc_oracle_latent_attention(
            exact, expansion, row->operands.inputs[0] + (size_t)head * (s.rope_dim + s.own_dim),
            row->id.position + 1, 1 / sqrt((double)call.tap->attention.scale_base), &call.plan);
        for (int i = 0; i < s.value_dim; i++)
            judge(p, row, head * s.value_dim + i, exact[i]);
    }
    dc_expansion_free(expansion);
    free(weights);
}

/* The same rows, of latent attention. */
static void judge_latent_heads(progress *p, const dc_checked_row *first, const dc_checked_row *end)
{
    const dc_op_check *c = p->check;
    int dim = c->call.tap->heads.dim, n = end[-1].id.position + 1;
    size_t size = (size_t)n * c->call.graph->taps.at[c->call.tap->past].heads.dim;
    float *past = dc_alloc(2 * size, sizeof *past);
    if (c->read_past(past, past + size, c->context, first, 0, n) && are_finite(past, size))
        for (int at = c->columns.first; at < c->columns.first + c->columns.count; at += dim)
            judge_latent_head(p, first, end, past, at / dim);
    free(past);
}

/* The same rows. A head that is in the sample is judged in all of them, since one pass over the
 * past gives them all. */
static void judge_scans(progress *p, const dc_checked_row *first, const dc_checked_row *end)
{
    const dc_op_check *c = p->check;
    dc_call call = call_with_any_plan(c);
    int dim = c->call.tap->heads.dim, start = first->id.position, n = end[-1].id.position + 1;
    size_t size = (size_t)n * c->call.graph->taps.at[c->call.tap->past].heads.dim;
    float *past = dc_alloc(2 * size, sizeof *past);
    for (int head = c->columns.first / dim; head * dim < c->columns.first + c->columns.count;
         head++) {
        uint64_t index =
            offset_of(&first->id) + (uint64_t)start * c->call.tap->heads.n_query + head;
        bool is_sound = is_sampled(index, c->share) &&
                        c->read_past(past, past + size, c->context, first, head, n) &&
                        are_finite(past, 2 * size);
        if (!is_sound) continue;
        dc_exact *exact =
            dc_recompute_scan(&call, first->operands.request, head, past, past + size, start, n);
        for (const dc_checked_row *row = first; row < end; row++)
            for (int i = 0; i < dim; i++)
                judge(p, row, head * dim + i, exact[(size_t)(row->id.position - start) * dim + i]);
        free(exact);
    }
    free(past);
}

static void judge_by_request(progress *p)
{
    const dc_checked_row *first = p->check->rows, *last = first + p->check->n_rows - 1;
    EACH_ROW (row, p->check) {
        if (row < last && row[1].operands.request == first->operands.request) continue;
        if (p->op == DC_OP_SCAN)
            judge_scans(p, first, row + 1);
        else
            (dc_tap_is_latent(p->check->call.tap) ? judge_latent_heads : judge_heads)(p, first,
                                                                                      row + 1);
        first = row + 1;
    }
}

/* These are no elements of the tap, so they are not counted as such. */
static void judge_margin(progress *p, const dc_checked_row *row)
{
    const dc_call *call = &p->check->call;
    dc_exact margin;
    int n_ties;
    dc_recompute_margin(&margin, &n_ties, row->operands.inputs[0],
                        call->graph->taps.at[call->tap->inputs[0]].width);
    if (n_ties != row->n_ties)
        record(p, row,
               (dc_violation){
                   .value = (float)row->n_ties, .exact = { n_ties }, .aspect = DC_ASPECT_TIES });
    else if (dc_is_finite((float)margin.value) && !dc_exact_admits(margin, row->margin))
        record(p, row,
               (dc_violation){ .value = row->margin, .exact = margin, .aspect = DC_ASPECT_MARGIN });
}

static void judge_rows(progress *p)
{
    const dc_op_check *c = p->check;
    const dc_tap *tap = c->call.tap;
    bool is_in_full =
        tap->op == DC_OP_EMBED || tap->op == DC_OP_ROUTER || tap->roles & DC_ROLE_SAMPLER;
    dc_exact *exact = dc_alloc(tap->width, sizeof *exact);
    EACH_ROW (row, c) {
        if (!p->is_sound[row - c->rows] || !(is_in_full || is_row_sampled(c, row))) continue;
        dc_recompute_row(exact, &c->call, &row->operands, row->result);
        if (c->envelope)
            dc_envelope_widen(exact, c->envelope, &c->call, &row->operands, row->result);
        for (int first = c->columns.first; first < tap->width; first += dc_tap_part_width(tap))
            for (int column = first; column < first + c->columns.count; column++)
                judge(p, row, column, exact[column]);
        if (tap->op == DC_OP_SAMPLE && row->n_ties && dc_exact_admits(*exact, *row->result))
            judge_margin(p, row);
    }
    free(exact);
}

static progress begin(const dc_op_check *c, dc_op op)
{
    c->stats->n_computed[dc_work_of(op)] +=
        (long)c->n_rows * c->columns.count * c->call.tap->n_parts;
    return (progress){ c, op, .first_violation = -1 };
}

int dc_op_check_run(const dc_op_check *c)
{
    if (!c->n_rows || !c->columns.count) return -1;
    progress p = begin(c, c->call.tap->op);
    p.is_sound = dc_alloc(c->n_rows, sizeof *p.is_sound);
    EACH_ROW (row, c)
        p.is_sound[row - c->rows] = dc_operands_are_sound(&c->call, &row->operands);
    if (p.op == DC_OP_MATMUL)
        judge_products(&p);
    else if (p.op == DC_OP_ATTENTION || p.op == DC_OP_SCAN)
        judge_by_request(&p);
    else
        judge_rows(&p);
    free(p.is_sound);
    return p.first_violation;
}

int dc_op_check_all_reduce(const dc_op_check *c, const float *const *parts, int n_ranks)
{
    progress p = begin(c, DC_OP_ALLREDUCE);
    int width = c->call.tap->width;
    EACH_ROW (row, c) {
        if (!c->columns.count || !is_row_sampled(c, row)) continue;
        for (int column = 0; column < width; column++) {
            float terms[DC_MAX_RANKS];
            for (int r = 0; r < n_ranks; r++)
                terms[r] = parts[r][(size_t)row->id.row * width + column];
            judge(&p, row, column, dc_oracle_reduce(terms, n_ranks, c->call.plan.dtype));
        }
    }
    return p.first_violation;
}

/* For a scan and for latent attention, each decode step goes over its whole past again, which is
 * 2 * n_keys / n_rows long. */
static double work_on_past(const dc_tap *tap, double n_rows, double n_outputs, double n_keys)
{
    double n_positions = n_rows + n_outputs * 2 * n_keys / fmax(n_rows, 1);
    if (tap->op == DC_OP_SCAN) return 6.0 * tap->width * tap->scan.shape.key_dim * n_positions;
    double work = 4 * n_keys * tap->width;
    if (!dc_tap_is_latent(tap)) return work;
    return 2 * work +
           2.0 * tap->weight.k * (n_keys * tap->heads.n_query + n_positions * tap->weight.n);
}

void dc_audit_shares(double *shares, const dc_graph *graph, double n_rows, double n_outputs,
                     double n_keys)
{
    /* In multiply-adds, of which fp64 does about a billion a second. Other ops take longer. */
    static const double quick = 1e8, ceiling = 2e10, cost_of_element = 20;
    double work[DC_N_WORKS] = { 0 };
    for (const dc_tap *tap = graph->taps.at; tap < graph->taps.at + graph->taps.n; tap++) {
        double n = (dc_tap_is_output(tap) ? n_outputs : n_rows) * tap->width;
        work[dc_work_of(tap->op)] += tap->op == DC_OP_MATMUL ? n * tap->weight.k
                                     : tap->past >= 0 ? work_on_past(tap, n_rows, n_outputs, n_keys)
                                                      : n * cost_of_element;
    }
    for (int w = 0; w < DC_N_WORKS; w++)
        shares[w] = fmin(fmin(fmax(quick, work[w] / 64), ceiling) / work[w], 1);
}
