/* ledger.h: what an audit has judged, and what it found outside its bounds. */
#ifndef DC_LEDGER_H
#define DC_LEDGER_H

#include "kernels/oracle.h"

/* The three kinds of work that an audit divides its effort among. */
typedef enum { DC_WORK_MATMUL, DC_WORK_ATTENTION, DC_WORK_OTHER, DC_N_WORKS } dc_work;
extern const char *const dc_work_names[]; /* NULL ends it */
dc_work dc_work_of(dc_op op);

typedef struct {
    int tap, request, position, rank;
    int step, place; /* as in a recording */
} dc_spot;

typedef struct {
    long n_elements; /* 0 if the op has no violation */
    dc_spot spot;    /* the first: at the earliest tap, then the earliest in time */
    int column;
    float value;
    dc_exact exact;
    dc_plan plan;
    bool is_foreign; /* a cached row that was written after other tokens */
} dc_violation;

typedef struct {
    int favourite; /* the request whose violations come first, or -1 */
    long n_computed[DC_N_WORKS], n_judged[DC_N_WORKS]; /* elements */
    double worst; /* the largest error that was admitted, as a share of its bound */
    dc_violation violations[DC_N_OPS];
} dc_ledger;

/* Counts one element. Where fp64 itself overflows or meets a NaN, it is admitted and not counted.
 */
bool dc_ledger_admits(dc_ledger *ledger, dc_op op, dc_exact exact, float value);

/* True if this is now the op's first violation. */
bool dc_ledger_convict(dc_ledger *ledger, dc_op op, const dc_violation *element);

#endif
