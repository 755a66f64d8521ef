/* scan.h: one sweep over two traces of a request, tap by tap, for their first difference and their
 * first jump: a row whose error is far above all that rounding had made of the rows before it. */
#ifndef DC_SCAN_H
#define DC_SCAN_H

#include "harness/trace/trace.h"

typedef struct {
    const dc_trace_tap *tap; /* of the first trace, or NULL for nowhere */
    int position;
    double error, before; /* relative */
} dc_place;

typedef struct {
    const dc_trace *traces[2];
    /* If set, is asked about each jump, and true makes it rounding. */
    bool (*is_explained)(void *context, const char *tap, int position);
    void *context;

    int n_positions;   /* up to which the tokens are equal */
    long n_rows;       /* that were compared */
    long n_rows_alone; /* of shared taps, that one side lacks */
    dc_place difference, jump;
    json_t *growth, *experts; /* as a finding has them; the caller's */
} dc_scan;

/* Fails if a tap has two widths. */
dc_status dc_scan_run(dc_scan *scan, dc_error *err);

#endif
