#include "engine/debug/auditor.h"

#include "audit/choice.h"
#include "engine/debug/host_copy.h"
#include "engine/debug/kv_mirror.h"
#include "engine/exec/ranks.h"
#include "kernels/quantize_oracle.h"

#include <string.h>

/* A row of this step that counts for some request. */
typedef struct {
    int slice, request, position;
    int row, output; /* in the step; -1 if it is no output */
} step_row;

struct dc_auditor {
    dc_audit_options options;
    const dc_pass *pass;
    const dc_tokenizer *tokenizer;
    dc_kv_mirror *mirror;
    dc_columns *weights;   /* by tap */
    bool *is_needed;       /* by tap */
    dc_host_copy *copies;  /* by the ranks' buffers */
    dc_host_copy partials; /* of the latest all-reduce */
    dc_audit_stats stats, focus;

    int step;
    const dc_slice *slices;
    DC_LIST(dc_request_facts) requests; /* by slice */
    DC_LIST(step_row) rows, outputs;    /* the second are among the first */
};

static dc_host_copy *copy_of(const dc_auditor *a, int tap)
{
    return &a->copies[a->pass->ranks[0].taps[tap].buffer];
}

static int index_of(const step_row *row, const dc_tap *tap)
{
    return dc_tap_is_output(tap) ? row->output : row->row;
}

static const float *row_of(const dc_auditor *a, const step_row *row, int tap, int rank)
{
    const dc_tap *t = &a->pass->graph->taps.at[tap];
    return dc_host_copy_of(copy_of(a, tap), rank) + (size_t)index_of(row, t) * t->width;
}

static bool is_summed(const dc_auditor *a, int tap)
{
    return a->pass->ranks[0].taps[tap].shard.summed;
}

static dc_checked_row checked_row(const dc_auditor *a, const step_row *row, int rank)
{
    const dc_tap *tap = dc_pass_tap(a->pass);
    const dc_sequence *s = a->slices[row->slice].sequence;
    dc_checked_row out = { { a->pass->tap, row->request, row->position, rank, a->step,
                             index_of(row, tap) },
                           { &a->requests.at[row->slice], row->position, .next_token = -1 },
                           row_of(a, row, a->pass->tap, rank) };
    for (int i = 0; i < DC_MAX_INPUTS && tap->inputs[i] >= 0; i++)
        out.operands.inputs[i] = row_of(a, row, tap->inputs[i], rank);
    if (tap->op == DC_OP_MOE && is_summed(a, a->pass->tap))
        out.operands.routing = row_of(a, row, tap->moe.routing, rank);
    int index = row->position + 1 - s->n_prompt;
    if (tap->roles & DC_ROLE_SAMPLER && index < s->choices.n) {
        dc_choice choice = s->choices.at[index];
        out.operands.next_token =
            dc_recompute_next_token(out.operands.request, row->position, choice.token);
        out.margin = choice.margin;
        out.n_ties = choice.n_ties ? choice.n_ties : -1;
    }
    return out;
}

static bool read_past(float *keys, float *values, void *context, const dc_checked_row *row,
                      int kv_head, int n)
{
    const dc_auditor *a = context;
    dc_past past = { a->mirror, &a->pass->ranks[row->id.rank], dc_pass_tap(a->pass)->past,
                     &a->slices[row->operands.request - a->requests.at] };
    dc_kv_mirror_read(keys, values, past, kv_head, n);
    return true;
}

/* Some rows of the current tap, and where their outcome goes. */
typedef struct {
    const step_row *rows;
    int n_rows;
    double share;
    dc_audit_stats *stats;
    dc_exact *exact;
    const step_row *violations[DC_N_OPS]; /* the rows that have become each op's first */
} job;

/* A copy that has its owner's bits needs no judgement of its own. Of a summed tap, each rank's
 * op is judged by its partial result, and the all-reduce by those. */
static void judge_rank(dc_auditor *a, job *j, const dc_rank *rank, dc_checked_row *rows)
{
    const dc_pass *p = a->pass;
    const dc_tap *tap = dc_pass_tap(p);
    dc_shard shard = rank->taps[p->tap].shard;
    dc_op_check check = {
        .call =
            dc_call_of(p->graph, p->tap, *dc_pass_plan(p, p->tap, rank->index), p->numerics.dtype),
        .columns = copy_of(a, p->tap)->apart[rank->index] ? shard.held : shard.owned,
        .rows = rows,
        .n_rows = j->n_rows,
        .share = j->share,
        .weights = &a->weights[p->tap],
        .read_past = read_past,
        .context = a,
        .stats = j->stats,
        .exact = j->exact,
    };
    if (!check.columns.count && !shard.summed) return;
    if (dc_is_tuned(p->numerics, DC_OP_MOE)) check.call.mixing = p->numerics.dtype;
    check.call.is_own = true;
    if (dc_tap_shares_scale(tap, p->numerics))
        check.call.peak =
            dc_oracle_peak(dc_host_copy_of(copy_of(a, tap->inputs[0]), rank->index),
                           (size_t)dc_pass_rows(p, tap) * p->graph->taps.at[tap->inputs[0]].width);
    for (int i = 0; i < j->n_rows; i++)
        rows[i] = checked_row(a, &j->rows[i], rank->index);
    if (shard.summed) {
        int wrong = dc_op_check_all_reduce(&check, (const float *const *)a->partials.apart,
                                           p->sharding.n_ranks);
        if (wrong >= 0) j->violations[DC_OP_ALLREDUCE] = &j->rows[wrong];
        for (int i = 0; i < j->n_rows; i++)
            rows[i].result = a->partials.apart[rank->index] + (size_t)rows[i].id.row * tap->width;
        check.columns = shard.held;
        check.exact = NULL;
        check.call.terms = rank->taps[tap->inputs[0]].shard.held;
        if (tap->op == DC_OP_MOE)
            check.call.experts = dc_shard_experts(
                &p->sharding, p->graph->taps.at[tap->moe.routing].router.n_experts, rank->index);
        check.call.omits_bias = rank->index > 0;
    }
    int wrong = dc_op_check_run(&check);
    if (wrong >= 0) j->violations[tap->op] = &j->rows[wrong];
}

static void judge_ranks(dc_auditor *a, job *j)
{
    dc_checked_row *rows = dc_alloc(j->n_rows, sizeof *rows);
    EACH_RANK_ANYWHERE (rank, a->pass)
        judge_rank(a, j, rank, rows);
    free(rows);
}

static void dump(const dc_auditor *a, const char *subject, const char *name, const float *elements,
                 int rows, int width)
{
    a->options.dump(a->options.context, &(dc_op_dump){ subject, name, elements, rows, width });
}

static void dump_exact(const dc_auditor *a, const char *subject, const dc_exact *exact, int width)
{
    double *row = dc_alloc(width, sizeof *row);
    for (int is_bound = 0; is_bound < 2; is_bound++) {
        for (int i = 0; i < width; i++)
            row[i] = is_bound ? exact[i].bound : exact[i].value;
        a->options.dump(a->options.context, &(dc_op_dump){ subject, is_bound ? "bound" : "exact",
                                                           row, 1, width, true });
    }
    free(row);
}

static void dump_past(const dc_auditor *a, const char *subject, const step_row *row)
{
    int cache = dc_pass_tap(a->pass)->past, n = row->position + 1;
    dc_heads heads = a->pass->graph->taps.at[cache].heads;
    size_t d = heads.dim, width = heads.n_kv * d;
    float *head = dc_alloc(2 * d * n, sizeof *head), *all = dc_alloc(2 * width * n, sizeof *all);
    EACH_RANK_ANYWHERE (rank, a->pass) {
        dc_span held = rank->taps[cache].shard.held;
        dc_past past = { a->mirror, rank, cache, &a->slices[row->slice] };
        for (int at = held.first; at < held.first + held.count; at += heads.dim) {
            dc_kv_mirror_read(head, head + n * d, past, at / heads.dim, n);
            for (int i = 0; i < 2 * n; i++)
                memcpy(all + i * width + at, head + i * d, d * sizeof *all);
        }
    }
    dump(a, subject, "keys", all, n, (int)width);
    dump(a, subject, "values", all + n * width, n, (int)width);
    free(all);
    free(head);
}

/* Judges one row in full, into `stats`, and hands over all that a reader needs to do the same. */
static void examine(dc_auditor *a, const step_row *row, int rank, const char *subject,
                    dc_audit_stats *stats)
{
    const dc_pass *p = a->pass;
    const dc_tap *tap = dc_pass_tap(p);
    job alone = { row, 1, .share = 1, stats, dc_alloc(tap->width, sizeof(dc_exact)) };
    judge_ranks(a, &alone);
    dump(a, subject, "output", row_of(a, row, p->tap, rank), 1, tap->width);
    dump_exact(a, subject, alone.exact, tap->width);
    for (int i = 0; i < DC_MAX_INPUTS && tap->inputs[i] >= 0; i++) {
        const dc_tap *input = &p->graph->taps.at[tap->inputs[i]];
        dump(a, subject, input->name, row_of(a, row, tap->inputs[i], rank), 1, input->width);
    }
    for (int r = 0; is_summed(a, p->tap) && r < p->sharding.n_ranks; r++) {
        char name[32];
        snprintf(name, sizeof name, "partial.%d", r);
        dump(a, subject, name, a->partials.apart[r] + (size_t)row->row * tap->width, 1, tap->width);
    }
    if (tap->past >= 0) dump_past(a, subject, row);
    free(alone.exact);
}

static void judge_rows(dc_auditor *a, const step_row *rows, int n_rows, double share)
{
    job j = { rows, n_rows, share, &a->stats };
    judge_ranks(a, &j);
    for (int op = 0; op < DC_N_OPS; op++)
        if (j.violations[op])
            examine(a, j.violations[op], a->stats.violations[op].at.rank, dc_op_names[op],
                    &(dc_audit_stats){ 0 });
}

static bool is_judged(const dc_auditor *a, int tap)
{
    return a->options.ops >> a->pass->graph->taps.at[tap].op & 1 ||
           (is_summed(a, tap) && a->options.ops >> DC_OP_ALLREDUCE & 1);
}

static void judge_tap(dc_auditor *a, const step_row *rows, int n_rows)
{
    const dc_pass *p = a->pass;
    if (!dc_comm_leads(p->comm) || !n_rows) return;
    dc_row_id focus = a->options.focus;
    double share = is_judged(a, p->tap) ? a->options.shares[dc_work_of(dc_pass_tap(p)->op)] : 0;
    if (is_judged(a, p->tap)) judge_rows(a, rows, n_rows, share);
    for (int i = 0; p->tap == focus.tap && a->step == focus.step && i < n_rows; i++) {
        if (index_of(&rows[i], dc_pass_tap(p)) != focus.row) continue;
        examine(a, &rows[i], 0, "focus", &a->focus);
        if (share < 1) judge_rows(a, &rows[i], 1, 1); /* so that what it shows counts */
    }
}

static void check_past(dc_auditor *a, dc_past past, const step_row *reader)
{
    const dc_pass *p = a->pass;
    int width = dc_pass_tap(p)->width, column = 0;
    float *found = dc_alloc(2 * (size_t)width, sizeof *found), *wanted = found + width;
    dc_mismatch wrong = dc_kv_mirror_check(found, wanted, past);
    while (!wrong.is_foreign && column < width - 1 &&
           dc_bits(found[column]) == dc_bits(wanted[column]))
        column++;
    dc_violation violation = {
        .n_elements = (long)wrong.n_wrong * width,
        .at = { p->tap, reader->request, wrong.position, past.rank->index, a->step, reader->row },
        .column = column,
        .value = found[column],
        .exact = { wanted[column], 0 },
        .plan = *dc_pass_plan(p, p->tap, past.rank->index),
        .is_foreign = wrong.is_foreign,
    };
    if (wrong.n_wrong && dc_audit_record_violation(&a->stats, DC_OP_KV_WRITE, &violation)) {
        dump(a, dc_op_names[DC_OP_KV_WRITE], "output", found, 1, width);
        dump(a, dc_op_names[DC_OP_KV_WRITE], "written", wanted, 1, width);
    }
    free(found);
}

static void follow_cache(dc_auditor *a, const dc_tap *tap)
{
    EACH_RANK_ANYWHERE (rank, a->pass) {
        if (!rank->device && !dc_comm_leads(a->pass->comm)) continue;
        dc_past past = { a->mirror, rank, a->pass->tap };
        const float *k = dc_host_copy_of(copy_of(a, tap->inputs[0]), rank->index),
                    *v = dc_host_copy_of(copy_of(a, tap->inputs[1]), rank->index);
        size_t at = 0;
        for (past.slice = a->slices; past.slice < a->slices + a->requests.n; past.slice++) {
            dc_kv_mirror_write(past, k + at, v + at);
            at += (size_t)past.slice->n_rows * dc_tap_part_width(tap);
        }
        for (int i = 0; i < a->rows.n; i++) {
            if (past.slice == &a->slices[a->rows.at[i].slice]) continue;
            past.slice = &a->slices[a->rows.at[i].slice];
            check_past(a, past, &a->rows.at[i]);
        }
    }
}

static void inspect_parts(void *context)
{
    dc_auditor *a = context;
    if (a->rows.n) dc_host_copy_take_parts(&a->partials, a->pass);
}

/* The mirror follows every sequence, judged or not, since another may inherit its pages. */
static bool feeds_cache(const dc_graph *graph, int tap)
{
    const dc_tap *reader = &graph->taps.at[tap], *end = graph->taps.at + graph->taps.n;
    for (int layer = reader->layer; reader < end && reader->layer == layer; reader++)
        if (reader->op == DC_OP_KV_WRITE && (reader->inputs[0] == tap || reader->inputs[1] == tap))
            return true;
    return false;
}

static void inspect_tap(void *context)
{
    dc_auditor *a = context;
    const dc_pass *p = a->pass;
    if ((a->rows.n && a->is_needed[p->tap]) || feeds_cache(p->graph, p->tap))
        dc_host_copy_take(copy_of(a, p->tap), p);
    if (dc_pass_tap(p)->op == DC_OP_KV_WRITE) follow_cache(a, dc_pass_tap(p));
    if (dc_tap_is_output(dc_pass_tap(p)))
        judge_tap(a, a->outputs.at, a->outputs.n);
    else
        judge_tap(a, a->rows.at, a->rows.n);
}

static void inspect_host_row(void *context, int output, const float *row)
{
    dc_auditor *a = context;
    if (!a->outputs.n || !a->is_needed[a->pass->tap]) return;
    dc_host_copy_put_row(copy_of(a, a->pass->tap), a->pass, output, row);
    for (int i = 0; i < a->outputs.n; i++)
        if (a->outputs.at[i].output == output) judge_tap(a, &a->outputs.at[i], 1);
}

dc_auditor *dc_auditor_new(const dc_audit_options *options, dc_pass *pass, int n_pages,
                           const dc_tokenizer *tokenizer)
{
    const dc_graph *graph = pass->graph;
    dc_auditor *a = dc_alloc(1, sizeof *a);
    *a = (dc_auditor){ .options = *options,
                       .pass = pass,
                       .tokenizer = tokenizer,
                       .mirror = dc_kv_mirror_new(pass, n_pages),
                       .weights = dc_alloc(graph->taps.n, sizeof(dc_columns)),
                       .is_needed = dc_alloc(graph->taps.n, sizeof(bool)),
                       .copies = dc_alloc(pass->ranks[0].buffers.n, sizeof(dc_host_copy)),
                       .stats.favourite = options->focus.request,
                       .step = -1 };
    for (int tap = 0; tap < graph->taps.n; tap++) {
        if (!is_judged(a, tap) && tap != options->focus.tap) continue;
        a->is_needed[tap] = true;
        for (int i = 0; i < DC_MAX_INPUTS && graph->taps.at[tap].inputs[i] >= 0; i++)
            a->is_needed[graph->taps.at[tap].inputs[i]] = true;
        if (graph->taps.at[tap].op == DC_OP_MOE && is_summed(a, tap))
            a->is_needed[graph->taps.at[tap].moe.routing] = true;
    }
    pass->inspector = (dc_inspector){ inspect_parts, inspect_tap, inspect_host_row, a };
    return a;
}

void dc_auditor_free(dc_auditor *a)
{
    if (!a) return;
    for (int i = 0; i < a->pass->ranks[0].buffers.n; i++)
        dc_host_copy_release(&a->copies[i]);
    dc_host_copy_release(&a->partials);
    for (int tap = 0; tap < a->pass->graph->taps.n; tap++)
        dc_columns_release(&a->weights[tap]);
    dc_kv_mirror_free(a->mirror);
    void *owned[] = { a->weights, a->is_needed,  a->copies, a->requests.at,
                      a->rows.at, a->outputs.at, a };
    for (int i = 0; i < DC_COUNT(owned); i++)
        free(owned[i]);
}

static void spell(dc_text *out, const void *tokenizer, const int *tokens, int n)
{
    dc_tokenizer_decode(out, tokenizer, tokens, n);
}

void dc_auditor_begin_step(dc_auditor *a, const dc_slice *slices, int n_slices)
{
    a->step++;
    a->slices = slices;
    a->requests.n = a->rows.n = a->outputs.n = 0;
    for (int i = 0, row = 0, n_outputs = 0; i < n_slices; i++) {
        const dc_sequence *s = slices[i].sequence;
        DC_PUSH(a->requests, (dc_request_facts){ &s->tokens, s->n_prompt, &s->generate, s->forced,
                                                 a->tokenizer ? spell : NULL, a->tokenizer,
                                                 .is_decoding = !slices[i].scan.is_prefill });
        dc_kv_mirror_claim_slots(a->mirror, &slices[i]);
        for (int position = slices[i].first; position < slices[i].first + slices[i].n_rows;
             position++) {
            step_row r = { i, a->options.request_of(a->options.context, s, position), position,
                           row++, position >= dc_sequence_frontier(s) ? n_outputs++ : -1 };
            if (r.request >= 0) DC_PUSH(a->rows, r);
            if (r.request >= 0 && r.output >= 0) DC_PUSH(a->outputs, r);
        }
    }
}

const dc_audit_stats *dc_auditor_stats(const dc_auditor *a)
{
    return &a->stats;
}

const dc_audit_stats *dc_auditor_focus(const dc_auditor *a)
{
    return &a->focus;
}
