/* hearing.h: one tap of one step before the judge: which elements are recomputed, on which rank,
 * and from what. The auditor decides when, and what becomes of the outcome. */
#ifndef DC_HEARING_H
#define DC_HEARING_H

#include "engine/audit/ledger.h"
#include "engine/audit/recompute.h"
#include "engine/audit/shadow.h"
#include "engine/audit/views.h"

typedef struct {
    const dc_slice *slice;
    int request, position;
    int row, output; /* in the step; -1 if it is no output */
} dc_audited_row;

typedef struct {
    const dc_pass *pass;
    const dc_view *views; /* by kind */
    const dc_view *parts; /* if the tap was all-reduced */
    dc_shadow *shadow;
    dc_columns *weights;
    int tap, step;
    const dc_audited_row *rows; /* those of one slice are neighbours */
    int n_rows;
    double share;
    dc_ledger *ledger;
    dc_exact *exact; /* if not NULL, receives what the one row should be */

    /* For each op, the row that has become its first violation, or NULL. */
    const dc_audited_row *convicted[DC_N_OPS];
} dc_hearing;

void dc_hearing_hold(dc_hearing *hearing);

/* Of `tap`, as `rank` has it. */
const float *dc_hearing_row(const dc_hearing *hearing, const dc_audited_row *row, int tap,
                            int rank);

#endif
