#include "harness/trace/audit.h"

#include "engine/audit/auditor.h"
#include "engine/audit/envelope.h"

#include <string.h>

enum { ROWS_AT_ONCE = 64 };

/* One tap, over a stretch of positions. */
typedef struct {
    dc_trace_audit *audit;
    const dc_tap *tap;
    dc_envelope envelope;
    int stride; /* every so many columns of a matmul, heads, or rows are judged */
    int n_rows;
    dc_operands rows[ROWS_AT_ONCE];
    const float *results[ROWS_AT_ONCE];
    dc_columns weights;
    long n_failed;
} hearing;

static const dc_trace_tap *held(const dc_trace_audit *audit, int tap)
{
    return tap < 0 ? NULL : dc_trace_find(audit->trace, audit->model->taps.at[tap].name);
}

static void judge(hearing *h, int row, int column, dc_exact exact)
{
    float value = h->results[row][column];
    if (dc_ledger_admits(&h->audit->ledger, h->tap->op, exact, value)) return;
    dc_violation *first = &h->audit->first, found = {
        1, { h->envelope.call.tap, 0, h->rows[row].position }, column, value, exact
    };
    h->n_failed++;
    if (!first->n_elements || found.spot.tap < first->spot.tap ||
        (found.spot.tap == first->spot.tap && found.spot.position < first->spot.position))
        *first = found;
}

static void judge_products(hearing *h)
{
    for (int column = h->rows[0].position % DC_MIN(h->stride, h->tap->width);
         column < h->tap->width; column += h->stride)
        for (int row = 0; row < h->n_rows; row++)
            judge(h, row, column,
                  dc_envelope_product(&h->weights, &h->envelope, &h->rows[row], column));
}

/* One KV head of a tap at positions [0, n), or false if the trace lacks one. */
static bool read_head(float *out, const dc_trace_tap *tap, int first_column, int head_dim, int n)
{
    float *row = dc_alloc(tap ? tap->tap.width : 1, sizeof *row);
    int position = 0;
    for (; position < n && dc_trace_row(row, tap, position); position++)
        memcpy(out + (size_t)position * head_dim, row + first_column, head_dim * sizeof *row);
    free(row);
    return position == n;
}

/* From the keys and values as they were computed, or else as the cache held them. */
static void judge_attention(hearing *h)
{
    const dc_config *c = &h->audit->model->config;
    int cache = h->envelope.call.tap - 1, n = h->rows[h->n_rows - 1].position + 1, d = c->head_dim,
        group = c->n_heads / c->n_kv_heads;
    const dc_trace_tap *k = held(h->audit, h->tap[-1].inputs[0]),
                       *v = held(h->audit, h->tap[-1].inputs[1]);
    int values_at = k && v ? 0 : c->n_kv_heads * d;
    if (values_at) k = v = held(h->audit, cache);
    float *keys = dc_alloc(2 * (size_t)n * d, sizeof *keys), *values = keys + (size_t)n * d;
    dc_exact exact[DC_MAX_HEAD_DIM];
    for (int head = 0; head < c->n_heads; head++) {
        if (head % group == 0 && !(read_head(keys, k, head / group * d, d, n) &&
                                   read_head(values, v, values_at + head / group * d, d, n)))
            break;
        for (int row = 0; row < h->n_rows; row++) {
            if ((h->rows[row].position + head) % h->stride) continue;
            dc_head inputs = dc_head_of(&h->envelope.call, &h->rows[row], head, keys, values);
            dc_envelope_attention(exact, &h->envelope, &inputs);
            for (int i = 0; i < d; i++)
                judge(h, row, head * d + i, exact[i]);
        }
    }
    free(keys);
}

static void judge_rows(hearing *h)
{
    dc_exact *exact = dc_alloc(h->tap->width, sizeof *exact);
    for (int row = 0; row < h->n_rows; row++) {
        if ((h->rows[row].position + 1) % h->stride && row != h->n_rows - 1 &&
            h->tap->op != DC_OP_ROUTER)
            continue;
        dc_envelope_row(exact, &h->envelope, &h->rows[row], h->results[row]);
        for (int column = 0; column < h->tap->width; column++)
            judge(h, row, column, exact[column]);
    }
    free(exact);
}

/* Without a KV cache, later steps attended to keys that were computed again and not recorded. */
static bool can_judge(const hearing *h, int position)
{
    const dc_trace *trace = h->audit->trace;
    return h->tap->kind <= DC_TAP_LOGITS &&
           !(h->tap->op == DC_OP_ATTENTION && dc_json_at(trace->file.metadata, "recomputed") &&
             position >= trace->n_prompt);
}

/* `memory` has room for ROWS_AT_ONCE rows of the tap and of its inputs. */
static void load_row(hearing *h, float *memory, size_t row_size, int position)
{
    float *at = memory + h->n_rows * row_size;
    dc_operands row = { position, h->audit->trace->tokens.at[position] };
    h->results[h->n_rows] = at;
    if (!can_judge(h, position) ||
        !dc_trace_row(at, held(h->audit, h->envelope.call.tap), position))
        return;
    h->audit->ledger.n_computed[dc_work_of(h->tap->op)] += h->tap->width;
    at += h->tap->width;
    for (int i = 0; i < DC_MAX_INPUTS && h->tap->inputs[i] >= 0; i++) {
        if (!dc_trace_row(at, held(h->audit, h->tap->inputs[i]), position)) return;
        row.inputs[i] = at;
        at += h->audit->model->taps.at[h->tap->inputs[i]].width;
    }
    if (dc_operands_are_sound(&h->envelope.call, &row)) h->rows[h->n_rows++] = row;
}

/* Returns how many elements failed. It ends with the first stretch of rows in which any did. */
static long judge_tap(dc_trace_audit *audit, int tap, int first, int end, int stride)
{
    const dc_tap *taps = audit->model->taps.at;
    hearing h = { audit, &taps[tap],
                  dc_envelope_of(audit->model, tap, audit->trace->dtype, audit->trace->kv_dtype),
                  stride };
    size_t row_size = h.tap->width;
    for (int i = 0; i < DC_MAX_INPUTS && h.tap->inputs[i] >= 0; i++)
        row_size += taps[h.tap->inputs[i]].width;
    float *memory = dc_alloc(DC_MIN(end - first, ROWS_AT_ONCE) * row_size, sizeof *memory);
    for (int position = first; position < end && !h.n_failed; h.n_rows = 0) {
        while (position < end && h.n_rows < ROWS_AT_ONCE)
            load_row(&h, memory, row_size, position++);
        if (h.n_rows)
            (h.tap->op == DC_OP_MATMUL      ? judge_products
             : h.tap->op == DC_OP_ATTENTION ? judge_attention
                                            : judge_rows)(&h);
        dc_file_drop_pages(&audit->trace->file.mapping);
    }
    dc_columns_release(&h.weights);
    free(memory);
    return h.n_failed;
}

/* A sample may have passed over the first wrong row, so the rows before are now judged in full.
 * They have been counted already. */
static void find_the_start(dc_trace_audit *audit)
{
    dc_ledger counted = audit->ledger;
    long n = judge_tap(audit, audit->first.spot.tap, 0, audit->first.spot.position + 1, 1);
    audit->first.n_elements = DC_MAX(n, 1);
    audit->ledger = counted;
}

static dc_status check_shapes(const dc_trace_audit *audit, dc_error *err)
{
    const dc_trace *trace = audit->trace;
    const dc_config *c = &audit->model->config;
    for (int i = 0; i < trace->taps.n; i++) {
        const dc_trace_tap *t = &trace->taps.at[i];
        int own = dc_model_tap(audit->model, t->name);
        if (t->tap.layer >= c->n_layers)
            return dc_fail(err, "it has %s, and the model has %d layers", t->name, c->n_layers);
        if (own >= 0 && t->tap.width != audit->model->taps.at[own].width)
            return dc_fail(err, "its %s is %d wide, and the model's %d", t->name, t->tap.width,
                           audit->model->taps.at[own].width);
    }
    for (int i = 0; i < trace->tokens.n; i++)
        if (trace->tokens.at[i] >= c->vocab ||
            (audit->model->position_table.bytes && i >= c->context))
            return dc_fail(err, "its token %d lies outside the model's vocabulary or context", i);
    return DC_OK;
}

dc_status dc_trace_audit_run(dc_trace_audit *audit, double coverage, dc_error *err)
{
    if (check_shapes(audit, err) != DC_OK)
        return dc_fail(err, "%s is not a trace of this model: %s", audit->trace->file.path,
                       err->message);
    const dc_trace_tap *logits = dc_trace_find(audit->trace, "logits");
    int n = audit->trace->tokens.n;
    double shares[DC_N_WORKS];
    dc_audit_shares(shares, audit->model, n, logits ? (double)logits->rows->shape[0] : 0,
                    (double)n * n / 2);
    for (int tap = 0; tap < audit->model->taps.n && !audit->first.n_elements; tap++) {
        double share = coverage > 0 ? coverage : shares[dc_work_of(audit->model->taps.at[tap].op)];
        if (held(audit, tap)) judge_tap(audit, tap, 0, n, (int)fmin(round(1 / share), 1e6));
    }
    if (audit->first.n_elements) find_the_start(audit);
    return DC_OK;
}

bool dc_trace_audit_row(dc_trace_audit *audit, const char *name, int position)
{
    int tap = dc_model_tap(audit->model, name);
    if (tap < 0) return false;
    dc_ledger counted = audit->ledger;
    dc_work work = dc_work_of(audit->model->taps.at[tap].op);
    long n_failed = judge_tap(audit, tap, position, position + 1, 1);
    bool is_whole =
        audit->ledger.n_judged[work] - counted.n_judged[work] == audit->model->taps.at[tap].width;
    audit->ledger = counted;
    if (n_failed) find_the_start(audit);
    return is_whole && !n_failed;
}
