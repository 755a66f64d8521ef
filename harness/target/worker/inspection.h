/* inspection.h: a worker's side of the audit and the captures that its job orders. */
#ifndef DC_INSPECTION_H
#define DC_INSPECTION_H

#include "harness/target/job.h"

#include <stdio.h>

typedef struct {
    const dc_job *job;
    const dc_model *model;
    FILE *recording;
    dc_engine *const *engine; /* where it will be */
    dc_audit_options audit;
} dc_inspection;

/* Sets the observer and the audit of `options`. The inspection must outlive the engine. */
void dc_inspection_attach(dc_inspection *inspection, dc_engine_options *options);

#endif
