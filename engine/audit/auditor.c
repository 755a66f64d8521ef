#include "engine/audit/auditor.h"

#include "engine/audit/hearing.h"
#include "engine/forward/ranks.h"

#include <string.h>

struct dc_auditor {
    dc_audit_options options;
    const dc_pass *pass;
    dc_shadow *shadow;
    dc_columns *weights; /* by tap */
    dc_view views[DC_N_TAP_KINDS], parts;
    dc_ledger ledger, focus;
    bool is_needed[DC_N_TAP_KINDS];

    int step;
    const dc_slice *slices;
    int n_slices;
    DC_LIST(dc_audited_row) rows, outputs; /* of this step; the second are among the first */
};

static void hand_over(const dc_auditor *a, const char *subject, const char *name,
                      const float *elements, int rows, int width)
{
    a->options.exhibit(a->options.context, &(dc_exhibit){ subject, name, elements, rows, width });
}

static void hand_over_exact(const dc_auditor *a, const char *subject, const dc_exact *exact,
                            int width)
{
    double *row = dc_alloc(width, sizeof *row);
    for (int is_bound = 0; is_bound < 2; is_bound++) {
        for (int i = 0; i < width; i++)
            row[i] = is_bound ? exact[i].bound : exact[i].value;
        a->options.exhibit(a->options.context, &(dc_exhibit){ subject, is_bound ? "bound" : "exact",
                                                              row, 1, width, true });
    }
    free(row);
}

static void hand_over_past(const dc_auditor *a, const char *subject, const dc_hearing *h)
{
    const dc_config *c = &a->pass->model->config;
    size_t n_keys = h->rows->position + 1, d = c->head_dim, width = c->n_kv_heads * d,
           size = a->pass->batch->max_keys * d;
    float *head = dc_alloc(2 * size, sizeof *head),
          *all = dc_alloc(2 * n_keys * width, sizeof *all);
    EACH_RANK_ANYWHERE (rank, a->pass) {
        dc_span heads = dc_shard_kv_heads(&a->pass->sharding, rank->index);
        dc_past past = { a->shadow, rank, a->pass->model->taps.at[h->tap].layer, h->rows->slice };
        for (int i = heads.first; i < heads.first + heads.count; i++) {
            dc_shadow_read(head, head + size, past, i);
            for (size_t row = 0; row < 2 * n_keys; row++)
                memcpy(all + row * width + i * d, head + row / n_keys * size + row % n_keys * d,
                       d * sizeof *all);
        }
    }
    hand_over(a, subject, "keys", all, (int)n_keys, (int)width);
    hand_over(a, subject, "values", all + n_keys * width, (int)n_keys, (int)width);
    free(all);
    free(head);
}

/* Judges one row in full, into `ledger`, and hands over all that a reader needs to do the same. */
static void examine(const dc_auditor *a, dc_hearing h, const dc_audited_row *row, int rank,
                    const char *subject, dc_ledger *ledger)
{
    const dc_tap *taps = a->pass->model->taps.at, *tap = &taps[h.tap];
    h.rows = row;
    h.n_rows = 1;
    h.share = 1;
    h.ledger = ledger;
    h.exact = dc_alloc(tap->width, sizeof *h.exact);
    dc_hearing_hold(&h);
    hand_over(a, subject, "output", dc_hearing_row(&h, row, h.tap, rank), 1, tap->width);
    hand_over_exact(a, subject, h.exact, tap->width);
    for (int i = 0; i < DC_MAX_INPUTS && tap->inputs[i] >= 0; i++)
        hand_over(a, subject, taps[tap->inputs[i]].name,
                  dc_hearing_row(&h, row, tap->inputs[i], rank), 1, taps[tap->inputs[i]].width);
    for (int r = 0; h.parts && r < a->pass->sharding.n_ranks; r++) {
        char name[32];
        snprintf(name, sizeof name, "partial.%d", r);
        hand_over(a, subject, name, h.parts->apart[r] + (size_t)row->row * tap->width, 1,
                  tap->width);
    }
    if (tap->op == DC_OP_ATTENTION) hand_over_past(a, subject, &h);
    free(h.exact);
}

static bool is_wanted(const dc_auditor *a, dc_op op)
{
    return a->options.ops >> op & 1;
}

static bool is_judged(const dc_auditor *a, int index)
{
    return is_wanted(a, a->pass->model->taps.at[index].op) ||
           (a->pass->ranks[0].taps[index].shard.summed && is_wanted(a, DC_OP_ALLREDUCE));
}

static void hold(dc_auditor *a, dc_hearing *h)
{
    dc_hearing_hold(h);
    for (int op = 0; op < DC_N_OPS; op++)
        if (h->convicted[op])
            examine(a, *h, h->convicted[op], a->ledger.violations[op].spot.rank, dc_op_names[op],
                    &(dc_ledger){ 0 });
}

static void judge_tap(dc_auditor *a, int index, const dc_audited_row *rows, int n_rows)
{
    if (!dc_comm_leads(a->pass->comm)) return;
    const dc_tap *tap = &a->pass->model->taps.at[index];
    dc_spot focus = a->options.focus;
    bool is_summed = a->pass->ranks[0].taps[index].shard.summed;
    dc_hearing h = { a->pass,
                     a->views,
                     is_summed ? &a->parts : NULL,
                     a->shadow,
                     &a->weights[index],
                     index,
                     a->step,
                     rows,
                     n_rows,
                     a->options.shares[dc_work_of(tap->op)],
                     &a->ledger };
    if (is_judged(a, index)) hold(a, &h);
    for (int i = 0; index == focus.tap && a->step == focus.step && i < n_rows; i++) {
        if ((dc_tap_is_output(tap->kind) ? rows[i].output : rows[i].row) != focus.place) continue;
        examine(a, h, &rows[i], 0, "focus", &a->focus);
        dc_hearing alone = { a->pass, a->views, h.parts, a->shadow, &a->weights[index], index,
                             a->step, &rows[i], 1,       1,         &a->ledger };
        if (h.share < 1 || !is_wanted(a, tap->op))
            hold(a, &alone); /* so that what it shows counts */
    }
}

static void check_past(dc_auditor *a, dc_past past, const dc_audited_row *reader)
{
    const dc_pass *p = a->pass;
    int width = p->model->taps.at[p->tap].width, column = 0;
    float *found = dc_alloc(2 * (size_t)width, sizeof *found), *wanted = found + width;
    dc_mismatch wrong = dc_shadow_check(found, wanted, past);
    while (!wrong.is_foreign && column < width - 1 &&
           dc_bits(found[column]) == dc_bits(wanted[column]))
        column++;
    dc_violation violation = { (long)wrong.n_wrong * width,
                               { p->tap, reader->request, wrong.position, past.rank->index, a->step,
                                 reader->row },
                               column,
                               found[column],
                               { wanted[column], 0 },
                               p->plans[p->tap * p->sharding.n_ranks + past.rank->index],
                               wrong.is_foreign };
    if (wrong.n_wrong && dc_ledger_convict(&a->ledger, DC_OP_KV_WRITE, &violation)) {
        hand_over(a, dc_op_names[DC_OP_KV_WRITE], "output", found, 1, width);
        hand_over(a, dc_op_names[DC_OP_KV_WRITE], "written", wanted, 1, width);
    }
    free(found);
}

static void follow_cache(dc_auditor *a, const dc_tap *tap)
{
    const dc_tap *taps = a->pass->model->taps.at, *k = &taps[tap->inputs[0]];
    EACH_RANK_ANYWHERE (rank, a->pass) {
        if (!rank->device && !dc_comm_leads(a->pass->comm)) continue;
        dc_past past = { a->shadow, rank, tap->layer };
        size_t at = 0;
        for (past.slice = a->slices; past.slice < a->slices + a->n_slices; past.slice++) {
            dc_shadow_write(past, dc_view_of(&a->views[k->kind], rank->index) + at,
                            dc_view_of(&a->views[DC_TAP_V], rank->index) + at);
            at += (size_t)past.slice->n_rows * k->width;
        }
        for (int i = 0; i < a->rows.n; i++) {
            if (past.slice == a->rows.at[i].slice) continue;
            past.slice = a->rows.at[i].slice;
            check_past(a, past, &a->rows.at[i]);
        }
    }
}

static void inspect_parts(void *context)
{
    dc_auditor *a = context;
    if (a->rows.n) dc_view_take_parts(&a->parts, a->pass);
}

static void inspect_tap(void *context)
{
    dc_auditor *a = context;
    const dc_tap *tap = &a->pass->model->taps.at[a->pass->tap];
    bool feeds_cache = tap->kind >= DC_TAP_K && tap->kind <= DC_TAP_K_ROPE;
    if (feeds_cache || (a->rows.n && a->is_needed[tap->kind]))
        dc_view_take(&a->views[tap->kind], a->pass);
    if (tap->kind == DC_TAP_KV_CACHE) follow_cache(a, tap);
    if (tap->kind == DC_TAP_LOGITS && a->outputs.n)
        judge_tap(a, a->pass->tap, a->outputs.at, a->outputs.n);
    else if (tap->kind != DC_TAP_LOGITS && a->rows.n)
        judge_tap(a, a->pass->tap, a->rows.at, a->rows.n);
}

dc_auditor *dc_auditor_new(const dc_audit_options *options, dc_pass *pass, int n_pages)
{
    dc_auditor *a = dc_alloc(1, sizeof *a);
    *a = (dc_auditor){ *options,
                       pass,
                       dc_shadow_new(pass, n_pages),
                       dc_alloc(pass->model->taps.n, sizeof(dc_columns)),
                       .step = -1,
                       .ledger.favourite = options->focus.request };
    a->views[DC_TAP_SCORES].whole = dc_alloc(pass->model->config.vocab, sizeof(float));
    a->views[DC_TAP_TOKEN].whole = dc_alloc(1, sizeof(float));
    const dc_tap *taps = pass->model->taps.at;
    for (int tap = 0; tap < pass->model->taps.n; tap++) {
        if (!is_judged(a, tap) && tap != options->focus.tap) continue;
        a->is_needed[taps[tap].kind] = true;
        for (int i = 0; i < DC_MAX_INPUTS && taps[tap].inputs[i] >= 0; i++)
            a->is_needed[taps[taps[tap].inputs[i]].kind] = true;
    }
    pass->inspector = (dc_inspector){ inspect_parts, inspect_tap, a };
    return a;
}

void dc_auditor_free(dc_auditor *a)
{
    if (!a) return;
    for (int kind = 0; kind < DC_N_TAP_KINDS; kind++)
        dc_view_release(&a->views[kind]);
    dc_view_release(&a->parts);
    for (int tap = 0; tap < a->pass->model->taps.n; tap++)
        dc_columns_release(&a->weights[tap]);
    free(a->weights);
    dc_shadow_free(a->shadow);
    free(a->rows.at);
    free(a->outputs.at);
    free(a);
}

void dc_auditor_begin_step(dc_auditor *a, const dc_slice *slices, int n_slices)
{
    a->step++;
    a->slices = slices;
    a->n_slices = n_slices;
    a->rows.n = a->outputs.n = 0;
    int row = 0, n_outputs = 0;
    for (const dc_slice *slice = slices; slice < slices + n_slices; slice++) {
        dc_shadow_claim_slots(a->shadow, slice);
        for (int position = slice->first; position < slice->first + slice->n_rows; position++) {
            dc_audited_row r = {
                slice, a->options.request_of(a->options.context, slice->sequence, position),
                position, row++,
                position >= dc_sequence_frontier(slice->sequence) ? n_outputs++ : -1
            };
            if (r.request >= 0) DC_PUSH(a->rows, r);
            if (r.request >= 0 && r.output >= 0) DC_PUSH(a->outputs, r);
        }
    }
}

void dc_auditor_judge_choice(dc_auditor *a, int output, const float *scores, int token)
{
    const dc_model *model = a->pass->model;
    for (const dc_audited_row *row = a->outputs.at; row && row < a->outputs.at + a->outputs.n;
         row++) {
        if (row->output != output) continue;
        memcpy(a->views[DC_TAP_SCORES].whole, scores, model->config.vocab * sizeof *scores);
        *a->views[DC_TAP_TOKEN].whole = (float)token;
        judge_tap(a, model->taps.n - 2, row, 1);
        judge_tap(a, model->taps.n - 1, row, 1);
    }
}

const dc_ledger *dc_auditor_ledger(const dc_auditor *a)
{
    return &a->ledger;
}

const dc_ledger *dc_auditor_focus(const dc_auditor *a)
{
    return &a->focus;
}

void dc_audit_shares(double *shares, const dc_model *model, double n_rows, double n_outputs,
                     double n_keys)
{
    /* In multiply-adds, of which fp64 does about a billion a second. Other ops take longer. */
    static const double quick = 1e8, ceiling = 2e10, cost_of_element = 20;
    double work[DC_N_WORKS] = { 0 };
    for (const dc_tap *tap = model->taps.at; tap < model->taps.at + model->taps.n; tap++) {
        double n = (dc_tap_is_output(tap->kind) ? n_outputs : n_rows) * tap->width;
        const dc_tap *input = &model->taps.at[DC_MAX(tap->inputs[0], 0)];
        work[dc_work_of(tap->op)] += tap->op == DC_OP_MATMUL      ? n * dc_tap_part_width(input)
                                     : tap->op == DC_OP_ATTENTION ? 4 * n_keys * tap->width
                                                                  : n * cost_of_element;
    }
    for (int w = 0; w < DC_N_WORKS; w++)
        shares[w] = fmin(fmin(fmax(quick, work[w] / 64), ceiling) / work[w], 1);
}
