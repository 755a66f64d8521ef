#include "harness/trace/audit.h"

#include "audit/stored.h"

static bool read_row(float *out, void *context, int tap, int position)
{
    const dc_trace_audit *audit = context;
    if (position % 64 == 63) dc_file_drop_pages(&audit->trace->file.mapping);
    return dc_trace_row(out, dc_trace_find(audit->trace, audit->model->graph.taps.at[tap].name),
                        position);
}

static dc_stored_rows rows_of(dc_trace_audit *audit)
{
    const dc_trace *trace = audit->trace;
    return (dc_stored_rows){ .graph = &audit->model->graph,
                             .tokens = trace->tokens,
                             .n_prompt = trace->n_prompt,
                             .dtype = trace->dtype,
                             .kv_dtype = trace->kv_dtype,
                             .is_recomputed = dc_json_at(trace->file.metadata, "recomputed"),
                             .read = read_row,
                             .context = audit };
}

static void find_first(dc_trace_audit *audit)
{
    for (int op = 0; op < DC_N_OPS; op++) {
        const dc_violation *v = &audit->ledger.violations[op];
        if (v->n_elements && (!audit->first.n_elements || v->at.tap <= audit->first.at.tap))
            audit->first = *v;
    }
}

static dc_status check_shapes(const dc_trace_audit *audit, dc_error *err)
{
    const dc_trace *trace = audit->trace;
    const dc_config *c = &audit->model->config;
    for (int i = 0; i < trace->taps.n; i++) {
        const dc_trace_tap *t = &trace->taps.at[i];
        int own = dc_graph_find(&audit->model->graph, t->name);
        if (t->tap.layer >= c->n_layers)
            return dc_fail(err, "it has %s, and the model has %d layers", t->name, c->n_layers);
        if (own >= 0 && t->tap.width != audit->model->graph.taps.at[own].width)
            return dc_fail(err, "its %s is %d wide, and the model's %d", t->name, t->tap.width,
                           audit->model->graph.taps.at[own].width);
    }
    for (int i = 0; i < trace->tokens.n; i++)
        if (trace->tokens.at[i] >= c->vocab || (c->family->position_table && i >= c->context))
            return dc_fail(err, "its token %d lies outside the model's vocabulary or context", i);
    return DC_OK;
}

dc_status dc_trace_audit_run(dc_trace_audit *audit, double coverage, dc_error *err)
{
    if (check_shapes(audit, err) != DC_OK)
        return dc_fail(err, "%s is not a trace of this model: %s", audit->trace->file.path,
                       err->message);
    dc_stored_rows rows = rows_of(audit);
    dc_audit_stored(&audit->ledger, NULL, &rows, coverage);
    find_first(audit);
    dc_file_drop_pages(&audit->trace->file.mapping);
    return DC_OK;
}

bool dc_trace_audit_row(dc_trace_audit *audit, const char *name, int position)
{
    int tap = dc_graph_find(&audit->model->graph, name);
    dc_stored_rows rows = rows_of(audit);
    bool is_sound = tap >= 0 && dc_audit_stored_row(&audit->ledger, &rows, tap, position);
    find_first(audit);
    return is_sound;
}
