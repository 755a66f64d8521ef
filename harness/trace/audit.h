/* audit.h: judges each op of a trace whose inputs the trace holds, against the model and within the
 * envelopes for foreign engines. It stops at the first tap that fails. */
#ifndef DC_TRACE_AUDIT_H
#define DC_TRACE_AUDIT_H

#include "audit/stats.h"
#include "engine/model/model.h"
#include "harness/trace/trace.h"

typedef struct {
    const dc_trace *trace;
    const dc_model *model;
    dc_audit_stats ledger;
    dc_violation first; /* its n_elements is 0 if there is none */
} dc_trace_audit;

/* Fails if the trace is not of this model's shape. `coverage` is a share, or 0 to choose one. */
dc_status dc_trace_audit_run(dc_trace_audit *audit, double coverage, dc_error *err);

/* Judges one row in full. True if that could be done and it is within its envelope. */
bool dc_trace_audit_row(dc_trace_audit *audit, const char *tap, int position);

#endif
