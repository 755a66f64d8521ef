#include "harness/target/worker/inspection.h"

#include "harness/recording/stream.h"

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

static void keep_dump(void *context, const dc_op_dump *dump)
{
    dc_dump_record record = { .rows = dump->rows,
                              .width = dump->width,
                              .element_size = dump->is_double ? sizeof(double) : sizeof(float) };
    snprintf(record.topic, sizeof record.topic, "%s", dump->subject);
    snprintf(record.name, sizeof record.name, "%s", dump->name);
    dc_stream_add(((const dc_inspection *)context)->recording, DC_RECORD_DUMP, &record,
                  sizeof record, dump->elements,
                  (size_t)record.rows * record.width * record.element_size);
}

static bool wants_tap(void *context, int tap)
{
    const dc_inspection *in = context;
    dc_capture_scope scope = in->job->capture.scope;
    unsigned roles = scope == DC_CAPTURE_LOGITS ? DC_ROLE_LOGITS : DC_ROLE_STREAM | DC_ROLE_ROUTING;
    return scope == DC_CAPTURE_ALL || in->model->graph.taps.at[tap].roles & roles;
}

static bool wants_row(const dc_job *job, const dc_tap *tap, int request, int position)
{
    const dc_capture_order *c = &job->capture;
    if (request < 0)
        return c->scope == DC_CAPTURE_ALL && tap->roles & DC_ROLE_CACHE &&
               job->settings.engine.prefix_cache;
    if (c->scope != DC_CAPTURE_STREAM) return request < job->requests.n;
    return request == c->request &&
           (tap->roles & DC_ROLE_ROUTING || position % c->stride == 0 || position == c->position);
}

static void keep_rows(void *context, int index, const float *rows, int first, int n_rows)
{
    const dc_inspection *in = context;
    const dc_tap *tap = &in->model->graph.taps.at[index];
    dc_step step = dc_engine_last_step(*in->engine);
    const dc_slice *slice = step.slices;
    for (int i = 0, start = 0; i < n_rows; i++) {
        int row = dc_tap_is_output(tap) ? step.batch->outputs.at[first + i] : i;
        while (row >= start + slice->n_rows)
            start += slice++->n_rows;
        dc_values_record at = { index, row };
        if (wants_row(in->job, tap, slice->sequence->tag, slice->first + row - start))
            dc_stream_add(in->recording, DC_RECORD_VALUES, &at, sizeof at,
                          rows + (size_t)i * tap->width, tap->width * sizeof *rows);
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
    in->audit = (dc_audit_options){ .ops = order->ops, order->focus, request_of, keep_dump, in };
    choose_shares(in->audit.shares, in->job, in->model);
    options->audit = &in->audit;
}
