#include "harness/run/inspection.h"

#include "harness/run/plan_words.h"

#include <string.h>

/* Another sequence's row counts for a prompt that may inherit it from the prefix cache. */
static int request_of(void *context, const dc_sequence *sequence, int position)
{
    const dc_job *job = ((const dc_inspection *)context)->job;
    if (sequence->tag >= 0 || !job->settings.engine.prefix_cache) return sequence->tag;
    for (int i = 0; i < job->requests.n; i++) {
        const dc_ints *ids = &job->requests.at[i].ids;
        if (position < ids->n &&
            !memcmp(ids->at, sequence->tokens.at, (position + 1) * sizeof(int)))
            return i;
    }
    return -1;
}

static void keep_exhibit(void *context, const dc_op_dump *exhibit)
{
    dc_parcel parcel = { .tap = -1,
                         .rows = exhibit->rows,
                         .width = exhibit->width,
                         .element_size = exhibit->is_double ? sizeof(double) : sizeof(float) };
    snprintf(parcel.subject, sizeof parcel.subject, "%s", exhibit->subject);
    snprintf(parcel.name, sizeof parcel.name, "%s", exhibit->name);
    dc_parcel_write(((const dc_inspection *)context)->parcels, &parcel, exhibit->elements);
}

static bool wants_tap(void *context, int tap)
{
    const dc_inspection *in = context;
    unsigned roles = in->model->graph.taps.at[tap].roles;
    if (in->job->capture.scope == DC_CAPTURE_LOGITS) return roles & DC_ROLE_LOGITS;
    return in->job->capture.scope == DC_CAPTURE_ALL || roles & (DC_ROLE_STREAM | DC_ROLE_ROUTING);
}

static bool wants_row(const dc_job *job, unsigned roles, int request, int position)
{
    if (job->capture.scope != DC_CAPTURE_STREAM) return request >= 0 && request < job->requests.n;
    return request == job->audit.focus.request &&
           (!(roles & DC_ROLE_STREAM) || position % job->capture.stride == 0 ||
            position == job->audit.focus.position);
}

static void keep_rows(void *context, int tap, const float *rows, int first, int n_rows)
{
    const dc_inspection *in = context;
    const dc_tap *t = &in->model->graph.taps.at[tap];
    dc_step step = dc_engine_last_step(*in->engine);
    const dc_slice *slice = step.slices;
    for (int i = 0, start = 0; i < n_rows; i++) {
        int row = dc_tap_is_output(t) ? step.batch->outputs.at[first + i] : i;
        while (row >= start + slice->n_rows)
            start += slice++->n_rows;
        dc_parcel parcel = {
            "", "",       tap,          slice->sequence->tag, slice->first + row - start,
            1,  t->width, sizeof(float)
        };
        if (wants_row(in->job, t->roles, parcel.request, parcel.position))
            dc_parcel_write(in->parcels, &parcel, rows + (size_t)i * t->width);
    }
}

static void choose_shares(double *shares, const dc_job *job, const dc_model *model)
{
    double n_rows = 0, n_outputs = 0, n_keys = 0;
    for (const dc_request *r = job->requests.at; r < job->requests.at + job->requests.n; r++) {
        double length = r->ids.n + r->generate.max_tokens;
        n_rows += length * job->n_passes;
        n_outputs += (double)r->generate.max_tokens * job->n_passes;
        n_keys += length * length / 2 * job->n_passes;
    }
    dc_audit_shares(shares, &model->graph, n_rows, n_outputs, n_keys);
    for (int work = 0; job->audit.coverage > 0 && work < DC_N_WORKS; work++)
        shares[work] = job->audit.coverage;
}

void dc_inspection_attach(dc_inspection *in, dc_engine_options *options)
{
    const dc_audit_order *order = &in->job->audit;
    if (in->job->capture.scope) options->observer = (dc_observer){ wants_tap, keep_rows, in };
    if (!order->ops && order->focus.tap < 0) return;
    in->audit = (dc_audit_options){ .ops = order->ops, order->focus, request_of, keep_exhibit, in };
    choose_shares(in->audit.shares, in->job, in->model);
    options->audit = &in->audit;
}

json_t *dc_violation_to_json(const dc_violation *v)
{
    return json_pack("{si si si si si so sf sf sI sb so}", "tap", v->at.tap, "request",
                     v->at.request, "position", v->at.position, "rank", v->at.rank, "column",
                     v->column, "value", dc_json_from_float(v->value), "exact",
                     isfinite(v->exact.value) ? v->exact.value : 0, "bound", v->exact.bound,
                     "elements", (json_int_t)v->n_elements, "foreign_prefix", v->is_foreign, "plan",
                     dc_plan_to_json(&v->plan));
}

json_t *dc_ledger_to_json(const dc_audit_stats *ledger)
{
    json_t *computed = json_object(), *judged = json_object(), *violations = json_object();
    for (int work = 0; work < DC_N_WORKS; work++) {
        json_object_set_new(computed, dc_work_names[work], json_integer(ledger->n_computed[work]));
        json_object_set_new(judged, dc_work_names[work], json_integer(ledger->n_judged[work]));
    }
    for (int op = 0; op < DC_N_OPS; op++)
        if (ledger->violations[op].n_elements)
            json_object_set_new(violations, dc_op_names[op],
                                dc_violation_to_json(&ledger->violations[op]));
    return json_pack("{so so sf so}", "computed", computed, "judged", judged, "worst",
                     ledger->worst, "violations", violations);
}

json_t *dc_inspection_to_json(const dc_inspection *in)
{
    const dc_auditor *auditor = dc_engine_auditor(*in->engine);
    if (!auditor) return NULL;
    json_t *json = dc_ledger_to_json(dc_auditor_stats(auditor));
    json_object_set_new(json, "focus", dc_ledger_to_json(dc_auditor_focus(auditor)));
    return json;
}
