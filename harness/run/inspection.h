/* inspection.h: a worker's side of the audit and the captures that its job orders. */
#ifndef DC_INSPECTION_H
#define DC_INSPECTION_H

#include "harness/run/job.h"
#include "harness/run/parcels.h"

typedef struct {
    const dc_job *job;
    const dc_model *model;
    FILE *parcels;
    dc_engine *const *engine; /* where it will be */
    dc_audit_options audit;
} dc_inspection;

/* Sets the observer and the audit of `options`. The inspection must outlive the engine. */
void dc_inspection_attach(dc_inspection *inspection, dc_engine_options *options);

/* NULL without an audit. Otherwise the ledger: "computed" and "judged" by kind of work, "worst" and
 * "violations" by op; and the same of the "focus". */
json_t *dc_inspection_to_json(const dc_inspection *inspection);

json_t *dc_ledger_to_json(const dc_audit_stats *ledger);
json_t *dc_violation_to_json(const dc_violation *violation);

#endif
