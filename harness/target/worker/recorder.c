#include "harness/target/worker/recorder.h"

#include <errno.h>
#include <string.h>

dc_recorder dc_recorder_begin(FILE *file, const dc_graph *graph, const dc_engine_settings *settings)
{
    dc_stream_begin(file, graph, settings->dtype, settings->tp);
    return (dc_recorder){ file, graph, settings->tp, settings->prefix_cache,
                          .anomalies = { { -1 }, { -1 } } };
}

static void add_inherited(const dc_recorder *r, const dc_step *step, const dc_slice *slice, int row)
{
    const int *pages = step->batch->pages.at + step->batch->first_page.at[row];
    for (int i = 0; i < slice->first / DC_PAGE; i++) {
        dc_span_record span = { slice->sequence->tag, i * DC_PAGE, pages[i] * DC_PAGE, DC_PAGE };
        dc_stream_add(r->file, DC_RECORD_INHERIT, &span, sizeof span, NULL, 0);
    }
}

static void add_row(const dc_recorder *r, const dc_step *step, dc_row_record row, uint64_t *scratch)
{
    for (int tap = 0; tap < r->graph->taps.n; tap++) {
        int at = dc_tap_is_output(&r->graph->taps.at[tap]) ? row.output : row.row;
        scratch[tap] = at < 0 ? 0 : step->fingerprints[(size_t)tap * step->n_rows + at];
    }
    dc_stream_add(r->file, DC_RECORD_ROW, &row, sizeof row, scratch,
                  r->graph->taps.n * sizeof *scratch);
}

/* A row's token is the sequence's own, so that one which was fed in its place shows at `embed`.
 * Only a rejected draft's is no longer there. */
static void add_rows(const dc_recorder *r, const dc_step *step)
{
    const dc_batch *batch = step->batch;
    uint64_t *scratch = dc_alloc(r->graph->taps.n, sizeof *scratch);
    for (int i = 0, row = 0; i < step->n_slices; row += step->slices[i++].n_rows)
        if (step->slices[i].sequence->tag >= 0 && step->slices[i].inherits)
            add_inherited(r, step, &step->slices[i], row);
    for (int i = 0, row = 0, n_outputs = 0; i < step->n_slices; i++) {
        const dc_slice *slice = &step->slices[i];
        const dc_sequence *s = slice->sequence;
        if (batch->scans.n)
            dc_stream_add(r->file, DC_RECORD_SCAN, &slice->scan, sizeof slice->scan, NULL, 0);
        for (int position = slice->first; position < slice->first + slice->n_rows;
             position++, row++) {
            bool predicts = n_outputs < batch->outputs.n && batch->outputs.at[n_outputs] == row;
            dc_row_record record = { .request = DC_MAX(s->tag, -1),
                                     .position = position,
                                     .token = position < dc_slice_end(slice)
                                                  ? s->tokens.at[position]
                                                  : batch->tokens.at[row],
                                     .slot = r->keeps_all ? batch->slots.at[row] : -1,
                                     .row = row,
                                     .output = predicts ? n_outputs++ : -1 };
            if (s->tag >= 0 || r->keeps_all) add_row(r, step, record, scratch);
        }
        dc_span_record rejected = { s->tag, dc_slice_end(slice) };
        if (s->tag >= 0 && slice->n_rejected)
            dc_stream_add(r->file, DC_RECORD_RETRACT, &rejected, sizeof rejected, NULL, 0);
    }
    free(scratch);
}

static void keep_anomalies(dc_recorder *r, const dc_step *step)
{
    for (const dc_anomaly *a = step->anomalies; a < step->anomalies + step->n_anomalies; a++) {
        const dc_slice *slice = step->slices;
        int offset = a->row;
        for (; offset >= slice->n_rows; slice++)
            offset -= slice->n_rows;
        dc_anomaly_record *kept = &r->anomalies[a->kind];
        if (slice->first + offset >= dc_slice_end(slice)) continue;
        if (slice->sequence->tag >= 0 && (kept->tap < 0 || a->tap < kept->tap))
            *kept = (dc_anomaly_record){ a->tap, slice->sequence->tag, slice->first + offset,
                                         a->rank, a->kind };
    }
}

dc_status dc_recorder_add(dc_recorder *r, const dc_step *step, dc_error *err)
{
    bool has_rows = r->keeps_all;
    for (int i = 0; i < step->n_slices; i++)
        has_rows |= step->slices[i].sequence->tag >= 0;
    if (has_rows) {
        dc_stream_add_step(r->file, r->n_steps, step->plans, r->graph->taps.n * r->n_ranks);
        add_rows(r, step);
        if (step->n_anomalies) keep_anomalies(r, step);
    }
    r->n_steps++;
    return ferror(r->file)
               ? dc_fail(err, "cannot write the recording (see TMPDIR): %s", strerror(errno))
               : DC_OK;
}

void dc_recorder_end(const dc_recorder *r, const dc_auditor *auditor)
{
    for (int i = 0; i < DC_COUNT(r->anomalies); i++)
        if (r->anomalies[i].tap >= 0)
            dc_stream_add(r->file, DC_RECORD_ANOMALY, &r->anomalies[i], sizeof r->anomalies[i],
                          NULL, 0);
    if (auditor)
        dc_stream_add(r->file, DC_RECORD_AUDIT, dc_auditor_stats(auditor), sizeof(dc_audit_stats),
                      dc_auditor_focus(auditor), sizeof(dc_audit_stats));
    dc_stream_add(r->file, DC_RECORD_END, NULL, 0, NULL, 0);
}
